"""Reading a neutral checkpoint into the trees of a JAX run. They are templates, and are never changed."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp

from mpcore._errors import CheckpointError, show, warn
from mpcore.checkpoint import container, schema, sources
from mpcore.checkpoint.folder import Folder
from mpcore.checkpoint.loading import Plan, plan_load
from mpcore.checkpoint.moving import conventions, matching, names, patterns
from mpcore.checkpoint.moving.differences import warn_of_left_out
from mpcore.checkpoint.moving.fitting import Fit
from mpcore.checkpoint.moving.matching import Guide, Layout, LiveTensor, Rename
from mpcore.checkpoint.moving.report import Match, dry_run
from mpcore.checkpoint.series import alone
from mpcore.checkpoint.tensor import Stored
from mpcore.checkpoint.values import resolve, untagged
from mpcore.jax._layers import layer_axes
from mpcore.jax._load_state import read, read_weights, restored_state
from mpcore.jax._ranks import agree, exchange, needs_others, spans_processes, together
from mpcore.jax._run import BUFFERS, FRAMEWORK, Run, opened
from mpcore.jax._shards import replicated_beside, sharded_like
from mpcore.jax._tensors import placed_like, stored_shape, to_numpy
from mpcore.jax._trees import Tree, arrays, named, replaced
from mpcore.rules._rule import Rule


def load(
    path: sources.Source,
    params: Tree,
    state: Tree = None,
    *,
    buffers: Tree = None,
    rule: Rule | None = None,
    strict: bool = True,
    rename: Rename | None = None,
    layout: Layout | None = None,
) -> tuple[Any, Any, Any]:
    """Load what `save` wrote, and return `(params, state, extra)`.

    Where an array is sharded over several processes, all of them call this. So do replicas, to load a `Folder` with a
    state.

    Args:
        path: The file, from any adapter or of an older tool, or several that make one run. Of a `Folder`, the newest
            whole checkpoint is taken.
        params: Gives the structure, dtypes and sharding of the weights. It may come from `jax.eval_shape`.
        state: The same for the state, as `init` makes it, or an `nnx.Optimizer`. Its policy stands. It may be for a
            part of `params`. Without it, None is returned.
        buffers: The same for the buffers, which come back as `extra["buffers"]`: without it, in nested dicts.
        rule: The rule that an Optax transformation equals, to be compared with the saved one.
        strict: Whether names that only one side has are an error.
        rename: From saved names, or their dotted prefixes, to live ones. `{i}` stands for a number.
        layout: From live names to functions that make that tensor, and its slots, of the saved NumPy arrays.
    """
    with _checked(path, params, state, buffers, rule, Guide.of(strict, rename, layout)) as found:
        run, plan, state, extra = found
        return _restored(params, read_weights(run, plan.fit, are_masters=bool(plan.contents.optimizers))), state, extra


def match(
    path: sources.Source,
    params: Tree,
    state: Tree = None,
    *,
    buffers: Tree = None,
    rule: Rule | None = None,
    strict: bool = True,
    rename: Rename | None = None,
    layout: Layout | None = None,
) -> Match:
    """What `load` would do with these arguments, as a report to print. Nothing changes.

    The report has `pairs`, `missing`, `unused`, `notes` and `exact`.

    Args:
        path: The file, several that make one run, or a `Folder`.
        params: The weights, which are matched by name. They may come from `jax.eval_shape`.
        state: The state, as `init` makes it, or an `nnx.Optimizer`, which is then matched too.
        buffers: A tree of the model's other arrays, such as batch statistics.
        rule: The rule that an Optax transformation equals, to be compared with the saved one.
        strict: Whether `load` would refuse names that only one side has.
        rename: From saved names, or their dotted prefixes, to live ones. `{i}` stands for a number.
        layout: From live names to functions that make that tensor, and its slots, of the saved NumPy arrays.
    """

    def check(guide: Guide) -> None:
        with _checked(path, params, state, buffers, rule, guide):
            pass

    return dry_run(Guide.of(strict, rename, layout), check)


@contextmanager
def _checked(
    path: sources.Source, params: Tree, state: Tree, buffers: Tree, rule: Rule | None, guide: Guide
) -> Iterator[tuple[Run, Plan, Tree, Any]]:
    """A load that has only the weights left to read, with its new state and its `extra`. The file is open."""
    optimizer, (state, step) = state, opened(state)
    resumes_folder = isinstance(path, Folder) and state is not None and guide.findings is None  # Not in `match`.
    is_shared = (spans_processes if resumes_folder else needs_others)((params, state, buffers))
    with together(is_shared), sources.about(path, "load"):
        state = replicated_beside(sharded_like(state, params), params)
        run, others = Run(params, state, rule), arrays(buffers)
        guide.check_layout([*run.weights, *others])
        live = run.describe(others, guide.plain_rename)
        with sources.loading(path, live, exchange if is_shared else alone) as contents:
            if is_shared:  # Each reads the file for itself, and one may see an older one.
                agree("the file that they read", (list(contents.weights), [x.progress for x in contents.optimizers]))
            # Other frameworks draw the line between weights and buffers elsewhere.
            spare = {} if contents.framework == FRAMEWORK else contents.buffers
            plan = _plan(contents, contents.weights | spare, params, guide, int(state is not None), spare)
            with container.malformed("manifest"):
                state = None if state is None else restored_state(run, plan)
                state = state if step is None else _nnx_optimizer(optimizer, state, plan)
                extra = _extra(contents, plan.fit, buffers, guide)
            yield run, plan, state, extra


def _plan(
    contents: schema.Contents, entries: Mapping[str, schema.Entry], tree: Tree, guide: Guide,
    optimizers: int = 0, spare: Collection[str] = (),
) -> Plan:  # fmt: skip
    axes = layer_axes(tree)
    tensors = [LiveTensor([k], stored_shape(x), axes.get(k), dtype=str(x.dtype)) for k, x in arrays(tree).items()]
    return plan_load(contents, tensors, guide, FRAMEWORK, optimizers=optimizers, entries=entries, spare=spare)


def _nnx_optimizer(template: Any, state: Tree, plan: Plan) -> Any:
    """It counts its calls. A run that was saved without one is taken to have made one for each step, skipped or not."""
    from flax import nnx

    (saved,), optimizer = plan.optimizers, nnx.clone(template)
    calls = conventions.steps(saved) + saved.progress.scaler.skips
    calls = plan.contents.native.get("step", calls) if plan.is_native else calls
    optimizer.opt_state, optimizer.step = nnx.data(state), jax.tree.map(lambda x: placed_like(x, calls), template.step)
    return optimizer


def _restored(template: Tree, values: Mapping[str, Any]) -> Tree:
    """Python's integers and booleans come back as such, since they may be static."""
    leaves = named(template)
    return replaced(template, {k: x.item() if type(leaves[k]) in (int, bool) else x for k, x in values.items()})


