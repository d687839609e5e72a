"""Writing a Gluon run as a neutral checkpoint."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from mxnet.gluon import Block, Parameter, Trainer

from mpcore._errors import CheckpointError, ConfigError, show
from mpcore._policy import Policy
from mpcore._stats import Progress
from mpcore.checkpoint import container, schema
from mpcore.checkpoint.tensor import Stored
from mpcore.mxnet import _hyperparameters, _slots
from mpcore.mxnet._dialects import dialect_of
from mpcore.mxnet._inner import InnerOptimizer
from mpcore.mxnet._modules import axes, checked_net, is_buffer, parameter_names, shape_of
from mpcore.mxnet._tensors import store
from mpcore.mxnet._weight import Weight

FRAMEWORK = "mxnet"


def save(path: container.PathLike, net: Block, trainer: Trainer | None = None, *, extra: Any = None) -> None:
    """Write the run to one safetensors file, which is replaced whole or not at all.

    Args:
        path: The file.
        net: Its masters, other weights and buffers are saved, from its first context.
        trainer: A trainer, wrapped or plain. With it go the hyperparameters, the scheduler and the scaler.
        extra: Numbers, strings, arrays and containers of those, which `load` returns.
    """
    write(path, net, trainer, extra, whole=True)


def write(path: container.PathLike, net: Block, trainer: Trainer | None, extra: Any, *, whole: bool) -> None:
    """Unless the `whole` net is wanted, it may have parameters outside the trainer that have no values yet."""
    with container.about(path, "save"):
        names = parameter_names(checked_net(net))
        inner = None if trainer is None else InnerOptimizer.of(trainer, names)
        if not whole and inner:
            held = set(inner.parameters)
            names = {p: each for p, each in names.items() if p._data is not None or p in held}
        weights = {parameter: Weight.of(parameter) for parameter in names}
        if inner:
            names = {p: [name] for p, name in zip(inner.parameters, inner.names, strict=True)} | names
            weights |= dict(zip(inner.parameters, inner.weights, strict=True))
            for index, master in inner.found_masters.items():  # On a stand-in, since saving changes nothing.
                weights[inner.parameters[index]] = stand_in = Weight(inner.parameters[index])
                stand_in.restore(master)
        names = dict(sorted(names.items(), key=lambda item: item[1][0]))  # A trainer's order varies between runs.
        for parameter, (name, *_) in names.items():
            if parameter._data is None:
                raise ConfigError(f"{show(name)} has no values yet. Initialize the net and run it once, then save.")
        layout = axes(net)

        def entries(*, buffers: bool) -> dict[str, schema.Entry]:
            return {
                name: schema.Entry(_stored(name, weights[parameter]), layout.get(parameter), tuple(aliases))
                for parameter, (name, *aliases) in names.items()
                if is_buffer(parameter) == buffers
            }

        native = {"rounded": [names[p][0] for p in names if weights[p].is_half or weights[p].masters]}
        optimizers = [_optimizer(inner)] if inner else []
        contents = schema.Contents(FRAMEWORK, entries(buffers=False), entries(buffers=True), optimizers, extra, native)
        schema.write(path, contents, store)
    schema.warn_of_spoiled(
        [name for name, entry in contents.buffers.items() if not np.isfinite(entry.tensor.fetch()).all()]
    )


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
    saved = {
        inner.names[k]: _slots.canonical(states[k], inner.counts.get(k), dialect, shape_of(inner.parameters[k]))
        for k in places
        if k in states
    }
    scheduler = optimizer.lr_scheduler
    groups = list(_groups(inner, {inner.names[k]: inner.parameters[k] for k in places}))
    native: dict[str, Any] = {
        "optimizer": vars(_hyperparameters.describe(optimizer, inner.built)),
        "scheduler": None if scheduler is None else vars(_hyperparameters.describe(scheduler)),
        "last_lr": inner.last_lr,
    }
    if not dialect and _hyperparameters.goes_by_position(optimizer, len(inner.names)):
        native["order"] = inner.names
    return schema.Optimizer(inner.progress or Progress.start(Policy("fp32")), groups, saved, native)


def _groups(inner: InnerOptimizer, parameters: dict[str, Parameter]) -> Iterator[schema.Group]:
    """Gluon has no groups. Parameters with the same multipliers make one."""
    optimizer, dialect = inner.optimizer, dialect_of(inner.optimizer)
    members: dict[tuple[float, float], list[str]] = {}
    for name, parameter in parameters.items():
        members.setdefault((float(parameter.lr_mult), float(parameter.wd_mult)), []).append(name)
    early = optimizer.lr_scheduler is not None and not optimizer.num_update  # No step asks a scheduler about 0.
    rate = getattr(optimizer.lr_scheduler, "base_lr", 0.0) if early else optimizer.learning_rate
    for (lr_mult, wd_mult), names in members.items():
        lr, wd = float(rate) * lr_mult, float(optimizer.wd) * wd_mult
        rule = dialect.rule(vars(optimizer), lr, wd) if dialect else None
        yield schema.Group(
            names=tuple(names),
            optimizer=type(optimizer).__name__,
            rule=rule.name if rule else None,
            options=dict(rule.options) if rule else {},
            last_lr=None if inner.last_lr is None else inner.last_lr * lr_mult,
            native={"lr_mult": lr_mult, "wd_mult": wd_mult},
        )
