"""One parameter's gradient on one context, as backward passes leave it and as the user finds it.

MXNet has no hook for the end of a backward pass. But a pass sets a flag on each weight that it reaches, and every use
of an array asks for its `handle`. So the weight and its gradient each get a class of their own. A "look" is any use of
the gradient's array or of a view of it, and the first one after a pass unscales and checks the gradient.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter, ParameterDict, utils
from mxnet.ndarray import NDArray

from mpcore._errors import ConfigError, show
from mpcore.mxnet import _by_hand
from mpcore.mxnet._subclass import HANDLE, plain_type, subclass, watcher
from mpcore.mxnet._twin import FLAG, USES, Twin

_ALIASES = ("detach", "as_np_ndarray", "as_nd_ndarray", "__getitem__")  # Their results may share the memory.


class Source(Protocol):
    """A trainer's loss scale."""

    scales: bool  # Whether it is ever other than 1.
    shows_true_scale: bool  # Whether a look takes it out.

    def collect(self) -> None:
        """Have each of its gradients `note` the passes so far."""

    def divisor(self) -> float | None:
        """What a look divides a gradient by, if a pass that is not yet collected went through this scale."""


class WatchedGradient:
    def __init__(self, parameter: Parameter, replica: int) -> None:
        self._weight, self._shown = parameter._data[replica], parameter._grad[replica]
        self.name, self._adds = parameter.name, parameter.grad_req == "add"
        self._operators = _by_hand.weight_operators(parameter, replica)
        self._twin: Twin | None = None
        self._uses = 0  # Of an fp16 weight, in the graphs that were recorded since the last pass.
        self.seen: NDArray | None = None  # A gradient that stays scaled, as the user first found it.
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

    def use(self) -> NDArray:
        """What a recorded operation reads in the place of an fp16 weight."""
        self.catch_up()
        self._uses += 1
        if self._uses <= USES:
            return self._weight
        if self._twin is None:
            self._twin = Twin(self._weight, "add" if self._adds else "write")
            self._watch()
        return self._twin.read()

    def note(self) -> None:
        """Take note of the passes since the last call."""
        if not self._was_reached():
            return
        self._uses, self.seen = 0, None
        found = ((source, divisor) for source in self.sources if (divisor := source.divisor()))
        origin, divisor = next(found, (None, 1.0))
        if not self._adds or ((self.origins - {origin} or self.overflowed()) and self._was_cleared()):
            self.origins, self._finite = set(), None
        self.origins.add(origin)
        self.is_fresh, self.divisor = True, divisor
        FLAG.fset(self._weight, False)  # Last, so that the next call makes up for one that Ctrl-C cut short.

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
        self._uses, self.seen = 0, None

    def catch_up(self) -> None:
        """`note` any new pass, together with all the other gradients that it reached."""
        if self._was_reached():
            for source in self.sources:
                source.collect()
            self.note()

    def _was_reached(self) -> bool:
        if self._twin:
            self._twin.hand_over(self.array)
        return bool(FLAG.fget(self._weight))

    def _was_cleared(self) -> bool:
        """Whether `zero_grad` dropped the earlier passes. Without a separate array, any look is taken for that."""
        return self.divisor is None and not (self.is_apart and self.array.asnumpy().any())

    def _watch(self) -> None:
        weight, shown, plain = self._weight, self._shown, plain_type(type(self._weight))

        def on_use(handle: Any) -> Any:
            self.look()
            if any(origin and origin.scales and not origin.shows_true_scale for origin in self.origins):
                if _by_hand.called_from(utils.clip_global_norm):
                    raise _by_hand.clipping_refused(self.name)
                if _by_hand.called_from(Parameter.zero_grad, ParameterDict.zero_grad):
                    self.seen = None
                elif self.seen is None and self.array.stype == "default":
                    with mx.autograd.pause():
                        self.seen = self.array.copy()
            return handle

        def weight_handle(array: NDArray) -> Any:
            if self._uses > USES and _by_hand.called_from(mx.autograd.grad):
                raise ConfigError(
                    f"{show(self.name)} is in fp16 and was used more than {USES} times, so its gradient is summed in "
                    "an fp32 array that `autograd.grad` cannot see. Call `backward`, or name it in `keep_fp32`."
                )
            return HANDLE.__get__(array)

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
        members = self._operators | ({"handle": property(weight_handle, HANDLE.__set__)} if self._twin else {})
        subclass(weight, grad=grad, _fresh_grad=property(is_fresh, set_fresh), **members)
        watcher(on_use, _ALIASES, _mpcore=self)(shown)


def refuse_clipping(gradients: Sequence[WatchedGradient]) -> None:
    """Those of one step, if the user has shrunk them while they were scaled."""
    seen = [(each, each.seen) for each in gradients if each.seen is not None and not each.overflowed()]
    clipped = [each for each, before in seen if _by_hand.was_clipped(before, each.array)]
    if clipped or (seen and _by_hand.were_wiped([(each.seen, each.array) for each in gradients if each.is_fresh])):
        raise _by_hand.clipping_refused((clipped or gradients)[0].name)
    for gradient in gradients:
        gradient.seen = None


def note_passes(parameters: Iterable[Parameter]) -> None:
    """Before a forward pass, so that its backward pass is told from the last one even if `scale` is not called."""
    for parameter in parameters:
        for gradient in WatchedGradient.of(parameter):
            gradient.catch_up()
