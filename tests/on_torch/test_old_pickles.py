"""What an earlier release pickled opens whole, and goes on. Never write the golden file again."""

import io
from pathlib import Path

import pytest
import torch
from torch import nn, optim

import mpcore.torch as mp
from tests.contract import fixed
from tests.on_torch.ranks import assert_equal

X = torch.linspace(-1, 2, 12).view(3, 4)


@pytest.fixture(scope="module")
def golden():
    return torch.load(Path(__file__).parents[1] / "data" / "golden-v1-torch-pickles.pt", weights_only=True)


def unpickled(data):
    return torch.load(io.BytesIO(data.numpy().tobytes()), weights_only=False)


def net():
    return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 2))


def assert_goes_on(model, opt, saved):
    opt.scale(model(X).square().mean()).backward()
    opt.step()
    torch.testing.assert_close(dict(opt.masters()), saved["next"], rtol=0, atol=2e-4)  # CPUs differ in 16-bit products.
    assert opt.stats.steps == 3


@pytest.mark.parametrize("name", ["copy", "param", "split", "stochastic"])
def test_a_model_and_its_optimizer(golden, name):
    model, opt = unpickled(golden[name]["pickle"])
    assert_equal(dict(opt.masters()), golden[name]["masters"])
    assert_goes_on(model, opt, golden[name])


@pytest.mark.parametrize("name", ["cast", "apex"])
def test_a_model_alone_autocasts_from_its_first_call_on(golden, name):
    model = unpickled(golden[name]["pickle"])
    first = model(X)
    torch.testing.assert_close(first, golden[name]["output"], rtol=0, atol=0.01)
    assert_equal(model(X), first)
    assert not torch.is_autocast_enabled("cpu")
    assert not any(module._forward_hooks for module in model.modules())


def test_an_old_model_may_be_cast_before_it_is_called(golden):
    model, plain = mp.cast(unpickled(golden["cast"]["pickle"]), "fp32"), net()
    plain.load_state_dict(model.state_dict())
    assert_equal(model(X), plain(X))


@pytest.mark.parametrize("order", ["wmo", "wom", "mow", "omw", "owm", "mwo"])
def test_state_dicts_with_16_bit_weights_keep_every_bit_under_the_default(golden, order):
    model, saved = net(), golden["copy"]
    opt = optim.AdamW(model.parameters())
    for action in order:
        if action == "w":
            opt = mp.wrap(model, opt, precision=fixed(128), clip_norm=0.5)
        else:
            (model if action == "m" else opt).load_state_dict(saved["state_dicts"][action == "o"])
    assert_equal(dict(opt.masters()), saved["masters"])
    if order.index("m") < order.index("o"):
        assert_equal(dict(model.state_dict()), saved["masters"])
    assert_goes_on(model, opt, saved)


def test_apex_s_state_dicts_scaler_and_optimizer(golden):
    from mpcore.torch.apex import amp, optimizers

    model = net()
    _, opt = amp.initialize(model, optimizers.FusedAdam(model.parameters()), opt_level="O2", verbosity=0)
    for each, state in zip((model, opt), golden["apex"]["state_dicts"], strict=True):
        each.load_state_dict(state)
    assert_equal([x.detach().as_subclass(torch.Tensor) for x in amp.master_params(opt)], golden["apex"]["masters"])
    assert unpickled(golden["apex"]["scaler"]).loss_scale() == 128

    model, opt = unpickled(golden["fused_adam"]["pickle"])
    model(X).square().mean().backward()
    opt.step()
    torch.testing.assert_close(dict(model.state_dict()), golden["fused_adam"]["next"])


@pytest.mark.filterwarnings(r"ignore:::lightning\..*")
def test_a_lightning_trainer(golden, tmp_path):
    from tests.on_torch.trainers import Module, Task

    trainer, task = unpickled(golden["lightning"]["pickle"]), Task(tmp_path)
    trainer.fit(module := Module(task), torch.utils.data.DataLoader(task.data(), 8))
    assert (trainer.optimizers[0].stats.steps, next(module.parameters()).dtype) == (4, torch.bfloat16)
