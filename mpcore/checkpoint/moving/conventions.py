"""Optimizer state from another framework, in the terms of the live optimizer, and what differs between the two."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mpcore import rules
from mpcore._errors import CheckpointError, listing, show, warn
from mpcore.checkpoint.moving.differences import Differences, warn_of_left_out
from mpcore.checkpoint.schema import Group, Optimizer, State
from mpcore.checkpoint.tensor import Stored, zeros
from mpcore.dialects.mxnet_optimizers import NOT_SHARED
from mpcore.rules._rule import Definition, Rule

# Optax has no classes and hides its options. A JAX group without a rule has only a family, from its state's type.
UNKNOWN_FAMILY = "optax"
HOLDS_RATE = " with the learning rate in its momentum"  # Follows the family.
MASKED = "masked"  # A key of a JAX group's `native`: its rule's weight decay has a mask in Optax.
_FAMILIES = {
    "adam": ("adam", "adamw", "lamb", "radam", "nadam", "adamax"),
    "sgd": ("sgd", "lars"),
    UNKNOWN_FAMILY: ("sgd",),
}
# PyTorch's optimizers that are no rule, but keep the same state as a family of Optax's: that family, and the slots.
_TWINS = {"Muon": ("muon", ("momentum_buffer",))}
_OPTAX: dict[str, dict[str, Any]] = {  # The conventions of its optimizers, by default.
    "sgd": {"dampening": 0.0, "decay_after_step": False, "maximize": False},
    "adam": {"eps_before_correction": False, "maximize": False},
    "adamw": {"eps_before_correction": False, "maximize": False},
    "radam": {"eps_before_correction": False, "maximize": False},
    "nadam": {"momentum_decay": None, "maximize": False},
    "adamax": {"maximize": False},
    "adadelta": {"decoupled_decay": False, "maximize": False},
    "lamb": {"bias_correction": True, "min_norm": None, "max_norm": None},
    "rmsprop": {"eps_in_sqrt": True, "maximize": False},
    "adagrad": {"eps_in_sqrt": True, "lr_decay": 0.0, "decoupled_decay": False, "maximize": False},
}
_ABOUT_DECAY = ("decay_after_step", "decoupled_decay")
_WEIGHTS_ALONE = "or load without an optimizer to take the weights alone."


@dataclass(frozen=True, eq=False)
class Target:
    """How a live optimizer updates some parameters."""

    optimizer: str  # As in a `Group`.
    rule: str | None
    options: Mapping[str, Any]  # For the next step. A number that is not known is left out.
    slots: tuple[str, ...]
    scheduled: Collection[str] = ()  # The options that a schedule sets, which are not compared.
    is_masked: bool = False  # Its weight decay leaves some parameters out.

    @classmethod
    def of(cls, optimizer: str, rule: Rule | None, scheduled: Collection[str] = ()) -> "Target":
        if rule is None:
            return cls(optimizer, None, {}, _TWINS[optimizer][1] if optimizer in _TWINS else ())
        options = {key: float(x) if hasattr(x, "shape") else x for key, x in rule.options.items()}
        return cls(optimizer, rule.name, options, Rule(rule.definition, options).trace().slots, scheduled)


def check_parameters(missing: Collection[str], unused: Collection[str], *, strict: bool) -> None:
    if strict and (missing or unused):
        raise CheckpointError(
            f"the optimizer's parameters do not match. Expected but not saved with it: {listing(missing)}. "
            f"Found but not in it: {listing(unused)}. Pass strict=False to load those that match."
        )
    warn_of_left_out("optimizer state", missing, unused)


def warn_of_lookalikes(converted: Optimizer, targets: Mapping[str, Target]) -> None:
    """For a live transformation with Adam's state, which several of Optax's optimizers keep."""
    unknown = {name for name, x in targets.items() if not x.rule and x.optimizer == "adam" and name in converted.state}
    if found := {x.rule or x.optimizer for x in converted.groups if not unknown.isdisjoint(x.names)}:
        warn(
            f"Optax does not show its optimizer, so the live one is taken to be {listing(sorted(found))}, as saved. "
            "Adam, AdamW, Adamax, LAMB, NAdam, RAdam and Yogi look alike. Pass rule= to have that checked."
        )


def convert(
    saved: Optimizer,
    frameworks: tuple[str, str],
    targets: Mapping[str, Target],
    *,
    frozen: Collection[str] = (),
    strict: bool = True,
) -> Optimizer:
    """`saved`, which has live names, with the slots that `targets` keep and with every step count.

    Parameters that are `frozen` need no state. The result has no state for those that are to start afresh.
    """
    group_of = {name: group for group in saved.groups for name in group.names}
    if frameworks[0] == "jax" and any(state.slots for state in saved.state.values()):
        masked = {name for name, state in saved.state.items() if not state.slots and not state.native}
        group_of = {name: x for name, x in group_of.items() if name not in masked or x.rule}
    missing = [name for name, x in targets.items() if x.slots and name not in group_of and name not in frozen]
    unused = [name for name, x in saved.state.items() if x.slots and name not in targets and name not in frozen]
    check_parameters(missing, unused, strict=strict)
    done = steps(saved)
    report, states = Differences(), {}
    outside_jax = targets.values() if frameworks[0] == "jax" else saved.groups
    may_be_masked = "jax" in frameworks and any(side.options.get("weight_decay") for side in outside_jax)
    for name, target in targets.items():
        state = saved.state.get(name, State(None, {}))
        if name in group_of and (state.slots or name not in frozen):
            pair = _Pair(name, group_of[name], state, target, frameworks)
            pair.compare(report, may_be_masked=may_be_masked)
            if state.slots or not target.slots:
                # PyTorch's own SGD counts nothing, but its first step differs from the others.
                step = max(done, int(bool(state.slots))) if state.step is None else state.step
                states[name] = State(step, pair.slots(report))
            if target.scheduled and state.slots and state.step is None and not done:
                report.remarks["The saved optimizer counted no steps, so the live schedule starts over."] = None
    report.add_leftovers(saved, frameworks[0])
    report.warn(frameworks[0])
    progress = saved.progress._replace(scaler=saved.progress.scaler._replace(steps=done))
    return replace(saved, progress=progress, state=states)


def steps(saved: Optimizer) -> int:
    """The updates so far. A plain optimizer has no scaler to count them."""
    return int(max([saved.progress.scaler.steps, *(state.step or 0 for state in saved.state.values())]))


class _Pair:
    """One parameter's saved optimizer and its live one. Making it refuses two algorithms that differ."""

    def __init__(self, name: str, group: Group, state: State, target: Target, frameworks: tuple[str, str]) -> None:
        self._group, self._target, self._frameworks, self._slots = group, target, frameworks, state.slots
        self._name = name
        theirs = _candidates(group, frameworks[0], has_state=bool(state.slots or state.native))
        ours = _candidates(target, frameworks[1], has_state=bool(target.slots))
        if not theirs and target.rule == group.optimizer.lower() and len(state.slots) == len(target.slots):
            # A user's MXNet class, which numbers its slots, is now written as a rule of its name.
            numbered = all(slot.startswith("state") for slot in state.slots)
            theirs = ours if numbered and builtin(target.rule) is None else ()
            self._slots = dict(zip(target.slots, state.slots.values(), strict=True))
        shared = [(rule, rule) for rule in theirs if rule in ours]
        shared += [(a, b) for a in theirs for b in ours if {a, b} == {"adam", "adamw"}]
        definition = builtin(shared[0][0]) if shared else None
        allowed = definition.slots if definition else target.slots
        changed = not definition and self._slots and {*self._slots} != {*target.slots}
        if not shared or changed or not {*self._slots, *target.slots} <= {*allowed}:
            raise self._refusal(theirs, ours)
        self._rules = shared[0]
        self._saved = known_options(group, frameworks[0], self._rules[0])
        self._live = known_options(target, frameworks[1], self._rules[1])

    def _refusal(self, theirs: tuple[str, ...], ours: tuple[str, ...]) -> CheckpointError:
        group, target = self._group, self._target
        saved, live = (show(side.rule or side.optimizer) for side in (group, target))
        found = f"found that of {saved}, with the slots {listing(self._slots)}"
        if theirs:
            known = "" if ours else ", whose rule is not known"
            return CheckpointError(
                f"{show(self._name)}: expected the state of {live}, the live optimizer{known}, {found}. Build the "
                f"saved optimizer, such as from_rule({_typed(theirs[0], group.options)}), {_WEIGHTS_ALONE}"
            )
        rule, slots = (ours[0], ",".join(target.slots)) if ours and target.slots else ("lamb", "m,v")
        into = "" if ours else f" into `from_rule` of that rule, since the rule of the live {live} is not known either"
        return CheckpointError(
            f"{show(self._name)}: expected state whose rule the file names, {found}. Only state whose rule is known "
            "moves between frameworks. Name the rule, and which saved slot is which, as in "
            f"`mpcore convert FILE --optimizer {rule} --slots {slots}`. Then load that file{into}, {_WEIGHTS_ALONE}"
        )

    def compare(self, report: Differences, *, may_be_masked: bool) -> None:
        """`may_be_masked` says that the side outside JAX decays other parameters, as a mask in Optax would."""
        saved, live, slots, before = self._saved, self._live, {*self._target.slots}, len(report.arithmetic)
        decays = bool(saved.get("weight_decay") or live.get("weight_decay"))
        has_momentum = "velocity" in self._slots and "velocity" in slots
        if self._rules[0] != self._rules[1] and decays:
            report.add_option("decoupled_decay", *(rule == "adamw" for rule in self._rules))
        for key, value in saved.items():
            if key not in live or key in self._target.scheduled or key == "initial_sum" or _equal(value, live[key]):
                continue
            if (key in _ABOUT_DECAY and not decays) or (key == "lr_in_momentum" and not has_momentum):
                continue
            if key == "weight_decay" and may_be_masked and not (live if self._frameworks[0] == "jax" else saved)[key]:
                report.undecayed += [] if self._target.is_masked or MASKED in self._group.native else [self._name]
            elif isinstance(value, bool | str) or self._is_optax:
                report.add_option(key, value, live[key])
            else:
                report.numbers[f"{key}={show(value)} (now {show(live[key])})"] = None
        if dropped := self._slots.keys() - slots:
            report.arithmetic[f"the saved slots {listing(sorted(dropped))} are not used"] = None
        if self._slots and (added := slots - self._slots.keys()):
            report.arithmetic[f"the slots {listing(sorted(added))} were not saved, and start from 0"] = None
        if "v_max" in self._slots and self._is_optax:
            report.arithmetic["Optax's AMSGrad keeps the maximum of the corrected v, and others that of v"] = None
        if self._slots and (self._group.optimizer == "Nadam") != (self._target.optimizer == "Nadam"):
            report.remarks[NOT_SHARED] = None
        if len(report.arithmetic) > before and not report.exact:
            report.exact = _typed(self._rules[0], saved, partly=not self._group.rule)
        if self._frameworks[0] == "jax" and not self._group.rule and self._slots:
            report.remarks[
                f"Optax does not show its optimizer, so this state is taken to be that of {show(self._rules[0])}, "
                "and no hyperparameter is compared. Pass rule= to mpcore.jax.save to have that checked."
            ] = None

    @property
    def _is_optax(self) -> bool:
        """Whether either side is a transformation of which no rule is known."""
        return ("jax", None) in zip(self._frameworks, (self._group.rule, self._target.rule), strict=True)

    def slots(self, report: Differences) -> dict[str, Stored]:
        slots = {}
        for slot in self._target.slots:
            stored = self._slots.get(slot)
            factor = self._velocity_factor(report) if slot == "velocity" and stored else 1.0
            slots[slot] = _scaled(stored, factor) if stored else zeros(next(iter(self._slots.values())).shape)
        return slots

    def _velocity_factor(self, report: Differences) -> float:
        """A momentum gives up the rate of its last step, or takes on that of its next."""
        held, holds = (bool(options.get("lr_in_momentum")) for options in (self._saved, self._live))
        for side, has in ((self._group, held), (self._target, holds)):
            # Only Optax's `trace` can be at odds with its rule, as its place in the chain is all that shows.
            if self._rules[0] == "sgd" and side.options.get("lr_in_momentum", False) != has:
                report.remarks[
                    "Optax's `trace` is taken to hold the learning rate if it ends a chain, and only then. "
                    f"So this one {'does' if has else 'does not'}: if that is wrong, reorder or flatten the chain."
                ] = None
        if held == holds or self._rules[0] not in ("sgd", "rmsprop"):
            return 1.0
        last, saved, live = self._group.last_lr, self._saved.get("lr"), self._live.get("lr")
        if holds:
            return float(next((rate for rate in (live, saved, last) if rate is not None), 1.0))
        if not (rate := last or saved) and (rate := live):
            remark = f"The saved momentum holds a learning rate that the file lacks. It is taken to be {rate:g}."
            report.remarks[remark] = None
        return 1 / float(rate) if rate else 0.0


