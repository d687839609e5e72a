"""Raw addresses, and their safety against MXNet's asynchronous engine. They live here alone."""

import ctypes
from collections.abc import Sequence

import mxnet as mx
from mxnet.base import _LIB, check_call
from mxnet.ndarray import NDArray


def quiesce() -> None:
    """Wait for all queued work. `wait_to_read` would leave readers pending, to see what a kernel then writes."""
    mx.nd.waitall()


def addresses(arrays: Sequence[NDArray]) -> list[int]:
    """Good until the next operation is queued: oneDNN reorders weights in place, and asking again undoes that."""
    address = ctypes.c_void_p()
    target, get, found = ctypes.byref(address), _LIB.MXNDArrayGetData, []
    for array in arrays:
        check_call(get(array.handle, target))
        found.append(address.value or 0)
    return found


def announce_writes(arrays: Sequence[NDArray]) -> None:
    """Raise the arrays' versions, by which some operators know that a copy of theirs is out of date."""
    for array in arrays:
        check_call(_LIB.MXNDArrayWaitToWrite(array.handle))
