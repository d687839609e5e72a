"""Why a step cannot be fused, and what the user hears of that."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from mpcore._errors import ConfigError, show, warn
from mpcore.kernels import small_slots


class Unfusable(Exception):
    """The step must take the generic path, for the reason given."""


class Broken(Unfusable):
    """A kernel could not be built, or failed its check."""


@contextmanager
def building(device: object) -> Iterator[None]:
    """Any failure inside is a broken kernel: compilers and drivers raise all kinds."""
    try:
        yield
    except Exception as error:
        raise Broken(f"the kernel for {device} failed: {show(error, 300)}") from error


class Choice:
    """What the user's `fused` option allows. Only the kernels can work on small `slots`."""

    def __init__(self, fused: bool | None, slots: str = "fp32") -> None:
        if fused is False and slots != "fp32":
            raise small_slots.refusal(slots, "fused=False runs the optimizer itself, which needs fp32 state")
        self.insists, self._slots = fused is True or slots != "fp32", slots
        self.never = "fused=False" if fused is False else None  # Why no more steps will be fused.

    def path(self, backend: Callable[[], str], why_generic: str | None = None) -> str:
        """What `stats.path` says. `backend` may raise Unfusable."""
        try:
            return f"generic: {why}" if (why := why_generic or self.never) else backend()
        except Unfusable as reason:
            return f"generic: {reason}"

    def fall_back(self, reason: Unfusable) -> None:
        """Raise if the user insists. After a broken kernel, warn and stop trying."""
        if self.insists:
            raise self.refusal(str(reason)) from reason.__cause__
        if isinstance(reason, Broken):
            self.never = str(reason)
            warn(f"Taking the slower generic path from here on, because {reason}.")

    def refusal(self, reason: str) -> ConfigError:
        if self._slots == "fp32":
            return refusal(reason)
        return small_slots.refusal(self._slots, f"only a fused rule can work on them, and {reason}")


def refusal(reason: str) -> ConfigError:
    return ConfigError(f"fused=True, but {reason}. Leave `fused` out to run the optimizer itself on fp32 masters.")


@cache
def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None
