"""Refuses a step of the optimizer that went into `wrap`. It would skip no overflow, clip nothing and count nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer

from mpcore._errors import ConfigError
from mpcore.torch._base import internals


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
    return next((hook for hook in internals.optimizer_hooks(optimizer, "step_pre") if isinstance(hook, Guard)), None)


def guard(optimizer: Optimizer, clip_norm: float | None) -> None:
    if not (found := guard_of(optimizer)) and hasattr(optimizer, internals.STEP_HOOKS[0]):
        optimizer.register_step_pre_hook(found := Guard())
    if found:
        found.clip_norm = clip_norm


@contextmanager
def unguarded(optimizer: Optimizer) -> Iterator[None]:
    found = guard_of(optimizer) or Guard()
    was_open, found.is_open = found.is_open, True
    try:
        yield
    finally:
        found.is_open = was_open
