"""Reading a neutral checkpoint into a Gluon run. Everything is checked before anything changes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Trainer

from mpcore._access import Access
from mpcore._errors import CheckpointError, listing, warn
from mpcore.checkpoint import container, folder, schema, sources
from mpcore.checkpoint.foreign import mxnet_runs
from mpcore.checkpoint.loading import Plan, plan_load
from mpcore.checkpoint.moving.matching import Guide, Layout, Rename
from mpcore.checkpoint.moving.report import Match, dry_run
from mpcore.checkpoint.parsers import mxnet_files
from mpcore.checkpoint.tensor import Stored
from mpcore.checkpoint.values import resolve, untagged
from mpcore.mxnet import _state
from mpcore.mxnet._hyperparameters import unpickled
from mpcore.mxnet._inner import InnerOptimizer
from mpcore.mxnet._modules import is_buffer
from mpcore.mxnet._pending_load import PendingLoad
from mpcore.mxnet._tensors import fetch, store
from mpcore.mxnet._training import FRAMEWORK, Training

_DTYPES = ("F16", "BF16", "F32", "F64", "I8", "U8", "I32", "I64", "BOOL")
_NO_OPTIONS = "rename= and strict= are options of mpcore.mxnet.load, which reads this file too, with its weights."


def load(
    path: sources.Source,
    net: Block,
    trainer: Trainer | None = None,
    *,
    strict: bool = True,
    rename: Rename | None = None,
    layout: Layout | None = None,
) -> Any:
    """Load what `save` wrote, in the net's present precision and on its contexts, and return its `extra`.

    Args:
        path: The file, from any adapter or of an older tool, or several that make one run. Of a `Folder`, the newest
            whole checkpoint is taken.
        net: Its weights, masters and buffers are set, by name. Deferred shapes are taken from the file.
        trainer: A trainer, wrapped or plain. Its state is set, and from MXNet its hyperparameters.
        strict: Whether names that only one side has are an error.
        rename: From saved names, or their dotted prefixes, to live ones. `{i}` stands for a number.
        layout: From live names to functions that make that tensor, and its slots, of the saved NumPy arrays.
    """
    guide = Guide.of(strict, rename, layout)
    with sources.about(path, "load"), _checked(path, net, trainer, guide) as (training, plan, pending):
        extra = resolve(untagged(plan.contents.extra), _array)
        _commit(training, pending, weights=plan.tensors)
        return extra


def match(
    path: sources.Source,
    net: Block,
    trainer: Trainer | None = None,
    *,
    strict: bool = True,
    rename: Rename | None = None,
    layout: Layout | None = None,
) -> Match:
    """What `load` would do with these arguments, as a report to print. Nothing changes.

    The report has `pairs`, `missing`, `unused`, `notes` and `exact`.

    Args:
        path: The file, several that make one run, or a `Folder`.
        net: Its weights and buffers are matched by name.
        trainer: A trainer, wrapped or plain, whose state is then matched too.
        strict: Whether `load` would refuse names that only one side has.
        rename: From saved names, or their dotted prefixes, to live ones. `{i}` stands for a number.
        layout: From live names to functions that make that tensor, and its slots, of the saved NumPy arrays.
    """

    def check(guide: Guide) -> None:
        with _checked(path, net, trainer, guide):
            pass

    with sources.about(path, "match"):
        return dry_run(Guide.of(strict, rename, layout), check)


@contextmanager
def _checked(
    path: sources.Source, net: Block, trainer: Trainer | None, guide: Guide
) -> Iterator[tuple[Training, Plan, PendingLoad | None]]:
    """A load that has only its commit left. The file is open, and the trainer is held."""
    with mx.autograd.pause():
        training = Training(net, trainer)
        training.access.refuse_lent("A load of the trainer")
        guide.check_layout(name for each in training.names.values() for name in each)
        inner, live = training.inner, training.live_tensors(training.names)
        with sources.loading(path, training.describe(guide.plain_rename)) as contents:
            plan = plan_load(contents, live, guide, FRAMEWORK, optimizers=int(inner is not None))
            with training.entering(Access.held):
                pending = PendingLoad.of(plan, inner, is_wrapped=training.engine is not None) if inner else None
                yield training, plan, pending


def load_states(path: container.PathLike, net: Block, trainer: Trainer) -> None:
    """Load all but the weights themselves. The file's masters count wherever the weights are their rounding."""
    with container.about(path, "load"), mx.autograd.pause():
        training, kind = Training(net, trainer), None if folder.holds_checkpoints(path) else mxnet_files.kind(path)
        training.access.refuse_lent("A load of the trainer")
        assert training.inner
        if kind == "params":
            raise CheckpointError("expected states, found MXNet's own .params file. Give it to `net.load_parameters`.")
        if kind == "states":
            with training.entering(Access.held):
                return _load_mxnets_states(mxnet_files.read_states(path), training, training.inner)
        with sources.loading(path) as contents, training.entering(Access.held):
            _load_our_states(contents, training, training.inner)


