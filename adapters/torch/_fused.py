"""The fused path of one optimizer: its tensors as tables of addresses. Raw addresses live here alone.

The tables are built once. Each step only confirms, with a few list comparisons, that they still describe
the live tensors, since Python's time for each parameter decides the speed of a model with many.
"""

import importlib.util
from collections.abc import Sequence
from functools import cache
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpcore._dtypes import Array
from mpcore._errors import ConfigError, show
from mpcore.kernels.host import HostBatch
from mpcore.kernels.plan import Variant
from mpcore.rules._rule import GRADIENT, Rule
from mpcore.torch import _triton
from mpcore.torch._dialects import Dialect, obstacle
from mpcore.torch._part import Part
from mpcore.torch._scaler import Scaler
from mpcore.torch._tensors import PRECISIONS, is_plain, laid_out_as, same_layout

_address = Tensor.data_ptr
_kind = attrgetter("dtype", "is_cpu")


class Unfusable(Exception):
    """The step must take the generic path, for the reason given."""


class Broken(Unfusable):
    """A kernel could not be built, or failed its check."""


class Batch:
    """The tensors that one compiled variant updates on one device."""

    def __init__(
        self, variant: Variant, device: torch.device, places: list[int], groups: list[int], sizes: list[int]
    ) -> None:
        self.variant, self.device, self.places = variant, device, np.array(places)
        self._groups = list(dict.fromkeys(groups))
        rows = {group: row for row, group in enumerate(self._groups)}
        self._rows = np.array([rows[group] for group in groups])
        self.on_device = _triton.runs_on(device)
        self.kernels: HostBatch | _triton.TritonBatch
        if self.on_device:
            self.kernels = _triton.TritonBatch(variant, sizes, self._rows.tolist(), device)
            self.device_places = _triton.upload(self.places, device)
        else:
            self.kernels = HostBatch(variant, sizes)
        self.counts = torch.empty(0)  # Each tensor's steps. Its state's "step" is a view of this.
        self.parameters: list[Tensor] = []

    def measure(self) -> Array | Tensor:
        if isinstance(self.kernels, HostBatch):
            return self.kernels.measure(torch.get_num_threads())
        return self.kernels.measure()

    def update(self, rules: Sequence[Rule], control: Tensor | float) -> None:
        """`control` is a control row for Triton, and the factor that unscales for the host."""
        numbers = [self.variant.trace.numbers(rules[group].options) for group in self._groups]
        if isinstance(self.kernels, HostBatch):
            counts = self.counts.numpy()
            counts += 1
            table = np.array([list(map(float, row)) for row in numbers]).T
            columns = table[:, 0] if len(numbers) == 1 else table[:, self._rows]
            self.kernels.update([counts.astype(np.float64), *columns], float(control), torch.get_num_threads())
        else:
            assert isinstance(control, Tensor)
            self.kernels.update(numbers, self.counts, control.to(self.device))
        torch.autograd.graph.increment_version(self.parameters)  # Autograd must see writes through pointers.


