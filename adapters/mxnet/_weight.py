"""One parameter's fp32 masters, the rule that the weight wins over them, and the values that it is given."""

from functools import partial
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from mpcore._errors import CheckpointError, ConfigError, show
from mpcore.mxnet import _statistics
from mpcore.mxnet._tensors import check_range, classic, is_half, precision, rounded, unless_changed, upload, widened


class Weight:
    """A parameter in training. It hangs on the parameter, so that every trainer and every load shares it.

    Loads only leave a master here. It is weighed against the parameter when its value is next needed, so the order
    of loading parameters and states cannot matter, and neither need wait for a deferred shape.
    """

    is_operand = False  # Whether a product rounds it to fp16.
    saved_shape: tuple[int, ...] | None = None  # That of the states which were loaded for it.
    _is_stochastic = False

    def __init__(self, parameter: Parameter) -> None:
        self.parameter = parameter
        self.masters: list[NDArray] = []  # After `match_parameter`, one for each context of an fp16 parameter.
        self._followed: object = None  # The parameter's list of arrays, which Gluon replaces whenever they change.

    @classmethod
    def of(cls, parameter: Parameter) -> "Weight":
        """The parameter's own `Weight`, or else one that goes away with its caller."""
        weight: Weight = vars(parameter).get("_mpcore") or cls(parameter)
        return weight

    def attach(self) -> None:
        """Stay with the parameter, and see the values that it is given before they are rounded.

        Gluon has no hooks for that, so these stand in for the methods of this one parameter.
        """
        vars(self.parameter).update(
            _mpcore=self,
            cast=self._cast,
            set_data=self._set_data,
            _load_init=self._load_init,
            _finish_deferred_init=self._initialize,
        )

    @property
    def is_half(self) -> bool:
        return is_half(self.parameter)

    @property
    def is_rounded(self) -> bool:
        return self.is_operand or self.is_half

    @property
    def dithers(self) -> bool:
        """Whether updates are rounded into it at random, in the place of a master."""
        return self._is_stochastic and self.is_half

    def use(self, master: str) -> None:
        """Follow this master policy from now on."""
        self._is_stochastic, self._followed = master == "stochastic", None
        if self.dithers:
            self.restore(self.masters[0] if self.masters else None)

    def value(self, replica: int = 0) -> NDArray:
        """The value that the next step would start from, as a new array."""
        with mx.autograd.pause():
            now = widened(self.parameter.list_data()[replica])
            if not self.masters or self.masters[0].shape != now.shape or now.dtype is not np.float32 or self.dithers:
                return now
            master = self.masters[min(replica, len(self.masters) - 1)].as_in_context(now.context)
            return unless_changed(master, rounded(master), now)

    def known_value(self) -> Any:
        """Its value; or, while its shape is deferred, what an early `set_data` left; or None."""
        parameter = self.parameter
        if parameter._data is None:
            return parameter._deferred_init[3] if parameter._deferred_init else None
        return self.value()

    def match_parameter(self) -> None:
        """Catch up with a parameter that was initialized, loaded, moved or cast."""
        arrays = self.parameter.list_data()
        if arrays is self._followed:
            return
        if (saved := self.masters[0].shape if self.masters else self.saved_shape) not in (None, arrays[0].shape):
            raise CheckpointError(
                f"{show(self.parameter.name)}: expected states of shape {arrays[0].shape}, which the first batch gave "
                f"it, found that those loaded before have {saved}. Load the states of this net."
            )
        if self.dithers:
            self.masters = []
        elif self.is_half:
            self.masters = [self.value(replica) for replica in range(len(arrays))]
        else:
            self.reconcile()
            self.masters = []
        self._followed = arrays

    def reconcile(self) -> None:
        """Give an fp32 weight what an fp16 run knew beyond it. The master stays for a later load."""
        if self.masters and not self.is_half:
            for replica, array in enumerate(self.parameter._data or ()):
                self.value(replica).copyto(classic(array))

    def restore(self, master: NDArray | None) -> None:
        if self.dithers and self.parameter._data is not None:  # Before that, its shape has yet to be checked.
            master = None
        self.masters, self._followed = [] if master is None else [master], None

    def assign(self, value: NDArray) -> None:
        """Set both the parameter and its master."""
        parameter = self.parameter
        data = value.astype(parameter.dtype, copy=False)
        data = data.as_np_ndarray() if mx.is_np_array() else data
        if parameter._data is None:
            type(parameter)._load_init(parameter, data, None)
        else:
            type(parameter).set_data(parameter, data)
        _statistics.forget(parameter)
        self.restore(value.astype(np.float32, copy=False) if self.is_half else None)

    def convert(self, dtype: Any) -> None:
        """Change the parameter's dtype, losing no bit of its fp32 value."""
        parameter = self.parameter
        if precision(parameter.dtype) == precision(dtype):
            return
        value = self.known_value()
        type(parameter).cast(parameter, dtype)
        parameter._var = None  # Its symbol remembers the dtype.
        if value is not None:
            self.assign(widened(value))

    def _cast(self, dtype: Any) -> None:
        """The user's own `net.cast` has the last word: after "float32" no product rounds."""
        if precision(dtype) and precision(self.parameter.dtype):
            with mx.autograd.pause():
                if precision(dtype) == "fp16":
                    check_range(self.parameter.name, self.known_value(), ConfigError)
                self.convert(dtype)
        else:
            type(self.parameter).cast(self.parameter, dtype)
        self.is_operand = False

    def _set_data(self, data: Any) -> None:
        type(self.parameter).set_data(self.parameter, self._fitted(data))
        if not mx.autograd.is_training():  # Else it is no load: a user's norm is updating its statistics.
            _statistics.forget(self.parameter)
        self._was_given(data)

    def _load_init(self, data: NDArray, ctx: Any, cast_dtype: bool = False, dtype_source: str = "current") -> None:
        given = data if cast_dtype and dtype_source == "saved" else self._fitted(data)
        type(self.parameter)._load_init(self.parameter, given, ctx, cast_dtype, dtype_source)
        _statistics.forget(self.parameter)
        self._was_given(data)

    def _initialize(self) -> None:
        """Draw the first values in fp32, so that a deferred shape starts from what a known one would."""
        parameter, loaded, dtype = self.parameter, self.masters, self.parameter.dtype
        if not (self.is_rounded and parameter._deferred_init and parameter._deferred_init[3] is None):
            type(parameter)._finish_deferred_init(parameter)
            return
        parameter._dtype, self.masters = np.float32, []
        try:
            type(parameter)._finish_deferred_init(parameter)
            check_range(parameter.name, parameter._data[0], ConfigError)
        finally:
            with mx.autograd.pause():
                self.convert(dtype)
            self.masters = loaded or self.masters

    def _fitted(self, data: Any) -> Any:
        """`data` in the parameter's dtype, if one of the two is fp16."""
        if self.is_rounded:
            check_range(self.parameter.name, data, ConfigError)
        if self._is_wider(data):
            return data.astype(np.float16)
        narrower = precision(self.parameter.dtype) == "fp32" and isinstance(data, NDArray) and is_half(data)
        return data.astype(np.float32) if narrower else data

    def _was_given(self, data: Any) -> None:
        if self._is_wider(data):
            self._offer(data)
        with mx.autograd.pause():
            self.reconcile()

    def _is_wider(self, data: Any) -> bool:
        return self.is_half and isinstance(data, NDArray | np.ndarray) and data.dtype in (np.float32, np.float64)

    def _offer(self, data: Any) -> None:
        with mx.autograd.pause():
            offered = upload(np.asarray(data if isinstance(data, np.ndarray) else data.asnumpy(), np.float32), mx.cpu())
            if self.masters and self.masters[0].shape == offered.shape:
                master = self.masters[0].as_in_context(mx.cpu())  # Its own rounding, upcast, adds nothing to it.
                offered = unless_changed(master, rounded(master), offered)
            self.restore(offered)


def reduce_exactly(parameter: Parameter) -> None:
    """`save_parameters` and `reset_ctx` take the mean over the contexts, which for three equal values is another."""
    vars(parameter)["_reduce"] = partial(_reduced, parameter)


def _reduced(parameter: Parameter) -> NDArray:
    arrays = parameter._data or []
    if len(arrays) > 1 and parameter._stype == "default":
        first = arrays[0].asnumpy()
        if all(np.array_equal(first, array.asnumpy()) for array in arrays[1:]):
            return arrays[0].copyto(mx.cpu())
    return type(parameter)._reduce(parameter)
