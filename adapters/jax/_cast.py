"""Casting a tree for a forward pass."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from mpcore._policy import Policy, as_policy, kept_paths
from mpcore.jax._tensors import DTYPES
from mpcore.jax._trees import Path, is_array, is_flax, walk

_Tree = TypeVar("_Tree")


def cast(tree: _Tree, precision: Any) -> _Tree:
    """`tree` with its floating arrays in `precision`, except that those which `keep_fp32` names are in fp32.

    Integers, booleans, random keys, complex numbers and Python's own values stay as they are. So do the variables of
    an nnx model that are not parameters: the result shares them, so that its forward pass updates the model's own.
    """
    policy, paths = as_policy(precision), [path for path, _ in walk(tree)]
    kept = _kept(policy, paths, is_bundle=type(tree) is tuple)
    dtypes = (DTYPES["fp32" if path in kept else policy.dtype] for path in paths)
    variables: dict[int, Any] = {}  # A tied weight is one variable, and must stay one.

    def convert(node: Any) -> Any:
        converted = jax.tree.map(lambda leaf: _cast(leaf, next(dtypes)), node)
        if not is_flax(node, "Variable"):
            return converted
        return variables.setdefault(id(node), converted) if is_flax(node, "Param") else node

    result: _Tree = jax.tree.map(convert, tree, is_leaf=lambda node: is_flax(node, "Variable"))
    for norm in filter(_is_batch_norm, jax.tree.leaves(result, is_leaf=_is_batch_norm)):
        _set_dtype(norm, DTYPES[policy.dtype])
    return result


def _is_batch_norm(node: object) -> bool:
    return is_flax(node, "BatchNorm") and not jax.tree_util.all_leaves([node])  # Linen's is no tree.


def _set_dtype(norm: Any, default: Any) -> None:
    """Have a new `nnx.BatchNorm` compute in its parameters' dtype, or its fp32 statistics promote all that follows."""
    if norm.dtype is None or jnp.dtype(norm.dtype).itemsize < 4:
        dtype = jnp.dtype(next((x.dtype for x in jax.tree.leaves((norm.scale, norm.bias))), default))
        norm.dtype = dtype if dtype.itemsize < 4 else None


def _cast(leaf: Any, dtype: Any) -> Any:
    if not is_array(leaf) or not jnp.issubdtype(leaf.dtype, jnp.floating):
        return leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=leaf.sharding)
    return jnp.asarray(leaf, dtype)


def _kept(policy: Policy, paths: Sequence[Path], *, is_bundle: bool) -> set[Path]:
    """Globs are written for the bare model, which may lie in a tuple beside its batch, and in a Flax collection."""
    if not any(path[is_bundle:] for path in paths) and not any(map(str.isdigit, policy.keep_fp32)):
        return set()  # A batch of bare arrays, in which no glob can be missed.
    spellings = {}
    for path in paths:
        inner = path[1:] if is_bundle else path
        bare = inner[1:] if inner[:1] in (("params",), ("batch_stats",)) else inner
        spellings[path] = {".".join(each) for each in (path, inner, bare) if each}
    kept = kept_paths(policy, set().union(*spellings.values()))
    return {path for path, names in spellings.items() if names & kept}
