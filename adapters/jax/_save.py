"""Writing a JAX run as a neutral checkpoint."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mpcore._errors import CheckpointError, ConfigError, show
from mpcore._policy import Policy, scale_settings
from mpcore._scaler import start
from mpcore._stats import Progress
from mpcore.checkpoint import container, packed, schema
from mpcore.checkpoint.folder import Folder, destination
from mpcore.checkpoint.moving.layouts import flax_axes
from mpcore.checkpoint.series import alone
from mpcore.checkpoint.tensor import CARRIERS, Stored
from mpcore.jax._codes import Small
from mpcore.jax._dialects import Place
from mpcore.jax._layers import layer_axes
from mpcore.jax._masters import master_of
from mpcore.jax._ranks import agree, digest, exchange, needs_others, to_host, together
from mpcore.jax._run import BUFFERS, FRAMEWORK, Run, opened
from mpcore.jax._state import progress, setup_of
from mpcore.jax._tensors import is_inexact, store, to_numpy
from mpcore.jax._trees import Tree, arrays, is_key
from mpcore.rules._rule import Rule


def save(
    path: container.PathLike,
    params: Tree,
    state: Tree = None,
    *,
    extra: Any = None,
    buffers: Tree = None,
    rule: Rule | None = None,
) -> None:
    """Write the run to one safetensors file, which is replaced whole or not at all.

    Where an array is sharded over several processes, all of them call this, and the first one writes.

    Args:
        path: The file, or a `Folder`, which gets a new file and by default writes it in the background.
        params: The weights. Those that have masters are saved as their masters.
        state: The state of a transformation, wrapped or plain, or an `nnx.Optimizer`. It may be for a part of `params`.
        extra: Numbers, strings, arrays, random keys and containers of those, which `load` returns.
        buffers: A tree of the model's other arrays, such as batch statistics.
        rule: The rule that an Optax transformation equals, to be recorded. `from_rule` records its own.
    """
    state, step = opened(state)
    is_shared = needs_others((params, state, buffers))
    with together(is_shared), container.about(path, "save"):
        run, others, axes = Run(params, state, rule), arrays(buffers), layer_axes(params)
        if others and extra is not None and (not isinstance(extra, Mapping) or BUFFERS in extra):
            raise ConfigError(
                f"extra: expected a mapping without the key {BUFFERS!r}, under which `load` returns the buffers, "
                f"found {show(extra)}."
            )
        keys: list[str | None] = []  # For each array of `extra` in turn, its kind of random key.
        gathered: list[Stored] = []  # Those of them that other processes hold a part of.

        def convert(value: Any) -> Stored | None:
            if stored := store(value):
                keys.append(_key_kind(value))
                if needs_others(value):
                    gathered.append(stored)
            return stored

        contents = schema.Contents(
            FRAMEWORK,
            {k: schema.Entry(_weight(run, k), axes.get(k) or flax_axes(k, x.ndim)) for k, x in run.weights.items()},
            {name: schema.Entry(_stored(name, x), flax_axes(name, x.ndim)) for name, x in others.items()},
            [] if state is None else [_optimizer(run)],
            extra,
            {"extra_keys": keys, "buffer_keys": {name: kind for name, x in others.items() if (kind := _key_kind(x))}}
            | ({} if step is None else {"step": int(step)}),
        )
        tensors, manifest = schema.flatten(contents, convert)
    is_shared = is_shared or bool(gathered)
    with together(is_shared), container.about(path, "save"):
        if is_shared:
            agree("the run that they save", ([*run.weights, *others], [x.progress for x in contents.optimizers]))
            # Places decide the order of gathering, in which the shards of two arrays could otherwise be joined.
            agree("the places of sharded arrays in `extra`", [key for key, x in tensors.items() if x in gathered])
            agree("whether they save to a Folder", isinstance(path, Folder))
        leads = not is_shared or jax.process_index() == 0
        has_replicas = isinstance(path, Folder) and not is_shared and jax.process_count() > 1
        tag = _fingerprint(run, contents) if has_replicas else None
        with destination(path, tag=tag, leads=leads, exchange=exchange if is_shared else alone) as put:
            if leads:
                put(tensors, manifest)
            else:  # The others join each gathering, in the order of the file.
                for stored in container.ordered(tensors).values():
                    stored.fetch()
    schema.warn_of_spoiled([name for name, x in others.items() if is_inexact(x) and not jnp.isfinite(x).all()])


def _fingerprint(run: Run, contents: schema.Contents) -> str:
    """The same in processes that hold replicas of one state."""
    local = (x.addressable_data(0) for x in run.weights.values() if isinstance(x, jax.Array) and not is_key(x))
    sums = [x.view(f"u{min(x.dtype.itemsize, 4)}").sum(dtype=jnp.uint32) for x in local if is_inexact(x) and x.ndim]
    return digest(([each.progress.scaler for each in contents.optimizers], list(map(int, sums))))


def _key_kind(x: Any) -> str | None:
    return str(jax.random.key_impl(x)) if is_key(x) else None


def _stored(name: str, leaf: Any) -> Stored:
    if isinstance(leaf, Small):
        parts = [_stored(name, x) for x in (leaf.codes, leaf.tops) if x is not None]
        if leaf.encoding == "bf16":
            return parts[0]
        return packed.from_parts(leaf.shape, leaf.encoding, lambda: [x.fetch().reshape(-1) for x in parts])
    try:
        stored = store(np.asarray(leaf) if isinstance(leaf, int | float) else leaf)
    except CheckpointError as error:
        raise CheckpointError(f"{show(name)}: {error}.") from None
    if stored is None:
        raise CheckpointError(f"{show(name)}: expected an array, found {show(leaf)}.")
    return stored


def _weight(run: Run, name: str) -> Stored:
    stored = _stored(name, run.weights[name])
    halves = setup_of(run.mixed).halves if run.mixed and name in run.trained else {}
    if name.removeprefix(run.prefix) not in halves:
        return stored
    if name in run.copies:
        _stored(name, run.copies[name])  # It may have been donated.
    return replace(stored, dtype="F32", fetch=lambda: to_host(master_of(run.trained[name], run.copies.get(name))))


def _optimizer(run: Run) -> schema.Optimizer:
    if run.mixed:
        made = progress(run.mixed)
        made = made._replace(overflowed=tuple(run.prefix + name for name in made.overflowed))
    else:
        counts = [int(place.leaf) for place in run.places if place.is_count]
        made = Progress(Policy("fp32"), start(scale_settings(Policy("fp32")))._replace(steps=max(counts, default=0)))
    steps = made.scaler.steps
    states = {name: schema.State(_count(run.slots[name].values(), steps), {}, {}) for name in run.trained}
    shared: dict[str, Stored] = {}
    for place in run.places:
        stored = _stored(f"{place.key}.{place.name}" if place.name else place.key, place.leaf)
        if place.name is None:
            shared[place.key] = stored
        elif place.slot is None:
            states[place.name].native[place.key] = stored
        else:
            states[place.name].slots[place.slot] = _negated(stored) if place.negated else stored
    window = None
    if run.mixed and run.mixed.window and (calls := int(jax.tree.leaves(run.mixed.window.calls)[0])):
        window = {
            "calls": calls,
            "sums": {name: _stored(name, x) for name, x in run.named(run.mixed.window.sums).items()},
        }
    optional = [place.key for place in run.places if place.is_optional]
    native = {"shared": shared, "optional": optional, "window": window}
    averages = {name: _stored(name, x) if steps else _weight(run, name) for name, x in run.averages.items()}
    return schema.Optimizer(made, run.groups(steps), states, native, averages)


def _count(slots: Iterable[Place], steps: int) -> int:
    """The updates that went into `slots`. A transformation may hold its inner one back, as `MultiSteps` does."""
    counts = [place.holder.node.count for place in slots if place.holder and "count" in place.holder.node._fields]
    return int(next(iter(jax.tree.leaves(counts)), steps))


def _negated(stored: Stored) -> Stored:
    values = Stored(stored.dtype, stored.shape, lambda: np.asarray(-to_numpy(stored)).view(CARRIERS[stored.dtype]))
    return packed.from_values(values, stored.window) if isinstance(stored, packed.Packed) else values
