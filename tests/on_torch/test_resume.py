"""Resuming through PyTorch's own state dicts, in any order, and through `save` and `load`."""

import copy
import io
import itertools
import math
from pathlib import Path

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import mpcore
import mpcore.torch as mp
from mpcore import rules
from tests.contract import fixed
from tests.on_torch.driver import BOTH_MASTERS, Run

pytestmark = BOTH_MASTERS

DATA = Path(__file__).parents[1] / "data"
POLICY = fixed(1024, growth_interval=2)


def build(seed, optimizer=optim.Adam, dtype=torch.float32):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 4)).to(dtype)
    return model, optimizer(model.parameters())


def wrapped(seed, optimizer=optim.Adam, precision=POLICY):
    model, plain = build(seed, optimizer)
    return model, mp.wrap(model, plain, precision=precision)


def train(model, opt, steps):
    for step in steps:
        loss = 1e-3 * model(torch.randn(4, 8, generator=torch.Generator().manual_seed(step))).square().mean()
        getattr(opt, "scale", lambda x: x)(loss).backward()
        opt.step()
        opt.zero_grad()


def through_a_file(value):
    torch.save(value, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def assert_equal(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def moments(opt):
    return {
        (i, k): x
        for i, p in enumerate(opt.param_groups[0]["params"])
        for k, x in opt.state[p].items()
        if k != "mpcore_master"
    }


@pytest.mark.parametrize("order", list(itertools.permutations(["wrap", "model", "opt"])), ids="-".join)
@pytest.mark.parametrize(
    ("optimizer", "dtype", "steps"),
    [
        (optim.Adam, torch.float32, 3),
        (optim.Adam, torch.float16, 3),
        (optim.ASGD, torch.float32, 3),
        (optim.Adam, torch.float32, 0),
    ],
)
def test_every_order_of_wrapping_and_loading_is_exact(order, optimizer, dtype, steps):
    model, plain = build(0, optimizer, dtype)
    opt = mp.wrap(model, plain, precision=POLICY)
    train(model, opt, range(steps))
    weights, state = through_a_file([model.state_dict(), opt.state_dict()])
    train(model, opt, range(steps, 6))

    new_model, new = build(1, optimizer, dtype)
    for action in order:
        if action == "wrap":
            new = mp.wrap(new_model, new, precision=POLICY)
        else:
            new_model.load_state_dict(weights) if action == "model" else new.load_state_dict(state)
    if dtype is torch.float16:  # A 16-bit LayerNorm has rounded its fp32 weights, if they came before `wrap`.
        new_model[1].load_state_dict({key: weights[f"1.{key}"] for key in ("weight", "bias")})
    train(new_model, new, range(steps, 6))
    assert_equal(new.masters(), opt.masters())
    assert new.stats == opt.stats


def test_state_that_a_plain_loader_rounded_is_refused():
    model, opt = wrapped(0)
    train(model, opt, range(2))
    model, plain = build(1, dtype=torch.float16)
    plain.load_state_dict(opt.state_dict())
    with pytest.raises(mpcore.CheckpointError, match="Wrap first"):
        mp.wrap(model, plain, precision=POLICY)


@pytest.mark.parametrize("route", ["wrap", "state_dict", "file"])
def test_an_fp32_run_goes_on_in_16_bits_and_back(route, path):
    model, plain = build(0)
    train(model, plain, range(3))
    expected = copy.deepcopy([dict(model.state_dict()), moments(plain)])
    if route == "wrap":
        half_model, half = model, mp.wrap(model, plain, precision=POLICY)
    else:
        half_model, half = wrapped(1)
    if route == "state_dict":
        half_model.load_state_dict(model.state_dict())
        half.load_state_dict(plain.state_dict())
    if route == "file":
        mp.save(path, model, plain)
        with pytest.warns(UserWarning, match="saved in fp32"):
            mp.load(path, half_model, half)
    assert_equal(half.masters(), expected[0])
    assert_equal(moments(half), expected[1])

    train(half_model, half, range(3, 6))
    expected = copy.deepcopy([dict(half.masters()), moments(half)])
    model, plain = build(2)
    if route == "wrap":
        with pytest.warns(UserWarning, match="goes on in fp32"):
            model, plain = half_model, mp.wrap(half_model, half, precision="fp32")
    if route == "state_dict":
        model.load_state_dict(half.masters())
        plain.load_state_dict(half.state_dict())
    if route == "file":
        mp.save(path, half_model, half)
        mp.load(path, model, plain)
    assert_equal(model.state_dict(), expected[0])
    assert_equal(moments(plain), expected[1])
    train(model, plain, [6])
    assert moments(plain)[0, "step"] == 7


@pytest.mark.filterwarnings("ignore:.*starts afresh")
@pytest.mark.parametrize("precision", ["bf16", "fp32", mpcore.Policy("fp16", master="param")])
def test_masters_cross_precisions_through_state_dicts(precision):
    model, opt = wrapped(0)
    train(model, opt, range(2))
    other_model, other = wrapped(1, precision=precision)
    other.load_state_dict(opt.state_dict())
    other_model.load_state_dict(model.state_dict())
    other.load_state_dict(other.state_dict())  # As accelerate does.
    assert_equal(other.masters(), opt.masters())
    other.step()
    assert_equal(other.masters(), opt.masters())


def test_weights_that_are_swapped_out_and_back_keep_their_masters():
    model, opt = wrapped(0)
    masters, backup = dict(opt.masters()), copy.deepcopy(model.state_dict())
    other = build(1)[0].state_dict()
    model.load_state_dict(other)
    assert_equal(opt.masters(), other)
    for weights in (backup, {name: value.float() for name, value in backup.items()}):
        model.load_state_dict(weights)
        assert_equal(opt.masters(), masters)


def test_fp32_weights_loaded_after_wrapping_reach_the_step_unrounded(backend):
    run = backend.start({"w": [0.5]}, precision=fixed(8), lr=0.125)
    run.step({"w": [1]})
    run.model.load_state_dict({"w": torch.tensor([2.0001])})
    run.step({"w": [1]})
    assert run.masters()["w"] == pytest.approx(1.8751, abs=2e-7)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: s["state"][0].update(exp_avg=torch.zeros(3)), r"exp_avg of '0.weight': expected shape \(16, 8\)"),
        (lambda s: s["param_groups"][0].pop("betas"), "lack 'betas'"),
        (
            lambda s: (
                s["param_groups"][0]["mpcore"]["names"].reverse()
                or s["param_groups"][0]["mpcore"]["names"].__setitem__(0, "x")
            ),
            "Not in the optimizer: 'x'",
        ),
        (lambda s: s["param_groups"][0]["mpcore"].update(version=2), "Upgrade"),
        (lambda s: s["param_groups"][0]["mpcore"]["progress"]["scaler"].update(scale=math.nan), "scale: expected"),
        (lambda s: s.pop("state"), "'state' and 'param_groups'"),
    ],
)
def test_a_refused_state_dict_changes_nothing(spoil, message):
    (model, opt), (other_model, other) = wrapped(0), wrapped(1)
    train(model, opt, range(1))
    train(other_model, other, range(3))
    before = copy.deepcopy((moments(opt), dict(opt.masters()), opt.stats))
    spoil(state := through_a_file(other.state_dict()))
    with pytest.raises(mpcore.CheckpointError, match=message):
        opt.load_state_dict(state)
    assert_equal(moments(opt), before[0])
    assert_equal(opt.masters(), before[1])
    assert opt.stats == before[2]


