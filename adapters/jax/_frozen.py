"""The weights that a transformation never moves. Optax hides its masks in closures, but its program shows them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.extend.core import JaxprEqn, Literal

from mpcore.jax import _jaxprs
from mpcore.jax._fp8 import is_range
from mpcore.jax._trees import Tree, named

_KEEP_ZEROS = ("neg", "convert_element_type", "reshape", "copy", "add", "sub")


class Frozen(NamedTuple):
    weights: frozenset[str] = frozenset()  # Their updates are always zero.
    gradients: frozenset[str] = frozenset()  # Those among theirs that nothing reads, not even a norm.


def frozen_by(tx: optax.GradientTransformationExtraArgs, grads: Tree, params: Tree, extra: Mapping[str, Any]) -> Frozen:
    """For abstract trees and the `extra` arguments. One that cannot be traced so is taken to move every weight."""
    try:
        state = jax.eval_shape(tx.init, params)
        if not _may_freeze(state, params):
            return Frozen()
        # A new function, which JAX has no trace of: a mask may have changed its mind.
        trace = jax.make_jaxpr(lambda *trees: tx.update(*trees, **extra), return_shape=True)
        program, (updates, _) = trace(grads, state, params)
    except Exception:  # If it is broken, the real call will say so.
        return Frozen()
    jaxpr = program.jaxpr
    outputs: Mapping[str, Any] = dict(zip(named(updates), jaxpr.outvars, strict=False))
    zeros = _jaxprs.facts_of(_jaxprs.follow(jaxpr.eqns, {}, _are_zeros), outputs.values())
    weights = {name for (name, x), is_zero in zip(outputs.items(), zeros, strict=True) if is_zero or _is_zero(x)}
    read = _jaxprs.ancestors(jaxpr.eqns, jaxpr.outvars)
    unread = {name for name, x in zip(named(grads), jaxpr.invars, strict=False) if x not in read and not is_range(name)}
    # One that moves nothing serves to measure gradients.
    return Frozen(frozenset(weights), frozenset(weights & unread if weights != outputs.keys() else ()))


def _may_freeze(state: Tree, params: Tree) -> bool:
    """Not if it has no mask, and state for every weight. That spares most a trace."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, optax.MaskedState))
    if any(isinstance(node, optax.MaskedState) for node in nodes):
        return True
    return bool(sum(x.size for x in nodes) < sum(x.size for x in jax.tree.leaves(params)))


def _is_zero(atom: Any) -> bool:
    return isinstance(atom, Literal) and not np.any(atom.val)


def _are_zeros(equation: JaxprEqn, given: list[Any]) -> list[Any]:
    """Only an array of zeros counts. A learning rate of 0 freezes nothing."""
    name = equation.primitive.name
    if name in ("jit", "pjit", "cond"):
        branches = [_jaxprs.follow_into(*each, given, _are_zeros) for each in _jaxprs.bodies(equation)]
        return list(map(all, zip(*branches, strict=True)))
    if name == "broadcast_in_dim":
        return [given[0] or _is_zero(equation.invars[0])]
    if name in ("mul", "div"):
        return [given[0] or (name == "mul" and given[1])]
    is_zero = all(given[1:]) if name == "select_n" else name in _KEEP_ZEROS and all(given)
    return [is_zero] * len(equation.outvars)
