"""Loading a `.states` file that MXNet itself wrote. It holds neither names, nor dtypes, nor a loss scale."""

import hashlib
import re
from collections import Counter
from typing import Any

import numpy as np
from mxnet.ndarray import NDArray

from mpcore._dtypes import Array
from mpcore._errors import CheckpointError, listing, show, warn
from mpcore.checkpoint import container
from mpcore.checkpoint.moving.mxnet_dialects import DIALECTS
from mpcore.checkpoint.parsers.inert_pickle import Inert
from mpcore.checkpoint.parsers.mxnet_files import States
from mpcore.checkpoint.tensor import Stored
from mpcore.mxnet import _slots, _state
from mpcore.mxnet._dialects import dialect_of
from mpcore.mxnet._hyperparameters import unpickled
from mpcore.mxnet._inner import InnerOptimizer
from mpcore.mxnet._modules import shape_of
from mpcore.mxnet._pending_load import PendingLoad, expected_shape
from mpcore.mxnet._rule_optimizer import RuleOptimizer
from mpcore.mxnet._tensors import fetch

_WAY_OUT = "Build the net, the trainer and its optimizer as they were saved."


def plan(saved: States, inner: InnerOptimizer) -> tuple[PendingLoad, dict[int, NDArray | None]]:
    """The plan, and the masters by their places in the trainer."""
    result, dialect = PendingLoad(inner), dialect_of(inner.optimizer)
    if beyond := [index for index in saved.states if index >= len(inner.names)]:
        raise CheckpointError(
            f"expected states for at most {len(inner.names)} parameters, found one for number {show(max(beyond) + 1)}. "
            f"{_WAY_OUT}"
        )
    with container.malformed("pickle"):
        if saved.optimizer:
            name = saved.optimizer.name
            if dialect and name == RuleOptimizer.__name__:
                rule = saved.optimizer.attributes["definition"].name.rpartition(".")[2]
            else:
                rule = DIALECTS[name].definition.name if name in DIALECTS else None
                dialect = DIALECTS.get(name) if dialect else None
            scheduler = saved.scheduler and unpickled(saved.scheduler, inner.optimizer.lr_scheduler)
            result.set_hyperparameters(unpickled(saved.optimizer, inner.optimizer), scheduler, rule)
        position = int(dialect.master_last) if dialect else _state.master_position(result.optimizer)
        places = _places(saved, inner, position)
        masters: dict[int, NDArray | None] = {}
        for place in range(len(inner.names)):
            result.set_state(place, None, ())
        for index, state in saved.states.items():
            place = places[index]
            shape, master, state = _split(state, inner, place, result, position)
            result.set_state(place, _slots.canonical(state, saved.counts.get(index), dialect, shape), shape)
            if master:
                masters[place] = fetch(master)
    filled = set(places.values())
    absent = [name for k, name in enumerate(inner.names) if k not in filled and inner.parameters[k].grad_req != "null"]
    if absent and saved.states:
        warn(f"The file has no state for {listing(absent)}, so they start afresh.")
    if not saved.optimizer:
        warn("The file holds no optimizer, so the live hyperparameters stand and the step counts start from 0.")
    return result, masters


def _split(
    state: Any, inner: InnerOptimizer, place: int, plan: PendingLoad, position: int
) -> tuple[tuple[int, ...], Any, Any]:
    """The parameter's shape, its master if the run had one, and the rest. Only the nesting tells which it is."""
    if objects := [leaf for leaf in _state.leaves(state) if isinstance(leaf, Inert)]:
        raise CheckpointError(
            f"{show(inner.names[place])}: expected arrays of MXNet's and plain values as its state, found "
            f"{listing(objects)}, which only running the pickle could rebuild. If you trust the file, load it into "
            "the plain trainer, and then wrap that."
        )
    arrays = [leaf for leaf in _state.leaves(state) if isinstance(leaf, Stored)]
    if not arrays and inner.parameters[place]._data is None:
        return (1,), None, state
    shape = expected_shape(inner.parameters[place], max((a.shape for a in arrays), key=np.prod, default=()))
    template = _state.fresh(plan.optimizer, place, shape)

    def outline(value: Any) -> Any:
        if isinstance(plan.optimizer, RuleOptimizer):  # Classes nest the same slots in their own ways.
            return [leaf for leaf in _state.outline(value if isinstance(value, tuple) else (value,)) if leaf]
        return _state.outline(value)

    for master, rest in filter(None, [(None, state), _state.without_master(state, position, shape)]):
        if outline(rest) == outline(template) and all(a.dtype[0] == "F" for a in arrays if dialect_of(plan.optimizer)):
            return shape, master, rest
    raise CheckpointError(
        f"{show(inner.names[place])}: expected a state like {show(outline(template))}, with or without a master, "
        f"found {show(_state.outline(state))}. {_WAY_OUT}"
    )


def _places(saved: States, inner: InnerOptimizer, position: int) -> dict[int, int]:
    """The place in the live trainer of each saved state.

    Gluon orders parameters by names that count all the layers of a process, as strings. So the same net may come in
    another order. A master that rounds to exactly one live weight proves where it belongs.
    """
    pairs = {index: state for index, state in saved.states.items() if isinstance(state, tuple) and len(state) == 2}
    masters = {k: pair[position] for k, pair in pairs.items() if isinstance(pair[position], Stored)}
    shapes = set(map(shape_of, inner.parameters))
    found = _unique({k: _digest(master.numpy()) for k, master in masters.items() if master.shape in shapes})
    live = _unique({k: _digest(p._data[0].asnumpy()) for k, p in enumerate(inner.parameters) if p._data and found})
    proven = {index: live[digest] for digest, index in found.items() if digest in live}
    places = {index: proven.get(index, index) for index in saved.states}
    if len(set(places.values())) < len(places):
        raise CheckpointError(
            f"the masters show that the trainer had its parameters in another order, but not all of that order. "
            f"Pass gluon.Trainer a list of them in the order of the run, now {listing(inner.names)}."
        )
    names = [parameter.name for parameter in inner.parameters]
    counted = sorted(names, key=lambda name: [int(x) if x.isdecimal() else x for x in re.split(r"(\d+)", name)])
    numbered = {int(n) for name in names for n in re.findall(r"\d+", name)}
    unproven = [inner.names[index] for index in places if index not in proven]
    if unproven and any(index != place for index, place in proven.items()):
        warn(
            f"The masters show that the trainer had its parameters in another order, but nothing shows whether "
            f"{listing(unproven)} got their own states. To be sure, pass gluon.Trainer a list in the order of the run."
        )
    elif unproven and names == sorted(names) != counted and 0 not in numbered:
        warn(
            f"The file has states by position only, and this trainer's order, {listing(names)}, depends on the layers "
            "that the process made before. If the run's order differed, pass gluon.Trainer a list in that order."
        )
    return places


def _digest(values: Array) -> bytes | None:
    """Of the values in fp16. Zeros prove nothing: a moment rounds to them as well as a master does."""
    with np.errstate(all="ignore"):
        half = values.astype(np.float16)
    return hashlib.sha256(repr(half.shape).encode() + half.tobytes()).digest() if half.any() else None


def _unique(digests: dict[int, bytes | None]) -> dict[bytes, int]:
    counts = Counter(digests.values())
    return {digest: index for index, digest in digests.items() if digest and counts[digest] == 1}
