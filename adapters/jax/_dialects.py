"""Where each leaf of an Optax state belongs in a checkpoint.

Optax hides its hyperparameters in closures, but the types of its states tell which slots they hold.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import optax

from mpcore.jax._codes import joined
from mpcore.jax._rule_optimizer import CARRIED, RuleState
from mpcore.jax._trees import Path, Tree, spelled, walk

_ADAM = {"mu": "m", "nu": "v", "nu_max": "v_max"}
# By name, since Optax does not export them all. Each has the family of rules that it belongs to, and its slots.
_DIALECTS = {
    "ScaleByAdamState": ("adam", _ADAM),
    "ScaleByAmsgradState": ("adam", _ADAM),
    "ScaleByLionState": ("lion", _ADAM),
    "ScaleByRmsState": ("rmsprop", _ADAM),
    "ScaleByRmsWithCountState": ("rmsprop", _ADAM),
    "ScaleByRStdDevState": ("rmsprop", _ADAM),
    "ScaleByRStdDevWithCountState": ("rmsprop", _ADAM),
    "ScaleByRssState": ("adagrad", {"sum_of_squares": "sum_squares"}),
    "TraceState": ("sgd", {"trace": "velocity"}),
    "ScaleByAdaDeltaState": ("adadelta", {"e_g": "v", "e_x": "v_change"}),
    "ScaleByAdemamixState": ("ademamix", {"m1": "m", "nu": "v", "m2": "m_slow"}),
    "MuonState": ("muon", {"mu": "momentum_buffer"}),
}
_FAMILIES = dict.fromkeys(("adamw", "lamb", "radam", "nadam", "adamax"), "adam") | {"lars": "sgd"}


def dialect_of(node: object) -> tuple[str, dict[str, str]] | None:
    """For one of Optax's states, its family and the slot that each field is."""
    return _DIALECTS.get(type(node).__name__) if type(node).__module__.startswith("optax.") else None


class Holder(NamedTuple):
    """A known state, such as Adam's."""

    family: str
    node: Any
    lr_in_momentum: bool = False


class Place(NamedTuple):
    """What one leaf of a state is."""

    leaf: Any  # An array, or a `Small` slot.
    key: str  # Its path, without the parameter's.
    name: str | None  # The parameter that it belongs to.
    slot: str | None = None  # Its canonical name.
    holder: Holder | None = None
    is_count: bool = False  # It equals the number of updates, so it can be made up where a checkpoint lacks it.
    is_record: bool = False  # It has no effect on any step.
    role: str | None = None  # The slot that it is to its own state, even if an earlier state has that name.
    carried_by: RuleState | None = None  # For a carried option, which can be worked out where a checkpoint lacks it.

    @property
    def is_optional(self) -> bool:
        return self.is_count or self.is_record or self.carried_by is not None

    @property
    def negated(self) -> bool:
        """Optax's momentum, where it holds the learning rate, holds its minus sign too. A rule's does not."""
        return bool(
            self.slot and self.holder and self.holder.lr_in_momentum and not isinstance(self.holder.node, RuleState)
        )


def places(state: Tree, params: Mapping[str, Path], shapes: Mapping[str, tuple[int, ...]]) -> list[Place]:
    """A place for every leaf, in JAX's order. Where two states of a chain have one slot, the first gets the name."""
    names, found, taken = {path: name for name, path in params.items()}, [], set()
    fields, leaves = dict(_fields(state, ())), list(walk(joined(state)))
    # A parameter may be called "mu" or "b1" too. A leaf is one's only in a subtree where every leaf is some one's.
    mixed = {path[:cut] for path, _ in leaves for cut in range(len(path)) if path[cut:] not in names}
    for path, leaf in leaves:
        known = [cut for cut in range(len(path) + 1) if path[:cut] in fields]
        cut = min(known or [cut for cut in range(len(path) + 1) if path[:cut] not in mixed])
        name, (role, holder) = names.get(path[cut:]), fields.get(path[:cut], ("", None))
        fits = name is not None and getattr(leaf, "shape", None) == shapes[name]
        if holder and role == CARRIED:
            found.append(Place(leaf, ".".join(path), None, carried_by=holder.node))
        elif name is None or (role and holder is None) or (cut == len(path) and not fits):
            is_count, is_record = (holder is None and role == each for each in ("count", "record"))
            found.append(Place(leaf, ".".join(path), None, is_count=is_count, is_record=is_record))
        elif holder and fits and (name, role) not in taken:
            taken.add((name, role))
            found.append(Place(leaf, ".".join(path[:cut]), name, role, holder, role=role))
        else:
            found.append(Place(leaf, ".".join(path[:cut]), name, role=role or None))
    return found


def _fields(node: Any, path: Path, *, ends_chain: bool = False) -> Iterator[tuple[Path, tuple[str, Holder | None]]]:
    """The paths of the known fields under `node`: a slot with its holder, `CARRIED`, "count" or "record"."""
    kind = type(node)
    if isinstance(node, RuleState):
        name, options, *_ = node.rule
        holder = Holder(_FAMILIES.get(name, name), node, name == "lars" or options.get("lr_in_momentum") is True)
        yield from (((*path, "slots", slot), (slot, holder)) for slot in node.slots)
        for key in node.options:
            yield (*path, "options", key), (CARRIED, holder) if key.startswith(CARRIED) else ("record", None)
        yield (*path, "count"), ("count", None)
    elif dialect := dialect_of(node):
        name, slots = dialect
        # The learning rate ends a chain, unless it was applied before the momentum.
        holder = Holder(name, node, lr_in_momentum=ends_chain and name == "sgd")
        yield from (((*path, field), (slot, holder)) for field, slot in slots.items())
        yield from (((*path, field), ("count", None)) for field in ("count", "count_m2"))
    elif isinstance(node, optax.ScaleByScheduleState):
        yield (*path, "count"), ("count", None)
    else:
        for keys, child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
            if keys:
                is_last = kind is tuple and len(node) > 1 and child is node[-1]
                yield from _fields(child, path + spelled(keys), ends_chain=is_last)
