"""Helper threads for the CPU kernels.

Numba's own pools are either unsafe after a fork or unsafe under concurrent callers, and keep a thread count
of their own. These threads sleep between steps, and the caller says how many to use.
"""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache


def share(work: Callable[[], None], threads: int) -> None:
    """Run `work` here and on up to `threads - 1` helpers. It returns when there is nothing left to take."""
    helpers: list[Future[None]] = []
    try:
        for _ in range(threads - 1):
            try:
                helpers.append(_pool(os.getpid()).submit(work))
            except RuntimeError:  # The interpreter is shutting down, or no thread can be had.
                break
        work()
    finally:  # Also on Ctrl-C: no helper may go on writing once the caller is free to release the memory.
        for helper in helpers:
            if not helper.cancel():
                helper.result()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool a process, since a forked child inherits none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="mpcore")
