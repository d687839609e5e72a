"""Checks of the options that users pass."""

import math
import numbers
from collections.abc import Callable

from mpcore._errors import ConfigError, show


def real(name: str, value: object, expected: str, holds: Callable[[float], bool]) -> float:
    """`value` as a finite float for which `holds` is true; `expected` says that in words."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        try:
            number = float(value)
        except OverflowError:
            number = math.inf
        if math.isfinite(number) and holds(number):
            return number
    raise ConfigError(f"{name}: expected {expected}, found {show(value)}.")


def count(name: str, value: object) -> int:
    """`value` as a positive integer that fits the 32-bit counters of every back end."""
    return int(real(name, value, "a whole number from 1 to 2**31 - 1", lambda x: 1 <= x < 2**31 and x % 1 == 0))


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{name}: expected True or False, found {show(value)}.")
    return value


def decay(value: object) -> float | None:
    expected = "a decay from 0 to below 1, such as 0.999, or None for no average"
    return None if value is None else real("average", value, expected, lambda x: 0 <= x < 1)


def clip_norm(value: object) -> float | None:
    if value is None or (isinstance(value, float) and value == math.inf):
        return None
    return real("clip_norm", value, "a positive number, or None for no clipping", lambda x: x > 0)
