"""The memory that a step, a save and a load need beyond the run's own, and the first step of a process.

python benchmarks/torch_memory.py [--device cuda]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from measure import SHAPES, extra_memory, processor
from torch_step import give_gradients, parameters

import mpcore
import mpcore.torch as mp

FIRST_STEP = """
import sys, time, torch, mpcore.torch as mp
model = torch.nn.Linear(4, 4, device=sys.argv[1])
opt = mp.wrap(model, torch.optim.AdamW(model.parameters()), precision="bf16", fused=True)
model(torch.ones(4, device=sys.argv[1])).sum().backward()
start = time.perf_counter()
opt.step()
print(f"{time.perf_counter() - start:.2f} s")
"""


def report(label: str, work: Callable[[], object], on_gpu: bool) -> None:
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    line = f"{label}: {extra_memory(work) / 1e6:.0f} MB more on the host"
    if on_gpu:
        line += f", {(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 1e6:.0f} MB on the GPU"
    print(f"{line}; {time.perf_counter() - start:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    device = parser.parse_args().device
    label, shapes = next(iter(SHAPES.items()))
    model = parameters(shapes, device)
    largest = max(parameter.nbytes for parameter in model)
    hardware = processor() if device == "cpu" else torch.cuda.get_device_name()
    print(f"{hardware}; {label}; largest tensor {largest / 1e6:.0f} MB")
    policy = mpcore.Policy("fp16", loss_scale=1024)
    opt = mp.wrap(model, torch.optim.AdamW(model.parameters()), precision=policy, clip_norm=1.0, fused=True)
    opt.scale(torch.ones(()))
    give_gradients(model)
    opt.step()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.safetensors")
        report("step", opt.step, device == "cuda")
        report("save", lambda: mp.save(path, model, opt), device == "cuda")
        report("load", lambda: mp.load(path, model, opt), device == "cuda")
        caches = {"MPCORE_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder}
        for cache in ("cold", "warm"):
            print(f"first step, {cache} cache: ", end="", flush=True)
            subprocess.run([sys.executable, "-c", FIRST_STEP, device], env=os.environ | caches, check=True)


if __name__ == "__main__":
    main()
