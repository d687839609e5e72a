"""Where a wrapped optimizer's scaler lives: on the host, or on the GPU that its steps run on."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mpcore._dtypes import Array
from mpcore._policy import Policy, policy_scales, scale_settings
from mpcore._scaler import Clip, Verdict, judge
from mpcore._stats import Progress, not_finite
from mpcore.kernels import control
from mpcore.torch._base.device import is_capturing, not_ready_for_capture, upload
from mpcore.torch._base.ranks import has_group
from mpcore.torch._base.shards import Totals
from mpcore.torch._base.tensors import HALF
from mpcore.torch._step.inner import InnerOptimizer
from mpcore.torch._step.triton import Decision
from mpcore.torch._step.true_scale import TrueScale

CLIP_EPS = 1e-6  # As `clip_grad_norm_` has it.
_LAG = 8  # Steps. The host is never so far ahead of its device.


class Scaler:
    def __init__(self, policy: Policy, clip_norm: float | None) -> None:
        self.settings = scale_settings(policy)
        self.clip = None if clip_norm is None else Clip(clip_norm, CLIP_EPS)
        self.totals: Totals | None = None  # For the gradients of a sharded model.
        self.true_scale = TrueScale(scales=policy_scales(policy), guards_halves=policy.master == "param")
        self.is_applied = True  # Whether the gradients of this step are multiplied by the scale.
        self.write(Progress.start(policy))

    @property
    def scale(self) -> float | Tensor:
        """The present scale, without waiting for the device."""
        moves = self.settings.min_scale < self.settings.max_scale
        return self._device.row[control.SCALE].float() if self._device and moves else self._progress.scaler.scale

    def read(self) -> Progress:
        """The progress so far. This waits for the device."""
        return self._device.read(self._progress) if self._device else self._progress

    def write(self, progress: Progress) -> None:
        self._progress = progress
        self._device: _OnDevice | None = None

    def settle(self, parts: Sequence[InnerOptimizer]) -> None:
        """Make the fp32 gradients true, or refuse a loss that was not scaled."""
        scales = self.true_scale.scales
        halves = [w for part in parts for w in part.weights if _trains_in_half(w.parameter)] if scales else []
        if halves and not any(weight.gradient.fresh for weight in halves):
            self.true_scale.assume_scaled(self.scale)
        self.true_scale.settle()
        self.is_applied = bool(halves)

    def gradients(self, parts: Sequence[InnerOptimizer]) -> list[list[Tensor | None]]:
        """Those of each part, all at one scale: beside 16-bit ones, which are scaled, the others are too."""
        self.settle(parts)
        return [part.gradients(self.scale if self.is_applied else None) for part in parts]

    def whole(self, sums: Array) -> Array:
        """From this rank's `sums` of squares to those of the whole gradients."""
        self.true_scale.show_overflow(torch.from_numpy(sums))
        return self.totals.on_host(sums) if self.totals else sums

    def judge(self, sums: Array) -> Verdict:
        """What the gradients' `sums` of squares call for. Nothing is recorded."""
        return judge(float(sums.sum()), self.read().scaler.scale if self.is_applied else 1.0, self.clip)

    def decide(self, sums: Array, names: Sequence[str]) -> Verdict:
        """Record a step on the host."""
        self.write(progress := self.read())
        verdict = self.judge(sums)
        self.write(progress.after(verdict, sums, names))
        return verdict

    def decision_on(self, device: torch.device, names: Sequence[str]) -> Decision:
        """The kernel that records steps on `device`, from the sums of the gradients of `names`."""
        if not self._device or self._device.row.device != device or self._device.names != names:
            if is_capturing():
                raise not_ready_for_capture()
            self.write(progress := self.read())
            row = upload(np.array(control.pack(progress.scaler, Verdict(True, 1.0, progress.grad_norm))), device)
            self._device = _OnDevice(Decision(self.settings, row, len(names)), names)
        return self._device.decision

    def raise_if_stalled(self) -> None:
        if not self._device or self._device.recent_streak() >= self.settings.max_skips:
            self.read().raise_if_stalled()

    def row(self, verdict: Verdict, device: torch.device) -> Tensor:
        """A control row for a step that was decided on the host."""
        return upload(np.array(control.pack(self._progress.scaler, verdict)), device)


def _trains_in_half(parameter: Tensor) -> bool:
    return parameter.dtype in HALF and (parameter.requires_grad or parameter.grad is not None)


class _OnDevice:
    def __init__(self, decision: Decision, names: Sequence[str]) -> None:
        self.decision, self.row, self.names = decision, decision.row, names
        self._copy = torch.zeros(len(self.row), dtype=torch.float64, device="cpu", pin_memory=self.row.is_cuda)
        self._copied = torch.cuda.Event() if self.row.is_cuda else None
        self._calls = 0

    def read(self, before: Progress) -> Progress:
        state, verdict = control.unpack(self.row.tolist())
        skipped = state.skips > before.scaler.skips
        overflowed = not_finite(self.decision.last_skip.tolist(), self.names) if skipped else before.overflowed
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
