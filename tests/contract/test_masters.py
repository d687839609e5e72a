"""The two smaller masters: "split", which is exactly fp32, and "stochastic", which is right on average."""

import numpy as np
import pytest

import mpcore
from mpcore import rules
from mpcore._dtypes import narrow, widen
from tests.contract import INF, random_arrays, tensors

SHAPES = {"w": (3, 50), "b": (7,)}
TIES = (np.arange(0x3F80, 0x3F88, dtype=np.uint32) << 16 | 0x8000).view(np.float32)  # Half round down, to even.


def policy(backend, master, dtype=None):
    dtype = dtype or backend.precisions[-1]
    if dtype not in backend.precisions or (master == "split" and dtype != "bf16"):
        pytest.skip("the framework has no bf16")
    return mpcore.Policy(dtype, master=master, loss_scale=None)


def train(run, steps, size=1.0):
    for seed in steps:
        run.step(random_arrays(SHAPES, seed, size))
    return run


def assert_same(found, expected):
    assert {name: x.tobytes() for name, x in found.items()} == {name: x.tobytes() for name, x in expected.items()}


@pytest.mark.parametrize(
    ("rule", "size"), [(rules.adamw(lr=1e-3), 1e-7), (rules.lamb(lr=1e-3), 1.0)], ids=["adamw", "lamb"]
)
def test_split_masters_equal_copies_bit_for_bit(backend, rule, size):
    split, copy = (
        train(backend.start(random_arrays(SHAPES, 0), rule, precision=policy(backend, master)), range(1, 4), size)
        for master in ("split", "copy")
    )
    assert_same(split.masters(), copy.masters())
    assert not np.array_equal(split.masters()["w"], split.weights()["w"])


def test_a_split_weight_rounds_ties_away_from_zero(backend):
    run = backend.start({"w": np.float32([1, -1])}, "sgd", precision=policy(backend, "split"), lr=1.0)
    run.step({"w": [-(2**-8), 2**-8]})
    assert run.masters()["w"].tolist() == [1 + 2**-8, -1 - 2**-8]
    assert run.weights()["w"].tolist() == [1 + 2**-7, -1 - 2**-7]


def test_an_edited_split_weight_lands_within_a_step_and_zero_stays_zero(backend):
    start = random_arrays({"w": (64,)}, 0)
    run = backend.start(start, "sgd", precision=policy(backend, "split"), lr=1e-3)
    run.step(start)
    edited = np.float32([0, -0.0, 3, -0.5] * 16)
    run.edit("w", edited)
    run.step({"w": np.zeros(64)})
    for found in (run.masters()["w"], run.weights()["w"]):
        np.testing.assert_allclose(found, edited, rtol=2**-7, atol=0)


def test_a_split_weight_that_is_set_to_infinity_does_not_become_nan(backend):
    start = random_arrays({"w": (64,)}, 0)
    run = backend.start(start, "sgd", precision=policy(backend, "split"), lr=1e-3)
    run.step(start)
    run.edit("w", banned := np.float32([-INF, INF] * 32))  # As for the bias of a token that must never come.
    assert not np.isnan(run.masters()["w"]).any()
    run.step({"w": np.zeros(64)})
    assert_same(run.weights(), {"w": banned})


@pytest.mark.parametrize(("dtype", "start"), [("bf16", 1.0), ("fp16", -1.0), ("fp16", 2.0**-20)])
def test_stochastic_rounding_is_unbiased_and_keeps_updates_far_below_one_step(backend, dtype, start):
    step = 2.0**-7 if dtype == "bf16" else max(2.0**-10 * abs(start), 2.0**-24)
    weights = {name: np.full(4096, start, np.float32) for name in "ab"}
    run = backend.start(weights, "sgd", precision=policy(backend, "stochastic", dtype), lr=step / 32)
    for _ in range(4):
        run.step({name: np.full(4096, -np.sign(start)) for name in weights})
    a, b = ((np.abs(run.weights()[name].astype(float)) - abs(start)) / step for name in weights)
    assert_same(run.masters(), run.weights())
    assert (a.mean(), b.mean()) == pytest.approx((4 / 32, 4 / 32), abs=0.022)  # Four standard errors.
    assert (a > 0).mean() > 0.1  # Steps draw anew: the same elements do not take them all.
    assert abs(np.corrcoef([a, b, np.roll(a, 1)])[0, 1:]).max() < 0.07  # So do parameters and neighbours.


def test_a_stochastic_weight_that_needs_no_rounding_stays(backend):
    precision = policy(backend, "stochastic")
    exact = widen(narrow(np.float32([0, 1, -3.3, 1e-6, 6e4] * 50), precision.dtype), precision.dtype)
    run = backend.start({"w": exact}, "sgd", precision=precision, lr=1.0)
    run.step({"w": np.zeros(250)})
    assert_same(run.weights(), {"w": exact})


@pytest.mark.parametrize("native", [False, True], ids=["file", "native"])
@pytest.mark.parametrize("master", ["split", "stochastic"])
def test_resume_is_exact_and_a_skip_changes_nothing(backend, master, native, path, tmp_path):
    def start(seed):
        return backend.start(random_arrays(SHAPES, seed), "adam", precision=policy(backend, master), lr=1e-3)

    first, second = train(start(0), [1, 2]), train(start(9), [5])
    before = tensors(first, tmp_path)
    first.step({"w": np.full(SHAPES["w"], INF), "b": np.ones(7)})
    assert tensors(first, tmp_path) == before
    if native:
        second.load_native_state(first.native_state())
    else:
        first.save(path)
        second.load(path)
    assert tensors(second, tmp_path) == before
    assert tensors(train(second, [3, 4]), tmp_path) == tensors(train(first, [3, 4]), tmp_path)


@pytest.mark.parametrize("saved", ["copy", "split", "stochastic"])
def test_a_checkpoint_loads_under_any_master_policy(backend, saved, path):
    def start(master):
        return backend.start({"w": np.ones(8, np.float32)}, "sgd", precision=policy(backend, master), lr=1.0)

    first, dtype = start(saved), backend.precisions[-1]
    first.step({"w": 1 - TIES})
    first.save(path)
    masters = first.masters()["w"]
    for live in ["copy", "stochastic", *(["param", "split"] if dtype == "bf16" else [])]:
        second = start(live)
        second.load(path)
        second.step({"w": np.zeros(8)})
        assert_same(second.masters(), {"w": widen(narrow(masters, dtype), dtype) if live == "stochastic" else masters})
