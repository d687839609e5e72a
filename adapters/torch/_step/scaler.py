"""Where a wrapped optimizer's scaler lives: on the host, or on the GPU that its steps run on."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mpcore._dtypes import Array
from mpcore._policy import Policy, scale_settings
from mpcore._scaler import Verdict, judge
from mpcore._stats import Progress, not_finite
from mpcore.kernels import control
from mpcore.torch._base.device import is_capturing, not_ready_for_capture, upload, widest_float
from mpcore.torch._base.ranks import has_group
from mpcore.torch._step.triton import Decider
from mpcore.torch._step.updater import Criteria

_LAG = 8  # Steps. The host is never so far ahead of its device.


class Scaler:
    def __init__(self, policy: Policy, device: torch.device) -> None:
        self.settings = scale_settings(policy)
        self.is_dynamic = self.settings.min_scale < self.settings.max_scale
        self._progress = Progress.start(policy)
        self._device: _OnDevice | None = None
        # A float would make torch.compile compile anew when the scale moves.
        self._tensor = torch.full((), self._progress.scaler.scale, dtype=widest_float(device), device=device)

    @property
    def scale(self) -> float | Tensor:
        """The present scale, without waiting for the device."""
        if self.is_dynamic and (torch.compiler.is_compiling() or self._device):
            return self._tensor.float()
        return float(self._progress.scaler.scale)

    def read(self) -> Progress:
        """The progress so far. This waits for the device."""
        return self._device.read(self._progress) if self._device else self._progress

    def write(self, progress: Progress) -> None:
        if self._device or progress.scaler.scale != self._progress.scaler.scale:
            self._tensor = torch.full_like(self._tensor, progress.scaler.scale)
        self._progress, self._device = progress, None

    def judge(self, sums: Array, criteria: Criteria) -> Verdict:
        """What the gradients' `sums` of squares call for. Nothing is recorded."""
        return judge(float(sums.sum()), self.read().scaler.scale if criteria.scaled else 1.0, criteria.clip)

    def decider_on(self, device: torch.device, names: Sequence[str]) -> Decider:
        """The kernel that records steps on `device`, from the sums of the gradients of `names`."""
        if not self._device or self._device.row.device != device or self._device.names != names:
            if is_capturing():
                raise not_ready_for_capture()
            self.write(progress := self.read())
            row = self.row(progress, Verdict(True, 1.0, progress.grad_norm), device)
            self._device = _OnDevice(Decider(self.settings, row, len(names)), names)
            self._tensor = row[control.SCALE]
        return self._device.decider

    def raise_if_stalled(self) -> None:
        if not self._device or self._device.recent_streak() >= self.settings.max_skips:
            self.read().raise_if_stalled()

    @staticmethod
    def row(progress: Progress, verdict: Verdict, device: torch.device) -> Tensor:
        return upload(np.array(control.pack(progress.scaler, verdict)), device)


class _OnDevice:
    def __init__(self, decider: Decider, names: Sequence[str]) -> None:
        self.decider, self.row, self.names = decider, decider.row, names
        self._copy = torch.zeros(len(self.row), dtype=torch.float64, device="cpu", pin_memory=self.row.is_cuda)
        self._copied = torch.cuda.Event() if self.row.is_cuda else None
        self._calls = 0

    def read(self, before: Progress) -> Progress:
        state, verdict = control.unpack(self.row.tolist())
        skipped = state.skips > before.scaler.skips
        overflowed = not_finite(self.decider.last_skip.tolist(), self.names) if skipped else before.overflowed
        return Progress(before.policy, state, verdict.grad_norm, overflowed)

    def recent_streak(self) -> int:
        """The streak of skips in the latest copy of the row that has reached the host. Asks for another."""
        if self._copied and (is_capturing() or not self._has_arrived(self._copied)):
            return 0
        streak = int(self._copy.numpy()[control.STREAK])
        self._copy.copy_(self.row, non_blocking=True)
        if self._copied:
            self._copied.record(torch.cuda.current_stream(self.row.device))
        return streak

    def _has_arrived(self, copy: torch.cuda.Event) -> bool:
        """Ranks go by a count and not by the clock: one that stalled a step before the others would hang them."""
        if not has_group():
            return bool(copy.query())
        self._calls += 1
        if self._calls % _LAG == 0 and not copy.query():
            copy.synchronize()
        return self._calls % _LAG == 0
