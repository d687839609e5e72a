"""One optimizer's gradients, from the entry of `scale_loss` to the step."""

from collections.abc import Collection, Sequence
from itertools import repeat

import torch
from torch import Tensor

from mpcore.torch._base import internals
from mpcore.torch.apex import _unscale
from mpcore.torch.apex._masters import set_gradients


class AmpGradients:
    """A window is the micro-batches of one step."""

    def __init__(self) -> None:
        self.scale: float | None = None  # What the model's `.grad` is multiplied by, until it is unscaled.
        self.in_window = False  # Whether a micro-batch has been unscaled since the last step.
        self.finite = False  # Whether there were any, and all were finite.
        self._spoiled = False  # Whether one overflowed that no scaler has heard of.
        self._unreduced = False  # Whether the unscaled gradients have yet to go through DDP's all-reduce.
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
            if self._unreduced:
                self._put_back(scale)
        elif scale != self.scale:
            for parameter in (*self._rounded, *self._plain):
                if parameter.grad is not None and id(parameter) not in taken:
                    parameter.grad.detach().mul_(scale / self.scale)
        self.scale = scale

    def close(self, *, checked: bool, reduced: bool = True) -> bool:
        """Unscale, and add to the earlier micro-batches. Returns whether all that is not yet `checked` is finite."""
        if self.scale is None:
            finite, self._spoiled = not self._spoiled, self._spoiled and not checked
            return finite
        scale, self.scale, aside, self._aside = self.scale, None, self._aside, {}
        incoming = [parameter.grad for parameter in self._rounded]
        for place in [place for place, gradient in enumerate(incoming) if gradient is None]:
            if (earlier := self._masters[place].grad) is not None:  # So that `model.zero_grad()` has one to clear.
                self._rounded[place].grad = torch.zeros_like(earlier, dtype=self._rounded[place].dtype)
        plain = [parameter for parameter in self._plain if id(parameter) in aside]
        overflows = _unscale.in_place(plain, [aside[id(parameter)] for parameter in plain], scale)
        finite = self._widener.add(incoming, scale) and not any(overflows)
        if finite and self._spoiled:
            finite = _unscale.are_finite([each.grad for each in (*self._masters, *self._plain)])
        # What an earlier step left in `.grad` has not been checked.
        self.finite = finite and (self.finite if self.in_window else all(each is None for each in aside.values()))
        self._spoiled, self._unreduced, self.in_window = not finite and not checked, not reduced, True
        return finite

    def drop_overflowed(self) -> None:
        """After a skipped step. A script that never clears its fp32 gradients would keep the overflow for good."""
        for parameter in self._plain:
            if parameter.grad is not None and not _unscale.are_finite([parameter.grad]):
                parameter.grad = None

    def forget(self) -> None:
        """Drop the window so far. The masters' gradients go, since `model.zero_grad()` would not reach them."""
        self._aside = dict.fromkeys(self._aside)
        self._spoiled = self._unreduced = self.in_window = self.finite = False
        set_gradients(self._masters, repeat(None))

    def _put_back(self, scale: float) -> None:
        """Scale the earlier micro-batches again, into the model's `.grad`, which is all that DDP reduces."""
        for parameter, master in zip(self._rounded, self._masters, strict=True):
            if master.grad is not None:
                parameter.grad, master.grad = (master.grad * scale).to(parameter.dtype), None
        for parameter in self._plain:
            if (earlier := self._aside.get(id(parameter))) is not None:
                parameter.grad, self._aside[id(parameter)] = earlier * scale, None

    def _forget_cleared(self) -> None:
        """Where `model.zero_grad()` came since the last micro-batch, it counts for the master too.

        Zeros do not: clipping the model's scaled gradients can give those, and in apex did no harm.
        """
        for parameter, master in zip(self._rounded, self._masters, strict=True) if self.in_window else ():
            if parameter.grad is None:
                master.grad = None


def _own(grad: Tensor | None) -> Tensor | None:
    """A gradient that is a view of one of DDP's buckets would be overwritten by the next."""
    return grad.clone() if grad is not None and internals.base(grad) is not None else grad
