"""The fused path of one optimizer: its tensors as tables of addresses. Raw addresses live here alone.

The tables list every parameter that has had a gradient. Each step only confirms, with a few list comparisons, that they
still describe the live tensors, since Python's time for each parameter decides the speed of a model with many.
"""

from collections.abc import Iterable, Sequence
from itertools import chain, product, zip_longest
from numbers import Real
from operator import attrgetter, is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpcore._dtypes import Array
from mpcore._errors import ConfigError, show
from mpcore._loss_scale import LossScale
from mpcore._rounding import name_key
from mpcore.dialects.torch_optimizers import Dialect
from mpcore.kernels.averaging import AVERAGE, RATE, averaged
from mpcore.kernels.fallback import Unfusable, building, is_installed
from mpcore.kernels.plan import Variant, passes
from mpcore.rules._rule import FIRST_SLOT, GRADIENT, WEIGHT, Rule, Trace
from mpcore.torch._base.device import is_capturing, not_ready_for_capture, runs_triton
from mpcore.torch._base.shards import Totals, local, pieces
from mpcore.torch._base.tensors import PRECISIONS, is_plain, laid_out_as, same_layout
from mpcore.torch._step import slots, small_slots, triton
from mpcore.torch._step.averages import Averages
from mpcore.torch._step.dialects import obstacle
from mpcore.torch._step.inner import InnerOptimizer
from mpcore.torch._step.tables import Bucket
from mpcore.torch._step.updater import Criteria, Decision, Gradients
from mpcore.torch._weights.weight import Weight

_address = Tensor.data_ptr
_nbytes = attrgetter("nbytes")
_NO_ELEMENTS = 16  # Stands for the address of an empty gradient, which still counts as a step.


