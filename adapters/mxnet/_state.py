"""An optimizer's state for one parameter: any nest of arrays, with or without MXNet's own master around it."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray
from mxnet.optimizer import Optimizer

from mpcore.checkpoint.foreign.mxnet_runs import Nesting, slots_of
from mpcore.checkpoint.tensor import Stored
from mpcore.dialects.mxnet_optimizers import Dialect
from mpcore.mxnet._small_slots import SmallSlot, converted


def _is_object(value: Any) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, NDArray | Stored) and not callable(value)


def mapped(function: Callable[[Any], Any], state: Any) -> Any:
    """A copy of `state` with `function` of each leaf. An object is a nest of its attributes."""
    if isinstance(state, tuple | list):
        items = [mapped(function, item) for item in state]
        return type(state)(*items) if hasattr(state, "_fields") else type(state)(items)
    if not isinstance(state, dict) and not _is_object(state):
        return function(state)
    result = copy.copy(state)
    fields = result if isinstance(result, dict) else vars(result)
    fields.update({key: mapped(function, item) for key, item in fields.items()})
    return result


def leaves(state: Any) -> Iterator[Any]:
    found: list[Any] = []
    mapped(found.append, state)
    return iter(found)


def plain(state: Any) -> Any:
    """`state` in Python's own containers, as a checkpoint holds it."""
    if isinstance(state, tuple | list):
        return (tuple if isinstance(state, tuple) else list)(map(plain, state))
    if isinstance(state, dict) or _is_object(state):
        return {key: plain(item) for key, item in (state if isinstance(state, dict) else vars(state)).items()}
    return state


def poured(template: Any, state: Any) -> Any:
    """The inverse of `plain`, with the types of a new state."""
    if isinstance(template, tuple | list) and isinstance(state, tuple | list) and len(template) == len(state):
        items = list(map(poured, template, state))
        return type(template)(*items) if hasattr(template, "_fields") else type(template)(items)
    if (isinstance(template, dict) or _is_object(template)) and isinstance(state, dict):
        result = copy.copy(template)
        fields = result if isinstance(result, dict) else vars(result)
        fields.update({key: poured(fields.get(key), item) for key, item in state.items()})
        return result
    return state


def outline(state: Any) -> Any:
    """The nesting of `state` and the shapes of its arrays, for comparing."""
    return mapped(lambda leaf: f"array{leaf.shape}" if isinstance(leaf, NDArray) else None, plain(state))


def on_context(state: Any, context: mx.Context) -> Any:
    """A copy of `state` on `context`. Its arrays are in at least fp32."""

    def moved(leaf: Any) -> Any:
        if not isinstance(leaf, NDArray):
            return leaf.copy_on(context) if isinstance(leaf, SmallSlot) else leaf
        return leaf.as_in_context(context).astype(np.float32 if leaf.dtype == np.float16 else leaf.dtype)

    return mapped(moved, state)


def fresh(optimizer: Optimizer, index: int, shape: tuple[int, ...]) -> Any:
    """The state with which `optimizer` would start an fp32 parameter."""
    return clone(optimizer).create_state_multi_precision(index, mx.nd.zeros(shape, mx.cpu()))


def master_position(optimizer: Optimizer) -> int:
    """Where in a pair this class keeps its master under `multi_precision`. Any class may choose, so it is asked."""
    probe = clone(optimizer)
    probe.multi_precision = True
    pair = probe.create_state_multi_precision(0, mx.nd.full((2, 2), 3, mx.cpu(), np.float16))
    holds = (
        [isinstance(x, NDArray) and (x.asnumpy() == 3).all() for x in pair] if isinstance(pair, tuple | list) else []
    )
    return int(holds == [False, True])


def nesting(optimizer: Optimizer) -> Nesting:
    arrays = sum(isinstance(leaf, NDArray) for leaf in leaves(fresh(optimizer, 0, (2, 2))))
    return Nesting(arrays, master_position(optimizer))


def without_master(state: Any, position: int, shape: tuple[int, ...]) -> tuple[Any, Any] | None:
    """The master and the rest, if `state` is laid out as such a pair."""
    if isinstance(state, tuple | list) and len(state) == 2 and getattr(state[position], "shape", None) == shape:
        return state[position], state[1 - position]
    return None


def with_slots(dialect: Dialect, template: Any, slots: dict[str, Any]) -> Any:
    """`template`, a state, with `slots` in the place of its own."""
    if dialect.bare:
        return slots.get(dialect.slots[0], template)
    own = (slots.get(slot, new) for slot, new in zip(dialect.slots, template, strict=False))
    return (*own, *template[len(dialect.slots) :])


def conformed(dialect: Dialect, state: Any, encodings: Mapping[str, str]) -> Any:
    """`state`, whose slots may still be in a file, with those of a large tensor in their `encodings`."""
    slots = slots_of(dialect, state)
    changed = {name: new for name, old in slots.items() if (new := converted(old, name, encodings)) is not old}
    return with_slots(dialect, state, changed) if changed else state


def clone(optimizer: Optimizer) -> Optimizer:
    """A shallow copy, to try hyperparameters on."""
    other = object.__new__(type(optimizer))
    vars(other).update(vars(optimizer))
    return other
