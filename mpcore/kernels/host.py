"""The fused step on a CPU, for any framework that can give the addresses of its arrays."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from mpcore._dtypes import Array
from mpcore.kernels import cache as kernel_cache
from mpcore.kernels import numba_writer
from mpcore.kernels.plan import MEASURE, Pass, Variant, cut, passes
from mpcore.kernels.threads import share
from mpcore.rules._graph import NUMPY
from mpcore.rules._symbols import REDUCTIONS

# Sums are taken chunk by chunk and added in order, so a result never depends on the number of threads.
CHUNK = 1 << 16
_ELEMENTS_PER_THREAD = 1 << 17  # Less work than this is done before a helper has woken.
_NO_SCALARS = np.empty((0, 0), np.float32)


@cache
def compiled(variant: Variant) -> dict[Pass, Callable[..., None]]:
    """The kernels of a variant, compiled or taken from the disk cache."""
    from mpcore.kernels import numba_support

    sweeps = (MEASURE, *passes(variant.trace.graph))
    return {sweep: kernel_cache.load(numba_writer.source(sweep, variant), numba_support).run for sweep in sweeps}


class HostBatch:
    """Tensors of one variant. `addresses[column, tensor]` must point at dense arrays of `variant.dtypes`."""

    def __init__(self, variant: Variant, sizes: Sequence[int]) -> None:
        self.addresses = np.zeros((len(variant.dtypes), len(sizes)), np.int64)
        self._graph, self._kernels = variant.trace.graph, compiled(variant)
        chunks = cut(sizes, CHUNK)
        self._chunks, self._first = np.stack([chunks.owner, chunks.start, chunks.length]), chunks.first[:-1]
        self._useful_threads = max(1, sum(sizes) // _ELEMENTS_PER_THREAD)

    def measure(self, threads: int) -> Array:
        """The sum of the squares of each gradient."""
        sums: Array = self._run(MEASURE, _NO_SCALARS, 1.0, threads)[0]
        return sums

    def update(self, numbers: Sequence[Any], unscale: float, threads: int) -> None:
        """Apply the rule. Each of its float64 `numbers` is one value, or one for each tensor."""
        values: dict[int, Any] = {}
        with np.errstate(all="ignore"):
            for sweep in passes(self._graph):
                for index in sweep.prelude:
                    op = self._graph.ops[index]
                    if op.kind == "number":
                        values[index] = numbers[op.column]
                    elif op.kind not in REDUCTIONS and index not in values:
                        values[index] = NUMPY[op.kind](*(values[arg] for arg in op.args))
                scalars = np.empty((len(sweep.scalars), len(self._first)), np.float32)
                for row, index in enumerate(sweep.scalars):
                    scalars[row] = values[index]
                values.update(zip(sweep.sums, self._run(sweep, scalars, unscale, threads), strict=True))

    def _run(self, sweep: Pass, scalars: Array, unscale: float, threads: int) -> Array:
        kernel, partials = self._kernels[sweep], np.empty((len(sweep.sums), self._chunks.shape[1]))
        arguments = (
            np.zeros(1, np.int64),
            self._chunks,
            self.addresses,
            scalars,
            np.float32(unscale),
            partials,
        )
        share(lambda: kernel(*arguments), min(threads, self._useful_threads))
        return np.add.reduceat(partials, self._first, axis=1) if sweep.sums else partials
