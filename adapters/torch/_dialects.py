"""Which optimizers are known to equal a rule, and how each spells that rule's options and slots."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import optim

from mpcore import rules
from mpcore._errors import listing
from mpcore.rules._rule import Definition, Rule
from mpcore.torch._rule_optimizer import RuleOptimizer

# These choose among PyTorch's implementations, and change no result.
IMPLEMENTATION_KEYS = ("foreach", "fused", "capturable", "differentiable")
_DECOUPLED = "decoupled_weight_decay"


@dataclass(frozen=True)
class Dialect:
    definition: Definition
    same: tuple[str, ...]  # The group's keys that are options of the same name.
    renamed: Mapping[str, str] = field(default_factory=dict)  # The others, each with its option.
    slots: Mapping[str, str] = field(default_factory=dict)  # The state's key for each slot.
    adam: bool = False  # It has `betas`, and a key that turns Adam into AdamW.

    @property
    def keys(self) -> tuple[str, ...]:
        return (*self.same, *self.renamed, *(("betas", _DECOUPLED) if self.adam else ()))

    def rule(self, group: Mapping[str, Any]) -> Rule:
        definition = rules.adamw if self.adam and group.get(_DECOUPLED) else self.definition
        options = definition.defaults | {key: group[key] for key in self.same}
        for key, option in self.renamed.items():
            options[option] = group[key]
        if self.adam:
            options["beta1"], options["beta2"] = group["betas"]
        return Rule(definition, options)

    def group(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The keys of a group that stand for a rule's `options`."""
        pairs = {key: key for key in self.same} | dict(self.renamed)
        group = {key: options[option] for key, option in pairs.items() if option in options}
        return group | ({"betas": (options["beta1"], options["beta2"])} if self.adam else {})

    def lacks(self, group: Mapping[str, Any]) -> list[str]:
        """The keys without which `group` cannot be this optimizer's. Old checkpoints lack newer switches."""
        switches = {key for key, value in self.definition.defaults.items() if isinstance(value, bool)}
        return [key for key in self.keys if key not in group and key not in (*switches, _DECOUPLED)]


_COMMON = ("lr", "weight_decay", "maximize")
_ADAM_SLOTS = {"m": "exp_avg", "v": "exp_avg_sq", "v_max": "max_exp_avg_sq"}
_DIALECTS: dict[type, Dialect] = {
    optim.SGD: Dialect(
        rules.sgd, (*_COMMON, "momentum", "dampening", "nesterov"), slots={"velocity": "momentum_buffer"}
    ),
    optim.Adam: Dialect(rules.adam, (*_COMMON, "eps", "amsgrad"), slots=_ADAM_SLOTS, adam=True),
    optim.AdamW: Dialect(rules.adam, (*_COMMON, "eps", "amsgrad"), slots=_ADAM_SLOTS, adam=True),
    optim.RMSprop: Dialect(
        rules.rmsprop,
        (*_COMMON, "eps", "momentum", "centered"),
        {"alpha": "beta2"},
        {"v": "square_avg", "m": "grad_avg", "velocity": "momentum_buffer"},
    ),
    optim.Adagrad: Dialect(
        rules.adagrad,
        (*_COMMON, "eps", "lr_decay"),
        {"initial_accumulator_value": "initial_sum"},
        {"sum_squares": "sum"},
    ),
}


def dialect_of(optimizer: optim.Optimizer) -> Dialect | None:
    """Only an exact type is trusted: a subclass may have changed the arithmetic."""
    if type(optimizer) is RuleOptimizer:
        definition = optimizer.definition
        return Dialect(definition, tuple(definition.defaults), slots={slot: slot for slot in definition.slots})
    return _DIALECTS.get(type(optimizer))


def obstacle(optimizer: optim.Optimizer, dialect: Dialect | None) -> str | None:
    """Why running the optimizer's rule would not be the same as calling its `step`."""
    name = type(optimizer).__name__
    if dialect is None:
        return f"{name} has no fused rule"
    if unknown := optimizer.defaults.keys() - {*dialect.keys, *IMPLEMENTATION_KEYS}:
        return f"{name} has the unknown options {listing(sorted(unknown))}"
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return f"{name} is differentiable"
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return f"{name} has step hooks of its own; register them on the wrapped optimizer instead"
    if (step := vars(optimizer).get("step")) and not _is_only_scheduled(step, type(optimizer).step):
        return f"the step of this {name} was replaced"
    return None


def _is_only_scheduled(step: Any, original: Any) -> bool:
    """A scheduler wraps `step`, merely to note that it was called."""
    return hasattr(step, "_wrapped_by_lr_sched") and getattr(step, "__wrapped__", None) is original
