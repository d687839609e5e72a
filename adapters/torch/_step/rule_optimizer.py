"""A rule as an ordinary PyTorch optimizer. Wrapped, it runs fused; on its own, it runs eagerly."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mpcore._errors import ConfigError, show
from mpcore.rules._graph import Operations, evaluate, operations
from mpcore.rules._rule import Rule, as_rule
from mpcore.rules._symbols import REDUCTIONS
from mpcore.torch._base.device import widest_float
from mpcore.torch._base.norms import power_sums
from mpcore.torch._base.shards import local, pieces, placed_as, ranks_of
from mpcore.torch._base.tensors import HALF, widened


def _power_sum(order: int, x: Tensor) -> Tensor:
    return torch.tensor(power_sums([x], order)[0], dtype=torch.float64, device="cpu")


def _power(a: Tensor, b: Tensor) -> Tensor:
    result: Tensor = _TORCH["pow"](a, b) if a.is_cpu and b.is_cpu else (a.to(b.device) if a.is_cpu else a) ** b
    return result


_TORCH = operations(torch, Tensor.to)
# On such a device a rule's scalars, which are float64, stay on the host.
_WITHOUT_FLOAT64: Operations = {
    **_TORCH, "pow": _power, "sum_abs": partial(_power_sum, 1), "sum_squares": partial(_power_sum, 2)
}  # fmt: skip


def from_rule(rule: Rule, params_or_groups: Iterable[Any]) -> torch.optim.Optimizer:
    """A PyTorch optimizer that applies a rule.

    Args:
        rule: A rule with its options, such as `rules.lamb(lr=1e-3)`.
        params_or_groups: As for any torch optimizer. The rule's options are the keys of the groups, so a group or a
            scheduler may change any of them.
    """
    return RuleOptimizer(as_rule(rule), params_or_groups)


def _operations(parameter: Tensor) -> Operations:
    """On a shard, norms are those of the whole parameter."""
    own = _TORCH if widest_float(parameter.device) is torch.float64 else _WITHOUT_FLOAT64
    if pieces(parameter) == 1 or not (ranks := ranks_of([parameter])):
        return own

    def reduction(kind: str, x: Tensor) -> Tensor:
        total: Tensor = own[kind](x) * (pieces(parameter) / ranks.size)
        ranks.reduce(total)
        return total

    return {**own, **{kind: partial(reduction, kind) for kind in REDUCTIONS}}


def _scalar(number: Any) -> Tensor:
    if isinstance(number, Tensor) and widest_float(number.device) is torch.float64:
        return number.double()
    return torch.tensor(float(number), dtype=torch.float64, device="cpu")


class RuleOptimizer(torch.optim.Optimizer):
    def __init__(self, rule: Rule, params: Iterable[Any]) -> None:
        self.definition = rule.definition
        super().__init__(params, dict(rule.options))

    def rule(self, group: Mapping[str, Any]) -> Rule:
        return Rule(self.definition, {key: group[key] for key in self.definition.defaults})

    def obstacle(self) -> str | None:
        """Why the kernels cannot run its rule as it is now."""
        return None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):  # Anything else gets PyTorch's own error.
            options = self.rule(self.defaults | param_group).options
            for key, value in self.definition(**options).options.items():
                if callable(value):
                    raise ConfigError(f"{key}: expected a number, found {show(value)}. Use a torch scheduler.")
            if "betas" in param_group and "beta1" in options:
                raise ConfigError("betas: a rule's group takes `beta1` and `beta2` in its place.")
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                rule = self.rule(group)
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._update(rule, parameter, widened(local(placed_as(parameter, parameter.grad))).to_dense())
        return loss

    def _update(self, rule: Rule, parameter: Tensor, gradient: Tensor) -> None:
        trace, state = rule.trace(), self.state[parameter]
        weight = widened(parameter)
        state["step"] = state.get("step", torch.zeros((), dtype=torch.float32)) + 1
        for slot in trace.slots:
            if slot not in state:
                state[slot] = torch.full_like(weight, rule.initial(slot))
        carried = {x: state.setdefault(x, torch.tensor(rule.options[x], dtype=torch.float32)) for x in trace.carried}
        slots = [local(state[slot]) for slot in trace.slots]
        numbers = state["step"], *trace.numbers({**rule.options, **carried})
        inputs, targets = [local(weight), gradient, *slots], [local(parameter), *slots, *carried.values()]
        outputs = evaluate(trace.graph, _operations(parameter), inputs, list(map(_scalar, numbers)))
        # An output may be an input, passed on as it is, which an earlier copy would overwrite.
        outputs = [x.clone() if any(x is given for given in inputs) else x for x in outputs]
        for target, output in zip(targets, outputs, strict=True):
            target.copy_(output)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        indices = (index for group in state_dict["param_groups"] for index in group["params"])
        for index, parameter in zip(indices, (p for g in self.param_groups for p in g["params"]), strict=True):
            if parameter.dtype in HALF:  # PyTorch has just rounded the slots to the parameter's dtype.
                for slot, value in state_dict["state"].get(index, {}).items():
                    if slot in (*self.definition.slots, *self.definition.carried):
                        self.state[parameter][slot] = value.to(parameter.device, torch.float32)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"definition": self.definition}
