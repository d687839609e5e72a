"""The step in plain NumPy: what every kernel must equal, bit for bit but for the order of its sums."""

from collections.abc import Sequence

import numpy as np

from mpcore._dtypes import Array, narrow, widen
from mpcore.kernels.plan import Variant
from mpcore.rules._graph import NUMPY, evaluate
from mpcore.rules._rule import FIRST_SLOT, GRADIENT, WEIGHT


def measure(variant: Variant, row: Sequence[Array]) -> float:
    """The sum of the squares of one tensor's gradient."""
    return float(NUMPY["sum_squares"](widen(row[GRADIENT], variant.gradient)))


def update(variant: Variant, row: Sequence[Array], numbers: Sequence[float], unscale: float) -> list[Array]:
    """One tensor's arrays after a step. `row` is laid out as `variant.dtypes`; `numbers` has the step first."""
    master, slots = row[WEIGHT], row[FIRST_SLOT : variant.rounded]
    with np.errstate(all="ignore"):
        if variant.rounded is not None:  # The weight wins wherever it is no longer the rounded master.
            bits = row[variant.rounded]
            master = np.where(narrow(master, variant.weight) == bits, master, widen(bits, variant.weight))
        gradient = widen(row[GRADIENT], variant.gradient) * np.float32(unscale)
        outputs = evaluate(variant.trace.graph, NUMPY, [master, gradient, *slots], list(map(np.float64, numbers)))
    master, *slots = (np.broadcast_to(output, master.shape).copy() for output in outputs)
    return [
        master,
        row[GRADIENT],
        *slots,
        *([] if variant.rounded is None else [narrow(master, variant.weight)]),
    ]


def sample(variant: Variant, sizes: Sequence[int], seed: int = 0) -> list[list[Array]]:
    """Rows to try a kernel on, with gradients of many magnitudes and some edited weights."""
    random = np.random.default_rng(seed)
    rows = []
    for size in sizes:
        master = random.standard_normal(size, np.float32)
        gradient = (random.standard_normal(size) * 10.0 ** random.uniform(-6, 2, size)).astype(np.float32)
        slots = [random.uniform(0.1, 0.9, size).astype(np.float32) for _ in variant.trace.slots]
        edited = np.where(random.random(size) < 0.1, np.float32(0.25), master)
        rounded = [] if variant.rounded is None else [narrow(edited, variant.weight)]
        rows.append([master, narrow(gradient, variant.gradient), *slots, *rounded])
    return rows


def compare(what: str, found: Array, expected: Array, tolerance: float = 1e-9) -> None:
    """Raise unless a kernel's result on a sample is the expected one."""
    if not np.allclose(found, expected, rtol=tolerance, atol=tolerance / 100, equal_nan=True):
        raise ArithmeticError(f"{what} differs from the NumPy reference")
