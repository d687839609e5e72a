"""Refuses steps that go around the wrapped optimizer, and so would skip no overflow."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mpcore._errors import ConfigError
from mpcore.torch._base import internals
from mpcore.torch._base.shards import local
from mpcore.torch._base.tensors import widened
from mpcore.torch._step.averages import Averages
from mpcore.torch._weights.weight import weight_of


class Guard:
    """A step pre-hook on an optimizer that went into `wrap`."""

    def __init__(self) -> None:
        self.is_open = False  # The wrapper itself is calling.
        self.clip_norm: float | None = None  # These two are for a second `wrap`.
        self.averages = Averages()

    def __call__(self, optimizer: Optimizer, *_: Any) -> None:
        if not self.is_open:
            raise ConfigError(
                f"This {type(optimizer).__name__} went into `wrap`. Step the optimizer that `wrap` returned. To go on "
                "in fp32, wrap it again with precision='fp32'."
            )


def guard_of(optimizer: Optimizer) -> Guard | None:
    return next((hook for hook in internals.optimizer_hooks(optimizer, "step_pre") if isinstance(hook, Guard)), None)


def guard(optimizer: Optimizer, clip_norm: float | None, averages: Averages) -> None:
    if not (found := guard_of(optimizer)) and hasattr(optimizer, internals.STEP_HOOKS[0]):
        optimizer.register_step_pre_hook(found := Guard())
    if found:
        found.clip_norm, found.averages = clip_norm, averages


@contextmanager
def unguarded(optimizer: Optimizer) -> Iterator[None]:
    found = guard_of(optimizer) or Guard()
    was_open, found.is_open = found.is_open, True
    try:
        yield
    finally:
        found.is_open = was_open


class PlainSteps:
    """Keeps an optimizer that was never wrapped from stepping on gradients that overflowed under our scale."""

    def __init__(self) -> None:
        self._unhook: Any = None

    def guard(self, parameters: Sequence[Tensor], overflowed: Iterable[Tensor]) -> None:
        """A scaled pass has reached `parameters`, which no wrapped optimizer holds. A GPU's flags are read later."""
        if self._unhook:
            self._unhook()
        if flags := [flag for flag in overflowed if not flag.is_cpu or flag]:
            handle = register_optimizer_step_pre_hook(partial(_refuse_overflow, set(map(id, parameters)), flags))
            self._unhook = weakref.finalize(self, handle.remove)


def _refuse_overflow(ids: set[int], flags: list[Tensor], optimizer: Optimizer, *_: Any) -> None:
    held = (p for group in optimizer.param_groups for p in group["params"] if id(p) in ids and not weight_of(p))
    gradients = [widened(local(parameter.grad)) for parameter in held if parameter.grad is not None]
    if gradients and any(flags) and not all((x.values() if x.is_sparse else x).isfinite().all() for x in gradients):
        raise ConfigError(
            f"The gradients of this {type(optimizer).__name__} overflowed under another optimizer's loss scale, and it "
            "cannot skip the step. Wrap them together: wrap(model, [first, second], ...)."
        )
