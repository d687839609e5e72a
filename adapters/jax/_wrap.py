"""Putting an Optax transformation into mixed precision."""

import inspect
from collections.abc import Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from mpcore import _checks
from mpcore._encodings import LARGEST_FP32
from mpcore._errors import ConfigError, listing, show
from mpcore._lazy import LazyMapping
from mpcore._policy import Policy, as_policy, clip_norm_for, scale_settings
from mpcore._scaler import Clip, start
from mpcore.jax import _norms, _scaler, _small_slots
from mpcore.jax._averages import followed, started
from mpcore.jax._axes import Axes, refuse_local_sums, whole_size
from mpcore.jax._fp8 import has_overflowed, is_range
from mpcore.jax._frozen import Frozen, frozen_by
from mpcore.jax._guard import guarded
from mpcore.jax._mapping import states_being_mapped, template
from mpcore.jax._masters import dithered, master_kind, master_of, parts, stored_in_turn
from mpcore.jax._misuse import check_gradients
from mpcore.jax._notes import ROUNDED, noted
from mpcore.jax._ranks import agree, needs_others, together
from mpcore.jax._shards import replicated_beside, sharded_like, sharding_of
from mpcore.jax._state import (
    UPDATE,
    Averaged,
    MixedState,
    Setup,
    Window,
    find_mixed,
    parameters,
    progress,
    setup_of,
    unscale,
)
from mpcore.jax._tensors import is_half, is_inexact, wide_dtype, widen
from mpcore.jax._trees import Tree, arrays, check_shapes, filled, is_key, is_traced, named


def wrap(
    tx: optax.GradientTransformation,
    *,
    precision: Any,
    clip_norm: float | None = None,
    accumulate: int = 1,
    axis_name: Hashable | None = None,
    average: float | None = None,
) -> optax.GradientTransformationExtraArgs:
    """A transformation that takes scaled gradients, and runs `tx` on fp32 masters unless one of them overflowed.

    Args:
        tx: Any Optax transformation. Nothing may be put around the result.
        precision: "fp16", "bf16", "fp32", a JAX dtype, or an `mpcore.Policy`.
        clip_norm: The largest global norm of the unscaled gradients.
        accumulate: So many calls of `update` are summed in fp32 and make one step. The others change no weight.
        axis_name: The axis, or tuple of axes, of a `shard_map` or `pmap` whose devices share each decision.
        average: The decay of an fp32 moving average of the weights, which `averages` gives.
    """
    if not all(callable(getattr(tx, method, None)) for method in ("init", "update")):
        hint = " Pass from_rule(rule)." if hasattr(tx, "definition") else ""
        raise ConfigError(f"tx: expected an Optax transformation such as optax.adam(1e-3), found {show(tx)}.{hint}")
    policy = as_policy(precision)
    max_norm = clip_norm_for(clip_norm, policy)
    mixed = _Mixed(
        _with_extra_args(tx),
        policy,
        None if max_norm is None else Clip(max_norm, eps=0.0),  # As `optax.clip_by_global_norm` has it.
        _checks.count("accumulate", accumulate),
        tuple(axis_name) if isinstance(axis_name, tuple | list) else () if axis_name is None else (axis_name,),
        _checks.decay(average),
    )
    if policy.slots != "fp32":
        _small_slots.check(tx, policy.slots)
    return optax.GradientTransformationExtraArgs(mixed.init, mixed.update)


def _with_extra_args(tx: Any) -> optax.GradientTransformationExtraArgs:
    """Optax would drop them for all but its own subclass, though `MultiSteps` and users' classes may take them."""
    accepted = inspect.signature(tx.update).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())

    def update(updates: Tree, state: Tree, params: Tree = None, **extra_args: Any) -> Any:
        return tx.update(updates, state, params, **{k: x for k, x in extra_args.items() if takes_any or k in accepted})

    return optax.GradientTransformationExtraArgs(tx.init, update)


