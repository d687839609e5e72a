"""The layers of nnx that must be told when their weights get another dtype."""

from typing import Any

import jax
import jax.numpy as jnp

from mpcore.jax._trees import Tree, is_flax


def follow_weights(tree: Tree, default: Any) -> list[Any]:
    """Have them compute in their weights' dtype, or without any in `default`. They are changed, and returned."""
    layers = list(filter(_has_dtype, jax.tree.leaves(tree, is_leaf=_has_dtype)))
    for layer in layers:
        if is_flax(layer, "Embed"):  # It has noted the dtype that it was built in.
            layer.dtype = jax.tree.leaves(layer.embedding)[0].dtype
        elif layer.dtype is None or jnp.dtype(layer.dtype).itemsize < 4:  # Its statistics would promote what follows.
            dtype = jnp.dtype(next((x.dtype for x in jax.tree.leaves((layer.scale, layer.bias))), default))
            layer.dtype = dtype if dtype.itemsize < 4 else None
    return layers


def _has_dtype(node: object) -> bool:
    return is_flax(node, "BatchNorm", "Embed") and is_flax(node, "Pytree", "Object")  # nnx's, and not linen's.
