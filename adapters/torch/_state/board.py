"""What the ranks of a job tell each other about one path, with no collective and no file lock."""

import hashlib
import io
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import distributed

from mpcore._errors import CheckpointError, show
from mpcore.checkpoint import container, partials
from mpcore.torch._base.ranks import has_group
from mpcore.torch._model.ddp import store_of

LEASE = 60.0  # Seconds without progress, after which a rank on another machine loses its turn.


def has_peers() -> bool:
    return has_group() and distributed.get_world_size() > 1


class Board:
    """Notes in the job's store. If the rank that serves it has ended, each of the others is on its own."""

    def __init__(self, path: container.PathLike) -> None:
        self._store, self.is_gone = store_of(distributed.group.WORLD), False
        self._place = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:16]
        self._pause = 0.02 + distributed.get_world_size() / 1000  # So that many ranks do not flood the store.

    def write(self, key: str, value: Any) -> None:
        torch.save(value, buffer := io.BytesIO())
        with self._reaching():
            self._store.set(f"{self._place}/{key}", buffer.getvalue())

    def read(self, key: str) -> Any:
        with self._reaching():
            if self._store.check([key := f"{self._place}/{key}"]):
                return torch.load(io.BytesIO(self._store.get(key)), weights_only=True)
        return None

    @contextmanager
    def offering(self, key: str, value: Any) -> Iterator[None]:
        self.write(key, value)
        try:
            yield
        finally:
            self.write(key, None)

    @contextmanager
    def turn(self, name: str) -> Iterator[container.OnProgress]:
        """One rank at a time is at that file. It reports its progress, by which the others know that it is alive."""
        key = f"turn/{name}"
        mine, free, seen, since = _lease(), "", "", time.monotonic()
        while (holder := self._swap(key, free, mine)) != mine:
            if holder != seen:
                seen, since = holder, time.monotonic()
            is_over = partials.has_ended(holder.partition(" ")[0]) or time.monotonic() - since > LEASE
            free = holder if is_over else ""
            time.sleep(self._pause)

        def beat(*_: int) -> None:
            nonlocal mine, since
            if time.monotonic() - since > LEASE / 60:
                self._swap(key, mine, mine := _lease())
                since = time.monotonic()

        try:
            yield beat
        finally:
            self._swap(key, mine, "")

    def like_the_first(self, name: str | None) -> Sequence[str | None]:
        """For ranks that each load a folder by themselves: refuse another file than the first of them took."""
        with self._reaching():
            if name:
                occasion = f"loads/{self.read('saved')}"  # One rank may have loaded alone before the last save.
                count = self._store.add(f"{self._place}/{occasion}/by/{distributed.get_rank()}", 1)
                if (first := self._swap(f"{occasion}/{count}", "", name)) != name:
                    raise CheckpointError(
                        f"this rank would take {show(name)}, but another took {show(first)}. Give all ranks the same "
                        "files, or pass the DistributedDataParallel module, whose ranks choose together."
                    )
        return [name]

    def _swap(self, key: str, expected: str, new: str) -> str:
        """Set the note if it is as `expected`, and return what it is now."""
        with self._reaching():
            return str(self._store.compare_set(f"{self._place}/{key}", expected, new).decode())
        return new

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            self.is_gone = True


def _lease() -> str:
    return f"{partials.this_process()} {secrets.token_hex(8)}"
