"""Laying a state out over devices as its parameters are."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from mpcore.jax._tensors import is_key, sharding_of, spread
from mpcore.jax._trees import Tree, arrays, is_array, paths, walk


def sharded_like(state: Tree, params: Tree) -> Tree:
    """`state`, with each leaf that has a weight's path and shape sharded as that weight is."""
    path_of = paths(params)
    weights = {path_of[name]: weight for name, weight in arrays(params).items()}
    leaves = []
    for path, leaf in walk(state):
        weight = next((weights[path[cut:]] for cut in range(len(path) + 1) if path[cut:] in weights), None)
        fits = weight is not None and is_array(leaf) and leaf.ndim and leaf.shape == weight.shape and not is_key(leaf)
        leaves.append(_following(leaf, weight) if fits else leaf)
    return jax.tree.unflatten(jax.tree.structure(state), leaves)


def replicated_beside(state: Tree, params: Tree) -> Tree:
    """`state`, with all that has no place yet on every device of the weights.

    A count that stayed on one device would be restored to it by Orbax, and could then not join a step.
    """
    meshes = {each.mesh for each in map(sharding_of, jax.tree.leaves(params)) if isinstance(each, NamedSharding)}
    if len(meshes) != 1:
        return state
    everywhere = NamedSharding(meshes.pop(), PartitionSpec())
    return jax.tree.map(lambda leaf: _placed(leaf, everywhere), state)


def _following(leaf: Any, weight: Any) -> Any:
    if sharding := sharding_of(weight):
        return _placed(leaf, sharding)
    if isinstance(weight, jax.core.Tracer) and not jax.sharding.get_abstract_mesh().manual_axes:
        # Under `jit` shardings spread along operations, and zeros depend on no weight. The barrier keeps the link.
        return jnp.where(lax.optimization_barrier(False) & (weight == 0), jnp.zeros((), leaf.dtype), leaf)
    return leaf


def _placed(leaf: Any, sharding: Sharding) -> Any:
    """A leaf that has a place keeps it."""
    if not is_array(leaf) or sharding_of(leaf):
        return leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)
    return jax.device_put(leaf, sharding) if isinstance(leaf, jax.core.Tracer) else spread(leaf, sharding)
