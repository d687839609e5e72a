"""A policy's `slots` for a transformation, which goes on seeing its own state in fp32."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from mpcore import _encodings
from mpcore._encodings import BLOCK, LARGEST_FP32
from mpcore._errors import ConfigError, show
from mpcore._rounding import name_key
from mpcore.jax import _codes
from mpcore.jax._axes import Axes, varying_axes, whole_size
from mpcore.jax._codes import Small
from mpcore.jax._dialects import dialect_of
from mpcore.jax._rule_optimizer import RuleState
from mpcore.jax._trees import Tree, filled, named, walk
from mpcore.kernels.small_slots import refusal

_UNSIGNED = ("v", "v_max", "v_change", "sum_squares")  # Among the slots of Optax's states.
# Optax's states that have no slots of their own, though they may hold another state.
_WITHOUT_SLOTS = (
    "MaskedState", "PartitionState", "MultiTransformState", "InjectHyperparamsState", "InjectStatefulHyperparamsState",
    "ScaleByScheduleState", "ReduceLROnPlateauState", "AddNoiseState", "ZeroNansState", "ApplyIfFiniteState",
    "ConditionallyMaskState", "ConditionallyTransformState", "SplitRealAndImaginaryState", "WeightDecaySchedule",
)  # fmt: skip


def check(tx: optax.GradientTransformation, slots: str) -> None:
    """Refuse at `wrap` what the types in the state show, if `tx` can make one without weights."""
    state = None
    with suppress(Exception):  # A mask may need them, and then `init` tells.
        state = jax.eval_shape(tx.init, {})
    shrunk(state, slots)


def shrunk(state: Tree, slots: str) -> Tree:
    """A `state` that comes straight from `init`, with small slots."""

    def slot(tree: Tree, encoding: str) -> Tree:
        values = named(tree)
        for name, x in values.items():
            if whole_size(x) > LARGEST_FP32:
                if not jnp.issubdtype(x.dtype, jnp.floating) or x.dtype.itemsize > 4:
                    raise refusal(slots, f"the slots of {show(name)} are {x.dtype}")
                # Without the barrier XLA would work the codes out as it compiles, slowly.
                values[name] = _codes.encoded(x * lax.optimization_barrier(jnp.float32(1)), encoding)
        return _codes.parted(filled(tree, values), encoding)

    def holder(node: Any) -> Any:
        encodings = _encodings_of(node, slots)
        return _with_slots(node, {key: slot(tree, encodings[key]) for key, tree in _slots_in(node).items()})

    return _each_holder(holder, state, slots)


def decoded(state: Tree) -> Tree:
    """As the transformation knows it."""
    old = _codes.joined(state)
    for path, x in walk(old):
        if isinstance(x, Small) and x.tops is not None and x.tops.shape != _codes.tops_shape(x.shape):
            raise _split_blocks(".".join(path), x)
    return jax.tree.map(lambda x: _codes.decoded(x) if isinstance(x, Small) else x, old)


def encoded(new: Tree, state: Tree, step: Array, axes: Axes, after: Mapping[str, Array], applies: Array) -> Tree:
    """`new` in the form of `state`. A slot that a skip left alone gets its bytes back, at any phase.

    `step` is for a state that has no count of its own. `after` has what each weight's step made of the old slots.
    """
    holders, structure = jax.tree.flatten(new, is_leaf=_is_holder)
    olds, waits = jax.tree.leaves(_codes.joined(state), is_leaf=_is_holder), _waits(after, applies)
    slots = {
        (index, key): named(tree)
        for index, node in enumerate(holders)
        for key, tree in (_slots_in(node) if _is_holder(node) else {}).items()
    }
    jobs = defaultdict[str, list[_Job]](list)
    for (index, key), values in slots.items():
        count = holders[index].count if "count" in holders[index]._fields else step
        for name, x in named(_slots_in(olds[index])[key]).items():
            if isinstance(x, Small):
                if x.tops is not None and x.codes.size % BLOCK and axes.shards(name, x.codes) > 1:
                    raise _split_blocks(name, x)
                first, start = _encodings.first_phase(name_key(name)), axes.start(name, x.codes).view(jnp.int32)
                phase = _encodings.phases(first, len(jobs[name]), jnp.int32(count) * waits.get(name, 1), start)
                jobs[name].append(_Job(values, x, phase))
    _encode_in_turn(jobs, applies)
    for index in {index for index, _ in slots}:
        trees = {key: filled(tree, slots[index, key]) for key, tree in _slots_in(holders[index]).items()}
        holders[index] = _with_slots(holders[index], trees)
    return _codes.parted_like(state, jax.tree.unflatten(structure, holders))


class _Job(NamedTuple):
    values: dict[str, Any]  # One slot, by the names of the weights.
    old: Small
    phase: Array


def _encode_in_turn(jobs: Mapping[str, list[_Job]], applies: Array) -> None:
    """Each weight's 8-bit slots wait for those of the last, or a GPU would hold the halfway form of all at once."""
    done: dict[Hashable, list[Array]] = {}  # Under `shard_map`, a barrier would make replicas vary as shards do.
    for name, slots in jobs.items():
        phases, axes = [job.phase for job in slots], varying_axes(slots[0].values[name])
        if done.get(axes):
            phases, _ = lax.optimization_barrier((phases, done[axes]))
        for job, phase in zip(slots, phases, strict=True):
            new = _codes.encoded(job.values[name], job.old.encoding, phase)
            if new.tops is not None and not jax.typeof(new.codes).sharding.mesh.empty:
                # Blocks that straddle shards are gathered. This link to the old codes has XLA shard the new ones again.
                new = replace(new, codes=jnp.where(applies, new.codes, job.old.codes))
            job.values[name] = new
        done[axes] = [job.values[name].codes for job in slots if job.old.encoding != "bf16"]


