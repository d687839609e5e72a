"""One of the user's optimizers, and how it is made to see the fp32 masters in place of its parameters."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mpcore._errors import ConfigError, show
from mpcore.checkpoint.moving.names import outside
from mpcore.torch._base.shards import is_sharded, placed_as
from mpcore.torch._base.tensors import HALF, laid_out_as, map_tensors
from mpcore.torch._model.fsdp import is_narrow_shard, too_narrow
from mpcore.torch._step.dialects import dialect_of
from mpcore.torch._step.guard import guard_of
from mpcore.torch._weights.weight import Flag, Weight


class InnerOptimizer:
    """The optimizer keeps its own groups and state, under the model's parameters, on every path."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.dialect = optimizer, dialect_of(optimizer)
        self.parameters: list[Tensor] = []
        self.weights: list[Weight] = []
        self.names: list[str] = []
        self.unsettled, self.exposed = Flag(), False
        self.sharded = False  # Whether it trains a sharded model.
        self.last_lrs: dict[int, Any] = {}  # By group.
        self.unstepped: list[Tensor] = []  # Parameters whose state the fused path made ahead of a step.

    def listed(self) -> list[Tensor]:
        """The parameters that the optimizer holds at this moment."""
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def hold(self, weights: list[Weight]) -> None:
        self.weights, self.unsettled.raised = weights, True
        for weight in weights:
            weight.flags.add(self.unsettled)

    def gradients(self, scale: float | Tensor | None = None) -> list[Tensor | None]:
        """The gradient of each parameter, with any edits. The true ones are multiplied by any `scale`."""
        if self.exposed:
            gradients = [weight.gradient.scaled() for weight in self.weights]
        else:
            gradients = [parameter.grad for parameter in self.parameters]
        if scale is not None:
            for place, (parameter, gradient) in enumerate(zip(self.parameters, gradients, strict=True)):
                if gradient is not None and parameter.dtype not in HALF:
                    gradients[place] = gradient * (scale.to(gradient.device) if isinstance(scale, Tensor) else scale)
        return list(map(placed_as, self.parameters, gradients)) if self.sharded else gradients

    def meet(self) -> None:
        """Do what is still due between DDP's ranks."""
        for weight in self.weights if self.unsettled.raised else ():
            if weight.meeting:
                weight.meeting()

    def settle_loads(self) -> None:
        if self.unsettled.raised:
            self.unsettled.raised = False
            for weight in self.weights:
                self.unsettled.raised |= weight.meeting is not None
                if weight.pending:
                    weight.settle()

    def end_window(self) -> None:
        """Forget the micro-batches so far."""
        for weight in self.weights:
            if weight.gradient.fresh or self.exposed:
                weight.gradient.reset()
        self.exposed = False

    def note_step(self) -> None:
        for index, group in enumerate(self.optimizer.param_groups):
            lr = group.get("lr")
            self.last_lrs[index] = lr.detach().clone() if isinstance(lr, Tensor) else lr
        self.optimizer._opt_called = True  # type: ignore[attr-defined]  # Or its scheduler warns.

    def last_lr(self, group: int) -> float | None:
        lr = self.last_lrs.get(group)
        return float(lr) if hasattr(lr, "__float__") and lr is not None else None

    def follow(self) -> None:
        """Move masters and state to where the parameters now are."""
        for name, parameter in zip(self.names, self.parameters, strict=True) if self.sharded else ():
            if is_narrow_shard(parameter):  # It was thawed, or cast, after `wrap`.
                raise too_narrow(name, parameter)
        for weight in self.weights:
            weight.follow()
            device = weight.parameter.device
            if isinstance(state := self.optimizer.state.get(weight.parameter), dict):
                for key, value in state.items():
                    if isinstance(value, Tensor) and value.device != device and (value.ndim or not value.is_cpu):
                        state[key] = value.to(device)

    def widen_state(self, dtypes: Mapping[Tensor, torch.dtype]) -> None:
        """Make fp32 the state that was 16 bits wide only because its parameter, of `dtypes`, was."""
        for parameter, dtype in dtypes.items():
            if dtype in HALF and isinstance(state := self.optimizer.state.get(parameter), dict):
                state.update(map_tensors(lambda x, dtype=dtype: x.float() if x.dtype is dtype else x, state))  # type: ignore[misc]

    @contextmanager
    def on_masters(self) -> Iterator[None]:
        """Inside this block the optimizer finds a master wherever it keeps a 16-bit parameter.

        Swapping the parameters' `.data` would be simpler, but makes autograd drop DDP's hooks.
        """
        self.drop_unstepped()
        self.swap(to_masters=True)
        try:
            yield
        finally:
            self.swap(to_masters=False)

    def swap(self, *, to_masters: bool) -> None:
        if guard := guard_of(self.optimizer):
            guard.is_open = to_masters
        replacements = {}
        for weight in self.weights:
            parameter, master = weight.parameter, weight.master
            if master is not None and to_masters:
                vars(master).update(vars(parameter))  # Users tag parameters for their optimizers.
                replacements[id(parameter)] = master.requires_grad_(parameter.requires_grad)
            elif master is not None:
                replacements[id(master)] = parameter
        if replacements:
            _substitute(self.optimizer, replacements, set())

    def export(self) -> dict[str, Any]:
        """The optimizer's own state dict."""
        with self.on_masters():
            native = self.optimizer.state_dict()
        if self.dialect:  # The fused path's counts are views of one tensor on the device.
            for index, state in native["state"].items():
                if isinstance(step := state.get("step"), Tensor):
                    native["state"][index] = state | {"step": step.to("cpu", copy=True)}
        return native

    def restore(self, native: dict[str, Any], *, exact: bool) -> None:
        """Load the optimizer's own state dict. If `exact`, its floats have the dtypes that they should keep."""
        saved = native.get("state", {})
        for place, weight in enumerate(self.weights):
            if weight.flags:  # Without its master, a parameter that is frozen just now would have its state rounded.
                weight.follow(trained=place in saved)
        with self.on_masters():
            self.optimizer.load_state_dict(native)
            for index, wide in enumerate(self.listed()):
                state = self.optimizer.state.get(wide)
                if isinstance(state, dict) and isinstance(saved.get(index), dict):
                    for key, value in saved[index].items():
                        if key in state and key != "step" and _is_mangled(value, exact and not self.dialect):
                            state[key] = map_tensors(lambda x, wide=wide: x.to(wide.device), value)  # type: ignore[misc]
                if isinstance(state, dict) and is_sharded(wide):
                    for key, value in state.items():
                        if isinstance(value, Tensor) and key != "step" and value.shape == wide.shape:
                            state[key] = laid_out_as(wide.detach(), value, value.dtype)  # It may have come whole.

    def drop_unstepped(self) -> None:
        """A skipped first step leaves no state behind."""
        for parameter in self.unstepped:
            if self.optimizer.state.get(parameter, {}).get("step") == 0:
                del self.optimizer.state[parameter]
        self.unstepped = []


