"""What a trainer is to load, from a file of ours or of MXNet's. Making a plan checks it, and changes nothing."""

from collections.abc import Sequence
from typing import Any

import mxnet as mx
from mxnet.gluon import Parameter

from mpcore._stats import Progress
from mpcore.checkpoint import schema
from mpcore.checkpoint.parsers.mxnet_files import Pickled
from mpcore.mxnet import _hyperparameters, _objects, _slots, _state
from mpcore.mxnet._inner import InnerOptimizer
from mpcore.mxnet._modules import shape_of


class PendingLoad:
    def __init__(self, inner: InnerOptimizer) -> None:
        self._part = inner
        self.optimizer = _state.clone(inner.optimizer)  # As it will be.
        self._attributes: dict[str, Any] = {}
        self._scheduler = inner.optimizer.lr_scheduler
        self._changes: _hyperparameters.Changes = []
        self._states, self._counts = dict(inner.updaters[0].states), dict(inner.counts)
        self.progress: Progress | None = inner.progress
        self.last_lr: float | None = None

    def set_hyperparameters(
        self, optimizer: Pickled, scheduler: Pickled | None, rule: str | None, strict: bool = True
    ) -> None:
        live = self._part.optimizer
        self._attributes = _hyperparameters.for_optimizer(live, optimizer, rule)
        self._scheduler, self._changes = _hyperparameters.scheduler_for(live.lr_scheduler, scheduler, strict)
        if optimizer.name == type(live).__name__:  # A rule that takes a class's place has no objects.
            self._changes += _hyperparameters.inner_changes(live, optimizer)
        if self._scheduler is None and self._attributes.get("lr", 0) is None:  # Its scheduler could not be rebuilt.
            del self._attributes["lr"]
        vars(self.optimizer).update(self._attributes)

    def set_steps(self, steps: int) -> None:
        """The count that the scheduler is asked about."""
        self._attributes["num_update"] = steps

    def set_state(self, place: int, saved: schema.State | None, shape: tuple[int, ...]) -> None:
        self._states.pop(place, None)
        self._counts.pop(place, None)
        if saved is not None:
            template = _state.fresh(self.optimizer, place, shape)
            self._states[place] = _slots.native(saved, self._part.names[place], self.optimizer, template)
            if saved.step is not None:
                self._counts[place] = saved.step

    def commit(self, contexts: Sequence[mx.Context]) -> None:
        inner = self._part
        vars(inner.optimizer).update(self._attributes, lr_scheduler=self._scheduler)
        for each, attributes in self._changes:
            _objects.update(each, attributes)
        for updater in inner.updaters:
            updater.states = dict(self._states)
        inner.unsync()
        inner.set_counts(self._counts, contexts)
        inner.progress, inner.last_lr = self.progress, self.last_lr


def expected_shape(parameter: Parameter, found: Sequence[int]) -> tuple[int, ...]:
    """The parameter's shape, with what is still deferred of it taken from the shape that was `found`."""
    shape = shape_of(parameter)
    if parameter._data is not None or (shape is not None and len(shape) != len(found)):
        return tuple(shape)
    return tuple(found) if shape is None else tuple(n if n > 0 else m for n, m in zip(shape, found, strict=True))
