"""How torch's optimizers spell the rules."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mpcore import rules
from mpcore.rules._rule import Definition, Rule

# These choose among PyTorch's implementations, and change no result.
IMPLEMENTATION_KEYS = ("foreach", "fused", "capturable", "differentiable")
DECOUPLED = "decoupled_weight_decay"


@dataclass(frozen=True)
class Dialect:
    definition: Definition
    same: tuple[str, ...]  # The group's keys that are options of the same name.
    renamed: Mapping[str, str] = field(default_factory=dict)  # The others, each with its option.
    slots: Mapping[str, str] = field(default_factory=dict)  # The state's key for each slot.
    adam: bool = False  # It has `betas`, and may have a key that decouples the decay.
    carried: Mapping[str, str] = field(default_factory=dict)  # The state's key for each carried option.

    @property
    def keys(self) -> tuple[str, ...]:
        return (*self.same, *self.renamed, *(("betas", DECOUPLED) if self.adam else ()))

    def rule(self, group: Mapping[str, Any]) -> Rule:
        definition = rules.adamw if self.definition is rules.adam and group.get(DECOUPLED) else self.definition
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
        return [key for key in self.keys if key not in group and key not in (*switches, DECOUPLED)]


_COMMON = ("lr", "weight_decay", "maximize")
_MOMENTS = {"m": "exp_avg", "v": "exp_avg_sq"}
_ADAM_SLOTS = _MOMENTS | {"v_max": "max_exp_avg_sq"}
_DECOUPLED = {DECOUPLED: "decoupled_decay"}
# By the name of the class in `torch.optim`.
DIALECTS = {
    "SGD": Dialect(rules.sgd, (*_COMMON, "momentum", "dampening", "nesterov"), slots={"velocity": "momentum_buffer"}),
    "Adam": Dialect(rules.adam, (*_COMMON, "eps", "amsgrad"), slots=_ADAM_SLOTS, adam=True),
    "AdamW": Dialect(rules.adam, (*_COMMON, "eps", "amsgrad"), slots=_ADAM_SLOTS, adam=True),
    "RAdam": Dialect(rules.radam, (*_COMMON, "eps"), _DECOUPLED, _MOMENTS, adam=True),
    "NAdam": Dialect(
        rules.nadam,
        (*_COMMON, "eps", "momentum_decay"),
        _DECOUPLED,
        _MOMENTS,
        adam=True,
        carried={"product": "mu_product"},
    ),
    "Adamax": Dialect(rules.adamax, (*_COMMON, "eps"), slots={"m": "exp_avg", "v": "exp_inf"}, adam=True),
    "Adadelta": Dialect(
        rules.adadelta, (*_COMMON, "eps"), {"rho": "beta2"}, {"v": "square_avg", "v_change": "acc_delta"}
    ),
    "RMSprop": Dialect(
        rules.rmsprop,
        (*_COMMON, "eps", "momentum", "centered"),
        {"alpha": "beta2"},
        {"v": "square_avg", "m": "grad_avg", "velocity": "momentum_buffer"},
    ),
    "Adagrad": Dialect(
        rules.adagrad,
        (*_COMMON, "eps", "lr_decay"),
        {"initial_accumulator_value": "initial_sum"},
        {"sum_squares": "sum"},
    ),
}


def spellings(carried: str) -> set[str]:
    """The keys that a state may have for that option: a rule's own, or an optimizer's."""
    return {dialect.carried.get(carried, carried) for dialect in DIALECTS.values()}
