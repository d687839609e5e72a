"""An fp32 average of one optimizer's masters. The kernels move it where there is a gradient, and this elsewhere."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from mpcore.torch._base import internals
from mpcore.torch._base.shards import local
from mpcore.torch._base.tensors import fill, laid_out_as
from mpcore.torch._weights.weight import Weight


class Averages:
    """A parameter's average starts at its first step, so that weights which are loaded after `wrap` count."""

    def __init__(self, decay: float | None = None, earlier: Mapping[Tensor, Tensor] = {}) -> None:
        self.decay = decay
        self.tensors = dict(earlier)  # By parameter, each in its layout.

    @property
    def rate(self) -> float:
        return 0.0 if self.decay is None else 1 - self.decay

    def kept_for(self, weight: Weight) -> bool:
        parameter = weight.own
        trains = parameter.requires_grad or parameter.grad is not None
        return self.decay is not None and (trains or weight.parameter in self.tensors)

    def peek(self, weight: Weight) -> Tensor:
        """The average itself, or a copy of the master if it has yet to start."""
        average = self.tensors.get(weight.parameter)
        if average is None or average.shape != weight.own.shape:
            return weight.value()
        return weight.parameter.detach() if average is weight.own else average  # A shard trades places with it.

    def start(self, weights: Iterable[Weight]) -> None:
        for weight in weights if self.decay is not None else ():
            if weight.parameter not in self.tensors and self.kept_for(weight):
                self.tensors[weight.parameter] = weight.value(_beside(weight.parameter))

    def match(self, weights: Iterable[Weight]) -> None:
        """Follow parameters that have moved. One that was resized starts again."""
        for weight in weights if self.tensors else ():
            if (average := self.tensors.get(parameter := weight.parameter)) is not None:
                same = average if average.shape == parameter.shape else weight.value()
                self.tensors[parameter] = laid_out_as(parameter, same, _dtype(parameter))

    def replace(self, parameter: Tensor, saved: Tensor | None) -> None:
        """With a copy of `saved`. Without one, the average starts again."""
        self.tensors.pop(parameter, None)
        if saved is not None and self.decay is not None:
            self.tensors[parameter] = fill(_beside(parameter), saved.detach())

    def follow(self, weights: Iterable[Weight], applied: Tensor | None = None) -> None:
        """After a step. If a device has decided it, `applied` is 1 or 0 there."""
        averages, masters = [], []
        for weight in weights if self.tensors else ():
            if (average := self.tensors.get(weight.parameter)) is None:
                continue
            master = local(weight.value() if weight.has_master else weight.parameter.detach())
            if applied is not None:
                local(average).lerp_(master, (applied * self.rate).to(master))
            elif weight.has_master:  # One at a time, since each is a copy.
                local(average).lerp_(master, self.rate)
            else:
                averages.append(local(average))
                masters.append(master)
        if averages:
            internals.foreach_lerp(averages, masters, self.rate)


def _dtype(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)


def _beside(parameter: Tensor) -> Tensor:
    return torch.empty_like(parameter.detach(), dtype=_dtype(parameter))
