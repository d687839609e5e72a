"""MXNet's own `.states` and `.params` files, read without MXNet and without the classes that they name."""

import os
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpcore._dtypes import Array
from mpcore._errors import CheckpointError, show
from mpcore.checkpoint import container
from mpcore.checkpoint.parsers import inert_pickle
from mpcore.checkpoint.parsers.binary import MAX_RANK, Cursor, Span, allocate, checked_shape
from mpcore.checkpoint.parsers.inert_pickle import Inert
from mpcore.checkpoint.tensor import Stored

LIST = struct.pack("<Q", 0x112)
_DENSE_ONLY, _CLASSIC, _NUMPY_SHAPES = 0xF993FAC8, 0xF993FAC9, 0xF993FACA  # The versions of an array.
_DTYPES = {0: "F32", 1: "F64", 2: "F16", 3: "U8", 4: "I32", 5: "I8", 6: "I64", 7: "BOOL", 12: "BF16"}
_SPARSITY = 1024  # A sparse state becomes dense, so one byte in this many counts against the size of its file.


@dataclass(frozen=True)
class Pickled:
    """An optimizer or a scheduler. Among its attributes, what is not plain data or an array is an `Inert`."""

    name: str  # Of its class, without the module.
    attributes: dict[str, Any]


@dataclass(frozen=True)
class States:
    """A `.states` file. It has no names: a parameter is known by its position in the trainer."""

    states: dict[int, Any]  # As the optimizer nests them, with a `Stored` for each array.
    optimizer: Pickled | None
    scheduler: Pickled | None
    counts: dict[int, int]  # The updates of each parameter.


def kind(path: container.PathLike) -> str | None:
    """Whether a file starts like "states" or like "params". A safetensors file's length may start like either."""
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        return kind_of(file.read(9))


def kind_of(start: bytes) -> str | None:
    start = start[:9]
    if start == LIST + b"\0":
        return "params"
    return "states" if start[:1] in (b"\x80", b"(") and start[5:] != b"\0\0\0{" else None


def read_states(source: container.PathLike | Span) -> States:
    """What `Trainer.save_states` or `Updater.get_states` wrote."""
    span = source if isinstance(source, Span) else Span.open(source)
    with container.malformed("pickle"):
        loaded = inert_pickle.load(Cursor(span))
        states, optimizer = loaded if isinstance(loaded, tuple) and len(loaded) == 2 else (loaded, None)
        if not isinstance(states, dict) or not all(type(index) is int and index >= 0 for index in states):
            raise CheckpointError(
                "expected the states of a Gluon trainer, by position, found a pickle of something else. "
                "Pass the file that `save_states` wrote, or write PyTorch's state with torch.save, not pickle.dump."
            )
        unfold = inert_pickle.Unfolder(_revived, span.size)
        if optimizer is None:
            return States(unfold(states), None, None, {})
        saved, scheduler = _pickled(optimizer, unfold), optimizer.state.get("lr_scheduler")
        return States(unfold(states), saved, scheduler and _pickled(scheduler, unfold), _counts(saved.attributes))


def read_params(source: container.PathLike | Span) -> dict[str, Stored]:
    """What `save_parameters` or `nd.save` wrote. Sparse arrays become dense, and nameless ones are numbered."""
    span = source if isinstance(source, Span) else Span.open(source)
    cursor = Cursor(span)
    with container.malformed("file"):
        if (start := cursor.read(8)) != LIST:
            raise CheckpointError(f"expected MXNet's list of arrays, found a file that starts with {start!r}.")
        _, count = cursor.unpack("<QQ")
        arrays = [_array(cursor) for _ in range(count)]
        if sum(array.nbytes for array in arrays) > 8 * _SPARSITY * span.size:
            raise ValueError("its sparse arrays unfold to far more than a file of its size can hold")
        names = [str(cursor.read(*cursor.unpack("<Q")), "utf-8") for _ in range(*cursor.unpack("<Q"))]
        cursor.finish()
        return dict(zip(names or map(str, range(count)), arrays, strict=True))


def array_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    """What comes before the values of a dense array on the CPU."""
    if (code := next((code for code, name in _DTYPES.items() if name == dtype), None)) is None:
        raise CheckpointError(f"a tensor has the dtype {dtype}, which MXNet lacks.")
    return struct.pack(f"<Iii{len(shape)}qiii", _CLASSIC, 0, len(shape), *shape, 1, 0, code)


