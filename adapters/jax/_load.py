"""Reading a neutral checkpoint into the trees of a JAX run. They are templates, and are never changed."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpcore import _checks
from mpcore._errors import CheckpointError, listing, show, warn
from mpcore.checkpoint import container, matching, schema
from mpcore.checkpoint.tensor import Stored
from mpcore.checkpoint.values import resolve
from mpcore.jax._dialects import Place
from mpcore.jax._run import BUFFERS, FRAMEWORK, Run
from mpcore.jax._state import MixedState, Window, setup_of
from mpcore.jax._tensors import is_inexact, placed_like, stored_shape, to_numpy
from mpcore.jax._trees import Tree, arrays, is_array, named, replaced
from mpcore.rules._rule import Rule

_OTHER_OPTIMIZER = "Build the transformation as it was saved, or load without a state to take the weights alone."


def load(
    path: container.PathLike,
    params: Tree,
    state: Tree = None,
    *,
    buffers: Tree = None,
    rule: Rule | None = None,
    strict: bool = True,
    rename: Mapping[str, str] | None = None,
) -> tuple[Any, Any, Any]:
    """Load what `save` wrote, and return `(params, state, extra)`.

    Args:
        path: The file.
        params: Gives the structure, dtypes and sharding of the weights. It may come from `jax.eval_shape`.
        state: The same for the state, as `init` makes it. Its policy stands. Without it, None is returned.
        buffers: The same for the buffers, which come back as `extra["buffers"]`: without it, in nested dicts.
        rule: The rule that an Optax transformation equals, to be compared with the saved one.
        strict: Whether names that only one side has are an error.
        rename: From saved names, or their dotted prefixes, to live ones.
    """
    strict = _checks.flag("strict", strict)
    with container.about(path, "load"):
        run, reader = Run(params, state, rule), container.Reader(path)
        try:
            contents = schema.read(reader)
            matching.check_same_framework(contents, FRAMEWORK)
            sources = _match(contents.weights, run.weights, strict, rename)
            reader.verify()
            with container.malformed("manifest"):
                if state is not None:
                    state = _state(run, contents, sources, strict, rename or {})
                extra = _extra(contents, buffers, strict, rename)
            return _restored(params, _read(contents.weights, run.weights, sources)), state, extra
        finally:
            reader.close()


def _match(
    saved: Mapping[str, schema.Entry], live: Mapping[str, Any], strict: bool, rename: Mapping[str, str] | None
) -> dict[str, str]:
    tensors = [matching.Live([name], stored_shape(x)) for name, x in live.items()]
    sources = matching.match(saved, tensors, strict=strict, rename=rename)
    for name, source in sources.items():
        _check_kind(name, saved[source].tensor, live[name])
    return sources


def _check_kind(name: str, stored: Stored, template: Any) -> None:
    floating = stored.dtype[0] in "FBC" and stored.dtype != "BOOL"
    if (floating and not is_inexact(template)) or (stored.dtype == "C64" and template.dtype.kind != "c"):
        raise CheckpointError(f"{show(name)}: expected {template.dtype}, as in the model, found {stored.dtype}.")


def _read(saved: Mapping[str, schema.Entry], live: Mapping[str, Any], sources: Mapping[str, str]) -> dict[str, Any]:
    return {name: placed_like(x, to_numpy(saved[sources[name]].tensor)) for name, x in live.items() if name in sources}


def _restored(template: Tree, values: Mapping[str, Any]) -> Tree:
    """Python's integers and booleans come back as such, since they may be static."""
    leaves = named(template)
    return replaced(template, {k: x.item() if type(leaves[k]) in (int, bool) else x for k, x in values.items()})


def _extra(contents: schema.Contents, buffers: Tree, strict: bool, rename: Mapping[str, str] | None) -> Any:
    kinds = iter(contents.native["extra_keys"])
    extra = resolve(contents.extra, lambda stored: _array(stored, next(kinds, None)))
    if buffers is not None:
        live = arrays(buffers)
        sources = _match(contents.buffers, live, strict, rename) if strict or (live and contents.buffers) else {}
        buffers = _restored(buffers, _read(contents.buffers, live, sources))
    elif contents.buffers:
        buffers = {}
        for name, entry in contents.buffers.items():
            *modules, leaf = matching.renamed(name, rename or {}).split(".")
            node = buffers
            for module in modules:
                node = node.setdefault(module, {})
            node[leaf] = _array(entry.tensor, contents.native["buffer_keys"].get(name))
    else:
        return extra
    if extra is not None and not isinstance(extra, Mapping):
        raise CheckpointError(f"expected a mapping as `extra`, for the buffers to join, found {show(extra)}.")
    return {**(extra or {}), BUFFERS: buffers}


def _array(stored: Stored, key_kind: str | None) -> jax.Array:
    array = jnp.array(to_numpy(stored))
    return jax.random.wrap_key_data(array, impl=key_kind) if key_kind else array


