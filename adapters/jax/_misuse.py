"""Refusing gradients that are not the true ones times the state's loss scale, wherever that shows.

Under `jit` it shows in the program that made them. Outside, `value_and_grad` and `unscale` leave a note on theirs.
"""

from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var

from mpcore._errors import ConfigError, listing
from mpcore._policy import scale_settings
from mpcore.jax import _jaxprs
from mpcore.jax._jaxprs import Atom, Body, scope_of
from mpcore.jax._notes import noted
from mpcore.jax._state import SCALE, UNSCALE, MixedState, is_scaled, loss_scale, setup_of
from mpcore.jax._sums import refuse_16_bit_sums, summed_in_16_bits
from mpcore.jax._trees import is_traced

# What clipping is made of. No derivative does any of it to a gradient.
_NOT_LINEAR = ("sqrt", "rsqrt", "max", "min", "clamp", "sign", "tanh")


class _Gradient(IntEnum):
    """What has happened to a value since a backward pass."""

    AS_IT_CAME = 1
    CLIPPED = 2
    UNSCALED = 3


_WAYS_OUT = {
    _Gradient.AS_IT_CAME: "come from a loss that was not scaled with this state. Take them with "
    "mp.value_and_grad(loss, state), in each step and for each wrapped transformation",
    _Gradient.CLIPPED: "were clipped or normalised while they were scaled. Give `wrap` a `clip_norm`, or put that "
    "transformation inside it, or edit mp.unscale(grads, state) and pass mp.scale(edited, state)",
    _Gradient.UNSCALED: "come from `unscale`. Pass those that it took, or mp.scale(edited, state)",
}


def check_gradients(gradients: Mapping[str, Any], state: MixedState) -> None:
    names, values = list(gradients), list(gradients.values())
    refuse_16_bit_sums([name for name, found in zip(names, summed_in_16_bits(values), strict=True) if found])
    if not is_scaled(setup_of(state).policy):
        return
    faults = _traced_faults(values, state) if is_traced(values) else _noted_faults(values, state)
    if fault := max(filter(None, faults), default=None):
        wrong = [name for name, each in zip(names, faults, strict=True) if each == fault]
        raise ConfigError(
            f"grads: expected gradients times the state's loss scale, but those of {listing(wrong)} {_WAYS_OUT[fault]}."
        )


def _noted_faults(gradients: Sequence[Any], state: MixedState) -> list[_Gradient | None]:
    scale = loss_scale(state)
    if is_traced(scale):
        return [None] * len(gradients)
    used = {id(factor): factor for x in gradients if (factor := noted(x, SCALE)) is not None}
    stale = {key for key, factor in used.items() if factor != scale}
    return [
        _Gradient.UNSCALED if noted(x, UNSCALE) else _Gradient.AS_IT_CAME if id(noted(x, SCALE)) in stale else None
        for x in gradients
    ]


def _traced_faults(gradients: Sequence[Any], state: MixedState) -> list[_Gradient | None]:
    equations, (*atoms, scale) = _jaxprs.traced_so_far([*gradients, *jax.tree.leaves(state.scaler.scale)])
    found = _jaxprs.facts_of(_jaxprs.follow(equations, {}, _history), atoms)
    if _Gradient.AS_IT_CAME not in found:
        return found
    settings = scale_settings(setup_of(state).policy)
    was_scaled = bool(_ancestors(equations, atoms) & _ancestors(equations, [scale]))
    if not isinstance(scale, Var) or settings.min_scale == settings.max_scale:  # Any copy of this state will do.
        was_scaled = was_scaled or any(SCALE in scope_of(each) for each in _jaxprs.all_equations(equations))
    return [None if was_scaled and each == _Gradient.AS_IT_CAME else each for each in found]


def _ancestors(equations: Sequence[JaxprEqn], atoms: Iterable[Atom]) -> set[Var]:
    found = {atom for atom in atoms if isinstance(atom, Var)}
    for equation in reversed(equations):
        if not found.isdisjoint(equation.outvars):
            found.update(atom for atom in equation.invars if isinstance(atom, Var))
    return found


def _history(equation: JaxprEqn, given: list[Any]) -> list[Any]:
    fact, scope = max(filter(None, given), default=None), scope_of(equation)
    if _jaxprs.is_backward(equation):
        fact = _Gradient.AS_IT_CAME
    elif SCALE in scope or UNSCALE in scope:
        fact = None if SCALE in scope else _Gradient.UNSCALED
    elif (inside := _jaxprs.follow_inside(equation, given, _history)) is not None:
        return inside
    elif fact and equation.primitive.name in _NOT_LINEAR:
        fact = max(fact, _Gradient.CLIPPED)
    return [fact if _jaxprs.is_floating(output) else None for output in equation.outvars]


def refuse_scaled_loss(program: Body) -> None:
    """For the program of a loss that is about to be scaled. The loss is its first output."""
    facts = _jaxprs.follow(program.eqns, {}, _is_scaled)
    if any(_jaxprs.facts_of(facts, _jaxprs.opened(program).outvars[:1])):
        raise ConfigError("loss_fn: expected the true loss, found that of `scale`. `value_and_grad` scales it itself.")


def _is_scaled(equation: JaxprEqn, given: list[Any]) -> list[Any]:
    scope, count = scope_of(equation), len(equation.outvars)
    if _jaxprs.is_backward(equation) or SCALE in scope or UNSCALE in scope:
        return [SCALE in scope and not _jaxprs.is_backward(equation)] * count
    return _jaxprs.follow_inside(equation, given, _is_scaled) or [any(given)] * count


def with_linear_rules(body: Body) -> Body:
    """A program whose custom backward rules are refused if they clip, since they would see scaled gradients."""
    return _jaxprs.rebuilt(body, [_checked(each) if "bwd" in each.params else each for each in body.eqns])


def _checked(equation: JaxprEqn) -> JaxprEqn:
    count = len(equation.outvars)

    def backward(rule: Any, *values: Any) -> Any:
        closed, inputs, structure = _jaxprs.trace(lambda values: rule.call_wrapped(*values), values)
        first = sum(map(_jaxprs.is_input, jax.tree.leaves(values[:-count])))
        facts = _jaxprs.follow(closed.eqns, dict.fromkeys(closed.jaxpr.invars[first:], _Gradient.AS_IT_CAME), _history)
        if _Gradient.CLIPPED in _jaxprs.facts_of(facts, closed.jaxpr.outvars):
            raise ConfigError(
                f"The custom_vjp rule {rule.debug_info.func_src_info} clips or normalises its gradient, which a loss "
                "scale has multiplied. Train in bf16 or with Policy(loss_scale=None), or give `wrap` a `clip_norm`."
            )
        return structure(_jaxprs.run(closed, inputs))

    return _jaxprs.with_rule(equation, "bwd", backward)