@dataclass(frozen=True, eq=False)
class _Mixed:
    inner: optax.GradientTransformationExtraArgs
    policy: Policy
    clip: Clip | None
    accumulate: int
    axes: tuple[Hashable, ...]
    decay: float | None

    def init(self, params: Tree) -> MixedState:
        weights, trained = arrays(params), arrays(_trained(params))
        for name, weight in weights.items():
            if is_key(weight) or (is_inexact(weight) and weight.dtype.itemsize < 2):
                raise ConfigError(f"params: {show(name)}: expected a weight, found {weight.dtype}. Leave it out.")
        if self.policy.master != "stochastic" and (lost := [k for k, x in weights.items() if noted(x, ROUNDED)]):
            raise ConfigError(
                f"params: `load` rounded the saved masters of {listing(lost)} to 16 bits, as it had no state to keep "
                "them in. Call `init` first and give its state to `load` too, or load into fp32 weights."
            )
        frozen = self._frozen(params, weights, {"value": 1.0})  # A loss, as `reduce_on_plateau` wants one.
        moving = {name: x for name, x in weights.items() if _moves(name, x, frozen)}
        wide = _widened(weights, frozen)
        if self.policy.slots == "fp32":
            wide = dict(wide)
            inner = sharded_like(_owned(self.inner.init(filled(params, wide)), borrowed=wide), params)
        else:
            inner = self._small_state(params, frozen)
        if find_mixed(inner) is not None:
            raise ConfigError("tx: expected a plain transformation, found one that is wrapped already. Wrap it once.")
        window = None
        if self.accumulate > 1:
            sums = {
                name: jnp.zeros_like(weight, wide_dtype(weight))
                for name, weight in trained.items()
                if name not in frozen.gradients
            }
            window = Window(jnp.int32(0), sharded_like(filled(_trained(params), sums), _trained(params)))
        shapes = {name: None if self.axes else tuple(weight.shape) for name, weight in weights.items()}
        halves = {name: str(weight.dtype) for name, weight in weights.items() if is_half(weight)}
        sizes = {name: whole_size(weight) for name, weight in weights.items() if self.axes}
        settings = scale_settings(self.policy)
        kept = filled(
            params, {k: parts(master_kind(self.policy, x), wide[k])[1] for k, x in moving.items() if is_half(x)}
        )
        if self.decay is not None:
            kept = Averaged(kept, sharded_like(filled(params, {name: jnp.copy(wide[name]) for name in moving}), params))
        state = MixedState(
            inner,
            kept,
            window,
            _scaler.on_device(_scaler.held(start(settings), settings)),
            jnp.float32(0),
            jnp.zeros(len(trained), bool),
            Setup(
                self.policy, self.accumulate, shapes, halves, tuple(trained), sizes, sorted(frozen.gradients)
            ).to_node(),
        )
        for mapped in states_being_mapped(params, MixedState):
            return template(state, mapped, params)
        if needs_others(params) and not is_traced(state):
            with together(True, ConfigError):
                agree("the arguments of `wrap`", (self.policy, self.clip, self.accumulate, self.axes, self.decay))
        result: MixedState = replicated_beside(state, params)
        return result

    def _small_state(self, params: Tree, frozen: Frozen) -> Tree:
        """It is made by one program, in which the fp32 slots are never stored."""

        def made(weights: Mapping[str, Any]) -> Tree:
            state = self.inner.init(filled(params, _widened(weights, frozen)))
            return _owned(_small_slots.shrunk(state, self.policy.slots), borrowed=None)

        weights = arrays(params)
        if not weights or is_traced(weights):
            return sharded_like(made(weights), params)
        layout = replicated_beside(sharded_like(jax.eval_shape(made, weights), params), params)
        return jax.jit(made, out_shardings=jax.tree.map(sharding_of, layout))(weights)

    def update(self, updates: Tree, state: Any, params: Tree = None, **extra_args: Any) -> tuple[Tree, MixedState]:
        with jax.named_scope(UPDATE):
            return self._update(updates, state, params, extra_args)

    def _update(self, updates: Tree, state: Any, params: Tree, extra_args: dict[str, Any]) -> tuple[Tree, MixedState]:
        node, setup = self._setup_node(state), setup_of(state)
        if params is None and setup.shapes:
            raise ConfigError(
                f"params: expected the weights, such as {show(next(iter(setup.shapes)))}, found None. "
                "Call update(grads, state, params)."
            )
        weights, kept, averages = parameters(params, state), named(state.copies), named(state.averages)
        trained, frozen = arrays(_trained(filled(params, weights))), self._frozen(params, weights, extra_args)
        moving = {name: x for name, x in weights.items() if _moves(name, x, frozen)}
        kinds = {name: kind for name in moving if (kind := master_kind(self.policy, weights[name]))}
        gradients = _gradients(updates, trained, frozen)
        _check_room("a master", [name for name, kind in kinds.items() if kind != "stochastic"], kept)
        _check_room("an average", moving if self.decay is not None else (), averages)
        check_gradients({k: x for k, x in gradients.items() if not is_range(k)}, state, list(weights.values()))
        # A line search wants the gradients once more, as `grad`.
        extra_args = {key: unscale(x, state) if x is updates else x for key, x in extra_args.items()}
        scaler = _scaler.in_force(state.scaler, scale_settings(setup.policy))

        due: Array | bool = True
        if window := state.window:
            due = window.calls + 1 >= self.accumulate
            gradients, window = _accumulated(gradients, window, due, scaler.scale / state.scaler.scale)
        ranges = {name: gradients.pop(name) for name in trained if is_range(name) and name in gradients}
        flags = {name: jnp.where(has_overflowed(trained[name], x), jnp.inf, 0) for name, x in ranges.items()}

        axes, measured = Axes(self.axes, setup.sizes), dict.fromkeys(trained, jnp.float32(0)) | gradients | flags
        shards = [axes.shards(name, trained[name]) for name in setup.gradients]
        table = axes.total(_norms.table([measured[name] for name in setup.gradients]), shards)
        before = _scaler.Report(scaler, state.grad_norm, state.overflowed)
        applies, factors, after = _scaler.decide(table, before, due, scale_settings(self.policy), self.clip)
        if averages:
            averages, applies = started(averages, weights, kept, scaler.steps == 0, applies)

        masters = {name: master_of(weight, kept.get(name)) for name, weight in weights.items()}
        true = {
            name: _unscaled(gradients[name], applies, factors)
            if name in gradients
            else jnp.zeros_like(x, wide_dtype(x))
            for name, x in trained.items()
        }
        is_small = self.policy.slots != "fp32"
        inner = _small_slots.decoded(state.inner) if is_small else state.inner
        trees = filled(_trained(params), true), inner, filled(params, masters)
        with axes.entered():
            changes, inner = self._inner_update(applies, *trees, extra_args, sees_shards=max(shards, default=1) > 1)
        changes = named(changes)
        check_shapes("the updates of tx", changes, setup.shapes, "params")
        changes |= {name: x - masters[name] for name, x in ranges.items()}
        moved = {name: masters[name] + changes[name].astype(jnp.float32) for name in kinds}
        for name in [name for name, kind in kinds.items() if kind == "stochastic"]:
            first = axes.start(name, weights[name])
            moved[name] = dithered(moved[name], weights[name].dtype, name, after.scaler.steps, first)
        # XLA would make an fp16 weight once more for its average, and keep a copy of the old one for that.
        twice = [k for k in averages if kinds.get(k) == "stochastic" and weights[k].dtype == jnp.float16]
        # The step reads the old small slots, so it is stored before they are overwritten.
        large = [name for name, x in moving.items() if is_small and x.size > LARGEST_FP32]
        stored = {k: moved.get(k, changes[k]) for k in [*twice, *(k for k in kinds if kinds[k] == "split"), *large]}
        if stored:
            stored = dict(zip(stored, stored_in_turn(list(stored.values()), applies), strict=True))
            for name, value in stored.items():
                (moved if name in kinds else changes)[name] = value
        if is_small:
            made = {name: stored[name] for name in large}
            inner = _small_slots.encoded(inner, state.inner, after.scaler.steps, axes, made, applies)
        for name, weight in weights.items():
            target = moved.get(name)
            if kinds.get(name) == "split":
                target, remainder = parts("split", target)
                kept[name] = jnp.where(applies, remainder, kept[name])
            elif kinds.get(name) == "copy":
                target = kept[name] = jnp.where(applies, moved[name], masters[name])
            is_still = name not in moving and name not in ranges
            changes[name] = jnp.full_like(weight, -0.0) if is_still else _change(weight, changes[name], target, applies)
            if name in averages and self.decay is not None:
                new = target if name in twice or kinds.get(name) == "copy" else None
                if new is None:  # In the words of `apply_updates`, so that XLA reads what that stores.
                    new = master_of((weight + changes[name]).astype(weight.dtype), kept.get(name))
                averages[name] = followed(averages[name], new, self.decay, applies)

        result = MixedState(inner, state.masters, window, setup=node, **after._asdict())
        result = result.with_masters(filled(state.copies, kept), filled(state.averages, averages))
        # The state that the caller holds shows the stall by now, and may still recover from it.
        if not is_traced(after) and due and progress(state).stalled:
            progress(result).raise_if_stalled()
        return filled(params, changes), result

    def _frozen(self, params: Tree, weights: Mapping[str, Any], extra_args: Mapping[str, Any]) -> Frozen:
        abstract = filled(params, {k: jax.ShapeDtypeStruct(x.shape, wide_dtype(x)) for k, x in weights.items()})
        return frozen_by(self.inner, _trained(abstract), abstract, extra_args) if weights else Frozen()

    def _inner_update(
        self, applies: Array, grads: Tree, state: Tree, params: Tree, extra_args: dict[str, Any], *, sees_shards: bool
    ) -> tuple[Tree, Tree]:
        review = refuse_local_sums if sees_shards else None
        try:
            return guarded(applies, lambda: self.inner.update(grads, state, params, **extra_args), state, review)
        except (AttributeError, LookupError, TypeError, ValueError):
            # Optax stumbles over the state of another transformation without saying so.
            expected = {name: leaf.shape for name, leaf in arrays(jax.eval_shape(self.inner.init, params)).items()}
            check_shapes("state", arrays(state), expected, "this transformation's own state")
            raise

    def _setup_node(self, state: Any) -> Any:
        """That of the next state. This refuses a `state` that was made for other options."""
        setup = setup_of(state)
        expected, found = ((each.policy.dtype, each.accumulate) for each in (self, setup))
        if expected != found:
            raise ConfigError(
                "state: expected one made for {} with accumulate={}, found one for {} with accumulate={}. "
                "Carry a run over with `save` and `load`.".format(*expected, *found)
            )
        if isinstance(state.masters, Averaged) != (self.decay is not None):
            raise ConfigError(
                f"state: expected one made {'without' if self.decay is None else 'with'} `average`, as this "
                "transformation is. Carry a run over with `save` and `load`."
            )
        live, held = _meaning(self.policy), _meaning(setup.policy)
        for key in ("slots", "master") if setup.halves else ("slots",):
            if getattr(live, key) != getattr(held, key):
                raise ConfigError(
                    f"state: expected one made for {key}={getattr(self.policy, key)!r}, found one for "
                    f"{key}={getattr(setup.policy, key)!r}. Carry a run over with `save` and `load`."
                )
        # The policy is a part of the state's structure, which a loop must not change.
        return state.setup if live == held else replace(setup, policy=self.policy).to_node()


