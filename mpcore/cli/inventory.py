"""What a checkpoint holds, as flat lists that `inspect` and `diff` go through."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mpcore._dtypes import Array, widen
from mpcore._errors import show
from mpcore.checkpoint.foreign.fill_gaps import IMPORTED
from mpcore.checkpoint.packed import Packed
from mpcore.checkpoint.schema import Contents
from mpcore.checkpoint.tensor import CARRIERS, Stored, from_numpy

_PIECE = 1 << 17  # Elements. Temporaries of this size stay in the cache.
_DTYPES = {"F64": "fp64", "F32": "fp32", "F16": "fp16", "BF16": "bf16", "F8_E4M3": "fp8_e4m3", "F8_E5M2": "fp8_e5m2"}


class Key(NamedTuple):
    kind: str  # "weight", "buffer" or "slot". An average counts as a slot.
    name: str
    slot: str | None = None
    optimizer: int | None = None


def tensors(contents: Contents) -> dict[Key, Stored]:
    found = {Key("weight", name): entry.tensor for name, entry in contents.weights.items()}
    found |= {Key("buffer", name): entry.tensor for name, entry in contents.buffers.items()}
    for index, optimizer in enumerate(contents.optimizers):
        for name, state in optimizer.state.items():
            found |= {Key("slot", name, slot, index): tensor for slot, tensor in state.slots.items()}
        found |= {Key("slot", name, "(average)", index): tensor for name, tensor in optimizer.averages.items()}
    return found


def settings(contents: Contents) -> dict[str, Any]:
    """Everything else that decides how the run goes on, by dotted path. Some of the values are tensors too."""
    optimizers = [
        {
            "policy": optimizer.progress.to_plain()["policy"],
            "scaler": optimizer.progress.scaler._asdict(),
            "groups": [vars(group) | {"names": ", ".join(sorted(group.names))} for group in optimizer.groups],
            "steps": {name: state.step for name, state in optimizer.state.items()},
            "state": {name: state.native for name, state in optimizer.state.items()},
            "native": optimizer.native,
        }
        for optimizer in contents.optimizers
    ]
    rest = {
        "framework": contents.framework,
        "extra": {} if contents.extra is None else contents.extra,
        "native": {key: value for key, value in contents.native.items() if key != IMPORTED},
    }
    return dict(leaves({"optimizers": optimizers} | rest))


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each tensor or scalar in a nested value. A key is quoted where its path could be taken for another's."""
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            bare = isinstance(key, str) and key.isidentifier()
            yield from leaves(
                item,
                f"{path}.{key}".lstrip(".")
                if bare
                else f"{path}[{describe(key) if isinstance(key, int) else repr(key)}]",
            )
    elif isinstance(value, np.ndarray):
        yield path, from_numpy(value)
    elif isinstance(value, set | frozenset):
        yield from leaves(sorted(value, key=repr), path)
    else:
        yield path, value.item() if isinstance(value, np.generic) else value


def describe(value: Any) -> Any:
    """A leaf as JSON can hold it."""
    if isinstance(value, Stored):
        return f"{dtype_name(value)} {list(value.shape)}"
    if isinstance(value, int) and abs(value) >= 2**64:
        return show(hex(value))[1:-1]
    return value if value is None or isinstance(value, bool | int | float | str) else show(value)


def dtype_name(tensor: Stored) -> str:
    if isinstance(tensor, Packed):
        return "8bit"
    return _DTYPES.get(tensor.dtype) or CARRIERS[tensor.dtype].name


def is_float(tensor: Stored) -> bool:
    return tensor.dtype in ("F64", "F32", "F16", "BF16", "C64")


def pieces(tensor: Stored) -> Iterator[Array]:
    """Its values, flat, with 16-bit ones widened a piece at a time. No piece keeps the whole in memory."""
    flat = tensor.fetch().reshape(-1)
    for start in range(0, flat.size, _PIECE):
        piece = flat[start : start + _PIECE]
        yield (
            widen(piece, "bf16")
            if tensor.dtype == "BF16"
            else piece.astype("f4" if tensor.dtype == "F16" else piece.dtype)
        )