class FusedUpdater:
    def __init__(self, inner: InnerOptimizer, settings: LossScale) -> None:
        self._inner, self._settings = inner, settings
        self.rules: list[Rule] = []
        self._numbers: list[list[Any]] = []  # Of each group.
        self.forget()

    def forget(self) -> None:
        """Drop the tables, and with them every reference to the optimizer's state."""
        self.buckets: list[Bucket] = []
        self._shapes: object = None
        self._known_state: list[Any] = []
        self._watched: list[Tensor] = []  # Parameters, masters and slots, which users may move,
        self._weights = 0  # the number of the first two, whose strides may change too,
        self._addresses: tuple[object, object] = None, None  # and where and how they lay.
        self._nbytes: list[int] = [-1] * len(self._inner.parameters)  # Of the gradients that the tables expect.
        self._elsewhere = False  # Whether gradients are on another device than their parameters.
        self._gradients: list[Tensor] = []
        self._absent: list[Weight] = []  # Those with no gradient, whose averages the kernels pass over.
        self._totals: Totals | None = None

    def backend(self) -> str:
        """What a step would run on, without compiling anything. Raises Unfusable."""
        inner = self._inner
        self._dialect()
        backends = {self._backend(place) for place, p in enumerate(inner.parameters) if p.requires_grad}
        return max(backends, default="numba")

    def prepare(self, gradients: Gradients, criteria: Criteria) -> None:
        """Point the tables at this step's `gradients`, one for each parameter. Raises Unfusable."""
        dialect, groups = self._dialect(), self._inner.optimizer.param_groups
        self.rules = [dialect.rule(group) for group in groups]
        self._numbers = [_numbers(rule, index, self._inner.averages) for index, rule in enumerate(self.rules)]
        places = [place for place, gradient in enumerate(gradients) if gradient is not None]
        present: list[Any] = list(gradients if len(places) == len(gradients) else map(gradients.__getitem__, places))
        if self._inner.ranks:
            present = list(map(local, present))
        try:
            addresses = list(map(_address, present))
        except RuntimeError:
            place = next(place for place, gradient in zip(places, present, strict=True) if not is_plain(gradient))
            raise Unfusable(f"the gradient of {show(self._inner.names[place])} is sparse") from None
        shapes = [rule.trace() for rule in self.rules], [len(group["params"]) for group in groups]
        expected = self._nbytes if len(places) == len(gradients) else map(self._nbytes.__getitem__, places)
        if shapes != self._shapes or list(map(_nbytes, present)) != list(expected) or not self._memory_stands():
            self._build(dialect, gradients, criteria)
            self._shapes = shapes
        is_ordinary = self._addresses[1] is True and all(map(Tensor.is_contiguous, present)) and all(addresses)
        for position in () if is_ordinary and not self._elsewhere else range(len(present)):
            present[position] = _addressable(present[position], local(self._inner.parameters[places[position]]))
            addresses[position] = _address(present[position]) or _NO_ELEMENTS
        self._gradients, self._absent = present, []
        if self._inner.averages.tensors and len(places) < len(gradients):
            self._absent = [w for w, gradient in zip(self._inner.weights, gradients, strict=True) if gradient is None]
        table = np.zeros(len(gradients), np.int64)  # The kernels pass over a tensor whose gradient is at 0.
        table[places if len(places) < len(table) else slice(None)] = addresses
        for bucket in self.buckets:
            bucket.kernels.addresses[GRADIENT] = table[bucket.places]

    def measure(self) -> Array:
        sums = np.zeros(len(self._inner.parameters))
        for bucket in self.buckets:
            sums[bucket.places] = bucket.measure()
        return sums

    def measure_into(self, sums: Tensor) -> None:
        """`measure` on a device, with no wait."""
        for bucket in self.buckets:
            bucket.measure_into(sums)

    def announce(self, decision: Decision) -> None:
        """An optimizer with hooks takes the generic path."""

    def apply(self, decision: Decision) -> None:
        """Buckets of shards go pass by pass, side by side, so that a rule's norms cost one collective a pass."""
        decision.begin()
        running = [(bucket.updating(self._numbers, decision), bucket) for bucket in self.buckets]
        # The table goes by the rules alone: a rank may lack gradients that the others have, and must still take part.
        for ranks, width in product([self._inner.ranks], self.norms()) if self._inner.ranks else ():
            self._totals = totals = self._totals or Totals(ranks, self._inner.parameters)
            table = torch.zeros(width, len(self._inner.parameters), dtype=torch.float64, device=totals.ranks.device)
            paused = [
                (next(update, None), bucket.index.to(table.device)) for update, bucket in running if bucket.pieces > 1
            ]
            for sums, index in paused:
                if sums is not None:
                    table[: len(sums)].index_copy_(1, index, sums.to(table.device))
            totals.in_place(table)
            for sums, index in paused:
                if sums is not None:
                    sums.copy_(table[: len(sums)].index_select(1, index))
        for update, _ in running:
            for _ in update:
                pass
        self._inner.averages.follow(self._absent, decision.applied)

    def finish(self) -> None:
        self._gradients = []

    def norms(self) -> list[int]:
        """For each pass but the last, the most sums that any group's rule takes in it."""
        widths = ([len(sweep.sums) for sweep in passes(rule.trace().graph)[:-1]] for rule in self.rules)
        return list(map(max, zip_longest(*widths, fillvalue=0)))

    def in_use(self) -> object:
        """What a CUDA graph of this step needs kept alive."""
        return self._totals, *self.buckets

    def _state(self) -> list[Any]:
        state, averages = self._inner.optimizer.state, self._inner.averages.tensors.values()
        try:
            return [*state, *averages, *chain.from_iterable(map(dict.values, state.values()))]
        except TypeError:  # The user keeps something else there too.
            return [*state, *averages, *(x for each in state.values() if isinstance(each, dict) for x in each.values())]

    def _memory_stands(self) -> bool:
        """Whether no tensor that the tables point at has been replaced, or given other memory or strides."""
        state = self._state()
        same_state = len(state) == len(self._known_state) and all(map(is_, state, self._known_state))
        return same_state and self._locate() == self._addresses

    def _locate(self) -> tuple[object, object]:
        watched = list(map(local, self._watched)) if self._inner.ranks else self._watched
        return list(map(_address, watched)), _layouts(watched[: self._weights])

    def _dialect(self) -> Dialect:
        inner = self._inner
        if (reason := obstacle(inner.optimizer, inner.dialect)) or inner.dialect is None:
            raise Unfusable(reason)
        return inner.dialect

    def _backend(self, place: int) -> str:
        parameter, name = local(self._inner.parameters[place]), show(self._inner.names[place])
        if parameter.dtype not in PRECISIONS:
            raise Unfusable(f"{name} is {parameter.dtype}")
        if not parameter.is_contiguous() and not same_layout(parameter, torch.empty_like(parameter, device="meta")):
            raise Unfusable(f"{name} is not dense in memory")
        if parameter.numel() and not _address(parameter):
            raise Unfusable(f"{name} has no memory")
        if not runs_triton(parameter.device) and not parameter.is_cpu:
            raise Unfusable(f"there are no kernels for {parameter.device.type}")
        backend = "triton" if runs_triton(parameter.device) else "numba"
        if not is_installed(backend):
            raise Unfusable(f"{backend} is not installed")
        return backend

    def _check(self, place: int, dialect: Dialect, gradient: Tensor | None) -> None:
        """Raise unless the kernels can work on that parameter, its state and its gradient."""
        parameter, name = self._inner.parameters[place], show(self._inner.names[place])
        state = self._inner.optimizer.state.get(parameter, {})
        self._backend(place)
        keys = (small_slots.keys(key, small_slots.window_of(state, key) or "fp32")[0] for key in dialect.slots.values())
        for key, tensor in {"gradient": gradient, **{key: state.get(key) for key in keys}}.items():
            if key != "gradient" and tensor is not None and not _has_memory(local(tensor)):
                raise Unfusable(f"the {key} of {name} is sparse, or has no memory")
            if tensor is not None and tensor.shape != parameter.shape:
                raise ConfigError(
                    f"The {key} of {name}: expected shape {tuple(parameter.shape)}, found {tuple(tensor.shape)}. "
                    "Resize it with the parameter."
                )
        if gradient is not None and gradient.dtype not in PRECISIONS:
            raise Unfusable(f"the gradient of {name} is {gradient.dtype}")

    def _has_stepped(self, place: int, keys: Iterable[str], dialect: Dialect) -> bool:
        """Whether a parameter with no gradient has all its state, so that it costs nothing to list."""
        parameter = self._inner.parameters[place]
        state = self._inner.optimizer.state.get(parameter, {})
        try:
            self._check(place, dialect, None)
        except (Unfusable, ConfigError):
            return False
        are_there = (state.get(key) is not None or small_slots.window_of(state, key) for key in ("step", *keys))
        return parameter.requires_grad and all(are_there)

    def _build(self, dialect: Dialect, gradients: Gradients, criteria: Criteria) -> None:
        inner = self._inner
        if is_capturing():
            raise not_ready_for_capture()
        self.forget()
        inner.match_parameters()
        group_of = [index for index, group in enumerate(inner.optimizer.param_groups) for _ in group["params"]]
        present = {place: gradient for place, gradient in enumerate(gradients) if gradient is not None}
        held = list(map(local, inner.parameters))
        # An absent gradient is expected in the dtype that others have beside such a parameter.
        dtypes = {inner.parameters[place].dtype: gradient.dtype for place, gradient in present.items()}
        keys = [[dialect.slots[slot] for slot in rule.trace().slots] for rule in self.rules]
        listed = [k for k in range(len(held)) if k in present or self._has_stepped(k, keys[group_of[k]], dialect)]
        starts = [_address(held[place]) for place in listed if held[place].numel()]
        if len(set(starts)) < len(starts):
            raise Unfusable("two parameters share their memory")

        places_of: dict[tuple[Variant, torch.device, int], list[int]] = {}
        nbytes = [-1] * len(held)
        for place in listed:
            parameter, gradient = inner.parameters[place], present.get(place)
            self._check(place, dialect, gradient)
            dtype = dtypes.get(parameter.dtype, parameter.dtype) if gradient is None else gradient.dtype
            self._elsewhere |= gradient is not None and gradient.device != parameter.device
            nbytes[place], kind = held[place].numel() * dtype.itemsize, inner.weights[place].master.kind
            precisions = PRECISIONS[parameter.dtype], PRECISIONS[dtype]
            trace = small_slots.trace_for(parameter, self.rules[group_of[place]], inner.slots)
            variant = Variant(_with_average(trace, inner.averages), *precisions, kind if kind != "param" else "copy")
            places_of.setdefault((variant, parameter.device, pieces(parameter)), []).append(place)

        buckets = []
        for (variant, device, cut), places in places_of.items():
            groups, sizes = [group_of[place] for place in places], [held[place].numel() for place in places]
            with building(device):
                if runs_triton(device):
                    triton.check(variant, self.rules[groups[0]], device)
                    triton.check_decider(self._settings, criteria, device)
                buckets.append(Bucket(variant, device, places, groups, sizes, cut))
        for bucket in buckets:
            self._fill(bucket, dialect, group_of)
        self.buckets, self._nbytes = buckets, nbytes
        self._known_state, self._addresses = self._state(), self._locate()

    def _fill(self, bucket: Bucket, dialect: Dialect, group_of: Sequence[int]) -> None:
        """Give the bucket its addresses, creating the slots and counts that do not exist yet."""
        inner, places, addresses = self._inner, bucket.places.tolist(), bucket.kernels.addresses
        bucket.parameters = parameters = [inner.parameters[place] for place in places]
        states = [inner.optimizer.state[parameter] for parameter in parameters]
        inner.unstepped |= {parameter for parameter, state in zip(parameters, states, strict=True) if not state}
        # PyTorch's SGD keeps no count. All that its rule asks is whether a step is the first.
        counts = [state.get("step", float(state.get("momentum_buffer") is not None)) for state in states]
        keys, rules = ["step"], [self.rules[group_of[place]] for place in places]
        for option in bucket.variant.trace.carried:
            keys.append(key := dialect.carried[option])
            counts += [state.get(key, rule.options[option]) for state, rule in zip(states, rules, strict=True)]
        bucket.counts = slots.gather(counts, bucket.device).view(len(keys), -1)
        for (key, state), count in zip(product(keys, states), bucket.counts.view(-1).unbind(), strict=True):
            state[key] = count

        stored = [inner.weights[place].master.stored for place in places]
        masters = [local(p) if x is None else x for p, x in zip(parameters, stored, strict=True)]
        addresses[WEIGHT] = list(map(_address, masters))
        bucket.kernels.keys[:] = [name_key(inner.names[place]) for place in places]
        if bucket.variant.trace.encodings:
            bucket.kernels.phases[:] = [small_slots.first_phase(inner.names[k], inner.parameters[k]) for k in places]
        if bucket.variant.rounded is not None:
            addresses[bucket.variant.rounded] = list(map(_address, parameters))
        bucket.kept_alive += [local(tensor).detach() for tensor in (*masters, *parameters)]
        self._watched[:0] = weights = parameters + [x for x in stored if x is not None]
        self._weights += len(weights)
        for column, slot in enumerate(bucket.variant.trace.slots, FIRST_SLOT):
            if slot == AVERAGE:
                self._point(bucket, column, [inner.averages.tensors[parameter] for parameter in parameters])
                continue
            key, encoding = dialect.slots[slot], bucket.variant.dtypes[column]
            slots.allocate(key, parameters, states, [rule.initial(slot) for rule in rules], encoding)
            first, *others = small_slots.keys(key, encoding)
            self._point(bucket, column, [state[first] for state in states])
            for tops in others:
                self._point(bucket, bucket.variant.tops[column], [state[tops] for state in states])

    def _point(self, bucket: Bucket, column: int, tensors: Sequence[Tensor]) -> None:
        bucket.kernels.addresses[column] = [_address(local(tensor)) for tensor in tensors]
        self._watched += tensors
        bucket.kept_alive += map(local, tensors)


