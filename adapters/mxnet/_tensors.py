"""Small operations on NDArrays, and their way to and from a checkpoint."""

from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from mpcore import _rounding
from mpcore._dtypes import Array
from mpcore.checkpoint.tensor import Stored, from_numpy

DTYPES = {"fp16": np.float16, "fp32": np.float32}
PRECISIONS = {dtype: name for name, dtype in DTYPES.items()}


def precision(dtype: Any) -> str | None:
    """The name, "fp16" or "fp32", or else None, for any of the ways in which MXNet holds a dtype."""
    return None if dtype is None else PRECISIONS.get(np.dtype(dtype).type)


def classic(array: NDArray) -> NDArray:
    """The same memory, as the type that the operators of `mx.nd` take."""
    return array.as_nd_ndarray()


def widened(array: NDArray) -> NDArray:
    """A copy that is at least 32 bits wide."""
    return classic(array).astype(np.float32 if array.dtype == np.float16 else array.dtype)


def at_least_fp32(array: NDArray) -> NDArray:
    return widened(array) if array.dtype == np.float16 else array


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