@pytest.mark.parametrize("through", ["file", "state_dict"])
def test_the_golden_files_of_version_1_go_on(through):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    opt = mp.wrap(model, optim.AdamW(model.parameters()), precision="fp16")
    if through == "file":
        assert mp.load(DATA / "golden-v1.safetensors", model, opt)["order"].tolist() == [2, 0, 1]
    else:
        weights, state = torch.load(DATA / "golden-v1-state-dicts.pt", weights_only=True)
        model.load_state_dict(weights)
        opt.load_state_dict(state)
    opt.scale(0.5 * model[0].weight.sum()).backward()
    opt.step()
    assert (opt.stats.scale, opt.stats.steps, opt.stats.skips) == (512, 2, 1)
    torch.testing.assert_close(
        opt.masters()["0.weight"], torch.tensor([[0.7501, 1.75], [2.75, 3.75]]), rtol=1e-6, atol=0
    )


def test_load_restores_hyperparameters_a_schedule_and_the_generator(path):
    model, opt = wrapped(0, lambda parameters: optim.Adam(parameters, lr=0.5, betas=(0.1, 0.2)))
    scheduler = lr_scheduler.MultiStepLR(opt, [1, 5])
    train(model, opt, [0])
    scheduler.step()
    mp.save(path, model, opt, extra={"scheduler": scheduler.state_dict(), "t": torch.ones(2, dtype=torch.bfloat16)})
    expected = torch.rand(3)
    for options, restored in [({}, True), ({"rng": False}, False)]:
        model, opt = wrapped(1)
        extra = mp.load(path, model, opt, **options)
        assert torch.equal(torch.rand(3), expected) == restored
    assert (extra["scheduler"], extra["t"].dtype) == (scheduler.state_dict(), torch.bfloat16)
    assert [opt.param_groups[0][key] for key in ("lr", "initial_lr", "betas")] == [0.05, 0.5, (0.1, 0.2)]
    assert mpcore.Checkpoint.read(path).rule["last_lr"] == 0.5


