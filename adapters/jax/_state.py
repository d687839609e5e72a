"""The state of a wrapped transformation, and all that is read from it."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mpcore import _policy
from mpcore._errors import ConfigError, listing, no_average, show, warn
from mpcore._lazy import LazyMapping
from mpcore._policy import Policy, scale_settings
from mpcore._scaler import ScalerState
from mpcore._stats import Progress, Stats
from mpcore.jax._fp8 import is_range
from mpcore.jax._layer_dtypes import follow_weights
from mpcore.jax._masters import master_of
from mpcore.jax._notes import note
from mpcore.jax._scaler import in_force
from mpcore.jax._static import Static, static
from mpcore.jax._tensors import is_half, is_inexact, wide_dtype
from mpcore.jax._trees import Shape, Tree, arrays, check_shapes, is_array, is_traced, named, replaced, spelled, walk

_Tree = TypeVar("_Tree")

# The scopes of `scale` and `unscale` in a program, and the notes on gradients outside one.
SCALE, UNSCALE = "mpcore_scale", "mpcore_unscale"
# The scopes of the loss scale itself, of the results of `value_and_grad`, and of `update`.
FACTOR, GRADIENTS, UPDATE = "mpcore_factor", "mpcore_gradients", "mpcore_update"


@dataclass(frozen=True)
class Setup:
    """What is known of a run before it is traced."""

    policy: Policy
    accumulate: int
    shapes: Mapping[str, Shape | None]  # Of the parameters. None under `axis_name`, where a step may see shards.
    halves: Mapping[str, str]  # The dtypes of the 16-bit ones.
    gradients: tuple[str, ...]  # The names of their gradients, in the order of `MixedState.overflowed`.
    sizes: Mapping[str, int] = field(default_factory=dict)  # Under `axis_name`, the elements of each whole weight.
    unread: Sequence[str] = ()  # The gradients of frozen weights that count for nothing.

    def to_node(self) -> Static:
        known = [self.accumulate, self.shapes, self.halves, self.gradients, self.sizes, self.unread]
        return static(json.dumps([_policy.to_plain(self.policy), *known]))

    @staticmethod
    @lru_cache(maxsize=16)
    def from_text(text: str) -> "Setup":
        policy, accumulate, shapes, halves, gradients, *later = json.loads(text)  # An old pickle has fewer.
        shapes = {name: None if shape is None else tuple(shape) for name, shape in shapes.items()}
        return Setup(_policy.from_plain(policy), accumulate, shapes, halves, tuple(gradients), *later)


class Window(NamedTuple):
    """The micro-batches since the last step."""

    calls: Array
    sums: Tree  # Of their scaled gradients, in fp32.


class Averaged(NamedTuple):
    """It stands in the place of the masters, so that a state without averages has no trace of them."""

    masters: Tree
    averages: Tree  # Shaped like the parameters, with None for those that do not train.


class MixedState(NamedTuple):
    inner: Tree  # The state of the user's transformation, which sees only fp32.
    masters: Tree  # Shaped like the parameters: an fp32 copy, a remainder or None for each. See `_masters`.
    window: Window | None  # Only with accumulation.
    scaler: ScalerState
    grad_norm: Array
    overflowed: Array  # A flag for each gradient, from the last skipped step.
    setup: Static  # A `Setup`.

    @property
    def copies(self) -> Tree:
        """The `masters`, without any averages."""
        return self.masters.masters if isinstance(self.masters, Averaged) else self.masters

    @property
    def averages(self) -> Tree:
        return self.masters.averages if isinstance(self.masters, Averaged) else None

    def with_masters(self, copies: Tree, averages: Tree) -> "MixedState":
        return self._replace(masters=Averaged(copies, averages) if isinstance(self.masters, Averaged) else copies)

    def __getattr__(self, name: str) -> Any:
        """The fields of the inner state, for the helpers that read them, such as `schedule_free_eval_params`."""
        if name not in getattr(self.inner, "_fields", ()):
            raise AttributeError(f"mpcore's state has no {name!r}. That of the transformation inside it is `inner`.")
        return getattr(self.inner, name)


def is_mixed(node: object) -> bool:
    return isinstance(node, MixedState)


def find_mixed(state: Tree) -> str | None:
    """The path of a wrapped transformation's state within another state."""
    found = (keys for keys, node in jax.tree.leaves_with_path(state, is_leaf=is_mixed) if is_mixed(node))
    return next((".".join(spelled(keys)) for keys in found), None)


