"""What `torch.distributed.checkpoint` needs of an optimizer. It loads only those keys that a state dict already has."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from mpcore.torch._part import Part
from mpcore.torch._ranks import has_group
from mpcore.torch._shards import is_sharded

_PACKAGE = "torch.distributed.checkpoint"


def _calls() -> Iterator[str]:
    """Its functions that are under way. It asks by the same calls as a user does, and means something else."""
    frame: FrameType | None = sys._getframe() if _PACKAGE in sys.modules else None
    while frame:
        if frame.f_globals.get("__name__", "").startswith(_PACKAGE):
            yield frame.f_code.co_name
        frame = frame.f_back


def is_priming() -> bool:
    """Whether this step is the one, on zero gradients, by which it makes a fresh optimizer create its state."""
    return "_init_optim_state" in _calls()


def may_read() -> bool:
    """Whether a state dict may be meant for it."""
    return has_group() or any(_calls())


def completed(part: Part, state: dict[int, Any]) -> dict[int, Any]:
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


def start(part: Part) -> None:
    """Create the state without a step, which would count in Adam's bias correction for the rest of the run."""
    for place, entry in completed(part, {}).items():
        part.optimizer.state[part.parameters[place]] = entry
        part.unstepped.append(part.parameters[place])


def is_blank(part: Part, entry: Any) -> bool:
    """Whether `completed` made an entry, which is then not loaded. SGD would take its buffer for an earlier step."""
    if not part.dialect or not isinstance(entry, dict) or entry.get("step") != 0:
        return False
    kind, slots = type(part.optimizer), [value for key, value in entry.items() if key != "step"]
    # Adagrad cannot make its state again, and ranks must not each judge by their own shard.
    is_zero = (isinstance(x, Tensor) and not is_sharded(x) and not x.any() for x in slots)
    return kind is torch.optim.SGD or (kind is not torch.optim.Adagrad and all(is_zero))