def test_a_run_moves_between_torchs_class_and_its_rule(path):
    model, opt = wrapped(0, lambda parameters: optim.AdamW(parameters, lr=0.01, betas=(0.5, 0.6)))
    train(model, opt, range(2))
    for step, optimizer in enumerate([lambda parameters: mp.from_rule(rules.adamw(), parameters), optim.AdamW], 2):
        mp.save(path, model, opt)
        other_model, other = wrapped(1, optimizer)
        mp.load(path, other_model, other)
        train(model, opt, [step])
        train(other_model, other, [step])
        assert_equal(other.masters(), opt.masters())
        model, opt = other_model, other


def test_a_subset_loads_under_other_names(path):
    model, opt = wrapped(0)
    train(model, opt, range(2))
    mp.save(path, model, opt)
    new = nn.ModuleDict({"body": nn.Linear(8, 16), "head": nn.Linear(16, 2)})
    new_opt = mp.wrap(new, optim.Adam(new.parameters()), precision=POLICY)
    with pytest.raises(mpcore.CheckpointError, match=r"missing: 'head\.weight'.* strict=False"):
        mp.load(path, new, new_opt, rename={"0": "body"})
    with pytest.raises(mpcore.CheckpointError, match="names do not match"):
        mp.load(path, new, new_opt, strict=False)
    with pytest.warns(UserWarning, match="strict=False leaves out"):
        mp.load(path, new, new_opt, rename={"0": "body"}, strict=False)
    assert torch.equal(new_opt.masters()["body.weight"], opt.masters()["0.weight"])
    assert_equal(new_opt.state[new["body"].bias], opt.state[model[0].bias])
    assert new["head"].bias not in new_opt.state


def test_masters_are_saved_and_loaded_without_the_optimizer(path):
    (model, opt), (other_model, other) = wrapped(0), wrapped(1)
    mp.save(path, model)
    assert mp.load(path, other_model) is None
    assert_equal(other.masters(), opt.masters())
    with pytest.raises(mpcore.CheckpointError, match=r"1 optimizer.* found that of 0"):
        mp.load(path, other_model, other)
    with pytest.raises(mpcore.ConfigError, match="the optimizer that `wrap` returned"):
        mp.save(path, model, optim.Adam(model.parameters()))


class Counting(nn.Linear):
    seen = 0

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]


def test_extra_state_and_parameters_outside_the_model_are_saved(path):
    def make(value):
        model, temperature = Counting(1, 1), nn.Parameter(torch.tensor(value))
        model.seen = value
        return model, temperature, mp.wrap(model, optim.Adam([*model.parameters(), temperature]), precision="bf16")

    (model, _, opt), (other_model, temperature, other) = make(0.0701), make(1.0)
    mp.save(path, model, opt)
    mp.load(path, other_model, other)
    mp.load(path, Counting(1, 1))
    assert (other_model.seen, temperature) == (0.0701, torch.tensor(0.0701))


def test_a_users_loader_that_refuses_leaves_all_as_it_was(path):
    class Picky(optim.Adam):
        def load_state_dict(self, state_dict):
            super().load_state_dict(state_dict)
            raise ValueError("no")

    (model, opt), (other_model, other) = wrapped(0, Picky), wrapped(1, Picky)
    train(model, opt, range(2))
    train(other_model, other, range(1))
    mp.save(path, model, opt)
    before = copy.deepcopy((moments(other), dict(other.masters())))
    with pytest.raises(ValueError, match="no"):
        mp.load(path, other_model, other)
    assert_equal(moments(other), before[0])
    assert_equal(other.masters(), before[1])


def test_batch_statistics_that_are_saved_before_the_step_mends_them_are_named(path):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    opt = mp.wrap(model, optim.SGD(model.parameters()), precision="fp16")
    opt.scale(model(torch.full((3, 4), 1e5)).sum()).backward()
    with pytest.warns(UserWarning, match=r"'1\.running_mean', '1\.running_var'"):
        mp.save(path, model, opt)


@pytest.mark.parametrize("through", ["file", "native"])
def test_a_parameter_that_thaws_later_sums_and_resumes_in_fp32(backend, through, path):
    def start():
        model = backend.model(a=[1.0], late=[1.0]).bfloat16()
        model.late.requires_grad_(False)
        return Run(model, backend.wrap(model, optim.Adam(model.parameters(), lr=1e-4), precision="bf16"))

    first, second = start(), start()
    first.model.requires_grad_()
    first.step({"late": [256]}, {"late": [1]}, {"late": [1]})
    assert first.stats.grad_norm == 258
    if through == "file":
        first.save(path)
        second.load(path)
    else:
        second.load_native_state(first.native_state())
    second.model.requires_grad_()
    for run in (first, second):
        run.step({"late": [3]})
    assert_equal(second.opt.masters(), first.opt.masters())
    assert_equal(moments(second.opt), moments(first.opt))
