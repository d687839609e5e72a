"""Acting at a chosen line of mpcore, as a signal or another thread might."""

import linecache
import signal
import sys
from contextlib import contextmanager

# Python handles no signal in the middle of entering or leaving a block, though a trace can stop there.
_NO_SIGNAL = ("with ", "try:", "finally:", "yield")


def at_line(number, action, call):
    """Make `call`, with `action` before the line that is the `number`-th to run. Returns how many ran."""
    count = 0

    def trace(frame, event, _):
        nonlocal count
        if not frame.f_globals.get("__name__", "").startswith("mpcore"):
            return None
        if event == "line" and not linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip().startswith(
            _NO_SIGNAL
        ):
            count += 1
            if count == number:
                action()
        return trace

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
    return count


def lines_of(call, tries):
    count = at_line(0, None, call)
    return sorted({1 + (count - 1) * k // tries for k in range(tries)})


@contextmanager
def handled_by(number, handler):
    earlier = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, earlier)
