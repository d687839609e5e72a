"""One write at a time, from a copy of the state, on a thread of its own."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from multiprocessing.util import Finalize
from pathlib import Path
from typing import TypeAlias

import numpy as np

from mpcore._dtypes import Array
from mpcore._errors import CheckpointError, show, show_path
from mpcore._signals import signals_held
from mpcore.checkpoint import container, series
from mpcore.checkpoint.tensor import CARRIERS, Direct, Stored

Allocate: TypeAlias = Callable[[int], Array]  # Gives so many bytes.

_ALIGNMENT = 64

_writers: weakref.WeakValueDictionary[tuple[int, str], "Writer"] = weakref.WeakValueDictionary()


def pageable(size: int) -> Array:
    return np.empty(size, np.uint8)


def writer_of(folder: Path) -> "Writer":
    """All the `Folder`s of one path share it. A forked process has none of its parent's threads, and gets its own."""
    return _writers.setdefault((os.getpid(), os.path.realpath(folder)), Writer(folder))


class Writer:
    def __init__(self, folder: Path) -> None:
        self._folder, self._lock, self._buffer = folder, threading.RLock(), pageable(0)
        self._done = threading.Event()  # `Thread.join` takes a thread for ended if Ctrl-C interrupts it.
        self._done.set()
        self._cancel_report: Callable[[], None] = lambda: None
        self.failure: str | None = None  # Of a write, until it is raised.
        self.promised: str | None = None  # The file that another rank writes for this one.
        self.whole: set[series.Identity] = set()

    @contextmanager
    def idle(self) -> Iterator[None]:
        """No write is under way at the start of this block, and no other thread or signal handler starts one."""
        with signals_held(), self._lock:
            self._done.wait()
            yield

    def raise_failure(self) -> None:
        if failure := self.failure:
            self.failure = None
            self._cancel_report()
            raise CheckpointError(failure)

    def copied(self, tensors: Mapping[str, Stored], allocate: Allocate) -> dict[str, Stored]:
        """The memory is kept for the next call: getting new pages takes longer than filling them."""
        tensors = container.ordered(tensors)  # The order in which other ranks join the gathering.
        starts = [0, *accumulate(x.nbytes + -x.nbytes % _ALIGNMENT for x in tensors.values())]
        if self._buffer.size < starts[-1]:
            self._buffer = pageable(0)
            try:
                self._buffer = allocate(starts[-1] + starts[-1] // 128)  # With room for an `extra` that grows.
            except (MemoryError, OSError) as error:
                raise CheckpointError(
                    f"there is no memory for a copy of {starts[-1]:,} bytes. Pass background=False to the Folder."
                ) from error
        return {key: self._copy(key, x, start) for (key, x), start in zip(tensors.items(), starts, strict=False)}

    def _copy(self, key: str, tensor: Stored, start: int) -> Stored:
        copy = self._buffer[start : start + tensor.nbytes].view(CARRIERS[tensor.dtype]).reshape(tensor.shape)
        if isinstance(tensor, Direct):
            tensor.fill(copy)
        else:
            copy[...] = container.fetch(key, tensor)
        return Stored(tensor.dtype, tensor.shape, lambda: copy, encoding=tensor.encoding)

    def start(self, name: str, write: Callable[[], None]) -> None:
        """Within `idle`."""
        # Unlike `atexit`, this also runs at the end of a process that `multiprocessing` forked, and only in its owner.
        self._cancel_report = Finalize(None, self._report, exitpriority=0).cancel
        writes, done = [write], threading.Event()

        def run() -> None:
            try:
                writes.pop()()  # The copy is let go of before the next save begins.
                self._cancel_report()
            except BaseException as error:
                cause = error.strerror if isinstance(error, OSError) and error.strerror else None
                cause = cause or (str(error).rstrip(".") if isinstance(error, CheckpointError) else show(error, 300))
                self.failure = f"the background write of {show(name)} failed: {cause}. Older checkpoints were kept."
            finally:
                done.set()

        self._done = done
        try:
            threading.Thread(target=run, name="mpcore-save", daemon=False).start()
        except RuntimeError:  # The system has no thread to spare.
            run()

    def _report(self) -> None:
        self._done.wait()
        if self.failure:
            print(f"mpcore: Cannot save {show_path(self._folder)}: {self.failure}", file=sys.stderr, flush=True)
