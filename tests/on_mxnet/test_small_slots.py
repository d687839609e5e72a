"""`Policy(slots=...)` in Gluon: the bytes that it holds, every way to resume, PyTorch's bits, and what it refuses."""

import copy
import itertools
import pickle
import sys

import mpcore.mxnet as mp

# isort: split
import mxnet as mx
import numpy as np
import pytest
import torch
from mxnet import autograd, gluon, nd

import mpcore
import mpcore.torch
from mpcore import Policy, rules
from mpcore.checkpoint.conversion import convert
from mpcore.dialects.mxnet_optimizers import DIALECTS
from mpcore.kernels.small_slots import encoded
from mpcore.mxnet import _state
from tests.contract import INF, random_arrays
from tests.on_mxnet.driver import Run, Weights, trainer_for
from tests.on_mxnet.rtc_on_host import as_gpu

SMALL = pytest.mark.parametrize("slots", ["bf16", "8bit"])
SHAPES = {"large": (65, 65), "small": (64, 64)}  # The first ends in a short block, and the second keeps fp32 slots.
OPTIONS = {"adam": {}, "sgd": {"momentum": 0.9}}  # MXNet negates that momentum.
TWO = [mx.cpu(0), mx.cpu(1)]


def plain(optimizer="adam", seed=0, contexts=None, **options):
    net = Weights(random_arrays(SHAPES, seed), contexts)
    return Run(net, trainer_for(net, optimizer, **(options or OPTIONS.get(str(optimizer), {}))))


def wrapped(run, slots, master="param", **options):
    policy = Policy("fp16", master=master, slots=slots, loss_scale=None)
    return Run(run.net, mp.wrap(run.net, run.trainer, precision=policy, **options))


def train(run, steps):
    for step in steps:
        for context in run.net.large.list_ctx()[1:]:
            run.backward({name: np.zeros(shape) for name, shape in SHAPES.items()}, context)
        run.step(random_arrays(SHAPES, 100 + step))
    return run


def saved(run, path):
    run.save(path)
    found = mpcore.Checkpoint.read(path)
    return dict(found.weights), {name: dict(slots) for name, slots in found.slots.items()}, dict(found.averages)


def held(run, place=0):
    """The bytes of a parameter's slots, for each element."""
    leaves = _state.leaves(run.trainer._updaters[0].states[place])
    parts = [part.asnumpy() for leaf in leaves for part in getattr(leaf, "parts", [leaf])]
    return sum(part.nbytes for part in parts) / run.trainer._params[place].data().size


@pytest.mark.parametrize(("slots", "size"), [("8bit", 2.063), ("bf16", 4)])
@pytest.mark.parametrize(("optimizer", "share"), [("adam", 1), ("sgd", 0.5)])
def test_it_holds_the_promised_bytes_and_so_does_its_file(slots, size, optimizer, share, path):
    (wide := train(wrapped(plain(optimizer), "fp32"), [0])).save(path)
    (loaded := wrapped(plain(optimizer), slots)).load(path)
    before = path.stat().st_size
    (run := train(wrapped(plain(optimizer), slots), [0])).save(path)
    assert (before - path.stat().st_size) / 65**2 == pytest.approx((8 - size) * share, abs=0.03)
    for each in (run, loaded, wrapped(wide, slots)):
        assert (held(each), held(each, 1)) == pytest.approx((size * share, 8 * share), abs=0.001)


def test_no_slot_is_made_in_fp32_or_kept_so_by_the_trainer_that_was_wrapped(monkeypatch):
    first = train(plain(), [0])
    old, alone = first.trainer._updaters[0].states[0][0], nd.zeros(1)
    wrapped(first, "8bit")
    assert sys.getrefcount(old) == sys.getrefcount(alone)

    sizes, create = [], mx.optimizer.Adam.create_state
    run = wrapped(plain(), "8bit")
    monkeypatch.setattr(mx.optimizer.Adam, "create_state", lambda *x: sizes.append(x[2].size) or create(*x))
    train(run, [0])
    assert max(sizes) == 4096


