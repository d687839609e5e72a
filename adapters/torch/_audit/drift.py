"""How far a model's outputs are from those in fp32."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpcore._errors import ConfigError, show
from mpcore.torch._audit.watching import tensors_in
from mpcore.torch._base.tensors import blocks

_MASKED = -9e8  # Models rule a position out with -1e9 or less, or with the least value of their dtype.
_CLEAR_CHANGES = 0.01  # The share of top-1 choices that may change, near ties aside.


class Verdict(NamedTuple):
    close: bool
    drift: float
    agreement: float | None
    error: str | None = None


class Reference:
    """The outputs in fp32, by which others are judged."""

    def __init__(self, output: Any, tolerance: float) -> None:
        self._tensors, self.tolerance = _results(output), tolerance
        if not any(tensor.numel() for tensor in self._tensors):
            raise ConfigError(
                f"The model's output, a {show(type(output))}, holds no tensor with values to compare. "
                "Audit a module that returns tensors, alone or in tuples, lists, dicts or dataclasses."
            )
        if all(tensor.isnan().all() for tensor in self._tensors):
            raise ConfigError("The model's output is NaN in fp32 too. Check its weights and these inputs.")
        logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
        scores = [i for i, x in enumerate(self._tensors) if x.is_floating_point() and _classes(x) > 1 and x.numel()]
        self._scores = min(scores, key=lambda i: self._tensors[i] is not logits, default=None)

    def judge(self, output: Any) -> Verdict:
        found = _results(output)
        if [x.shape for x in found] != [x.shape for x in self._tensors]:
            return Verdict(False, math.inf, None, "its outputs differ from fp32's in number or shape")
        drift = max(map(distance, self._tensors, found))
        if self._scores is None:
            return Verdict(drift <= self.tolerance, drift, None)
        agreement, changed = _top1(self._tensors[self._scores], found[self._scores], self.tolerance)
        return Verdict(drift <= self.tolerance and changed <= _CLEAR_CHANGES, drift, agreement)


def distance(expected: Tensor, found: Tensor) -> float:
    """The norm of the error over that of `expected`, or infinity. For integers, the share that differ."""
    if not expected.is_floating_point():
        return int((expected != found).sum()) / max(expected.numel(), 1)
    error = size = 0.0
    for a, b in blocks(expected, found):
        a, b = a.cpu().double(), b.cpu().double()
        counts = a.isfinite() & ~((a < _MASKED) & (b < -1e4))
        error += float((a - b).where(counts, 0).square().sum())
        size += float(a.where(counts, 0).square().sum())
    return math.sqrt(error / (size or max(expected.numel(), 1))) if math.isfinite(error) else math.inf


def unmasked(tensor: Tensor) -> Tensor:
    """Where a tensor holds ordinary values."""
    return tensor.isfinite() & (tensor.float() > _MASKED)


def _results(output: Any) -> list[Tensor]:
    """An output's floating tensors. Integers, which flip on near ties, count only where there is nothing else."""
    tensors = [_dense(tensor) for tensor in tensors_in(output)]
    return [tensor for tensor in tensors if tensor.is_floating_point()] or tensors


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        return tensor.to_padded_tensor(0.0)
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor.to_dense()


def _axis(scores: Tensor) -> int:
    return 1 if scores.ndim > 3 else -1  # Images have their classes first, and sequences last.


def _classes(scores: Tensor) -> int:
    return scores.shape[_axis(scores)] if scores.ndim else 0


def _top1(expected: Tensor, found: Tensor, tolerance: float) -> tuple[float, float]:
    """The share of choices that agree, and the share that changed though fp32's was no near tie."""
    expected, found = (x.movedim(_axis(x), -1).float() for x in (expected, found))
    (best, choice), (top, other) = expected.max(-1, keepdim=True), found.max(-1, keepdim=True)
    agrees = (choice == other) & (top.isfinite() | ~best.isfinite())
    # An offset that all scores share, as GPT-2's do, makes the drift look small. It does not enter their spread.
    values = expected.where(unmasked(expected), math.nan)
    spread = (values - values.nanmean(-1, keepdim=True)).square().nanmean().sqrt()
    changed = best - expected.gather(-1, other) > tolerance * spread
    return int(agrees.sum()) / agrees.numel(), int(changed.sum()) / changed.numel()
