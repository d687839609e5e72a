"""Opening a checkpoint, ours or another tool's. The format is found by content.

`foreign.request` has the values that go in and out: `Live`, `LiveGroup`, `Hints` and `Note`.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

from mpcore._errors import CheckpointError, show, warn
from mpcore.checkpoint import container, folder, schema, series
from mpcore.checkpoint.container import OnProgress, PathLike
from mpcore.checkpoint.foreign import detection, fill_gaps, runs
from mpcore.checkpoint.foreign.request import Hints, Live, Note, Request

Source: TypeAlias = PathLike | Sequence[PathLike]  # A file or a folder, or several that make one run.


@dataclass(frozen=True)
class Found:
    """Open files, as a checkpoint. Its tensors are read when they are fetched.

    Attributes:
        contents: As the adapter of `contents.framework` would have saved the run, but that `Contents.native` and
            `Optimizer.native` may lack what the file lacks, such as random generators.
        format: "mpcore", or a few words such as "torch zip (apex)".
        notes: What is exact, what is approximate and why, and what the file had lost. Of our own format, only a
            `Folder` has any.
        verify: Reads everything, and raises `CheckpointError` at damage.
    """

    contents: schema.Contents
    format: str
    notes: tuple[Note, ...]
    verify: Callable[[], None]


@contextmanager
def about(source: Source, verb: str) -> Iterator[None]:
    """Say which files an error is about. No other function here does: wrap them in this."""
    first, *others = _paths(source, verb)
    with container.about(first, verb, *others):
        yield


@contextmanager
def opened(
    source: Source,
    live: Live | None = None,
    *,
    hints: Hints | None = None,
    tolerant: bool = False,
    exchange: series.Exchange = series.alone,
) -> Iterator[Found]:
    """The files, open until the block ends. Nothing is warned of, and only a `Folder`'s file is verified yet.

    The ranks that `exchange` reaches open the same file of a `Folder`.

    With `tolerant`, for looking at a file, state that cannot be named is not refused. It gets the names
    `<unnamed>.0`, `<unnamed>.1` and so on, which `contents.weights` lacks, and a note says so.
    """
    paths, request = _paths(source), Request(live, hints or Hints(), tolerant)
    verify: Callable[[], None]
    with request.closing:
        if len(paths) == 1 and (ours := _ours(paths[0], request, exchange)):
            contents, name, verify = schema.read(ours[0]), detection.OURS, ours[1]
            contents = replace(contents, optimizers=[]) if request.hints.weights_only else contents
        else:
            files = [file for path in paths for file in detection.parse(path, request)]
            contents, verify = runs.read(files, request), partial(detection.verify, files)
            name = contents.native[fill_gaps.IMPORTED]
        if live and fill_gaps.IMPORTED in contents.native:
            contents = fill_gaps.filled(contents, live, request)
        yield Found(contents, name, tuple(request.notes), verify)


@contextmanager
def loading(
    source: Source, live: Live | None = None, exchange: series.Exchange = series.alone
) -> Iterator[schema.Contents]:
    """For an adapter's `load`: the verified contents, with a warning of what is not exact."""
    with opened(source, live, exchange=exchange) as found:
        found.verify()
        if doubts := [note.text for note in found.notes if note.kind != "exact"]:
            warn(" ".join(doubts))
        yield found.contents


def verified(path: PathLike, progress: OnProgress | None = None) -> tuple[str, bool]:
    """Read all of a file or a folder, whether or not it holds a run. Returns its format, and if that has checksums."""
    with (request := Request(hints=Hints(weights_only=True))).closing:
        if detection.format_of(path) == detection.OURS:
            schema.read(reader := request.closing.enter_context(closing(container.Reader(path))))
            reader.verify(progress)
            return detection.OURS, True
        detection.verify(files := detection.parse(path, request), progress)
        rows = [(detection.FORMATS.get(file.format), file) for file in files]
        return detection.format_name(files), all(row and row.checks and file.checks for row, file in rows)


def _ours(
    path: PathLike, request: Request, exchange: series.Exchange
) -> tuple[container.Reader, Callable[[], None]] | None:
    """The open file and what is left to verify, if it has our format."""
    if folder.holds_checkpoints(path):
        reader, name, warning = folder.newest_whole(path, exchange)
        request.closing.callback(reader.close)
        request.note("exact", f"The folder's newest whole checkpoint is {show(name)}.")
        if warning:
            request.note("lost", warning)
        return reader, lambda: None
    if detection.format_of(path) != detection.OURS:
        return None
    reader = request.closing.enter_context(closing(container.Reader(path)))
    return reader, reader.verify


def _paths(source: Source, verb: str = "read") -> list[PathLike]:
    paths: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    if not paths or not all(isinstance(path, str | os.PathLike) and "\0" not in os.fsdecode(path) for path in paths):
        raise CheckpointError(f"Cannot {verb}: expected a path as the first argument, found {show(source)}.")
    return paths