def _candidates(side: Group | Target, framework: str, *, has_state: bool) -> tuple[str, ...]:
    """The rules that an optimizer may equal."""
    family = side.optimizer.removesuffix(HOLDS_RATE)
    if not side.rule and family in _TWINS:
        return _TWINS[family][:1]
    if side.rule or framework != "jax" or (family == UNKNOWN_FAMILY and has_state):
        return (side.rule,) if side.rule else ()
    return ("sgd",) if side.optimizer == "sgd" else _FAMILIES.get(family, (family,))


def known_options(side: Group | Target, framework: str, rule: str) -> dict[str, Any]:
    """What is known of an optimizer's options. In JAX the state's structure shows what a momentum holds."""
    options = dict(side.options if side.rule else _OPTAX.get(rule, {}))
    if framework == "jax" and rule in ("sgd", "rmsprop"):
        options["lr_in_momentum"] = side.optimizer.endswith(HOLDS_RATE)
    return options


def without_rate(saved: Optimizer, framework: str) -> Optimizer:
    """`saved` with the learning rate divided out of each momentum that holds a known one."""
    states = dict(saved.state)
    for group in saved.groups:
        options = known_options(group, framework, group.rule or group.optimizer.removesuffix(HOLDS_RATE))
        if options.get("lr_in_momentum") and isinstance(rate := group.last_lr or options.get("lr"), float) and rate:
            for name in (name for name in group.names if name in states and "velocity" in states[name].slots):
                slots = states[name].slots
                states[name] = replace(states[name], slots=slots | {"velocity": _scaled(slots["velocity"], 1 / rate)})
    return replace(saved, state=states)


