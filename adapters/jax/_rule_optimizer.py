"""A rule as an Optax transformation."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from mpcore._encodings import SLOTS
from mpcore._errors import ConfigError, listing, show
from mpcore.jax._axes import OVER_SHARDS, entered_axes
from mpcore.jax._mapping import states_being_mapped
from mpcore.jax._operations import OPERATIONS, Inputs, evaluate_shards
from mpcore.jax._shards import replicated_beside, sharded_like
from mpcore.jax._static import Static, static
from mpcore.jax._tensors import is_inexact, wide_dtype
from mpcore.jax._trees import Tree, arrays, check_shapes, filled, named, paths
from mpcore.kernels import small_slots
from mpcore.rules._graph import Graph, evaluate
from mpcore.rules._rule import Rule, as_rule

DECAY = "weight_decay"
CARRIED = "carried-"  # Before the name of a carried option, in the key of its next value.


class Description(NamedTuple):
    """What a checkpoint says of a rule."""

    name: str
    options: dict[str, Any]
    undecayed: list[str]  # The parameters that a mask exempts.
    scheduled: list[str]  # The options that change from step to step.
    # For each choice of small slots, every slot's encoding in the rule's order, or the words of a refusal.
    encodings: dict[str, dict[str, str] | str] = {}  # noqa: RUF012


class RuleState(NamedTuple):
    count: Array  # type: ignore[assignment]  # Updates applied, under Optax's name for them.
    slots: dict[str, Tree]
    # A record of the numbers that the latest update used, and the `CARRIED` ones, which all tensors share.
    options: dict[str, Array]
    setup: Static  # A `Description` without those numbers.

    @property
    def rule(self) -> Description:
        return Description(*json.loads(self.setup.text))

    def describe(self) -> Description:
        """With its numbers. An abstract state does not know them, and leaves them out."""
        numbers = {key: as_written(x) for key, x in named(self.options).items() if isinstance(x, Array | np.ndarray)}
        known = [(key, x) for key, x in self.rule.options.items() if key in numbers or key not in self.options]
        return self.rule._replace(options={key: numbers.get(key, x) for key, x in known})


def as_written(number: Any) -> float:
    """The shortest decimal that gives this fp32 number, which is 0.999 if the user wrote 0.999."""
    return float(str(np.float32(number)))


def scheduled(rule: Rule) -> list[str]:
    return [key for key, value in rule.options.items() if callable(value)]


def options_at(rule: Rule, count: Any) -> dict[str, Any]:
    """The rule's run-time numbers after `count` updates. Python's stay on the host, in float64."""
    numbers = {}
    for key in rule.trace().options:
        value = rule.options[key]
        value = value(count) if callable(value) else value
        if not isinstance(value, int | float | np.number | np.ndarray | Array) or np.ndim(value):
            raise ConfigError(f"Rule {show(rule.name)}: {key}: expected one number, found {show(value)}.")
        numbers[key] = value.astype(jnp.float32) if isinstance(value, Array) else np.float64(value)
    return numbers


def from_rule(rule: Rule, *, decay_mask: Any = None) -> optax.GradientTransformationExtraArgs:
    """An Optax transformation that runs `rule`, for `wrap` or on its own.

    Args:
        rule: Such as `rules.adamw(lr=1e-3)`. Any of its numbers may be a schedule, which is called as Optax calls
            one: with the number of updates so far.
        decay_mask: Which parameters `weight_decay` applies to: a tree of booleans like the parameters or a prefix
            of them, or a function from the parameters to one.
    """
    rule = as_rule(rule)
    if decay_mask is not None and DECAY not in rule.trace().options:
        raise ConfigError(f"decay_mask: expected a rule with the number {DECAY!r}, found {show(rule)}.")
    optimizer = _RuleOptimizer(rule, decay_mask)
    return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)


@dataclass(frozen=True, eq=False)
class _RuleOptimizer:
    rule: Rule
    decay_mask: Any

    def init(self, params: Tree) -> RuleState:
        for name, weight in arrays(params).items():
            if jnp.issubdtype(weight.dtype, jnp.complexfloating):
                raise ConfigError(
                    f"params: {show(name)}: expected real numbers, for which rules are written, found {weight.dtype}. "
                    "Put the transformation inside `optax.contrib.split_real_and_imaginary`."
                )
        slots = {
            slot: filled(
                params, {k: jnp.full_like(x, self.rule.initial(slot), wide_dtype(x)) for k, x in arrays(params).items()}
            )
            for slot in self.rule.trace().slots
        }
        count = jnp.int32(0)
        options = options_at(self.rule, count)
        options |= {CARRIED + key: options[key] for key in self.rule.trace().carried}
        encodings = {choice: _encodings(self.rule, choice) for choice in SLOTS[1:]}
        state = self._state(count, sharded_like(slots, params), options, self._undecayed(params), encodings)
        for mapped in states_being_mapped(params, RuleState):
            if mapped.rule._replace(undecayed=[], encodings=encodings) == state.rule:
                return state._replace(setup=mapped.setup)
        result: RuleState = replicated_beside(state, params)
        return result

    def update(self, updates: Tree, state: Any, params: Tree = None, **_: Any) -> tuple[Tree, RuleState]:
        trace, gradients = self.rule.trace(), arrays(updates)
        if params is None:
            raise ConfigError(f"params: expected {listing(gradients)}, found None. Call update(grads, state, params).")
        if not isinstance(state, RuleState) or state.slots.keys() != set(trace.slots):
            raise ConfigError(
                f"state: expected that of {show(self.rule.name)}, with the slots {listing(trace.slots)}, found "
                f"{show(state, 80)}. Pass what its `init` made."
            )
        leaves = arrays(params)
        weights = {name: x for name, x in leaves.items() if name in gradients or is_inexact(x)}
        shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
        slots = {slot: named(state.slots[slot]) for slot in trace.slots}
        idle = leaves.keys() - weights.keys()  # Integers, for which Equinox gives no gradient.
        for argument, found in {"grads": gradients, **{f"the slot {k}": x for k, x in slots.items()}}.items():
            check_shapes(argument, {name: x for name, x in found.items() if name not in idle}, shapes, "params")

        options, undecayed = options_at(self.rule, state.count), self._undecayed(params)
        carried = {key: state.options[CARRIED + key] for key in trace.carried}
        count, changes, inputs = optax.safe_increment(state.count), {}, {}
        for name, weight in weights.items():
            if is_inexact(weight):
                numbers = trace.numbers(options | carried | ({DECAY: 0.0} if name in undecayed else {}))
                inputs[name] = _inputs(weight, gradients[name], [x[name] for x in slots.values()], count, numbers)
            else:
                changes[name] = jnp.zeros_like(weight)
        for name, (change, *new) in _outputs(trace.graph, inputs).items():
            changes[name] = change
            for values, value in zip(slots.values(), new, strict=False):
                values[name] = value
            carried = dict(zip(trace.carried, new[len(slots) :], strict=True))
        options |= {CARRIED + key: value for key, value in carried.items()}
        trees = {slot: filled(state.slots[slot], values) for slot, values in slots.items()}
        return filled(updates, changes), self._state(count, trees, options, undecayed, state.rule.encodings)

    def _state(
        self, count: Any, slots: Any, options: Mapping[str, Any], undecayed: set[str], encodings: Any
    ) -> RuleState:
        fixed = {key: None if key in options else value for key, value in self.rule.options.items()}
        record = {key: jnp.array(value, jnp.float32) for key, value in options.items()}
        description = Description(self.rule.name, fixed, sorted(undecayed), scheduled(self.rule), encodings)
        text = json.dumps(
            description if encodings else description[:-1]
        )  # An old pickle has none, and a loop keeps it so.
        return RuleState(count, slots, record, static(text))

    def _undecayed(self, params: Tree) -> set[str]:
        mask = self.decay_mask
        if mask is None or not jax.tree.leaves(params):
            return set()
        if callable(mask) and jax.tree_util.all_leaves([mask]):  # An Equinox module is callable too.
            mask = mask(params)
        flags = dict.fromkeys(arrays(params), mask) if jax.tree_util.all_leaves([mask]) else named(mask)
        undecayed, path_of = set(), paths(params)
        for name in arrays(params):
            prefixes = [*accumulate(name.split("."), "{}.{}".format), *path_of[name][:1]]  # A name omits "params".
            flag = next((flags[key] for key in prefixes if key in flags), None)
            if flag is None or isinstance(flag, jax.core.Tracer) or np.ndim(flag) or flag not in (True, False):
                raise ConfigError(f"decay_mask: {show(name)}: expected True or False, found {show(flag)}.")
            if not flag:
                undecayed.add(name)
        return undecayed


def _encodings(rule: Rule, slots: str) -> dict[str, str] | str:
    try:
        trace = small_slots.encoded(rule, slots)
    except ConfigError as refusal:
        return str(refusal)
    return dict(zip(trace.slots, trace.encodings, strict=True))


def _inputs(weight: Any, gradient: Any, slots: list[Array], count: Any, numbers: list[Any]) -> Inputs:
    elements = [jnp.asarray(x, wide_dtype(weight)) for x in (weight, gradient, *slots)]
    return Inputs(elements, [jnp.float32(count), *(x if isinstance(x, Array) else np.float64(x) for x in numbers)])


def _outputs(graph: Graph, inputs: Mapping[str, Inputs]) -> dict[str, list[Array]]:
    """The change of each weight, its new slots, and the next values of the carried options."""
    axes, results = entered_axes(), {}
    shards = {name: count for name, each in inputs.items() if (count := axes.shards(name, each.elements[0])) > 1}
    with np.errstate(all="ignore"), jax.named_scope(OVER_SHARDS if shards else "rule"):
        together = evaluate_shards(graph, [inputs[k] for k in shards], partial(axes.total, shards=[*shards.values()]))
        outputs = dict(zip(shards, together, strict=True))
        for name, (elements, numbers) in inputs.items():
            weight, found = elements[0], outputs.get(name) or evaluate(graph, OPERATIONS, elements, numbers)
            wide, carried = found[: len(elements) - 1], found[len(elements) - 1 :]
            new, *slots = (x if x.shape == weight.shape else jnp.full_like(weight, x) for x in wide)
            results[name] = [new - jnp.where(jnp.isinf(weight), 0, weight), *slots, *carried]  # A mask may be -inf.
    return results
