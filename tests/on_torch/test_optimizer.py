"""What works on a plain optimizer works on a wrapped one."""

import copy
import gc
import multiprocessing
import pickle
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import mpcore
import mpcore.torch as mp
from mpcore import rules
from mpcore.torch._optimizer import engine_of
from tests.contract import INF, fixed, random_arrays
from tests.on_torch.driver import BOTH_MASTERS, ROUNDED, Run, Weights
from tests.references import assert_same_path, by_torch, gradients_of

pytestmark = BOTH_MASTERS

SHAPES = {"a": (4, 3), "b": (3, 3)}


def run_of(optimizer, weights, precision=None, **options):
    model = Weights(weights)
    return Run(model, mp.wrap(model, optimizer(model), precision=precision or fixed(8), **options))


@pytest.mark.parametrize("size", [1.0, 2.0**-24])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"lr": 1.0, "momentum": 0.9, "dampening": 0.5, "weight_decay": 1e-6}),
        ("Adam", {"amsgrad": True, "weight_decay": 0.1, "decoupled_weight_decay": True, "maximize": True}),
        ("AdamW", {"lr": torch.tensor(0.01), "betas": (0.8, 0.9), "fused": True}),
        ("RMSprop", {"alpha": 0.9, "centered": True, "momentum": 0.5, "foreach": True}),
        ("Adagrad", {"initial_accumulator_value": 1e-14, "lr_decay": 0.1}),
    ],
)
def test_torchs_optimizers_keep_their_arithmetic(backend, name, options, size):
    start, steps = random_arrays(SHAPES, 0, size**0.5), gradients_of(SHAPES, size, 3)
    policy = mpcore.Policy("fp16", loss_scale=1 / size)
    model = backend.model(**start)
    run = Run(model, backend.wrap(model, getattr(optim, name)(model.parameters(), **options), precision=policy))
    for gradients in steps:
        run.step(gradients)
    assert_same_path(run.masters(), by_torch(name, **options)(start, steps), start)


@pytest.mark.parametrize("name", ["Adafactor", "ASGD", "Muon", "Rprop"])
def test_any_other_optimizer_runs_unchanged_and_resumes_exactly(name, path):
    start, steps = random_arrays(SHAPES, 0), gradients_of(SHAPES, 1, 4)
    first, second, third = (run_of(lambda model: getattr(optim, name)(model.parameters()), start) for _ in range(3))
    for gradients in steps[:2]:
        first.step(gradients)
    first.save(path)
    second.load(path)
    third.load_native_state(second.native_state())
    for gradients in steps[2:]:
        third.step(gradients)
    np.testing.assert_equal(third.masters(), by_torch(name)(start, steps))
    assert third.stats.path == f"generic: {name} has no fused rule"


class Quirky(optim.Optimizer):
    """Keeps what users' optimizers keep: tables of its own, tags, and state that PyTorch's loader spoils."""

    def __init__(self, parameters):
        self.mine = list(parameters)
        super().__init__(self.mine, {"lr": 0.25})
        self.rates = dict.fromkeys(self.mine, 1.0)
        self.signs = {id(p): -1 for p in self.mine}

    def step(self):
        self.state["calls"] = self.state.get("calls", 0) + 1
        for p in self.mine:
            state = self.state[p]
            if not state:
                state.update(m=torch.zeros_like(p, dtype=torch.bfloat16), n=torch.tensor(2**40), mode="slow", log=[])
            state["m"].add_(p.grad)
            state["n"] += 1
            state["log"].append(p.grad.sum())
            p.data = p.data + self.signs[id(p)] * self.rates[p] * p.tag * self.param_groups[0]["lr"] * state["m"]

    def shift(self, amount):
        for p in self.mine:
            p.data.add_(amount)


def quirky(model):
    model.w.tag = 2
    return Quirky(model.parameters())


