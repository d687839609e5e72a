"""How MXNet's optimizers spell the rules."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import Any

from mpcore import rules
from mpcore.rules._rule import Definition, Rule

Attributes = Mapping[str, Any]

# Where the rule keeps a `product` of momenta for each tensor, Nadam has this one, which every tensor's update advances.
SHARED_PRODUCT = "m_schedule"
NOT_SHARED = (
    "MXNet's Nadam keeps one product of its momenta for all the parameters, and other NAdams one for each, so the run "
    "goes on approximately. The difference fades within the run's first twenty steps or so."
)


@dataclass(frozen=True)
class Dialect:
    definition: Definition
    own: Callable[[Attributes], Mapping[str, Any]]  # The rule's options that are neither the rate nor the decay.
    slots: tuple[str, ...]  # In the order of the optimizer's state, which may stop early or hold None.
    negated: tuple[str, ...] = ()  # MXNet adds its momentum to the weight, and the rules subtract theirs.
    bare: bool = False  # The state is its one slot, not a tuple.
    master_last: bool = False  # Under `multi_precision` it is (state, master), not (master, state).
    has_rate: bool = True  # Or else it ignores its learning rate.

    @property
    def decay(self) -> str | None:
        """The option that MXNet's `wd` stands for."""
        return next((key for key in ("weight_decay", "wd") if key in self.definition.defaults), None)

    def rule(self, attributes: Attributes, lr: Any, wd: Any) -> Rule:
        """The rule that an optimizer with these `attributes` equals, but for any clipping."""
        defaults = self.definition.defaults
        shared = {"lr": lr if self.has_rate else 1.0, self.decay: wd, "clip_gradient": attributes.get("clip_gradient")}
        return Rule(
            self.definition, {**defaults, **self.own(attributes), **{k: shared[k] for k in defaults if k in shared}}
        )


def _momentum(*, nesterov: bool) -> Dialect:
    def own(a: Attributes) -> dict[str, Any]:
        return {"momentum": a["momentum"], "lr_in_momentum": True, "nesterov": nesterov, "decay_after_step": nesterov}

    return Dialect(rules.sgd, own, ("velocity",), ("velocity",), bare=True, master_last=True)


def _moments(a: Attributes) -> dict[str, Any]:
    return {"beta1": a["beta1"], "beta2": a["beta2"], "eps": a["epsilon"]}


def _adam(a: Attributes) -> dict[str, Any]:
    return _moments(a) | {"eps_before_correction": True}


def _lamb(a: Attributes) -> dict[str, Any]:
    bounds = {"min_norm": a["lower_bound"] or None, "max_norm": a["upper_bound"] or None}
    return _moments(a) | bounds | {"bias_correction": bool(a["bias_correction"])}


def _rmsprop(a: Attributes) -> dict[str, Any]:
    centered = {"centered": bool(a["centered"]), "momentum": a["gamma2"] if a["centered"] else 0.0}
    return centered | {"beta2": a["gamma1"], "eps": a["epsilon"], "eps_in_sqrt": True, "lr_in_momentum": True}


def _adagrad(a: Attributes) -> dict[str, Any]:
    return {"eps": a["float_stable_eps"], "eps_in_sqrt": True, "decoupled_decay": True}


def _adamax(a: Attributes) -> dict[str, Any]:
    return {"beta1": a["beta1"], "beta2": a["beta2"], "eps": 0.0}


def _adadelta(a: Attributes) -> dict[str, Any]:
    return {"beta2": a["rho"], "eps": a["epsilon"], "decoupled_decay": True}


def _nadam(a: Attributes) -> dict[str, Any]:
    return _moments(a) | {"momentum_decay": a["schedule_decay"]}


def shared_products(a: Attributes, steps: Iterable[float]) -> list[float]:
    """Nadam's product before each of a step's updates, which have these counts, and then after the last."""
    momenta = (a["beta1"] * (1 - 0.5 * 0.96 ** (step * a["schedule_decay"])) for step in steps)
    return list(map(float, accumulate(momenta, mul, initial=a[SHARED_PRODUCT])))


def shared_product_after(a: Attributes, counts: Iterable[int]) -> float:
    """What Nadam would hold after so many updates of each tensor, for a run that another optimizer began."""
    rule = DIALECTS["Nadam"].rule(a, 0.0, 0.0)
    return float(math.prod(rule.carried_after(steps)["product"] ** n for steps, n in Counter(counts).items()))


# By the name of the class in `mxnet.optimizer`.
DIALECTS = {
    "SGD": _momentum(nesterov=False),
    "NAG": _momentum(nesterov=True),
    "Adam": Dialect(rules.adam, _adam, ("m", "v")),
    "LAMB": Dialect(rules.lamb, _lamb, ("m", "v")),
    "RMSProp": Dialect(rules.rmsprop, _rmsprop, ("v", "m", "velocity"), ("velocity",)),
    "AdaGrad": Dialect(rules.adagrad, _adagrad, ("sum_squares",), bare=True),
    "Adamax": Dialect(rules.adamax, _adamax, ("m", "v")),
    "AdaDelta": Dialect(rules.adadelta, _adadelta, ("v", "v_change"), has_rate=False),
    "Nadam": Dialect(rules.nadam, _nadam, ("m", "v")),
}
