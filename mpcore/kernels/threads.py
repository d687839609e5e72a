"""The threads that run a CPU kernel.

Numba's own pools are either unsafe after a fork or unsafe under concurrent callers, and keep a thread count of their
own. A framework's OpenMP threads are better: they spin for a while after each of its operations, so they start at
once, and any others would have to fight them for the cores. Without those, helpers of our own do the work.
"""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

# For each thread, so that waking it costs less than it saves.
_ELEMENTS_FOR_OPENMP, _ELEMENTS_FOR_HELPER = 1 << 15, 1 << 19


class Threads:
    def __init__(self, count: Callable[[], int], library: str | None = None) -> None:
        """`count` gives the user's present limit. `library` is a loaded one that may be linked with OpenMP."""
        self._count, self._process = count, os.getpid()
        try:
            self._parallel = ctypes.CDLL(library).GOMP_parallel if library else None
        except (OSError, AttributeError):
            self._parallel = None
        if self._parallel:
            self._parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
            self._parallel.restype = None

    def run(self, kernel: Callable[[int], None], job: int, elements: int) -> None:
        """Call the C function `kernel` on each thread. It returns when it finds no work left in `job`."""
        if self._parallel and os.getpid() == self._process:  # OpenMP hangs in a forked child.
            # All of its threads or none: a smaller team would make OpenMP end the others.
            self._parallel(kernel, job, self._count() if elements >= 2 * _ELEMENTS_FOR_OPENMP else 1, 0)
            return
        helpers: list[Future[None]] = []
        try:
            for _ in range(min(self._count(), elements // _ELEMENTS_FOR_HELPER) - 1):
                try:
                    helpers.append(_pool(os.getpid()).submit(kernel, job))
                except RuntimeError:  # The interpreter is shutting down, or no thread can be had.
                    break
            kernel(job)
        finally:  # Also on Ctrl-C: no helper may go on writing once the caller is free to release the memory.
            for helper in helpers:
                if not helper.cancel():
                    helper.result()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool a process, since a forked child inherits none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="mpcore")
