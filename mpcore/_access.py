"""Who may touch a run, and when. A step or a load happens whole, and a reader finds the run before it or after it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from mpcore._errors import CheckpointError, ConfigError
from mpcore._signals import signals_held


class Access:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # Other threads wait for it. Step hooks, in the same thread, do not.
        self._is_torn = False
        self.lent: str | None = None  # What the model shows: "masters" or "averages", or a diagnosis's "stand-ins".

    @contextmanager
    def held(self) -> Iterator[None]:
        """No other thread and no signal handler sees the run inside this block."""
        with signals_held(), self.lock:  # In this order, since a handler may wait for a thread that saves.
            yield

    @contextmanager
    def released(self) -> Iterator[None]:
        """For a closure inside a step. On a GPU, the hooks of its backward pass run in another thread."""
        self.lock.release()
        try:
            yield
        finally:
            self.lock.acquire()

    @contextmanager
    def changing(self, *, replaces_all: bool = False) -> Iterator[None]:
        """A step, or a load, which `replaces_all`. Inside, `begin` marks the first change and `end` the last."""
        with self.held():
            self.refuse_lent("A load of the optimizer" if replaces_all else "A step")
            if not replaces_all:
                self._refuse_torn()
            was_torn = self._is_torn
            try:
                yield
            except Exception:  # The user's own optimizer or loader has refused, and the run may go on.
                self._is_torn = was_torn
                raise

    def begin(self) -> None:
        self._is_torn = True

    def end(self) -> None:
        self._is_torn = False

    @contextmanager
    def reading(self) -> Iterator[None]:
        """For one who needs the whole run, as a save does."""
        with self.held():
            self._refuse_torn()
            yield

    def refuse_lent(self, what: str) -> None:
        if self.lent:
            block = "the closure of diagnose" if self.lent == "stand-ins" else "as_fp32"
            raise ConfigError(f"{what} cannot happen inside {block}. Move it out of there.")

    def _refuse_torn(self) -> None:
        if self._is_torn:
            raise CheckpointError(
                "The run is half way through a step or a load. Make this call before or after it. If a second Ctrl-C "
                "cut it short, load a checkpoint."
            )