@SMALL
@pytest.mark.parametrize("optimizer", OPTIONS)
@pytest.mark.parametrize("how", ["file", "states", "file before wrap", "pickle", "wrap again", "two contexts"])
def test_it_resumes_exactly(slots, optimizer, how, path):
    run = train(wrapped(plain(optimizer), slots), range(2))
    run.save(path)
    resumed = plain(optimizer, 1, TWO if how == "two contexts" else None)
    if how == "file before wrap":
        resumed.load(path)
    resumed = wrapped(resumed, slots)
    if how in ("file", "two contexts"):
        resumed.load(path)
    elif how == "states":
        resumed.load_native_state(run.native_state())
    elif how == "pickle":
        resumed = pickle.loads(pickle.dumps(run))
    elif how == "wrap again":
        resumed = wrapped(wrapped(wrapped(copy.deepcopy(run), "bf16"), "fp32", fused=False), slots)
    resumed.backward({name: np.full(shape, INF) for name, shape in SHAPES.items()}, resumed.net.large.list_ctx()[-1])
    assert train(resumed, [9]).stats.skipped
    np.testing.assert_equal(saved(train(resumed, [2, 3]), path), saved(train(run, [2, 3]), path))
    np.testing.assert_equal(resumed.weights(-1), run.weights())


def test_deferred_shapes_take_their_slots_from_a_step_or_from_states(path):
    def build():
        (net := gluon.nn.Dense(65, use_bias=False)).initialize()
        return wrapped(Run(net, trainer_for(net, "adam")), "8bit")

    def step(run):
        with autograd.record():
            loss = run.trainer.scale(run.net(nd.arange(65).reshape(1, 65) / 65).square().mean())
        loss.backward()
        run.trainer.step(1)
        return run

    (resumed := build()).load_native_state((run := step(build())).native_state())
    np.testing.assert_equal(saved(step(resumed), path), saved(step(run), path))
    assert held(run) == held(resumed) < 2.1


@pytest.mark.parametrize(("before", "after"), list(itertools.permutations(["fp32", "bf16", "8bit"], 2)))
def test_a_file_loads_under_any_slots(before, after, path):
    expected = saved(train(wrapped(plain(), before), range(2)), path)[1]
    (resumed := wrapped(plain(seed=1), after)).load(path)
    rounding = {"fp32": 0, "bf16": 2**-8 * (before == "fp32"), "8bit": 2**-4}[after]
    for slot, found in saved(resumed, path)[1]["large"].items():
        values = expected["large"][slot]
        np.testing.assert_allclose(found, values, rtol=rounding, atol=rounding * 2**-10 * abs(values).max())
    train(resumed, [2])


def test_plain_mxnet_goes_on_from_a_converted_file(path):
    _, slots, _ = saved(train(wrapped(plain("sgd"), "8bit"), range(2)), path)
    (run := plain("sgd")).trainer.load_states(convert(path, path.with_name("plain"), to="mxnet").outputs[1])
    np.testing.assert_equal(run.trainer._updaters[0].states[0].asnumpy(), -slots["large"]["velocity"])


class InTorch:
    def __init__(self, rule, slots, **options):
        weights = {name: torch.tensor(x) for name, x in random_arrays(SHAPES, 0).items()}
        self.model = torch.nn.ParameterDict(weights)
        optimizer = mpcore.torch.from_rule(rule, self.model.parameters())
        policy = Policy("fp16", slots=slots, loss_scale=None)
        self.opt = mpcore.torch.wrap(self.model, optimizer, precision=policy, **options)

    def train(self, steps):
        for step in steps:
            for name, gradient in random_arrays(SHAPES, 100 + step).items():
                self.model[name].grad = torch.tensor(gradient)
            self.opt.step()
        return self

    def save(self, path):
        mpcore.torch.save(path, self.model, self.opt)


