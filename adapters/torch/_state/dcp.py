"""What `torch.distributed.checkpoint` needs of an optimizer. It loads only those keys that a state dict already has."""

import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from mpcore.torch._base.ranks import has_group
from mpcore.torch._base.shards import is_sharded
from mpcore.torch._step.inner import InnerOptimizer

_PACKAGE = "torch.distributed.checkpoint"


def _calls() -> Iterator[FrameType]:
    """Its functions that are under way. It asks by the same calls as a user does, and means something else."""
    frame: FrameType | None = sys._getframe() if _PACKAGE in sys.modules else None
    while frame:
        if frame.f_globals.get("__name__", "").startswith(_PACKAGE):
            yield frame
        frame = frame.f_back


def is_priming() -> bool:
    """Whether this step is the one, on zero gradients, by which it makes a fresh optimizer create its state."""
    return any(frame.f_code.co_name == "_init_optim_state" for frame in _calls())


def may_read() -> bool:
    """Whether a state dict may be meant for it."""
    return has_group() or any(_calls())


def make_room(state_dict: dict[str, Any], parts: Sequence[InnerOptimizer]) -> bool:
    """Under its `load`, give `state_dict` a key for all that the checkpoint has, such as masters, or the state of a
    fresh optimizer. Returns whether that could be done."""
    given = next((frame.f_locals for frame in _calls() if frame.f_code.co_name == "load"), {})
    if "storage_reader" not in given or "key" not in given:
        return False
    parameters, names = [p for part in parts for p in part.parameters], [n for part in parts for n in part.names]
    metadata = given["storage_reader"].read_metadata()
    paths = {path: key for key, path in (metadata.planner_data or {}).items() if path[0] == given["key"]}
    # `get_state_dict` keys the state by name, under any keys of the user's.
    places = {name: place for place, name in enumerate(names)} | {str(place): place for place in range(len(names))}
    roots = [path[:-4] for path in paths if path[-4:] == ("param_groups", 0, "mpcore", "names")]
    known = {root: [x[len(root) :] for x in paths if x[: len(root)] == root] for root in roots}
    fitting = [root for root, rest in known.items() if all(str(x[1]) in places for x in rest if x[0] == "state")]
    if len(fitting) != 1:
        return False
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


def completed(part: InnerOptimizer, state: dict[int, Any]) -> dict[int, Any]:
    """`state`, with what a first step would start from wherever there is none yet."""
    if not part.dialect:
        return state
    state = dict(state)
    rules = [rule for g in part.optimizer.param_groups for rule in [part.dialect.rule(g)] * len(g["params"])]
    for place, (parameter, rule) in enumerate(zip(part.parameters, rules, strict=True)):
        if entry := state.get(place):  # PyTorch's SGD keeps no count.
            state[place] = entry if "step" in entry else {"step": torch.ones((), device="cpu"), **entry}
        elif parameter.requires_grad:
            dtype = torch.promote_types(parameter.dtype, torch.float32)
            state[place] = {"step": torch.zeros((), dtype=torch.float32, device="cpu")} | {
                part.dialect.slots[slot]: torch.full_like(parameter.detach(), rule.initial(slot), dtype=dtype)
                for slot in rule.trace().slots
            }
    return state


def start(part: InnerOptimizer) -> None:
    """Create the state without a step, which would count in Adam's bias correction for the rest of the run."""
    for place, entry in completed(part, {}).items():
        part.optimizer.state[part.parameters[place]] = entry
        part.unstepped.append(part.parameters[place])


def is_blank(part: InnerOptimizer, entry: Any) -> bool:
    """Whether `completed` made an entry, which is then not loaded. SGD would take its buffer for an earlier step."""
    if not part.dialect or not isinstance(entry, dict) or entry.get("step") != 0:
        return False
    kind, slots = type(part.optimizer), [value for key, value in entry.items() if key != "step"]
    # Adagrad cannot make its state again, and ranks must not each judge by their own shard.
    is_zero = (isinstance(x, Tensor) and not is_sharded(x) and not x.any() for x in slots)
    return kind is torch.optim.SGD or (kind is not torch.optim.Adagrad and all(is_zero))
