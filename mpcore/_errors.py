"""The one family of exceptions, and what their messages share."""

import os
import sys
import warnings
from collections.abc import Iterable
from types import FrameType


class Error(Exception):
    """The base of every error that mpcore raises."""


class ConfigError(Error, ValueError):
    """An option, a rule or a set-up that cannot work."""


class CheckpointError(Error):
    """Saved state that cannot be written, cannot be read, or does not fit the live objects."""


class StalledError(Error, RuntimeError):
    """`max_skips` steps in a row were skipped."""


def show(value: object, limit: int = 120) -> str:
    """A value for a message: short, and with control characters escaped."""
    text = repr(value)
    if not text.isprintable():
        text = text.encode("unicode_escape").decode()
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def listing(names: Iterable[object], limit: int = 5) -> str:
    """The first few of `names`, for a message."""
    every = list(names)
    text = ", ".join(map(show, every[:limit])) or "none"
    return f"{text} and {len(every) - limit} more" if len(every) > limit else text


def warn(message: str) -> None:
    """Warn at the line of the user's code that called into mpcore."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)


def show_path(path: str | os.PathLike[str]) -> str:
    return show(os.fspath(path), limit=1000)


_LIBRARIES = ("mpcore", "torch", "jax", "mxnet", "contextlib")


def beyond_fp16(names: Iterable[str], kind: type[Error]) -> Error:
    return kind(
        f"{listing(names)}: values beyond fp16's range of 65504 would become infinite. "
        "Name these in Policy(keep_fp32=...), or use bf16 in PyTorch or JAX."
    )


def no_average() -> Error:
    return ConfigError("This run keeps no average of its weights. Pass a decay to `wrap`, as in average=0.999.")