def name_parts(parts: Sequence[InnerOptimizer], names: Mapping[Tensor, Sequence[str]]) -> None:
    """List and name the parts' parameters."""
    others = map(outside, count())
    for part in parts:
        part.parameters = part.listed()
        part.names = [names[parameter][0] if parameter in names else next(others) for parameter in part.parameters]


def check_disjoint(listed: Sequence[Sequence[Tensor]], names: Mapping[Tensor, Sequence[str]]) -> None:
    seen: set[Tensor] = set()
    for parameters in listed:
        for parameter in seen.intersection(parameters):
            name = names.get(parameter, ["a parameter"])[0]
            raise ConfigError(f"{show(name)} is in two of the optimizers. Give each parameter to one of them.")
        seen.update(parameters)


@contextmanager
def undone_on_error(parts: Sequence[InnerOptimizer]) -> Iterator[None]:
    """A user's own loader may refuse. PyTorch's loader replaces the state and groups, so the old ones are intact."""
    before = [(part, part.optimizer.state, part.optimizer.param_groups) for part in parts]
    try:
        yield
    except BaseException:
        for part, state, groups in before:
            part.optimizer.state, part.optimizer.param_groups = state, groups
            part.swap(to_masters=False)
        raise


def _is_mangled(value: Any, exact: bool) -> bool:
    """Whether PyTorch's loader spoils `value`: it casts every tensor, and takes strings for sequences."""
    if isinstance(value, Tensor):
        return value.dtype is not torch.float32 and (exact or not value.is_floating_point())
    if isinstance(value, dict | list | tuple):
        return any(_is_mangled(item, exact) for item in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, str)


def _substitute(value: Any, replacements: Mapping[int, Tensor], seen: set[int]) -> Any:
    """Replace tensors, by identity, throughout an optimizer and those inside it. Containers change in place."""
    if isinstance(value, Tensor):
        return replacements.get(id(value), value)
    if type(value) is int:  # Some optimizers keep tables by `id(parameter)`.
        return id(replacements[value]) if value in replacements else value
    if type(value) is tuple:
        return tuple(_substitute(item, replacements, seen) for item in value)
    if isinstance(value, Optimizer | dict | list | set) and id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, Optimizer):
            _substitute(vars(value), replacements, seen)
        elif isinstance(value, list):
            value[:] = [_substitute(item, replacements, seen) for item in value]
        else:
            old = value.items() if isinstance(value, dict) else value
            new = [_substitute(item, replacements, seen) for item in old]
            value.clear()
            if isinstance(value, set):
                value.update(new)
            else:
                for key, item in new:
                    value[key] = item
    return value