@pytest.mark.parametrize("through", ["file", "native"])
def test_a_users_own_class_works_on_the_masters(through, path):
    first, second = run_of(quirky, {"w": [1.0001]}), run_of(quirky, {"w": [9]})
    first.step({"w": [0.5]})
    if through == "file":
        first.save(path)
        second.load(path)
    else:
        second.load_native_state(first.native_state())
    second.step({"w": [0.5]})
    second.opt.shift(1e-5)
    assert second.masters()["w"] == pytest.approx(1.0001 - 0.25 - 0.5 + 1e-5, abs=2e-7)
    state = second.opt.state[second.model.w]
    assert (state["m"].dtype, state["n"], state["mode"], state["log"]) == (torch.bfloat16, 2**40 + 2, "slow", [0.5] * 2)
    assert second.opt.state["calls"] == 2
    assert second.opt.mine[0] is second.model.w


def hooked(model):
    optimizer = optim.SGD(model.parameters())
    optimizer.register_step_post_hook(lambda *_: None)
    return optimizer


def patched(model):
    optimizer = optim.SGD(model.parameters())
    optimizer.step = lambda step=optimizer.step: step()
    return optimizer


def newer(model):
    optimizer = optim.SGD(model.parameters())
    optimizer.defaults["cautious"] = True
    return optimizer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda model: type("Mine", (optim.AdamW,), {})(model.parameters()), "Mine has no fused rule"),
        (hooked, "step hooks"),
        (patched, "was replaced"),
        (newer, "unknown options 'cautious'"),
        (lambda model: optim.SGD(model.double().parameters()), "'w' is torch.float64"),
    ],
)
def test_what_cannot_be_fused_says_why(make, reason):
    run = run_of(make, {"w": [1]})
    run.step({"w": [1]})
    assert reason in run.stats.path
    assert run.masters()["w"] == pytest.approx(0.999, abs=2e-5)
    model = Weights({"w": [1]})
    with pytest.raises(mpcore.ConfigError, match=reason):
        mp.wrap(model, make(model), precision="fp16", fused=True)
    assert model.w.dtype is not torch.float16


@pytest.mark.parametrize("built", ["before", "after"])
def test_a_guarded_schedule_waits_for_skipped_steps(backend, built):
    model = backend.model(w=[0.0])
    plain = optim.Adam(model.parameters(), lr=0.01)
    scheduler = lr_scheduler.LambdaLR(plain, lambda step: step + 1) if built == "before" else None
    run = Run(model, backend.wrap(model, plain, precision=fixed(64)))
    scheduler = scheduler or lr_scheduler.LambdaLR(run.opt, lambda step: step + 1)
    run.opt.load_state_dict(run.opt.state_dict())  # As accelerate does.
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for attempt in range(1, 11):
            run.step({"w": [INF if attempt in (1, 2, 6) else 1]})
            if not run.stats.skipped:
                scheduler.step()
    assert scheduler.last_epoch == run.opt.state[model.w]["step"] == 7
    assert run.masters()["w"] == pytest.approx(-0.28, rel=1e-5)


def test_groups_have_their_own_values_and_parameters_their_own_counts(backend, master):
    def build(model, wrap):
        opt = wrap(optim.AdamW([{"params": [model.a], "lr": 0.1}], weight_decay=0.5))
        opt.add_param_group({"params": [model.b], "weight_decay": 0.0, "betas": (0.5, 0.6)})
        return opt, lr_scheduler.OneCycleLR(opt, [0.1, 0.3], total_steps=10)

    start = random_arrays(SHAPES, 0)
    model, twin = backend.model(**start), backend.model(**start)
    opt, scheduler = build(model, lambda plain: backend.wrap(model, plain, precision=fixed(8)))
    plain, plain_scheduler = build(twin, lambda plain: plain)
    for step, gradients in enumerate(gradients_of(SHAPES, 1, 4)):
        gradients = {"a": gradients["a"]} if step in (0, 2) else gradients
        Run(model, opt).step(gradients)
        twin(**gradients).backward()
        for call in (plain.step, plain.zero_grad, scheduler.step, plain_scheduler.step):
            call()
    assert model.b.dtype is (torch.float16 if master == "copy" else torch.float32)
    assert_same_path(Run(model, opt).masters(), Run(twin, None).weights(), start)


