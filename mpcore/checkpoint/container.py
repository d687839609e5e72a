"""The file: a valid safetensors file with a version and checksums, written and read as a stream.

The safetensors library has no incremental writer, orders its metadata at random, and reads through a memory
map whose pages count against the process. So this module speaks the format itself.
"""

import json
import os
import struct
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mpcore._dtypes import Array
from mpcore._errors import CheckpointError, listing, show, show_path
from mpcore.checkpoint.atomic import replacing
from mpcore.checkpoint.tensor import CARRIERS, ENCODINGS, Stored

PathLike: TypeAlias = str | os.PathLike[str]
OnProgress: TypeAlias = Callable[[int, int], object]  # Takes the bytes done and the bytes in all.

VERSION = 1
MAX_HEADER = 100_000_000  # The limit of stock safetensors readers.
_MAX_RANK = 32
PIECE = 1 << 20  # Small enough to be still in the cache when its checksum is taken.
WAY_OUT = "Use an earlier checkpoint, or copy this one again."
_START = b'{"__metadata__":{"format":"mpcore"'


class TooNew(CheckpointError):
    """A file that is not damaged, and that this release cannot read."""


@contextmanager
def about(path: PathLike, verb: str, *others: PathLike) -> Iterator[None]:
    """Say which file an error is about."""
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise CheckpointError(f"Cannot {verb}: expected a path as the first argument, found {show(path)}.")
    files = " with ".join(map(show_path, (path, *others)))
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"Cannot {verb} {files}: {error}") from error.__cause__
    except OSError as error:
        raise CheckpointError(f"Cannot {verb} {files}: {error.strerror or error}.") from error


def counter(progress: OnProgress | None, total: int) -> Callable[[int], None]:
    """A function to be told of each piece of `total` bytes."""
    done = 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        if progress:
            progress(done, total)

    return advance


