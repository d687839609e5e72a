"""Delays Python's signal handlers, so that Ctrl-C or a handler that saves never finds a run half changed."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

# Those that users and job schedulers send. Looking at every signal would take longer than a small step.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU", "SIGBREAK")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class _Held:
    """Takes the place of one handler."""

    def __init__(self, handler: Callable[[int, FrameType | None], Any]) -> None:
        self.handler, self.waiting, self.is_over = handler, list[tuple[int, FrameType | None]](), False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # A second Ctrl-C gets through, since the block may hang, as in a collective whose other ranks are gone.
        if self.is_over or (number == signal.SIGINT and self.waiting):
            self.waiting.clear()
            self.handler(number, frame)
        else:
            self.waiting.append((number, frame))

    def deliver(self) -> None:
        while self.waiting:
            self.handler(*self.waiting.pop())


@contextmanager
def signals_held() -> Iterator[None]:
    """Signals that come inside this block are handled at its end. Only the main thread handles any."""
    held: dict[int, _Held] = {}
    try:
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            handler = signal.getsignal(number)
            if callable(handler) and not (isinstance(handler, _Held) and not handler.is_over):
                held[number] = _Held(handler)
                signal.signal(number, held[number])
        yield
    finally:
        with ExitStack() as delivery:  # One handler may raise, and the others must still run.
            for number, each in reversed(held.items()):  # Ctrl-C's goes back last, and runs last.
                handler = each.handler
                if signal.getsignal(number) is each:
                    signal.signal(number, handler)
                each.is_over = True
            for each in held.values():
                if each.waiting:
                    delivery.callback(each.deliver)