def _extra(contents: schema.Contents, weights: Fit, buffers: Tree, guide: Guide) -> Any:
    is_native, saved = contents.framework == FRAMEWORK, contents.buffers
    kinds = iter(contents.native.get("extra_keys", ()))
    extra = resolve(untagged(contents.extra), lambda stored: _array(stored, next(kinds, None)))
    if not is_native:
        taken = {source for each in weights.sources.values() for source in each}
        saved = {name: entry for name, entry in saved.items() if name not in taken and not names.is_bookkeeping(name)}
    if buffers is not None:
        live = arrays(buffers)
        if guide.strict or (live and saved):
            buffers = _restored(buffers, read(_plan(contents, saved, buffers, guide).fit, live))
        else:
            warn_of_left_out("buffers", [name for name in live if not names.is_bookkeeping(name)], saved)
    elif saved:
        buffers = {}
        paths = {names.split(x)[0]: names.split(name)[0] for name, each in weights.sources.items() for x in each}
        for name, entry in saved.items():
            path, leaf = names.split(matching.renamed(name, guide.rename))
            if not is_native:
                path, leaf = paths.get(names.split(name)[0], path), names.leaf_in(FRAMEWORK, leaf, None, in_norm=False)
            node = buffers
            for module in path.split(".") if path else ():
                node = node.setdefault(module, {})
            if leaf in node or patterns.letters(path):
                raise CheckpointError(
                    f"{show(name)} is stacked on one side alone. Pass buffers=, such as the model's batch_stats."
                )
            node[leaf] = _array(entry.tensor, contents.native.get("buffer_keys", {}).get(name))
    else:
        return extra
    is_mapping = isinstance(extra, Mapping | None)
    if is_native and not is_mapping:
        raise CheckpointError(f"expected a mapping as `extra`, for the buffers to join, found {show(extra)}.")
    if not is_native and (not is_mapping or BUFFERS in (extra or ())):
        warn(f"The buffers come back as extra[{BUFFERS!r}], so what was saved as `extra` is under extra['extra'].")
        extra = {"extra": extra}
    return {**(extra or {}), BUFFERS: buffers}


def _array(stored: Stored, key_kind: str | None) -> jax.Array:
    array = jnp.array(to_numpy(stored))
    return jax.random.wrap_key_data(array, impl=key_kind) if key_kind else array
