"""Filling an optimizer's state from a checkpoint, leaf by leaf."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpcore._errors import CheckpointError, beyond_fp16, listing, show, warn
from mpcore._packing import pack
from mpcore._policy import scale_settings
from mpcore.checkpoint import schema
from mpcore.checkpoint.foreign.flax_runs import FROM_RULE
from mpcore.checkpoint.loading import Plan, check_kind, exceeds_fp16, warn_of_new_averages
from mpcore.checkpoint.moving import conventions, matching
from mpcore.checkpoint.moving.fitting import Fit
from mpcore.checkpoint.tensor import Stored
from mpcore.jax._codes import Small, joined, parted_like
from mpcore.jax._dialects import Place
from mpcore.jax._masters import parts
from mpcore.jax._notes import ROUNDED, note
from mpcore.jax._rule_optimizer import CARRIED
from mpcore.jax._run import FRAMEWORK, Run
from mpcore.jax._scaler import held
from mpcore.jax._state import MixedState, Window, setup_of
from mpcore.jax._tensors import is_half, placed_like, stored_shape, to_numpy
from mpcore.jax._trees import Tree, is_array

_OTHER_OPTIMIZER = "Build the transformation as it was saved, or load without a state to take the weights alone."


def restored_state(run: Run, plan: Plan) -> Tree:
    (saved,), fit, sums, calls = plan.optimizers, plan.fit, {}, 0
    if plan.is_native:
        saved = _with_known_slots(run, saved)
        states = {name: saved.state[name] for name in run.trained if name in saved.state}
        thawed, frozen = _changed_masks(run, states, fit)
        states = {name: state for name, state in states.items() if name not in thawed | frozen}
        _check_leaves(run, saved, states, thawed | frozen, plan.guide.strict)
        leaves = [_leaf(place, saved.native["shared"], states) for place in run.places]
        _check_rules(run, saved, thawed | frozen)
        if thawed:
            warn(
                f"{listing(sorted(thawed))} had no optimizer state in the saved run, so theirs starts anew. "
                "Optax's count goes on, so their first steps get no bias correction."
            )
        if frozen:
            warn(f"{listing(sorted(frozen))} have no optimizer state now, so the saved one is left out.")
        if window := saved.native["window"]:
            calls, sums = window["calls"], fit.carried(window["sums"])
    else:
        saved = _converted(run, saved, plan)
        leaves = [_foreign_leaf(place, saved) for place in run.places]
    for index, place in enumerate(run.places):
        if place.carried_by is not None and not (plan.is_native and place.key in saved.native["shared"]):
            leaves[index] = _carried(place, saved)
    inner = parted_like(run.inner, jax.tree.unflatten(jax.tree.structure(joined(run.inner)), leaves))
    if calls >= (accumulate := setup_of(run.mixed).accumulate if run.mixed else 1):
        warn(f"The {calls} micro-batches that were saved after the last step are dropped, as accumulate={accumulate}.")
        calls, sums = 0, {}
    if run.mixed is None:
        return inner
    kept = {name: placed_like(x, _parts(run, fit, name)[1]) for name, x in run.copies.items() if name in fit.tensors}
    copies, averages = (
        run.replaced(run.mixed.copies, kept),
        run.replaced(run.mixed.averages, _averages(run, saved, fit)),
    )
    return _mixed(run, run.mixed, saved, calls, sums)._replace(inner=inner).with_masters(copies, averages)


def _with_known_slots(run: Run, saved: schema.Optimizer) -> schema.Optimizer:
    """A state that was not known when it was saved, as Adadelta's was not, lies under its path and has no family."""
    states = dict(saved.state)
    names = {x.name for x in run.places if x.slot and x.name in states and x.key in states[x.name].native}
    for name in filter(None, names):
        states[name] = replace(states[name], slots=dict(states[name].slots), native=dict(states[name].native))
    places = [(x, states[x.name]) for x in run.places if x.name and x.name in names]
    for place, state in places:  # A later state of the chain had the name then.
        if not place.slot and place.key not in state.native and place.role in state.slots:
            state.native[place.key] = state.slots.pop(place.role)
    for place, state in places:
        if place.slot and place.slot not in state.slots and place.key in state.native:
            state.slots[place.slot] = state.native.pop(place.key)
    groups = [replace(group, names=tuple(name for name in group.names if name not in names)) for group in saved.groups]
    return replace(saved, state=states, groups=groups)


def _carried(place: Place, saved: schema.Optimizer) -> Any:
    """A carried option, as the saved run's numbers would have left it."""
    assert place.carried_by is not None
    live = place.carried_by.describe()
    definition = conventions.builtin(live.name)
    assert definition
    options = dict(live.options)
    for group in (group for group in reversed(saved.groups) if group.rule == live.name):
        options |= {key: x for key, x in group.options.items() if key in definition.defaults and isinstance(x, float)}
    values = definition(**options).carried_after(conventions.steps(saved))
    return placed_like(place.leaf, values[place.key.rpartition(CARRIED)[2]])


