"""Casting a tree for a forward pass."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from mpcore._policy import Policy, as_policy, kept_paths
from mpcore.jax._tensors import DTYPES
from mpcore.jax._trees import Path, is_array, walk

_Tree = TypeVar("_Tree")


def cast(tree: _Tree, precision: Any) -> _Tree:
    """`tree` with its floating arrays in `precision`, except that those which `keep_fp32` names are in fp32.

    Integers, booleans, random keys, complex numbers and Python's own values stay as they are.
    """
    policy, leaves = as_policy(precision), list(walk(tree))
    kept = _kept(policy, [path for path, _ in leaves], is_bundle=type(tree) is tuple)
    values = [
        jnp.asarray(leaf, DTYPES["fp32" if path in kept else policy.dtype])
        if is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)
        else leaf
        for path, leaf in leaves
    ]
    result: _Tree = jax.tree.unflatten(jax.tree.structure(tree), values)
    return result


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