def setup_of(state: Any) -> Setup:
    if is_mixed(state):
        return Setup.from_text(state.setup.text)
    if (path := find_mixed(state)) is not None:
        way_out = (
            f"There is one at {show(path)}: pass that, or if it lies in another transformation, wrap that instead."
        )
    else:
        way_out = "Pass what `wrap(...).init` made, or restore a saved state with that as the target."
    raise ConfigError(f"state: expected the state of a wrapped transformation, found {show(state, 80)}. {way_out}")


def part_of(model: Tree, state: MixedState) -> tuple[str, dict[str, Any]]:
    """The `parameters` within a `model` that may have more, as under LoRA, and the prefix of their names in it."""
    leaves, shapes = arrays(model), setup_of(state).shapes

    def fits(prefix: str) -> bool:
        return all(prefix + k in leaves and shape in (None, leaves[prefix + k].shape) for k, shape in shapes.items())

    prefixes = [""]
    if not shapes.keys() <= leaves.keys():
        first = next(iter(shapes))
        prefixes = list(filter(fits, (name.removesuffix(first) for name in leaves if name.endswith(f".{first}"))))
    if len(prefixes) > 1:
        raise ConfigError(
            f"params: the state fits more than one part of it: {listing(x[:-1] for x in prefixes)}. Make the state for "
            "the whole tree, with None for the leaves that do not train."
        )
    part = {name: leaves[prefix + name] for prefix in prefixes for name in shapes}
    return "".join(prefixes), _checked(part if prefixes else leaves, state)


def parameters(params: Tree, state: MixedState) -> dict[str, Any]:
    """The arrays of `params`, checked against the state. Equinox's users pass a whole model, integers and all."""
    return _checked(arrays(params), state)


def _checked(leaves: Mapping[str, Any], state: MixedState) -> dict[str, Any]:
    setup = setup_of(state)
    found = {name: leaf for name, leaf in leaves.items() if name in setup.shapes or is_inexact(leaf)}
    shapes = {**setup.shapes, **{name: master.shape for name, master in named(state.copies).items()}}
    check_shapes("params", found, shapes, "the tree that the state was made for")
    for name, weight in found.items():
        if is_half(weight) and name not in setup.halves:
            raise ConfigError(
                f"params: {show(name)}: expected 32 bits, as when the state was made, found {weight.dtype}. "
                "Cast the parameters before `init`, or only inside the loss."
            )
    if promoted := [name for name in setup.halves if not is_half(found[name])]:
        warn(
            f"{listing(promoted)} had 16 bits when the state was made, and are still treated so, but have become "
            "wider. `eqx.apply_updates` does that: cast its result back, or use `optax.apply_updates`."
        )
        found |= {name: jnp.asarray(found[name], setup.halves[name]) for name in promoted}
    return found


def loss_scale(state: Any) -> Any:
    settings = scale_settings(setup_of(state).policy)
    type(state.setup).was_scale_read = True
    with jax.named_scope(FACTOR):
        return in_force(_numbers(state)[0], settings).scale


def _numbers(state: MixedState) -> tuple[ScalerState, Any, Any]:
    """The scaler, the norm and the flags, out of any boxes that nnx put them in."""
    *scaler, grad_norm, overflowed = jax.tree.leaves((state.scaler, state.grad_norm, state.overflowed))
    if shape := jnp.shape(grad_norm):
        raise ConfigError(
            f"state: 'grad_norm': expected shape (), found {shape}. After `pmap`, `vmap` or `scan`, pass one state "
            "of the stack: jax.tree.map(lambda x: x[0], state)."
        )
    return ScalerState(*scaler), grad_norm, overflowed


def progress(state: MixedState) -> Progress:
    """The run's progress, on the host. This waits for the device."""
    setup = setup_of(state)
    scaler, grad_norm, overflowed = jax.device_get(_numbers(state))
    scaler = scaler._replace(credit=max(scaler.credit, 1))  # See `_scaler.held`.
    names = tuple(name for name, flag in zip(setup.gradients, overflowed, strict=True) if flag)
    return Progress(setup.policy, ScalerState(float(scaler.scale), *map(int, scaler[1:])), float(grad_norm), names)


