"""One parameter's gradient, where it is more than MXNet's own arrays: summed in fp32, or open to edits."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from mpcore.mxnet._tensors import is_half, rounded, unless_changed, widened
from mpcore.mxnet._watched import WatchedGradient


class Accumulator:
    """Under grad_req="add" MXNet sums in the parameter's dtype. So before each further backward pass an fp16 sum
    moves out into fp32. Whoever then looks at the parameter's gradient finds that sum, rounded once; and where they
    change it, as `zero_grad` does, their value counts.
    """

    def __init__(self, parameter: Parameter) -> None:
        self.parameter = parameter
        self._drained: list[WatchedGradient] = []  # Those that hold only part of the sum.
        self.reset()

    def reset(self) -> None:
        self.show()
        self._sums: list[NDArray] = []  # At the scale of the parameter's own arrays, for each context.
        self.unscaled: NDArray | None = None  # Unscaled, and in the user's hands.

    def before_backward(self, scale: float, copies: slice | None) -> None:
        """`copies` are the contexts that a reduction has left with a copy of the sum, which must not count again."""
        parameter = self.parameter
        if parameter.grad_req != "add" or parameter._grad is None or parameter._grad_stype != "default":
            return self.reset()
        if self._drained:
            return self._drain()
        half, gradients = is_half(parameter), WatchedGradient.of(parameter)
        if self._sums or copies or (half and any(gradient.is_fresh for gradient in gradients)):
            sums = list(map(widened, self.values(scale)))
            for total in sums[copies] if copies else ():
                total[:] = 0
            self._sums, self._drained = (sums, gradients) if half else ([], [])
            self.unscaled = None
            for gradient, total in zip(gradients, sums, strict=True):
                gradient.array[:], gradient.on_look = (0, self.show) if half else (total, None)

    def drop_stale(self) -> None:
        """A context that got no batch still holds the last step's sum, which a reduction would count again."""
        gradients = WatchedGradient.of(self.parameter)
        if any(gradient.is_fresh for gradient in gradients) and self.parameter.grad_req == "write":
            for gradient in gradients:
                if not gradient.is_fresh:
                    gradient.array[:] = 0

    def show(self) -> None:
        """Put the whole sum back into the parameter's own arrays."""
        if self._drained:
            self._drain()
            for gradient, total in zip(self._drained, self._sums, strict=True):
                total.copyto(gradient.array)
                gradient.on_look = None
            self._drained = []

    def values(self, scale: float) -> list[NDArray]:
        """The gradient on each context, at the `scale` of the parameter's own arrays: those, or more exact ones."""
        self.show()
        arrays = [gradient.array for gradient in WatchedGradient.of(self.parameter)]
        if not self._sums:
            return arrays
        values = []
        for array, total in zip(arrays, self._sums, strict=True):
            exact = total if self.unscaled is None else self.unscaled.as_in_context(total.context) * scale
            if array.stype == "default":
                exact = unless_changed(exact, rounded(total) if array.dtype == np.float16 else total, widened(array))
            values.append(exact)
        return values

    def unscale(self, scale: float) -> NDArray:
        if self.unscaled is None:
            self._sums = [widened(value) for value in self.values(scale)]
            self.unscaled = self._sums[0] / scale
        return self.unscaled

    def _drain(self) -> None:
        for gradient, total in zip(self._drained, self._sums, strict=True):
            total += widened(gradient.array)
            gradient.array[:] = 0


class UnscaledGradients(dict[str, NDArray]):
    """What `gradients()` returns. Assigning an entry edits it in place, and is the only edit that drops an overflow."""

    def __init__(self, accumulators: Mapping[str, Accumulator], scale: float) -> None:
        super().__init__({name: accumulator.unscale(scale) for name, accumulator in accumulators.items()})
        self._accumulators = accumulators

    def __setitem__(self, name: str, value: Any) -> None:
        if value is not self[name]:
            self[name][:] = value
            for gradient in WatchedGradient.of(self._accumulators[name].parameter):
                gradient.forget_overflow()