def builtin(name: str | None) -> Definition | None:
    found = getattr(rules, name or "", None)
    return found if isinstance(found, Definition) else None


def _typed(name: str, options: Mapping[str, Any], *, partly: bool = False) -> str:
    """A rule as its user would write it."""
    definition = builtin(name)
    defaults = definition.defaults if definition else {}
    given = [f"{key}={x!r}" for key, x in options.items() if key == "lr" or key not in defaults or x != defaults[key]]
    return show(f"{'rules.' if definition else ''}{name}({', '.join(given + ['...'] * partly)})", 1000)[1:-1]


def _equal(a: Any, b: Any) -> bool:
    """JAX keeps its numbers in fp32."""
    return math.isclose(a, b, rel_tol=1e-6) if all(isinstance(x, int | float) for x in (a, b)) else bool(a == b)


def _scaled(stored: Stored, factor: float) -> Stored:
    """In at least fp32, and rounded once."""
    if factor == 1 and stored.dtype not in ("F16", "BF16"):
        return stored
    tag, dtype = ("F64", np.float64) if stored.dtype == "F64" else ("F32", np.float32)

    def fetch() -> Any:
        return np.multiply(stored.numpy(), factor, out=np.empty(stored.shape, dtype), dtype=np.float64)

    return Stored(tag, stored.shape, fetch)
