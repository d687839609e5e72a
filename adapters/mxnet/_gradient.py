"""One parameter's gradient, where it is more than MXNet's own arrays: summed in fp32, or open to edits."""

from collections.abc import Callable, Iterator
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from mpcore.mxnet._tensors import classic, rounded, unless_changed, widened


class Gradient:
    """Under grad_req="add" MXNet sums in the parameter's dtype. So before each further backward pass the sum so far
    moves out into fp32. Whoever then looks at the parameter's gradient finds that sum, rounded once; and where they
    change it, as `zero_grad` does, their value counts.
    """

    def __init__(self, parameter: Parameter) -> None:
        self.parameter = parameter
        self.forget()

    def forget(self) -> None:
        self._sums: list[NDArray] = []  # Scaled, for each context.
        self.exposed: NDArray | None = None  # Unscaled, and in the user's hands.

    def before_backward(self, scale: float, copies: slice | None) -> None:
        """`copies` are the contexts that a reduction has left with a copy of the sum, which must not count again."""
        parameter = self.parameter
        if parameter.grad_req != "add" or parameter._grad is None or parameter._grad_stype != "default":
            return self.forget()
        if isinstance(parameter._grad, _Watched):
            return self._drain(parameter._grad.arrays)
        half = parameter._grad[0].dtype == np.float16
        if self._sums or copies or (half and any(array._fresh_grad for array in parameter._data)):
            sums = list(map(widened, self.values(scale)))
            for total in sums[copies] if copies else ():
                total[:] = 0
            self._sums, self.exposed = sums if half else [], None
            for array, total in zip(parameter._grad, sums, strict=True):
                classic(array)[:] = 0 if half else total
            if half:
                parameter._grad = _Watched(parameter._grad, self.show)

    def drop_stale(self) -> None:
        """A context that got no batch still holds the last step's sum, which a reduction would count again."""
        fresh = [array._fresh_grad for array in self.parameter._data or ()]
        if any(fresh) and self.parameter.grad_req == "write":
            for array, is_fresh in zip(self.parameter.list_grad(), fresh, strict=True):
                if not is_fresh:
                    classic(array)[:] = 0

    def show(self) -> None:
        """Put the whole sum back into the parameter's own arrays."""
        if isinstance(watched := self.parameter._grad, _Watched):
            self.parameter._grad = watched.arrays
            self._drain(watched.arrays)
            for array, total in zip(watched.arrays, self._sums, strict=True):
                total.copyto(classic(array))

    def values(self, scale: float) -> list[NDArray]:
        """The scaled gradient on each context: the parameter's own arrays, or more exact ones."""
        self.show()
        arrays = self.parameter.list_grad()
        if not self._sums:
            return list(map(classic, arrays))
        values = []
        for array, total in zip(arrays, self._sums, strict=True):
            exact = total if self.exposed is None else self.exposed.as_in_context(total.context) * scale
            if array.stype == "default":
                exact = unless_changed(exact, rounded(total) if array.dtype == np.float16 else total, widened(array))
            values.append(exact)
        return values

    def expose(self, scale: float) -> NDArray:
        if self.exposed is None:
            self._sums = [widened(value) for value in self.values(scale)]
            self.exposed = self._sums[0] / scale
        return self.exposed

    def _drain(self, arrays: list[NDArray]) -> None:
        for array, total in zip(arrays, self._sums, strict=True):
            total += widened(array)
            classic(array)[:] = 0


class _Watched(list[NDArray]):
    """Stands in for a parameter's list of gradients while they hold only part of the sum, to learn of any look."""

    def __init__(self, arrays: list[NDArray], show: Callable[[], None]) -> None:
        super().__init__(arrays)
        self.arrays, self._show = arrays, show

    def __iter__(self) -> Iterator[NDArray]:
        return iter(self._shown())

    def __getitem__(self, index: Any) -> Any:
        return self._shown()[index]

    def _shown(self) -> list[NDArray]:
        with mx.autograd.pause():
            self._show()
        return self.arrays
