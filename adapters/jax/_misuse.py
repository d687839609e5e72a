"""Refusing gradients that are not the true ones times the state's loss scale, wherever that shows.

Under `jit` it shows in the program that made them. Outside, the functions that scale leave notes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from mpcore._errors import ConfigError, listing
from mpcore._policy import policy_scales, scale_settings
from mpcore.jax import _jaxprs, _powers
from mpcore.jax._jaxprs import Body, scope_of
from mpcore.jax._notes import note, noted
from mpcore.jax._powers import HIDDEN, MIXED, Power
from mpcore.jax._state import SCALE, UNSCALE, MixedState, loss_scale, setup_of
from mpcore.jax._sums import refuse_16_bit_sums, summed_in_16_bits
from mpcore.jax._trees import is_traced

_PEAK = "peak"  # On a state's scale: the largest element of the gradients that `value_and_grad` last gave with it.
_LIMIT, _SHRUNK = 10, 64  # No usual limit of clipping is higher, and no mean over micro-batches shrinks so much.

_EDIT = "edit mp.unscale(grads, state) and pass mp.scale(edited, state)"
_WAYS_OUT = {
    HIDDEN: "were changed where they are not finite, which hides an overflow from the loss scale. Leave that out: "
    "`update` skips such a step",
    MIXED: "were clipped or normalised while they were scaled, or joined with a term that is not. Give `wrap` a "
    f"`clip_norm`, or put that transformation inside it, or {_EDIT}",
    UNSCALE: "come from `unscale`. Pass those that it took, or mp.scale(edited, state)",
    SCALE: "come from a loss that was not scaled with this state. Take them with mp.value_and_grad(loss, state), in "
    f"each step and for each wrapped transformation. To normalise them, {_EDIT}",
    _PEAK: "were scaled twice. `value_and_grad` gives them as `update` takes them",
}


def check_gradients(gradients: Mapping[str, Any], state: MixedState, weights: Sequence[Any]) -> None:
    names, values = list(gradients), list(gradients.values())
    refuse_16_bit_sums([name for name, found in zip(names, summed_in_16_bits(values), strict=True) if found])
    if not policy_scales(setup_of(state).policy):
        return
    faults = _traced_faults(values, state, weights) if is_traced(values) else _noted_faults(values, state)
    for fault, way_out in _WAYS_OUT.items():
        if wrong := [name for name, each in zip(names, faults, strict=True) if each == fault]:
            raise ConfigError(
                f"grads: expected gradients times the state's loss scale, but those of {listing(wrong)} {way_out}."
            )


def note_gradients(gradients: Sequence[Any], state: MixedState) -> None:
    """For those that `value_and_grad` is about to return."""
    if policy_scales(setup_of(state).policy) and not is_traced(gradients):
        note(gradients, SCALE, loss_scale(state))
        note(state.scaler.scale, _PEAK, _peak(gradients))


@jax.jit
def _peak(gradients: Sequence[Any]) -> jax.Array:
    return jnp.array([0, *(jnp.abs(x).max(initial=0).astype(jnp.float32) for x in gradients)]).max()


def _noted_faults(gradients: Sequence[Any], state: MixedState) -> list[str | None]:
    if not state.setup.was_scale_read:
        return [SCALE if _is_from_a_backward_pass(x) else None for x in gradients]
    scale = loss_scale(state)
    if is_traced(scale):
        return [None] * len(gradients)
    used = {id(factor): factor for x in gradients if (factor := noted(x, SCALE)) is not None}
    stale = {key for key, factor in used.items() if factor != scale}
    fault, before = None, noted(jax.tree.leaves(state.scaler.scale)[0], _PEAK)
    if not used and before is not None and 0 < _peak(gradients) <= min(_LIMIT, before / _SHRUNK):
        fault = MIXED
    return [UNSCALE if noted(x, UNSCALE) else SCALE if id(noted(x, SCALE)) in stale else fault for x in gradients]


def _is_from_a_backward_pass(gradient: Any) -> bool:
    """JAX records where it made each array, for its memory profiles."""
    frames = getattr(getattr(gradient, "traceback", None), "frames", ())
    return any(frame.function_name.startswith("backward_pass") for frame in frames)


def _traced_faults(gradients: Sequence[Any], state: MixedState, weights: Sequence[Any]) -> list[str | None]:
    equations, (scale, *atoms) = _jaxprs.traced_so_far([*jax.tree.leaves(state.scaler.scale), *gradients, *weights])
    atoms, plain = atoms[: len(gradients)], atoms[len(gradients) :]
    known = {x: _powers.PLAIN for x in plain if isinstance(x, Var)}
    known |= {scale: Power(1)} if isinstance(scale, Var) else {}
    powers = _jaxprs.facts_of(_jaxprs.follow(equations, known, _powers.of_outputs), atoms)
    settings = scale_settings(setup_of(state).policy)
    is_ours = not isinstance(scale, Var) or settings.min_scale == settings.max_scale  # Any copy of this state will do.
    is_ours = is_ours or bool(_jaxprs.ancestors(equations, atoms) & _jaxprs.ancestors(equations, [scale]))
    makers = {x: each for each in equations for x in each.outvars}

    def fault(power: Power | None, atom: Any) -> str | None:
        if power is None or not power.is_gradient:
            return None
        if power.fault or (power.exponent or 0) > 1:
            return power.fault or _PEAK
        if power.exponent == 1 and is_ours:
            return None
        return UNSCALE if atom in makers and UNSCALE in scope_of(makers[atom]) else SCALE

    return list(map(fault, powers, atoms))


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
        known = {x: _powers.PLAIN if k < first else _powers.SCALED for k, x in enumerate(closed.jaxpr.invars)}
        for power in _jaxprs.facts_of(_jaxprs.follow(closed.eqns, known, _powers.of_outputs), closed.jaxpr.outvars):
            if power and power.is_gradient and (power.fault or power.exponent != 1):
                raise ConfigError(
                    f"The custom_vjp rule {rule.debug_info.func_src_info} clips, normalises or adds to its gradient, "
                    "which a loss scale has multiplied. Train in bf16 or with Policy(loss_scale=None), or give `wrap` "
                    "a `clip_norm`."
                )
        return structure(_jaxprs.run(closed, inputs))

    return _jaxprs.with_rule(equation, "bwd", backward)
