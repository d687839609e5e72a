"""A loss scaler with apex's attributes, which scripts read and write, and mpcore's transition."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from mpcore import _checks
from mpcore._errors import CheckpointError, StalledError, show
from mpcore._loss_scale import LossScale, checked_scale
from mpcore._scaler import advance, start
from mpcore.torch.apex._errors import AmpError


class LossScaler:
    has_fused_kernel = True
    _streak = 0  # Overflows in a row. A scaler that apex pickled lacks it.

    def __init__(
        self,
        loss_scale: float | str,
        init_scale: float = 2.0**16,
        scale_factor: float = 2.0,  # apex ignores it too.
        scale_window: int = 2000,
        min_loss_scale: float | None = None,
        max_loss_scale: float = 2.0**24,
    ) -> None:
        self.dynamic = loss_scale == "dynamic"
        self._min_loss_scale = checked_scale("min_loss_scale", min_loss_scale) if min_loss_scale else None
        self._max_loss_scale = checked_scale("max_loss_scale", max_loss_scale)
        if (self._min_loss_scale or 0) > self._max_loss_scale:
            raise AmpError(f"min_loss_scale: expected at most {max_loss_scale:g}, found {min_loss_scale:g}.")
        self._scale_seq_len = _checks.count("scale_window", scale_window)
        first = min(checked_scale("init_scale", init_scale), self._max_loss_scale) if self.dynamic else loss_scale
        self._loss_scale, self._unskipped = checked_scale("loss_scale", first), 0
        self._has_overflow, self._overflow_buf = False, torch.zeros(1, dtype=torch.int32, device="cpu")

    def follow(self, parameters: Iterable[torch.Tensor]) -> None:
        """Keep `_overflow_buf` on the parameters' device, where scripts hand it to collectives and to `amp_C`."""
        if (first := next(iter(parameters), None)) is not None:
            self._overflow_buf = self._overflow_buf.to(first.device)

    def loss_scale(self) -> float:
        return self._loss_scale

    def clear_overflow_state(self) -> None:
        self._has_overflow = False
        self._overflow_buf.zero_()

    def update_scale(self) -> bool:
        """Count one backward pass, which overflowed if `_overflow_buf` says so. Returns whether it did."""
        self._has_overflow = overflow = bool(self._has_overflow or self._overflow_buf.item())
        floor = {"min_scale": self._min_loss_scale} if self._min_loss_scale else {}
        settings = LossScale.like("apex", growth_interval=self._scale_seq_len, max_scale=self._max_loss_scale, **floor)
        state = start(settings)._replace(scale=float(self._loss_scale), clean=self._unskipped, streak=self._streak)
        state = advance(settings, state, not overflow)
        self._streak = state.streak
        if self.dynamic:
            self._loss_scale, self._unskipped = state.scale, state.clean
        else:
            self._unskipped += 1
        if self._streak >= settings.max_skips:
            raise StalledError(
                f"The gradients of {self._streak} backward passes in a row were not finite, with the loss scale now "
                f"at {self._loss_scale:g}. None of them changed the weights. Most likely the loss itself is not "
                "finite: check the data and the learning rate. If it is finite, allow a lower scale."
            )
        return overflow

    def state_dict(self) -> dict[str, Any]:
        # A float 1.0 is what a run without scaling saves, so a dynamic scale of 1 is written as an integer.
        scale = 1 if self.dynamic and self._loss_scale == 1 else self._loss_scale
        return {"loss_scale": scale, "unskipped": self._unskipped}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """A static scale stays as it was chosen, and a run without scaling says nothing about a dynamic one."""
        scale, unskipped = saved["loss_scale"], saved["unskipped"]
        never_scaled = isinstance(scale, float) and (scale, unskipped) == (1, 0) and self._min_loss_scale != 1
        if self.dynamic and not never_scaled:
            self._loss_scale = float(scale)
        self._unskipped, self._streak = unskipped, 0


def checked_entry(name: str, saved: Any) -> dict[str, Any]:
    """One scaler's saved state."""
    try:
        scale, count = (
            x.item() if isinstance(x, torch.Tensor) else x for x in (saved["loss_scale"], saved["unskipped"])
        )
        checked_scale("loss_scale", scale)
        count = _checks.real("unskipped", count, "a count", lambda x: x >= 0 and x % 1 == 0)
    except (LookupError, TypeError, ValueError, RuntimeError):
        raise CheckpointError(
            f"{name}: expected a positive 'loss_scale' and a count 'unskipped', found {show(saved)}."
        ) from None
    return {"loss_scale": scale, "unskipped": int(count)}
