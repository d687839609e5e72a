"""The three usual state dicts, apex's own checkpoints, and the tricks that its users needed."""

import copy
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn, optim

import mpcore
import mpcore.torch as mp
from mpcore.torch.apex import amp, install
from mpcore.torch.apex.fp16_utils import FP16_Optimizer, network_to_half
from mpcore.torch.apex.optimizers import FusedAdam, FusedLAMB, FusedSGD
from tests.on_torch.apex.common import assert_equal, backward, batch, masters, network, scale, through_a_file, train

DATA = Path(__file__).parents[2] / "data" / "apex"
ORDERS = list(permutations(["initialize", "model", "optimizer", "amp"]))


def checkpoint(model, optimizer):
    states = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "amp": amp.state_dict()}
    return through_a_file(states | {"master params": list(amp.master_params(optimizer))})


def resume(model, optimizer, saved, order, level="O2"):
    def trick():
        optimizer._lazy_init_maybe_master_weights()
        optimizer._amp_stash.lazy_init_called = True

    def copy_masters():
        for master, value in zip(amp.master_params(optimizer), saved["master params"], strict=True):
            master.data.copy_(value.data)

    saved = copy.deepcopy(saved)
    actions = {
        "initialize": lambda: amp.initialize(model, optimizer, opt_level=level),
        "model": lambda: model.load_state_dict(saved["model"]),
        "optimizer": lambda: optimizer.load_state_dict(saved["optimizer"]),
        "amp": lambda: amp.load_state_dict(saved["amp"]),
        "trick": trick,
        "masters": copy_masters,
        "look": lambda: (masters(optimizer), optimizer.zero_grad(), optimizer.state_dict()),
    }
    for action in order:
        actions[action]()


TRICKS = [
    ("model", "initialize", "optimizer", "trick", "optimizer", "masters", "amp"),
    ("initialize", "trick", "masters", "optimizer", "model", "amp"),
    ("initialize", "look", "optimizer", "look", "model", "look", "amp"),
    ("optimizer", "initialize", "look", "model", "look", "masters", "amp"),
]


@pytest.mark.parametrize(
    ("level", "make", "orders"),
    [
        ("O2", optim.Adam, ORDERS + TRICKS),
        ("O2", FusedLAMB, ORDERS[::5] + TRICKS),
        ("O2", lambda p: FusedSGD(p, lr=1, momentum=0.9, dampening=0.5), ORDERS[::7]),
        ("O2", optim.ASGD, ORDERS[::7]),
        ("O2", lambda p: optim.SGD(p, lr=1), ORDERS[::7]),
        ("O1", optim.Adam, ORDERS[::7]),
        ("O3", optim.Adam, ORDERS[::7]),
    ],
)
def test_a_run_resumes_bit_for_bit_in_any_order(device, level, make, orders):
    model = network().to(device)
    _, optimizer = amp.initialize(model, make(model.parameters()), opt_level=level, max_loss_scale=4096)
    train(model, optimizer, range(3))
    saved = checkpoint(model, optimizer)
    train(model, optimizer, range(3, 5))
    expected = masters(optimizer), model.state_dict(), amp.state_dict()
    for order in orders:
        model = network(seed=1).to(device)
        resume(model, optimizer := make(model.parameters()), saved, order, level)
        train(model, optimizer, range(3, 5))
        assert_equal((masters(optimizer), model.state_dict(), amp.state_dict()), expected)


@pytest.mark.parametrize("order", [*ORDERS[::3], *TRICKS], ids="-".join)
@pytest.mark.parametrize("make", [optim.Adam, FusedAdam])
def test_apexs_own_checkpoint_goes_on_to_its_recorded_weights(make, order):
    with_masters = "masters" in order
    saved = torch.load(DATA / ("o2_adam_with_masters.pt" if with_masters else "o2_adam.pt"), weights_only=True)
    recorded = {key: torch.from_numpy(value) for key, value in np.load(DATA / "o2_adam_next5.npz").items()}
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))
    resume(model, optimizer := make(model.parameters()), saved, order)
    for step in range(5):
        backward(
            sum((p.float() * recorded[f"grad/{name}"][step]).sum() for name, p in model.named_parameters()), optimizer
        )
        optimizer.step()
    # Without the masters, the file has lost their low bits, and nothing else.
    true = torch.load(DATA / "o2_adam_with_masters.pt", weights_only=True)["master params"]
    for (name, _), found, master in zip(model.named_parameters(), masters(optimizer), true, strict=True):
        lost = 0 if with_masters else master.detach() - saved["model"][name]
        torch.testing.assert_close(found + lost, recorded[f"weight/{name}"], rtol=0, atol=2e-7)
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 65536.0, "unskipped": 35}}


