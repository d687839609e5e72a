"""Launching the CUDA C kernels through `mx.rtc`: one launch a pass, whatever the number of tensors.

MXNet waits for the device after each such launch anyway. So the scalars between the passes are worked out on the
host, as they are for the CPU's kernels.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import mxnet as mx
import numpy as np

from mpcore._dtypes import Array
from mpcore.kernels import cuda_writer, reference
from mpcore.kernels.batch import Batch
from mpcore.kernels.cuda_writer import CHUNK, OPTIONS, SIGNATURE, THREADS
from mpcore.kernels.plan import Pass, Variant
from mpcore.kernels.threads import Threads
from mpcore.mxnet import _memory
from mpcore.mxnet._tensors import upload
from mpcore.rules._rule import Rule

_NO_THREADS = Threads(lambda: 1)


def runs_on(context: mx.Context) -> bool:
    return bool(context.device_type == "gpu")


@cache
def _compiled(variant: Variant) -> dict[Pass, Any]:
    module = mx.rtc.CudaModule(cuda_writer.source(variant), options=OPTIONS)
    return {sweep: module.get_kernel(name, SIGNATURE) for name, sweep in cuda_writer.kernels(variant).items()}


class CudaBatch(Batch):
    """Tensors of one variant on one GPU."""

    def __init__(self, variant: Variant, sizes: Sequence[int], context: mx.Context) -> None:
        super().__init__(variant, sizes, CHUNK)
        self._kernels, self._context, self._table = _compiled(variant), context, upload(self._chunks, context)
        rows = max(len(sweep.sums) for sweep in self._kernels)
        self._partials = mx.nd.zeros((rows, self._chunks.shape[1], THREADS), context, np.float64)

    def _run(self, sweep: Pass, scalars: Array, unscale: float, threads: Threads) -> Array:
        context, count = self._context, self._partials.shape[1]
        tables = [upload(table, context) for table in (self._columns, np.append(scalars, np.float32(0)))]
        arguments = [self._table, *tables, unscale, len(self._first), self._partials]
        self._kernels[sweep].launch(arguments, context, (count, 1, 1), (THREADS, 1, 1))
        # The engine does not know of the arrays behind the addresses, so nothing else may start before this ends.
        self._partials.wait_to_read()
        if not sweep.sums:
            return np.empty((0, count))
        return np.add.reduceat(self._partials[: len(sweep.sums)].sum(axis=2).asnumpy(), self._first, axis=1)


_checked: set[tuple[Variant, str]] = set()


def check(variant: Variant, rule: Rule, context: mx.Context) -> None:
    """Raise unless the kernels agree with the reference on a small input. Once for each variant and device."""
    if (variant, str(context)) in _checked:
        return
    rows = reference.sample(variant, [CHUNK + THREADS + 3, 5])
    arrays = [[upload(x.view(np.float16) if x.itemsize == 2 else x, context) for x in row] for row in rows]
    trial = reference.Trial(variant, rule, rows)
    batch = CudaBatch(variant, trial.sizes, context)
    _memory.quiesce()
    batch.addresses[:] = np.array(list(map(_memory.addresses, arrays))).T
    trial.check_sums(batch.measure(_NO_THREADS))
    batch.update(list(map(np.float64, [trial.STEP, *trial.numbers])), trial.UNSCALE, _NO_THREADS)
    trial.check_update([[array.asnumpy() for array in row] for row in arrays])
    _checked.add((variant, str(context)))