@pytest.mark.parametrize(
    ("optimizer", "rule", "slots", "options"),
    [
        ("adam", rules.adam(eps_before_correction=True), "bf16", {}),
        ("sgd", rules.sgd(lr=0.01, momentum=0.9, lr_in_momentum=True), "8bit", {}),
        (None, rules.nadam(), "8bit", {"average": 0.5}),
        (None, rules.adagrad(initial_sum=0.3), "bf16", {}),
    ],
    ids=["adam", "sgd", "nadam", "adagrad"],
)
def test_a_relay_with_pytorch_changes_no_bit(optimizer, rule, slots, options, path):
    train(wrapped(plain(optimizer or rule), slots, **options), range(2)).save(path)
    there = InTorch(rule, slots, **options)
    mpcore.torch.load(path, there.model, there.opt)
    there.train([2]).save(path)
    (back := wrapped(plain(optimizer or rule, 1), slots, **options)).load(path)
    expected = saved(InTorch(rule, slots, **options).train(range(5)), path)
    np.testing.assert_equal(saved(train(back, [3, 4]), path), expected)


def test_the_cuda_kernels_give_the_bits_of_numbas(path):
    def result(expected):
        run = train(wrapped(plain(), "8bit", "stochastic", average=0.5), range(3))
        assert run.stats.path == expected
        return saved(run, path)

    with as_gpu():
        found = result("cuda")
    np.testing.assert_equal(found, result("numba"))


def test_a_momentum_that_is_turned_on_is_small():
    run = train(wrapped(plain("sgd", momentum=0.0), "bf16"), [0])
    run.trainer.optimizer.momentum = 0.9
    assert held(train(run, [1])) == 2


@pytest.mark.parametrize("name", DIALECTS)
def test_mxnets_clipping_and_signs_leave_each_slot_its_rules_encoding(name):
    run = wrapped(plain(name, clip_gradient=0.5, **({"momentum": 0.9} if name in ("SGD", "NAG") else {})), "8bit")
    inner = run.trainer.mpcore_engine.inner
    assert tuple(inner.encodings(inner.optimizer).values()) == encoded(inner.rule(0.1, 0.1), "8bit").encodings != ()


class Subclass(mx.optimizer.Adam):
    pass


@pytest.mark.parametrize(
    ("optimizer", "fused", "why"),
    [
        (Subclass, None, "Subclass has no fused rule"),
        (mx.optimizer.Adam, False, "fused=False"),
        (lambda: mx.optimizer.Adam(clip_gradient=0), None, "clip_gradient=0"),
        (lambda: mx.optimizer.RMSProp(centered=True), None, "'rmsprop' divides by a difference of 'v', 'm'"),
    ],
)
def test_an_optimizer_that_cannot_have_them_is_refused_at_wrap(optimizer, fused, why):
    run = plain(optimizer())
    with pytest.raises(mpcore.ConfigError, match=f"slots='8bit'.*{why}"):
        wrapped(run, "8bit", "copy", fused=fused)
    assert (run.net.large.data().dtype, type(run.trainer)) == (np.float32, gluon.Trainer)


def test_a_load_or_a_step_that_would_need_fp32_slots_is_refused_and_changes_nothing(path):
    train(plain("rmsprop", centered=True), [0]).save(path)
    run = wrapped(plain("rmsprop", 1), "8bit")
    with pytest.raises(mpcore.CheckpointError, match="under the saved options, slots='8bit'"):
        run.load(path)
    for option, value in [("centered", True), ("clip_gradient", 0)]:
        setattr(run.trainer.optimizer, option, value)
        with pytest.raises(mpcore.ConfigError, match="slots='8bit'"):
            train(run, [0])
    np.testing.assert_equal(run.masters(), random_arrays(SHAPES, 1))
