"""A slot in 16 or 8 bits. It is no NDArray, so nothing of MXNet's can take its bytes for values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from mpcore import _packing
from mpcore._dtypes import Array, narrow
from mpcore._encodings import LARGEST_FP32
from mpcore.checkpoint import packed
from mpcore.checkpoint.tensor import Stored
from mpcore.mxnet._tensors import fetch, store, upload


@dataclass(frozen=True, eq=False, slots=True)  # With no `__dict__`, it is a leaf of a state.
class SmallSlot:
    encoding: str
    shape: tuple[int, ...]
    parts: tuple[NDArray, ...]  # Flat bytes: those of the bf16 values, or the codes and the tops.

    @property
    def context(self) -> mx.Context:
        return self.parts[0].context

    def copy_on(self, context: mx.Context) -> "SmallSlot":
        return replace(self, parts=tuple(part.copyto(context) for part in self.parts))


def stored(leaf: Any) -> Any:
    """A leaf of a state, as a checkpoint holds it."""
    if not isinstance(leaf, SmallSlot):
        return store(leaf) or leaf
    if leaf.encoding == "bf16":
        return Stored("BF16", leaf.shape, lambda: leaf.parts[0].asnumpy().view(np.uint16).reshape(leaf.shape))
    return packed.from_parts(leaf.shape, leaf.encoding, lambda: [part.asnumpy() for part in leaf.parts])


def converted(slot: Any, name: str, encodings: Mapping[str, str]) -> Any:
    """A live slot or a file's, in its encoding. It rounds to the nearest, so what was decoded comes back exactly."""
    if not isinstance(slot, NDArray | SmallSlot | Stored):
        return slot
    encoding = encodings.get(name, "fp32") if math.prod(slot.shape) > LARGEST_FP32 else "fp32"
    if not isinstance(slot, Stored) and encoding == (slot.encoding if isinstance(slot, SmallSlot) else "fp32"):
        return slot
    context = mx.cpu() if isinstance(slot, Stored) else slot.context
    if encoding == "fp32":
        return fetch(stored(slot)).as_in_context(context)
    return SmallSlot(encoding, slot.shape, tuple(upload(part, context) for part in _parts(stored(slot), encoding)))


def filled(value: NDArray, like: NDArray, encoding: str) -> SmallSlot | NDArray:
    """A new slot for the weight `like`, whose elements all have one `value`. A small one is never held in fp32."""
    if encoding == "fp32":
        return mx.nd.full(like.shape, value.asscalar(), like.context)
    pairs = zip(_parts(stored(value), encoding), (like.size, _packing.blocks_in(like.size)), strict=False)
    return SmallSlot(encoding, like.shape, tuple(mx.nd.tile(upload(x, like.context), (int(n),)) for x, n in pairs))


def _parts(values: Stored, encoding: str) -> tuple[Array, ...]:
    if isinstance(values, packed.Packed) and values.window == encoding and sorted(values.order) == [*values.order]:
        return values.parts()
    is_bits = values.dtype == "BF16"
    flat = values.fetch().reshape(-1) if is_bits else values.numpy().reshape(-1).astype(np.float32, copy=False)
    if encoding == "bf16":
        return ((flat if is_bits else narrow(flat, "bf16")).view(np.uint8),)
    return _packing.pack(flat, encoding)
