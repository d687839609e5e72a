"""Parameters and their optimizer's state, by name, as `save` and `load` both see them."""

from collections.abc import Callable, Mapping
from dataclasses import is_dataclass, replace
from functools import cache
from typing import Any

import jax
import numpy as np
import optax

from mpcore._errors import ConfigError, listing, show
from mpcore.checkpoint import schema
from mpcore.checkpoint.foreign.request import Live, LiveGroup
from mpcore.checkpoint.moving.conventions import HOLDS_RATE, MASKED, UNKNOWN_FAMILY, Target
from mpcore.jax._dialects import Place, places
from mpcore.jax._rule_optimizer import DECAY, Description, RuleState, as_written, options_at, scheduled
from mpcore.jax._state import MixedState, find_mixed, part_of, setup_of
from mpcore.jax._trees import Tree, arrays, is_flax, is_traced, named, paths, replaced
from mpcore.rules._rule import Rule, as_rule

FRAMEWORK = "jax"
BUFFERS = "buffers"  # The key of `extra` under which `load` returns them.


class Run:
    def __init__(self, params: Tree, state: Tree, rule: Rule | None) -> None:
        if is_traced((params, state)):
            raise ConfigError("params: expected arrays with values, found traced ones. Save and load outside `jit`.")
        self.weights = arrays(params)
        if not self.weights or find_mixed(params) is not None:
            raise ConfigError(
                f"params: expected a tree of weights, found {show(params, 80)}. Pass the parameters and the "
                "optimizer's state apart, such as a TrainState's `params` and `opt_state`."
            )
        self.mixed: MixedState | None = None
        self.prefix, path_of = "", paths(params)  # Of the names in `params` of the part that the state is for.
        self.averages: dict[str, Any] = {}
        self.trained, self.copies, self.inner = self.weights, dict[str, Any](), state
        if find_mixed(state) is not None:
            self.prefix, part = part_of(params, state)
            self.mixed, self.inner, self.trained = state, state.inner, self._prefixed(part)
            self.copies, self.averages = self.named(state.copies), self.named(state.averages)
            path_of = self._prefixed(paths(jax.tree.map(lambda _: 0, state.copies, is_leaf=lambda x: x is None)))
        elif state is not None and not _is_optax_state(state):
            setup_of(state)  # Refuses it.
        shapes = {name: tuple(x.shape) for name, x in self.trained.items()}
        self.places = places(self.inner, {name: path for name, path in path_of.items() if name in shapes}, shapes)
        self.slots: dict[str, dict[str, Place]] = {name: {} for name in self.weights}
        for place in self.places:
            if place.name is not None and place.slot:
                self.slots[place.name][place.slot] = place
        self._rule = None if rule is None else as_rule(rule)
        for name in self.trained if self._rule and state is not None else ():
            assert self._rule
            if self.slots[name].keys() != set(expected := self._rule.trace().slots):
                raise ConfigError(
                    f"rule: {show(name)}: expected the slots of {show(self._rule.name)}, {listing(expected)}, found "
                    f"{listing(self.slots[name])}. Pass the rule that the transformation equals, or none."
                )

    def named(self, tree: Tree) -> dict[str, Any]:
        """The leaves of a tree in the state, by their names in the model."""
        return self._prefixed(named(tree))

    def replaced(self, tree: Tree, values: Mapping[str, Any]) -> Tree:
        return replaced(tree, {name.removeprefix(self.prefix): x for name, x in values.items()})

    def _prefixed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {self.prefix + name: x for name, x in values.items()}

    def groups(self, steps: int) -> list[schema.Group]:
        """The parameters that one rule updates alike, after so many `steps`."""
        rules = [x for x in jax.tree.leaves(self.inner, is_leaf=_is_rule) if _is_rule(x)]
        describe: Callable[[int], Description] = cache(lambda key: next(x for x in rules if id(x) == key).describe())
        declared = self._declared(steps)
        members: dict[str, list[str]] = {}
        kinds: dict[str, tuple[str, Description | None]] = {}
        for name in self.trained:
            holders = [place.holder for place in self.slots[name].values() if place.holder]
            optimizer = holders[0].family if holders else UNKNOWN_FAMILY
            if any(holder.lr_in_momentum for holder in holders):
                optimizer += HOLDS_RATE
            node = holders[0].node if holders else self.inner
            rule = describe(id(node)) if _is_rule(node) else declared
            if rule:
                rule = rule._replace(
                    options=rule.options | ({DECAY: 0.0} if name in rule.undecayed else {}), undecayed=[]
                )
            kinds[key := repr((optimizer, rule))] = optimizer, rule
            members.setdefault(key, []).append(name)
        groups = [_group(tuple(members[key]), *kind, steps) for key, kind in kinds.items()]
        if declared and any(map(_is_stateless_mask, jax.tree.leaves(self.inner, is_leaf=_is_stateless_mask))):
            return [replace(group, native=group.native | {MASKED: True}) for group in groups]
        return groups

    def targets(self, steps: int) -> dict[str, Target]:
        """How the step after so many `steps` updates each parameter, for converting another framework's state."""
        declared, targets = self._declared(steps + 1), {}
        owners = {place.name for place in self.places}
        for group in self.groups(steps + 1):
            counts = group.optimizer.startswith("sgd") and any(place.is_count for place in self.places)
            scheduled = group.native.get("scheduled", ["lr"] if counts else [])  # Only a schedule makes SGD count.
            # A state records what a schedule last gave, and only a declared rule has the schedule itself.
            options = {key: x for key, x in group.options.items() if key not in scheduled}
            options |= {key: x for key, x in declared.options.items() if key in scheduled} if declared else {}
            for name in group.names:
                slots = tuple(self.slots[name]) or (("unknown",) if name in owners else ())
                targets[name] = Target(group.optimizer, group.rule, options, slots, scheduled, MASKED in group.native)
        return targets

    def describe(self, buffers: Mapping[str, Any], rename: Mapping[str, str]) -> Live:
        """For the readers of old files."""
        groups = [] if self.inner is None else self.groups(0)
        return Live(
            FRAMEWORK,
            shapes={name: tuple(x.shape) for name, x in {**buffers, **self.weights}.items()},
            buffers=frozenset(buffers.keys() - self.weights.keys()),
            optimizers=(tuple(LiveGroup(g.names, g.optimizer, g.rule) for g in groups),) if groups else (),
            rename=rename,
        )

    def _declared(self, steps: int) -> Description | None:
        if self._rule is None:
            return None
        numbers = options_at(self._rule, np.int32(max(steps - 1, 0)))
        options = {**self._rule.options, **{key: as_written(x) for key, x in numbers.items()}}
        return Description(self._rule.name, options, [], scheduled(self._rule))