def _meaning(policy: Policy) -> Policy:
    """What of a policy bears on a state. The leaves' dtypes decide which get a master, so "param" is "copy" here."""
    return replace(policy, master="copy" if policy.master == "param" else policy.master, clip_norm=None)


def _trained(params: Tree) -> Tree:
    """The part of `params` that gradients are taken of."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def _widened(weights: Mapping[str, Any], frozen: Frozen) -> Mapping[str, Any]:
    """Each is made as it is read. An fp32 copy of a large frozen model might not fit, even for a moment."""
    names = {name: name for name in weights}
    return LazyMapping(names, lambda k: weights[k] if k in frozen.gradients else master_of(weights[k], None))


def _owned(state: Tree, borrowed: Tree) -> Tree:
    """`state` as strongly typed arrays that nothing else holds, so that it can be donated.

    Some transformations keep the parameters in their state, one array twice, or a key from their own closure.
    """
    seen = {id(leaf): leaf for leaf in jax.tree.leaves(borrowed)}

    def own(leaf: Any) -> Array:
        array: Array = leaf
        if id(leaf) in seen or not isinstance(leaf, Array) or not leaf.ndim or jax.typeof(leaf).weak_type:
            array = jnp.array(leaf, jax.typeof(leaf).dtype, copy=True)
        seen[id(leaf)] = leaf
        return array

    return jax.tree.map(own, state)


def _moves(name: str, weight: Any, frozen: Frozen) -> bool:
    return is_inexact(weight) and name not in frozen.weights and not is_range(name)


def _check_room(what: str, names: Iterable[str], held: Container[str]) -> None:
    if missing := [name for name in names if name not in held]:
        raise ConfigError(
            f"state: expected {what} for {listing(missing)}, found none, as they were frozen when it was made. "
            "Call this transformation's `init`, and carry the run over with `save` and `load`."
        )


def _gradients(grads: Tree, trained: dict[str, Any], frozen: Frozen) -> dict[str, Array]:
    """Those that count. An integer's is zero, whether JAX gave it a `float0` or Equinox left it out."""
    zeros = {name: jnp.zeros_like(weight, jnp.float32) for name, weight in trained.items() if not is_inexact(weight)}
    found = {name: trained[name] for name in frozen.gradients} | arrays(grads) | zeros
    check_shapes("grads", found, {name: tuple(weight.shape) for name, weight in trained.items()}, "params")
    return {name: jnp.asarray(found[name]) for name in trained if name not in frozen.gradients}


