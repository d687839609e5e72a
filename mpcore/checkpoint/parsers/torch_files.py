"""What `torch.save` writes, a zip or the older row of pickles, as plain values. It needs no torch."""

import math
import zipfile
import zlib
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mpcore._dtypes import Array
from mpcore._errors import CheckpointError, show
from mpcore.checkpoint import container
from mpcore.checkpoint.parsers import inert_pickle
from mpcore.checkpoint.parsers.binary import Check, Cursor, InFile, Span, Window, allocate, checked_shape, within
from mpcore.checkpoint.parsers.inert_pickle import Inert, Unfolder
from mpcore.checkpoint.tensor import CARRIERS, Stored, from_numpy
from mpcore.checkpoint.values import Tagged

LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
STORAGES = {
    "DoubleStorage": "F64", "FloatStorage": "F32", "HalfStorage": "F16", "BFloat16Storage": "BF16",
    "LongStorage": "I64", "IntStorage": "I32", "ShortStorage": "I16", "CharStorage": "I8", "ByteStorage": "U8",
    "BoolStorage": "BOOL", "ComplexFloatStorage": "C64", "UntypedStorage": "U8",
}  # fmt: skip
DTYPES = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "complex64": "C64", "bool": "BOOL",
    "int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8", "uint64": "U64", "uint32": "U32", "uint16": "U16",
    "uint8": "U8", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2",
}  # fmt: skip
_ON_DEVICE = ("_rebuild_device_tensor_from_numpy", "_rebuild_device_tensor_from_cpu_tensor", "_rebuild_xla_tensor")
PARAMETERS = "mpcore_parameters"  # The key for those of an optimizer that was pickled whole.
_SHORT = 1000  # Bytes, which the pickle of one tensor stays under.
_SHARING = 64  # Tensors may share or repeat their memory, so one byte in this many counts against the file's size.


@dataclass(eq=False)
class _Storage:
    dtype: str | None
    count: int
    span: Span | None = None
    checksum: int = 0  # Still to be checked. torch writes 0 where it was told to take none.

    def fill(self, part: Span, buffer: memoryview) -> None:
        assert self.span
        is_read = self.checksum and part.size == self.span.size
        if self.checksum:
            _check("a tensor", self.span, self.checksum, buffer if is_read else None)
            self.checksum = 0
        if not is_read:
            part.fill(buffer)


def checks(span: Span) -> list[Check]:
    """One for each record of a zip that has a checksum, whether or not a tensor in use lies in it."""
    with container.malformed("archive"):
        records = {name: record for name, record in _records(span).items() if record.CRC}
        if sum(record.file_size for record in records.values()) > span.size:
            raise ValueError("its records overlap")
        return [Check(x.file_size, partial(_check, show(name), _record(span, x), x.CRC)) for name, x in records.items()]


def read_zip(span: Span, seen: dict[bytes, tuple[str, tuple[int, ...]]] | None = None) -> Any:
    """Among many archives of one tensor each, `seen` keeps what their pickles mean, since most are equal."""
    with container.malformed("archive"):
        records = _records(span)
        if "data.pkl" not in records or "constants.pkl" in records:
            found = "a TorchScript program" if "data.pkl" in records else "another zip archive"
            raise CheckpointError(f"expected what torch.save writes, found {found}. Save the model's state_dict().")
        if "byteorder" in records:
            _check_order(_record(span, records["byteorder"]).read(8) == b"little")
        pickle = _record(span, records["data.pkl"])
        short = pickle.read() if seen is not None and pickle.size < _SHORT and "data/0" in records else b""
        data = _Storage(None, 0, _record(span, records["data/0"]), records["data/0"].CRC) if short else None
        if seen and data and data.span and short in seen:
            return data.span.tensor(*seen[short], data.fill)
        if expected := records["data.pkl"].CRC:
            _check("the pickle", pickle, expected)
        storages = _Storages()
        loaded = inert_pickle.load(Cursor(pickle), storages)
        for key, storage in storages.items():
            storage.span, storage.checksum = _record(span, records[f"data/{key}"]), records[f"data/{key}"].CRC
        value = Unfolder(_revived, span.size)(loaded)
        if seen is not None and data and isinstance(value, InFile) and value.span == data.span:
            seen[short] = value.dtype, value.shape
        return value


