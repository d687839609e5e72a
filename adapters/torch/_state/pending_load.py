"""A load that has been checked, and has changed nothing yet. Files and state dicts both end in its `commit`."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mpcore._signals import signals_held
from mpcore._stats import Progress
from mpcore.checkpoint.loading import warn_of_new_averages
from mpcore.checkpoint.tensor import Stored
from mpcore.checkpoint.values import resolve
from mpcore.torch._base import internals
from mpcore.torch._base.shards import is_sharded, replicated
from mpcore.torch._base.tensors import DTYPES, HALF, blocks, fetch, fill, laid_out_as, revive, rounds_to
from mpcore.torch._state import dcp, native, state_dict
from mpcore.torch._state.state_dict import Loaded
from mpcore.torch._step.engine import Engine
from mpcore.torch._step.inner import InnerOptimizer
from mpcore.torch._weights.weight import ROUNDED_BY_LOAD, Weight


@dataclass
class PendingLoad:
    optimizers: Mapping[Engine, Loaded]
    tensors: Mapping[Tensor, Stored] = field(default_factory=dict)  # For the model's parameters and buffers.
    weights: Mapping[Tensor, Weight] = field(default_factory=dict)  # Of those parameters that are in training.
    # For each piece of state that is no dense tensor: its setter, its present value and its saved one.
    modules: Sequence[tuple[Callable[[Any], None], Any, Any]] = ()
    set_generators: Callable[[], None] | None = None
    at_wrap: bool = False  # The optimizers loaded this before they were wrapped, and the model may have too.
    with_scaler: bool = True
    # For a plain optimizer's 16-bit parameters: the fp32 tensors that it rounds, which `wrap` will want.
    _spare: dict[Tensor, dict[str, Tensor]] = field(default_factory=dict)

    def commit(self) -> None:
        """All that may refuse goes first, and is undone if it does. The rest is streamed in, to spare memory."""
        scaled = {engine: x for engine, x in self.optimizers.items() if engine.has_taken_over and self.with_scaler}
        progress = {engine: x.progress.under(engine.policy) for engine, x in scaled.items() if x.progress}
        streamed = [engine for engine, x in self.optimizers.items() if x.is_on_disk and not _may_refuse(engine)]
        for engine, loaded in self.optimizers.items():
            engine.access.refuse_lent("A load of the optimizer")
            for inner, own in zip(engine.inners, loaded.natives, strict=True):
                inner.check_slots(own.get("param_groups", ()))
            announce_new_averages(() if self.at_wrap else engine.inners, loaded.averages)
        with signals_held():
            with self._undone_on_error([engine for engine in self.optimizers if engine not in streamed]):
                for put, _, saved in self.modules:
                    put(saved)
                for engine in (engine for engine in self.optimizers if engine not in streamed):
                    self._restore_state(engine)
            for engine in streamed:
                for inner in engine.inners:
                    inner.optimizer.state.clear()
                self._restore_state(engine)
            for tensor, stored in self.tensors.items():
                self._restore_tensor(tensor, fetch(stored))
            for engine, loaded in self.optimizers.items():
                self._restore_rest(engine, loaded, progress.get(engine))
            torch.clear_autocast_cache()
            if self.set_generators:
                self.set_generators()
            for engine in self.optimizers:
                engine.access.end()

    @contextmanager
    def _undone_on_error(self, engines: Sequence[Engine]) -> Iterator[None]:
        """PyTorch's loader replaces the state and the groups, so the old ones are intact."""
        before = [(inner.optimizer, dict(vars(inner.optimizer))) for engine in engines for inner in engine.inners]
        with ExitStack() as stack:
            for engine in self.optimizers:
                stack.enter_context(engine.access.changing(replaces_all=True))
                engine.access.begin()
            try:
                yield
            except BaseException:
                for put, value, _ in self.modules:
                    put(value)
                for optimizer, fields in before:
                    vars(optimizer).clear()
                    vars(optimizer).update(fields)
                raise

    def _restore_state(self, engine: Engine) -> None:
        loaded = self.optimizers[engine]
        engine.forget_tables()
        for inner, own in zip(engine.inners, loaded.natives, strict=True):
            state = _fetched(inner, own) if loaded.is_on_disk else own
            self._spare |= {} if engine.has_taken_over else _wide_state(inner, state)
            if state or not self.at_wrap:
                native.restore(inner, state, exact=loaded.exact)

    def _restore_tensor(self, tensor: Tensor, value: Tensor) -> None:
        """A 16-bit parameter has no master before `wrap`. Its plain optimizer keeps one, or else `wrap` must refuse."""
        if weight := self.weights.get(tensor):
            return weight.assign(value)
        fill(tensor.detach(), value)
        if tensor.dtype in HALF and value.dtype is not tensor.dtype and not is_sharded(tensor):
            if tensor in self._spare:
                self._spare[tensor][native.MASTER] = value.float()
            elif not all(rounds_to(block.to(tensor.dtype), block).all() for (block,) in blocks(value)):
                vars(tensor)[ROUNDED_BY_LOAD] = internals.version(tensor)

    def _restore_rest(self, engine: Engine, loaded: Loaded, progress: Progress | None) -> None:
        for inner, last_lrs in zip(engine.inners, loaded.last_lrs, strict=True):
            inner.last_lrs = last_lrs
            if engine.has_taken_over:
                restore_averages(inner, loaded.averages)
            else:
                held = filter(loaded.averages.__contains__, inner.parameters)
                vars(inner.optimizer)[state_dict.LEFT_AVERAGES] = {p: _read(loaded.averages[p]) for p in held}
            for name, weight in zip(inner.names, inner.weights, strict=True):
                if name in loaded.masters and loaded.progress:
                    policy = loaded.progress.policy
                    was_split = policy.master == "split" or name in loaded.rounded_to
                    dtype = DTYPES[loaded.rounded_to.get(name, policy.dtype)]
                    weight.match_parameter(trained=True)
                    weight.restore(loaded.masters[name], dtype, was_split=was_split, keep_own=self.at_wrap)
        engine.show_saved_masters()
        dcp.keep_room(engine)
        if progress:
            engine.resume(progress)
        elif loaded.progress and not engine.has_taken_over:
            state_dict.leave_for_wrap(engine.inners[0], self._spare, loaded.progress)


