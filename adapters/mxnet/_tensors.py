"""Small operations on NDArrays, and their way to and from a checkpoint."""

from collections.abc import Callable, Sequence
from functools import cache
from operator import is_
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from mpcore import _rounding
from mpcore._dtypes import Array
from mpcore._errors import Error, show
from mpcore.checkpoint.tensor import Stored, from_numpy

DTYPES = {"fp16": np.float16, "fp32": np.float32}
PRECISIONS = {dtype: name for name, dtype in DTYPES.items()}
_ROUNDS_TO_INFINITY = 65520


@cache
def precision(dtype: Any) -> str | None:
    """The name, "fp16" or "fp32", or else None, for any of the ways in which MXNet holds a dtype."""
    return None if dtype is None else PRECISIONS.get(np.dtype(dtype).type)


def is_half(parameter: Any) -> bool:
    return precision(parameter.dtype) == "fp16"


def check_range(name: str, values: Any, error: type[Error]) -> None:
    """Refuse finite values that fp16 would make infinite."""
    if not isinstance(values, NDArray | np.ndarray) or values.dtype not in (np.float32, np.float64):
        return
    sizes = np.abs(values.asnumpy() if isinstance(values, NDArray) else values)
    if (largest := sizes.max(initial=0, where=sizes < np.inf)) >= _ROUNDS_TO_INFINITY:
        raise error(
            f"{show(name)} would be rounded to fp16, but holds {largest:g}, which is beyond its range. "
            "Name its layer in Policy(keep_fp32=...)."
        )


def classic(array: NDArray) -> NDArray:
    """The same memory, as the type that the operators of `mx.nd` take."""
    return array.as_nd_ndarray()


def widened(array: NDArray) -> NDArray:
    """A copy that is at least 32 bits wide."""
    return classic(array).astype(np.float32 if array.dtype == np.float16 else array.dtype)


def at_least_fp32(array: NDArray) -> NDArray:
    return widened(array) if array.dtype == np.float16 else array


def converted(nest: Any, dtypes: Sequence[str], tag: str | None = None) -> Any:
    """A nest's float arrays and its symbols, cast to each of `dtypes` in turn, so that gradients flow back."""

    def convert(value: Any) -> Any:
        if not isinstance(value, NDArray | mx.sym.Symbol):
            return value
        result = plain = value.as_nd_ndarray()
        for dtype in dtypes:
            if isinstance(result, mx.sym.Symbol):
                result = mx.sym.cast(result, dtype=dtype, attr={"__use__": tag} if tag else None)
            elif result.dtype != np.dtype(dtype) and np.dtype(result.dtype).kind == "f":
                # `cast` has no second derivative. `astype` has, but straight on a variable it ignores grad_req="add".
                is_variable = mx.autograd.is_recording() and result.grad is not None
                result = (mx.nd.add_n(result) if is_variable else result).astype(dtype)
        return result if plain is value else result.as_np_ndarray()

    return _mapped(convert, nest)


def without_halves(nest: Any) -> Any:
    """A nest with its fp16 arrays in fp32."""
    return _mapped(lambda x: converted(x, ["float32"]) if isinstance(x, NDArray) and is_half(x) else x, nest)


def _mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    """A container in which nothing changes stays the same object: a block may fill one that it is given."""
    if type(nest) not in (list, tuple, dict):
        return function(nest)
    old = list(nest.values() if isinstance(nest, dict) else nest)
    new = [_mapped(function, item) for item in old]
    if all(map(is_, old, new)):
        return nest
    return dict(zip(nest, new, strict=True)) if isinstance(nest, dict) else type(nest)(new)


def rounded(array: NDArray) -> NDArray:
    """The fp32 values that `array` would have in fp16."""
    return array.astype(np.float16).astype(np.float32)


def dithered(array: NDArray, name: str, steps: int) -> NDArray:
    """An fp32 array, rounded at random to fp16 as the kernels would. That is done on the host: MXNet has no shifts."""
    values = array.asnumpy().ravel()
    key = _rounding.step_key(np.array([_rounding.name_key(name)], np.int32), np.array([steps]).astype(np.int32))
    with np.errstate(all="ignore"):
        result = _rounding.dither(values, key, np.arange(values.size).astype(np.int32), "fp16", np)
        return upload(result.astype(np.float16).reshape(array.shape), array.context)


def unless_changed(exact: NDArray, shown: NDArray, now: NDArray) -> NDArray:
    """`exact` wherever `now` is still what was `shown` of it, and `now` elsewhere. All are fp32."""
    # Reciprocals tell -0 from 0, as the kernels do, and are distinct for distinct fp16 values.
    same = (shown == now) * (mx.nd.reciprocal(shown) == mx.nd.reciprocal(now)) + (shown != shown) * (now != now)
    return mx.nd.where(same, exact, now)


def upload(array: Array, context: mx.Context) -> NDArray:
    with mx.np_shape(mx.is_np_shape() or not (array.ndim and array.size)):  # Else these shapes mean "unknown".
        return mx.nd.ndarray.array(array, context, array.dtype)  # `mx.nd.array` trips a warning of SciPy's.


def store(value: Any) -> Stored | None:
    """An NDArray as a checkpoint holds it: dense, and read when it is written."""
    if not isinstance(value, NDArray):
        return None
    return Stored(from_numpy(np.empty(0, value.dtype)).dtype, value.shape, value.asnumpy)


def fetch(stored: Stored) -> NDArray:
    return upload(stored.numpy(), mx.cpu())