def starts_like_legacy(start: bytes) -> bool:
    return start.startswith(b"\x80") and LEGACY_MAGIC in start


def read_legacy(span: Span) -> Any:
    with container.malformed("file"):
        cursor, storages = Cursor(span), _Storages()
        _, _, system = (inert_pickle.load(cursor) for _ in range(3))
        _check_order(system["little_endian"])
        loaded = inert_pickle.load(cursor, storages)
        for key in inert_pickle.load(cursor):
            storage, (count,) = storages[_key(key)], cursor.unpack("<q")
            if storage.dtype is None or count != storage.count:
                raise ValueError(f"the storage {show(key)} has an unknown type, or a wrong size")
            storage.span = cursor.take(count * CARRIERS[storage.dtype].itemsize)
        return Unfolder(_revived, span.size)(loaded)


def _check(what: str, span: Span, expected: int, into: memoryview | None = None) -> None:
    """The bytes stay `into` a buffer, if one is given."""
    spare, found = memoryview(bytearray(min(span.size, container.PIECE) if into is None else 0)), 0
    with within(span.file.name):
        for start in range(0, span.size, container.PIECE):
            piece = spare[: span.size - start] if into is None else into[start : start + container.PIECE]
            span.fill(piece, start)
            found = zlib.crc32(piece, found)
        if found != expected:
            raise CheckpointError(
                f"{what} is damaged: expected checksum {expected:08x}, found {found:08x}. {container.WAY_OUT}"
            )


def _check_order(little: bool) -> None:
    if not little:
        raise CheckpointError("a big-endian machine wrote it. Load it with torch on this one, and save it again.")


def _records(span: Span) -> dict[str, zipfile.ZipInfo]:
    try:
        return {record.filename.partition("/")[2]: record for record in zipfile.ZipFile(Window(span)).infolist()}
    except (zipfile.BadZipFile, NotImplementedError, OSError) as error:
        raise ValueError(f"it is cut short, or its index is wrong: {error}") from None


def _record(span: Span, record: zipfile.ZipInfo) -> Span:
    if record.compress_type != zipfile.ZIP_STORED:
        raise CheckpointError("the archive was compressed after torch wrote it. Pack it again with `zip -0`.")
    magic, *lengths = Cursor(span.cut(record.header_offset, 30)).unpack("<I22xHH")
    if magic != 0x04034B50:
        raise ValueError(f"the record {show(record.filename)} is not where the index says")
    return span.cut(record.header_offset + 30 + sum(lengths), record.file_size)


def _key(key: Any) -> str:
    if not isinstance(key, str | int):
        raise TypeError("expected the key of a storage")
    return str(key)


class _Storages(dict[str, _Storage]):
    """Collects the storages that a pickle refers to."""

    def __call__(self, identifier: Any) -> Any:
        if identifier[0] == "module":  # The older format keeps the source of a model's class beside its name.
            return identifier[1]
        _, kind, key, _, count, *view = identifier
        storage = self.setdefault(_key(key), _Storage(STORAGES.get(kind.name.rpartition(".")[2]), count))
        return Inert("torch.storage", (storage, view[0][1] if view and view[0] else 0))


