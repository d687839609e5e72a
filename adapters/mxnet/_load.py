"""Reading a neutral checkpoint into a Gluon run. Everything is checked before anything changes."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter, Trainer

from mpcore._errors import CheckpointError, listing, show
from mpcore.checkpoint import container, schema, sources
from mpcore.checkpoint.foreign.request import Live, LiveGroup
from mpcore.checkpoint.moving import conventions, matching
from mpcore.checkpoint.moving.fitting import Fit
from mpcore.checkpoint.moving.matching import Guide, Layout, Rename
from mpcore.checkpoint.moving.names import is_outside
from mpcore.checkpoint.parsers import mxnet_files
from mpcore.checkpoint.parsers.mxnet_files import Pickled
from mpcore.checkpoint.tensor import Stored
from mpcore.checkpoint.values import resolve, untagged
from mpcore.mxnet import _rescue
from mpcore.mxnet._dialects import dialect_of
from mpcore.mxnet._inner import InnerOptimizer
from mpcore.mxnet._modules import axes, checked_net, is_buffer, parameter_names, shape_of
from mpcore.mxnet._pending_load import PendingLoad
from mpcore.mxnet._save import FRAMEWORK
from mpcore.mxnet._tensors import check_range, fetch
from mpcore.mxnet._weight import Weight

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
        path: The file, from any adapter or of an older tool, or several that make one run.
        net: Its weights, masters and buffers are set, by name. Deferred shapes are taken from the file.
        trainer: A trainer, wrapped or plain. Its state is set, and from MXNet its hyperparameters.
        strict: Whether names that only one side has are an error.
        rename: From saved names, or their dotted prefixes, to live ones. A list of those splits a tensor.
        layout: From live names to functions that make that tensor, and its slots, of the saved NumPy arrays.
    """
    guide = Guide.of(strict, rename, layout)
    with sources.about(path, "load"), mx.autograd.pause():
        names = parameter_names(checked_net(net))
        inner = None if trainer is None else InnerOptimizer.of(trainer, names)
        if inner:
            names = {p: [name] for p, name in zip(inner.parameters, inner.names, strict=True)} | names
        guide.check_layout(name for each in names.values() for name in each)
        with sources.loading(path, _describe(names, inner, guide)) as contents:
            saved = contents.weights | contents.buffers
            if not inner:  # Parameters outside the net come and go with their trainer.
                saved = {name: entry for name, entry in saved.items() if not is_outside(name)}
            fit = _fit(saved, net, names, guide, contents.framework)
            plan = _plan(contents, inner, fit, guide.strict) if inner else None
            extra = resolve(untagged(contents.extra), _array)
            held = dict(zip(inner.parameters, inner.weights, strict=True)) if inner else {}
            weights = {name: held.get(p) or Weight.of(p) for p, (name, *_) in names.items() if name in fit.tensors}
            for name, weight in weights.items():
                if weight.is_rounded:
                    check_range(name, fit.tensors[name].numpy(), CheckpointError)

            if inner:
                inner.take_masters()
            for name, weight in weights.items():
                weight.assign(fetch(fit.tensors[name]))
                if weight.is_half:  # A later `wrap` will need its master.
                    weight.attach()
            if trainer is not None and inner and plan:
                plan.commit(trainer._contexts)
                if not inner.is_wrapped:
                    inner.hand_back(trainer)
            return extra


def load_states(path: container.PathLike, inner: InnerOptimizer, net: Block, contexts: Sequence[mx.Context]) -> None:
    """Load all but the weights themselves, which the masters then only refine."""
    with container.about(path, "load"), mx.autograd.pause():
        if (kind := mxnet_files.kind(path)) == "params":
            raise CheckpointError("expected states, found MXNet's own .params file. Give it to `net.load_parameters`.")
        if kind == "states":
            plan, masters = _rescue.plan(mxnet_files.read_states(path), inner)
        else:
            with sources.loading(path) as contents:
                aliases, held = parameter_names(net), dict(zip(inner.parameters, inner.names, strict=True))
                names = {p: aliases.get(p, [name]) for p, name in held.items() if not is_buffer(p)}
                listed = {name for each in contents.optimizers for group in each.groups for name in group.names}
                saved = {name: entry for name, entry in contents.weights.items() if name in listed or not listed}
                try:
                    fit = _fit(saved, net, names, Guide.of(strict=bool(listed)), contents.framework)
                except CheckpointError as error:
                    raise CheckpointError(f"{error} {_NO_OPTIONS}") from None
                plan = _plan(contents, inner, fit, strict=True)
                for name, weight in zip(inner.names, inner.weights, strict=True):
                    if name in fit.tensors and weight.parameter._data is None:  # The first batch must agree.
                        weight.saved_shape = fit.tensors[name].shape
                with container.malformed("manifest"):
                    rounded = set(contents.native.get("rounded", ()))
                masters = {
                    place: fetch(fit.tensors[name]) if weight.is_half or fit.sources[name][0] in rounded else None
                    for place, (name, weight) in enumerate(zip(inner.names, inner.weights, strict=True))
                    if name in fit.tensors
                }
        plan.commit(contexts)
        for place, master in masters.items():
            inner.weights[place].restore(None if master is None else master.astype(np.float32, copy=False))
            inner.weights[place].reconcile()


