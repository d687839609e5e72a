"""One optimizer's gradients, from the entry of `scale_loss` to the step."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from mpcore.torch.apex import _unscale


class Gradients:
    def __init__(self) -> None:
        self.scale: float | None = None  # What the model's `.grad` is multiplied by, until it is unscaled.
        self._spoiled = False  # Whether an earlier micro-batch overflowed.
        self._in_window = False  # Whether a micro-batch has been unscaled since the last step.
        self.finite = False  # Whether there were any, and all were finite.
        self.hold([], [], [])

    def hold(self, rounded: Sequence[Tensor], masters: Sequence[Tensor], plain: Sequence[Tensor]) -> None:
        """`rounded` parameters have their unscaled gradients on their `masters`, and `plain` ones on themselves."""
        self._rounded, self._masters, self._plain = rounded, masters, plain
        self._widener = _unscale.Widener(masters)
        self._aside: dict[int, Tensor | None] = {}  # By id, the plain parameters' earlier gradients.

    def open(self, scale: float, taken: Collection[int] = ()) -> None:
        """Make room for scaled gradients. Another optimizer sees to the parameters whose ids are `taken`."""
        if self.scale is None:
            self._forget_cleared()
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
        for parameter, master, gradient in zip(self._rounded, self._masters, incoming, strict=True):
            if gradient is None and master.grad is not None:  # So that `model.zero_grad()` has something to clear.
                parameter.grad = torch.zeros_like(master.grad, dtype=parameter.dtype)
        plain = [parameter for parameter in self._plain if id(parameter) in aside]
        finite = _unscale.in_place(plain, [aside[id(parameter)] for parameter in plain], scale)
        finite &= self._widener.add(incoming, scale)
        if finite and self._spoiled:
            finite = _unscale.are_finite([each.grad for each in (*self._masters, *self._plain)])
        self.finite = finite and (self.finite or not self._in_window)
        self._spoiled, self._in_window = not finite and not checked, True
        return finite

    def end_window(self) -> None:
        """After a step. The masters' gradients go, since `model.zero_grad()` would not reach them."""
        self.scale, self._aside = None, {}
        self._spoiled = self._in_window = self.finite = False
        for master in self._masters:
            master.grad = None

    def _forget_cleared(self) -> None:
        """Where `model.zero_grad()` came since the last micro-batch, it counts for the master too.

        Zeros do not: clipping the model's scaled gradients can give those, and in apex did no harm.
        """
        for parameter, master in zip(self._rounded, self._masters, strict=True) if self._in_window else ():
            if parameter.grad is None:
                master.grad = None


def _own(grad: Tensor | None) -> Tensor | None:
    """A gradient that is a view of one of DDP's buckets would be overwritten by the next."""
    return grad.clone() if grad is not None and grad._base is not None else grad
