"""The fused path of one context: its arrays, grouped by the kernels that update them."""

import os
from collections.abc import Sequence
from operator import is_
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from mpcore._dtypes import Array
from mpcore._encodings import LARGEST_FP32, first_phase
from mpcore._errors import ConfigError, show
from mpcore._rounding import name_key
from mpcore.checkpoint.foreign.mxnet_runs import carried_in, slots_of
from mpcore.dialects.mxnet_optimizers import SHARED_PRODUCT, Dialect, shared_products
from mpcore.kernels.averaging import RATE, averaged
from mpcore.kernels.fallback import Unfusable, building, is_installed
from mpcore.kernels.host import HostBatch
from mpcore.kernels.plan import Variant
from mpcore.kernels.small_slots import encoded
from mpcore.kernels.threads import Threads
from mpcore.mxnet import _cuda, _memory, _state
from mpcore.mxnet._conventions import native_rule
from mpcore.mxnet._dialects import dialect_of, obstacle
from mpcore.mxnet._generic import Item
from mpcore.mxnet._inner import InnerOptimizer
from mpcore.mxnet._small_slots import SmallSlot
from mpcore.mxnet._tensors import PRECISIONS, precision
from mpcore.rules._rule import GRADIENT, Rule, Trace


def _thread_count() -> int:
    """MXNet's OpenMP threads belong to its engine, so only the user's limit carries over."""
    if (limit := os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]).isdecimal():
        return int(limit)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_THREADS = Threads(_thread_count)


def backend(inner: InnerOptimizer, contexts: Sequence[mx.Context]) -> str:
    """What a step would run on, without compiling anything. Raises Unfusable."""
    if reason := obstacle(inner.optimizer):
        raise Unfusable(reason)
    for name, parameter in zip(inner.names, inner.parameters, strict=True):
        if parameter.grad_req != "null" and parameter._grad_stype != "default":
            raise Unfusable(f"the gradient of {show(name)} is sparse")
        if parameter.grad_req != "null" and not precision(parameter.dtype):
            raise Unfusable(f"{show(name)} is {np.dtype(parameter.dtype)}")
    if not all(map(_cuda.runs_on, contexts)) and not is_installed("numba"):
        raise Unfusable("numba is not installed")
    return "cuda" if any(map(_cuda.runs_on, contexts)) else "numba"


class _Batch(NamedTuple):
    variant: Variant
    kernels: HostBatch | _cuda.CudaBatch
    positions: list[int]  # Among the step's items.