def opened(state: Tree) -> tuple[Tree, Any]:
    """The state of the transformation, and the step count of the `nnx.Optimizer` around it, if there is one."""
    return (state.opt_state, jax.tree.leaves(state.step)[0]) if is_flax(state, "Optimizer") else (state, None)


def _is_rule(node: object) -> bool:
    return isinstance(node, RuleState)


def _is_stateless_mask(node: object) -> bool:
    """As that of a weight decay is. It does not show which parameters it leaves out."""
    return isinstance(node, optax.MaskedState) and not any(map(np.ndim, jax.tree.leaves(node)))


def _group(names: tuple[str, ...], optimizer: str, rule: Description | None, steps: int) -> schema.Group:
    if rule is None:
        return schema.Group(names, optimizer, None, {}, None, {})
    lr = rule.options.get("lr")
    last_lr = lr if steps and isinstance(lr, float) else None
    return schema.Group(names, optimizer, rule.name, rule.options, last_lr, {"scheduled": rule.scheduled})


def _is_optax_state(state: object) -> bool:
    """A plain one is a named tuple, a dataclass or a chain. One restored without a target has decayed to neither."""
    if isinstance(state, dict):  # As `named_chain` makes.
        return any(map(_is_optax_state, state.values()))
    return isinstance(state, tuple) or is_dataclass(state)
