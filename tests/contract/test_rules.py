"""Every rule, on every path, against PyTorch's or Optax's own optimizer in fp32."""

import numpy as np
import pytest

import mpcore
from mpcore import rules
from tests.contract import random_arrays
from tests.references import CASES, SIZES, assert_same_path, gradients_of

SHAPES = {"a": (5, 7), "b": (3,)}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_a_rule_equals_its_reference(backend, case, size):
    start, steps = random_arrays(SHAPES, 0, 0.1) | {"b": np.zeros(3, np.float32)}, gradients_of(SHAPES, size, 4)
    run = backend.start(start, case.rule, precision=mpcore.Policy("fp16", loss_scale=1 / size))
    for gradients in steps:
        run.step(gradients)
    assert_same_path(run.masters(), case.reference(start, steps), start)


@rules.rule(slots={"m": 0.5, "previous": 0})
def everything(w, g, m, previous, *, step, lr=0.125, power=1.5, mode="on", bound=None):
    """Every operation, two norms in a row, and a slot that takes an input as it is."""
    g = rules.clip(g / rules.norm(g, ord=1), -0.05, bound)
    agree = ((g * m > 0) & ~(g == 0)) | (step <= 1) | (m != m)
    m = rules.where(agree, m + g**2, rules.minimum(-m, rules.abs(g) ** power))
    change = rules.sign(g) * rules.maximum(rules.sqrt(abs(m)), 0.1) + (w >= 0) * 0.5**step + previous**3
    if mode == "on":
        change = change / rules.norm(change) * rules.norm(1)
    return w - lr * change, m, w


def test_a_users_rule_equals_the_same_arithmetic_in_numpy(backend):
    start, steps = random_arrays(SHAPES, 0), gradients_of(SHAPES, 1, 3)
    run = backend.start(start, everything(), precision=mpcore.Policy("fp16", loss_scale=None))
    expected = {}
    for gradients in steps:
        run.step(gradients)
    for name, w in start.items():
        m, previous = np.full(w.shape, 0.5), 0
        for step, gradients in enumerate(steps, 1):
            g = np.maximum(gradients[name] / np.abs(gradients[name]).sum(dtype=float), -0.05)
            m = np.where((g * m > 0) | (step == 1), m + g**2, np.minimum(-m, np.abs(g) ** 1.5))
            change = np.sign(g) * np.maximum(np.sqrt(np.abs(m)), 0.1) + (w >= 0) * 0.5**step + previous**3
            w, previous = w - 0.125 * change / np.linalg.norm(change) * w.size**0.5, w
        expected[name] = w
    assert_same_path(run.masters(), expected, start)
