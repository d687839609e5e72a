"""The tensors that one compiled variant updates on one device."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpcore._dtypes import Array
from mpcore.kernels.host import HostBatch
from mpcore.kernels.plan import Variant
from mpcore.rules._rule import GRADIENT
from mpcore.torch._base.device import THREADS, runs_triton, upload
from mpcore.torch._step.triton import TritonBatch
from mpcore.torch._step.updater import Decision


class Bucket:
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
        self.counts = torch.empty(0)  # Rows of the steps and the carried options. The tensors' states hold views.
        self.parameters: list[Tensor] = []
        self.kept_alive: list[Tensor] = []  # The addressed memory, so that its address is not used again.

    def measure(self) -> Array:
        """The sum of the squares of each gradient. This waits for the device."""
        if isinstance(self.kernels, HostBatch):
            return self.kernels.measure(THREADS)
        return np.array(self.kernels.measure().tolist())

    def measure_into(self, sums: Tensor) -> None:
        assert isinstance(self.kernels, TritonBatch)
        if sums.device == self.device:
            self.kernels.measure_into(sums, self.index)
        else:
            sums.index_copy_(0, self.index.to(sums.device), self.kernels.measure().to(sums.device))

    def updating(self, by_group: Sequence[Sequence[Any]], decision: Decision) -> Iterator[Tensor]:
        """The update, which pauses with its sums after each pass that reduces."""
        numbers = [by_group[group] for group in self._groups]
        if isinstance(self.kernels, TritonBatch):
            yield from self.kernels.updating(numbers, self.counts, decision.row(self.device))
        else:
            arguments = self._host_numbers(numbers), decision.unscale, THREADS, decision.steps
            yield from map(torch.from_numpy, self.kernels.updating(*arguments))
            for row, values in enumerate(self.kernels.carried, 1):
                np.copyto(self.counts.numpy()[row], values, where=self._present())
        # Autograd must see writes through pointers.
        torch.autograd.graph.increment_version(list(compress(self.parameters, self._present().tolist())))

    def _host_numbers(self, numbers: Sequence[Sequence[Any]]) -> list[Any]:
        """Counts the step, as a GPU's kernels do by themselves."""
        (counts, *carried), present = self.counts.numpy(), self._present()
        counts += present
        table = np.array([list(map(float, group)) for group in numbers]).T
        columns = table[:, 0] if len(self._groups) == 1 else table[:, self._rows]
        first = counts[present.argmax()]
        found = [counts.astype(np.float64) if (counts[present] != first).any() else np.float64(first), *columns]
        for column, values in zip(self.variant.trace.carried_columns, carried, strict=True):
            found[column] = values.astype(np.float64)
        return found

    def _present(self) -> Array:
        present: Array = self.kernels.addresses[GRADIENT] != 0
        return present