def _load_our_states(contents: schema.Contents, training: Training, inner: InnerOptimizer) -> None:
    listed = {name for each in contents.optimizers for group in each.groups for name in group.names}
    entries = {name: entry for name, entry in contents.weights.items() if name in listed or not listed}
    live = training.live_tensors(parameter for parameter in inner.parameters if not is_buffer(parameter))
    try:
        plan = plan_load(contents, live, Guide.of(strict=bool(listed)), FRAMEWORK, optimizers=1, entries=entries)
    except CheckpointError as error:
        raise CheckpointError(f"{error} {_NO_OPTIONS}") from None
    pending = PendingLoad.of(plan, inner, is_wrapped=True)
    with container.malformed("manifest"):
        rounded = set(contents.native.get("rounded", ()))
    masters = {}
    for name, weight in zip(inner.names, inner.weights, strict=True):
        if stored := plan.tensors.get(name):
            masters[name] = stored if weight.is_half or plan.fit.sources[name][0] in rounded else None
            weight.saved_shape = stored.shape if weight.parameter._data is None else None
    _commit(training, pending, masters=masters)


def _load_mxnets_states(file: mxnet_files.States, training: Training, inner: InnerOptimizer) -> None:
    """Such a file has no loss scale, so the live one stands."""
    live, pending = inner.optimizer, PendingLoad(inner)
    values = {name: store(p._data[0]) for name, p in zip(inner.names, inner.parameters, strict=True) if p._data}
    with container.malformed("pickle"):
        saved, weights, masters = mxnet_runs.read_alone(file, training.describe({}), values, _state.nesting(live))
        if file.optimizer:
            scheduler = file.scheduler and vars(unpickled(file.scheduler, live.lr_scheduler))
            native = saved.native | {"optimizer": vars(unpickled(file.optimizer, live)), "scheduler": scheduler}
            pending.take_hyperparameters(replace(saved, native=native), strict=True)
        pending.take_states(saved, weights, as_new=True)
    trained = (name for name, p in zip(inner.names, inner.parameters, strict=True) if p.grad_req != "null")
    if saved.state and (absent := [name for name in trained if name not in saved.state]):
        warn(f"The file has no state for {listing(absent)}, so they start afresh.")
    pending.take_averages({}, inner.names)
    _commit(training, pending, masters=masters)


def _commit(
    training: Training,
    pending: PendingLoad | None,
    *,
    weights: Mapping[str, Stored] = {},
    masters: Mapping[str, Stored | None] = {},
) -> None:
    """The only part of a load that changes the run. Tensors are streamed in, to spare memory."""
    inner, trainer = training.inner, training.trainer
    with training.access.changing(replaces_all=True):
        training.access.begin()
        if inner:
            inner.take_masters()
        for parameter, (name, *_) in training.names.items():
            weight = training.weights[parameter]
            if name in weights:
                weight.assign(fetch(weights[name]))
                if weight.is_half:  # A later `wrap` will need its master.
                    weight.attach()
            if name in masters:
                weight.restore(fetch(x).astype(np.float32, copy=False) if (x := masters[name]) else None)
                weight.reconcile()
        if pending and inner and trainer:
            pending.commit(trainer._contexts, is_wrapped=training.engine is not None)
            if not training.engine:
                inner.hand_back(trainer)
        training.access.end()


def _array(stored: Stored) -> Any:
    """A tensor of `extra`. One of a dtype that MXNet lacks, such as a JAX key, stays a NumPy array."""
    return fetch(stored) if stored.dtype in _DTYPES else stored.numpy()
