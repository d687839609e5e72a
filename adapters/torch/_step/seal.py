"""Tells whether scaled 16-bit gradients were edited, between the backward pass and the step, as if they were true.

A mask, or a division by the number of ranks, is right at any scale. A clip is not, and nor is a term that is added.
"""

import operator
from collections.abc import Sequence
from functools import partial
from itertools import compress

import torch
from torch import Tensor

from mpcore.torch._base import internals
from mpcore.torch._base.tensors import HALF, widened

_grad, _is_there = operator.attrgetter("grad"), partial(operator.is_not, None)
_SAMPLE = 256  # Elements of each gradient.
_LEAST = 1 / 64  # An edit that leaves less of the gradients, or changes less of them, has ignored their scale.


class Seal:
    """It is made in each step, and so runs no Python for each parameter unless one has changed."""

    def __init__(self, parameters: Sequence[Tensor], *, with_values: bool = False) -> None:
        """Only `with_values` can an edit be judged, or one through `.data` be found. That waits for the device."""
        self._parameters = list(compress(parameters, map(_is_there, map(_grad, parameters))))
        self._gradients = list(map(_grad, self._parameters))
        self._versions = list(map(internals.version, self._gradients))
        self._samples = list(map(_sample, self._gradients)) if with_values else None
        self.was_edited = False

    def is_broken(self) -> bool:
        gradients = list(map(_grad, self._parameters))
        same = all(map(operator.is_, gradients, self._gradients))
        if same and not self._samples and self._versions == list(map(internals.version, gradients)):
            return False
        now = {k: _sample(grad) for k, grad in enumerate(gradients) if grad is not None and grad.dtype in HALF}
        edited = [k for k, sample in now.items() if sample[-1] != 0 and not self._holds(k, gradients[k], sample)]
        self.was_edited = bool(edited)
        if not edited or self._samples is None:  # The next step's seal will have the values.
            return False
        return _ignores_the_scale([self._samples[k] for k in edited], [now[k] for k in edited], are_new=not same)

    def has_seen_values(self) -> bool:
        """Whether it has compared finite ones."""
        return bool(self._samples) and all(sample[-1].isfinite() for sample in self._samples or ())

    def _holds(self, place: int, grad: Tensor, sample: Tensor) -> bool:
        old = self._gradients[place]
        same = self._versions[place] == internals.version(old) and (grad is old or _is_laid_out_anew(grad, old))
        return same and (not self._samples or sample.allclose(self._samples[place], 1e-6, 0, equal_nan=True))


def _ignores_the_scale(before: Sequence[Tensor], after: Sequence[Tensor], *, are_new: bool) -> bool:
    old, new = (torch.cat([sample[:-1] for sample in side]) for side in (before, after))
    old_total, new_total = (torch.stack([sample[-1] for sample in side]).sum() for side in (before, after))
    if not (old_total + new_total).isfinite():  # The step will be skipped.
        return False
    changed, factor = (old != new) & (new != 0), float(new_total / old_total)
    if not changed.any():  # A mask. Or, in a new tensor, a term that was rounded away.
        return factor == 1 and are_new
    if factor < _LEAST:
        return True
    if factor < 1 and new.allclose(factor * old, 2**-9, 2**-23):  # A clip's factor is seldom one that was typed.
        return min(abs(x / factor - 1) for x in (1 / round(1 / factor), round(factor, 2))) > 2**-10
    limits = new[changed].abs().unique()
    is_clamped = len(limits) == 1 and limits[0] < old[changed].abs().min()
    return bool(is_clamped or (new - old).abs().sum() < _LEAST * old.abs().sum())


def _is_laid_out_anew(new: Tensor, old: Tensor) -> bool:
    """Equal values alone prove nothing: an unscaled term that was added may have been rounded away."""
    differs = new.layout is not old.layout or (not new.is_sparse and new.stride() != old.stride())
    return differs and new.shape == old.shape and new.to_dense().allclose(old.to(new.device).to_dense(), 0, 0, True)


def _sample(gradient: Tensor) -> Tensor:
    """Some of its elements, and then the sum of the sizes of all."""
    values = (widened(gradient).to_dense() if gradient.is_sparse else gradient.detach()).flatten()
    total = torch.linalg.vector_norm(values, 1, dtype=torch.float32)
    return torch.cat([values[:: len(values) // _SAMPLE | 1].float(), total[None]]).cpu()
