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
        self._infinite: dict[Tensor, bool] = {}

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
        self._infinite.pop(parameter, None)
        if saved is not None and self.decay is not None:
            self.tensors[parameter] = fill(_beside(parameter), saved.detach())

    def follow(self, weights: Iterable[Weight], applied: Tensor | None = None) -> None:
        """After a step. If a device has decided it, `applied` is 1 or 0 there."""
        averages, masters = [], []
        for weight in weights if self.tensors else ():
            parameter = weight.parameter
            if (average := self.tensors.get(parameter)) is None:
                continue
            if (average.shape, average.device) != (parameter.shape, parameter.device):
                self.match([weight])
            average = local(self.tensors[parameter])
            master = local(weight.value() if weight.has_master else parameter.detach())
            if applied is not None or self._masks(parameter, average):
                rate = self.rate if applied is None else (applied * self.rate).to(master)
                average.add_(torch.where(master == average, 0, master - average) * rate)
            elif weight.has_master:  # One at a time, since each is a copy.
                average.lerp_(master, self.rate)
            else:
                averages.append(average)
                masters.append(master)
        if averages:
            internals.foreach_lerp(averages, masters, self.rate)

    def _masks(self, parameter: Tensor, average: Tensor) -> bool:
        """Whether it began with an infinity, as a bias that masks does. `lerp` would make that NaN."""
        if parameter not in self._infinite:
            self._infinite[parameter] = bool(average.isinf().any())
        return self._infinite[parameter]


def _dtype(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)


def _beside(parameter: Tensor) -> Tensor:
    return torch.empty_like(parameter.detach(), dtype=_dtype(parameter))