def _addressable(gradient: Tensor, parameter: Tensor) -> Tensor:
    if gradient.numel() and not _address(gradient):  # Autograd's zeros, which have no memory.
        return torch.zeros_like(parameter, dtype=gradient.dtype)
    is_alike = gradient.stride() == parameter.stride() and gradient.device == parameter.device
    return gradient if is_alike else laid_out_as(parameter, gradient.detach(), gradient.dtype)


def _layouts(tensors: Sequence[Tensor]) -> object:
    return all(map(Tensor.is_contiguous, tensors)) or list(map(Tensor.stride, tensors))


def _has_memory(tensor: Tensor) -> bool:
    return is_plain(tensor) and bool(_address(tensor) or not tensor.numel())


def _with_average(trace: Trace, averages: Averages) -> Trace:
    return trace if averages.decay is None else averaged(trace)


def _numbers(rule: Rule, group: int, averages: Averages) -> list[Any]:
    """A rule's run-time numbers. They are checked here so that a step cannot fail half way."""
    trace = _with_average(rule.trace(), averages)
    numbers = trace.numbers({**rule.options, RATE: averages.rate})
    for key, value in zip(trace.options, numbers, strict=False):
        if not (
            isinstance(value, float | Real) or (isinstance(value, Tensor | np.ndarray) and len(value.reshape(-1)) == 1)
        ):
            raise ConfigError(f"{key} of parameter group {group}: expected a number, found {show(value)}.")
    return numbers