def test_several_optimizers_share_one_norm_and_one_skip(path):
    def both(model):
        return [optim.Muon([model.a]), optim.SGD([model.b], lr=1.0, momentum=0.5)]

    run, resumed = (run_of(both, {"a": [[1.0]], "b": [0]}, fixed(1024), clip_norm=1) for _ in range(2))
    run.step({"a": [[INF]], "b": [1]})
    assert (run.stats.scale, run.stats.overflowed, run.masters()["b"]) == (512, ("a",), 0)
    run.step({"a": [[3]], "b": [4]})
    assert (run.stats.grad_norm, run.masters()["b"]) == (5, pytest.approx(-0.8))
    assert (len(run.opt.param_groups), len(run.opt.state)) == (2, 2)
    assert run.opt.state[run.model.b]["momentum_buffer"] == pytest.approx(0.8)
    resumed.load_native_state(run.native_state())
    resumed.save(path)
    resumed.load(path)
    for each in (run, resumed):
        each.step({"a": [[1]], "b": [1]})
    np.testing.assert_equal(resumed.masters(), run.masters())


def test_a_closure_is_evaluated_once_and_its_overflow_skips(backend):
    run, gradients = backend.start({"w": [0]}, precision=fixed(8), lr=1.0), [1, INF]

    def closure():
        run.opt.zero_grad()
        run.backward(w=[gradients.pop()])
        return len(gradients)

    with torch.no_grad():
        assert [run.opt.step(closure), run.opt.step(closure=closure)] == [1, 0]
    assert (run.masters()["w"], run.stats.skips, run.stats.steps) == (-1, 1, 1)


@pytest.mark.parametrize("finite", [True, False])
@ROUNDED
def test_lbfgs_repeats_an_evaluation_that_overflows(finite):
    run = run_of(lambda model: optim.LBFGS(model.parameters()), {"w": [0]}, fixed(65536, max_skips=9))

    def closure():
        run.opt.zero_grad()
        w = run.model.w.float()
        loss = ((w - 3) ** 2).sum() * (1 if finite or w == 0 else INF)
        run.opt.scale(loss).backward()
        return loss

    if finite:
        assert run.opt.step(closure) == 9
        assert (run.weights()["w"], run.stats.scale) == (3, 8192)
    else:
        with pytest.raises(mpcore.StalledError):
            run.opt.step(closure)
        assert (run.weights()["w"], run.masters()["w"], len(run.opt.state)) == (0, 0, 0)
    with pytest.raises(mpcore.ConfigError, match="needs a closure"):
        run.opt.step()


def test_state_that_the_user_replaces_is_the_state_that_is_used(backend):
    run = backend.start({"w": [0, 0]}, precision=fixed(8), lr=1.0, momentum=1.0)
    state = lambda: run.opt.state[run.model.w]  # noqa: E731
    edits = [
        lambda: state().update(momentum_buffer=state()["momentum_buffer"] * 0 + 10),
        lambda: setattr(state()["momentum_buffer"], "data", state()["momentum_buffer"] * 0 + 100),
        run.opt.state.clear,
    ]
    run.step({"w": [1, 1]})
    for edit, expected in zip(edits, [-12, -113, -114], strict=True):
        edit()
        run.step({"w": [1, 1]})
        assert run.masters()["w"].tolist() == [expected] * 2


@pytest.mark.parametrize("layout", ["channels_last", "transposed"])
def test_a_gradient_in_another_layout_pairs_the_right_elements(backend, layout, path):
    def build():
        model = backend.model(w=np.zeros((2, 3, 2, 2)))
        data = model.w.data
        model.w.data = data.to(memory_format=torch.channels_last) if layout == "channels_last" else data.mT
        return Run(model, backend.wrap(model, optim.SGD(model.parameters(), lr=1.0, momentum=1.0), precision="bf16"))

    gradient = torch.arange(24.0).reshape(2, 3, 2, 2)
    first, second = build(), build()
    strides = first.model.w.stride()
    for run in (first, second):
        run.model.w.grad = gradient.to(run.model.w)
        run.opt.step()
        run.save(path)
        second.load(path)
    np.testing.assert_array_equal(second.masters()["w"], -3 * gradient)
    assert second.model.w.stride() == strides


