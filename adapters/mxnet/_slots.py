"""One parameter's optimizer state in a checkpoint's terms: slots under the rules' names, and with their signs."""

from dataclasses import replace
from itertools import count
from typing import Any

from mxnet.optimizer import Optimizer

from mpcore._dtypes import Array
from mpcore._errors import CheckpointError, listing, show
from mpcore.checkpoint import schema
from mpcore.checkpoint.moving.mxnet_dialects import Dialect
from mpcore.checkpoint.tensor import Stored
from mpcore.checkpoint.values import resolve
from mpcore.mxnet import _state
from mpcore.mxnet._dialects import dialect_of
from mpcore.mxnet._tensors import fetch, store


def canonical(state: Any, step: int | None, dialect: Dialect | None, shape: tuple[int, ...]) -> schema.State:
    """Without a dialect, the slots are numbered as they come in the state, and the rest keeps its place."""
    state = _state.mapped(lambda leaf: store(leaf) or leaf, _state.plain(state))
    if dialect:
        return schema.State(step, _signed(_state.slots_of(dialect, state), dialect))
    slots, numbers = {}, count()

    def taken(leaf: Any) -> Any:
        name = f"state{next(numbers)}"
        if not isinstance(leaf, Stored) or leaf.shape != shape:
            return leaf
        slots[name] = leaf
        return None

    layout = _state.mapped(taken, state)
    return schema.State(step, slots, {"layout": layout})


def native(saved: schema.State, name: str, optimizer: Optimizer, template: Any) -> Any:
    """The state for `optimizer`, on the CPU. `template` is one that it has just made."""
    dialect, slots = dialect_of(optimizer), saved.slots
    if not dialect:
        numbers = count()
        state = _state.mapped(lambda leaf: slots.get(f"state{next(numbers)}", leaf), saved.native["layout"])
        return _state.poured(template, resolve(state, fetch))
    expected = list(_state.slots_of(dialect, template))
    if "layout" in saved.native and len(slots) == len(expected):  # A class that is now written as a rule.
        slots = dict(zip(expected, slots.values(), strict=True))
    if not slots.keys() <= set(dialect.slots):
        raise CheckpointError(
            f"{show(name)}: expected the slots {listing(expected)}, found {listing(slots)}. "
            "Build the optimizer as it was saved."
        )
    return _state.with_slots(dialect, template, resolve(_signed(slots, dialect), fetch))


def _signed(slots: dict[str, Stored], dialect: Dialect) -> dict[str, Stored]:
    def negated(stored: Stored) -> Stored:
        def values() -> Array:
            return -stored.fetch()

        return replace(stored, fetch=values)

    return {slot: negated(stored) if slot in dialect.negated else stored for slot, stored in slots.items()}
