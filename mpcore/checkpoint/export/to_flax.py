"""A msgpack file for `flax.serialization.from_bytes`, with the fields of a TrainState."""

import math
import struct
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mpcore._errors import CheckpointError, listing, show
from mpcore.checkpoint.export import optimizer_state
from mpcore.checkpoint.export.output import Output, Part
from mpcore.checkpoint.foreign import flax_runs, model
from mpcore.checkpoint.foreign.request import Request
from mpcore.checkpoint.moving import conventions
from mpcore.checkpoint.moving.conventions import HOLDS_RATE, Target
from mpcore.checkpoint.parsers import msgpack_files
from mpcore.checkpoint.schema import Contents, Group, Optimizer
from mpcore.checkpoint.tensor import CARRIERS, Stored, from_numpy, zeros

FRAMEWORK = "jax"
SUFFIXES = ("",)
MAX_CHUNK = 2**30  # Bytes. Flax cuts larger arrays up.
# The states that Optax's optimizer of each name chains. "own" has the slots, and "" has nothing.
_CHAINS = {
    "sgd": ("trace", "rate"),
    "adam": ("own", "rate"),
    "adamw": ("own", "decay", "rate"),
    "lamb": ("own", "decay", "", "rate"),
    "lion": ("own", "decay", "rate"),
    "rmsprop": ("own", "rate", "trace"),
    "adagrad": ("own", "rate"),
}
_FIELDS = {slot: field for field, slot in flax_runs.SLOTS.items()}


def outputs(contents: Contents, request: Request) -> list[Output]:
    top: dict[str, Any] = {"params": _tree({name: entry.tensor for name, entry in contents.weights.items()})}
    if contents.buffers:
        top["batch_stats"] = _tree({name: entry.tensor for name, entry in contents.buffers.items()})
    if contents.extra is not None:
        request.note("approximate", "A TrainState has no place for `extra`, which is left out.")
    for saved in contents.optimizers:
        top |= {"step": conventions.steps(saved), "opt_state": _opt_state(saved, contents, request)}
    return [Output(list(_packed(top)))]


