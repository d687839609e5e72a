"""PyTorch's random generators in a checkpoint: the writer's, and under "ranks" those of each rank that saved."""

from collections.abc import Callable
from typing import Any

import torch
from torch import distributed

from mpcore._errors import CheckpointError
from mpcore.torch._ranks import has_group


def present() -> dict[str, Any]:
    return {"cpu": torch.get_rng_state(), "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []}


def joined(by_rank: dict[int, Any], author: int | None = None) -> dict[str, Any]:
    own: dict[str, Any] = by_rank[min(by_rank) if author is None else author]
    return own | {"ranks": dict(sorted(by_rank.items()))} if len(by_rank) > 1 else own


def setter(saved: dict[str, Any]) -> Callable[[], None] | None:
    """Checks, and returns what restores. A rank that the saved run lacked keeps its own generators."""
    if "ranks" in saved and has_group():
        if distributed.get_rank() not in saved["ranks"]:
            return None
        saved = saved["ranks"][distributed.get_rank()]
    try:
        torch.Generator().set_state(saved["cpu"])
    except RuntimeError as error:
        raise CheckpointError(f"this PyTorch refuses its random state ({error}). Pass rng=False.") from None

    def restore() -> None:
        torch.set_rng_state(saved["cpu"])
        for device, state in enumerate(saved["cuda"][: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(state, device)

    return restore
