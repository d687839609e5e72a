"""A folder of checkpoints, and where a save or a load goes when it is given one."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from mpcore import _checks
from mpcore._errors import CheckpointError, ConfigError, show, show_path
from mpcore.checkpoint import container, partials, series
from mpcore.checkpoint.background import Allocate, Writer, pageable, writer_of
from mpcore.checkpoint.series import Exchange
from mpcore.checkpoint.tensor import Stored

Put: TypeAlias = Callable[[Mapping[str, Stored], str], None]  # Takes a file's tensors and its manifest.
Write: TypeAlias = Callable[[container.PathLike, Mapping[str, Stored], str], None]  # The same, after a path.

_POLL = 0.02  # Seconds.


class Folder:
    """The checkpoints of one run. It takes the place of a path in `save`, `load` and `match`.

    Each `save` adds a numbered file, and removes old ones once the new one is whole. `load` takes the newest whole one.
    Other files in the folder are left alone.

    Args:
        path: The folder. The first save creates it.
        keep: How many whole checkpoints stay.
        background: Whether `save` returns as soon as it has copied the state, and leaves the writing to a thread. The
            memory for that one copy is kept for as long as the `Folder` is.
    """

    def __init__(self, path: container.PathLike, *, keep: int = 3, background: bool = True) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fsdecode(path):
            raise ConfigError(f"path: expected the path of a folder, found {show(path)}.")
        if os.path.exists(path) and not os.path.isdir(path):
            raise ConfigError(f"path: expected a folder, found the file {show_path(path)}. Pass a file as it is.")
        self._path = Path(os.fsdecode(path)).absolute()
        self._keep, self._background = _checks.count("keep", keep), _checks.flag("background", background)
        self._writer = writer_of(self._path)

    @property
    def latest(self) -> Path | None:
        """The newest checkpoint, or None if there is none. It waits for a write that is under way.

        The file is not checked, so a run whose files are all damaged gets an error from `load`, and not a fresh start.
        """
        with container.about(self, "read"), self._settled():
            return next((self._path / name for name in series.names(self._path)), None)

    def wait(self) -> None:
        """Wait for the end of a background write, and raise `CheckpointError` if it failed."""
        with container.about(self, "save"), self._settled() as writer:
            writer.raise_failure()
            name, writer.promised = writer.promised, None
            if name and name not in [x.target for x in series.under_way(self._path)] + series.names(self._path):
                raise CheckpointError(f"the first rank's background write of {show(name)} failed.")

    def __fspath__(self) -> str:
        return str(self._path)

    def __repr__(self) -> str:
        return f"Folder({show_path(self)}, keep={self._keep}, background={self._background})"

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_writer"}

    @contextmanager
    def _idle(self) -> Iterator[Writer]:
        self._writer = writer = writer_of(self._path)  # After a fork or a pickle it is another.
        with writer.idle():
            yield writer

    @contextmanager
    def _settled(self) -> Iterator[Writer]:
        """Also after the writes that other ranks have begun, for as long as they go forward."""
        now = begun = series.under_way(self._path)
        while any(x.is_growing and not x.is_ours for x in now) and any(x.path.exists() for x in begun):
            time.sleep(_POLL)
            now = series.under_way(self._path)
        with self._idle() as writer:
            yield writer


@contextmanager
def destination(
    path: container.PathLike,
    write: Write | None = None,
    *,
    tag: str | None = None,
    leads: bool = True,
    exchange: Exchange = series.alone,
    allocate: Allocate = pageable,
) -> Iterator[Put]:
    """For an adapter's `save`: a function that fetches the tensors, on this thread, and has them written.

    Args:
        path: A file or a `Folder`.
        write: Takes the place of `container.write`. It may run on another thread.
        tag: A digest of the state, if other processes may be saving the same one.
        leads: Whether this rank writes. The other ranks of a sharded run enter the block, and do not call the function.
        exchange: Among those ranks.
        allocate: Makes the memory for a background write's copy.
    """
    write_file = write or container.write
    if not isinstance(path, Folder):
        yield lambda tensors, manifest: write_file(path, tensors, manifest)
        return
    folder, keep = path._path, path._keep
    with path._idle() as writer, ExitStack() as unless_started:
        writer.raise_failure()
        name = None
        if leads:
            folder.mkdir(parents=True, exist_ok=True)
            name = series.next_name(folder, tag)
            notice = partials.beside(folder / name)  # Tells other processes of the write, before this call returns.
            notice.touch()
            unless_started.callback(notice.unlink, missing_ok=True)
        name = next(filter(None, exchange(name)))
        writer.promised = None
        is_seen = not leads and any(partial.target == name for partial in series.under_way(folder))
        exchange(None)  # All have looked.

        def put(tensors: Mapping[str, Stored], manifest: str) -> None:
            def finish() -> None:
                try:
                    write_file(folder / name, tensors, manifest)
                    series.prune(folder / name, keep, writer.whole)
                finally:
                    notice.unlink(missing_ok=True)

            if not path._background or not threading.main_thread().is_alive():  # At exit nothing waits for a thread.
                return finish()
            tensors = writer.copied(tensors, allocate)
            writer.start(name, finish)
            unless_started.pop_all()

        yield put
        writer.promised = name if is_seen else None


def holds_checkpoints(path: container.PathLike) -> bool:
    """Whether it is a `Folder`, or the path of one."""
    return isinstance(path, Folder) or (
        os.path.isdir(path) and bool(series.names(path) or series.under_way(Path(path)))
    )


def newest_whole(path: container.PathLike, exchange: Exchange = series.alone) -> tuple[container.Reader, str, str]:
    """A folder's checkpoint to load, open and verified; its name; and a warning, if it is not that of the last save."""
    folder = path if isinstance(path, Folder) else Folder(path)
    with folder._settled() as writer:
        failures = [f"In this process, {writer.failure}"] if writer.failure else []
    reader, name, reasons = series.newest_whole(folder._path, exchange)
    reasons = failures + reasons
    return reader, name, f"Went back to {show_path(folder._path / name)}. {' '.join(reasons)}" if reasons else ""