def _revived(value: Inert, unfold: Unfolder) -> Any:
    """The tensor or the container that `value` stands for; anything else stays inert."""
    (module, _, name), args, state = value.name.rpartition("."), value.args, value.state
    if module.partition(".")[0] == "torch":
        if name in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            return _tensor(value, unfold)
        if name in ("_rebuild_parameter", "_rebuild_parameter_with_state", "Size") or (name == "Parameter" and args):
            return unfold(args[0])
        if name in _ON_DEVICE:  # A TPU's tensor is saved as its values on the host.
            return from_numpy(held.copy()) if isinstance(held := unfold(args[0]), np.ndarray) else held
        if name in ("_rebuild_from_type_v2", "_rebuild_from_type"):
            return unfold(Inert(args[0].name, args[2]))
        if module == "torch" and name in DTYPES:
            return Tagged("torch.dtype", value.name)
        if name == "device" and all(isinstance(part, str | int) for part in args):
            return Tagged("torch.device", ":".join(map(str, args[:2])))
    if value.name == "collections.Counter":
        return Counter(dict.copy(unfold(args[0])))
    if value.name in ("collections.OrderedDict", "collections.defaultdict") or value.entries:
        older = args[0] if args and isinstance(args[0], list) else []
        unfold.spend(len(older))
        return unfold(dict(inert_pickle.pairs([x for key, item in older for x in (key, item)])) | value.entries)
    if value.name in ("_codecs.encode", "builtins.bytes", "__builtin__.bytes"):
        return unfold(inert_pickle.blob(value))
    if module in ("builtins", "__builtin__") and name in ("set", "frozenset"):
        items = unfold(args[0] if args else value.items)
        return set(items) if all(isinstance(item, str) for item in items) else list(items)
    if value.name.endswith("multiarray._reconstruct") and (dtype := inert_pickle.numpy_dtype(state[2])) is not None:
        data = np.frombuffer(unfold(inert_pickle.blob(state[4])), dtype)
        return data.reshape(checked_shape(state[1]), order="F" if state[3] else "C")
    if isinstance(state, dict) and {"_parameters", "_buffers", "_modules"} <= state.keys():
        return _state_dict(state, unfold)
    if isinstance(state, dict) and {"defaults", "state", "param_groups"} <= state.keys():
        return unfold(_optimizer_state_dict(state))
    if isinstance(state, dict) and (name == "Namespace" or name.endswith("LossScaler")):
        return unfold(state)
    return inert_pickle.number(value)


def _state_dict(module: dict[Any, Any], unfold: Unfolder) -> dict[str, Any]:
    """Of a model that was pickled whole."""
    hidden = unfold(module.get("_non_persistent_buffers_set", ()))
    own = unfold(module["_parameters"]) | unfold(module["_buffers"])
    tensors = {name: tensor for name, tensor in own.items() if tensor is not None and name not in hidden}
    for child, inner in unfold(module["_modules"]).items():
        tensors |= {f"{child}.{name}": tensor for name, tensor in (inner or {}).items()}
    return tensors


def _optimizer_state_dict(optimizer: dict[Any, Any]) -> dict[str, Any]:
    """Of one that was pickled whole. It has its parameters with it, and its state under those."""
    groups, state = optimizer["param_groups"], optimizer["state"]
    parameters = [parameter for group in groups for parameter in group["params"]]
    places = {parameter: k for k, parameter in enumerate(parameters)}
    return {
        "state": {places[x]: entry for x, entry in getattr(state, "entries", state).items() if x in places},
        "param_groups": [group | {"params": [places[x] for x in group["params"]]} for group in groups],
        PARAMETERS: parameters,
    }


def _tensor(value: Inert, unfold: Unfolder) -> Stored | Inert:
    reference, offset, size, strides, *rest = value.args
    storage, first = reference.args
    dtype = DTYPES.get(rest.pop(2).name.rpartition(".")[2]) if value.name.endswith("v3") else storage.dtype
    if dtype is None or any(rest[2:]):  # The last argument marks a lazy conjugate or negation.
        return value
    shape, width = checked_shape(size), CARRIERS[dtype].itemsize
    if len(strides) != len(shape) or not all(type(n) is int and 0 <= n < 2**56 for n in (first, offset, *strides)):
        raise ValueError(f"a tensor of shape {shape} has impossible strides")
    unfold.spend((count := math.prod(shape)) * width // _SHARING)
    reach = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) if count else 0
    part = storage.span.cut((first + offset) * width if count else 0, reach * width)
    if not count or all(n == 1 or strides[k] == math.prod(shape[k + 1 :]) for k, n in enumerate(shape)):
        contiguous: Stored = part.tensor(dtype, shape, storage.fill)
        return contiguous

    def gathered() -> Array:
        array, flat = allocate(dtype, shape), part.array(dtype, (reach,), storage.fill)
        array[...] = np.lib.stride_tricks.as_strided(flat, shape, [stride * width for stride in strides])
        return array

    return Stored(dtype, shape, gathered)