def _describe(names: Mapping[Parameter, Sequence[str]], inner: InnerOptimizer | None, guide: Guide) -> Live:
    """For the readers of old files, whose lists have no names."""
    optimizers: tuple[tuple[LiveGroup, ...], ...] = ()
    if inner:
        rule = dialect.definition.name if (dialect := dialect_of(inner.optimizer)) else None
        optimizers = ((LiveGroup(tuple(inner.names), type(inner.optimizer).__name__, rule),),)
    return Live(
        FRAMEWORK,
        shapes={each[0]: tuple(max(n, 0) for n in shape_of(p) or ()) for p, each in names.items()},
        buffers=frozenset(each[0] for p, each in names.items() if is_buffer(p)),
        aliases={each[0]: tuple(each[1:]) for each in names.values() if each[1:]},
        optimizers=optimizers,
        rename=guide.plain_rename,
        prefixed={parameter.name: each[0] for parameter, each in names.items()},
    )


def _fit(
    saved: Mapping[str, schema.Entry],
    net: Block,
    names: Mapping[Parameter, Sequence[str]],
    guide: Guide,
    framework: str,
) -> Fit:
    layout = axes(net)
    live = [
        matching.LiveTensor(each, shape_of(p), layout.get(p), deferred=p._data is None) for p, each in names.items()
    ]
    fit = Fit(saved, live, guide, (framework, FRAMEWORK))
    for parameter, (name, *_) in names.items():
        stored, expected = fit.tensors.get(name), np.dtype(parameter.dtype)
        if stored and (stored.dtype in ("F16", "BF16", "F32", "F64")) != (expected.kind == "f"):
            raise CheckpointError(f"{show(name)}: expected {expected}, as in the net, found {stored.dtype}.")
    return fit


def _array(stored: Stored) -> Any:
    """A tensor of `extra`. One of a dtype that MXNet lacks, such as a JAX key, stays a NumPy array."""
    return fetch(stored) if stored.dtype in _DTYPES else stored.numpy()


def _plan(contents: schema.Contents, inner: InnerOptimizer, fit: Fit, strict: bool) -> PendingLoad:
    if len(contents.optimizers) != 1:
        raise CheckpointError(
            f"expected the state of one trainer, found that of {len(contents.optimizers)}. "
            "Load without a trainer to take the weights alone."
        )
    saved, plan = fit.optimizer(contents.optimizers[0]), PendingLoad(inner)
    places = {
        name: k for k, name in enumerate(inner.names) if name in fit.tensors and not is_buffer(inner.parameters[k])
    }
    listed = {name for group in saved.groups for name in group.names}
    with container.malformed("manifest"):
        if contents.framework == FRAMEWORK:
            _check_order(saved.native.get("order"), inner)
            _take_hyperparameters(plan, saved, places, listed, strict)
        else:
            saved = _converted(inner, saved, places, contents.framework, strict)
            plan.set_steps(conventions.steps(saved))
        for name in sorted(listed & places.keys()):
            plan.set_state(places[name], saved.state.get(name), fit.tensors[name].shape)
    wrapped = inner.progress if inner.is_wrapped else None
    plan.progress = saved.progress.under(wrapped.policy) if wrapped else saved.progress
    return plan


def _check_order(order: list[str] | None, inner: InnerOptimizer) -> None:
    if order and order != inner.names and sorted(order) == sorted(inner.names):
        raise CheckpointError(
            f"{type(inner.optimizer).__name__} keeps an attribute by the parameters' positions, and the run had them "
            f"in another order. Pass gluon.Trainer a list of them in that order: {listing(order, 1000)}."
        )


def _take_hyperparameters(
    plan: PendingLoad, saved: schema.Optimizer, places: Mapping[str, int], listed: set[str], strict: bool
) -> None:
    missing, unused = sorted(places.keys() - listed), sorted(listed - places.keys())
    if strict and (missing or unused):
        raise CheckpointError(
            f"the trainer's parameters do not match. Expected but not saved with it: {listing(missing)}. "
            f"Found but not in it: {listing(unused)}. Pass strict=False to load those that match."
        )
    scheduler, rule = saved.native["scheduler"], saved.groups[0].rule if saved.groups else None
    try:
        plan.set_hyperparameters(Pickled(**saved.native["optimizer"]), scheduler and Pickled(**scheduler), rule, strict)
    except CheckpointError as error:
        raise CheckpointError(f"{listing(places, 1)}: {error}") from None
    plan.last_lr = None if saved.native["last_lr"] is None else float(saved.native["last_lr"])


def _converted(
    inner: InnerOptimizer, saved: schema.Optimizer, places: Mapping[str, int], framework: str, strict: bool
) -> schema.Optimizer:
    """Another framework's state, as the live optimizer would have kept it."""
    optimizer, dialect = inner.optimizer, dialect_of(inner.optimizer)
    scheduler = optimizer.lr_scheduler  # Asking one advances it, so a copy is asked.
    rate = float(optimizer.lr if scheduler is None else copy.deepcopy(scheduler)(conventions.steps(saved) + 1))
    targets = {}
    for name, place in places.items():
        parameter = inner.parameters[place]
        lr, wd = rate * parameter.lr_mult, optimizer.wd * parameter.wd_mult
        rule = dialect.rule(vars(optimizer), lr, wd) if dialect else None
        targets[name] = conventions.Target.of(type(optimizer).__name__, rule, () if scheduler is None else ("lr",))
    frozen = {name for name, p in zip(inner.names, inner.parameters, strict=True) if p.grad_req == "null"}
    return conventions.convert(saved, (framework, FRAMEWORK), targets, frozen=frozen, strict=strict)
