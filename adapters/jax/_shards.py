"""Where arrays lie, and laying a state out over devices as its parameters are."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from mpcore.jax._codes import blocks, tops_shape, tops_sharding
from mpcore.jax._trees import Tree, arrays, is_array, is_key, paths, walk


def sharding_of(x: Any) -> Sharding | None:
    """Where `x` was put. An array that was never placed has no such place, and is free to follow the others."""
    if isinstance(x, jax.core.Tracer) or not getattr(x, "committed", True):
        return None
    sharding: Sharding | None = getattr(x, "sharding", None)
    if not isinstance(sharding, NamedSharding) or isinstance(sharding.mesh, jax.sharding.Mesh):
        return sharding if isinstance(sharding, Sharding) else None
    # `eval_shape` forgets the devices, which `set_mesh` may still know, and all of a layout but its explicit axes.
    if not sharding.mesh.are_all_axes_explicit or sharding.mesh != jax.sharding.get_abstract_mesh():
        return None
    devices = jax.sharding.get_mesh() if hasattr(jax.sharding, "get_mesh") else None  # JAX 0.7 has none.
    return sharding.update(mesh=devices) if devices and not devices.empty else None


def spread(values: Any, sharding: Sharding) -> Array:
    """Values that every process has, on their devices. No process waits for another, as in `device_put`."""
    if sharding.is_fully_addressable:
        array: Array = jax.device_put(values, sharding)
    elif is_key(values):
        array = jax.random.wrap_key_data(
            spread(jax.random.key_data(values), sharding), impl=jax.random.key_impl(values)
        )
    else:
        host = np.asarray(values)  # Each shard is copied out, as a view would keep the whole alive.
        array = jax.make_array_from_callback(host.shape, sharding, lambda index: np.array(host[index]), host.dtype)
    return array


def sharded_like(state: Tree, params: Tree) -> Tree:
    """`state`, with each leaf that has a weight's path, and its shape or that of its tops, sharded as that weight."""
    path_of = paths(params)
    weights = {path_of[name]: weight for name, weight in arrays(params).items()}
    leaves = []
    for path, leaf in walk(state):
        weight = next((weights[path[cut:]] for cut in range(len(path) + 1) if path[cut:] in weights), None)
        fits = weight is not None and is_array(leaf) and leaf.ndim and leaf.shape == weight.shape and not is_key(leaf)
        are_tops = weight is not None and "tops" in path and not fits and np.shape(leaf) == tops_shape(weight.shape)
        leaves.append(_following(leaf, weight, are_tops) if fits or are_tops else leaf)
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


def _following(leaf: Any, weight: Any, are_tops: bool) -> Any:
    if sharding := sharding_of(weight):
        if are_tops and isinstance(sharding, NamedSharding):
            sharding = tops_sharding(sharding, weight.shape)
        return _placed(leaf, sharding)
    if are_tops and isinstance(weight, jax.core.Tracer) and any(jax.typeof(weight).sharding.spec):
        return leaf  # Its type has the explicit axes.
    if isinstance(weight, jax.core.Tracer) and not jax.sharding.get_abstract_mesh().manual_axes:
        # Under `jit` shardings spread along operations, and zeros depend on no weight. The barrier keeps the link.
        link = blocks(weight == 0)[..., 0] if are_tops else weight == 0
        return jnp.where(lax.optimization_barrier(False) & link, jnp.zeros((), leaf.dtype), leaf)
    return leaf


def _placed(leaf: Any, sharding: Sharding) -> Any:
    """A leaf that has a place keeps it."""
    if not is_array(leaf) or sharding_of(leaf):
        return leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)
    return jax.device_put(leaf, sharding) if isinstance(leaf, jax.core.Tracer) else spread(leaf, sharding)