@ROUNDED
def test_masters_and_state_follow_a_model_that_is_moved_or_cast(backend):
    run = backend.start({"w": np.full((2, 2, 2, 2), 1.0001)}, precision=fixed(8), lr=2**-20, momentum=1.0)
    expected = np.float32(1.0001)
    for step, change in enumerate(
        [{}, {"memory_format": torch.channels_last}, {"dtype": torch.bfloat16}, {"dtype": torch.float32}], 1
    ):
        run.model.to(**change) if change else None
        run.step({"w": np.ones((2, 2, 2, 2))})
        expected -= np.float32(step * 2**-20)
        assert (run.masters()["w"] == expected).all(), change


@ROUNDED
def test_a_frozen_parameter_stays_as_it_is_until_it_trains(backend):
    model = backend.model(a=[1.0], b=[1.0001], c=[1.0])
    model.b.requires_grad_(False)
    model.c.requires_grad_(False).data = model.c.data.half()
    run = Run(model, backend.wrap(model, optim.SGD(model.parameters(), lr=1e-5), precision=fixed(8)))
    run.step({"a": [1]})
    assert [p.dtype for p in model.parameters()] == [torch.float16, torch.float32, torch.float16]
    model.requires_grad_(True)
    run.step({"a": [1], "b": [1], "c": [1]})
    assert [x.item() for x in run.masters().values()] == pytest.approx([0.99998, 1.00009, 0.99999], abs=2e-7)


def test_autograd_notices_that_a_step_changed_a_saved_weight(backend):
    run = backend.start({"w": [1]}, precision=fixed(8))
    stale = (run.model.w * run.model.w).sum()
    run.step({"w": [1]})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"])
@pytest.mark.parametrize("optimizer", ["adam", rules.lion()], ids=["adam", "lion"])
def test_a_copy_of_the_model_and_optimizer_goes_on_alone(backend, optimizer, clone):
    run = backend.start({"w": [1.0001]}, optimizer, precision=fixed(8, growth_interval=2))
    run.step({"w": [1]})
    twin = Run(*clone((run.model, run.opt)))
    for each in (run, twin):
        each.step({"w": [-3]})
    assert (twin.masters(), twin.stats) == (run.masters(), run.stats)


def test_hooks_on_the_wrapper_run():
    run, seen = run_of(lambda model: optim.Adam(model.parameters()), {"w": [1]}), []
    for kind in (
        "step_pre",
        "step_post",
        "state_dict_pre",
        "state_dict_post",
        "load_state_dict_pre",
        "load_state_dict_post",
    ):
        getattr(run.opt, f"register_{kind}_hook")(lambda *_, kind=kind: seen.append(kind))
    run.step({"w": [1]})
    run.opt.load_state_dict(run.opt.state_dict())
    assert (len(seen), len(set(seen)), run.stats.path) == (6, 6, "numba")


def test_two_optimizers_over_one_parameter_share_its_master(backend):
    model = backend.model(w=[1.0])
    runs = [
        Run(model, backend.wrap(model, optim.SGD(model.parameters(), lr=2**-16), precision="bf16")) for _ in range(2)
    ]
    for run in runs * 2:
        run.step({"w": [1]})
    assert runs[0].masters()["w"] == 1 - 2**-14


@ROUNDED
def test_a_dropped_optimizer_frees_its_masters_and_its_hooks():
    run = run_of(lambda model: optim.Adam(model.parameters()), {"w": [1]})
    run.step({"w": [1]})
    model, master = run.model, weakref.ref(engine_of(run.opt).inners[0].weights[0].master.stored)
    del run
    gc.collect()
    assert master() is None
    assert not model.w._backward_hooks


def test_a_plain_rule_optimizer_keeps_fp32_slots_for_16_bit_weights():
    model = Weights({"w": [1.0]}).half()
    opt = mp.from_rule(rules.adam(lr=0.25), model.parameters())
    model(w=[2**-12]).backward()
    opt.step()
    opt.load_state_dict(opt.state_dict())
    assert (model.w.item(), opt.state[model.w]["v"].item()) == (0.75, pytest.approx(2**-24 / 1000))


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_the_result_does_not_depend_on_torchs_thread_count(threads):
    shapes, results = {"big": (1 << 18,), **{f"small{index}": (100,) for index in range(50)}}, []
    for count in (1, 3):
        threads(count)
        run = run_of(
            lambda model: mp.from_rule(rules.lamb(), model.parameters()), random_arrays(shapes, 0), clip_norm=1
        )
        run.step(random_arrays(shapes, 1))
        results.append(run.masters())
    np.testing.assert_equal(*results)


