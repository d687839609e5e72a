"""Refuses a step of the optimizer that went into `wrap`. It would skip no overflow, clip nothing and count nothing."""

from typing import Any

from torch.optim import Optimizer

from mpcore._errors import ConfigError


class Guard:
    """A step pre-hook on that optimizer."""

    def __init__(self) -> None:
        self.is_open = False  # The wrapper itself is calling.
        self.clip_norm: float | None = None  # For a second `wrap`.

    def __call__(self, optimizer: Optimizer, *_: Any) -> None:
        if not self.is_open:
            raise ConfigError(
                f"This {type(optimizer).__name__} went into `wrap`. Step the optimizer that `wrap` returned. To go on "
                "in fp32, wrap it again with precision='fp32'."
            )


def guard_of(optimizer: Optimizer) -> Guard | None:
    hooks = getattr(optimizer, "_optimizer_step_pre_hooks", {}).values()
    return next((hook for hook in hooks if isinstance(hook, Guard)), None)


def guard(optimizer: Optimizer, clip_norm: float | None) -> None:
    found = guard_of(optimizer) or Guard()
    found.clip_norm = clip_norm
    if not guard_of(optimizer) and hasattr(optimizer, "_optimizer_step_pre_hooks"):
        optimizer.register_step_pre_hook(found)
