"""One of the user's optimizers. It keeps its own groups and state, under the model's parameters, on every path."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mpcore._errors import ConfigError, show
from mpcore.checkpoint.moving.names import outside
from mpcore.dialects.torch_optimizers import Dialect
from mpcore.kernels.small_slots import encoded
from mpcore.rules._rule import Rule
from mpcore.torch._base import internals
from mpcore.torch._base.ranks import Ranks
from mpcore.torch._base.shards import placed_as
from mpcore.torch._base.tensors import HALF, PRECISIONS, map_tensors
from mpcore.torch._model.fsdp import is_narrow_shard, too_narrow
from mpcore.torch._step import small_slots
from mpcore.torch._step.averages import Averages
from mpcore.torch._step.dialects import dialect_of
from mpcore.torch._weights.weight import Weight, waiting, weight_of


class InnerOptimizer:
    def __init__(self, optimizer: Optimizer, dialect: Dialect | None = None) -> None:
        self.optimizer, self.dialect = optimizer, dialect or dialect_of(optimizer)
        self.parameters: list[Tensor] = []  # These three are in the order of the groups.
        self.weights: list[Weight] = []
        self.names: list[str] = []
        self.halves: list[Weight] = []  # The 16-bit ones, as of the last `find_halves`.
        self.ranks: Ranks | None = None  # Those of a sharded model.
        self.last_lrs: dict[int, Any] = {}  # By group.
        self.unstepped: set[Tensor] = set()  # Parameters whose state was made ahead of a step, which may be skipped.
        self.averages = Averages()
        self.slots = "fp32"  # The policy's.

    @property
    def name(self) -> str:
        return type(self.optimizer).__name__

    @property
    def is_stock(self) -> bool:
        return type(self.optimizer).__module__.startswith("torch.optim.")

    def listed(self) -> list[Tensor]:
        """The parameters that the optimizer holds at this moment."""
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def is_current(self) -> bool:
        """Whether no parameter has joined or left its groups, however that was done."""
        now = self.listed()
        return len(now) == len(self.parameters) and all(map(operator.is_, now, self.parameters))

    def groups(self) -> Iterator[tuple[dict[str, Any], range]]:
        """Each group, with the places of its parameters."""
        start = 0
        for group in self.optimizer.param_groups:
            yield group, range(start, start := start + len(group["params"]))

    def rule(self, group: Mapping[str, Any]) -> Rule | None:
        return self.dialect.rule(group) if self.dialect else None

    def gradients(self) -> list[Tensor | None]:
        gradients = [parameter.grad for parameter in self.parameters]
        return list(map(placed_as, self.parameters, gradients)) if self.ranks else gradients

    def note_step(self) -> None:
        for index, group in enumerate(self.optimizer.param_groups):
            lr = group.get("lr")
            self.last_lrs[index] = lr.detach().clone() if isinstance(lr, Tensor) else lr
        internals.mark_stepped(self.optimizer)

    def last_lr(self, group: int) -> float | None:
        lr = self.last_lrs.get(group)
        return float(lr) if hasattr(lr, "__float__") and lr is not None else None

    def match_parameters(self) -> None:
        """Move masters, averages and state to where the parameters now are."""
        for name, parameter in zip(self.names, self.parameters, strict=True) if self.ranks else ():
            if is_narrow_shard(parameter):  # It was thawed, or cast, after `wrap`.
                raise too_narrow(name, parameter)
        for weight in self.weights:
            weight.match_parameter()
            device = weight.parameter.device
            if isinstance(state := self.optimizer.state.get(weight.parameter), dict):
                for key, value in state.items():
                    if isinstance(value, Tensor) and value.device != device and (value.ndim or not value.is_cpu):
                        state[key] = value.to(device)
        self.averages.match(self.weights)
        self.find_halves()

    def find_halves(self) -> None:
        self.halves = [weight for weight in self.weights if weight.own.dtype in HALF]

    def take_loads(self) -> None:
        """Reconcile the weights whose loaded values have waited for a step."""
        for weight in filter(waiting.__contains__, self.weights) if waiting else ():
            weight.reconcile()

    def check_slots(self, groups: Sequence[Mapping[str, Any]]) -> None:
        """Refuse a rule whose slots cannot be as small as the policy asks."""
        for rule in filter(None, map(self.rule, groups if self.slots != "fp32" else ())):
            encoded(rule, self.slots)

    def conform(self, states: Mapping[Any, Any], groups: Sequence[Mapping[str, Any]]) -> None:
        """Give the slots in `states` their encodings. `groups` list its keys: the parameters, or their places."""
        parameters = iter(self.listed())
        for group in groups if self.dialect else ():
            assert self.dialect
            rule = self.dialect.rule(group)
            for key, parameter in zip(group["params"], parameters, strict=False):
                is_plain_bf16 = parameter.dtype is torch.bfloat16 and not weight_of(parameter)  # It can keep them.
                if parameter.dtype in PRECISIONS and not is_plain_bf16:
                    small_slots.conform(states.get(key), parameter, self.dialect, rule, self.slots)

    def widen_state(self, dtypes: Mapping[Tensor, torch.dtype]) -> None:
        """Make fp32 the state that was 16 bits wide only because its parameter, of `dtypes`, was."""
        for parameter, dtype in dtypes.items():
            if dtype in HALF and isinstance(state := self.optimizer.state.get(parameter), dict):
                state.update(map_tensors(lambda x, dtype=dtype: x.float() if x.dtype is dtype else x, state))  # type: ignore[misc]

    def drop_unstepped(self) -> None:
        """A skipped first step leaves no state behind."""
        while self.unstepped:
            if self.optimizer.state.get(parameter := self.unstepped.pop(), {}).get("step") == 0:
                del self.optimizer.state[parameter]


def list_parameters(
    inners: Sequence[InnerOptimizer],
    names: Mapping[Tensor, Sequence[str]],
    weight_for: Callable[[Tensor], Weight] = lambda parameter: weight_of(parameter) or Weight(parameter),
) -> None:
    """Give each optimizer the parameters that its groups hold now, with their names and weights."""
    others = map(outside, count())
    for inner in inners:
        inner.parameters = inner.listed()
        inner.names = [names[parameter][0] if parameter in names else next(others) for parameter in inner.parameters]
        inner.weights = list(map(weight_for, inner.parameters))


def check_disjoint(listed: Sequence[Sequence[Tensor]], names: Mapping[Tensor, Sequence[str]]) -> None:
    seen: set[Tensor] = set()
    for parameters in listed:
        for parameter in seen.intersection(parameters):
            name = names.get(parameter, ["a parameter"])[0]
            raise ConfigError(f"{show(name)} is in two of the optimizers. Give each parameter to one of them.")
        seen.update(parameters)
