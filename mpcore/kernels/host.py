"""The fused step on a CPU, for any framework that can give the addresses of its arrays."""

from array import array
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from mpcore._dtypes import Array
from mpcore.kernels import cache as kernel_cache
from mpcore.kernels import numba_writer
from mpcore.kernels.batch import Batch
from mpcore.kernels.plan import MEASURE, RESCALE, Pass, Variant, passes
from mpcore.kernels.threads import Threads
from mpcore.rules._rule import GRADIENT, Trace

# Sums are taken chunk by chunk and added in order, so a result never depends on the number of threads.
CHUNK = 1 << 16


_Kernel = Callable[[int], None]
_NO_RULE = Trace(RESCALE.graph, (), ())


def _compiled(source: str) -> _Kernel:
    """From the disk cache, if it is there."""
    from mpcore.kernels import numba_support

    kernel: _Kernel = kernel_cache.load(source, numba_support).run.ctypes
    return kernel


@cache
def compiled(sweep: Pass, variant: Variant) -> _Kernel:
    return _compiled(numba_writer.source(sweep, variant))


def adder(dtype: str, compact: bool) -> Callable[[int, int, int, int, Threads], None]:
    """Adds a 16-bit gradient to a sum, given the addresses of `Lanes.accumulate` and the number of elements."""
    kernel = _compiled(numba_writer.ADDER.format(dtype=dtype, compact=compact, chunk=CHUNK // 4))

    def add(grad: int, kept: int, incoming: int, size: int, threads: Threads) -> None:
        job = array("q", (0, size, grad, kept, incoming))
        threads.run(kernel, job.buffer_info()[0], size)

    return add


class HostBatch(Batch):
    """Tensors of one variant, for Numba's kernels."""

    def __init__(self, variant: Variant, sizes: Sequence[int], sweeps: Sequence[Pass] = ()) -> None:
        super().__init__(variant, sizes, CHUNK)
        self._kernels = {each: compiled(each, variant) for each in sweeps or (MEASURE, *passes(variant.trace.graph))}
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


class Rescaler(HostBatch):
    """Dense fp32 gradients of these sizes."""

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__(Variant(_NO_RULE, "fp32", "fp32"), sizes, [RESCALE])

    def __call__(self, addresses: Sequence[int], factor: float, threads: Threads) -> bool:
        """Multiply them in place. Returns whether all are finite."""
        self.addresses[GRADIENT] = addresses
        return bool(np.isfinite(self._run(RESCALE, np.empty(0), factor, threads)).all())
