"""What a trainer is to load, from a file of ours or of MXNet's. Making a plan checks it, and changes nothing."""

from collections.abc import Sequence
from typing import Any

import mxnet as mx
from mxnet.gluon import Parameter

from mpcore._stats import Progress
from mpcore.checkpoint import schema
from mpcore.checkpoint.parsers.mxnet_files import Pickled
from mpcore.mxnet import _hyperparameters, _slots, _state
from mpcore.mxnet._blocks import shape_of
from mpcore.mxnet._part import Part


class Plan:
    def __init__(self, part: Part) -> None:
        self._part = part
        self.optimizer = _state.clone(part.optimizer)  # As it will be.
        self._attributes: dict[str, Any] = {}
        self._scheduler: tuple[Any, list[tuple[Any, dict[str, Any]]]] = (part.optimizer.lr_scheduler, [])
        self._states, self._counts = dict(part.updaters[0].states), dict(part.counts)
        self.progress: Progress | None = part.progress
        self.last_lr: float | None = None

    def set_hyperparameters(self, optimizer: Pickled, scheduler: Pickled | None, rule: str | None) -> None:
        self._attributes = _hyperparameters.for_optimizer(self._part.optimizer, optimizer, rule)
        self._scheduler = _hyperparameters.scheduler_for(self._part.optimizer.lr_scheduler, scheduler)
        if self._scheduler[0] is None and self._attributes.get("lr", 0) is None:  # Its scheduler could not be rebuilt.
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

    def carry_out(self, contexts: Sequence[mx.Context]) -> None:
        part, (scheduler, changes) = self._part, self._scheduler
        vars(part.optimizer).update(self._attributes, lr_scheduler=scheduler)
        for each, attributes in changes:
            vars(each).update(attributes)
        for updater in part.updaters:
            updater.states = dict(self._states)
        part.unsync()
        part.set_counts(self._counts, contexts)
        part.progress, part.last_lr = self.progress, self.last_lr


def expected_shape(parameter: Parameter, found: Sequence[int]) -> tuple[int, ...]:
    """The parameter's shape, with what is still deferred of it taken from the shape that was `found`."""
    shape = shape_of(parameter)
    if parameter._data is not None or (shape is not None and len(shape) != len(found)):
        return tuple(shape)
    return tuple(found) if shape is None else tuple(n if n > 0 else m for n, m in zip(shape, found, strict=True))
