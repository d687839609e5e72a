"""Tells whether scaled 16-bit gradients were edited between the backward pass and the step."""

import math
import operator
from collections.abc import Sequence
from functools import partial
from itertools import compress

import torch
from torch import Tensor

from mpcore.torch._base import internals
from mpcore.torch._base.tensors import HALF, widened

_grad, _is_there = operator.attrgetter("grad"), partial(operator.is_not, None)


class Seal:
    """It is made in each step, and so runs no Python for each parameter unless one has changed."""

    def __init__(self, parameters: Sequence[Tensor], *, with_values: bool = False) -> None:
        """An edit through `.data` changes no version. `with_values` finds that too, but waits for the device."""
        self._parameters = list(compress(parameters, map(_is_there, map(_grad, parameters))))
        self._gradients = list(map(_grad, self._parameters))
        self._versions = list(map(internals.version, self._gradients))
        self._norms = list(map(_norm, self._gradients)) if with_values else None

    def is_broken(self) -> bool:
        """Whether one was edited, or replaced, other than to clear it."""
        gradients = list(map(_grad, self._parameters))
        same = all(map(operator.is_, gradients, self._gradients))
        if same and not self._norms and self._versions == list(map(internals.version, gradients)):
            return False
        return any(
            grad is not None and grad.dtype in HALF and not self._holds(place, grad) and _norm(grad) != 0
            for place, grad in enumerate(gradients)
        )

    def has_seen_values(self) -> bool:
        """Whether it has compared finite ones."""
        return bool(self._norms) and all(0 <= norm < math.inf for norm in self._norms or ())

    def _holds(self, place: int, grad: Tensor) -> bool:
        old = self._gradients[place]
        same = self._versions[place] == internals.version(old) and (grad is old or _is_laid_out_anew(grad, old))
        return same and (not self._norms or self._norms[place] == _norm(grad))


def _is_laid_out_anew(new: Tensor, old: Tensor) -> bool:
    """Equal values alone prove nothing: an unscaled term that was added may have been rounded away."""
    differs = new.layout is not old.layout or (not new.is_sparse and new.stride() != old.stride())
    return differs and new.shape == old.shape and new.to_dense().allclose(old.to(new.device).to_dense(), 0, 0, True)


def _norm(gradient: Tensor) -> float:
    """-1 stands for NaN, so that it equals itself."""
    values = widened(gradient).values() if gradient.is_sparse else gradient.detach()
    return float(torch.linalg.vector_norm(values, 1, dtype=torch.float32).nan_to_num(-1, math.inf))