def announce_new_averages(inners: Iterable[InnerOptimizer], saved: Mapping[Tensor, Tensor | Stored | None]) -> None:
    """Before anything changes, since a warning may be set to raise."""
    warn_of_new_averages(
        name
        for inner in inners
        for name, weight in zip(inner.names, inner.weights, strict=True)
        if inner.averages.kept_for(weight) and saved.get(weight.parameter, weight) is None
    )


def restore_averages(inner: InnerOptimizer, saved: Mapping[Tensor, Tensor | Stored | None]) -> None:
    for parameter in filter(saved.__contains__, inner.parameters if inner.averages.decay is not None else ()):
        inner.averages.replace(parameter, _read(saved[parameter]))


def _read(tensor: Tensor | Stored | None) -> Tensor | None:
    return fetch(tensor) if isinstance(tensor, Stored) else tensor


def _may_refuse(engine: Engine) -> bool:
    """Whether a loader will run that we do not know."""
    return any(
        not (inner.dialect or inner.is_stock)
        or internals.optimizer_hooks(inner.optimizer, "load_state_dict_pre")
        or internals.optimizer_hooks(inner.optimizer, "load_state_dict_post")
        for inner in engine.inners
    )


def _wide_state(inner: InnerOptimizer, own: Mapping[str, Any]) -> dict[Tensor, dict[str, Tensor]]:
    found = {}
    for place, parameter in enumerate(inner.parameters):
        if parameter.dtype in HALF and not is_sharded(parameter):
            state = own.get("state", {}).get(place)
            items = state.items() if isinstance(state, dict) else ()
            wide = ((key, x) for key, x in items if isinstance(x, Tensor) and x.dtype is torch.float32)
            found[parameter] = {key: x.cpu() for key, x in wide if key != "step"}
    return found


def _fetched(inner: InnerOptimizer, own: dict[str, Any]) -> Any:
    """A state dict with its tensors read, each straight to its parameter's device and layout."""

    def read(parameter: Tensor, saved: Any) -> Any:
        value = revive(saved)
        is_slot = isinstance(saved, Stored) and saved.shape and saved.shape == parameter.shape
        if is_slot:
            return laid_out_as(parameter, value, value.dtype)
        is_factor = is_sharded(parameter) and isinstance(saved, Stored) and saved.shape  # Such as a sum over rows.
        return replicated(parameter, value) if is_factor else value

    if "state" in own:
        own = own | {"state": {place: copy.copy(entry) for place, entry in own["state"].items()}}
        inner.conform(own["state"], own["param_groups"])
        for place in own["state"].keys() & range(len(inner.parameters)):
            own["state"][place] = resolve(own["state"][place], partial(read, inner.parameters[place]))
    return resolve(own, revive)
