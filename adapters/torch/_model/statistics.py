"""Keeps batch statistics usable. A forward pass that overflows would leave them NaN for good, skipped step or not."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from mpcore.torch._base import internals
from mpcore.torch._base.device import is_capturing
from mpcore.torch._base.tensors import PRECISIONS, is_plain
from mpcore.torch._model import autocast
from mpcore.torch._weights.load_hook import after_loads

_LARGEST = 1 << 24  # Elements. A larger buffer is a table or a frozen weight.


class Statistics:
    """A copy of the buffers that training changes. If one stops being finite, all go back to their copies."""

    def __init__(self, model: nn.Module) -> None:
        # Each is looked up anew, since a module may replace its buffer.
        self._places = [
            (internals.buffers(module), name)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if internals.is_persistent(module, name) and _can_hold_statistics(buffer)
        ]
        self._copies: list[_Copy] = []
        self._is_recent = False  # Whether the copies were made at the start of this step's forward pass.
        self._has_stepped = False
        self._keep()
        if self._places:
            autocast.observe(model, "forward", self.before_forward)
            after_loads(model, self._keep)

    def before_forward(self) -> None:
        """What has changed since the last step was loaded or edited, and stands."""
        if not self._is_recent:
            self._keep()
            self._is_recent = True

    @torch.no_grad()
    def mend(self) -> None:
        """For each step. This does not wait for a GPU, but in the first."""
        if not self._places:
            return
        if not self._has_stepped and not is_capturing():  # A large buffer that stood still is a mask or a table.
            still = {id(buffer) for copy in self._copies for buffer in copy.unchanged() if buffer.ndim > 1}
            places = [(buffers, name) for buffers, name in self._places if id(buffers[name]) not in still]
        else:
            places = self._places
        for copy in self._copies:
            copy.mend()
        if len(places) < len(self._places) or not self._is_recent:
            self._places = places
            self._keep()
        self._is_recent, self._has_stepped = False, True

    @torch.no_grad()
    def _keep(self) -> None:
        groups = defaultdict[Any, list[Any]](list)
        for buffers, name in self._places:
            if name in buffers and (buffer := buffers[name]) is not None and _can_hold_statistics(buffer):
                groups[buffer.device, buffer.dtype].append((buffers, name))
        self._copies = list(map(_Copy, groups.values()))


class _Copy:
    """Buffers of one device and dtype, end to end."""

    def __init__(self, places: list[Any]) -> None:
        self._places = places
        buffers = self._buffers()
        self._shapes, self._values = [buffer.shape for buffer in buffers], _joined(buffers)

    def unchanged(self) -> list[Tensor]:
        buffers = self._standing()
        return [b for b, old in zip(buffers, self._split(self._values), strict=False) if torch.equal(b, old)]

    def mend(self) -> None:
        if buffers := self._standing():
            now = _joined(buffers)
            spoiled = (self._values.isfinite() > now.isfinite()).any()
            if not now.is_cpu or spoiled:
                # Through `.data`, or a backward pass that is yet to come would refuse the buffers that it saved.
                internals.foreach_copy([b.data for b in buffers], self._split(torch.where(spoiled, self._values, now)))

    def _buffers(self) -> list[Any]:
        return [buffers[name] for buffers, name in self._places if name in buffers]

    def _standing(self) -> list[Tensor]:
        """The buffers, unless one has been dropped, moved or resized."""
        buffers = self._buffers()
        shapes = [buffer.shape for buffer in buffers if buffer is not None and buffer.device == self._values.device]
        return buffers if shapes == self._shapes else []

    def _split(self, values: Tensor) -> list[Tensor]:
        parts = values.split([shape.numel() for shape in self._shapes])
        return list(map(Tensor.view, parts, self._shapes))


def _joined(buffers: list[Tensor]) -> Tensor:
    return torch.cat([buffer if buffer.ndim == 1 else buffer.reshape(-1) for buffer in buffers])


def _can_hold_statistics(buffer: Tensor) -> bool:
    if nn.parameter.is_lazy(buffer) or not is_plain(buffer) or buffer.is_inference():
        return False
    return (buffer.dtype in PRECISIONS or buffer.dtype is torch.float64) and 0 < buffer.numel() <= _LARGEST
