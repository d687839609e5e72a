"""Flax's msgpack files. The msgpack library would hold every array in memory at once, so they are walked here."""

import math
from typing import Any

import numpy as np

from mpcore._errors import CheckpointError, show
from mpcore.checkpoint import container
from mpcore.checkpoint.parsers.binary import Cursor, Span, checked_shape
from mpcore.checkpoint.parsers.inert_pickle import MAX_VALUES
from mpcore.checkpoint.tensor import NUMPY_DTYPES, Stored
from mpcore.checkpoint.values import MAX_DEPTH

# By NumPy's names for them.
DTYPES = {np.dtype(code).name: tag for tag, code in NUMPY_DTYPES.items()} | {
    "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2",
}  # fmt: skip
ARRAY, SCALAR = 1, 3  # Flax's extension types.
CHUNKED = "__msgpack_chunked_array__"

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
_SIZED = {
    first + k: (kind, width)
    for kind, first, widths in [
        ("bytes", 0xC4, "BHI"), ("extension", 0xC7, "BHI"), ("text", 0xD9, "BHI"), ("list", 0xDC, "HI"),
        ("map", 0xDE, "HI"),
    ]
    for k, width in enumerate(widths)
}  # fmt: skip
_FIXED = {
    **{0x80 + n: ("map", n) for n in range(16)},
    **{0x90 + n: ("list", n) for n in range(16)},
    **{0xA0 + n: ("text", n) for n in range(32)},
    **{0xD4 + n: ("extension", 2**n) for n in range(5)},
}


def starts_like(start: bytes) -> bool:
    """A map whose first key is text."""
    key = {0xDE: 3, 0xDF: 5}.get(start[0], 1 if 0x81 <= start[0] <= 0x8F else len(start))
    return key < len(start) and (0xA0 <= start[key] <= 0xBF or start[key] in (0xD9, 0xDA))


def read(span: Span) -> Any:
    with container.malformed("msgpack file"):
        tree = _Parser().value(cursor := Cursor(span), 0)
        cursor.finish()
        return tree


def dtype_named(name: Any) -> str:
    if not isinstance(name, str) or name not in DTYPES:
        raise CheckpointError(f"an array has the dtype {show(name)}, which mpcore lacks.")
    return DTYPES[name]


class _Parser:
    def __init__(self) -> None:
        self._values = 0

    def value(self, cursor: Cursor, depth: int, *, lazy: bool = False) -> Any:
        self._values += 1
        if depth > MAX_DEPTH or self._values > MAX_VALUES:
            raise ValueError(f"expected at most {MAX_DEPTH} levels of nesting and {MAX_VALUES:,} values")
        (code,) = cursor.read(1)
        if code < 0x80 or code >= 0xE0:
            return code if code < 0x80 else code - 256
        if code in _CONSTANTS:
            return _CONSTANTS[code]
        if code in _NUMBERS:
            return cursor.unpack(f">{_NUMBERS[code]}")[0]
        kind, size = _FIXED.get(code) or (_SIZED[code][0], cursor.unpack(f">{_SIZED[code][1]}")[0])
        match kind:
            case "text":
                return cursor.read(size).decode()
            case "bytes":
                return cursor.take(size) if lazy else cursor.read(size)
            case "list":
                return [self.value(cursor, depth + 1, lazy=lazy and k == 2) for k in range(size)]
            case "map":
                entries = {self._key(cursor, depth): self.value(cursor, depth + 1) for _ in range(size)}
                return _joined(entries) if CHUNKED in entries else entries
        (extension,), inner = cursor.read(1), Cursor(cursor.take(size))
        if extension not in (ARRAY, SCALAR):
            raise ValueError(f"expected an array of Flax's, found the extension type {extension}")
        shape, dtype, data = self.value(inner, depth + 1, lazy=True)
        return data.tensor(dtype_named(dtype), checked_shape(shape))

    def _key(self, cursor: Cursor, depth: int) -> str:
        if not isinstance(key := self.value(cursor, depth + 1), str | int):
            raise TypeError(f"expected text as a key, found {type(key).__name__}")
        return str(key)


def _joined(entries: dict[str, Any]) -> Stored:
    """Flax cuts an array of more than 1 GB into flat chunks."""
    sizes, chunks = ([part[str(k)] for k in range(len(part))] for part in (entries["shape"], entries["chunks"]))
    shape, (dtype,) = checked_shape(sizes), {chunk.dtype for chunk in chunks}
    if sum(length for chunk in chunks for (length,) in [chunk.shape]) != math.prod(shape):
        raise ValueError(f"the chunks of an array do not fit its shape {shape}")
    return Stored(dtype, shape, lambda: np.concatenate([chunk.fetch() for chunk in chunks]).reshape(shape))
