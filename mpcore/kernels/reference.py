"""The step in plain NumPy: what every kernel must equal, bit for bit but for the order of its sums."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpcore import _rounding
from mpcore._dtypes import Array, narrow, widen
from mpcore.kernels.plan import Variant
from mpcore.rules._graph import NUMPY, evaluate
from mpcore.rules._rule import FIRST_SLOT, GRADIENT, WEIGHT, Rule


def measure(variant: Variant, row: Sequence[Array]) -> float:
    """The sum of the squares of one tensor's gradient."""
    return float(NUMPY["sum_squares"](widen(row[GRADIENT], variant.gradient)))


def update(
    variant: Variant, row: Sequence[Array], numbers: Sequence[float], unscale: float, key: int = 0, steps: int = 0
) -> list[Array]:
    """One tensor's arrays after a step. `row` is laid out as `variant.dtypes`; `numbers` has the step first.

    Stochastic rounding draws on the tensor's `key` and the run's `steps`.
    """

    def stored(value: Array) -> Array:
        if variant.master != "stochastic":
            return value
        counter = _rounding.step_key(*np.array([[key], [steps]]).astype(np.int32))
        elements = np.arange(master.size, dtype=np.int32).reshape(master.shape)
        dithered: Array = _rounding.dither(np.broadcast_to(value, master.shape), counter, elements, variant.weight, np)
        return dithered

    with np.errstate(all="ignore"):
        master, slots = _master(variant, row), row[FIRST_SLOT : variant.rounded]
        gradient = widen(row[GRADIENT], variant.gradient) * np.float32(unscale)
        ops, inputs = {**NUMPY, "stored": stored}, [master, gradient, *slots]
        outputs = evaluate(variant.trace.graph, ops, inputs, list(map(np.float64, numbers)))
        master, *slots = (np.broadcast_to(output, master.shape).copy() for output in outputs)
        kept, weight = row[WEIGHT] if variant.master == "stochastic" else master, stored(master)
        if variant.master == "split":
            kept, weight = _rounding.split_remainder(master, np).astype(np.int16), _rounding.split_weight(master, np)
    return [kept, row[GRADIENT], *slots, *([] if variant.rounded is None else [narrow(weight, variant.weight)])]


def _master(variant: Variant, row: Sequence[Array]) -> Array:
    if variant.rounded is None:
        return row[WEIGHT]
    bits = row[variant.rounded]
    weight = widen(bits, variant.weight)
    if variant.master == "copy":  # The weight wins wherever it is no longer the rounded master.
        return np.where(narrow(row[WEIGHT], variant.weight) == bits, row[WEIGHT], weight)
    return _rounding.join(weight, row[WEIGHT], np) if variant.master == "split" else weight


def sample(variant: Variant, sizes: Sequence[int], seed: int = 0) -> list[list[Array]]:
    """Rows to try a kernel on, with gradients of many magnitudes and some edited weights."""
    random = np.random.default_rng(seed)
    rows = []
    for size in sizes:
        master = random.standard_normal(size, np.float32)
        gradient = (random.standard_normal(size) * 10.0 ** random.uniform(-6, 2, size)).astype(np.float32)
        slots = [random.uniform(0.1, 0.9, size).astype(np.float32) for _ in variant.trace.slots]
        edited = np.where(random.random(size) < 0.1, random.choice(np.array([0.25, 0, -0.0], np.float32), size), master)
        rounded = [] if variant.rounded is None else [narrow(edited, variant.weight)]
        kept = master if variant.master == "copy" else _rounding.split_remainder(master, np).astype(np.int16)
        rows.append([kept, narrow(gradient, variant.gradient), *slots, *rounded])
    return rows


class Trial:
    """A step on the `rows` of a sample, which a GPU's kernels must get right before they touch a user's tensors."""

    STEP, UNSCALE = 3.0, 0.5

    def __init__(self, variant: Variant, rule: Rule, rows: Sequence[Sequence[Array]]) -> None:
        self._variant, self._rows, self.sizes = variant, rows, [len(row[0]) for row in rows]
        options: list[Any] = [rule.options.get(key, 0) for key in variant.trace.options]  # Numbers, or any arrays.
        # A warm-up may have the rate at 0, where a kernel that did nothing would pass. No rule has an average's rate.
        self.numbers = [float(x.max() if hasattr(x, "max") else x) or 0.01 for x in options]
        self.numbers += variant.trace.graph.constants

    def check_sums(self, found: Array) -> None:
        compare("the norm", found, np.array([measure(self._variant, row) for row in self._rows]))

    def check_update(self, found: Sequence[Sequence[Array]]) -> None:
        """The arrays that were `found` may have any dtypes of the right widths."""
        for before, after in zip(self._rows, found, strict=True):
            expected = update(self._variant, before, [self.STEP, *self.numbers], self.UNSCALE)
            compare_rows(self._variant, [x.view(old.dtype) for x, old in zip(after, before, strict=True)], expected)


def compare_rows(variant: Variant, found: Sequence[Array], expected: Sequence[Array]) -> None:
    """Raise unless a kernel left a sample's row as `update` does, but for the rounding of its norms."""
    tolerance = 1e-2 if variant.master == "stochastic" else 1e-5
    compare("the master", _master(variant, found), _master(variant, expected), tolerance)
    for dtype, got, want in list(zip(variant.dtypes, found, expected, strict=True))[GRADIENT:]:
        compare("the update", widen(got, dtype), widen(want, dtype), 1e-5 if dtype == "fp32" else 1e-2)


def compare(what: str, found: Array, expected: Array, tolerance: float = 1e-9) -> None:
    """Raise unless a kernel's result on a sample is the expected one."""
    if not np.allclose(found, expected, rtol=tolerance, atol=tolerance / 100, equal_nan=True):
        raise ArithmeticError(f"{what} differs from the NumPy reference")
