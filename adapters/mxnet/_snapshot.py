"""A run as a checkpoint's contents. Taking one changes nothing, and its tensors are read as it is written."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mxnet.gluon import Parameter

from mpcore._errors import CheckpointError, ConfigError, show
from mpcore._policy import Policy
from mpcore._stats import Progress
from mpcore.checkpoint import schema
from mpcore.checkpoint.foreign import mxnet_runs
from mpcore.checkpoint.tensor import Stored
from mpcore.mxnet import _hyperparameters, _small_slots, _state
from mpcore.mxnet._dialects import dialect_of
from mpcore.mxnet._inner import InnerOptimizer
from mpcore.mxnet._modules import axes, is_buffer, shape_of
from mpcore.mxnet._tensors import store
from mpcore.mxnet._training import FRAMEWORK, Training
from mpcore.mxnet._weight import Weight


def snapshot(training: Training, extra: Any, whole: bool) -> schema.Contents:
    """Unless the `whole` net is wanted, parameters outside the trainer that have no values yet are left out."""
    inner, weights, layout = training.inner, dict(training.weights), axes(training.net)
    if inner:
        for index, master in inner.found_masters.items():  # The parameter's own `Weight` must not learn of these.
            weights[inner.parameters[index]] = stand_in = Weight(inner.parameters[index])
            stand_in.restore(master)
    trained: dict[str, schema.Entry] = {}
    buffers: dict[str, schema.Entry] = {}
    rounded = []
    for parameter, (name, *aliases) in sorted(training.names.items(), key=lambda item: item[1]):
        if parameter._data is not None:
            entry = schema.Entry(_stored(name, weight := weights[parameter]), layout.get(parameter), tuple(aliases))
            (buffers if is_buffer(parameter) else trained)[name] = entry
            rounded += [name] if weight.is_half or weight.masters else []
        elif whole or (inner and name in inner.names):
            raise ConfigError(f"{show(name)} has no values yet. Initialize the net and run it once, then save.")
    optimizers = [_optimizer(inner)] if inner else []
    return schema.Contents(FRAMEWORK, trained, buffers, optimizers, extra, {"rounded": rounded})


def _stored(name: str, weight: Weight) -> Stored:
    try:
        stored = store(weight.parameter._data[0])
    except CheckpointError as error:
        raise CheckpointError(f"{show(name)}: {error}.") from None
    assert stored
    if not weight.is_half and not weight.masters:
        return stored
    return replace(stored, dtype="F32", fetch=lambda: weight.value().asnumpy())


def _optimizer(inner: InnerOptimizer) -> schema.Optimizer:
    optimizer, dialect, states = inner.optimizer, dialect_of(inner.optimizer), inner.updaters[0].states
    places = sorted((k for k, p in enumerate(inner.parameters) if not is_buffer(p)), key=inner.names.__getitem__)
    saved = {}
    for k in (k for k in places if k in states):
        state = _state.mapped(_small_slots.stored, _state.plain(states[k]))
        saved[inner.names[k]] = mxnet_runs.state_of(state, inner.counts.get(k), dialect, shape_of(inner.parameters[k]))
    scheduler = optimizer.lr_scheduler
    groups = list(_groups(inner, {inner.names[k]: inner.parameters[k] for k in places}))
    native: dict[str, Any] = {
        "optimizer": vars(_hyperparameters.describe(optimizer, inner.built)),
        "scheduler": None if scheduler is None else vars(_hyperparameters.describe(scheduler)),
        "last_lr": inner.last_lr,
    }
    if not dialect and _hyperparameters.goes_by_position(optimizer, len(inner.names)):
        native["order"] = inner.names
    averages = {inner.names[k]: _average(inner, k) for k in sorted(inner.averages.places, key=inner.names.__getitem__)}
    return schema.Optimizer(inner.progress or Progress.start(Policy("fp32")), groups, saved, native, averages)


def _average(inner: InnerOptimizer, place: int) -> Stored:
    return store(inner.averages.arrays.get(place)) or _stored(inner.names[place], inner.weights[place])


def _groups(inner: InnerOptimizer, parameters: dict[str, Parameter]) -> Iterator[schema.Group]:
    """Gluon has no groups. Parameters with the same multipliers make one."""
    optimizer, rate = inner.optimizer, inner.present_rate()
    members: dict[tuple[float, float], list[str]] = {}
    for name, parameter in parameters.items():
        members.setdefault((float(parameter.lr_mult), float(parameter.wd_mult)), []).append(name)
    for (lr_mult, wd_mult), names in members.items():
        rule = inner.rule(rate * lr_mult, float(optimizer.wd) * wd_mult)
        yield schema.Group(
            names=tuple(names),
            optimizer=type(optimizer).__name__,
            rule=rule.name if rule else None,
            options=dict(rule.options) if rule else {},
            last_lr=None if inner.last_lr is None else inner.last_lr * lr_mult,
            native={"lr_mult": lr_mult, "wd_mult": wd_mult},
        )
