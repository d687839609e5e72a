"""A file as a list of its parts, so that its tensors are fetched one at a time as it is written."""

import struct
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np

from mpcore._dtypes import Array
from mpcore._errors import CheckpointError, show
from mpcore.checkpoint import container
from mpcore.checkpoint.moving.layouts import Transposed
from mpcore.checkpoint.parsers.inert_pickle import Inert
from mpcore.checkpoint.tensor import CARRIERS, Stored, from_numpy

Part: TypeAlias = bytes | Stored


@dataclass(frozen=True, eq=False)
class Piecewise(Stored):
    """A tensor that is made as it is written, so that it need not be in memory beside its source."""

    pieces: Callable[[], Iterator[Array]]

    @classmethod
    def of(cls, dtype: str, shape: tuple[int, ...], pieces: Callable[[], Iterator[Array]]) -> "Piecewise":
        return cls(
            dtype, shape, lambda: np.concatenate([np.zeros(0, CARRIERS[dtype]), *pieces()]).reshape(shape), pieces
        )


class Output(NamedTuple):
    parts: Sequence[Part] = ()
    records: Mapping[str, Part] = {}  # Those of a zip archive, in the place of `parts`.

    @property
    def tensor_bytes(self) -> int:
        return sum(part.nbytes for part in (*self.parts, *self.records.values()) if isinstance(part, Stored))

    def write(self, file: IO[bytes], advance: Callable[[int], None]) -> None:
        _write(file, self.parts, advance)
        if self.records:
            with zipfile.ZipFile(file, "w") as archive:
                for name, part in self.records.items():
                    record = zipfile.ZipInfo(name)
                    record.file_size = part.nbytes if isinstance(part, Stored) else len(part)
                    with archive.open(record, "w") as inner:
                        _write(inner, [part], advance)


def _write(file: IO[bytes], parts: Iterable[Part], advance: Callable[[int], None]) -> None:
    for part in parts:
        if isinstance(part, bytes):
            file.write(part)
        else:
            for size in map(file.write, _pieces(part)):
                advance(size)


def _pieces(tensor: Stored) -> Iterator[memoryview]:
    """A transposed tensor is copied some rows at a time, so that it is never in memory twice."""
    if isinstance(tensor, Piecewise):
        yield from (piece for array in tensor.pieces() for piece in container.pieces(array))
        return
    if not isinstance(tensor, Transposed) or not tensor.nbytes:
        yield from container.pieces(np.ascontiguousarray(tensor.fetch()))
        return
    view = np.atleast_1d(tensor.view())
    step = max(1, 16 * container.PIECE * len(view) // view.nbytes)
    for start in range(0, len(view), step):
        yield from container.pieces(np.ascontiguousarray(view[start : start + step]))


class Raw(NamedTuple):
    """Instructions that go into a pickle as they are."""

    parts: Sequence[Part]


def pickled(value: Any, protocol: int, tensor: Callable[[Stored], Any]) -> list[Part]:
    """The inverse of `inert_pickle.load`: an `Inert` becomes a call. Python's pickler would import what it names."""
    return [bytes([0x80, protocol]), *instructions(value, tensor), b"."]


def instructions(value: Any, tensor: Callable[[Stored], Any]) -> Iterator[Part]:
    def each(items: Iterable[Any]) -> Iterator[Part]:
        return (part for item in items for part in instructions(item, tensor))

    match value:
        case None | bool():
            yield {None: b"N", True: b"\x88", False: b"\x89"}[value]
        case np.generic():
            yield from each([value.item()])
        case int() if value.bit_length() < 2000:
            yield bytes([0x8A, size := value.bit_length() // 8 + 1]) + value.to_bytes(size, "little", signed=True)
        case float():
            yield b"G" + struct.pack(">d", value)
        case str():
            yield b"X" + struct.pack("<I", len(data := value.encode(errors="surrogatepass"))) + data
        case bytes():
            yield from each([Inert("_codecs.encode", (value.decode("latin-1"), "latin1"))])
        case Stored() | np.ndarray():
            yield from each([tensor(value if isinstance(value, Stored) else from_numpy(value))])
        case Raw():
            yield from value.parts
        case Inert():
            yield from (named(value.name), *each([value.args]), b"R")
            yield from () if value.state is None else (*each([value.state]), b"b")
        case Counter():
            yield from each([Inert("collections.Counter", (dict(value),))])
        case set() | frozenset():
            yield from each([Inert("builtins.set", (sorted(value, key=repr),))])
        case Mapping():
            yield from each([Inert("collections.OrderedDict")]) if isinstance(value, OrderedDict) else [b"}"]
            yield from (b"(", *each(x for pair in value.items() for x in pair), b"u")
        case tuple():
            yield from (b"(", *each(value), b"t")
        case list():
            yield from (b"](", *each(value), b"e")
        case _:
            raise CheckpointError(f"expected a plain value to write, found {show(type(value))}.")


def named(name: str) -> bytes:
    """The instruction that looks a class or a function up."""
    module, _, last = name.rpartition(".")
    return f"c{module}\n{last}\n".encode()
