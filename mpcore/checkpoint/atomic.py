"""Replacing a file so that it is either the old one or the whole new one, whatever happens."""

import contextlib
import os
import re
import secrets
import shutil
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_SYNC_PAUSE = 0.1  # Seconds.


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A temporary file that takes the place of `path` once the block has ended well."""
    target = Path(os.path.realpath(path))  # Through a symbolic link, as `open` would go.
    if target.exists() and not target.is_file():
        raise OSError(0, "it exists and is not a regular file")
    prefix = f".{os.fsdecode(os.fsencode(target.name)[:200])}."
    _remove_abandoned(target.parent, prefix)
    partial = target.with_name(f"{prefix}{secrets.token_hex(8)}.partial")
    try:
        with _locked(partial) as file:
            if target.exists():
                with contextlib.suppress(OSError):  # Some file systems have no modes.
                    shutil.copymode(target, partial)
            with _syncing(file):
                yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # It cannot rename an open file. Elsewhere the lock holds to the end.
                file.close()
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


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    """A new file. Until it is locked, another writer may take it for abandoned, and then it is made again."""
    while True:
        with open(path, "xb") as file:
            _lock(file, wait=True)
            if path.exists():
                yield file
                return


def _lock(file: BinaryIO, *, wait: bool = False) -> bool:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            return True
    return False


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """Delete what killed writers left. A live writer holds a lock on its file."""
    pattern = re.compile(re.escape(prefix) + r"[0-9a-f]{16}\.partial")
    with contextlib.suppress(OSError):
        for path in filter(lambda path: pattern.fullmatch(path.name), folder.iterdir()):
            with open(path, "r+b") as file:
                if _lock(file):
                    path.unlink()
