"""What a trainer is to load, from a file of ours or of MXNet's. All is checked before `commit` changes anything."""

from collections.abc import Container, Mapping
from functools import cache
from itertools import count
from typing import Any

from mpcore._errors import CheckpointError, ConfigError, listing, show, warn
from mpcore.checkpoint import container, schema
from mpcore.checkpoint.foreign.mxnet_runs import arrays_in, carried_in, signed, slots_of
from mpcore.checkpoint.loading import Plan, warn_of_new_averages
from mpcore.checkpoint.moving import conventions
from mpcore.checkpoint.parsers.mxnet_files import Pickled
from mpcore.checkpoint.tensor import Stored
from mpcore.checkpoint.values import resolve
from mpcore.dialects.mxnet_optimizers import DIALECTS, NOT_SHARED, SHARED_PRODUCT, shared_product_after
from mpcore.mxnet import _hyperparameters, _objects, _state
from mpcore.mxnet._dialects import dialect_of
from mpcore.mxnet._inner import InnerOptimizer
from mpcore.mxnet._modules import is_buffer
from mpcore.mxnet._tensors import fetch, store


class PendingLoad:
    def __init__(self, inner: InnerOptimizer) -> None:
        """It starts as the present state, so that what a file lacks is kept."""
        self._inner, self._optimizer = inner, _state.clone(inner.optimizer)  # With the attributes that it will have.
        self._changes: _hyperparameters.Changes = []  # For the objects inside it, and for its scheduler.
        self._states, self._counts = dict(inner.updaters[0].states), dict(inner.counts)
        self._averages: dict[int, Stored | None] = {}  # By place. None starts one again.
        self._progress = inner.progress
        self._last_lr: float | None = None

    @classmethod
    def of(cls, plan: Plan, inner: InnerOptimizer, *, is_wrapped: bool) -> "PendingLoad":
        named = zip(inner.names, inner.parameters, strict=True)
        held = {name: parameter for name, parameter in named if name in plan.tensors and not is_buffer(parameter)}
        pending, saved = cls(inner), plan.optimizer_of(held.keys())
        averages = saved.averages
        with container.malformed("manifest"):
            if plan.is_native:
                _check_order(saved.native.get("order"), inner)
                pending.take_hyperparameters(saved, strict=plan.guide.strict)
            else:
                pending._optimizer.num_update = steps = conventions.steps(saved)
                rate = inner.rate_at(steps + 1)
                targets = {name: _target(inner, rate, p) for name, p in held.items()}
                saved = plan.converted(saved, targets, {name for name, p in held.items() if p.grad_req == "null"})
                if SHARED_PRODUCT in (attributes := vars(pending._optimizer)):
                    counts = (state.step or 0 for state in saved.state.values())
                    attributes[SHARED_PRODUCT] = shared_product_after(attributes, counts)
            pending.take_states(saved, {name: plan.tensors[name] for name in held})
        pending.take_averages(averages, held)
        pending._progress = saved.progress
        if is_wrapped and inner.progress:
            pending._progress = saved.progress.under(inner.progress.policy)
        return pending

    def take_hyperparameters(self, saved: schema.Optimizer, *, strict: bool) -> None:
        live, native = self._inner.optimizer, saved.native
        optimizer, scheduler = Pickled(**native["optimizer"]), native["scheduler"] and Pickled(**native["scheduler"])
        is_same_class = optimizer.name == type(live).__name__  # Or else a rule takes the place of that class.
        if not is_same_class and optimizer.name in DIALECTS and not DIALECTS[optimizer.name].has_rate:
            scheduler = None
        try:
            attributes = _hyperparameters.for_optimizer(live, optimizer, saved.groups[0].rule if saved.groups else None)
            scheduler, self._changes = _hyperparameters.scheduler_for(live.lr_scheduler, scheduler, strict)
            if is_same_class:
                self._changes += _hyperparameters.inner_changes(live, optimizer)
        except CheckpointError as error:
            raise CheckpointError(f"{listing(self._inner.names, 1)}: {error}") from None
        if scheduler is None and attributes.get("lr", 0) is None:  # The rate was that of a scheduler which is lost.
            del attributes["lr"]
        vars(self._optimizer).update(attributes, lr_scheduler=scheduler)
        if not is_same_class and SHARED_PRODUCT in optimizer.attributes:
            warn(NOT_SHARED)
        self._last_lr = None if native["last_lr"] is None else float(native["last_lr"])

    def take_states(self, saved: schema.Optimizer, weights: Mapping[str, Stored], *, as_new: bool = False) -> None:
        """Those of `weights`. With `as_new`, each must have the same arrays as a new state."""
        listed = weights.keys() & {name for group in saved.groups for name in group.names}
        try:
            encodings = self._inner.encodings(self._optimizer)
        except ConfigError as error:
            raise CheckpointError(f"under the saved options, {error}") from None
        carried_after = cache(self._carried_after)
        for name, place in sorted((name, k) for k, name in enumerate(self._inner.names) if name in listed):
            self._states.pop(place, None)
            self._counts.pop(place, None)
            if state := saved.state.get(name):
                template = _state.fresh(self._optimizer, place, weights[name].shape)
                if as_new:
                    _check_arrays(name, state, template)
                kept = carried_in(state.native.get("layout")) or state.native
                for key in (carried := carried_in(template) if dialect_of(self._optimizer) else {}):
                    carried[key] = float(kept[key] if key in kept else carried_after(state.step or 0)[key])
                self._states[place] = self._native_state(name, state, template, encodings)
                self._counts |= {} if state.step is None else {place: state.step}

    def take_averages(self, saved: Mapping[str, Stored], loaded: Container[str]) -> None:
        """Those of the `loaded` parameters. It comes after the checks, since it may warn."""
        names = self._inner.names
        self._averages = {place: saved.get(name) for place, name in enumerate(names) if name in loaded}
        kept = (names[place] for place in self._inner.averages.places)
        warn_of_new_averages(name for name in kept if name in loaded and name not in saved)

    def commit(self, contexts: list[Any], *, is_wrapped: bool) -> None:
        inner = self._inner
        for place, stored in self._averages.items():
            if not is_wrapped:
                inner.left_averages[place] = stored and fetch(stored)
            elif inner.averages.decay is not None:
                inner.averages.replace(place, stored and fetch(stored))
        vars(inner.optimizer).update(vars(self._optimizer))
        for each, attributes in self._changes:
            _objects.update(each, attributes)
        inner.set_states(self._states, len(inner.updaters))
        inner.set_counts(self._counts, contexts)
        inner.progress, inner.last_lr = self._progress, self._last_lr

    def _carried_after(self, steps: int) -> dict[str, float]:
        """For a file that lacks a rule's carried options."""
        rule = self._optimizer.dialect.rule(vars(self._optimizer), 0.0, 0.0)
        return {key: rule.options[key] for key in rule.definition.carried} | dict(rule.carried_after(steps))

    def _native_state(self, name: str, saved: schema.State, template: Any, encodings: Mapping[str, str]) -> Any:
        """`saved` on the CPU, in the types of `template`, which is a new state."""
        dialect, slots = dialect_of(self._optimizer), saved.slots
        if not dialect:
            numbers = count()
            state = _state.mapped(lambda leaf: slots.get(f"state{next(numbers)}", leaf), saved.native["layout"])
            return _state.poured(template, resolve(state, fetch))
        expected = list(slots_of(dialect, template))
        if "layout" in saved.native and len(slots) == len(expected):  # A class that is now written as a rule.
            slots = dict(zip(expected, slots.values(), strict=True))
        if not slots.keys() <= set(dialect.slots):
            raise CheckpointError(
                f"{show(name)}: expected the slots {listing(expected)}, found {listing(slots)}. "
                "Build the optimizer as it was saved."
            )
        return _state.conformed(dialect, _state.with_slots(dialect, template, signed(slots, dialect)), encodings)