def _averages(run: Run, saved: schema.Optimizer, fit: Fit) -> dict[str, Any]:
    def values(name: str) -> Any:
        if name in saved.averages:
            return to_numpy(saved.averages[name])
        master = to_numpy(fit.tensors[name])
        return master if name in run.copies else master.astype(run.trained[name].dtype)

    names = [name for name in run.averages if name in fit.tensors]
    warn_of_new_averages(name for name in names if name not in saved.averages)
    return {name: placed_like(run.averages[name], values(name)) for name in names}


def _converted(run: Run, saved: schema.Optimizer, plan: Plan) -> schema.Optimizer:
    """Another framework's state, as the live transformation would have kept it."""
    targets = {name: x for name, x in run.targets(conventions.steps(saved)).items() if name in plan.tensors}
    # Where others have state, a mask has frozen those that have none. Buffers may sit among the parameters.
    frozen = {name for name, x in targets.items() if not x.slots} if any(x.slots for x in targets.values()) else set()
    frozen |= {name for name, each in plan.fit.sources.items() if each[0] in plan.contents.buffers}
    targets = {name: target for name, target in targets.items() if name not in frozen}
    saved = plan.converted(saved, targets, frozen)
    counts = {saved.state[name].step if name in saved.state else 0 for name, x in targets.items() if "m" in x.slots}
    if len(counts) > 1:
        warn(
            f"The parameters have had different numbers of updates, {listing(sorted(filter(None, counts)))}, but Optax "
            "keeps one count. All go on from the highest, so the bias correction of the others is approximate."
        )
    if others := sorted({place.key for place in run.places if place.name and not place.slot}):
        warn(f"The saved run has no counterpart of the state {listing(others)}, which stays as it is.")
    return saved


def _foreign_leaf(place: Place, saved: schema.Optimizer) -> Any:
    """Schedules and wrappers keep counts of their own, and all go on from the run's."""
    if place.name is None and place.key.rpartition(".")[2] in ("count", "count_m2", "gradient_step"):
        return placed_like(
            jnp.asarray(place.leaf) if not is_array(place.leaf) else place.leaf, conventions.steps(saved)
        )
    return _leaf(place, {}, saved.state) if place.slot else place.leaf


def _changed_masks(run: Run, states: Mapping[str, schema.State], fit: Fit) -> tuple[set[str], set[str]]:
    """The weights that were unfrozen since the save, and those that were frozen. Others have state on both sides."""
    saved = {name for name, state in states.items() if state.slots or state.native}
    live = {place.name for place in run.places if place.name is not None}
    if not saved & live:
        return set(), set()
    thawed = (live - saved) & fit.tensors.keys()
    leaves = (x.leaf.codes if isinstance(x.leaf, Small) else x.leaf for x in run.places if x.name in thawed)
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
        raise CheckpointError(
            f"{listing(sorted(thawed))} had no optimizer state in the saved run, and an abstract state has no first "
            "values for them. Pass what `init` makes."
        )
    return thawed, saved - live


def _check_leaves(
    run: Run, saved: schema.Optimizer, states: Mapping[str, schema.State], changed: Container[str], strict: bool
) -> None:
    """The two states must have the same leaves, but for the counts and records that come and go with a schedule."""
    live: dict[str | None, set[str]] = {None: set(), **{name: set() for name in run.weights}}
    for place in run.places:
        if not place.is_optional:
            live[place.name].add(place.slot or place.key)
    found: dict[str | None, set[str]] = {name: {*state.slots, *state.native} for name, state in states.items()}
    if strict:
        found |= {name: set() for name in run.trained if name not in states and name not in changed}
        optional = {*saved.native["optional"], *(place.key for place in run.places if place.is_optional)}
        found[None] = set(saved.native["shared"]) - (optional - live[None])
    for name, keys in found.items():
        if keys != live[name]:
            raise CheckpointError(
                f"the state of {'the transformation' if name is None else show(name)}: expected "
                f"{listing(sorted(live[name]))}, found {listing(sorted(keys))}. {_OTHER_OPTIMIZER}"
            )


def _check_rules(run: Run, saved: schema.Optimizer, changed: Container[str]) -> None:
    """A transformation cannot be given other hyperparameters, so the live ones stand, and a difference warns."""
    group_of = {name: group for group in saved.groups for name in group.names if name not in changed}
    differences: dict[str, None] = {}
    for live in run.groups(saved.progress.scaler.steps):
        for name in live.names:
            if (group := group_of.get(name)) is None:
                continue
            matching.check_same_optimizer(name, group, live.optimizer, live.rule)
            matching.check_same_optimizer(name, group, live.optimizer, None)
            # Where only one side has a rule, the other has Optax's conventions for it.
            before, now = (
                conventions.known_options(x, FRAMEWORK, group.rule or live.rule or "") for x in (group, live)
            )
            for key, value in () if FROM_RULE in group.native else now.items():
                if before.get(key, value) != value and key not in live.native.get("scheduled", ()):
                    differences[f"{key}={show(before[key])} (now {show(value)})"] = None
    if differences:
        warn(f"The run was saved with {', '.join(differences)}. It goes on with the live values.")


