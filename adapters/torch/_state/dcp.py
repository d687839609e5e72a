"""What `torch.distributed.checkpoint` needs of an optimizer. It loads only those keys that a state dict already has."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mpcore.torch._base import internals
from mpcore.torch._base.ranks import has_group
from mpcore.torch._base.shards import is_sharded
from mpcore.torch._state.native import RECORD
from mpcore.torch._step.dialects import carried_state
from mpcore.torch._step.engine import Engine
from mpcore.torch._step.generic import Session, after_pre_hooks
from mpcore.torch._step.inner import InnerOptimizer

_PACKAGE = "torch.distributed.checkpoint"


def is_priming() -> bool:
    """Whether this step is the one, on zero gradients, by which it makes a fresh optimizer create its state."""
    return any(frame.f_code.co_name == internals.DCP_PRIMING for frame in internals.calls_in(_PACKAGE))


def prime(engine: Engine) -> None:
    """Create the state without a step of the run, which would count in Adam's bias correction for good."""
    with engine.access.held():
        engine.sync()
        for inner in engine.inners:
            for place, entry in completed(inner, {}).items():
                inner.optimizer.state[inner.parameters[place]] = entry
                inner.unstepped.add(inner.parameters[place])
            inner.conform(inner.optimizer.state, inner.optimizer.param_groups)
            if not inner.dialect:
                with Session(inner, steps=1).running() as session:
                    session.give(inner.gradients(), unscale=1.0)
                    after_pre_hooks(inner.optimizer)()


def may_read() -> bool:
    """Whether a state dict may be meant for it."""
    return has_group() or any(internals.calls_in(_PACKAGE))


def keep_room(engine: Engine) -> None:
    """From a flattened checkpoint it loads only those keys that the live groups have."""
    for group in (group for inner in engine.inners if inner.ranks for group in inner.optimizer.param_groups):
        group.setdefault(RECORD, {})


def make_room(state_dict: dict[str, Any], inners: Sequence[InnerOptimizer]) -> bool:
    """Under its `load`, give `state_dict` a key for all that the checkpoint has, such as masters, or the state of a
    fresh optimizer. Returns whether that could be done."""
    given = next((frame.f_locals for frame in internals.calls_in(_PACKAGE) if frame.f_code.co_name == "load"), {})
    if "storage_reader" not in given or "key" not in given:
        return False
    parameters, names = [p for inner in inners for p in inner.parameters], [n for inner in inners for n in inner.names]
    metadata = given["storage_reader"].read_metadata()
    paths = {path: key for key, path in (metadata.planner_data or {}).items() if path[0] == given["key"]}
    # `get_state_dict` keys the state by name, under any keys of the user's.
    places = {name: place for place, name in enumerate(names)} | {str(place): place for place in range(len(names))}
    roots = [path[:-4] for path in paths if path[-4:] == ("param_groups", 0, "mpcore", "names")]
    known = {root: [x[len(root) :] for x in paths if x[: len(root)] == root] for root in roots}
    fitting = [root for root, rest in known.items() if all(str(x[1]) in places for x in rest if x[0] == "state")]
    if len(fitting) != 1:
        return False
    for position, group in enumerate(state_dict["param_groups"]):  # It insists on each key, and a run may lack these.
        saved = {path[4] for path in known[fitting[0]] if path[:4] == ("param_groups", position, RECORD, "averages")}
        if averages := group[RECORD].get("averages"):
            group[RECORD]["averages"] = {name: x for name, x in averages.items() if name in saved}
    for path in known[fitting[0]]:
        described = metadata.state_dict_metadata[paths[(*fitting[0], *path)]]
        if path[0] == "state" and len(path) == 3:
            place = places[str(path[1])]
            entry = state_dict["state"][place] = dict(state_dict["state"].get(place, {}))
            _reserve(entry, path[2], described, parameters[place])
        elif path[0] == "state":
            return False
    return True


def _reserve(entry: dict[str, Any], key: str, described: Any, parameter: Tensor) -> None:
    if key in entry:
        return
    if not hasattr(described, "size"):  # It was pickled.
        entry[key] = 0
    elif described.size == parameter.shape:
        entry[key] = torch.empty_like(parameter.detach(), dtype=described.properties.dtype)
    else:
        entry[key] = torch.empty(described.size, dtype=described.properties.dtype, device="cpu")


def completed(inner: InnerOptimizer, state: dict[int, Any]) -> dict[int, Any]:
    """`state`, with what a first step would start from wherever there is none yet."""
    if not inner.dialect:
        return state
    state = dict(state)
    rules = [rule for g in inner.optimizer.param_groups for rule in [inner.dialect.rule(g)] * len(g["params"])]
    for place, (parameter, rule) in enumerate(zip(inner.parameters, rules, strict=True)):
        if entry := state.get(place):  # PyTorch's SGD keeps no count.
            state[place] = entry if "step" in entry else {"step": torch.ones((), device="cpu"), **entry}
        elif parameter.requires_grad:
            dtype = torch.promote_types(parameter.dtype, torch.float32)
            state[place] = {"step": torch.zeros((), dtype=torch.float32, device="cpu")} | {
                inner.dialect.slots[slot]: torch.full_like(parameter.detach(), rule.initial(slot), dtype=dtype)
                for slot in rule.trace().slots
            }
            state[place] |= carried_state(inner.dialect, rule, 0)
    return state


def is_blank(inner: InnerOptimizer, entry: Any) -> bool:
    """Whether `completed` made an entry, which is then not loaded. SGD would take its buffer for an earlier step."""
    if not inner.dialect or not isinstance(entry, dict) or entry.get("step") != 0:
        return False
    scalars = {"step", *inner.dialect.carried.values()}
    kind, slots = type(inner.optimizer), [value for key, value in entry.items() if key not in scalars]
    # Adagrad cannot make its state again, and ranks must not each judge by their own shard.
    is_zero = (isinstance(x, Tensor) and not is_sharded(x) and not x.any() for x in slots)
    return kind is torch.optim.SGD or (kind is not torch.optim.Adagrad and all(is_zero))
