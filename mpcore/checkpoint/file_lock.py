"""Processes that take turns at one file."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl


@contextlib.contextmanager
def turn(path: str | os.PathLike[str]) -> Iterator[None]:
    """One process at a time is inside, where the file system has locks. One that is killed ends its turn."""
    target = Path(os.path.realpath(path))
    lock = target.with_name(f".{os.fsdecode(os.fsencode(target.name)[:200])}.lock")
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            while sys.platform != "win32":
                file = held.enter_context(open(lock, "ab"))
                fcntl.flock(file, fcntl.LOCK_EX)
                with contextlib.suppress(FileNotFoundError):  # The one before deleted it, so that none is left behind.
                    if os.path.samestat(os.fstat(file.fileno()), lock.stat()):
                        break
                held.close()
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                lock.unlink()
