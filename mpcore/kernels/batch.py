"""The passes of a fused step, for kernels whose scalars are worked out on the host between them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mpcore._dtypes import Array
from mpcore._rounding import step_key
from mpcore.kernels.plan import MEASURE, Pass, Variant, cut, passes
from mpcore.kernels.threads import Threads
from mpcore.rules._graph import NUMPY
from mpcore.rules._symbols import REDUCTIONS

_NO_SCALARS = np.empty((0, 0), np.float32)


class Batch(ABC):
    """Tensors of one variant. `addresses[column, tensor]` must point at dense arrays of `variant.dtypes`.

    A tensor whose gradient has the address 0 is left alone. For stochastic rounding, `keys` must
    hold each tensor's `name_key`, and for small slots `phases` its `first_phase`.
    """

    def __init__(self, variant: Variant, sizes: Sequence[int], chunk: int) -> None:
        self._columns = np.zeros((variant.phases + 1, len(sizes)), np.int64)
        self.addresses, self.keys = self._columns[: variant.keys], np.zeros(len(sizes), np.int32)
        self.phases = self._columns[variant.phases]
        self.carried: list[Any] = []  # After an update, the next values of the trace's carried options.
        self._dithers = variant.master == "stochastic"
        self._graph, chunks = variant.trace.graph, cut(sizes, chunk)
        self._chunks, self._first = np.stack([chunks.owner, chunks.start, chunks.length]), chunks.first[:-1]

    def measure(self, threads: Threads) -> Array:
        """The sum of the squares of each gradient."""
        sums: Array = self._run(MEASURE, _NO_SCALARS, 1.0, threads)[0]
        return sums

    def update(self, numbers: Sequence[Any], unscale: float, threads: Threads, steps: int = 0) -> None:
        """Apply the rule. Each of its float64 `numbers` is one value, or one for each tensor.

        `steps` is the run's count of applied steps, this one included.
        """
        for _ in self.updating(numbers, unscale, threads, steps):
            pass

    def updating(self, numbers: Sequence[Any], unscale: float, threads: Threads, steps: int = 0) -> Iterator[Array]:
        """`update`, pausing after each pass that reduces. The caller may add other shards' part to those sums."""
        if self._dithers:
            self._columns[-2] = step_key(self.keys, np.array([steps]).astype(np.int32))
        values: dict[int, Any] = {}
        for sweep in passes(self._graph):
            with np.errstate(all="ignore"):
                for index in sweep.prelude:
                    op = self._graph.ops[index]
                    if op.kind == "number":
                        values[index] = numbers[op.column]
                    elif op.kind not in REDUCTIONS and index not in values:
                        values[index] = NUMPY[op.kind](*(values[arg] for arg in op.args))
                scalars = np.empty((len(sweep.scalars), len(self._first)), np.float32)
                for row, index in enumerate(sweep.scalars):
                    scalars[row] = values[index]
                sums = self._run(sweep, scalars, unscale, threads)
            if sweep.sums:
                yield sums
                values.update(zip(sweep.sums, sums, strict=True))
            self.carried = [values[index] for index in sweep.carried]

    @abstractmethod
    def _run(self, sweep: Pass, scalars: Array, unscale: float, threads: Threads) -> Array:
        """Run one pass over all the chunks. Returns each of its sums for each tensor."""
