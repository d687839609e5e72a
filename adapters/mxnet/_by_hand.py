"""What a program does by hand to fp16 weights and to scaled gradients, and that 16 bits would silently spoil."""

import operator
import sys
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from mpcore._errors import ConfigError, show, warn
from mpcore.mxnet._subclass import plain_type, subclass
from mpcore.mxnet._tensors import classic, is_half, widened
from mpcore.mxnet._weight import Weight

_SMALL = 2**-6  # A relative change below this is less than 32 steps of fp16, so its rounding shows.
_FACTORS = ("mul", "rmul", "imul", "truediv", "itruediv")
_TERMS = ("add", "radd", "iadd", "sub", "rsub", "isub")


def called_from(*functions: Callable[..., Any]) -> bool:
    """Whether one of these functions of MXNet's is using the array whose handle is asked for."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(("mpcore.", "mxnet.")):
        if any(frame.f_code is function.__code__ for function in functions):
            return True
        frame = frame.f_back
    return False


def clipping_refused(name: str) -> ConfigError:
    return ConfigError(
        f"The gradient of {show(name)} is clipped by hand, but beside fp16 weights it is multiplied by the loss scale, "
        "so the step would be wrong. Pass `clip_norm` to `wrap`, or edit `trainer.gradients()`, which are unscaled."
    )


def was_clipped(before: NDArray, after: NDArray) -> bool:
    """Whether an edit shrank a scaled gradient. Masks, and means over some micro-batches, are right at any scale."""
    old, new = (classic(array).asnumpy().astype(np.float64) for array in (before, after))
    if not (np.isfinite(old).all() and np.isfinite(new).all()):
        return False
    changed = (new != old) & (new != 0)
    if not changed.any() or (np.abs(new) > np.abs(old)).any() or (new * old < 0).any():
        return False
    count = round(float(np.linalg.norm(old[changed]) / np.linalg.norm(new[changed])))
    limits = np.finfo(after.dtype)
    return count > 64 or not np.allclose(new, old / count, rtol=limits.eps, atol=limits.smallest_subnormal)


def were_wiped(pairs: Sequence[tuple[NDArray | None, NDArray]]) -> bool:
    """Whether all the gradients went from before to after as clipping takes them when its fp16 norm overflows."""
    if any(before is None for before, _ in pairs) or any(after.asnumpy().any() for _, after in pairs):
        return False
    halves = (before.asnumpy() for before, _ in pairs if before is not None and is_half(before))
    return bool(np.finfo(np.float16).max < sum(np.square(x, dtype=np.float64).sum() for x in halves) < np.inf)


def weight_operators(parameter: Parameter, replica: int) -> dict[str, Any]:
    """For the class of an fp16 weight's array: arithmetic in place reaches the master, and other small steps warn."""
    weight = parameter._data[replica]
    plain = plain_type(type(weight))

    def watching(name: str) -> Callable[[Any, Any], Any]:
        own = getattr(plain, f"__{name}__")

        def method(array: Any, other: Any) -> Any:
            engine = getattr(parameter._trainer, "mpcore_engine", None)
            if mx.autograd.is_recording() or not engine or not is_half(parameter):
                return own(array, other)
            if array is weight and name.startswith("i") and _edit_master(parameter, replica, name, other):
                return array
            # Before the first step it is an initialisation, which happens once.
            if engine.progress.scaler.steps and not engine.told_of_small_edits and _is_small(name, array, other):
                engine.told_of_small_edits = True
                warn(
                    f"A small step is computed from {show(parameter.name)}, which is in fp16, where it is rounded "
                    "away. For an EMA pass `average=` to `wrap`. Make other edits inside `with trainer.as_fp32():`."
                )
            result = own(array, other)
            if name in ("sub", "rsub") and isinstance(result, NDArray):  # As in `ema += 0.001 * (weight - ema)`.
                subclass(result, **{f"__{each}__": operators[f"__{each}__"] for each in _FACTORS[:2]})
            return result

        return method

    operators = {f"__{name}__": watching(name) for name in (*_FACTORS, *_TERMS)}
    return operators if is_half(parameter) else {}


def _edit_master(parameter: Parameter, replica: int, name: str, other: Any) -> bool:
    weight = Weight.of(parameter)
    if not weight.masters or not isinstance(other, Real | NDArray) or getattr(other, "stype", "default") != "default":
        return False
    weight.match_parameter()
    if weight.masters:
        other = classic(other).astype(np.float32) if isinstance(other, NDArray) else other
        value = getattr(operator, name)(weight.value(replica), other)
        value.copyto(weight.masters[replica])
        value.copyto(classic(parameter._data[replica]))
    return bool(weight.masters)


def _is_small(name: str, array: NDArray, other: Any) -> bool:
    if name in _FACTORS:
        factor = abs(float(other)) if isinstance(other, Real) else 1.0
        return 0 < abs(factor - 1) < _SMALL or ("mul" in name and 0 < factor < _SMALL)
    if not isinstance(other, NDArray) or other.shape != array.shape:
        return False
    step, size = (widened(x).abs().mean().asscalar() for x in (other, array))
    return bool(0 < step < size * _SMALL / 8)
