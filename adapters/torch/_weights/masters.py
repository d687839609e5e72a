"""Where a parameter's fp32 value is kept: one small class for each kind of master."""

from typing import Any, Protocol

import torch
from torch import Tensor

from mpcore import _rounding
from mpcore._policy import master_for
from mpcore.torch._base.tensors import HALF, PRECISIONS, blocks, laid_out_as, rounds_to


class Master(Protocol):
    kind: str
    stored: Tensor | None  # What is kept beside the weight, in its layout. The kernels work on it.

    def value(self, weight: Tensor, stored: Tensor) -> Tensor:
        """The master of a block of the weight, from the same block of `stored`. This changes nothing."""

    def assign(self, weight: Tensor, value: Tensor, key: int | None = None) -> None:
        """Set the weight and its master. In a step, `key` is its `step_key`."""

    def take(self, saved: Tensor | None) -> bool:
        """Get ready for a weight that is loaded on its own. Returns whether its `saved` master needs no more room."""


class Own:
    """The weight is its own master."""

    kind = "param"
    stored: Any = None

    def value(self, weight: Tensor, stored: Tensor) -> Tensor:
        return weight

    def assign(self, weight: Tensor, value: Tensor, key: int | None = None) -> None:
        weight.copy_(value)

    def take(self, saved: Tensor | None) -> bool:
        return False


class Copy:
    """Where the weight is no longer the rounded copy, it was edited, and wins."""

    kind = "copy"

    def __init__(self, stored: Tensor) -> None:
        self.stored: Any = stored

    def value(self, weight: Tensor, stored: Tensor) -> Tensor:
        return torch.where(rounds_to(stored, weight), stored, weight)

    def assign(self, weight: Tensor, value: Tensor, key: int | None = None) -> None:
        weight.copy_(self.stored.copy_(value))

    def take(self, saved: Tensor | None) -> bool:
        if saved is not None:
            self.stored.copy_(saved)
        return True


class Split:
    """The weight is the upper half of the master, and `stored` the lower."""

    kind = "split"

    def __init__(self, weight: Tensor) -> None:
        self.stored: Any = torch.empty_like(weight, dtype=torch.int16)

    def value(self, weight: Tensor, stored: Tensor) -> Tensor:
        joined: Tensor = _rounding.join(weight.float(), stored.int(), torch)
        return joined

    def assign(self, weight: Tensor, value: Tensor, key: int | None = None) -> None:
        for upper, lower, source in blocks(weight, self.stored, value):
            upper.copy_(_rounding.split_weight(source.float(), torch))
            lower.copy_(_rounding.split_remainder(source.float(), torch))

    def take(self, saved: Tensor | None) -> bool:
        self.stored.zero_()  # A remainder is only right for the weight that it came from.
        return False


class Stochastic(Own):
    """There is no master. A step rounds at random, and a load to the nearest value."""

    kind = "stochastic"

    def assign(self, weight: Tensor, value: Tensor, key: int | None = None) -> None:
        if key is None:
            return super().assign(weight, value)
        order = sorted(range(weight.ndim), key=weight.stride, reverse=True)  # The kernels count elements in memory.
        start = 0
        for target, source in blocks(weight.permute(order), value.permute(order)):
            elements = torch.arange(start, start := start + source.numel(), device=source.device).int()
            target.copy_(_rounding.dither(source, key, elements.view(source.shape), PRECISIONS[weight.dtype], torch))

    def take(self, saved: Tensor | None) -> bool:
        return True


OWN: Master = Own()


def kind_for(master: str, dtype: torch.dtype) -> str:
    """The kind of master that a policy's `master` gives a weight of `dtype`."""
    return master_for(master, PRECISIONS[dtype]) if dtype in HALF else OWN.kind


def make(kind: str, weight: Tensor, value: Tensor) -> Master:
    """Set `weight` to `value`, and return its master. A copy may keep the memory of `value`."""
    made: Master = OWN
    if kind == "copy":
        made = Copy(laid_out_as(weight, value, torch.float32))
    elif kind != OWN.kind:
        made = Split(weight) if kind == "split" else Stochastic()
    made.assign(weight, value)
    return made


def step_key(name: str, steps: int) -> int:
    return int(_rounding.step_key(*torch.tensor([[_rounding.name_key(name)], [steps]], device="cpu").int()))


def became(master: Tensor, dtype: torch.dtype, weight: Tensor) -> Tensor:
    """Where `weight`, in whatever dtype it has now, is what a run with `dtype` weights made of `master`.

    In bf16, ties went to even for a copy, and away from zero for a split master.
    """
    roundings = [master.to(dtype)]
    if torch.bfloat16 in (dtype, weight.dtype):  # One fp16 value in eight is a tie in bf16.
        roundings.append(_rounding.split_weight((master if dtype is torch.bfloat16 else roundings[0]).float(), torch))
    return torch.stack([rounds_to(rounded, weight) for rounded in roundings]).any(0)
