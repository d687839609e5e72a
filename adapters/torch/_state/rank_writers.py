"""How several ranks write one file."""

import hashlib
import io
import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed

from mpcore._dtypes import Array
from mpcore._errors import CheckpointError
from mpcore.checkpoint import container, file_lock, schema
from mpcore.checkpoint.tensor import Stored
from mpcore.checkpoint.values import Tagged, resolve
from mpcore.torch._base import shards
from mpcore.torch._base.ranks import Ranks
from mpcore.torch._base.tensors import TAGS, bits, blocks, describe, revive, to_numpy
from mpcore.torch._model.ddp import store_of
from mpcore.torch._state import rng


class Gathering:
    """Shards: the leader writes, and calls for each tensor as it gets to it. So no rank holds more than one."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._sources: list[Callable[[], Tensor]] = []

    def store(self, tensor: Tensor, value: Callable[[], Tensor] | None = None) -> Stored:
        """A DTensor, or the `value` that stands for it."""
        if tensor.dtype not in TAGS:
            raise CheckpointError(f"expected a dtype that safetensors has, found {tensor.dtype}")
        self._sources.append(value or (lambda: tensor))
        return Stored(TAGS[tensor.dtype], tuple(tensor.shape), partial(self._call_for, len(self._sources) - 1))

    def write(self, path: container.PathLike, contents: schema.Contents) -> None:
        """Within the ranks' `together`."""
        if "rng" in contents.native:
            contents = _with_generators(contents, self._ranks.exchange(contents.native["rng"]))
        self._ranks.agree("the path", os.path.normpath(path))
        tensors, manifest = schema.flatten(contents, self._describe)
        self._ranks.agree("the number of sharded tensors", len(self._sources))
        if self._ranks.leads:
            container.write(path, tensors, manifest)
            self._ranks.hear(None)
        else:
            while (index := self._ranks.hear()) is not None:
                shards.whole(self._sources[index]())

    def _describe(self, value: Any) -> Stored | Tagged | None:
        return self.store(value) if shards.is_sharded(value) else describe(value)

    def _call_for(self, index: int) -> Array:
        self._ranks.hear(index)
        return to_numpy(shards.whole(self._sources[index]()))


def write_replica(path: container.PathLike, contents: schema.Contents, parameters: Iterable[Tensor]) -> None:
    """Replicas: a rank cannot know which others will save too, so it waits for none.

    Each offers its generators, and they take turns at the file. Once all have returned, it has the state of the lowest
    rank and the generators of all. A rank that finds nothing to add writes nothing.
    """
    rank, ticket, own = distributed.get_rank(), secrets.token_hex(8), contents.native.get("rng")
    occasion = _occasion(path, contents, parameters)
    board = _Board()
    with board.offering(f"offer/{rank}", (occasion, ticket, own)), file_lock.turn(path), ExitStack() as closing:
        author, tickets, generators = rank, {}, {}
        written = board.read(_identity(path))
        if written and written[0] == occasion and written[2].get(rank, ticket) == ticket:
            _, author, tickets = written
            if author < rank and (rank in tickets or own is None):
                return
            closing.callback((reader := container.Reader(path)).close)
            earlier = schema.read(reader)
            if saved := resolve(earlier.native.get("rng"), revive):
                generators = saved.get("ranks", {author: saved})
            contents, author = (earlier, author) if author < rank else (contents, rank)
        offers = {other: board.read(f"offer/{other}") for other in range(distributed.get_world_size())}
        for other, offer in (offers | {rank: (occasion, ticket, own)}).items():
            if offer and offer[0] == occasion:
                _, tickets[other], generators[other] = offer
        schema.write(path, contents if own is None else _with_generators(contents, generators, author), describe)
        board.write(_identity(path), (occasion, author, tickets))


def _occasion(path: container.PathLike, contents: schema.Contents, parameters: Iterable[Tensor]) -> str:
    """The same on ranks that save one state of one run to one path."""
    counts = [(each.progress.scaler, [state.step for state in each.state.values()]) for each in contents.optimizers]
    sums = [int(sum(block.sum() for (block,) in blocks(bits(parameter.detach())))) for parameter in parameters]
    return hashlib.sha256(repr((os.path.realpath(path), counts, sums)).encode()).hexdigest()


def _with_generators(contents: schema.Contents, by_rank: dict[int, Any], author: int | None = None) -> schema.Contents:
    return replace(contents, native=contents.native | {"rng": rng.joined(by_rank, author)})


def _identity(path: container.PathLike) -> str:
    """The name of the note on the file as it now is."""
    with suppress(OSError):
        status = Path(path).stat()
        return f"file/{status.st_ino}/{status.st_mtime_ns}/{status.st_size}"
    return "file/none"


class _Board:
    """Notes in the job's store. If the rank that serves it has ended, each of the others is on its own."""

    def __init__(self) -> None:
        self._store = store_of(distributed.group.WORLD)

    def write(self, key: str, value: Any) -> None:
        torch.save(value, buffer := io.BytesIO())
        with suppress(RuntimeError):
            self._store.set(key, buffer.getvalue())

    def read(self, key: str) -> Any:
        with suppress(RuntimeError):
            return torch.load(io.BytesIO(self._store.get(key)), weights_only=True) if self._store.check([key]) else None
        return None

    @contextmanager
    def offering(self, key: str, value: Any) -> Iterator[None]:
        self.write(key, value)
        try:
            yield
        finally:
            self.write(key, None)