def _waits(after: Mapping[str, Array], applies: Array) -> dict[str, Array]:
    """Ones, if the step `applies`. On a CPU each needs its array, or XLA would copy the slots that it overwrites."""
    whole = {name: x for name, x in after.items() if jax.typeof(x).sharding.mesh.empty}
    ones: dict[str, Array] = lax.platform_dependent(
        cpu=lambda: {k: jnp.where(x[(0,) * x.ndim] > 0, jnp.int32(applies), 1) for k, x in whole.items()},
        default=lambda: dict.fromkeys(whole, jnp.int32(1)),
    )
    return ones


def _split_blocks(name: str, slot: Small) -> ConfigError:
    return ConfigError(
        f"state: {show(name)}: expected 8-bit codes in whole blocks of {BLOCK}, each with its top, found codes of "
        f"shape {slot.shape} and tops of shape {slot.tops.shape}. Under `shard_map`, give both the spec of their "
        f"weight, and leave each shard a last axis that is a multiple of {BLOCK}. Or shard under `jit`."
    )


def _is_holder(node: object) -> bool:
    return isinstance(node, RuleState) or dialect_of(node) is not None


def _slots_in(holder: Any) -> dict[str, Tree]:
    """In the order of the rule's trace, which a tree's dict forgets."""
    if dialect := dialect_of(holder):
        return {field: getattr(holder, field) for field in dialect[1] if field in holder._fields}
    return {slot: holder.slots[slot] for slot in holder.rule.encodings["bf16"]}


def _with_slots(holder: Any, trees: Mapping[str, Tree]) -> Any:
    return holder._replace(slots=dict(trees)) if isinstance(holder, RuleState) else holder._replace(**trees)


def _encodings_of(holder: Any, slots: str) -> dict[str, str]:
    if dialect := dialect_of(holder):
        names = {field: dialect[1][field] for field in _slots_in(holder)}
        if dialect[0] == "rmsprop" and "m" in names.values():
            raise refusal(slots, "centered RMSprop divides by a difference of its slots, which rounding would upset")
        windows = {field: "unsigned" if name in _UNSIGNED else "signed" for field, name in names.items()}
        return windows if slots == "8bit" else dict.fromkeys(windows, slots)
    found: dict[str, str] | str = holder.rule.encodings[slots]
    if isinstance(found, str):
        raise ConfigError(found)
    return found


def _each_holder(function: Callable[[Any], Any], node: Any, slots: str) -> Any:
    """`node` with `function` of each state in it that has slots. One that is not known may have them too."""
    kind = type(node)
    if _is_holder(node):
        return function(node)
    if isinstance(node, dict) or kind in (tuple, list):
        return jax.tree.map(lambda x: _each_holder(function, x, slots), node, is_leaf=lambda x: x is not node)
    if kind.__module__.startswith("optax.") and kind.__name__ in _WITHOUT_SLOTS:
        inner = [field for field in node._fields if field.startswith("inner_state")]
        return node._replace(**{field: _each_holder(function, getattr(node, field), slots) for field in inner})
    if node is None or (isinstance(node, tuple) and not node):
        return node
    what = "a bare array in the state" if hasattr(node, "dtype") else f"the state {show(kind.__name__)}"
    instead = "`accumulate`" if isinstance(node, optax.MultiStepsState) else "`from_rule`"
    raise refusal(slots, f"mpcore does not know what {what} holds, and only {instead} could take its place")
