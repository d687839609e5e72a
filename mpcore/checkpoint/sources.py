"""Opening a checkpoint, ours or another tool's. The format is found by content.

`foreign.request` has the values that go in and out: `Live`, `LiveGroup`, `Hints` and `Note`.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

from mpcore._errors import CheckpointError, show, warn
from mpcore.checkpoint import container, schema
from mpcore.checkpoint.container import OnProgress, PathLike
from mpcore.checkpoint.foreign import detection, runs, settling
from mpcore.checkpoint.foreign.request import Hints, Live, Note, Request
from mpcore.checkpoint.tensor import Stored

Source: TypeAlias = PathLike | Sequence[PathLike]  # A file or a folder, or several that make one run.


@dataclass(frozen=True)
class Found:
    """Open files, as a checkpoint. Its tensors are read when they are fetched.

    Attributes:
        contents: As the adapter of `contents.framework` would have saved the run, but that `Contents.native` and
            `Optimizer.native` may lack what the file lacks, such as random generators.
        format: "mpcore", or a few words such as "torch zip (apex)".
        notes: What is exact, what is approximate and why, and what the file had lost. Our own format has none.
        checksummed: Whether the format has checksums. Without them `verify` proves only that all can be read.
        verify: Reads everything, and raises `CheckpointError` at damage. It takes an optional `OnProgress`.
    """

    contents: schema.Contents
    format: str
    notes: tuple[Note, ...]
    checksummed: bool
    verify: Callable[..., None]
    close: Callable[[], object]


@contextmanager
def about(source: Source, verb: str) -> Iterator[None]:
    """Say which files an error is about. No other function here does: wrap them in this."""
    first, *others = _paths(source, verb)
    with container.about(first, verb, *others):
        yield


@contextmanager
def opened(
    source: Source, live: Live | None = None, *, hints: Hints | None = None, tolerant: bool = False
) -> Iterator[Found]:
    """The files, open until the block ends. Nothing is verified yet, and nothing is warned of.

    With `tolerant`, for looking at a file, state that cannot be named is not refused. It gets the names
    `<unnamed>.0`, `<unnamed>.1` and so on, which `contents.weights` lacks, and a note says so.
    """
    found = _open(source, Request(live, hints or Hints(), tolerant))
    try:
        yield found
    finally:
        found.close()


@contextmanager
def loading(source: Source, live: Live | None = None) -> Iterator[schema.Contents]:
    """For an adapter's `load`: as `read`, and the files are closed when the block ends."""
    with opened(source, live) as found:
        yield _checked(found)


def read(source: Source, live: Live | None = None) -> schema.Contents:
    """The verified contents, with a warning of what is not exact. The files stay open while it is in use."""
    return _checked(_open(source, Request(live)))


def _checked(found: Found) -> schema.Contents:
    found.verify()
    if doubts := [note.text for note in found.notes if note.kind != "exact"]:
        warn(" ".join(doubts))
    return found.contents


def _paths(source: Source, verb: str = "read") -> list[PathLike]:
    paths: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    if not paths or not all(isinstance(path, str | os.PathLike) and "\0" not in os.fsdecode(path) for path in paths):
        raise CheckpointError(f"Cannot {verb}: expected a path as the first argument, found {show(source)}.")
    return paths


def _open(source: Source, request: Request) -> Found:
    paths = _paths(source)
    with request.closing:  # Closes the files on an error alone, since it is emptied before the block ends.
        if len(paths) == 1 and detection.format_of(paths[0]) == detection.OURS:
            reader = container.Reader(paths[0])
            request.closing.callback(reader.close)
            contents, name, checksummed, verify = schema.read(reader), detection.OURS, True, reader.verify
            contents = replace(contents, optimizers=[]) if request.hints.weights_only else contents
        else:
            contents, name, checksummed, tensors = runs.read(paths, request)
            verify = partial(_fetch_all, tensors)
        if request.live and settling.IMPORTED in contents.native:
            contents = settling.settled(contents, request.live, request)
        return Found(contents, name, tuple(request.notes), checksummed, verify, request.closing.pop_all().close)


def _fetch_all(tensors: Sequence[Stored], progress: OnProgress | None = None) -> None:
    advance = container.counter(progress, sum(tensor.nbytes for tensor in tensors))
    for tensor in tensors:
        advance(tensor.fetch().nbytes)
