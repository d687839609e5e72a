"""One optimizer's gradients, from the entry of `scale_loss` to the step."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from mpcore.torch.apex import _unscale


class Gradients:
    def __init__(self) -> None:
        self.scale: float | None = None  # What the model's `.grad` is multiplied by, until it is unscaled.
        self._spoiled = False  # Whether an earlier micro-batch overflowed.
        self.hold([], [], [])

    def hold(self, rounded: Sequence[Tensor], masters: Sequence[Tensor], plain: Sequence[Tensor]) -> None:
        """`rounded` parameters have their unscaled gradients on their `masters`, and `plain` ones on themselves."""
        self._rounded, self._masters, self._plain = rounded, masters, plain
        self._widener = _unscale.Widener()
        self._aside: dict[int, Tensor | None] = {}  # By id, the plain parameters' earlier gradients.
        self._left: list[int | None] = []  # The versions in which the rounded parameters' gradients were left.

    def open(self, scale: float, taken: Collection[int] = ()) -> None:
        """Make room for scaled gradients. Another optimizer sees to the parameters whose ids are `taken`."""
        if self.scale is None:
            self._forget_zeroed()
            self._aside = {id(p): _own(p.grad) for p in self._plain if id(p) not in taken}
            for parameter in (*self._rounded, *self._plain):
                parameter.grad = None
        elif scale != self.scale:
            for parameter in (*self._rounded, *self._plain):
                if parameter.grad is not None and id(parameter) not in taken:
                    parameter.grad.detach().mul_(scale / self.scale)
        self.scale = scale

    def close(self, *, checked: bool) -> bool:
        """Unscale, and add to the earlier micro-batches. Returns whether all that is not yet `checked` is finite."""
        assert self.scale is not None
        scale, self.scale, aside, self._aside = self.scale, None, self._aside, {}
        incoming = [parameter.grad for parameter in self._rounded]
        self._left = [None if grad is None else grad._version for grad in incoming]
        plain = [parameter for parameter in self._plain if id(parameter) in aside]
        finite = _unscale.in_place(plain, [aside[id(parameter)] for parameter in plain], scale)
        finite &= self._widener.add(self._masters, incoming, scale)
        if finite and self._spoiled:
            finite = _unscale.are_finite([each.grad for each in (*self._masters, *self._plain)])
        self._spoiled = not finite and not checked
        return finite

    def end_window(self) -> None:
        """After a step. The masters' gradients go, since `model.zero_grad()` would not reach them."""
        self.scale, self._spoiled, self._aside, self._left = None, False, {}, []
        for master in self._masters:
            master.grad = None

    def _forget_zeroed(self) -> None:
        """Where `model.zero_grad()` came since the last micro-batch, it counts for the master too."""
        for parameter, master, version in zip(self._rounded, self._masters, self._left, strict=False):
            grad = parameter.grad
            if version is not None and (grad is None or (grad._version != version and not _any(grad))):
                master.grad = None


def _own(grad: Tensor | None) -> Tensor | None:
    """A gradient that is a view of one of DDP's buckets would be overwritten by the next."""
    return grad.clone() if grad is not None and grad._base is not None else grad


def _any(grad: Tensor) -> bool:
    return bool(torch.any(grad._values() if grad.is_sparse else grad))
