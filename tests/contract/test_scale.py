"""The loss scale: its sequence, its limits, and the stall."""

import contextlib
import math

import numpy as np
import pytest

import mpcore
from tests.contract import INF, fixed
from tests.references import OVERFLOW, TRACES


def step_until_stalled(backend, run, gradients, limit):
    with (
        pytest.raises(mpcore.StalledError, match=r"'w'.* loss itself")
        if backend.raises_on_stall
        else contextlib.nullcontext()
    ):
        for _ in range(limit):
            run.step(gradients)
    assert run.stats.stalled


@pytest.mark.parametrize("trace", [TRACES[6], TRACES[10]], ids=["apex", "deepspeed"])
def test_the_scale_follows_a_peers_trace(backend, trace):
    run = backend.start({"w": [1]}, precision=mpcore.Policy("fp16", loss_scale=mpcore.LossScale(**trace["loss_scale"])))
    for overflow, expected in list(zip(OVERFLOW, trace["scale_after"], strict=True))[:36]:
        run.step({"w": [INF if overflow else 0]})
        assert (run.stats.scale, run.stats.skipped) == (expected, bool(overflow))


def test_a_scale_with_odd_factors_stays_an_fp32_number(backend):
    run, expected = (
        backend.start({"w": [1]}, precision=fixed(1000, growth_factor=1.1, backoff_factor=0.7, growth_interval=1)),
        np.float32(1000),
    )
    for overflow in [0, 0, 1, 0, 1, 1, 0]:
        run.step({"w": [INF if overflow else 0]})
        expected *= np.float32(0.7 if overflow else 1.1)
        assert run.stats.scale == float(expected)


@pytest.mark.long
def test_a_loss_that_is_never_finite_stalls_at_the_floor(backend):
    run = backend.start({"w": [1]})
    step_until_stalled(backend, run, {"w": [math.nan]}, 120)
    assert run.stats.skips >= 100
    assert (run.stats.scale, run.stats.steps, run.masters()["w"]) == (2**-14, 0, 1)


def test_the_scale_may_fall_below_one(backend):
    run = backend.start({"w": [0]}, precision=fixed(2, master="copy", min_scale=2**-10), lr=1e-6)
    for _ in range(5):
        run.step({"w": [2e5]})
    assert (run.stats.scale, run.stats.steps) == (0.25, 2)
    assert run.masters()["w"] == pytest.approx(-0.4, rel=1e-3)


def test_a_floor_that_is_too_high_is_reported(backend):
    run = backend.start({"w": [0]}, precision=fixed(2, master="copy", min_scale=1, max_skips=4))
    step_until_stalled(backend, run, {"w": [2e5]}, 12)
    assert run.stats.scale == 1


def test_the_scale_never_reaches_infinity(backend):
    run = backend.start({"w": [1]}, precision=fixed(2.0**123, growth_interval=1, max_scale=2.0**127))
    for _ in range(7):
        run.step({"w": [0]})
    assert run.stats.scale == 2.0**127
    run.step({"w": [INF]})
    assert run.stats.scale == 2.0**126


@pytest.mark.parametrize(("consecutive", "expected"), [(False, 32768), (True, 65536)])
def test_both_kinds_of_hysteresis_survive_a_resume(backend, consecutive, expected, path):
    first, second = (
        backend.start({"w": [1]}, precision=fixed(65536, hysteresis=2, consecutive=consecutive)) for _ in range(2)
    )
    first.step({"w": [INF]})
    first.step({"w": [0]})
    first.save(path)
    second.load(path)
    second.step({"w": [INF]})
    assert (second.stats.scale, second.stats.skips) == (expected, 2)


def test_steps_are_checked_without_any_scaling(backend):
    run = backend.start({"w": [1, 1]}, precision=mpcore.Policy(backend.precisions[-1], loss_scale=None), lr=0.25)
    for gradient in [1, 1, INF, 1]:
        run.step({"w": [1, gradient]})
    assert (run.stats.scale, run.stats.steps, run.stats.skips) == (1, 3, 1)
    assert run.masters()["w"].tolist() == [0.25, 0.25]


@pytest.mark.long
def test_endless_skips_are_reported_without_any_scaling(backend):
    run = backend.start({"w": [1]}, precision=mpcore.Policy(backend.precisions[-1], loss_scale=None))
    step_until_stalled(backend, run, {"w": [INF]}, 120)


@pytest.mark.long
def test_batches_that_overflow_at_any_scale_do_not_sink_it(backend):
    run = backend.start({"w": [0]}, lr=1.0)
    for _ in range(40):
        run.step({"w": [2**-20]})
        run.step({"w": [math.nan]})
    assert (run.stats.scale, run.stats.grad_norm, run.masters()["w"]) == (1024, INF, -40 * 2**-20)
