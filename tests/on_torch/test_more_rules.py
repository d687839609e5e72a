"""RAdam, NAdam, Adamax and Adadelta, fused, beside PyTorch's own."""

import copy

import pytest
import torch
from torch import nn, optim

import mpcore.torch as mp
from mpcore import rules
from mpcore.checkpoint.conversion import convert
from tests.on_torch.test_averages import assert_same, state_dicts

OPTIMIZERS = {
    "RAdam": {"betas": (0.9, 0.9), "weight_decay": 0.1, "decoupled_weight_decay": True},
    "NAdam": {"weight_decay": 0.1, "decoupled_weight_decay": True, "momentum_decay": 0.3},
    "Adamax": {"weight_decay": 0.1},
    "Adadelta": {"rho": 0.5},
}
EACH = pytest.mark.parametrize("name", OPTIMIZERS)


def start(name, seed=0, device="cpu"):
    torch.manual_seed(seed)
    model = nn.Linear(3, 2, device=device)
    return model, getattr(optim, name)(model.parameters(), **OPTIMIZERS[name])


def train(model, opt, steps):
    """The bias misses every third step, and any `betas` are on a schedule."""
    for step in steps:
        torch.manual_seed(step)
        model.weight.grad, model.bias.grad = torch.randn_like(model.weight), torch.randn_like(model.bias)
        model.bias.grad = model.bias.grad if step % 3 else None
        if "betas" in (group := opt.param_groups[0]):
            group["betas"] = 0.95 - 0.02 * step, group["betas"][1]
        opt.step()
    return model.state_dict()


def wrapped(model, opt, **options):
    return model, mp.wrap(model, opt, precision="bf16", **options)


@EACH
def test_the_fused_step_and_its_state_are_pytorchs(backend, name):
    if backend.master != "param" or backend.path == "generic":
        pytest.skip("This is about the kernels' own arithmetic.")
    plain, ours = start(name, device=backend.device), wrapped(*start(name, device=backend.device), fused=True)
    torch.testing.assert_close(train(*ours, range(10)), train(*plain, range(10)), rtol=1e-5, atol=1e-7)
    found = {
        k: {key: ours[1].state_dict()["state"][k][key] for key in x} for k, x in plain[1].state_dict()["state"].items()
    }
    torch.testing.assert_close(found, plain[1].state_dict()["state"], rtol=1e-5, atol=1e-7)


@EACH
@pytest.mark.parametrize("how", ["file", "state dict", "torch.save", "export"])
def test_it_resumes_exactly(name, how, tmp_path):
    train(*(run := wrapped(*start(name))), range(4))
    resumed, path = wrapped(*start(name, 1)), tmp_path / "run"
    states = state_dicts(*run)
    torch.save({"model": states[0], "optimizer": states[1]}, path) if how == "torch.save" else mp.save(path, *run)
    if how == "export":
        convert(path, tmp_path / "run.pt", to="torch")
        states = [torch.load(tmp_path / "run.pt")[key] for key in ("model", "optimizer")]
    if how in ("file", "torch.save"):
        mp.load(path, *resumed)
    else:
        for owner, state in zip(resumed, states, strict=True):
            owner.load_state_dict(state)
    assert_same(train(*resumed, range(4, 8)), train(*run, range(4, 8)))


@EACH
def test_a_file_from_before_it_was_a_rule_goes_on(name, tmp_path):
    model, plain = start(name)
    unknown = type(name, (type(plain),), {})(model.parameters(), **OPTIMIZERS[name])
    train(*(run := wrapped(model, unknown)), range(4))
    mp.save(tmp_path / "run", *run)
    mp.load(tmp_path / "run", *(resumed := wrapped(*start(name, 1), fused=True)))
    torch.testing.assert_close(train(*resumed, range(4, 8)), train(*run, range(4, 8)), rtol=1e-5, atol=1e-7)


def test_nadams_product_moves_between_the_optimizer_and_the_rule(tmp_path):
    model, twin = (layer := nn.Linear(3, 2)), copy.deepcopy(layer)
    run, resumed = (
        wrapped(model, optim.NAdam(model.parameters())),
        wrapped(twin, mp.from_rule(rules.nadam(), twin.parameters())),
    )
    for _ in range(3):
        model(torch.ones(3)).sum().backward()
        run[1].step()
    mp.save(tmp_path / "run", *run)
    mp.load(tmp_path / "run", *resumed)
    assert resumed[1].state[twin.weight]["product"] == run[1].state[model.weight]["mu_product"] < 0.1
    assert "mu_product" not in resumed[1].state[twin.weight]
    assert rules.nadam().carried_after(3) == {"product": resumed[1].state[twin.weight]["product"]}
    assert rules.nadam().carried_after(10**9) == {"product": 0.0}
