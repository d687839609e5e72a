"""Skipping any transformation's update without a branch, in the form that XLA runs in place.

A branch would make a GPU wait for its host. Choosing between the old and the new state at the end keeps both alive,
which costs copies and temporaries. So each leaf of the state is chosen the moment that it is computed, and whatever
follows reads the choice. On an applied step that is the same value; on a skipped one the rest is discarded.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, Literal

from mpcore._errors import ConfigError, show
from mpcore.jax._trees import Tree, is_traced, walk


def guarded(
    applies: Array, update: Callable[[], tuple[Tree, Tree]], state: Tree, review: Callable[[Jaxpr], None] | None
) -> tuple[Tree, Tree]:
    """The updates of `update()`, and its new state if the step `applies`, else `state`. `review` sees its trace."""
    old = jax.tree.leaves(state)
    if not is_traced(applies):  # Outside `jit`, a transformation may look at its values.
        updates, new = update()
        _check(state, new)
        chosen = [_choose(applies, *pair) for pair in zip(jax.tree.leaves(new), old, strict=True)]
        return updates, jax.tree.unflatten(jax.tree.structure(new), chosen)

    closed, shapes = jax.make_jaxpr(update, return_shape=True)()
    _check(state, shapes[1])
    jaxpr = closed.jaxpr
    if review:
        review(jaxpr)
    first = len(jaxpr.outvars) - len(old)
    computed = {variable for equation in jaxpr.eqns for variable in equation.outvars}
    early = {
        variable: index
        for index, variable in enumerate(jaxpr.outvars[first:])
        if not isinstance(variable, Literal) and variable in computed and _same_type(variable.aval, old[index])
    }
    values = dict(zip(jaxpr.constvars, closed.consts, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        for variable, value in zip(equation.outvars, _run(equation, map(read, equation.invars)), strict=True):
            values[variable] = _choose(applies, value, old[early[variable]]) if variable in early else value
    outputs = list(map(read, jaxpr.outvars))
    for index in set(range(len(old))).difference(early.values()):
        outputs[first + index] = _choose(applies, outputs[first + index], old[index])
    result: tuple[Tree, Tree] = jax.tree.unflatten(jax.tree.structure(shapes), outputs)
    return result


def _run(equation: Any, arguments: Any) -> list[Any]:
    primitive = equation.primitive
    bound = primitive.get_bind_params(equation.params)
    functions, options = bound if isinstance(bound, tuple) else ((), bound)  # Older JAX gives a pair.
    with equation.ctx.manager:
        result = primitive.bind(*functions, *arguments, **options)
    return list(result) if primitive.multiple_results else [result]


def _same_type(new: Any, old: Any) -> bool:
    return (new.shape, new.dtype) == (jnp.shape(old), jax.typeof(old).dtype)


def _choose(applies: Array, new: Any, old: Any) -> Array:
    """In the old dtype, so that the state of one step has the type of every other's.

    But a sum that starts from the integer 0 must not be truncated, nor a complex one lose its imaginary part.
    """
    before, after = jax.typeof(old).dtype, jax.typeof(new).dtype
    if before == after:
        return jnp.where(applies, new, old)
    dtype = after if _breadth(after) > _breadth(before) else before
    return jnp.where(applies, jnp.asarray(new, dtype), jnp.asarray(old, dtype))


def _breadth(dtype: Any) -> int:
    return sum(jnp.issubdtype(dtype, kind) for kind in (jnp.number, jnp.inexact, jnp.complexfloating))


def _check(old: Tree, new: Tree) -> None:
    if len(jax.tree.leaves(old)) != len(jax.tree.leaves(new)):
        before, after = ({path for path, _ in walk(tree)} for tree in (old, new))
        raise ConfigError(
            f"state: the transformation added or dropped the leaf {show('.'.join(min(before ^ after)))}, so a step "
            "could not be skipped. Pass the state that its own `init` made, and have that make every leaf."
        )
    for (path, found), leaf in zip(walk(old), jax.tree.leaves(new), strict=True):
        if np.ndim(found) and np.shape(found) != np.shape(leaf):  # It was broadcast. A scalar may be a first value.
            raise ConfigError(
                f"state: {show('.'.join(path))}: expected shape {np.shape(leaf)}, as the update gives, found "
                f"{np.shape(found)}. Pass the state that `init` made for these parameters."
            )