def stats(state: Any) -> Stats:
    """A snapshot of the run. Inside `jit` its numbers and flags are traced, and `overflowed` is empty.

    Args:
        state: The state of a wrapped transformation. Outside `jit` this waits for its device.
    """
    settings = scale_settings(setup_of(state).policy)
    scaler, grad_norm, _ = _numbers(state)
    if not is_traced((scaler, grad_norm)):
        made = progress(state)
        type(state.setup).was_scale_read = True
        return replace(made.stats("xla"), scale=float(in_force(jax.device_get(scaler), settings, np).scale))
    stalled = scaler.streak >= settings.max_skips
    norm: Any = jnp.where(scaler.streak > 0, jnp.inf, grad_norm)
    return Stats(loss_scale(state), scaler.steps, scaler.skips, scaler.streak > 0, stalled, norm, (), "xla")


def scale(loss: _Tree, state: Any) -> _Tree:
    """`loss` times the loss scale, in fp32.

    Args:
        loss: A number, or a tree such as gradients that were unscaled and edited.
        state: The state of a wrapped transformation, from this step.
    """
    factor = loss_scale(state)
    with jax.named_scope(SCALE):
        scaled: _Tree = _mapped(lambda x: _wide(x) * factor, loss, SCALE, factor)
    return scaled


def unscale(grads: _Tree, state: Any) -> _Tree:
    """The true gradients, in fp32, for looking at. `update` takes the scaled ones.

    Args:
        grads: The scaled gradients, as `value_and_grad` gives them.
        state: The state of a wrapped transformation that they were scaled with.
    """
    factor = loss_scale(state)
    with jax.named_scope(UNSCALE):
        unscaled: _Tree = _mapped(lambda x: _wide(x) / factor, grads, UNSCALE, True)
    return unscaled


def _mapped(function: Callable[[Any], Array], tree: Tree, *remark: Any) -> Tree:
    """`tree` with `function` of its numbers, each with a note. The ranges of fp8 layers are never scaled."""
    new = {k: function(x) for k, (path, x) in enumerate(walk(tree)) if _is_number(x) and not is_range(".".join(path))}
    note(new, *remark)
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [new.get(k, leaf) for k, leaf in enumerate(leaves)])


def _wide(x: Any) -> Array:
    return jnp.asarray(x, wide_dtype(jnp.asarray(x)))


def _is_number(leaf: Any) -> bool:
    return isinstance(leaf, int | float) or (is_array(leaf) and bool(jnp.issubdtype(leaf.dtype, jnp.number)))


def masters(params: Tree, state: Any) -> Mapping[str, Array]:
    """The fp32 weights by name. The mapping is read-only, and makes each value as it is read.

    Args:
        params: The weights or the model, of which the state may be for a part.
        state: The state of a wrapped transformation.
    """
    (prefix, weights), copies = part_of(params, state), named(state.copies)
    pairs = {prefix + name: (weight, copies.get(name)) for name, weight in weights.items() if is_inexact(weight)}
    return LazyMapping(pairs, lambda pair: master_of(*pair))


def averages(params: _Tree, state: Any) -> _Tree:
    """A tree like `params` with the averages of the weights, in fp32. A frozen weight is its own average.

    Args:
        params: The weights or the model, of which the state may be for a part.
        state: The state of a wrapped transformation that has an `average`.
    """
    prefix, weights = part_of(params, state)
    if not isinstance(state.masters, Averaged):
        raise no_average()
    values = {name: master_of(leaf, None) for name, leaf in arrays(params).items() if is_half(leaf)}
    copies, steps = named(state.copies), _numbers(state)[0].steps
    for name, average in named(state.averages).items():  # The first step starts them.
        values[prefix + name] = jnp.where(steps > 0, average, master_of(weights[name], copies.get(name)))
    result: _Tree = replaced(params, values)
    if any(map(is_half, arrays(params).values())):
        follow_weights(result, jnp.float32)
    return result