@pytest.mark.parametrize("first", [{"enabled": False}, {"opt_level": "O0"}])
@pytest.mark.parametrize("order", ORDERS[::5], ids="-".join)
def test_an_fp32_run_goes_on_under_o2_with_all_its_bits(first, order):
    model = network()
    _, plain = amp.initialize(model, optim.Adam(model.parameters()), **first)
    train(model, plain, range(3))
    saved, model = checkpoint(model, plain), network(seed=1)
    resume(model, optimizer := optim.Adam(model.parameters()), saved, order)
    assert_equal(masters(optimizer), masters(plain))
    assert_equal(list(optimizer.state.values()), list(plain.state.values()))
    assert scale() == 65536


def test_a_run_moves_to_the_native_api():
    model = network()
    _, optimizer = amp.initialize(model, optim.Adam(model.parameters()), opt_level="O2")
    train(model, optimizer, range(2))
    saved, model = checkpoint(model, optimizer), network(seed=1)
    native = mp.wrap(model, optim.Adam(model.parameters()), precision="fp16")
    model.load_state_dict(saved["model"])
    native.load_state_dict(saved["optimizer"])
    assert_equal(list(native.masters().values()), masters(optimizer))


def test_the_scalers_state_works_before_initialize_and_while_disabled():
    saved = {"loss_scaler0": {"loss_scale": 1024.0, "unskipped": 7}}
    assert amp.state_dict() == {}
    amp.load_state_dict(saved)
    amp.initialize(network(), enabled=False)
    assert amp.state_dict() == saved
    model = network()
    _, optimizer = amp.initialize(model, optim.Adam(model.parameters()), opt_level="O2")
    assert amp.state_dict({"mine": 1}) == {"mine": 1} | saved
    train(model, optimizer, [0])
    amp.initialize(network(), opt_level="O2", num_losses=2)
    assert scale() == 65536
    with pytest.warns(UserWarning, match="1 loss scalers"):
        amp.load_state_dict(saved)
    assert (scale(0), scale(1)) == (1024, 65536)


def test_a_dynamic_scale_of_one_is_restored():
    amp.initialize(network(), opt_level="O2")
    amp._amp_state.loss_scalers[0]._loss_scale = 1.0
    amp.load_state_dict(through_a_file(amp.state_dict()))
    amp.initialize(network(), opt_level="O2")
    assert scale() == 1


@pytest.mark.parametrize(
    "bad",
    [
        None,
        {"model": {}},
        {"loss_scaler0": 3},
        {"loss_scaler0": {"loss_scale": 0.0, "unskipped": 0}},
        {"loss_scaler0": {}},
    ],
)
def test_a_bad_scaler_state_changes_nothing(bad):
    amp.initialize(network(), opt_level="O2")
    with pytest.raises(mpcore.CheckpointError):
        amp.load_state_dict(bad)
    assert scale() == 65536


@pytest.mark.parametrize("as_apex_saved_it", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_fp16_optimizer_resumes_exactly(as_apex_saved_it, order):
    def make(seed):
        torch.manual_seed(seed)
        model = network_to_half(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)))
        options = {"dynamic_loss_scale": True, "dynamic_loss_args": {"init_scale": 2**30, "scale_window": 3}}
        return model, FP16_Optimizer(optim.Adam(model.parameters()), **options)

    def run(model, optimizer, steps):
        for step in steps:
            optimizer.zero_grad()
            optimizer.backward(model(batch(step)).float().square().mean() * 1e-3)
            assert (optimizer.clip_master_grads(1e-3) == -1) == optimizer.overflow
            optimizer.step()
        return masters(optimizer), optimizer.loss_scale

    model, optimizer = make(0)
    assert run(model, optimizer, range(12))[1] < 2**30
    weights, saved = through_a_file((model.state_dict(), optimizer.state_dict()))
    if as_apex_saved_it:
        install()
        from apex.amp.scaler import LossScaler

        saved["loss_scaler"] = LossScaler.__new__(LossScaler)
        vars(saved["loss_scaler"]).update(vars(optimizer.loss_scaler))
        del saved["optimizer_state_dict"]["param_groups"][0]["mpcore"]
        for state in saved["optimizer_state_dict"]["state"].values():
            state.pop("mpcore_master", None)
    expected = run(model, optimizer, range(12, 16))
    model, optimizer = make(1)
    for target, state in [(model, weights), (optimizer, saved)][::order]:
        target.load_state_dict(state)
    assert_equal(run(model, optimizer, range(12, 16)), expected)
