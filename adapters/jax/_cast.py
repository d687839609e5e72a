"""Rounding a tree to 16 bits: for inference, for weights that are to stay so, or inside a loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from mpcore._errors import ConfigError, listing
from mpcore._policy import Policy, as_policy, kept_paths
from mpcore.jax._fp8 import is_range
from mpcore.jax._layer_dtypes import follow_weights
from mpcore.jax._statistics import are_statistics, usable
from mpcore.jax._sums import refuse_16_bit_sums, summed_in_16_bits
from mpcore.jax._tensors import DTYPES
from mpcore.jax._trees import Path, is_array, is_flax, is_traced, spellings, walk
from mpcore.jax._watch import watched

_Tree = TypeVar("_Tree")


def cast(tree: _Tree, precision: Any) -> _Tree:
    """`tree` with its floating arrays in `precision`, except that those which `keep_fp32` names are in fp32.

    Batch statistics, fp8 ranges, integers, booleans, random keys, complex numbers and Python's own values stay as they
    are. So do the variables of an nnx model that are not parameters: the result shares them, so that its forward pass
    updates the model's own.

    Args:
        tree: The weights, a model, or any other tree. It is not changed.
        precision: "fp16", "bf16", "fp32", a JAX dtype, or an `mpcore.Policy`.
    """
    policy, paths, leaves = as_policy(precision), [path for path, _ in walk(tree)], jax.tree.leaves(tree)
    bare = [path[type(tree) is tuple :] for path in paths]  # A model may lie in a tuple beside its batch.
    kept = _kept(policy, paths, bare)
    is_floating = [is_array(x) and jnp.issubdtype(x.dtype, jnp.floating) for x in leaves]
    places = [k for k, is_statistic in enumerate(are_statistics(tree)) if is_floating[k] and not is_statistic]
    places = [k for k in places if not is_range(".".join(paths[k]))]
    names = {k: ".".join(paths[k]) or "params" for k in places if policy.dtype != "fp32" and paths[k] not in kept}
    if policy.dtype == "fp16" and not is_traced(leaves):  # In a loss, an overflow only skips a step.
        _check_range({name: leaves[k] for k, name in names.items() if bare[k]})
    new = list(leaves)
    for k in places:
        new[k] = _cast(leaves[k], DTYPES[policy.dtype if k in names else "fp32"])
    if traced := [k for k in names if is_traced(new[k])]:
        check = _SumsCheck(tuple(names[k] for k in traced))
        for k, x in zip(traced, watched([new[k] for k in traced], check), strict=True):
            new[k] = x
    return _rebuilt(tree, new, DTYPES[policy.dtype])


def _cast(leaf: Any, dtype: Any) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=leaf.sharding)
    return jnp.asarray(leaf, dtype)


def _kept(policy: Policy, paths: Sequence[Path], bare: Sequence[Path]) -> set[Path]:
    if not any(bare) and not any(map(str.isdigit, policy.keep_fp32)):
        return set()  # A batch of bare arrays, in which no glob can be missed.
    names = {path: spellings(path) | spellings(inner) for path, inner in zip(paths, bare, strict=True)}
    kept = kept_paths(policy, set().union(*names.values()))
    return {path for path, each in names.items() if each & kept}


def _check_range(weights: Mapping[str, Any]) -> None:
    with jax.ensure_compile_time_eval():
        too_large = [name for name, x in weights.items() if not isinstance(x, jax.ShapeDtypeStruct) and _overflows(x)]
    if too_large:
        raise ConfigError(
            f"{listing(too_large)} would become infinite, as fp16 ends at 65504. Name them in Policy(keep_fp32=...), "
            "or use bf16."
        )


@jax.jit
def _overflows(x: Any) -> jax.Array:
    return (jnp.isfinite(x) & (jnp.abs(x.astype(jnp.float32)) >= 65520)).any()


@dataclass(frozen=True)
class _SumsCheck:
    """Refuses the gradients that were summed in 16 bits."""

    names: tuple[str, ...]

    def __call__(self, gradients: list[Any]) -> None:
        refuse_16_bit_sums(list(compress(self.names, summed_in_16_bits(gradients))))


def _rebuilt(tree: _Tree, leaves: Sequence[Any], dtype: Any) -> _Tree:
    """`tree` with new `leaves`, and with nnx's layers set to compute in their parameters' dtype."""
    values, variables = iter(leaves), dict[int, Any]()  # A tied weight is one variable, and must stay one.

    def convert(node: Any) -> Any:
        converted = jax.tree.map(lambda _: next(values), node)
        if not is_flax(node, "Variable"):
            return converted
        return variables.setdefault(id(node), converted) if is_flax(node, "Param") else node

    result: _Tree = jax.tree.map(convert, tree, is_leaf=lambda node: is_flax(node, "Variable"))
    for layer in follow_weights(result, dtype):
        if is_traced(leaves) and is_flax(layer, "BatchNorm"):
            layer.__class__ = _guarded(layer.__class__)
    return result


@cache
def _guarded(kind: Any) -> type:
    """For the copy of an `nnx.BatchNorm` that a loss runs, which writes to the original's statistics."""

    def call(norm: Any, *args: Any, **kwargs: Any) -> Any:
        old = jax.tree.leaves((norm.mean, norm.var))
        output = kind.__call__(norm, *args, **kwargs)
        if (new := jax.tree.leaves((norm.mean, norm.var)))[0] is not old[0]:
            norm.mean[...], norm.var[...] = usable(new, old)
        return output

    return type(kind.__name__, (kind,), {"__call__": call})