def _leaf(place: Place, shared: Mapping[str, Stored], states: Mapping[str, schema.State]) -> Any:
    template = place.leaf.codes if isinstance(place.leaf, Small) else place.leaf
    template = template if is_array(template) else jnp.asarray(template)
    if place.name is None:
        stored = shared.get(place.key)
    elif state := states.get(place.name):
        stored = state.slots[place.slot] if place.slot else state.native[place.key]
    else:
        stored = None
    if stored is None:
        if not place.is_count:
            return place.leaf
        return placed_like(template, max((state.step or 0 for state in states.values()), default=0))
    name = f"{place.key}.{place.name}" if place.name else place.key
    if stored.shape != stored_shape(template):
        raise CheckpointError(
            f"{show(name)} of the state: expected shape {stored_shape(template)}, found {stored.shape}. "
            f"{_OTHER_OPTIMIZER}"
        )
    check_kind(name, stored, "float32" if isinstance(place.leaf, Small) else str(template.dtype))
    if template.dtype == jnp.float16 and exceeds_fp16(stored):
        raise beyond_fp16([name], CheckpointError)
    values = -to_numpy(stored) if place.negated else to_numpy(stored)
    if place.name and template.dtype == jnp.float16 and ((values != 0) & (np.abs(values) <= 2.0**-25)).any():
        raise CheckpointError(
            f"{show(name)} of the state has values that would become zero in fp16, the dtype of its template. "
            "Load into the state of a wrapped transformation, which is fp32."
        )
    return _small(place.leaf, values) if isinstance(place.leaf, Small) else placed_like(template, values)


def _small(template: Small, values: Any) -> Small:
    """Values round to the nearest, so those that were decoded from the same blocks get their bytes back."""
    if template.tops is None:
        return replace(template, codes=placed_like(template.codes, values))
    flat = values.view(np.uint16) if values.dtype == jnp.bfloat16 else values.astype(np.float32, copy=False)
    pairs = zip((template.codes, template.tops), pack(flat.reshape(-1), template.encoding), strict=True)
    return Small(template.encoding, *(placed_like(old, new.reshape(old.shape)) for old, new in pairs))


def _mixed(run: Run, live: MixedState, saved: schema.Optimizer, calls: int, sums: Mapping[str, Stored]) -> MixedState:
    """`live` with the saved scaler, and the `sums` of so many `calls` since the last step."""
    setup = setup_of(live)
    progress = saved.progress.under(setup.policy)
    overflowed = set(progress.overflowed)
    numbers = held(progress.scaler, scale_settings(setup.policy))
    values = [*numbers, progress.grad_norm, [run.prefix + name in overflowed for name in setup.gradients]]
    templates, structure = jax.tree.flatten((live.scaler, live.grad_norm, live.overflowed))
    scaler, grad_norm, flags = jax.tree.unflatten(structure, map(placed_like, templates, values))
    window = live.window and _window(run, live.window, calls, sums, progress.scaler.scale / saved.progress.scaler.scale)
    return live._replace(scaler=scaler, grad_norm=grad_norm, overflowed=flags, window=window)


def _window(run: Run, live: Window, calls: int, sums: Mapping[str, Stored], rescale: float) -> Window:
    values = {
        name: placed_like(x, to_numpy(sums[name]) * np.float32(rescale) if name in sums else np.zeros(x.shape, x.dtype))
        for name, x in run.named(live.sums).items()
    }
    return Window(jax.tree.map(lambda x: placed_like(x, calls), live.calls), run.replaced(live.sums, values))


def read_weights(run: Run, fit: Fit, *, are_masters: bool) -> dict[str, Any]:
    """Masters that are rounded, with no state to keep the rest in, are for inference. `init` will refuse them."""
    weights = {}
    for name, template in run.weights.items():
        if name in fit.tensors:
            values = _parts(run, fit, name)[0]
            weights[name] = placed_like(template, values)
            if are_masters and not run.mixed and is_half(template) and (values.astype(template.dtype) != values).any():
                note(weights[name], ROUNDED, True)
    return weights


def _parts(run: Run, fit: Fit, name: str) -> tuple[Any, Any]:
    """A saved master as the live policy holds it: the weight's value, and what is kept beside that."""
    saved = to_numpy(fit.tensors[name])
    if name not in run.copies or run.copies[name].dtype != jnp.int16:
        return saved, saved
    weight, remainder = parts("split", saved.astype(np.float32, copy=False).reshape(-1), np)
    return weight.reshape(saved.shape), remainder.reshape(saved.shape)


def read(fit: Fit, live: Mapping[str, Any]) -> dict[str, Any]:
    return {name: placed_like(x, to_numpy(fit.tensors[name])) for name, x in live.items() if name in fit.tensors}
