"""The step in plain NumPy: what every kernel must equal, bit for bit but for the order of its sums."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mpcore import _encodings, _packing, _rounding
from mpcore._dtypes import Array, narrow, widen
from mpcore.kernels.plan import Variant
from mpcore.rules._graph import NUMPY, evaluate
from mpcore.rules._rule import FIRST_SLOT, GRADIENT, WEIGHT, Rule

_ONE_STEP = {"fp32": 1e-5, "fp16": 1e-2, "bf16": 1e-2, "signed": 0.13, "unsigned": 0.13}  # A norm may tip a rounding.


def measure(variant: Variant, row: Sequence[Array]) -> float:
    """The sum of the squares of one tensor's gradient."""
    return float(NUMPY["sum_squares"](widen(row[GRADIENT], variant.gradient)))


def update(
    variant: Variant, row: Sequence[Array], numbers: Sequence[float], unscale: float, key: int = 0, steps: int = 0,
    phase: int = 0,
) -> list[Array]:  # fmt: skip
    """One tensor's arrays after a step. `row` is laid out as `variant.dtypes`; `numbers` has the step first.

    Stochastic rounding draws on the tensor's `key` and the run's `steps`, and small slots on its first `phase`.
    """

    def stored(value: Array) -> Array:
        if variant.master != "stochastic":
            return value
        counter = _rounding.step_key(*np.array([[key], [steps]]).astype(np.int32))
        elements = np.arange(master.size, dtype=np.int32).reshape(master.shape)
        dithered: Array = _rounding.dither(np.broadcast_to(value, master.shape), counter, elements, variant.weight, np)
        return dithered

    with np.errstate(all="ignore"):
        master, slots = _master(variant, row), slot_values(variant, row)
        gradient = widen(row[GRADIENT], variant.gradient) * np.float32(unscale)
        ops, inputs = {**NUMPY, "stored": stored}, [master, gradient, *slots]
        outputs = evaluate(variant.trace.graph, ops, inputs, list(map(np.float64, numbers)))
        master, *slots = (np.broadcast_to(output, master.shape).copy() for output in outputs[: 1 + len(slots)])
        kept, weight = row[WEIGHT] if variant.master == "stochastic" else master, stored(master)
        if variant.master == "split":
            kept, weight = _rounding.split_remainder(master, np).astype(np.int16), _rounding.split_weight(master, np)
        return _row(variant, [kept, row[GRADIENT]], slots, weight, phase, int(numbers[0]))


def slot_values(variant: Variant, row: Sequence[Array]) -> list[Array]:
    """In fp32."""

    def values(column: int) -> Array:
        if column not in variant.tops:
            return widen(row[column], variant.dtypes[column])
        return widen(_packing.unpack(row[column], row[variant.tops[column]], variant.dtypes[column]), "bf16")

    return [values(column) for column, _ in enumerate(variant.trace.slots, FIRST_SLOT)]


def _row(
    variant: Variant, row: list[Array], slots: Sequence[Array], weight: Array, phase: int, step: int
) -> list[Array]:
    """A `row` of the master and the gradient, with its other columns."""
    tops = []
    for slot, (values, dtype) in enumerate(zip(slots, variant.dtypes[FIRST_SLOT:], strict=False)):
        phases = partial(_encodings.phases, phase, slot, np.array([step]).astype(np.int32))
        if dtype == "bf16":
            values = narrow(_encodings.to_bf16(values, phases(np.arange(len(values), dtype=np.int32)), np), dtype)
        elif dtype != "fp32":
            values, top = _packing.pack(values, dtype, phases)
            tops.append(top)
        row.append(values)
    return [*row, *([] if variant.rounded is None else [narrow(weight, variant.weight)]), *tops]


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
        kept = master if variant.master == "copy" else _rounding.split_remainder(master, np).astype(np.int16)
        rows.append(_row(variant, [kept, narrow(gradient, variant.gradient)], slots, edited, 0, 0))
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
    for column in (GRADIENT, variant.rounded or GRADIENT):
        dtype = variant.dtypes[column]
        compare("the update", widen(found[column], dtype), widen(expected[column], dtype), _ONE_STEP[dtype])
    pairs = zip(slot_values(variant, found), slot_values(variant, expected), strict=True)
    for dtype, (got, want) in zip(variant.dtypes[FIRST_SLOT:], pairs, strict=False):
        compare("a slot", got, want, _ONE_STEP[dtype])


def compare(what: str, found: Array, expected: Array, tolerance: float = 1e-9) -> None:
    """Raise unless a kernel's result on a sample is the expected one."""
    if not np.allclose(found, expected, rtol=tolerance, atol=tolerance / 100, equal_nan=True):
        raise ArithmeticError(f"{what} differs from the NumPy reference")
