"""Python's garbage collector, during work that makes many objects and frees them all at its end."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**30


@contextmanager
def young_collections_only() -> Iterator[None]:
    """Full collections would visit the whole heap again and again: half the time of a save of 10,000 tensors."""
    first, second, full = gc.get_threshold()
    try:
        if full != _NEVER:  # Or an earlier block, perhaps on another thread, has the say.
            gc.set_threshold(first, second, _NEVER)
        yield
    finally:
        if full != _NEVER:
            gc.set_threshold(first, second, full)
