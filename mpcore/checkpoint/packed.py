"""An 8-bit slot in a checkpoint. To all who do not ask, it is a tensor of bf16 values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mpcore._dtypes import Array
from mpcore._errors import CheckpointError, show
from mpcore._packing import blocks_in, pack, unpack
from mpcore.checkpoint.tensor import ENCODINGS, Stored


@dataclass(frozen=True, eq=False)
class Packed(Stored):
    data: Stored  # As the file has it: the codes, and then the tops.
    order: tuple[int, ...]  # The axes as its blocks run through them, the outermost first.

    @property
    def window(self) -> str:
        return ENCODINGS[self.data.encoding]

    def parts(self) -> tuple[Array, Array]:
        return _parts(self.data, self.shape)


def from_file(data: Stored, shape: tuple[int, ...], order: Sequence[int] | None = None) -> Packed:
    axes = tuple(range(len(shape)) if order is None else order)
    if (data.dtype, data.shape) != ("U8", (_bytes(shape),)) or sorted(axes) != list(range(len(shape))):
        raise CheckpointError(
            f"expected the {_bytes(shape):,} bytes of an 8-bit slot of shape {shape}, found {data.dtype} of shape "
            f"{data.shape} in the order {show(axes)}."
        )

    def values() -> Array:
        flat = unpack(*_parts(data, shape), ENCODINGS[data.encoding])
        return np.ascontiguousarray(flat.reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes)))

    return Packed("BF16", shape, values, data, axes)


def from_parts(
    shape: tuple[int, ...], window: str, parts: Callable[[], Sequence[Array]], order: Sequence[int] | None = None
) -> Packed:
    """`parts` gives the flat codes and the tops."""
    data = Stored("U8", (_bytes(shape),), lambda: np.concatenate(parts()), encoding=f"8bit-{window}")
    return from_file(data, shape, order)


def from_values(values: Stored, window: str) -> Packed:
    """Exact for bf16 values that were decoded from the same blocks."""
    return from_parts(values.shape, window, lambda: pack(values.fetch().reshape(-1), window))


def _parts(data: Stored, shape: tuple[int, ...]) -> tuple[Array, Array]:
    codes, tops = np.split(data.fetch(), [math.prod(shape)])
    return codes, tops


def _bytes(shape: tuple[int, ...]) -> int:
    return math.prod(shape) + blocks_in(math.prod(shape))
