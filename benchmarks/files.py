"""Converting and verifying a 1.5 GB checkpoint, against a synced copy of it. It needs torch, and 16 GB of free disk.

python benchmarks/files.py [FOLDER]
"""

import gc
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from measure import SHAPES, processor, reset_peak, resident
from torch.distributed.checkpoint.state_dict_saver import save

from mpcore import Policy, rules
from mpcore._stats import Progress
from mpcore.checkpoint import schema, sources
from mpcore.checkpoint.conversion import TARGETS, convert
from mpcore.checkpoint.foreign.request import Hints
from mpcore.checkpoint.tensor import Stored

GPT2 = SHAPES["GPT-2, 124M parameters"]
ROUNDS, RANKS = 3, 4
T = TypeVar("T")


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


def write_folders(folder: Path, shapes: Sequence[tuple[int, ...]]) -> dict[str, Path]:
    """Such a run as ZeRO's ranks and torch.distributed.checkpoint lay it out."""
    weights = {f"{k}.weight": torch.rand(shape) for k, shape in enumerate(shapes)}
    group = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "amsgrad": False}
    state = {name: {"step": torch.tensor(9.0), "exp_avg": x, "exp_avg_sq": x} for name, x in weights.items()}
    top = {"model": weights, "optimizer": {"state": state, "param_groups": [group | {"params": list(weights)}]}}
    save(top, checkpoint_id=folder / "DCP", no_dist=True)

    def shares(values: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.pad(values.flatten(), (0, -values.numel() % RANKS)).view(RANKS, -1)

    for stage in (2, 3):
        (step := folder / f"ZeRO-{stage}").mkdir()
        parts = weights.values() if stage == 3 else [torch.cat([x.flatten() for x in weights.values()])]
        module = {name: x.bfloat16() if stage == 2 else torch.empty(0) for name, x in weights.items()}
        model = {"module": module, "param_shapes": [{name: x.shape for name, x in weights.items()}]}
        for rank, flat in enumerate(torch.cat(list(map(shares, parts)), 1)):
            moments = {"step": 9, "exp_avg": flat.clone(), "exp_avg_sq": flat.clone()}
            inner = {"state": {0: moments}, "param_groups": [group | {"params": [0]}]}
            keys = ("base_optimizer_state", "single_partition_of_fp32_groups")
            keys = ("optimizer_state_dict", "fp32_flat_groups") if stage == 3 else keys
            own = {"zero_stage": stage, "partition_count": RANKS, keys[0]: inner, keys[1]: [flat.clone()]}
            torch.save({"optimizer_state_dict": own}, step / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
            torch.save(model, step / f"{f'zero_pp_rank_{rank}_' * (stage == 3)}mp_rank_00_model_states.pt")
    return {each.name: each for each in sorted(folder.iterdir())}


def scaling(folder: Path) -> None:
    times: dict[str, list[float]] = {}
    for count in (300, 3000):
        for name, source in write_folders(folder / str(count), [(8, 8)] * count).items():
            work = partial(convert, source, folder / "small", overwrite=True)
            times.setdefault(name, []).append(
                min(timeit.repeat(work, "gc.enable()", time.process_time, ROUNDS, number=1, globals={"gc": gc}))
            )
    print("Target: ten times the tensors take at most 12 times as long (CPU time)")
    for name, (few, many) in times.items():
        print(f"convert from {name:13} {few:6.2f} s {many:6.2f} s {many / few:6.1f} times")


def synced_copy(source: Path, target: Path) -> None:
    shutil.copyfile(source, target)
    with open(target, "r+b") as file:
        os.fsync(file.fileno())


def verify(*paths: str | Path) -> None:
    for path in paths:
        sources.verified(path)


def write_sources(folder: Path) -> dict[str, tuple[str, ...]]:
    write_run(ours := folder / "run.safetensors")
    theirs = {to: convert(ours, folder / to, to=to).outputs for to in TARGETS if to != "safetensors"}
    return theirs | {name: (str(x),) for name, x in write_folders(folder / "sharded", GPT2).items()}


def measured(work: Callable[[], object]) -> tuple[float, float, int]:
    """Its seconds, its CPU time and its memory."""
    start, busy = time.perf_counter(), time.process_time()
    reset_peak()
    before = resident()
    work()
    return time.perf_counter() - start, time.process_time() - busy, resident("VmHWM") - before


def apart(function: Callable[..., T], *args: object) -> T:
    """In a new process, since memory that earlier work has left to the allocator would hide what this takes."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, args)


def main(folder: Path) -> None:
    ours, out, theirs = folder / "run.safetensors", folder / "out" / "run", apart(write_sources, folder)
    contenders: dict[str, Callable[[], object]] = {
        "synced copy": partial(synced_copy, ours, out),
        "verify ours": partial(verify, ours),
        "convert ours": partial(convert, ours, out),
        **{f"convert --to {to}": partial(convert, ours, out, to=to) for to in TARGETS},
        "ZeRO-3 to bf16 weights": partial(convert, theirs["ZeRO-3"], out, to="safetensors", hints=Hints(dtype="bf16")),
        **{f"verify {to}": partial(verify, *files) for to, files in theirs.items()},
        **{f"convert from {to}": partial(convert, files, out) for to, files in theirs.items()},
    }
    results: dict[str, list[tuple[float, float, int]]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):  # They take turns, and each starts without an output, whose removal is not timed.
        for name, work in contenders.items():
            out.parent.mkdir()
            results[name].append(apart(measured, work))
            shutil.rmtree(out.parent)
            os.sync()
    copy, largest = np.median(results["synced copy"], 0)[0], 4 * max(map(np.prod, GPT2))
    print(f"{ours.stat().st_size / 1e9:.2f} GB, largest tensor {largest / 1e6:.0f} MB, {processor()}")
    print(f"Targets: at most 2.00 copies, and for our own format and the folders at most {largest / 1e6 + 100:.0f} MB")
    for name, each in results.items():
        seconds, cpu, memory = np.median(each, 0)
        print(f"{name:26} {seconds:6.2f} s {seconds / copy:6.2f} copies {cpu:6.2f} s CPU {memory / 1e6:6.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as scratch:
        main(Path(scratch))
        scaling(Path(scratch))
