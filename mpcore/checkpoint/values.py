"""Nested Python values as JSON, with no pickle. Their tensors go into the file beside the weights.

JSON's own scalars and lists stand for themselves. Anything else is an object with one key, its kind.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mpcore._errors import CheckpointError, show
from mpcore.checkpoint.tensor import Stored, from_numpy

MAX_DEPTH = 64


class Tagged(NamedTuple):
    """A framework's object that is no dense tensor, such as a dtype, as a kind and a nested value."""

    kind: str
    content: Any


Convert: TypeAlias = Callable[[Any], Stored | Tagged | None]  # For a framework's objects; None for any other.

# Subclasses come first. MultiStepLR needs its Counter back as one.
_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


class Encoder:
    """Collects in `tensors` the arrays of all the values that it encodes."""

    def __init__(self, tensors: dict[str, Stored], convert: Convert) -> None:
        self._tensors, self._convert, self._count = tensors, convert, 0

    def __call__(self, value: Any, where: str, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise CheckpointError(
                f"{where[:60]}...: expected at most {MAX_DEPTH} levels of nesting, found more, or a cycle."
            )

        def inner(item: Any, key: object) -> Any:
            return self(item, f"{where}[{show(key, 40)}]", depth + 1)

        if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes):
            return {
                "array" if isinstance(value, np.ndarray) else "scalar": self._add(_convert(from_numpy, value, where))
            }
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(float(value))}
        if isinstance(value, int) and abs(value) >= 2**63:
            return {"int": hex(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, bytes):
            return {"bytes": self._add(from_numpy(np.frombuffer(value, np.uint8)))}
        if isinstance(value, Tagged):
            return {"tagged": [value.kind, inner(value.content, value.kind)]}
        if isinstance(value, list):
            return [inner(item, index) for index, item in enumerate(value)]
        if isinstance(value, Mapping):
            kind = next((kind for kind, cls in _MAPPINGS.items() if isinstance(value, cls)), "dict")
            return {kind: [[inner(key, key), inner(item, key)] for key, item in value.items()]}
        for kind, cls in _COLLECTIONS.items():
            if isinstance(value, cls):  # Sets are sorted so that equal state gives equal bytes.
                items = value if cls is tuple else sorted(value, key=repr)
                return {kind: [inner(item, index) for index, item in enumerate(items)]}
        converted = value if isinstance(value, Stored) else _convert(self._convert, value, where)
        return inner(converted, "") if isinstance(converted, Tagged) else {"tensor": self._add(converted)}

    def _add(self, tensor: Stored) -> str:
        key, self._count = f"values/{self._count}", self._count + 1
        self._tensors[key] = tensor
        return key


def _convert(convert: Convert, value: Any, where: str) -> Any:
    try:
        converted = convert(value)
    except CheckpointError as error:
        raise CheckpointError(f"{where}: {error}.") from None
    if converted is None:
        raise CheckpointError(
            f"{where}: expected a number, a string, bytes, a tensor or a container of those, found "
            f"{show(type(value))}. Nothing is pickled: save its state_dict() or another plain form."
        )
    return converted


def decode(encoded: Any, tensors: Mapping[str, Stored], depth: int = 0) -> Any:
    """The value again, with NumPy's arrays read. A framework's tensors stay `Stored`, for `resolve`."""
    if depth > 2 * MAX_DEPTH + 2:  # A mapping's pairs take a level of their own.
        raise ValueError(f"more than {MAX_DEPTH} levels of nesting")
    if isinstance(encoded, list):
        return [decode(item, tensors, depth + 1) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    ((kind, content),) = encoded.items()
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(decode(content, tensors, depth)))
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](decode(content, tensors, depth))
    if kind == "tagged":
        return Tagged(*decode(content, tensors, depth))
    if kind == "float":
        return float(content)
    if kind == "int":
        return int(content, 16)
    tensor = tensors[content]
    if kind == "tensor":
        return tensor
    readers: dict[str, Callable[[Any], Any]] = {
        "array": np.asarray,
        "scalar": lambda x: x[()],
        "bytes": bytes,
    }
    return readers[kind](tensor.fetch() if kind != "bytes" else tensor.fetch().data)


def resolve(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy of a decoded value with every `Stored` and every `Tagged` put through `convert`."""
    if isinstance(value, Tagged):
        return convert(Tagged(value.kind, resolve(value.content, convert)))
    if isinstance(value, Stored):
        return convert(value)
    if type(value) in _MAPPINGS.values():
        return type(value)({key: resolve(item, convert) for key, item in value.items()})
    if type(value) in (list, tuple):
        return type(value)(resolve(item, convert) for item in value)
    return value


def untagged(value: Any) -> Any:
    """For another framework than the one that saved: its own objects become what describes them, such as a text."""
    return resolve(value, lambda leaf: leaf.content if isinstance(leaf, Tagged) else leaf)
