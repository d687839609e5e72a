"""Reading a neutral checkpoint into a Gluon run. Everything is checked before anything changes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter, Trainer

from mpcore import _checks
from mpcore._errors import CheckpointError, listing, show
from mpcore.checkpoint import container, matching, mxnet_files, schema
from mpcore.checkpoint.mxnet_files import Pickled
from mpcore.checkpoint.values import resolve
from mpcore.mxnet import _rescue
from mpcore.mxnet._blocks import checked_net, is_buffer, parameter_names
from mpcore.mxnet._part import OUTSIDE, Part
from mpcore.mxnet._plan import Plan, expected_shape
from mpcore.mxnet._save import FRAMEWORK
from mpcore.mxnet._tensors import fetch
from mpcore.mxnet._weight import Weight

_NO_OPTIONS = "rename= and strict= are options of mpcore.mxnet.load, which reads this file too, with its weights."


def load(
    path: container.PathLike,
    net: Block,
    trainer: Trainer | None = None,
    *,
    strict: bool = True,
    rename: Mapping[str, str] | None = None,
) -> Any:
    """Load what `save` wrote, in the net's present precision and on its contexts, and return its `extra`.

    Args:
        path: The file.
        net: Its weights, masters and buffers are set, by name. Deferred shapes are taken from the file.
        trainer: A trainer, wrapped or plain. Its state and hyperparameters are set.
        strict: Whether names that only one side has are an error.
        rename: From saved names, or their dotted prefixes, to live ones.
    """
    strict = _checks.flag("strict", strict)
    with container.about(path, "load"), _opened(path) as contents, mx.autograd.pause():
        names = parameter_names(checked_net(net))
        part = None if trainer is None else Part.of(trainer, names)
        saved = contents.weights | contents.buffers
        if part:
            names = {p: [name] for p, name in zip(part.parameters, part.names, strict=True)} | names
        else:  # Parameters outside the net come and go with their trainer.
            saved = {name: entry for name, entry in saved.items() if not name.startswith(OUTSIDE)}
        sources = _sources(saved, names, strict, rename)
        plan = _plan(contents, part, sources, strict) if part else None
        extra = resolve(contents.extra, fetch)

        if part:
            part.take_masters()
        weights = dict(zip(part.parameters, part.weights, strict=True)) if part else {}
        for parameter, name in sources.items():
            (weights.get(parameter) or Weight.of(parameter)).assign(fetch(saved[name].tensor))
        if trainer is not None and part and plan:
            plan.carry_out(trainer._contexts)
            if not part.is_wrapped:
                part.hand_back(trainer)
        return extra


def load_states(path: container.PathLike, part: Part, net: Block, contexts: Sequence[mx.Context]) -> None:
    """Load all but the weights themselves, which the masters then only refine."""
    with container.about(path, "load"), mx.autograd.pause():
        if mxnet_files.kind(path) == "states":
            plan, masters = _rescue.plan(mxnet_files.read_states(path), part)
        else:
            with _opened(path) as contents:
                aliases, held = parameter_names(net), dict(zip(part.parameters, part.names, strict=True))
                names = {p: aliases.get(p, [name]) for p, name in held.items() if not is_buffer(p)}
                listed = {name for each in contents.optimizers for group in each.groups for name in group.names}
                saved = {name: entry for name, entry in contents.weights.items() if name in listed or not listed}
                try:
                    sources = _sources(saved, names, strict=bool(listed), rename=None)
                except CheckpointError as error:
                    raise CheckpointError(f"{error} {_NO_OPTIONS}") from None
                plan = _plan(contents, part, sources, strict=True)
                with container.malformed("manifest"):
                    rounded = set(contents.native["rounded"])
                masters = {
                    place: fetch(saved[name].tensor) if weight.is_half or name in rounded else None
                    for place, weight in enumerate(part.weights)
                    if (name := sources.get(weight.parameter))
                }
        plan.carry_out(contexts)
        for place, master in masters.items():
            part.weights[place].restore(None if master is None else master.astype(np.float32, copy=False))


@contextmanager
def _opened(path: container.PathLike) -> Iterator[schema.Contents]:
    if kind := mxnet_files.kind(path):
        verb = {"states": "the wrapped trainer's `load_states`", "params": "`net.load_parameters`"}[kind]
        raise CheckpointError(f"expected a checkpoint of mpcore's, found MXNet's own .{kind} file. Give it to {verb}.")
    reader = container.Reader(path)
    try:
        contents = schema.read(reader)
        matching.check_same_framework(contents, FRAMEWORK)
        reader.verify()
        yield contents
    finally:
        reader.close()


def _sources(
    saved: Mapping[str, schema.Entry],
    names: Mapping[Parameter, Sequence[str]],
    strict: bool,
    rename: Mapping[str, str] | None,
) -> dict[Parameter, str]:
    """The saved name of each parameter that the file has."""
    matching.match({}, [], strict=False, rename=rename)  # Checks `rename`, which is needed before the shapes are.
    shapes = {
        matching.renamed(alias, rename or {}): entry.tensor.shape
        for name, entry in saved.items()
        for alias in (name, *entry.aliases)
    }
    live = [
        matching.Live(each, expected_shape(parameter, next((shapes[name] for name in each if name in shapes), ())))
        for parameter, each in names.items()
    ]
    found = matching.match(saved, live, strict=strict, rename=rename)
    sources = {parameter: found[each[0]] for parameter, each in names.items() if each[0] in found}
    for parameter, name in sources.items():
        dtype, expected = saved[name].tensor.dtype, np.dtype(parameter.dtype)
        if (dtype in ("F16", "BF16", "F32", "F64")) != (expected.kind == "f"):
            raise CheckpointError(f"{show(name)}: expected {expected}, as in the net, found {dtype}.")
    return sources


def _plan(contents: schema.Contents, part: Part, sources: Mapping[Parameter, str], strict: bool) -> Plan:
    if len(contents.optimizers) != 1:
        raise CheckpointError(
            f"expected the state of one trainer, found that of {len(contents.optimizers)}. "
            "Load without a trainer to take the weights alone."
        )
    (saved,), plan = contents.optimizers, Plan(part)
    places = {sources[p]: place for place, p in enumerate(part.parameters) if p in sources and not is_buffer(p)}
    listed = {name for group in saved.groups for name in group.names}
    missing, unused = sorted(places.keys() - listed), sorted(listed - places.keys())
    if strict and (missing or unused):
        raise CheckpointError(
            f"the trainer's parameters do not match. Expected but not saved with it: {listing(missing)}. "
            f"Found but not in it: {listing(unused)}. Pass strict=False to load those that match."
        )
    with container.malformed("manifest"):
        scheduler, rule = saved.native["scheduler"], saved.groups[0].rule if saved.groups else None
        try:
            plan.set_hyperparameters(Pickled(**saved.native["optimizer"]), scheduler and Pickled(**scheduler), rule)
        except CheckpointError as error:
            raise CheckpointError(f"{listing(places, 1)}: {error}") from None
        for name in sorted(listed & places.keys()):
            plan.set_state(places[name], saved.state.get(name), contents.weights[name].tensor.shape)
        plan.last_lr = None if saved.native["last_lr"] is None else float(saved.native["last_lr"])
    wrapped = part.progress if part.is_wrapped else None
    plan.progress = saved.progress.under(wrapped.policy) if wrapped else saved.progress
    return plan
