"""A tensor that is fetched when it is needed, so that a checkpoint never holds more than one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mpcore._dtypes import Array, widen
from mpcore._encodings import WINDOWS
from mpcore._errors import CheckpointError

# Safetensors' names for the dtypes that NumPy has, and then for those that travel as their bits.
NUMPY_DTYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "C64": "<c8", "BOOL": "?",
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1", "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1",
}  # fmt: skip
CARRIERS = {
    tag: np.dtype(code) for tag, code in (NUMPY_DTYPES | {"BF16": "<u2", "F8_E4M3": "u1", "F8_E5M2": "u1"}).items()
}
ENCODINGS = {f"8bit-{window}": window for window in WINDOWS}  # Beside "plain".


@dataclass(frozen=True, eq=False)
class Stored:
    dtype: str  # A key of CARRIERS.
    shape: tuple[int, ...]
    fetch: Callable[[], Array]  # An array of the carrier dtype. From a file it is new, and has been checked.
    encoding: str = field(default="plain", kw_only=True)  # Or what its bytes stand for.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * CARRIERS[self.dtype].itemsize

    def numpy(self) -> Array:
        """The values. bf16 is widened to fp32, which is exact."""
        return widen(self.fetch(), "bf16") if self.dtype == "BF16" else self.fetch()


@dataclass(frozen=True, eq=False)
class Direct(Stored):
    """One that can go from its device straight into an array, with no copy in between."""

    fill: Callable[[Array], object]  # Takes a contiguous array of the carrier dtype.


def zeros(shape: tuple[int, ...]) -> Stored:
    return Stored("F32", shape, lambda: np.zeros(shape, np.float32))


def from_numpy(array: Any) -> Stored:
    for tag, code in NUMPY_DTYPES.items():
        if array.dtype.newbyteorder("<") == code:
            return Stored(tag, array.shape, lambda: np.asarray(array))
    raise CheckpointError(f"expected an array of numbers or booleans, found one of dtype {array.dtype}")
