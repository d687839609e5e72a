"""Replacing a file so that it is either the old one or the whole new one, whatever happens."""

import contextlib
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from mpcore.checkpoint import partials

_SYNC_PAUSE = 0.1  # Seconds.


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A temporary file that takes the place of `path` once the block has ended well."""
    target = Path(os.path.realpath(path))  # Through a symbolic link, as `open` would go.
    if target.exists() and not target.is_file():
        raise OSError(0, "it exists and is not a regular file")
    for each in partials.in_folder(target.parent):
        if each.target == partials.stem(target) and each.is_abandoned:
            each.remove()
    partial = partials.beside(target)
    try:
        with open(partial, "xb") as file:
            if target.exists():
                with contextlib.suppress(OSError):  # Some file systems have no modes.
                    shutil.copymode(target, partial)
            with _syncing(file):
                yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    with contextlib.suppress(OSError):  # Makes the rename durable, where a folder can be synced.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextlib.contextmanager
def _syncing(file: BinaryIO) -> Iterator[None]:
    """Keeps the disk busy while a large file is written, so that little is left for the last sync."""
    done, errors, descriptor = threading.Event(), list[OSError](), file.fileno()

    def sync() -> None:
        try:
            while not done.wait(_SYNC_PAUSE):
                os.fsync(descriptor)
        except OSError as error:  # The system reports it only once.
            errors.append(error)

    thread = threading.Thread(target=sync, daemon=True)
    with contextlib.suppress(RuntimeError):  # A save at exit can start no thread, and needs none.
        thread.start()
    try:
        yield
    finally:
        done.set()
        if thread.is_alive():
            thread.join()
    if errors:
        raise errors[0]
