"""Skipping, clipping, micro-batches, and the weight's precedence over its master."""

import math

import numpy as np
import pytest

import mpcore
from mpcore import rules
from tests.contract import INF, fixed, random_arrays, tensors


def test_the_declared_path_is_the_one_taken(backend):
    run = backend.start({"w": [1]}, "adam")
    run.step({"w": [0.5]})
    assert run.stats.path.partition(":")[0] == backend.path


@pytest.mark.parametrize("bad", [INF, -INF, math.nan])
@pytest.mark.parametrize("clean_steps", [0, 2])
def test_a_skipped_step_changes_nothing(backend, bad, clean_steps, tmp_path):
    shapes = {"a": (3, 5), "b": (7,)}
    for precision in backend.precisions:
        run, twin = (
            backend.start(
                random_arrays(shapes, 0),
                rules.adamw(weight_decay=0.1),
                precision=mpcore.Policy(precision, loss_scale=8),
            )
            for _ in range(2)
        )
        for step in range(clean_steps):
            run.step(random_arrays(shapes, step))
            twin.step(random_arrays(shapes, step))
        before, gradients = tensors(run, tmp_path), random_arrays(shapes, 9)
        gradients["b"][-1] = bad
        run.step(gradients)
        assert tensors(run, tmp_path) == before
        assert (run.stats.skipped, run.stats.steps, run.stats.overflowed) == (True, clean_steps, ("b",))

        for each in (run, twin):  # The count that corrects Adam's bias did not move either.
            each.step(random_arrays(shapes, 10))
        assert tensors(run, tmp_path) == tensors(twin, tmp_path)
        assert (run.stats.skipped, run.stats.overflowed) == (False, ("b",))


def test_clipping_sees_unscaled_gradients(backend):
    run = backend.start({"a": [0], "b": [0]}, precision=fixed(1024), clip_norm=1, lr=1.0)
    run.step({"a": [3], "b": [4]})
    assert run.stats.grad_norm == pytest.approx(5)
    assert [run.masters()["a"], run.masters()["b"]] == pytest.approx([-0.6, -0.8])


def test_gradients_are_unscaled_once(backend, path):
    run = backend.start({"w": [0]}, "adam", precision=fixed(1024))
    run.step({"w": [2]})
    run.save(path)
    assert mpcore.Checkpoint.read(path).slots["w"]["m"] == pytest.approx(0.2)


def test_micro_batches_are_clipped_as_their_sum(backend):
    run = backend.start({"w": [0]}, precision=fixed(1024), clip_norm=1, lr=1.0)
    run.step({"w": [3]}, {"w": [-2.5]})
    assert run.masters()["w"] == -0.5


def test_an_overflow_in_one_micro_batch_skips_its_window_once(backend):
    run = backend.start({"w": [0]}, precision=fixed(1024), lr=1.0)
    run.step(*({"w": [gradient]} for gradient in [1, INF, 1, 1]))
    assert (run.stats.scale, run.stats.skips, run.masters()["w"]) == (512, 1, 0)
    run.step(*[{"w": [1]}] * 4)
    assert (run.stats.scale, run.stats.steps, run.masters()["w"]) == (512, 1, -4)


def test_micro_batches_are_summed_in_fp32(backend):
    precision = backend.precisions[-1]
    big, count = (1, 1024) if precision == "bf16" else (2048, 65)  # 16-bit sums stick at 256 and at 2048.
    run = backend.start({"w": [0]}, precision=mpcore.Policy(precision, loss_scale=None), lr=1.0)
    run.step({"w": [big]}, *[{"w": [1]}] * (count - 1))
    assert run.masters()["w"] == -(big + count - 1)


@pytest.mark.parametrize(("dtype", "count", "value"), [("fp16", 4, 40000.0), ("fp32", 100, 1e20), ("fp32", 4, 1e-25)])
def test_the_norm_of_finite_gradients_neither_overflows_nor_vanishes(backend, dtype, count, value):
    run = backend.start({"w": np.zeros(count)}, precision=mpcore.Policy(dtype, loss_scale=None), clip_norm=1, lr=1.0)
    run.step({"w": np.full(count, value)})
    assert not run.stats.skipped
    assert run.stats.grad_norm == pytest.approx(value * count**0.5, rel=1e-6, abs=0)
    np.testing.assert_allclose(run.masters()["w"], -min(value, count**-0.5), rtol=1e-5)


def test_an_overflow_in_the_last_element_of_a_ragged_tensor_is_found(backend):
    size = 2**16 + 19 if backend.path != "triton" else 2**13 + 19  # One chunk and a tail.
    run, gradient = backend.start({"w": np.zeros(size)}, precision=fixed(8), lr=1.0), np.ones(size)
    run.step({"w": np.append(gradient[1:], INF)})
    assert run.stats.skipped
    run.step({"w": gradient})
    assert (run.masters()["w"] == -1).all()


def test_an_edited_weight_wins_element_by_element(backend):
    run = backend.start({"w": [0.5001, 0.5001, 0.5001]}, precision=fixed(8, master="copy"), lr=0.1)
    run.edit("w", [2.0, 0.5, 0.0])
    assert run.masters()["w"].tolist() == [2, np.float32(0.5001), 0]
    run.step({"w": [1, 1, 0]})
    np.testing.assert_allclose(run.masters()["w"], [1.9, 0.4001, 0], rtol=1e-6)
    np.testing.assert_array_equal(run.weights()["w"], run.masters()["w"].astype(np.float16))


@pytest.mark.long
def test_updates_far_below_one_16_bit_step_add_up(backend):
    policy = mpcore.Policy(backend.precisions[-1], loss_scale=None)
    descent = backend.start({"w": [1]}, precision=policy, lr=1e-4)
    decay = backend.start({"w": [1]}, rules.adamw(lr=1e-3, weight_decay=0.01), precision=policy)
    for _ in range(1000):
        descent.step({"w": [1]})
        decay.step({"w": [0]})
    assert [descent.masters()["w"], decay.masters()["w"]] == pytest.approx([0.9, 0.99005], abs=5e-5)


def test_adam_with_zero_gradients_stays_put(backend):
    run = backend.start({"w": [1, -2, 0.5]}, "adam")
    run.step({"w": [0, 0, 0]})
    assert (run.stats.steps, run.weights()["w"].tolist()) == (1, [1, -2, 0.5])


def test_empty_and_scalar_parameters_step(backend):
    empty = {"empty": np.zeros((0, 3))} if getattr(backend, "has_empty_parameters", True) else {}
    run = backend.start(empty | {"scalar": 1.0}, rules.lamb(lr=0.5), precision=fixed(8))
    run.step(empty | {"scalar": 2.0})
    assert run.masters()["scalar"] == pytest.approx(0.5)
