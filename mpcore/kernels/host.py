"""The fused step on a CPU, for any framework that can give the addresses of its arrays."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from mpcore._dtypes import Array
from mpcore.kernels import cache as kernel_cache
from mpcore.kernels import numba_writer
from mpcore.kernels.batch import Batch
from mpcore.kernels.plan import MEASURE, Pass, Variant, passes
from mpcore.kernels.threads import Threads

# Sums are taken chunk by chunk and added in order, so a result never depends on the number of threads.
CHUNK = 1 << 16


@cache
def compiled(variant: Variant) -> dict[Pass, Callable[[int], None]]:
    """The kernels of a variant, compiled or taken from the disk cache."""
    from mpcore.kernels import numba_support

    sweeps = (MEASURE, *passes(variant.trace.graph))
    return {sweep: kernel_cache.load(numba_writer.source(sweep, variant), numba_support).run.ctypes for sweep in sweeps}


class HostBatch(Batch):
    """Tensors of one variant, for Numba's kernels."""

    def __init__(self, variant: Variant, sizes: Sequence[int]) -> None:
        super().__init__(variant, sizes, CHUNK)
        self._kernels = compiled(variant)
        self._elements = sum(sizes)
        # A thread takes small chunks many at a time, or the threads would spend their time on the cursor.
        self._share = max(1, self._chunks.shape[1] * CHUNK // 2 // max(self._elements, CHUNK))

    def _run(self, sweep: Pass, scalars: Array, unscale: float, threads: Threads) -> Array:
        count = self._chunks.shape[1]
        partials, factor = np.empty((len(sweep.sums), count)), np.array([unscale], np.float32)
        tables = (self._chunks, self._columns, scalars, partials, factor)
        job = np.array([0, self._share, count, len(self._first), *(table.ctypes.data for table in tables)], np.int64)
        threads.run(self._kernels[sweep], job.ctypes.data, self._elements)
        return np.add.reduceat(partials, self._first, axis=1) if sweep.sums else partials
