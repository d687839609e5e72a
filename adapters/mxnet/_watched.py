"""One parameter's gradient on one context, as backward passes leave it and as the user finds it.

MXNet has no hook for the end of a backward pass. But a pass sets a flag on each weight that it reaches, and every use
of an array asks for its `handle`. So the weight and its gradient each get a class of their own. A "look" is any use of
the gradient's array or of a view of it, and the first one after a pass unscales and checks the gradient.
"""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from mpcore.mxnet._subclass import HANDLE, plain_type, subclass, watcher

_FLAG = NDArray._fresh_grad
_ALIASES = ("detach", "as_np_ndarray", "as_nd_ndarray", "__getitem__")  # Their results may share the memory.


class Source(Protocol):
    """A trainer's loss scale."""

    scales: bool  # Whether it is ever other than 1.

    def collect(self) -> None:
        """Have each of its gradients `note` the passes so far."""

    def divisor(self) -> float | None:
        """What a look divides a gradient by, if a pass that is not yet collected went through this scale."""


class WatchedGradient:
    def __init__(self, parameter: Parameter, replica: int) -> None:
        self._weight, self._shown = parameter._data[replica], parameter._grad[replica]
        self._adds = parameter.grad_req == "add"
        self.array: NDArray = NDArray.detach(self._shown)  # The same memory. Using it is no look.
        self.sources: list[Source] = []  # Those of the trainers that hold the parameter come first.
        self.origins: set[Source | None] = set()  # The scales that its passes went through. None is a bare pass.
        self.is_fresh = False
        self.divisor: float | None = None  # What the next look divides by. None if no pass is waiting for one.
        self.on_look: Callable[[], None] | None = None
        self._finite: NDArray | None = None  # Whether it was finite at the first look, before any edit.
        self._written: NDArray | None = None  # Where passes add, if that is not `array`.
        if NDArray.grad.fget(self._weight) is None:  # A copied or unpickled net has lost the link.
            mx.autograd.mark_variables(self._weight, self._shown, parameter.grad_req)
        self._watch()

    @staticmethod
    def of(parameter: Parameter) -> "list[WatchedGradient]":
        """One for each context. They last as long as Gluon's arrays, and all trainers share them."""
        arrays = parameter._grad or ()
        return [getattr(array, "_mpcore", None) or WatchedGradient(parameter, k) for k, array in enumerate(arrays)]

    @property
    def is_apart(self) -> bool:
        return self._written is not None

    def keep_apart(self) -> None:
        """Under grad_req="add", show the user a separate array: MXNet would add scaled terms to an unscaled sum."""
        if self._adds and not self.is_apart and self.array.stype == "default":
            self.look()
            self._written, self.array = self.array, self.array.copy()
            self._written[:] = 0
            spare = self.array.detach()
            spare.handle, self._shown.handle = HANDLE.__get__(self._shown), spare.handle

    def note(self) -> None:
        """Take note of the passes since the last call."""
        if not _FLAG.fget(self._weight):
            return
        found = ((source, divisor) for source in self.sources if (divisor := source.divisor()))
        origin, divisor = next(found, (None, 1.0))
        if not self._adds or ((self.origins - {origin} or self.overflowed()) and self._was_cleared()):
            self.origins, self._finite = set(), None
        self.origins.add(origin)
        self.is_fresh, self.divisor = True, divisor
        _FLAG.fset(self._weight, False)  # Last, so that the next call makes up for one that Ctrl-C cut short.

    def look(self, *, check: bool = True) -> None:
        """Bring the gradient to the scale at which it is shown, and `check` it before an edit can hide an overflow."""
        self.catch_up()
        if self.divisor is None and self.on_look is None:
            return
        with mx.autograd.pause():
            divisor, self.divisor = self.divisor or 1.0, None
            if self.on_look:
                self.on_look()
            new = self.array if self._written is None else self._written
            if divisor != 1:
                new *= 1 / divisor
            if self._written is not None:
                self.array += new
                new[:] = 0
            values = self.array if self.array.stype == "default" else self.array.data
            if check and self.is_fresh and any(self.origins) and values.size:
                finite = mx.nd.all_finite(values)
                self._finite = finite if self._finite is None else self._finite * finite

    def overflowed(self) -> bool:
        """Whether a look found values that were not finite."""
        return self._finite is not None and not self._finite.asnumpy().all()

    def forget_overflow(self) -> None:
        self._finite = None

    def spoil(self, array: NDArray) -> None:
        """Put an overflow that a look found back into `array`, as NaNs, which no clipping removes."""
        if self.overflowed():
            array *= np.nan

    def clear(self) -> None:
        """After a step."""
        self.is_fresh, self.origins, self._finite = False, set(), None

    def catch_up(self) -> None:
        """`note` any new pass, together with all the other gradients that it reached."""
        if _FLAG.fget(self._weight):
            for source in self.sources:
                source.collect()
            self.note()

    def _was_cleared(self) -> bool:
        """Whether `zero_grad` dropped the earlier passes. Without a separate array, any look is taken for that."""
        return self.divisor is None and not (self.is_apart and self.array.asnumpy().any())

    def _watch(self) -> None:
        weight, shown, plain = self._weight, self._shown, plain_type(type(self._weight))

        def on_use(handle: Any) -> Any:
            self.look()
            return handle

        def is_fresh(array: NDArray) -> bool:
            self.catch_up()
            return self.is_fresh

        def set_fresh(array: NDArray, value: bool) -> None:
            self.catch_up()
            if not value:
                self.clear()
            self.is_fresh = bool(value)

        # A view has the class of its array, and a gradient of its own.
        grad = property(lambda array: shown if array is weight else plain.grad.fget(array))
        subclass(weight, grad=grad, _fresh_grad=property(is_fresh, set_fresh))
        watcher(on_use, _ALIASES, _mpcore=self)(shown)


def note_passes(parameters: Iterable[Parameter]) -> None:
    """Before a forward pass, so that its backward pass is told from the last one even if `scale` is not called."""
    for parameter in parameters:
        for gradient in WatchedGradient.of(parameter):
            gradient.catch_up()
