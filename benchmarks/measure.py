"""What the benchmarks share: the models' shapes, and interleaved timing."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

_BLOCK = [(768, 2304), (2304,), (768, 768), (768,), (768, 3072), (3072,), (3072, 768), (768,), *[(768,)] * 4]
SHAPES: dict[str, list[tuple[int, ...]]] = {
    "GPT-2, 124M parameters": [(50257, 768), (1024, 768), *_BLOCK * 12, (768,), (768,)],
    "1,000 tensors of 1,024": [(1024,)] * 1000,
}


def spread(parameters: int, tensors: int) -> list[tuple[int, ...]]:
    """Matrices of one size, with about so many `parameters` in all."""
    return [(parameters // tensors // 256, 256)] * tensors


class StartedAt(float):
    """What a contender returns if its turn counts only from that time on."""


def interleaved(
    contenders: Mapping[str, Callable[[], object]],
    *,
    seconds: float,
    wait: Callable[[], None] = lambda: None,
    calls: int = 1,
) -> dict[str, float]:
    """Median seconds a call. The contenders take turns, so that a change in the machine's load hits all alike.

    A turn is so many `calls`, and then a `wait` for the device.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for work in [*contenders.values()] * 2:  # Compiles, and touches every page.
        work()
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or min(map(len, times.values())) < 7:
        for name, work in contenders.items():
            wait()
            start = time.perf_counter()
            for _ in range(calls):
                start = result if isinstance(result := work(), StartedAt) else start
            wait()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(each) for name, each in times.items()}


def resident(key: str = "VmRSS") -> int:
    """The process's resident memory in bytes, or with "VmHWM" its peak. Linux only."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(key))


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def extra_memory(work: Callable[[], object]) -> int:
    """How far `work` takes the process's resident memory above both its start and its end. Linux only."""
    reset_peak()
    before = resident()
    work()
    return max(resident("VmHWM") - max(before, resident()), 0)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    return names[0].partition(": ")[2] if names else platform.processor()
