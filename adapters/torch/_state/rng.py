"""PyTorch's random generators in a checkpoint: the writer's, and under "ranks" those of each rank that saved."""

from collections.abc import Callable
from typing import Any

import torch
from torch import distributed

from mpcore._errors import CheckpointError
from mpcore.torch._base.device import accelerators
from mpcore.torch._base.ranks import has_group


def _kinds() -> set[str]:
    return accelerators() | {"cuda"}  # Once a plug-in has registered a device, PyTorch names only that one.


def present() -> dict[str, Any]:
    """The CPU's, and for each type of accelerator that is in use a list of its devices' generators."""
    states: dict[str, Any] = {"cpu": torch.get_rng_state(), "cuda": []}
    for kind in _kinds():
        module = torch.get_device_module(kind)
        if hasattr(module, "get_rng_state") and getattr(module, "is_initialized", module.is_available)():
            states[kind] = [module.get_rng_state(device) for device in range(module.device_count())]
    return states


def joined(by_rank: dict[int, Any], author: int | None = None) -> dict[str, Any]:
    own: dict[str, Any] = by_rank[min(by_rank) if author is None else author]
    return own if list(by_rank) == [0] else own | {"ranks": dict(sorted(by_rank.items()))}


def of_this_rank() -> dict[str, Any]:
    return joined({distributed.get_rank() if has_group() else 0: present()})


def setter(saved: dict[str, Any]) -> Callable[[], None] | None:
    """Checks, and returns what restores. A rank that did not save keeps its own generators."""
    if has_group() and distributed.get_world_size() > 1:
        by_rank = saved.get("ranks", {0: saved})
        if distributed.get_rank() not in by_rank:
            return None
        saved = by_rank[distributed.get_rank()]
    try:
        torch.Generator().set_state(saved["cpu"])
    except RuntimeError as error:
        raise CheckpointError(f"this PyTorch refuses its random state ({error}). Pass rng=False.") from None

    def restore() -> None:
        torch.set_rng_state(saved["cpu"])
        for kind in _kinds() & saved.keys():
            module = torch.get_device_module(kind)
            for device, state in enumerate(saved[kind][: module.device_count()]):
                module.set_rng_state(state, device)

    return restore
