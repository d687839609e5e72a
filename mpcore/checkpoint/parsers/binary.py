"""Parts of an open file, which a parser passes over and which are read only when their tensor is fetched."""

import io
import math
import os
import struct
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from mpcore._dtypes import Array
from mpcore._errors import CheckpointError, show
from mpcore.checkpoint.tensor import CARRIERS, Stored

MAX_RANK, MAX_ELEMENTS = 32, 2**36
_WINDOW = 4096
_ROWS = 1 << 24  # Bytes that are read at a time where they cannot go straight to their place.
HEAD = 4096  # Elements: enough to tell tensors apart, and cheap to read from each.


@dataclass(frozen=True, eq=False)
class Located(Stored):
    """A tensor whose first values are cheap to read."""

    head: Callable[[], Array]  # Its first `HEAD` elements, flat and unchecked.
    place: Hashable  # Equal for tensors that shared their memory.


@dataclass(frozen=True, eq=False)
class InFile(Located):
    """One that lies in a file in C order."""

    span: "Span"
    fill: Callable[["Span", memoryview], None]  # Reads a part of `span`, and checks what can be checked.

    def slice(self, start: int, count: int) -> "InFile":
        """Some of its elements, flat."""
        width = CARRIERS[self.dtype].itemsize
        return self.span.cut(start * width, count * width).tensor(self.dtype, (count,), self.fill)

    def copy_to(self, target: Array) -> None:
        """Fill a part of a larger array, without a second copy of all the values."""
        if target.flags.c_contiguous:
            self.fill(self.span, target.reshape(-1).view(np.uint8).data)
            return
        row = target.size // len(target)
        step = max(1, _ROWS // (row * target.itemsize))
        for start in range(0, len(target), step):
            rows = target[start : start + step]
            rows[...] = self.slice(start * row, rows.size).fetch().reshape(rows.shape)


class Check(NamedTuple):
    """Reads a part of a file, and raises at damage."""

    size: int
    run: Callable[[], object]


class Tree(NamedTuple):
    """The plain values of a file or a folder."""

    values: Any
    checks: Sequence[Check]  # Together they read all of it.
    buffers: frozenset[str] = frozenset()  # The tensors that it says are no parameters.


class File:
    """It is closed once nothing refers to it, at the latest."""

    name = ""  # Only that of one among several is shown.

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._lock = stream, threading.Lock()
        self.close = weakref.finalize(self, stream.close)

    @contextmanager
    def at(self, position: int) -> Iterator[BinaryIO]:
        with self._lock:
            self._stream.seek(position)
            yield self._stream

    def read(self, start: int, size: int) -> bytes:
        with self.at(start) as stream:
            return stream.read(size)


class Shard:
    """A rank's file. It is open only while it is read, since a run may have more ranks than a process has files."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path, self.status = os.path.abspath(path), os.stat(path)
        self.name, self._last = os.path.basename(path), (0, b"")

    @contextmanager
    def at(self, position: int) -> Iterator[BinaryIO]:
        with open(self._path, "rb") as stream:
            now, before = os.fstat(stream.fileno()), self.status
            if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                raise CheckpointError("the file changed while it was read. Wait until it has been written.")
            stream.seek(position)
            yield stream

    def read(self, start: int, size: int) -> bytes:
        """An archive's index is read in many small parts, forwards and backwards, so their surroundings are kept."""
        first, data = self._last
        if not first <= start <= first + len(data) - size:
            with self.at(first := max(start - _WINDOW, 0)) as stream:
                data = stream.read(start - first + size + _WINDOW)
            self._last = (first, data) if size <= _WINDOW else self._last
        return data[start - first : start - first + size]

    def close(self) -> None:
        """Nothing is open."""


@contextmanager
def within(name: str) -> Iterator[None]:
    """Say which of a folder's files an error is about."""
    try:
        yield
    except CheckpointError as error:
        prefix = f"{show(name)}: " if name else ""
        raise CheckpointError(prefix + str(error).removeprefix(prefix)) from error.__cause__


@dataclass(frozen=True)
class Span:
    file: File | Shard
    start: int
    size: int

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Span":
        if os.path.exists(path) and not os.path.isfile(path):
            raise CheckpointError("expected a file, found a folder or a device.")
        stream = open(path, "rb")  # noqa: SIM115
        return cls(File(stream), 0, os.fstat(stream.fileno()).st_size)

    @classmethod
    def shard(cls, path: str | os.PathLike[str]) -> "Span":
        if os.path.exists(path) and not os.path.isfile(path):
            raise CheckpointError("expected a file, found a folder or a device.")
        return cls(file := Shard(path), 0, file.status.st_size)

    @classmethod
    def of(cls, data: bytes | bytearray) -> "Span":
        return cls(File(io.BytesIO(data)), 0, len(data))

    def cut(self, start: int, size: int) -> "Span":
        if start < 0 or size < 0 or start + size > self.size:
            raise ValueError(f"it is cut short: expected {show(size)} bytes at {show(start)}, of {self.size:,}")
        return Span(self.file, self.start + start, size)

    def read(self, limit: int | None = None) -> bytes:
        return self.file.read(self.start, self.size if limit is None else min(limit, self.size))

    def fill(self, buffer: memoryview, offset: int = 0) -> None:
        with self.file.at(self.start + offset) as stream:
            if stream.readinto(buffer) != len(buffer):  # type: ignore[attr-defined]
                raise CheckpointError("the file became shorter while it was read. Wait until it has been written.")

    def array(self, dtype: str, shape: tuple[int, ...], fill: Callable[["Span", memoryview], None] = fill) -> Array:
        """The values with which this span starts."""
        array = allocate(dtype, shape)
        fill(self, array.reshape(-1).view(np.uint8).data)
        return array

    def tensor(self, dtype: str, shape: tuple[int, ...], fill: Callable[["Span", memoryview], None] = fill) -> InFile:
        count = math.prod(shape)
        if (size := count * CARRIERS[dtype].itemsize) != self.size:
            raise ValueError(f"expected {size:,} bytes for a tensor of shape {shape}, found {self.size:,}")
        return InFile(
            dtype,
            shape,
            lambda: self.array(dtype, shape, fill),
            lambda: self.array(dtype, (min(count, HEAD),)),
            (self, dtype, shape),
            self,
            fill,
        )


class Window:
    """A span as the file that `zipfile` reads."""

    def __init__(self, span: Span) -> None:
        self._span, self._position = span, 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._span.size)[whence]) < 0:
            raise OSError("it lies before the start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        start = min(self._position, self._span.size)
        data = self._span.cut(start, self._span.size - start).read(None if size < 0 else size)
        self._position += len(data)
        return data


class Cursor:
    """Walks through a span. What would pass its end raises a ValueError."""

    def __init__(self, span: Span) -> None:
        self._span, self.position = span, 0
        self._window, self._window_start = b"", 0  # Parsers read a few bytes at a time.

    def take(self, size: int) -> Span:
        taken = self._span.cut(self.position, size)
        self.position += size
        return taken

    def read(self, size: int) -> bytes:
        start = self.position - self._window_start
        if not 0 <= size <= len(self._window) - start:
            ahead = max(size, min(_WINDOW, self._span.size - self.position)) if size >= 0 else size
            self._window, self._window_start, start = self._span.cut(self.position, ahead).read(), self.position, 0
        self.position += size
        return self._window[start : start + size]

    def readline(self) -> bytes:
        span = self._span
        with span.file.at(span.start + self.position) as stream:
            line = stream.readline(span.size - self.position)
        self.position += len(line)
        return line

    def unpack(self, codes: str) -> tuple[int, ...]:
        return struct.unpack(codes, self.read(struct.calcsize(codes)))

    def tensor(self, dtype: str, shape: tuple[int, ...]) -> Located:
        return self.take(math.prod(shape) * CARRIERS[dtype].itemsize).tensor(dtype, shape)

    def finish(self) -> None:
        if left := self._span.size - self.position:
            raise ValueError(f"expected its end, found {left:,} more bytes")


def checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    sound = len(shape) <= MAX_RANK and all(type(n) is int and 0 <= n <= MAX_ELEMENTS for n in shape)
    if not sound or math.prod(max(n, 1) for n in shape) > MAX_ELEMENTS:
        raise ValueError(f"a tensor claims an impossible shape of {len(shape):,} axes")
    return tuple(shape)


def allocate(dtype: str, shape: tuple[int, ...]) -> Array:
    try:
        return np.zeros(shape, CARRIERS[dtype])
    except MemoryError:
        raise CheckpointError(f"a tensor of shape {shape} does not fit in memory.") from None