def _check_arrays(name: str, saved: schema.State, template: Any) -> None:
    nests = _state.mapped(store, _state.plain(template)), [saved.slots, saved.native]
    expected, found = (sorted(array.shape for array in arrays_in(nest)) for nest in nests)
    if expected != found:
        raise CheckpointError(
            f"{show(name)}: expected a state with arrays of the shapes {expected}, found {show(found)}. "
            "Build the net, the trainer and its optimizer as they were saved."
        )


def _check_order(order: list[str] | None, inner: InnerOptimizer) -> None:
    if order and order != inner.names and sorted(order) == sorted(inner.names):
        raise CheckpointError(
            f"{type(inner.optimizer).__name__} keeps an attribute by the parameters' positions, and the run had them "
            f"in another order. Pass gluon.Trainer a list of them in that order: {listing(order, 1000)}."
        )


def _target(inner: InnerOptimizer, rate: float, parameter: Any) -> conventions.Target:
    """How the live optimizer would update `parameter`, for converting another framework's state."""
    dialect = dialect_of(inner.optimizer)
    scheduled = ("lr",) if inner.optimizer.lr_scheduler is not None and dialect and dialect.has_rate else ()
    rule = inner.rule(rate * parameter.lr_mult, inner.optimizer.wd * parameter.wd_mult)
    return conventions.Target.of(type(inner.optimizer).__name__, rule, scheduled)
