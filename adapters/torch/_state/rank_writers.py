"""How several ranks write one file."""

import hashlib
import os
import secrets
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, distributed

from mpcore._errors import CheckpointError
from mpcore.checkpoint import container, schema, series
from mpcore.checkpoint.background import Allocate
from mpcore.checkpoint.folder import Folder, destination
from mpcore.checkpoint.tensor import Stored
from mpcore.checkpoint.values import Tagged, resolve
from mpcore.torch._base import shards
from mpcore.torch._base.ranks import Ranks
from mpcore.torch._base.tensors import TAGS, bits, blocks, describe, revive
from mpcore.torch._state import rng
from mpcore.torch._state.board import Board
from mpcore.torch._state.staging import direct


class Gathering:
    """Shards: the leader writes, and calls for each tensor as it gets to it. So no rank holds more than one."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._sources: list[Callable[[], Tensor]] = []

    def store(self, tensor: Tensor, value: Callable[[], Tensor] | None = None, tag: str | None = None) -> Stored:
        """A DTensor, or the `value` that stands for it, whose dtype `tag` gives if it differs."""
        if tensor.dtype not in TAGS:
            raise CheckpointError(f"expected a dtype that safetensors has, found {tensor.dtype}")
        self._sources.append(value or (lambda: tensor))
        return direct(tag or TAGS[tensor.dtype], tuple(tensor.shape), partial(self._call_for, len(self._sources) - 1))

    def write(self, path: container.PathLike, contents: schema.Contents, allocate: Allocate) -> None:
        """Within the ranks' `together`."""
        if "rng" in contents.native:
            contents = _with_generators(contents, self._ranks.exchange(contents.native["rng"]))
        self._ranks.agree("the path", repr(path) if isinstance(path, Folder) else os.path.normpath(path))
        tensors, manifest = schema.flatten(contents, self._describe)
        self._ranks.agree("the number of sharded tensors", len(self._sources))
        leads = self._ranks.leads
        with destination(path, leads=leads, exchange=among(self._ranks), allocate=allocate) as put:
            if leads:
                put(tensors, manifest)
                self._ranks.hear(None)
            else:
                while (index := self._ranks.hear()) is not None:
                    shards.whole(self._sources[index]())

    def _describe(self, value: Any) -> Stored | Tagged | None:
        return self.store(value) if shards.is_sharded(value) else describe(value)

    def _call_for(self, index: int) -> Tensor:
        self._ranks.hear(index)
        return shards.whole(self._sources[index]())


class Replica:
    """One of DDP's ranks. It cannot know which others will save too, so it waits for none.

    Each offers its generators, and they take turns at the file. Once all have ended, it has the state of the lowest
    rank and the generators of all. A rank that finds nothing to add writes nothing.
    """

    def __init__(self, path: container.PathLike, fingerprint: str, generators: Any) -> None:
        self._board, self._rank, self._size = Board(path), distributed.get_rank(), distributed.get_world_size()
        self._fingerprint, self._generators, self._is_folder = fingerprint, generators, isinstance(path, Folder)
        self._board.write("saved", fingerprint)

    def write(self, path: container.PathLike, tensors: Mapping[str, Stored], manifest: str) -> None:
        """It makes no collective, so any thread may call it."""
        board, rank, own, ticket = self._board, self._rank, self._generators, secrets.token_hex(8)
        name, contents = _name(path), schema.read(schema.Flat(tensors, manifest))
        occasion = name, self._fingerprint
        with board.offering(f"offer/{rank}", (occasion, ticket, own)), board.turn(name) as beat, ExitStack() as closing:
            author, tickets, generators = rank, dict[int, str](), {}
            if (written := self._written(path, occasion)) and written[1].get(rank, ticket) == ticket:
                author, tickets = written
                if author < rank and (rank in tickets or own is None):
                    return
                closing.callback((reader := container.Reader(path)).close)
                earlier = schema.read(reader)
                if saved := resolve(earlier.native.get("rng"), revive):
                    generators = saved.get("ranks", {author: saved})
                    author = author if author in generators else min(generators)
                contents, author = (earlier, author) if author < rank else (contents, rank)
            offers = {other: board.read(f"offer/{other}") for other in range(self._size)}
            for other, offer in (offers | {rank: (occasion, ticket, own)}).items():
                if offer and offer[0] == occasion:
                    _, tickets[other], generators[other] = offer
            contents = contents if own is None else _with_generators(contents, generators, author)
            container.write(path, *schema.flatten(contents, describe), beat)
            board.write(f"file/{name}", (series.identity(path), occasion, author, tickets))

    def _written(self, path: container.PathLike, occasion: object) -> tuple[int, dict[int, str]] | None:
        """If the file has this very state: whose, and the tickets of the ranks that are in it."""
        with suppress(OSError):
            identity, note = series.identity(path), self._board.read(f"file/{_name(path)}")
            if note and note[:2] == (identity, occasion):
                return note[2], note[3]
            if self._is_folder and self._board.is_gone:  # Rank 0 has written it and ended. Its name tells the state.
                return 0, {}
        return None


def among(ranks: Ranks) -> series.Exchange:
    return lambda value: list(ranks.exchange(value).values())


def fingerprint(contents: schema.Contents, parameters: Iterable[Tensor]) -> str:
    """The same on ranks that save one state of one run."""
    counts = [(each.progress.scaler, [state.step for state in each.state.values()]) for each in contents.optimizers]
    sums = [int(sum(block.sum() for (block,) in blocks(bits(parameter.detach())))) for parameter in parameters]
    return hashlib.sha256(repr((counts, sums)).encode()).hexdigest()


def _name(path: container.PathLike) -> str:
    """For the keys of notes, which must be UTF-8."""
    return ascii(Path(path).resolve().name)


def _with_generators(contents: schema.Contents, by_rank: dict[int, Any], author: int | None = None) -> schema.Contents:
    return replace(contents, native=contents.native | {"rng": rng.joined(by_rank, author)})