def _accumulated(
    gradients: Mapping[str, Array], window: Window, due: Array, rescale: Array
) -> tuple[dict[str, Array], Window]:
    """The sums with one more micro-batch, and the window after it. Of an fp8 layer's ranges the widest counts."""
    sums = named(window.sums)
    _check_room("a sum", gradients, sums)
    totals = {
        name: jnp.maximum(sums[name], x) if is_range(name) else sums[name] * rescale + widen(x)
        for name, x in gradients.items()
    }
    sums |= {name: jnp.where(due, 0, total) for name, total in totals.items()}
    return totals, Window(jnp.where(due, 0, window.calls + 1), filled(window.sums, sums))


def _unscaled(gradient: Array, applies: Array, factors: tuple[Array, Array]) -> Array:
    """Zero on a skip, so that no loop in a transformation meets a NaN.

    Choosing before widening also keeps XLA from storing one fp32 copy for this and for the norm.
    """
    first, second = (jnp.where(applies, factor, 0) for factor in factors)
    return jnp.where(applies, gradient, 0).astype(wide_dtype(gradient)) * first * second


def _change(weight: Any, change: Array, target: Array | None, applies: Array) -> Array:
    """What `apply_updates` is to add. A 16-bit weight goes to the value nearest to `target`.

    Only -0.0 leaves every bit of every weight alone.
    """
    if target is None:
        return jnp.where(applies, change.astype(wide_dtype(weight)), -0.0)
    # The difference is in fp32, as one in 16 bits would miss the master. The choice stands between rounding and
    # widening because XLA deletes the pair for a GPU.
    rounded = jnp.where(applies, target.astype(weight.dtype), weight)
    difference = jnp.where(rounded == weight, 0, rounded.astype(jnp.float32) - weight.astype(jnp.float32))
    return jnp.where(applies, difference, -0.0)
