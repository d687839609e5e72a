"""The hidden files of writes that are under way. Each one's name says which process on which machine writes it.

File locks cannot say that: on many clusters they bind one machine only, and yet taking one succeeds.
"""

import contextlib
import hashlib
import os
import re
import secrets
import socket
import sys
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

ABANDONED_AFTER = 12 * 3600  # Seconds without a change, for a writer whose process we cannot see.
STALLED_AFTER = 30  # Seconds without a change, after which nobody waits for it.

# Earlier releases named no writer.
_NAME = re.compile(r"\.(.+)\.(?:([0-9a-f]{12}-[0-9]{1,9})-[0-9a-f]{8}|[0-9a-f]{16})\.partial", re.DOTALL)


class Partial(NamedTuple):
    path: Path
    target: str  # The `stem` of the file that it will become.
    writer: str
    age: float  # Seconds since its last change.

    @property
    def is_abandoned(self) -> bool:
        return self.age > ABANDONED_AFTER or has_ended(self.writer)

    @property
    def is_growing(self) -> bool:
        return abs(self.age) < STALLED_AFTER and not has_ended(self.writer)

    @property
    def is_ours(self) -> bool:
        return self.writer == this_process()

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()


def stem(target: Path) -> str:
    """As much of its name as leaves room for the rest."""
    return os.fsdecode(os.fsencode(target.name)[:200])


def beside(target: Path) -> Path:
    """A new name for a write to `target`."""
    return target.with_name(f".{stem(target)}.{this_process()}-{secrets.token_hex(4)}.partial")


def in_folder(folder: Path) -> list[Partial]:
    found = []
    with contextlib.suppress(OSError):
        for match in filter(None, map(_NAME.fullmatch, os.listdir(folder))):
            with contextlib.suppress(OSError):  # It was finished meanwhile.
                age = time.time() - (folder / match[0]).lstat().st_mtime
                found.append(Partial(folder / match[0], match[1], match[2] or "", age))
    return found


def this_process() -> str:
    return f"{_machine()}-{os.getpid()}"


def has_ended(process: str) -> bool:
    """Whether we know that it has. Of a process elsewhere we know nothing."""
    machine, _, pid = process.partition("-")
    if machine != _machine() or sys.platform == "win32":  # There, signal 0 is Ctrl-C.
        return False
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


@cache
def _machine() -> str:
    """The same for processes that see each other's ids. Containers may share a host name, and still not do so."""
    marks = [socket.gethostname()]
    with contextlib.suppress(OSError):
        marks += Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")
    return hashlib.sha256(ascii(marks).encode()).hexdigest()[:12]
