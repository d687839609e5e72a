"""Several processes that each hold a part of one run, and must all fail if one does.

Replicated arrays are no such case: a process may save or load them alone, so nothing may wait for the others.

Each collective comes after an `agree`, and so does the end. A process that fails sends its error in the place of its
next `agree`. So the others hear of it wherever they have got to, and nobody waits for good.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from mpcore._errors import CheckpointError, Error, show
from mpcore.jax._sharding import sharding_of
from mpcore.jax._trees import Tree

_MESSAGE_BYTES = 1024
_SOUND, _FAILED = b"+", b"-"


class _Apart(Exception):
    """The processes did not agree, and all know it."""


def needs_others(tree: Tree) -> bool:
    """Whether some array has a part that only other processes hold."""
    return any(
        not (sharding.is_fully_addressable or sharding.is_fully_replicated)
        for sharding in filter(None, map(sharding_of, jax.tree.leaves(tree)))
    )


@contextmanager
def together(is_shared: bool, kind: type[Error] = CheckpointError) -> Iterator[None]:
    """If the run `is_shared`, all processes enter this block, and leave it together: well, or with an error."""
    if not is_shared:
        yield
        return
    try:
        try:
            yield
        except _Apart:
            raise
        except Exception as error:
            _exchange(_FAILED + (str(error) if isinstance(error, Error) else show(error, 900)).encode(errors="replace"))
            raise
        agree("the number of sharded arrays", "")
    except _Apart as error:
        raise kind(str(error)) from None


def agree(what: str, value: object) -> None:
    """Go on only if every process has got here, with the same `value`."""
    messages = _exchange(_SOUND + hashlib.sha256(repr((what, value)).encode()).hexdigest().encode())
    for index, message in enumerate(messages):
        if message.startswith(_FAILED):
            raise _Apart(f"Process {index} failed: {message[1:].decode(errors='replace')}")
    if (other := next((index for index, each in enumerate(messages) if each != messages[0]), None)) is not None:
        raise _Apart(f"Processes 0 and {other} differ in {what}. Make the same call, with the same arguments, on all.")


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
