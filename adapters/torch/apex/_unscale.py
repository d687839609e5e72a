"""Unscaling gradients and adding them to earlier ones."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mpcore import rules
from mpcore._loss_scale import LARGEST, SMALLEST, LossScale
from mpcore._policy import Policy
from mpcore.rules._symbols import Value
from mpcore.torch._base import internals
from mpcore.torch._base.tensors import widened
from mpcore.torch._model.casting import Casting
from mpcore.torch._step import generic
from mpcore.torch._step.rule_optimizer import from_rule
from mpcore.torch.apex._masters import gradients_of, set_gradients
from mpcore.torch.apex._stepper import AmpStepper

# A scale that may be set to anything, and never moves by itself.
_ANY_SCALE = LossScale(growth_factor=1, backoff_factor=1, min_scale=SMALLEST, max_scale=LARGEST, max_skips=2**31 - 1)


@rules.rule()
def _gather(w: Value, g: Value, *, add: bool) -> Value:
    return w + g if add else g


class Widener:
    """Turns 16-bit gradients into the masters' fp32 ones, in one pass of the step's own kernels.

    To those, the fp32 gradients are weights that a rule overwrites or adds to.
    """

    def __init__(self, masters: Sequence[Tensor]) -> None:
        self._masters = masters
        self._sums: dict[int, Tensor] = {}  # By the master's place. Their memory serves every step.
        self._steppers: dict[bool, AmpStepper] = {}
        self._scales: dict[bool, float] = {}

    def add(self, incoming: Sequence[Tensor | None], scale: float) -> bool:
        """Returns whether the `incoming` gradients were finite."""
        dense = [place for place, g in enumerate(incoming) if g is not None and not g.is_sparse]
        finite = not dense or self._add_dense(incoming, dense, scale)
        if finite and len(dense) == len(incoming):
            return True
        # The kernels store nothing after an overflow, yet scripts look for it in the gradients.
        rest = {place: g for place, g in enumerate(incoming) if g is not None and (g.is_sparse or not finite)}
        for place, gradient in rest.items():
            self._masters[place].grad = _plus(self._masters[place].grad, widened(gradient) * (1 / scale))
        return finite and are_finite(list(rest.values()))

    def _add_dense(self, incoming: Sequence[Tensor | None], places: list[int], scale: float) -> bool:
        if not all(map(self._sums.__contains__, places)):
            self._sums |= {p: torch.empty_like(self._masters[p].detach()) for p in places if p not in self._sums}
            self._steppers, self._scales = {}, {}
        masters, sums = (list(map(each.__getitem__, places)) for each in (self._masters, self._sums))
        earlier = gradients_of(masters)
        adds = any(gradient is not None for gradient in earlier)
        for total, gradient in zip(sums, earlier, strict=True) if adds else ():
            if gradient is not total:
                total.zero_() if gradient is None else total.copy_(gradient.detach().to_dense())
        if len(places) < len(incoming):
            incoming = [None if g is None or g.is_sparse else g for g in incoming]
        stepper = self._stepper(adds, scale)
        stepper.run(list(map(incoming.__getitem__, self._sums)))
        set_gradients(masters, sums)  # While a GPU is at work.
        if skipped := stepper.skipped():
            set_gradients(masters, earlier)
        return not skipped

    def _stepper(self, add: bool, scale: float) -> AmpStepper:
        if add not in self._steppers:
            casting = Casting(nn.Module(), Policy("fp32", loss_scale=_ANY_SCALE))
            self._steppers[add] = AmpStepper(casting, from_rule(_gather(add=add), self._sums.values())).start(casting)
        if self._scales.get(add) != scale:  # Asking the engine would wait for its device.
            self._steppers[add].engine.set_scale(scale)
            self._scales[add] = scale
        return self._steppers[add]


def in_place(parameters: Sequence[Tensor], earlier: Sequence[Tensor | None], scale: float) -> list[Tensor | bool]:
    """For parameters that are their own masters. Returns flags of overflow, and only reading those waits for a GPU."""
    buckets, others = defaultdict[tuple[torch.device, torch.dtype], list[Tensor]](list), []
    for parameter in parameters:
        if (grad := parameter.grad) is None:
            continue
        if grad.is_sparse or grad.requires_grad or grad.dtype not in (torch.float32, torch.float16):
            parameter.grad = grad * (1 / scale)
            others.append(grad)
        else:
            buckets[grad.device, grad.dtype].append(grad)
    flags: list[Tensor | bool] = [not are_finite(others)]
    for (device, _), gradients in buckets.items():
        flags.append(flag := torch.zeros((), dtype=torch.float32, device=device))
        internals.check_and_unscale(gradients, flag, flag.new_full((), 1 / scale))
    for parameter, each in zip(parameters, earlier, strict=True):
        if each is not None:
            parameter.grad = _plus(parameter.grad, each)
    return flags


def are_finite(gradients: Sequence[Tensor | None]) -> bool:
    return bool(np.isfinite(generic.measure(gradients)).all())


def _plus(total: Tensor | None, other: Tensor) -> Tensor:
    if total is None:
        return other
    if total.is_sparse:
        return (other + widened(total)).to(total.dtype)
    return total + other if total.requires_grad else total.add_(other)
