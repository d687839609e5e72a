"""Exact resume, a change of precision, and loads that must change nothing."""

import math
import warnings

import numpy as np
import pytest

import mpcore
from mpcore import rules
from tests.contract import INF, fixed, random_arrays, tensors

SHAPES = {"a": (4, 8), "b": (4,)}


def train(run, steps):
    for step in steps:
        gradients = random_arrays(SHAPES, step, 1e-5)  # Their squares are far below fp16's range.
        gradients["b"][0] = INF if step == 2 else gradients["b"][0]
        run.step(gradients)


@pytest.mark.parametrize("through", ["file", "native"])
@pytest.mark.parametrize("optimizer", ["adam", rules.lamb(weight_decay=0.01)], ids=["adam", "lamb"])
def test_a_resumed_run_equals_an_unbroken_one(backend, optimizer, through, path, tmp_path):
    policy = fixed(1024, growth_interval=3)
    straight, resumed = (backend.start(random_arrays(SHAPES, seed), optimizer, precision=policy) for seed in (0, 1))
    train(straight, range(5))
    if through == "file":
        straight.save(path)
        resumed.load(path)
    else:
        resumed.load_native_state(straight.native_state())
    assert resumed.stats == straight.stats
    train(straight, range(5, 9))
    train(resumed, range(5, 9))
    assert tensors(resumed, tmp_path) == tensors(straight, tmp_path)
    assert resumed.stats == straight.stats
    assert (resumed.stats.scale, resumed.stats.steps, resumed.stats.skips) == (2048, 8, 1)


def test_a_run_can_go_back_to_an_earlier_save(backend, path, tmp_path):
    run = backend.start(random_arrays(SHAPES, 0), "adam")
    run.save(path)
    train(run, range(4))
    expected = tensors(run, tmp_path)
    run.load(path)
    assert run.stats.steps == 0
    train(run, range(4))
    assert tensors(run, tmp_path) == expected


def test_tiny_moments_and_low_bits_come_back(backend, path):
    first, second = (backend.start({"w": [value]}, "adam", lr=0.0) for value in (1.0001, 5))
    first.step({"w": [1e-3]})
    second.load_native_state(first.native_state())
    second.save(path)
    saved = mpcore.Checkpoint.read(path)
    assert saved.weights["w"] == np.float32(1.0001)
    assert saved.slots["w"]["v"].dtype == np.float32
    assert saved.slots["w"]["v"] == pytest.approx(1e-9, rel=2e-3)


def test_the_scaler_is_whole_right_after_a_load(backend, path):
    first, second = (backend.start({"w": [1]}, precision=fixed(65536, growth_interval=8)) for _ in range(2))
    for gradient in [INF] * 6 + [0.5] * 7:
        first.step({"w": [gradient]})
    first.save(path)
    second.load(path)
    assert second.stats.scale == 1024
    assert mpcore.Checkpoint.read(path).scaler["clean"] == 7
    second.step({"w": [0.5]})
    assert second.stats.scale == 2048


def test_fp32_state_carries_across_precisions(backend, path):
    run = backend.start({"w": [1.0001, -0.3]}, "adam", precision="fp32")
    for _ in range(3):
        run.step({"w": [1e-4, 0.25]})
    for precision in [*backend.precisions, "fp32"]:
        run.save(path)
        before = mpcore.Checkpoint.read(path)
        run = backend.start({"w": [0, 0]}, "adam", precision=precision)
        with pytest.warns(UserWarning, match="scaler starts afresh"):
            run.load(path)
        run.save(path)
        after = mpcore.Checkpoint.read(path)
        assert after.weights["w"].tobytes() == before.weights["w"].tobytes()
        assert {k: x.tobytes() for k, x in after.slots["w"].items()} == {
            k: x.tobytes() for k, x in before.slots["w"].items()
        }
        assert (run.stats.scale, run.stats.steps) == (65536 if precision == "fp16" else 1, 3)


def test_a_load_keeps_the_live_limits_of_the_scale(backend, path):
    backend.start({"w": [1]}).save(path)
    run = backend.start({"w": [1]}, precision=mpcore.Policy("fp16", loss_scale=128))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run.load(path)
    assert run.stats.scale == 128


@pytest.mark.parametrize("through", ["file", "native"])
def test_state_follows_names_not_positions(backend, through, path):
    ones = np.ones((2, 2))
    first = backend.start({"a": ones, "b": ones}, "adam", precision=fixed(8))
    second = backend.start({"b": ones, "a": ones}, "adam", precision=fixed(8))
    first.step({"a": ones, "b": 2 * ones})
    if through == "file":
        first.save(path)
        second.load(path)
    else:
        second.load_native_state(first.native_state())
    second.save(path)
    slots = mpcore.Checkpoint.read(path).slots
    np.testing.assert_allclose([slots["a"]["m"], slots["b"]["m"]], [0.1 * ones, 0.2 * ones], rtol=1e-6)


def test_extra_comes_back_equal(backend, path):
    extra = {"epoch": 3, "best": math.inf, "milestones": {30: 1}, "betas": (0.9, 0.999), "note": "é\n", "no": None}
    run = backend.start({"w": [1]})
    run.save(path, extra)
    assert run.load(path) == extra


def test_equal_state_gives_equal_bytes(backend, path, tmp_path):
    first, second = (backend.start(random_arrays(SHAPES, seed), "adam") for seed in (0, 1))
    train(first, range(3))
    first.save(path)
    second.load(path)
    second.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("flipped", "is damaged: expected checksum"),
        ("cut", "cut short: expected"),
        ("shape", r"'b': expected shape \(4,\).* found \(5,\)"),
        ("name", "missing: 'b'.* not in the model: 'c'"),
    ],
)
def test_a_refused_load_changes_nothing(backend, fault, message, path, tmp_path):
    shapes = {"shape": {"a": (4, 8), "b": (5,)}, "name": {"a": (4, 8), "c": (4,)}}.get(fault, SHAPES)
    other = backend.start(random_arrays(shapes, 5), "adam")
    other.step(random_arrays(shapes, 6, 1e-3))
    other.save(path)
    data = path.read_bytes()
    path.write_bytes({"flipped": data[:-1] + bytes([data[-1] ^ 1]), "cut": data[:-1]}.get(fault, data))

    run = backend.start(random_arrays(SHAPES, 0), "adam")
    train(run, range(3))
    before = tensors(run, tmp_path), run.stats
    with pytest.raises(mpcore.CheckpointError, match=message):
        run.load(path)
    assert (tensors(run, tmp_path), run.stats) == before


def test_another_optimizers_state_is_refused(backend, path):
    other = backend.start({"w": [1]}, "adam")
    other.step({"w": [0.5]})
    other.save(path)
    run = backend.start({"w": [2]}, "sgd", momentum=0.9)
    with pytest.raises(mpcore.CheckpointError, match="'w'"):
        run.load(path)
    assert run.masters()["w"] == 2
