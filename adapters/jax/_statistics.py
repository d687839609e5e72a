"""Batch statistics: knowing them in a tree, and keeping an overflow out of them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from mpcore.jax._axes import varying_axes
from mpcore.jax._jaxprs import facts_of, follow, follow_inside, is_floating, is_input
from mpcore.jax._trees import Tree, is_flax, is_from, is_key, spelled


def are_statistics(tree: Tree, *, surely: bool = False) -> list[bool]:
    """For each leaf, whether it is a batch statistic of linen, nnx or Equinox, or unless `surely` is named as one."""

    def holds_them(node: object) -> bool:
        is_pair = not surely and isinstance(node, Mapping) and set(node) == {"mean", "var"}
        return is_pair or is_flax(node, "BatchStat") or _is_state(node)

    flags = []
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=holds_them):
        flags += [holds_them(node) or "batch_stats" in spelled(keys)] * len(jax.tree.leaves(node))
    return flags


def _is_state(node: object) -> bool:
    return is_from("equinox", node, "State")


def usable(new: Sequence[Any], old: Sequence[Any]) -> list[Any]:
    """The `new` statistics if all are finite, or else the `old`. Those that devices share are judged apart."""
    finite: dict[frozenset[Hashable], Any] = {}
    for x in new:
        finite[varying_axes(x)] = finite.get(varying_axes(x), True) & jnp.isfinite(x).all()
    return [jnp.where(finite[varying_axes(x)], x, jnp.asarray(y, x.dtype)) for x, y in zip(new, old, strict=True)]


def kept_usable(
    program: ClosedJaxpr, arguments: Tree, outputs: Sequence[Any], structure: Callable[[Any], Tree]
) -> list[Any]:
    """The `outputs`, but where the batch statistics among them are spoiled, the old ones in their place.

    Only the program shows the old ones, since a loss may close over them: each is what a new one was mixed from.
    """
    outputs = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in outputs]
    tree, jaxpr = structure(outputs), program.jaxpr
    named, sure = ({*map(id, compress(jax.tree.leaves(tree), are_statistics(tree, surely=x)))} for x in (False, True))
    if not named:
        return outputs
    inputs = filter(is_input, jax.tree.leaves(arguments))
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *inputs], strict=True))
    trails = facts_of(follow(jaxpr.eqns, {x: _Trail(x) for x in values if is_floating(x)}, _trails), jaxpr.outvars)
    olds = {
        id(x): values[trail.source]
        for trail, x in zip(trails, outputs, strict=True)
        if trail and _shape(trail.source) == x.shape and (id(x) in sure or (id(x) in named and trail.is_average))
    }
    # Equinox's state has counts and flags too, which must wait with the rest.
    given = [x for x in jax.tree.leaves(arguments, is_leaf=_is_state) if _is_state(x)]
    for new in filter(_is_state, jax.tree.leaves(tree, is_leaf=_is_state)):
        kind: Any = jax.tree.structure(new)
        if len(alike := [x for x in given if kind == jax.tree.structure(x)]) == 1:
            olds |= {id(x): old for x, old in zip(*map(jax.tree.leaves, (new, *alike)), strict=True) if not is_input(x)}
    places = [k for k, x in enumerate(outputs) if olds.get(id(x), x) is not x and not is_key(x)]
    for k, x in zip(places, usable([outputs[k] for k in places], [olds[id(outputs[k])] for k in places]), strict=True):
        outputs[k] = x
    return outputs


class _Trail(NamedTuple):
    """From an input to a value that follows it element by element."""

    source: Var
    length: int = 0
    is_decayed: bool = False  # It was multiplied by a number between 0 and 1,
    is_average: bool = False  # and then a sum over a batch was added.


def _trails(equation: JaxprEqn, given: list[_Trail | None]) -> list[Any]:
    """What comes of the batch is a sum, and follows no input. An average may be spread over groups, and joined."""
    if (inside := follow_inside(equation, given, _trails)) is not None:
        return inside
    name, atoms = equation.primitive.name, equation.invars
    decays = name == "mul" and any(isinstance(x, Literal) and not _shape(x) and 0 < abs(x.val) < 1 for x in atoms)

    def of(output: Var) -> _Trail | None:
        found = [
            x for atom, x in zip(atoms, given, strict=True) if x and (x.is_decayed or _shape(atom) == _shape(output))
        ]
        if not found or not is_floating(output):
            return None
        trail = min(found, key=lambda x: (not x.is_decayed, x.length))
        adds_a_sum = name == "add" and trail.is_decayed and all(x is trail or x.length > trail.length for x in found)
        return _Trail(trail.source, trail.length + 1, trail.is_decayed or decays, trail.is_average or adds_a_sum)

    return list(map(of, equation.outvars))


def _shape(atom: Any) -> Any:
    return getattr(atom.aval, "shape", None)