def _pickled(value: Inert, unfold: inert_pickle.Unfolder) -> Pickled:
    attributes = value.state if isinstance(value.state, dict) else {}
    return Pickled(value.name.rpartition(".")[2], {str(key): unfold(item) for key, item in attributes.items()})


def _counts(attributes: dict[str, Any]) -> dict[int, int]:
    """MXNet counts by device, and a run that moved has left old counts behind."""
    counts: dict[int, int] = {}
    for each in (attributes["_index_update_count"], *attributes.get("_all_index_update_counts", {}).values()):
        for index, count in each.items():
            if type(count) is not int or not 0 <= count < 2**53:
                raise ValueError(f"expected a count of updates, found {show(count)}")
            counts[index] = max(count, counts.get(index, 0))
    return counts


def _revived(value: Inert, unfold: inert_pickle.Unfolder) -> Any:
    """The array or the NumPy number that `value` stands for; anything else stays inert."""
    if value.name.startswith("mxnet.") and isinstance(value.state, dict) and "handle" in value.state:
        unfold.spend((blob := inert_pickle.blob(value.state["handle"])).size)
        cursor = Cursor(blob)
        array = _array(cursor)
        cursor.finish()
        unfold.spend(array.nbytes // _SPARSITY)
        return array
    return inert_pickle.number(value)


def _shape(cursor: Cursor) -> tuple[int, ...]:
    (rank,) = cursor.unpack("<i")
    if not 0 <= rank <= MAX_RANK:
        raise ValueError(f"an array claims {rank} axes")
    return checked_shape(cursor.unpack(f"<{rank}q"))


def _dtype(cursor: Cursor) -> str:
    (code,) = cursor.unpack("<i")
    if code not in _DTYPES:
        raise ValueError(f"an array has the unknown dtype {code}")
    return _DTYPES[code]


def _array(cursor: Cursor) -> Stored:
    (version,) = cursor.unpack("<I")
    if 0 < version <= MAX_RANK:  # The first format has none, and starts with the rank.
        shape = checked_shape(cursor.unpack(f"<{version}I"))
        cursor.unpack("<ii")
        return cursor.tensor(_dtype(cursor), shape)
    if version not in (_DENSE_ONLY, _CLASSIC, _NUMPY_SHAPES):
        raise ValueError(f"an array has the unknown version {version:#x}")
    (indices,) = (0,) if version == _DENSE_ONLY else cursor.unpack("<i")  # Row-sparse arrays have one, CSR two.
    if indices not in (0, 1, 2):
        raise ValueError(f"an array has the unknown storage type {indices}")
    stored_shape = _shape(cursor)
    shape = _shape(cursor) if indices else stored_shape
    if not shape and version != _NUMPY_SHAPES:
        raise ValueError("an array was saved before it had a shape")
    cursor.unpack("<ii")  # The device that it was on.
    dtype = _dtype(cursor)
    layouts = [(_dtype(cursor), _shape(cursor)) for _ in range(indices)]
    values = cursor.tensor(dtype, stored_shape)
    if not indices:
        return values
    places = _places([cursor.tensor(*layout).fetch() for layout in layouts], shape, stored_shape)

    def dense() -> Array:
        array = allocate(dtype, shape)
        array[places] = values.fetch()
        return array

    return Stored(dtype, shape, dense)


def _places(indices: list[Array], shape: tuple[int, ...], stored: tuple[int, ...]) -> tuple[Array, ...]:
    """Where a sparse array's values go: their rows, and for CSR their columns."""
    if any(each.dtype != np.int64 or each.ndim != 1 for each in indices):
        raise ValueError("a sparse array has indices that are no integers")
    if len(indices) == 2:
        indices[0] = np.searchsorted(indices[0], np.arange(len(indices[1])), side="right") - 1
    fits = len(shape) >= len(indices) and all(
        stored == (len(each), *shape[len(indices) :]) and ((each >= 0) & (each < size)).all()
        for each, size in zip(indices, shape, strict=False)
    )
    if not fits:
        raise ValueError(f"a sparse array has indices that do not fit its shape {shape}")
    return tuple(indices)
