"""Parts of an open file, which a parser passes over and which are read only when their tensor is fetched."""

import io
import math
import os
import struct
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

import numpy as np

from mpcore._dtypes import Array
from mpcore._errors import CheckpointError, show
from mpcore.checkpoint.tensor import CARRIERS, Stored

MAX_RANK, MAX_ELEMENTS = 32, 2**36
_WINDOW = 4096
HEAD = 4096  # Elements: enough to tell tensors apart, and cheap to read from each.


@dataclass(frozen=True, eq=False)
class Located(Stored):
    """A tensor that lies in a file in C order."""

    head: Callable[[], Array]  # Its first `HEAD` elements, flat and unchecked.
    place: Hashable  # Equal for tensors that shared their memory.


class Check(NamedTuple):
    """Reads a part of a file, and raises at damage."""

    size: int
    run: Callable[[], object]


class File:
    """It is closed once nothing refers to it, at the latest."""

    def __init__(self, stream: BinaryIO) -> None:
        self.stream, self.lock = stream, threading.Lock()
        self.close = weakref.finalize(self, stream.close)


@dataclass(frozen=True)
class Span:
    file: File
    start: int
    size: int

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Span":
        if os.path.exists(path) and not os.path.isfile(path):
            raise CheckpointError("expected a file, found a folder or a device.")
        file = File(open(path, "rb"))  # noqa: SIM115
        return cls(file, 0, os.fstat(file.stream.fileno()).st_size)

    @classmethod
    def of(cls, data: bytes | bytearray) -> "Span":
        return cls(File(io.BytesIO(data)), 0, len(data))

    def cut(self, start: int, size: int) -> "Span":
        if start < 0 or size < 0 or start + size > self.size:
            raise ValueError(f"it is cut short: expected {show(size)} bytes at {show(start)}, of {self.size:,}")
        return Span(self.file, self.start + start, size)

    def read(self, limit: int | None = None) -> bytes:
        with self.file.lock:
            self.file.stream.seek(self.start)
            return self.file.stream.read(self.size if limit is None else min(limit, self.size))

    def fill(self, buffer: memoryview, offset: int = 0) -> None:
        with self.file.lock:
            self.file.stream.seek(self.start + offset)
            if self.file.stream.readinto(buffer) != len(buffer):  # type: ignore[attr-defined]
                raise CheckpointError("the file became shorter while it was read. Wait until it has been written.")

    def array(self, dtype: str, shape: tuple[int, ...]) -> Array:
        """The values with which this span starts."""
        array = allocate(dtype, shape)
        self.fill(array.reshape(-1).view(np.uint8).data)
        return array

    def tensor(self, dtype: str, shape: tuple[int, ...], fetch: Callable[[], Array] | None = None) -> Located:
        count = math.prod(shape)
        if (size := count * CARRIERS[dtype].itemsize) != self.size:
            raise ValueError(f"expected {size:,} bytes for a tensor of shape {shape}, found {self.size:,}")
        return Located(
            dtype,
            shape,
            fetch or (lambda: self.array(dtype, shape)),
            lambda: self.array(dtype, (min(count, HEAD),)),
            (self, dtype, shape),
        )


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
        with span.file.lock:
            span.file.stream.seek(span.start + self.position)
            line = span.file.stream.readline(span.size - self.position)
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
