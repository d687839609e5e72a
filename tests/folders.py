"""A disk that is slow or full, for background saves."""

import errno
import os
import threading
from contextlib import contextmanager
from unittest import mock

from mpcore.checkpoint.background import Writer


@contextmanager
def writes_held(then=0.0):
    """A background write that is started inside does nothing until so many seconds after the block."""
    go, start = threading.Event(), Writer.start

    def later(writer, name, write):
        start(writer, name, lambda: go.wait(60) and write())

    with mock.patch.object(Writer, "start", later):
        try:
            yield
        finally:
            threading.Timer(then, go.set).start()


def disk_is_full():
    return mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