def _state(
    run: Run, contents: schema.Contents, sources: Mapping[str, str], strict: bool, rename: Mapping[str, str]
) -> Tree:
    if len(contents.optimizers) != 1:
        raise CheckpointError(
            f"expected the state of 1 optimizer, found that of {len(contents.optimizers)}. "
            "Leave `state` out to load the weights alone."
        )
    (saved,) = contents.optimizers
    states = {name: saved.state[sources[name]] for name in run.trained if sources.get(name) in saved.state}
    _check_leaves(run, saved, states, strict)
    leaves = [_leaf(place, saved, states) for place in run.places]
    inner = jax.tree.unflatten(jax.tree.structure(run.inner), leaves)
    _check_rules(run, saved, sources)
    if run.mixed is None:
        _window(None, saved, 1.0, rename)
        return inner
    return _mixed(run.mixed, saved, rename)._replace(
        inner=inner, masters=replaced(run.mixed.masters, _read(contents.weights, run.copies, sources))
    )


def _check_leaves(run: Run, saved: schema.Optimizer, states: Mapping[str, schema.State], strict: bool) -> None:
    """The two states must have the same leaves, but for the counts and records that come and go with a schedule."""
    live: dict[str | None, set[str]] = {None: set(), **{name: set() for name in run.weights}}
    for place in run.places:
        if not (place.is_count or place.is_record):
            live[place.name].add(place.slot or place.key)
    found: dict[str | None, set[str]] = {name: {*state.slots, *state.native} for name, state in states.items()}
    if strict:
        found |= {name: set() for name in run.trained if name not in states}
        found[None] = set(saved.native["shared"]) - (set(saved.native["optional"]) - live[None])
    for name, keys in found.items():
        if keys != live[name]:
            raise CheckpointError(
                f"the state of {'the transformation' if name is None else show(name)}: expected "
                f"{listing(sorted(live[name]))}, found {listing(sorted(keys))}. {_OTHER_OPTIMIZER}"
            )


def _check_rules(run: Run, saved: schema.Optimizer, sources: Mapping[str, str]) -> None:
    """A transformation cannot be given other hyperparameters, so the live ones stand, and a difference warns."""
    group_of = {name: group for group in saved.groups for name in group.names}
    differences: dict[str, None] = {}
    for live in run.groups(saved.progress.scaler.steps):
        for name in live.names:
            if (group := group_of.get(sources.get(name, ""))) is None:
                continue
            matching.check_same_optimizer(name, group, live.optimizer, live.rule)
            matching.check_same_optimizer(name, group, live.optimizer, None)
            for key, value in live.options.items():
                if value is not None and group.options.get(key, value) != value and key not in live.native["scheduled"]:
                    differences[f"{key}={show(group.options[key])} (now {show(value)})"] = None
    if differences:
        warn(f"The run was saved with {', '.join(differences)}. It goes on with the live values.")


def _leaf(place: Place, saved: schema.Optimizer, states: Mapping[str, schema.State]) -> Any:
    template = place.leaf if is_array(place.leaf) else jnp.asarray(place.leaf)
    if place.name is None:
        stored = saved.native["shared"].get(place.key)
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
    _check_kind(name, stored, template)
    return placed_like(template, -to_numpy(stored) if place.negated else to_numpy(stored))


def _mixed(live: MixedState, saved: schema.Optimizer, rename: Mapping[str, str]) -> MixedState:
    """`live` with the saved scaler and micro-batches."""
    setup = setup_of(live)
    progress = saved.progress.under(setup.policy)
    overflowed = {matching.renamed(name, rename) for name in progress.overflowed}
    values = [*progress.scaler, progress.grad_norm, [name in overflowed for name in setup.gradients]]
    templates, structure = jax.tree.flatten((live.scaler, live.grad_norm, live.overflowed))
    scaler, grad_norm, flags = jax.tree.unflatten(structure, map(placed_like, templates, values))
    window = _window(live, saved, progress.scaler.scale, rename)
    return live._replace(scaler=scaler, grad_norm=grad_norm, overflowed=flags, window=window)


def _window(live: MixedState | None, saved: schema.Optimizer, scale: float, rename: Mapping[str, str]) -> Window | None:
    found = saved.native["window"] or {"calls": 0, "sums": {}}
    calls, sums = found["calls"], {matching.renamed(name, rename): x for name, x in found["sums"].items()}
    if calls >= (accumulate := setup_of(live).accumulate if live else 1):
        warn(f"The {calls} micro-batches that were saved after the last step are dropped, as accumulate={accumulate}.")
        calls, sums = 0, {}
    if live is None or live.window is None:
        return None
    rescale = np.float32(scale / saved.progress.scaler.scale)
    values = {
        name: placed_like(x, to_numpy(sums[name]) * rescale if name in sums else np.zeros(x.shape, x.dtype))
        for name, x in named(live.window.sums).items()
    }
    return Window(jax.tree.map(lambda x: placed_like(x, calls), live.window.calls), replaced(live.window.sums, values))
