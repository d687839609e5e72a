"""Several processes that each hold a part of one run, and must all fail if one does.

Replicated arrays are no such case: a process may save or load them alone, so nothing may wait for the others.
"""

import hashlib
import json
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from mpcore import _together
from mpcore._errors import CheckpointError, Error
from mpcore._together import Apart
from mpcore.jax._shards import sharding_of
from mpcore.jax._trees import Tree

_MESSAGE_BYTES = 1024
_SOUND, _FAILED = b"+", b"-"


def needs_others(tree: Tree) -> bool:
    """Whether some array has a part that only other processes hold."""
    return any(
        not (sharding.is_fully_addressable or sharding.is_fully_replicated)
        for sharding in filter(None, map(sharding_of, jax.tree.leaves(tree)))
    )


def spans_processes(tree: Tree) -> bool:
    """Whether some array is on the devices of other processes too."""
    return not all(each.is_fully_addressable for each in filter(None, map(sharding_of, jax.tree.leaves(tree))))


def together(is_shared: bool, kind: type[Error] = CheckpointError) -> AbstractContextManager[None]:
    """If the run `is_shared`, all processes enter this block, and leave it together: well, or with an error."""
    if not is_shared:
        return nullcontext()
    return _together.together(
        kind,
        fail=lambda text: _exchange(_FAILED + text.encode(errors="replace")),
        finish=lambda: agree("the number of sharded arrays", ""),
    )


def agree(what: str, value: object) -> None:
    """Go on only if every process has got here, with the same `value`."""
    messages = exchange(digest((what, value)))
    if (other := next((index for index, each in enumerate(messages) if each != messages[0]), None)) is not None:
        raise Apart(f"Processes 0 and {other} differ in {what}. Make the same call, with the same arguments, on all.")


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def exchange(value: Any) -> list[Any]:
    """Each process's short plain `value`, within `together`."""
    messages = _exchange(_SOUND + json.dumps(value).encode())
    for index, message in enumerate(messages):
        if message.startswith(_FAILED):
            raise Apart(f"Process {index} failed: {message[1:].decode(errors='replace')}")
    return [json.loads(message[1:]) for message in messages]


def _exchange(message: bytes) -> list[bytes]:
    row = np.frombuffer(message[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0"), np.uint8)
    return [each.tobytes().rstrip(b"\0") for each in multihost_utils.process_allgather(row)]


def to_host(x: Any) -> Any:
    """All of `x`. If other processes hold a part of it, they must make this call too, within `together`."""
    if not isinstance(x, Array):
        return np.asarray(x)
    if x.is_fully_replicated:
        x = x.addressable_data(0)
    elif not x.is_fully_addressable:
        agree("the sharded arrays", (x.shape, x.dtype))
        return multihost_utils.process_allgather(x, tiled=True)
    # JAX keeps a host copy for as long as its array lives, which would add up to the whole state.
    needs_no_copy = [device.platform for device in x.devices()] == ["cpu"]
    return np.asarray(x if needs_no_copy else jax.device_put(x, x.sharding, may_alias=False))