def ordered(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """As `write` fetches them: widest first, so that every tensor is aligned for readers that map the file."""
    return dict(sorted(tensors.items(), key=lambda item: (-CARRIERS[item[1].dtype].itemsize, item[0])))


def write(path: PathLike, tensors: Mapping[str, Stored], manifest: str, progress: OnProgress | None = None) -> None:
    tensors = ordered(tensors)
    checksums = dict.fromkeys(tensors, 0)
    draft = _header(tensors, checksums, manifest)  # Checksums have a fixed width, so this has the final size.
    advance = counter(progress, sum(tensor.nbytes for tensor in tensors.values()))
    with replacing(path) as file:
        file.write(draft)
        for key, tensor in tensors.items():
            for piece in pieces(fetch(key, tensor)):
                checksums[key] = zlib.crc32(piece, checksums[key])
                advance(file.write(piece))
            piece = memoryview(b"")  # Lets go of this tensor before the next is fetched.
        file.seek(0)
        file.write(_header(tensors, checksums, manifest))


def fetch(key: str, tensor: Stored) -> Array:
    array = tensor.fetch()
    if array.shape != tensor.shape:
        raise CheckpointError(f"{show(key)} changed from shape {tensor.shape} to {array.shape} meanwhile.")
    return np.asarray(array, CARRIERS[tensor.dtype], order="C")


def pieces(array: Array) -> Iterator[memoryview]:
    data = array.reshape(-1).view(np.uint8).data
    return (data[start : start + PIECE] for start in range(0, len(data), PIECE))


def _header(tensors: Mapping[str, Stored], checksums: Mapping[str, int], manifest: str) -> bytes:
    table = {key: {"crc32": f"{checksums[key]:08x}", "encoding": x.encoding} for key, x in tensors.items()}
    header: dict[str, Any] = {
        "__metadata__": {
            "format": "mpcore",
            "version": str(VERSION),
            "tensors": dumps(table),
            "manifest": manifest,
        }
    }
    offset = 0
    for key, tensor in tensors.items():
        header[key] = {
            "dtype": tensor.dtype,
            "shape": tensor.shape,
            "data_offsets": (offset, offset + tensor.nbytes),
        }
        offset += tensor.nbytes
    header["__metadata__"]["crc32"] = header_checksum(header)
    text = dumps(header).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER:
        raise CheckpointError(
            f"expected a header of at most {MAX_HEADER:,} bytes, found {len(text):,}. "
            "Keep large values in `extra` as arrays, not as lists or strings."
        )
    return struct.pack("<Q", len(text)) + text


def dumps(value: Any, *, sort: bool = False) -> str:
    return json.dumps(value, separators=(",", ":"), sort_keys=sort, allow_nan=False)


def header_checksum(header: Mapping[str, Any]) -> str:
    """Over what the header means, not its bytes, so that a stock writer may lay the file out anew."""
    meaning = {key: [entry["dtype"], entry["shape"]] for key, entry in header.items() if key != "__metadata__"}
    metadata = {key: value for key, value in header["__metadata__"].items() if key != "crc32"}
    return f"{zlib.crc32(dumps([metadata, meaning], sort=True).encode()):08x}"


def starts_as_ours(path: PathLike) -> bool:
    """Whether `write` made the file, whatever has happened to the rest of it."""
    with open(path, "rb") as file:
        return file.read(8 + len(_START))[8:] == _START


class _Extent(NamedTuple):
    start: int
    size: int
    checksum: int


class Reader:
    """An open file with a sound header. It stays readable when a later save replaces its path."""

    def __init__(self, path: PathLike) -> None:
        if os.path.exists(path) and not os.path.isfile(path):
            raise CheckpointError("expected a file, found a folder or a device.")
        self._file = open(path, "rb")  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._extents: dict[str, _Extent] = {}
        self.tensors: dict[str, Stored] = {}
        try:
            with malformed("header"):
                self.manifest = self._open()
        except BaseException:
            self.close()
            raise

    def verify(self, progress: OnProgress | None = None) -> None:
        """Check every tensor, through one small buffer."""
        buffer = memoryview(bytearray(PIECE))
        advance = counter(progress, sum(extent.size for extent in self._extents.values()))
        for key, extent in self._extents.items():
            self._fill(key, (buffer[: extent.size - done] for done in range(0, extent.size, PIECE)))
            advance(extent.size)

    def _fetch(self, key: str, dtype: str, shape: tuple[int, ...]) -> Array:
        array = np.empty(shape, CARRIERS[dtype])
        self._fill(key, pieces(array))
        return array

    def _fill(self, key: str, buffers: Iterator[memoryview]) -> None:
        extent, checksum = self._extents[key], 0
        with self._lock:
            self._file.seek(extent.start)
            for piece in buffers:
                checksum = zlib.crc32(piece[: self._file.readinto(piece)], checksum)
        if checksum != extent.checksum:
            raise CheckpointError(
                f"tensor {show(key)} is damaged: expected checksum {extent.checksum:08x}, "
                f"found {checksum:08x}. {WAY_OUT}"
            )

    def _open(self) -> str:
        size = os.fstat(self._file.fileno()).st_size
        header = self._read_header(size)
        metadata = header.get("__metadata__") or {}
        if metadata.get("format") != "mpcore":
            raise CheckpointError(
                f"expected format 'mpcore' in its metadata, found {show(metadata.get('format'))}. "
                "A plain safetensors file goes to `load` or to `mpcore convert`."
            )
        if metadata["version"] != str(VERSION):  # Before the checksum, which a later version may redefine.
            as_ours = header_checksum(header | {"__metadata__": metadata | {"version": str(VERSION)}})
            raise (CheckpointError if as_ours == metadata.get("crc32") else TooNew)(
                f"expected format version {VERSION}, found {show(metadata['version'])}. "
                "A newer mpcore wrote it: upgrade this one."
            )
        if (found := header_checksum(header)) != metadata["crc32"]:
            raise CheckpointError(
                f"the header is damaged: expected checksum {show(metadata['crc32'])}, found {found!r}. {WAY_OUT}"
            )
        del header["__metadata__"]
        table, data = json.loads(metadata["tensors"]), self._file.tell()
        end = 0
        for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            tensor = self.tensors[key] = self._tensor(key, entry, table[key]["encoding"])
            if entry["data_offsets"] != [end, end + tensor.nbytes]:
                raise CheckpointError(
                    f"tensor {show(key)} is damaged: expected offsets {show([end, end + tensor.nbytes])} for "
                    f"its shape, found {show(entry['data_offsets'])}. {WAY_OUT}"
                )
            self._extents[key] = _Extent(data + end, tensor.nbytes, int(table[key]["crc32"], 16))
            end += tensor.nbytes
        if data + end != size:
            state = "cut short" if size < data + end else "too long"
            raise CheckpointError(f"the file is {state}: expected {data + end:,} bytes, found {size:,}. {WAY_OUT}")
        return str(metadata["manifest"])

    def _read_header(self, size: int) -> Any:
        start = self._file.read(9)
        if len(start) < 9:
            raise CheckpointError(f"the file is cut short: expected a header, found {size} bytes. {WAY_OUT}")
        if start[8:] != b"{":
            raise CheckpointError(
                f"expected a safetensors file written by mpcore's `save`, found one that starts with {start!r}. "
                "If a framework wrote it, use `load`, `mpcore convert` or that framework's own loader."
            )
        (length,) = struct.unpack_from("<Q", start)
        if not 2 <= length <= min(size - 8, MAX_HEADER):
            raise CheckpointError(
                f"the file is cut short or damaged: expected a header of at most {min(size - 8, MAX_HEADER):,} "
                f"bytes, found one that claims {length:,}. {WAY_OUT}"
            )
        return json.loads((b"{" + self._file.read(length - 1)).decode())

    def _tensor(self, key: str, entry: Mapping[str, Any], encoding: str) -> Stored:
        dtype, shape = entry["dtype"], tuple(entry["shape"])
        if encoding not in (known := ("plain", *ENCODINGS)):
            raise TooNew(
                f"tensor {show(key)}: expected the encodings {listing(known)}, found {show(encoding)}. Upgrade mpcore."
            )
        if dtype not in CARRIERS:
            raise TooNew(f"tensor {show(key)} has the unknown dtype {show(dtype)}. Upgrade mpcore.")
        sound = len(shape) <= _MAX_RANK and all(type(n) is int and 0 <= n < 2**48 for n in shape)
        if not sound or np.prod([max(n, 1) for n in shape], dtype=object) >= 2**56:
            raise CheckpointError(f"tensor {show(key)} claims the impossible shape {show(shape)}. {WAY_OUT}")
        return Stored(dtype, shape, partial(self._fetch, key, dtype, shape), encoding=encoding)


@contextmanager
def malformed(part: str) -> Iterator[None]:
    """Turn whatever a wrong structure makes the parser stumble over into our own error."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, struct.error) as error:
        raise CheckpointError(f"the {part} is damaged: {show(error, 300)}. {WAY_OUT}") from error
