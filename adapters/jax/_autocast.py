"""Running a function with its products in 16 bits, and differentiating a loss so."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from mpcore._errors import ConfigError, show
from mpcore._policy import as_policy, policy_scales
from mpcore.jax import _fp8, _jaxprs
from mpcore.jax._angles import warn_of_rounded_angles
from mpcore.jax._calls import Call
from mpcore.jax._misuse import note_gradients, refuse_scaled_loss, with_linear_rules
from mpcore.jax._products import SCOPE, rounded
from mpcore.jax._state import GRADIENTS, UPDATE, Setup, loss_scale, scale, setup_of
from mpcore.jax._sums import widened
from mpcore.jax._transposes import untransposed
from mpcore.jax._trees import Tree, filled, is_array, is_flax, is_plain, named

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def autocast(function: Callable[_Arguments, _Result], precision: Any) -> Callable[_Arguments, _Result]:
    """`function` with its matrix products and convolutions in `precision`. Every value keeps its dtype.

    It is traced as under `jit`, but only the floating arrays among its arguments are. It may be a model itself.

    Args:
        function: Any callable, such as a loss, a method or an nnx or Equinox model.
        precision: "fp16", "bf16", "fp32", a JAX dtype, or an `mpcore.Policy`, whose `keep_fp32` spares some weights.
    """
    _check_callable("function", function)
    policy = as_policy(precision)

    @wraps(function, updated=())
    def mixed(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        call = Call(function, args, kwargs)
        with jax.named_scope(SCOPE):
            result: _Result = call.finish(_jaxprs.run(rounded(call, policy), call.inputs))
        return result

    return mixed


def value_and_grad(loss_fn: Callable[..., Any], state: Any, *, has_aux: bool = False) -> Callable[..., Any]:
    """Like `jax.value_and_grad`, under the policy and the loss scale of `state`.

    The result gives the unscaled loss, and the scaled gradients of its first argument, which are what `update` takes.
    That argument may be an nnx or Equinox model. Make it anew in each step, from that step's state.

    Args:
        loss_fn: Takes the weights and any other arguments, and returns the unscaled loss. It runs as under `autocast`.
        state: The state of a wrapped transformation.
        has_aux: Whether `loss_fn` returns a pair of the loss and something else, as in JAX.
    """
    _check_callable("loss_fn", loss_fn)
    setup = setup_of(state)

    def differentiated(params: Tree, /, *args: Any, **kwargs: Any) -> tuple[Any, Tree]:
        if is_plain(params):
            params = jax.tree.map(lambda x: jnp.asarray(x) if type(x) is float else x, params)
        call = Call(loss_fn, (params, *args), kwargs)
        program = _jaxprs.everywhere(rounded(call, setup.policy), widened)
        places = _trained(call.arguments[0], setup)
        weights = {name: call.inputs[place] for name, place in places.items()}
        has_ranges = any(map(_fp8.is_range, weights))
        if setup.halves:
            warn_of_rounded_angles(
                call.program, [k for k, x in named(call.arguments[0]).items() if _jaxprs.is_input(x)]
            )
        if policy_scales(setup.policy):
            refuse_scaled_loss(program)
            program = program if has_ranges else _jaxprs.everywhere(program, with_linear_rules)  # fp8's rules clip.

        def scaled_loss(weights: list[Any]) -> tuple[Any, list[Any]]:
            inputs = dict(enumerate(call.inputs)) | dict(zip(places.values(), weights, strict=True))
            with jax.named_scope(SCOPE):
                outputs = _jaxprs.run(program, inputs.values())
            return scale(_loss(call.result(outputs), has_aux), state), outputs

        with jax.named_scope(UPDATE):
            given = [x * loss_scale(state) if _fp8.measures_gradients(name) else x for name, x in weights.items()]
        both, _, structure = _jaxprs.trace(jax.grad(scaled_loss, has_aux=True), given)
        results, outputs = structure(_jaxprs.run(_jaxprs.everywhere(both, untransposed), given))
        found = dict(zip(places, results, strict=True))
        if has_ranges:
            with jax.named_scope(UPDATE):
                found |= {name: x / loss_scale(state) for name, x in found.items() if _fp8.measures_gradients(name)}
                found |= _fp8.settled({k: x for k, x in found.items() if k not in setup.unread}, weights)
        with jax.named_scope(GRADIENTS):
            gradients = _marked({k: x for k, x in found.items() if not _fp8.is_range(k)}, policy_scales(setup.policy))
        note_gradients(list(gradients.values()), state)
        return call.finish(outputs), _pruned(filled(call.arguments[0], found | gradients))

    return differentiated


@partial(jax.jit, static_argnums=1)
def _marked(gradients: dict[str, Any], is_scaled: bool) -> dict[str, Any]:
    """The same, but from a call that `update` knows. Scaled NaNs become infinite: `nan_to_num` would make them zero."""
    return {name: jnp.where(jnp.isnan(x), jnp.inf, x) if is_scaled else x for name, x in gradients.items()}


def _check_callable(argument: str, function: object) -> None:
    if not callable(function):
        raise ConfigError(f"{argument}: expected a function, found {show(function, 80)}.")


def _loss(result: Any, has_aux: bool) -> Any:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise ConfigError(f"loss_fn: with has_aux=True, expected it to return (loss, aux), found {show(result, 80)}.")
    loss = result[0] if has_aux else result
    if type(loss) is not float and not (is_array(loss) and not loss.shape and jnp.issubdtype(loss.dtype, jnp.floating)):
        found = jax.typeof(loss) if is_array(loss) else f"a {type(loss).__name__}"
        raise ConfigError(
            f"loss_fn: expected it to return one floating number, found {found}. Take a mean, or pass has_aux=True "
            "for (loss, aux)."
        )
    return loss


def _trained(params: Tree, setup: Setup) -> dict[str, int]:
    """The leaves to differentiate, with their places among a call's inputs.

    Of nnx's variables, they are those that the state was made for, as by `wrt`. Failing that, they are the `Param`s.
    """
    leaves = named(params)
    nodes = jax.tree.leaves(params, is_leaf=lambda node: is_flax(node, "Variable"))
    owners = dict(zip(leaves, (node for node in nodes for _ in jax.tree.leaves(node)), strict=True))
    chosen = set(setup.gradients)
    if not chosen <= leaves.keys():
        chosen = {name for name, owner in owners.items() if is_flax(owner, "Param")}
    inputs = [name for name, leaf in leaves.items() if _jaxprs.is_input(leaf)]
    return {name: k for k, name in enumerate(inputs) if name in chosen or not is_flax(owners[name], "Variable")}


def _pruned(gradients: Tree) -> Tree:
    """Without the variables that have no gradient, as `nnx.grad` gives them."""

    def prune(node: Any) -> Any:
        if not is_flax(node, "State"):
            return node
        from flax import nnx

        return nnx.filter_state(node, lambda _, variable: bool(jax.tree.leaves(variable)))

    return jax.tree.map(prune, gradients, is_leaf=lambda node: is_flax(node, "State"))
