"""The settings of the loss scale. `_scaler` holds its state and its transition."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from mpcore import _checks
from mpcore._errors import ConfigError, listing, show

# The scale is an fp32 number on every back end. These bounds keep it normal and finite.
SMALLEST, LARGEST = 2.0**-126, 2.0**127


@dataclass(frozen=True, kw_only=True)
class LossScale:
    """A dynamic loss scale: it backs off when gradients overflow, and grows while they do not.

    Attributes:
        init_scale: The scale of the first step.
        growth_factor: Multiplies the scale after `growth_interval` clean steps in a row.
        backoff_factor: Multiplies the scale after an overflow.
        growth_interval: See `growth_factor`.
        hysteresis: The overflow at which backing off begins. Earlier ones only skip their step.
        consecutive: Whether any clean step resets the hysteresis, rather than only growth.
        min_scale: The floor of the scale. Left as it is, batches that overflow at any scale do not sink it.
        max_scale: Its ceiling.
        max_skips: So many skipped steps in a row are a stall.
    """

    init_scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    hysteresis: int = 1
    consecutive: bool = False
    min_scale: float = 2.0**-14
    max_scale: float = 2.0**24
    max_skips: int = 100

    def __post_init__(self) -> None:
        checked = {
            **{key: checked_scale(key, getattr(self, key)) for key in ("init_scale", "min_scale", "max_scale")},
            **{key: _checks.count(key, getattr(self, key)) for key in ("growth_interval", "hysteresis", "max_skips")},
            "growth_factor": _checks.real(
                "growth_factor", self.growth_factor, "a number from 1 to 2**127", lambda x: 1 <= x <= LARGEST
            ),
            "backoff_factor": _checks.real(
                "backoff_factor", self.backoff_factor, "a number above 0 and at most 1", lambda x: 0 < x <= 1
            ),
            "consecutive": _checks.flag("consecutive", self.consecutive),
        }
        for key, value in checked.items():
            object.__setattr__(self, key, value)
        if not self.min_scale <= self.init_scale <= self.max_scale:
            raise ConfigError(
                f"init_scale: expected a value from min_scale ({self.min_scale:g}) to max_scale "
                f"({self.max_scale:g}), found {self.init_scale:g}. Change it, or widen those limits."
            )

    @classmethod
    def like(cls, peer: str, **changes: Any) -> "LossScale":
        """The default scaler of the tool `peer`, such as "apex" or "deepspeed", with `changes` to any options."""
        preset = _PEERS.get(peer.strip().lower()) if isinstance(peer, str) else None
        if preset is None:
            raise ConfigError(f"LossScale.like: expected one of {listing(_PEERS, 20)}, found {show(peer)}.")
        known = [field.name for field in fields(cls)]
        if unknown := changes.keys() - known:
            raise ConfigError(
                f"LossScale.like: expected changes to {listing(known, 20)}, found {listing(sorted(unknown))}."
            )
        settings: dict[str, Any] = (
            {"init_scale": cls.init_scale, "min_scale": SMALLEST, "max_scale": LARGEST} | preset | changes
        )
        if "init_scale" not in changes:  # The peer's start gives way to the limits that the user asks for.
            floor, ceiling = (checked_scale(key, settings[key]) for key in ("min_scale", "max_scale"))
            settings["init_scale"] = min(max(settings["init_scale"], floor), ceiling)
        return cls(**settings)


def checked_scale(name: str, value: object) -> float:
    return _checks.real(name, value, "a number from 2**-126 to 2**127", lambda x: SMALLEST <= x <= LARGEST)


def static(scale: float) -> LossScale:
    """A scale that never moves. Its overflows still skip the step, and still count toward a stall."""
    return LossScale(init_scale=scale, min_scale=scale, max_scale=scale)


def single(value: float) -> float:
    """`value` rounded to fp32."""
    return float(np.float32(value))


_PEERS: dict[str, dict[str, Any]] = {
    "apex": {"max_scale": 2.0**24},
    "apex.fp16_utils": {"init_scale": 2.0**32, "growth_interval": 1000, "min_scale": 1.0},
    "deepspeed": {"growth_interval": 1000, "hysteresis": 2, "min_scale": 1.0},
    "fairseq": {"init_scale": 2.0**15},
    "flax": {"growth_interval": 2001},  # Flax grows one step after its interval of 2000.
    "jmp": {"min_scale": 1.0},
    "keras": {"init_scale": 2.0**15},
    "megatron": {"init_scale": 2.0**32, "growth_interval": 1000, "hysteresis": 2, "min_scale": 1.0},
    "mxnet": {"max_scale": 2.0**24},
    "torch": {},
}