def _tree(tensors: Mapping[str, Stored]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, tensor in tensors.items():
        *modules, leaf = name.split(".")
        node = tree
        for module in modules:
            node = node.setdefault(module, {})
        if not isinstance(node, dict) or node.setdefault(leaf, tensor) is not tensor:
            raise CheckpointError(f"{show(name)} is both a tensor and a module. Pass --rename for one of them.")
    return tree


def _opt_state(saved: Optimizer, contents: Contents, request: Request) -> Any:
    framework, steps = contents.framework, conventions.steps(saved)
    saved = replace(saved, groups=[_with_rule(saved, group, framework, request) for group in saved.groups])
    kinds = {(group.rule, _target(group).slots if group.rule in _CHAINS else ()) for group in saved.groups}
    rule, slots = next(iter(kinds))
    if len(kinds) > 1 or rule not in _CHAINS:
        found = listing(sorted(str(name) for name, _ in kinds))
        raise CheckpointError(
            f"expected one of Optax's optimizers, {listing(_CHAINS, 9)}, found {found}. {optimizer_state.ALONE}"
        )
    scheduled = request.hints.scheduled or (framework == FRAMEWORK and _was_scheduled(saved, rule))
    states = optimizer_state.converted(saved, (framework, FRAMEWORK), _target, request).state
    if frozen := [name for name in contents.weights if slots and name not in states]:
        request.note("approximate", f"{listing(frozen)} had no state, and get zeros. Mask them if they are frozen.")
    count = {"count": from_numpy(np.array(steps, np.int32))}

    def slot(name: str) -> dict[str, Any]:
        found = {
            k: states[k].slots[name] if k in states else zeros(x.tensor.shape) for k, x in contents.weights.items()
        }
        is_negated = (rule, name) == ("rmsprop", "velocity")
        return _tree({key: model.negated(x) if is_negated else x for key, x in found.items()})

    decays = {bool(group.options.get("weight_decay")) for group in saved.groups}
    links = {
        "own": (count if rule not in ("rmsprop", "adagrad") else {})
        | {_FIELDS[x]: slot(x) for x in slots if x != "velocity"},
        "trace": {"trace": slot("velocity")} if "velocity" in slots else {},
        "decay": {"inner_state": {}} if len(decays) > 1 else {},
        "rate": count if scheduled else {},
        "": {},
    }
    state = {str(k): links[link] for k, link in enumerate(_CHAINS[rule])}
    typed = f"optax.{'amsgrad' if 'v_max' in slots else rule}({'schedule' if scheduled else 'lr'}, ...)"
    if True in decays and "decay" not in _CHAINS[rule]:
        state, typed = {"0": links["decay"], "1": state}, f"optax.chain(optax.add_decayed_weights(...), {typed})"
    options = "; ".join(dict.fromkeys(show(group.options, 400) for group in saved.groups if group.options))
    request.note(
        "exact",
        f"The state is that of {typed}{', with a mask on the weight decay' * (len(decays) > 1)}. "
        f"{'' if scheduled else 'For a schedule, pass --scheduled. '}{options and f'The run had {options}.'}".strip(),
    )
    return state


def _with_rule(saved: Optimizer, group: Group, framework: str, request: Request) -> Group:
    """Optax's state needs no hyperparameters, so its own needs only a name."""
    if group.rule or framework != FRAMEWORK:
        return optimizer_state.with_rule(group, framework, request)
    family = group.optimizer.removesuffix(HOLDS_RATE).replace(conventions.UNKNOWN_FAMILY, "sgd")
    if family == "adam" and request.hints.rule not in ("adam", "adamw", "lamb"):
        raise CheckpointError("the file does not say which optimizer this is. Pass --optimizer adam, adamw or lamb.")
    slots = {slot for name in group.names for slot in saved.state[name].slots}
    rule = request.hints.rule if family == "adam" else family
    switches = {"momentum": float("velocity" in slots), "centered": "m" in slots, "amsgrad": "v_max" in slots}
    return replace(group, rule=rule, native=switches)


def _target(group: Group) -> Target:
    known, rule = conventions.builtin(group.rule), group.rule or ""
    assert known
    options = {key: x for key, x in (group.options or group.native).items() if key in known.defaults}
    family = "adam" if rule in ("adamw", "lamb") else rule
    slots = known(**options).trace().slots
    return Target(family + HOLDS_RATE * (rule == "rmsprop" and "velocity" in slots), None, {}, slots)


def _was_scheduled(saved: Optimizer, rule: str) -> bool:
    """A schedule's count comes on top of any that the optimizer has."""
    counts = [key for key in saved.native["shared"] if key.endswith(".count")]
    own = rule in ("adam", "adamw", "lamb", "lion")
    return len(counts) > own or any("lr" in group.native.get("scheduled", ()) for group in saved.groups)


def _packed(value: Any) -> Iterator[Part]:
    if isinstance(value, Stored) and value.nbytes > MAX_CHUNK:
        yield from _packed(_chunked(value))
    elif isinstance(value, Stored):
        dtype = next(name for name, tag in msgpack_files.DTYPES.items() if tag == value.dtype)
        start = b"".join(_small(part) for part in (value.shape, dtype))
        start = b"\x93" + start + struct.pack(">BI", 0xC6, value.nbytes)
        yield from (struct.pack(">BIB", 0xC9, len(start) + value.nbytes, msgpack_files.ARRAY) + start, value)
    elif isinstance(value, dict):
        yield struct.pack(">BI", 0xDF, len(value))
        for key, child in value.items():
            yield from (_small(key), *_packed(child))
    else:
        yield _small(value)


def _small(value: bool | int | str | tuple[int, ...]) -> bytes:
    if isinstance(value, str):
        return struct.pack(">BH", 0xDA, len(data := value.encode(errors="backslashreplace"))) + data
    if isinstance(value, tuple):
        return struct.pack(">BH", 0xDC, len(value)) + b"".join(map(_small, value))
    return b"\xc3" if value is True else struct.pack(">BQ", 0xCF, value)


def _chunked(tensor: Stored) -> dict[str, Any]:
    total, step = math.prod(tensor.shape), MAX_CHUNK // CARRIERS[tensor.dtype].itemsize

    def chunk(start: int) -> Stored:
        return Stored(
            tensor.dtype, (min(step, total - start),), lambda: tensor.fetch().reshape(-1)[start : start + step]
        )

    chunks = {str(k): chunk(start) for k, start in enumerate(range(0, total, step))}
    return {msgpack_files.CHUNKED: True, "shape": {str(k): n for k, n in enumerate(tensor.shape)}, "chunks": chunks}
