"""The way of tensors into the copy that a background save writes from."""

import mmap
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpcore._dtypes import Array
from mpcore._errors import CheckpointError
from mpcore.checkpoint.background import Allocate, pageable
from mpcore.checkpoint.tensor import Direct
from mpcore.torch._base.tensors import from_numpy, to_numpy

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device.


def direct(tag: str, shape: tuple[int, ...], value: Callable[[], Tensor]) -> Direct:
    def fill(target: Array) -> None:
        if (tensor := value().detach()).shape != shape:
            raise CheckpointError(f"a tensor changed from shape {shape} to {tuple(tensor.shape)} meanwhile.")
        from_numpy(target, tag).copy_(tensor)

    return Direct(tag, shape, lambda: to_numpy(value()), fill)


def allocator(tensors: Iterable[Tensor]) -> Allocate:
    return pinned if any(tensor.is_cuda for tensor in tensors) else pageable


def pinned(size: int) -> Array:
    """`pin_memory=True` would round the size up to a power of two, and never give the memory back."""
    runtime: Any = torch.cuda.cudart()
    array = np.frombuffer(mmap.mmap(-1, size), np.uint8)  # Whole pages, since a forked process may lose pinned ones.
    address, owner = array.ctypes.data, os.getpid()
    if code := int(runtime.cudaHostRegister(address, size, _PORTABLE)):
        raise MemoryError(f"CUDA error {code}")

    def unpin() -> None:
        if os.getpid() == owner:
            runtime.cudaHostUnregister(address)

    weakref.finalize(array, unpin).atexit = False
    return array