def step_in_child(run):
    run.opt.step()
    assert run.model.w[-1].item() == -2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_step(threads):
    threads(2)
    run = run_of(lambda model: optim.SGD(model.parameters(), lr=1.0), {"w": np.zeros(1 << 21)}, "bf16")
    run.backward(w=np.ones(1 << 21))
    run.opt.step()
    child = multiprocessing.get_context("fork").Process(target=step_in_child, args=(run,), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"precision": "fp8"}, "precision: expected"),
        *[({"clip_norm": value}, "clip_norm: expected") for value in (0, -1, float("nan"), "1")],
        ({"fused": "yes"}, "fused: expected"),
        ({"model": [nn.Linear(1, 1)]}, "ModuleDict"),
        ({"optimizer": optim.Adam}, "optimizer: expected"),
        ({"optimizer": []}, "optimizer: expected"),
        ({"optimizer": optim.Adam(nn.Linear(1, 1).parameters())}, "none of this model's parameters"),
        ({"optimizer": "twice"}, "'w' is in two of the optimizers"),
    ],
)
def test_a_refused_wrap_changes_nothing(change, message):
    model = Weights({"w": [1]})
    arguments = {"model": model, "optimizer": optim.Adam(model.parameters()), "precision": "fp16"} | change
    if arguments["optimizer"] == "twice":
        arguments["optimizer"] = [optim.Adam(model.parameters()) for _ in range(2)]
    with pytest.raises(mpcore.ConfigError, match=message):
        mp.wrap(**arguments)
    assert (model.w.dtype, len(model._forward_pre_hooks)) == (torch.float32, 0)


@ROUNDED
def test_a_weight_beyond_fp16s_range_is_refused_before_anything_changes(path):
    model = Weights({"a": [1.0001], "w": [1e5]})
    mp.save(path, model)
    small = mp.cast(Weights({"a": [0], "w": [0]}), "fp16")
    for action in (
        lambda: mp.wrap(model, optim.SGD(model.parameters()), precision="fp16"),
        lambda: mp.cast(model, "fp16"),
        lambda: mp.load(path, small),
    ):
        with pytest.raises(mpcore.Error, match=r"'w': values beyond fp16's range.*keep_fp32"):
            action()
    assert (model.a.dtype, small.a) == (torch.float32, 0)


def test_a_hyperparameter_that_is_no_number_stops_the_step_before_it_starts():
    groups = lambda model: optim.SGD([{"params": [model.a]}, {"params": [model.b], "momentum": 0.5}])  # noqa: E731
    run = run_of(groups, {"a": [1], "b": [1]})
    run.opt.state["note"] = 3
    run.opt.param_groups[1]["lr"] = [0.1]
    with pytest.raises(mpcore.ConfigError, match="lr of parameter group 1"):
        run.step({"a": [1], "b": [1]})
    assert (run.masters(), run.stats.steps) == ({"a": 1, "b": 1}, 0)
    run.opt.param_groups[1]["lr"] = 0.5
    run.step()
    assert run.masters()["b"] == 0.5


def test_a_parameters_address_cannot_come_back_with_another_dtype():
    for _ in range(20):
        run = run_of(lambda model: optim.SGD(model.parameters()), {"w": np.ones(64)})
        run.step({"w": np.ones(64)})
        run.model.float().bfloat16()
        run.step({"w": np.ones(64)})
        assert run.stats.grad_norm == 8


def test_edits_that_would_be_lost_are_refused():
    run = run_of(lambda model: [optim.SGD([model.a]), optim.SGD([model.b])], {"a": [1], "b": [1]}, clip_norm=1)
    with pytest.raises(mpcore.ConfigError, match="add_param_group"):
        del run.opt.param_groups[0]


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw", "rmsprop", "adagrad"])
def test_a_bias_that_masks_with_minus_infinity_stays_so(backend, name):
    run = backend.start({"w": [-INF, 1]}, name, precision=fixed(8))
    run.step({"w": [0, 1]})
    assert (run.masters()["w"][0], run.stats.steps) == (-INF, 1)
