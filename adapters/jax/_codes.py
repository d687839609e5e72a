"""How a state holds small slots, and the way between one of them and its fp32 values.

A node stands in the place of the slot's tree. Its first field is that tree with the stored arrays, under the name of
their encoding, so that no library restores one encoding into another. A small tensor's array in it is still fp32.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from mpcore import _encodings
from mpcore._encodings import BLOCK, HALF_TURN
from mpcore._packing import blocks_in
from mpcore.jax._trees import Shape, Tree


class Bf16(NamedTuple):
    bf16_codes: Tree


class Signed(NamedTuple):
    signed_codes: Tree
    tops: Tree  # None for a tensor that has no codes.


class Unsigned(NamedTuple):
    unsigned_codes: Tree
    tops: Tree


_ENCODINGS: dict[type, str] = {Bf16: "bf16", Signed: "signed", Unsigned: "unsigned"}


@dataclass(frozen=True, eq=False)
class Small:
    """One tensor's small slot. To JAX it is a leaf."""

    encoding: str
    codes: Any  # In the weight's shape. In bf16 they are the values.
    tops: Any = None

    @property
    def shape(self) -> Shape:
        return tuple(self.codes.shape)


def is_node(node: object) -> bool:
    return type(node) in _ENCODINGS


def joined(state: Tree) -> Tree:
    """`state` in the structure of its transformation's own, with a `Small` for each small slot."""

    def slot(node: Any) -> Tree:
        (codes, structure), encoding = jax.tree.flatten(node[0]), _ENCODINGS[type(node)]
        tops, stored = iter(jax.tree.leaves(node[1:])), jnp.bfloat16 if encoding == "bf16" else jnp.uint8
        leaves = [Small(encoding, x, next(tops, None)) if x.dtype == stored else x for x in codes]
        return jax.tree.unflatten(structure, leaves)

    return jax.tree.map(lambda node: slot(node) if is_node(node) else node, state, is_leaf=is_node)


def parted(slot: Tree, encoding: str) -> Tree:
    """The node for one slot's tree that is `joined`."""
    codes = jax.tree.map(lambda x: x.codes if isinstance(x, Small) else x, slot)
    tops = jax.tree.map(lambda x: x.tops if isinstance(x, Small) else None, slot)
    return Bf16(codes) if encoding == "bf16" else (Signed if encoding == "signed" else Unsigned)(codes, tops)


def parted_like(template: Tree, state: Tree) -> Tree:
    """The reverse of `joined`."""

    def slot(old: Any, new: Tree) -> Tree:
        return parted(new, _ENCODINGS[type(old)]) if is_node(old) else new

    return jax.tree.map(slot, template, state, is_leaf=is_node)


def tops_shape(shape: Shape) -> Shape:
    """The weight's axes, with the last ones joined as far as whole blocks need. So the weight's sharding fits them."""
    kept = max((axis for axis in range(len(shape)) if math.prod(shape[axis:]) % BLOCK == 0), default=0)
    return (*shape[:kept], blocks_in(math.prod(shape[kept:])), *[1] * (len(shape) - kept - 1))


def tops_sharding(sharding: NamedSharding, shape: Shape) -> NamedSharding:
    """That of a weight of `shape`, along the axes where each shard has whole blocks."""

    def fits(names: Any, size: int) -> bool:
        return size % math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(names)) == 0

    pairs = zip(sharding.spec, tops_shape(shape), strict=False)
    return sharding.update(spec=PartitionSpec(*(names if fits(names, size) else None for names, size in pairs)))


def positions(shape: tuple[int, ...], start: Array) -> Array:
    """Of each element in C order, from `start`, as int32."""
    found = start
    for axis in range(len(shape)):  # Not one reshaped range, which would have to be moved between shards.
        stride = np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        found = found + lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
    return found.view(jnp.int32)


def blocks(x: Array) -> Array:
    """`x` in the shape of its tops, and one more axis."""
    whole = jnp.pad(x.reshape(-1), (0, -x.size % BLOCK)) if x.size % BLOCK else x
    return whole.reshape(*tops_shape(x.shape), BLOCK)


def decoded(slot: Small) -> Array:
    if slot.encoding == "bf16":
        bits: Array = slot.codes.view(jnp.uint16).astype(jnp.uint32) << 16  # XLA may drop a conversion.
        return bits.view(jnp.float32)
    values: Array = _laid_out(partial(_decoded, slot.encoding), slot.codes, tops=False)(slot.codes, slot.tops)
    return values


def encoded(values: Array, encoding: str, phase: Any = None) -> Small:
    """`phase` is that of the first element's dither. Without one, values round to the nearest."""
    values = values.astype(jnp.float32)
    if encoding == "bf16":
        bits = _encodings.to_bf16(values, _phases(phase, values.shape), jnp).view(jnp.uint32) >> 16
        return Small(encoding, bits.astype(jnp.uint16).view(jnp.bfloat16))
    return Small(encoding, *_laid_out(partial(_encoded, encoding), values, tops=True)(values, phase))


def _phases(first: Any, shape: Shape) -> Any:
    return HALF_TURN if first is None else _encodings.phases(0, 0, 0, positions(shape, jnp.uint32(0))) + first


@partial(jax.jit, static_argnums=0)
def _decoded(window: str, codes: Array, tops: Array) -> Array:
    beside = _unblocked(jnp.broadcast_to(tops[..., None], (*tops.shape, BLOCK)), codes.shape)
    values: Array = _encodings.decode(codes[..., None], beside, window, jnp)[..., 0]
    return values


@partial(jax.jit, static_argnums=0)
def _encoded(window: str, values: Array, phase: Array | None) -> tuple[Array, Array]:
    # A GPU stores something between its pass for the tops and that for the codes. This is half the size of `values`.
    levels = lax.optimization_barrier(_encodings.levels(values, _phases(phase, values.shape), window, jnp))
    codes, tops = _encodings.in_window(blocks(levels), window, jnp)
    return _unblocked(codes, values.shape), tops


def _unblocked(x: Array, shape: Shape) -> Array:
    return (x.reshape(-1)[: math.prod(shape)] if math.prod(shape) % BLOCK else x).reshape(shape)


def _laid_out(function: Callable[..., Any], like: Array, *, tops: bool) -> Callable[..., Any]:
    """Explicit axes allow few reshapes, so the compiler lays out all but the result, and its `tops` if it has them."""
    sharding = jax.typeof(like).sharding
    if not any(sharding.spec):
        return function
    results = (sharding, tops_sharding(sharding, like.shape)) if tops else sharding
    free: Callable[..., Any] = jax.sharding.auto_axes(function, out_sharding=results)
    return free
