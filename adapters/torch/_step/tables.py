"""The tensors that one compiled variant updates on one device."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpcore._dtypes import Array
from mpcore.kernels.host import HostBatch
from mpcore.kernels.plan import Variant
from mpcore.kernels.threads import Threads
from mpcore.torch._base.device import runs_triton, upload
from mpcore.torch._step.triton import TritonBatch

_THREADS = Threads(torch.get_num_threads, torch._C.__file__)


class Batch:
    """`places` are its tensors' among the optimizer's parameters. `by_group` has the numbers of all its groups.

    Each tensor is one of so many `pieces` of its parameter.
    """

    def __init__(
        self,
        variant: Variant,
        device: torch.device,
        places: list[int],
        groups: list[int],
        sizes: list[int],
        pieces: int,
    ) -> None:
        self.pieces = pieces
        self.variant, self.device, self.places = variant, device, np.array(places)
        self.index = upload(self.places, device)  # The same, on the device.
        self._groups = list(dict.fromkeys(groups))
        rows = {group: row for row, group in enumerate(self._groups)}
        self._rows = np.array([rows[group] for group in groups])
        self.on_device = runs_triton(device)
        self.kernels: HostBatch | TritonBatch
        if self.on_device:
            self.kernels = TritonBatch(variant, sizes, self._rows.tolist(), device)
        else:
            self.kernels = HostBatch(variant, sizes)
        self.counts = torch.empty(0)  # Each tensor's steps. Its state's "step" is a view of this.
        self.parameters: list[Tensor] = []
        self.held: list[Tensor] = []  # Keeps the addressed memory alive, and so its address from being used again.

    def measure(self) -> Array:
        """The sum of the squares of each gradient. This waits for the device."""
        if isinstance(self.kernels, HostBatch):
            return self.kernels.measure(_THREADS)
        return np.array(self.kernels.measure().tolist())

    def measure_into(self, sums: Tensor) -> None:
        assert isinstance(self.kernels, TritonBatch)
        if sums.device == self.device:
            self.kernels.measure_into(sums, self.index)
        else:
            sums.index_copy_(0, self.index.to(sums.device), self.kernels.measure().to(sums.device))

    def update_on_device(self, by_group: Sequence[Sequence[Any]], row: Tensor) -> Iterator[Tensor]:
        """The update, which pauses with its sums after each pass that reduces."""
        assert isinstance(self.kernels, TritonBatch)
        yield from self.kernels.updating([by_group[group] for group in self._groups], self.counts, row.to(self.device))
        torch.autograd.graph.increment_version(self.parameters)  # Autograd must see writes through pointers.

    def update_on_host(self, by_group: Sequence[Sequence[Any]], unscale: float, run_steps: int) -> Iterator[Tensor]:
        assert isinstance(self.kernels, HostBatch)
        counts = self.counts.numpy()
        counts += 1
        table = np.array([list(map(float, by_group[group])) for group in self._groups]).T
        columns = table[:, 0] if len(self._groups) == 1 else table[:, self._rows]
        steps = np.float64(counts[0]) if (counts == counts[0]).all() else counts.astype(np.float64)
        yield from map(torch.from_numpy, self.kernels.updating([steps, *columns], unscale, _THREADS, run_steps))
        torch.autograd.graph.increment_version(self.parameters)
