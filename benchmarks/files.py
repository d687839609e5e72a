"""Converting and verifying a 1.5 GB checkpoint, against a synced copy of it. It needs 12 GB of free disk.

python benchmarks/files.py [FOLDER]
"""

import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from measure import SHAPES, extra_memory, processor

from mpcore import Policy, rules
from mpcore._stats import Progress
from mpcore.checkpoint import schema, sources
from mpcore.checkpoint.conversion import TARGETS, convert
from mpcore.checkpoint.tensor import Stored

GPT2 = SHAPES["GPT-2, 124M parameters"]
ROUNDS = 5


def write_run(path: Path) -> None:
    """GPT-2's weights, with Adam's moments."""
    random = np.random.default_rng(0)

    def tensor(shape: tuple[int, ...]) -> Stored:
        return Stored("F32", shape, lambda: random.random(shape, np.float32))

    shapes = {f"{k}.{'weight' if shape[1:] else 'bias'}": shape for k, shape in enumerate(GPT2)}
    weights = {name: schema.Entry(tensor(x), ("out", "in")[: len(x)]) for name, x in shapes.items()}
    state = {name: schema.State(9, {"m": tensor(x), "v": tensor(x)}) for name, x in shapes.items()}
    group = schema.Group(tuple(shapes), "RuleOptimizer", "adam", dict(rules.adam().options), 1e-3, {})
    optimizer = schema.Optimizer(Progress.start(Policy("fp32")), [group], state, [{}])
    schema.write(path, schema.Contents("torch", weights, {}, [optimizer]))


def synced_copy(source: Path, target: Path) -> None:
    shutil.copyfile(source, target)
    with open(target, "r+b") as file:
        os.fsync(file.fileno())


def verify(*paths: str | Path) -> None:
    for path in paths:
        sources.verified(path)


def main(folder: Path) -> None:
    ours, out = folder / "run.safetensors", folder / "out" / "run"
    write_run(ours)
    theirs = {to: convert(ours, folder / to, to=to).outputs for to in TARGETS}
    contenders: dict[str, Callable[[], object]] = {
        "synced copy": partial(synced_copy, ours, out),
        "verify ours": partial(verify, ours),
        "convert ours": partial(convert, ours, out),
        **{f"convert --to {to}": partial(convert, ours, out, to=to) for to in TARGETS},
        **{f"verify {to}": partial(verify, *files) for to, files in theirs.items()},
        **{f"convert from {to}": partial(convert, files, out) for to, files in theirs.items()},
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    memory = dict.fromkeys(contenders, 0)
    for _ in range(ROUNDS):  # They take turns, and each starts without an output, whose removal is not timed.
        for name, work in contenders.items():
            out.parent.mkdir()
            start = time.perf_counter()
            memory[name] = max(memory[name], extra_memory(work))
            times[name].append(time.perf_counter() - start)
            shutil.rmtree(out.parent)
            os.sync()
    copy, largest = statistics.median(times["synced copy"]), 4 * max(map(np.prod, GPT2))
    print(f"{ours.stat().st_size / 1e9:.2f} GB, largest tensor {largest / 1e6:.0f} MB, {processor()}")
    print(f"Targets: at most 2.00 copies, and for our own format at most {largest / 1e6 + 100:.0f} MB")
    for name, each in times.items():
        seconds = statistics.median(each)
        print(f"{name:20} {seconds:6.2f} s {seconds / copy:6.2f} copies {memory[name] / 1e6:6.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as scratch:
        main(Path(scratch))