class Fused:
    def __init__(self, part: Part, scaler: Scaler) -> None:
        self._part, self._scaler = part, scaler
        self.rules: list[Rule] = []
        self.forget()

    def forget(self) -> None:
        """Drop the tables, and with them every reference to the optimizer's state."""
        self.batches: list[Batch] = []
        self._key: object = None
        self._restrided: list[int] = []
        self._held: list[Any] = []  # What the tables point into must outlive them.
        self._gradients: list[Tensor] = []

    def backend(self) -> str:
        """What a step would run on, without compiling anything. Raises Unfusable."""
        part = self._part
        self._dialect()
        backends = {self._backend(place) for place, p in enumerate(part.parameters) if p.requires_grad}
        return max(backends, default="numba")

    def prepare(self, gradients: Sequence[Tensor | None]) -> None:
        """Point the tables at this step's `gradients`, one for each parameter. Raises Unfusable."""
        dialect, groups = self._dialect(), self._part.optimizer.param_groups
        self.rules = [dialect.rule(group) for group in groups]
        present = [gradient for gradient in gradients if gradient is not None]
        try:
            addresses = list(map(_address, present))
        except RuntimeError:
            name = next(
                n for n, g in zip(self._part.names, gradients, strict=True) if g is not None and not is_plain(g)
            )
            raise Unfusable(f"the gradient of {show(name)} is sparse") from None
        shapes = (
            [rule.trace() for rule in self.rules],
            [len(group["params"]) for group in groups],
            None if len(present) == len(gradients) else [gradient is None for gradient in gradients],
            list(map(_kind, present)),
            list(map(Tensor.stride, present)),
            list(map(Tensor.numel, present)),
        )
        if (shapes, self._memory()) != self._key:
            self._build(dialect, gradients)
            self._key = (shapes, self._memory())
        for position in self._restrided:
            parameter, gradient = self._part.parameters[self._present[position]], present[position]
            present[position] = laid_out_as(parameter, gradient.detach(), gradient.dtype)
            addresses[position] = _address(present[position])
        self._gradients = present
        table = np.zeros(len(gradients), np.int64)
        table[self._present] = addresses
        for batch in self.batches:
            batch.kernels.addresses[GRADIENT] = table[batch.places]

    def release(self) -> None:
        """Let go of the step's gradients."""
        self._gradients = []

    def _memory(self) -> object:
        """Changes whenever a tensor that the tables point at is moved or replaced."""
        part, state = self._part, self._part.optimizer.state
        values = list(chain.from_iterable(map(dict.values, state.values())))
        try:
            slots = list(map(_address, values))
        except (TypeError, RuntimeError):  # The user keeps something else in the state too.
            slots = [_address(x) if isinstance(x, Tensor) and is_plain(x) else 0 for x in values]
        masters = [_address(weight.master) for weight in part.weights if weight.master is not None]
        return list(map(_address, part.parameters)), masters, list(map(id, state)), slots

    def _dialect(self) -> Dialect:
        part = self._part
        if (reason := obstacle(part.optimizer, part.dialect)) or part.dialect is None:
            raise Unfusable(reason)
        return part.dialect

    def _backend(self, place: int) -> str:
        parameter, name = self._part.parameters[place], show(self._part.names[place])
        if parameter.dtype not in PRECISIONS:
            raise Unfusable(f"{name} is {parameter.dtype}")
        if not parameter.is_contiguous() and not same_layout(parameter, torch.empty_like(parameter, device="meta")):
            raise Unfusable(f"{name} is not dense in memory")
        if not _triton.runs_on(parameter.device) and not parameter.is_cpu:
            raise Unfusable(f"there are no kernels for {parameter.device.type}")
        backend = "triton" if _triton.runs_on(parameter.device) else "numba"
        if not _is_installed(backend):
            raise Unfusable(f"{backend} is not installed")
        return backend

    def _build(self, dialect: Dialect, gradients: Sequence[Tensor | None]) -> None:
        part = self._part
        self.forget()
        part.follow()
        group_of = [index for index, group in enumerate(part.optimizer.param_groups) for _ in group["params"]]
        present = {place: gradient for place, gradient in enumerate(gradients) if gradient is not None}
        starts = [_address(part.parameters[place]) for place in present if part.parameters[place].numel()]
        if len(set(starts)) < len(starts):
            raise Unfusable("two parameters share their memory")

        traces = [rule.trace() for rule in self.rules]
        buckets: dict[tuple[Variant, torch.device], list[int]] = {}
        for position, (place, gradient) in enumerate(present.items()):
            parameter = part.parameters[place]
            self._backend(place)
            if gradient.shape != parameter.shape or gradient.dtype not in PRECISIONS:
                raise ConfigError(
                    f"The gradient of {show(part.names[place])}: expected shape {tuple(parameter.shape)} in "
                    f"{parameter.dtype}, found {tuple(gradient.shape)} in {gradient.dtype}."
                )
            if gradient.device != parameter.device or not same_layout(parameter, gradient):
                self._restrided.append(position)
            variant = Variant(traces[group_of[place]], PRECISIONS[parameter.dtype], PRECISIONS[gradient.dtype])
            buckets.setdefault((variant, parameter.device), []).append(place)

        batches = []
        for (variant, device), places in buckets.items():
            groups, sizes = (
                [group_of[place] for place in places],
                [part.parameters[p].numel() for p in places],
            )
            try:
                if _triton.runs_on(device):
                    _triton.check(variant, self.rules[groups[0]], device)
                    _triton.checked_decision(self._scaler.settings, self._scaler.clip, device)
                batches.append(Batch(variant, device, places, groups, sizes))
            except Exception as error:  # Compilers and drivers raise all kinds.
                raise Broken(f"the kernel for {device} failed: {show(error, 300)}") from error
        for batch in batches:
            self._fill(batch, dialect, group_of)
        self.batches, self._present = batches, np.array(list(present), np.int64)

    def _fill(self, batch: Batch, dialect: Dialect, group_of: Sequence[int]) -> None:
        """Give the batch its addresses, creating the slots and counts that do not exist yet."""
        part, rows, states, counts = self._part, [], [], []
        for place in batch.places.tolist():
            weight, rule = part.weights[place], self.rules[group_of[place]]
            parameter, state = weight.parameter, part.optimizer.state[weight.parameter]
            if not state:
                part.unstepped.append(parameter)
            # PyTorch's SGD keeps no count. All that its rule asks is whether a step is the first.
            counts.append(state.setdefault("step", float(state.get("momentum_buffer") is not None)))
            row = [weight.wide, weight.wide]  # The second place is the gradient's.
            for slot in batch.variant.trace.slots:
                key = dialect.slots[slot]
                if state.get(key) is None:
                    state[key] = torch.full_like(parameter, rule.initial(slot), dtype=torch.float32)
                if state[key].shape != parameter.shape:
                    raise ConfigError(
                        f"The {key} of {show(part.names[place])}: expected shape {tuple(parameter.shape)}, "
                        f"found {tuple(state[key].shape)}. Resize the optimizer's state with the parameter."
                    )
                state[key] = laid_out_as(parameter, state[key], torch.float32)
                row.append(state[key])
            rows.append(row if batch.variant.rounded is None else [*row, parameter])
            states.append(state)
            batch.parameters.append(parameter)
        batch.kernels.addresses[:] = np.array([list(map(_address, row)) for row in rows]).T
        batch.counts = _gather(counts, batch.device)
        for state, count in zip(states, batch.counts.unbind(), strict=True):
            state["step"] = count
        self._held.append(rows)


def _gather(counts: Sequence[Any], device: torch.device) -> Tensor:
    """Counts as one tensor on `device`, without reading those that are already there."""
    there = {i: x for i, x in enumerate(counts) if isinstance(x, Tensor) and not x.is_cpu and x.device == device}
    known = [0.0 if index in there else float(count) for index, count in enumerate(counts)]
    gathered = _triton.upload(np.array(known, np.float32), device)
    if there:
        values = torch.stack([count.reshape(()) for count in there.values()]).float()
        gathered.index_copy_(0, _triton.upload(np.array(list(there), np.int64), device), values)
    return gathered


@cache
def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None
