"""Batch statistics: knowing them in a tree, and keeping an overflow out of them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn

from mpcore.jax._axes import varying_axes
from mpcore.jax._jaxprs import facts_of, follow, follow_inside, is_floating
from mpcore.jax._trees import Tree, is_flax, is_from, spelled


def are_statistics(tree: Tree) -> list[bool]:
    """For each leaf, whether it is a batch statistic of linen, nnx or Equinox."""

    def holds_them(node: object) -> bool:
        is_pair = isinstance(node, Mapping) and set(node) == {"mean", "var"}
        return is_pair or is_flax(node, "BatchStat") or is_from("equinox", node, "State")

    flags = []
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=holds_them):
        flags += [holds_them(node) or "batch_stats" in spelled(keys)] * len(jax.tree.leaves(node))
    return flags


def usable(new: Sequence[Any], old: Sequence[Any]) -> list[Any]:
    """The `new` statistics if all are finite, or else the `old`. Those that devices share are judged apart."""
    finite: dict[frozenset[Hashable], Any] = {}
    for x in new:
        finite[varying_axes(x)] = finite.get(varying_axes(x), True) & jnp.isfinite(x).all()
    return [jnp.where(finite[varying_axes(x)], x, jnp.asarray(y, x.dtype)) for x, y in zip(new, old, strict=True)]


def kept_usable(
    program: ClosedJaxpr, inputs: Sequence[Any], outputs: Sequence[Any], structure: Callable[[Any], Tree]
) -> list[Any]:
    """The `outputs`, but where the batch statistics among them are spoiled, the old ones in their place.

    Only the program shows the old ones, since a loss may close over them: each is what a new one was mixed from.
    """
    tree, jaxpr, outputs = structure(outputs), program.jaxpr, list(outputs)
    found = set(map(id, compress(jax.tree.leaves(tree), are_statistics(tree))))
    if not found:
        return outputs
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *inputs], strict=True))
    sources = facts_of(follow(jaxpr.eqns, {x: x for x in values if is_floating(x)}, _source), jaxpr.outvars)
    old = {
        index: values[source]
        for index, (source, x) in enumerate(zip(sources, outputs, strict=True))
        if id(x) in found and source is not None and source.aval.shape == x.shape and values[source] is not x
    }
    for index, x in zip(old, usable([outputs[index] for index in old], list(old.values())), strict=True):
        outputs[index] = x
    return outputs


def _source(equation: JaxprEqn, given: list[Any]) -> list[Any]:
    """The input that a value follows element by element. What comes of the batch is a sum, and so follows none."""
    if (inside := follow_inside(equation, given, _source)) is not None:
        return inside
    known = [(atom, source) for atom, source in zip(equation.invars, given, strict=True) if source is not None]
    return [
        next((source for atom, source in known if is_floating(output) and _shape(atom) == _shape(output)), None)
        for output in equation.outvars
    ]


def _shape(atom: Any) -> Any:
    return atom.aval.shape
