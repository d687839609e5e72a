"""The fused step on a CPU, for any framework that can give the addresses of its arrays."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from mpcore._dtypes import Array
from mpcore.kernels import cache as kernel_cache
from mpcore.kernels import numba_writer
from mpcore.kernels.plan import MEASURE, Pass, Variant, cut, passes
from mpcore.kernels.threads import Threads
from mpcore.rules._graph import NUMPY
from mpcore.rules._symbols import REDUCTIONS

# Sums are taken chunk by chunk and added in order, so a result never depends on the number of threads.
CHUNK = 1 << 16
_NO_SCALARS = np.empty((0, 0), np.float32)


@cache
def compiled(variant: Variant) -> dict[Pass, Callable[[int], None]]:
    """The kernels of a variant, compiled or taken from the disk cache."""
    from mpcore.kernels import numba_support

    sweeps = (MEASURE, *passes(variant.trace.graph))
    return {sweep: kernel_cache.load(numba_writer.source(sweep, variant), numba_support).run.ctypes for sweep in sweeps}


class HostBatch:
    """Tensors of one variant. `addresses[column, tensor]` must point at dense arrays of `variant.dtypes`."""

    def __init__(self, variant: Variant, sizes: Sequence[int]) -> None:
        self.addresses = np.zeros((len(variant.dtypes), len(sizes)), np.int64)
        self._graph, self._kernels = variant.trace.graph, compiled(variant)
        chunks = cut(sizes, CHUNK)
        self._chunks, self._first = np.stack([chunks.owner, chunks.start, chunks.length]), chunks.first[:-1]
        self._elements = sum(sizes)
        # A thread takes small chunks many at a time, or the threads would spend their time on the cursor.
        self._share = max(1, len(chunks.owner) * CHUNK // 2 // max(self._elements, CHUNK))

    def measure(self, threads: Threads) -> Array:
        """The sum of the squares of each gradient."""
        sums: Array = self._run(MEASURE, _NO_SCALARS, 1.0, threads)[0]
        return sums

    def update(self, numbers: Sequence[Any], unscale: float, threads: Threads) -> None:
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

    def _run(self, sweep: Pass, scalars: Array, unscale: float, threads: Threads) -> Array:
        count = self._chunks.shape[1]
        partials, factor = np.empty((len(sweep.sums), count)), np.array([unscale], np.float32)
        tables = (self._chunks, self.addresses, scalars, partials, factor)
        job = np.array([0, self._share, count, len(self._first), *(table.ctypes.data for table in tables)], np.int64)
        threads.run(self._kernels[sweep], job.ctypes.data, self._elements)
        return np.add.reduceat(partials, self._first, axis=1) if sweep.sums else partials
