"""The names of the precisions, and their rounding. NumPy has no bf16, so 16-bit values travel as uint16."""

import re
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mpcore._errors import ConfigError, show

Array: TypeAlias = NDArray[Any]

_SPELLINGS = {
    "fp16": ("fp16", "f16", "float16", "half", "16"),
    "bf16": ("bf16", "bfloat16"),
    "fp32": ("fp32", "f32", "float32", "float", "single", "full", "32"),
}


def precision_name(dtype: object) -> str:
    """The name, "fp16", "bf16" or "fp32", of a usual spelling or of any framework's dtype."""
    spelling = re.sub(r"^[a-z.]+\.", "", str(getattr(dtype, "__name__", dtype)).strip().lower())
    for name, spellings in _SPELLINGS.items():
        if spelling in spellings and dtype is not float:  # Python's float is 64 bits wide.
            return name
    raise ConfigError(f"precision: expected 'fp16', 'bf16' or 'fp32', found {show(dtype)}.")


def narrow(values: Array, dtype: str) -> Array:
    """Round fp32 `values` to nearest even: the bits of a 16-bit `dtype`, or the values themselves."""
    if dtype == "fp32":
        return values
    with np.errstate(all="ignore"):
        if dtype == "fp16":
            return values.astype(np.float16).view(np.uint16)
        bits = values.view(np.uint32)
        rounded = (bits + np.uint32(0x7FFF) + ((bits >> np.uint32(16)) & np.uint32(1))) >> np.uint32(16)
    return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16)


def widen(bits: Array, dtype: str) -> Array:
    """The fp32 values of what `narrow` returned."""
    if dtype == "fp32":
        return bits
    if dtype == "fp16":
        return bits.view(np.float16).astype(np.float32)
    wide = bits.astype(np.uint32)
    wide <<= np.uint32(16)
    return wide.view(np.float32)