class FusedUpdater:
    """Its batches last while the same arrays come back. Their addresses are asked for anew at each step."""

    def __init__(self, inner: InnerOptimizer, replica: int) -> None:
        self._inner, self._replica = inner, replica
        self._items: Sequence[Item] = ()
        self._batches: list[_Batch] = []
        self._known: list[Any] = []  # What the batches were made for.
        self._slots: list[list[NDArray]] = []  # Of each item: their values or their codes,
        self._tops: list[list[NDArray]] = []  # and the tops of those in 8 bits.
        self._states: list[Any] = []

    def prepare(self, items: Sequence[Item]) -> None:
        """Take this step's arrays. Raises Unfusable."""
        self._items, rule = items, self._rule(0.0, 0.0)
        plain, small = self._trace(rule), self._trace(rule, self._inner.slots)
        known = [small, *(x for item in items for x in (item.weight, item.master, item.gradient.dtype, item.dithers))]
        if _same(known, self._known):
            return
        self._known, self._batches, self._states = [], [], []
        if len({item.weight.context for item in items}) > 1:  # A kernel could not follow another device's addresses.
            raise Unfusable("only some of the parameters were moved to another context")
        buckets: dict[Variant, list[int]] = {}
        for position, item in enumerate(items):
            master = "stochastic" if item.dithers else "copy"
            trace = small if item.weight.size > LARGEST_FP32 else plain
            variant = Variant(trace, PRECISIONS[item.weight.dtype], PRECISIONS[item.gradient.dtype], master)
            buckets.setdefault(variant, []).append(position)
        for variant, positions in buckets.items():
            context, sizes = items[0].weight.context, [items[position].weight.size for position in positions]
            with building(context):
                if _cuda.runs_on(context):
                    _cuda.check(variant, rule, context)
                    self._batches.append(_Batch(variant, _cuda.CudaBatch(variant, sizes, context), positions))
                else:
                    self._batches.append(_Batch(variant, HostBatch(variant, sizes), positions))
            kernels, keys = self._batches[-1].kernels, [name_key(self._inner.names[items[p].place]) for p in positions]
            kernels.keys[:], kernels.phases[:] = keys, list(map(first_phase, keys))
        self._known = known

    def finish(self) -> None:
        """Let go of the step's gradients."""
        self._items = ()

    def measure(self) -> Array:
        """The sum of the squares of each gradient."""
        sums = np.zeros(len(self._items))
        _memory.quiesce()
        for _, kernels, positions in self._batches:
            kernels.addresses[GRADIENT] = _memory.addresses([self._items[p].gradient for p in positions])
            sums[positions] = kernels.measure(_THREADS)
        return sums

    def apply(self, unscale: float, run_steps: int) -> None:
        items, optimizer = self._items, self._inner.optimizer
        if not items:
            return
        self._find_slots()
        places = [item.place for item in items]
        optimizer._set_current_context(items[0].weight.context.device_id)
        optimizer._update_count(places)
        steps = np.array([optimizer._index_update_count[place] for place in places], np.float64)
        rule = self._rule(*(np.array(get(places), np.float64) for get in (optimizer._get_lrs, optimizer._get_wds)))
        trace = self._trace(rule)
        options = {**rule.options, **self._carried(trace, steps), RATE: self._inner.averages.rate}
        numbers = [steps, *(np.asarray(x, np.float64) for x in trace.numbers(options))]
        slots = self._slots
        if self._averages:
            slots = [[*own, self._inner.averages.arrays[place]] for own, place in zip(slots, places, strict=True)]
        _memory.quiesce()
        for variant, kernels, positions in self._batches:
            last = None if variant.rounded else -1
            rows = [(items[p].wide, items[p].gradient, *slots[p], items[p].weight)[:last] for p in positions]
            rows = [(*row, *self._tops[p]) for row, p in zip(rows, positions, strict=True)]
            kernels.addresses[:] = [_memory.addresses(column) for column in zip(*rows, strict=True)]
            own = [x[positions] if x.ndim else x for x in numbers]
            kernels.update(own, unscale * optimizer.rescale_grad, _THREADS, run_steps)
            for key, values in zip(trace.carried, kernels.carried, strict=True):
                for position, value in zip(positions, values.astype(np.float32).tolist(), strict=True):
                    carried_in(self._states[position])[key] = value
        # Only fp32 weights need this: oneDNN keeps no copies of fp16 ones.
        _memory.announce_writes([item.weight for item in items if item.master is None and not item.dithers])

    @property
    def _dialect(self) -> Dialect:
        dialect = dialect_of(self._inner.optimizer)
        assert dialect
        return dialect

    @property
    def _averages(self) -> bool:
        return self._replica == 0 and self._inner.averages.decay is not None

    def _trace(self, rule: Rule, slots: str = "fp32") -> Trace:
        trace = encoded(rule, slots)
        return averaged(trace) if self._averages else trace

    def _carried(self, trace: Trace, steps: Array) -> dict[str, list[float]]:
        """Each item's carried options. MXNet's Nadam keeps none in its states, and this advances its own."""
        if trace.carried and SHARED_PRODUCT in (attributes := vars(self._inner.optimizer)):
            *products, attributes[SHARED_PRODUCT] = shared_products(attributes, steps.tolist())
            return {"product": products}
        return {key: [carried_in(state)[key] for state in self._states] for key in trace.carried}

    def _rule(self, lr: Any, wd: Any) -> Rule:
        return native_rule(self._dialect, vars(self._inner.optimizer), lr, wd)

    def _find_slots(self) -> None:
        inner, dialect, items = self._inner, self._dialect, self._items
        states = [inner.state(self._replica, item.place, item.wide) for item in items]
        if self._states and _same(states, self._states):
            return
        wanted, encodings = self._rule(0.0, 0.0).trace().slots, inner.encodings(inner.optimizer)
        self._slots, self._tops, self._states = [], [], []
        for position, item in enumerate(items):
            state = states[position]
            if not (slots := slots_of(dialect, state)).keys() >= set(wanted):  # Say, the momentum was turned on.
                state = _state.with_slots(dialect, inner.new_state(item.place, item.wide), slots)
            state = _state.conformed(dialect, state, encodings)
            inner.updaters[self._replica].states[item.place] = states[position] = state
            slots = slots_of(dialect, state)
            parts = [_parts(slots[slot], item, f"{show(slot)} of {show(inner.names[item.place])}") for slot in wanted]
            self._slots.append([each[0] for each in parts])
            self._tops.append([tops for each in parts for tops in each[1:]])
        self._states = states


def _parts(slot: Any, item: Item, what: str) -> Sequence[NDArray]:
    """A kernel would write past the end of anything but the item's own slot."""
    if isinstance(slot, SmallSlot) and (slot.shape, slot.context) == (item.wide.shape, item.wide.context):
        return slot.parts
    if (found := _describe(slot)) != (expected := _describe(item.wide, np.float32)):
        raise ConfigError(
            f"Slot {what}: expected {expected}, found {found}. "
            "Wrap a new trainer, and then load the states, which checks them."
        )
    return [slot]


def _describe(array: Any, dtype: Any = None) -> str:
    if isinstance(array, SmallSlot):
        return f"a small slot of shape {array.shape} on {array.context}"
    if not isinstance(array, NDArray):
        return show(type(array))
    return f"a {array.stype} {np.dtype(dtype or array.dtype)} array of shape {array.shape} on {array.context}"


def _same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(map(is_, these, those))
