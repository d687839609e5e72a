"""The step under FSDP2, beside GradScaler + clip + fused AdamW on the same shards, and the state that a rank holds.

python benchmarks/torch_sharded.py               # Two ranks on this machine: on GPUs if it has two.
python benchmarks/torch_sharded.py --ranks 8
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from measure import SHAPES, processor
from torch import distributed, multiprocessing, nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import mpcore
import mpcore.torch as mp

SCALE = 1024.0


def sharded(shapes: list[tuple[int, ...]], mesh: Any) -> nn.Module:
    model = nn.Module()
    for index, shape in enumerate(shapes):
        model.register_parameter(f"p{index}", nn.Parameter(torch.full(shape, 0.02)))
    fully_shard(model, mesh=mesh)
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter)
    return model


def median_seconds(steps: dict[str, Callable[[], None]], reset: Callable[[], None], rounds: int) -> dict[str, float]:
    """In turns. The ranks start together, and a step ends when the slowest rank's does."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds + 2):
        for name, step in steps.items():
            reset()
            wait()
            start = time.perf_counter()
            step()
            wait()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each[2:]) for name, each in times.items()}


def wait() -> None:
    if distributed.get_backend() == "nccl":
        torch.cuda.synchronize()
    distributed.barrier()


def compare(title: str, shapes: list[tuple[int, ...]], mesh: Any, rounds: int) -> None:
    model = sharded(shapes, mesh)
    parameters: list[Any] = list(model.parameters())
    policy = mpcore.Policy("fp16", loss_scale=mpcore.LossScale(init_scale=SCALE))
    ours = mp.wrap(model, optim.AdamW(parameters), precision=policy, clip_norm=1.0)
    theirs, scaler = optim.AdamW(parameters, fused=True), torch.GradScaler(mesh.device_type, SCALE)

    def step() -> None:
        ours.scale(torch.ones((), device=mesh.device_type))
        ours.step()

    def peer() -> None:
        scaler.scale(torch.ones((), device=mesh.device_type))
        scaler.unscale_(theirs)
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        scaler.step(theirs)
        scaler.update()

    def reset() -> None:  # The peer unscales and clips in place.
        for parameter in parameters:
            parameter.grad.to_local().fill_(0.01 * SCALE)

    times = median_seconds({"mpcore": step, "peer": peer}, reset, rounds)
    slots = [slot for state in ours.state.values() for key, slot in state.items() if key != "step"]
    held = torch.tensor(sum(slot.to_local().untyped_storage().nbytes() for slot in slots), device=mesh.device_type)
    distributed.all_reduce(held, distributed.ReduceOp.MAX)
    assert (ours.stats.skips, scaler.get_scale()) == (0, SCALE)
    if distributed.get_rank() == 0:
        print(
            f"{title}: {1e3 * times['mpcore']:.1f} ms on {ours.stats.path}, against {1e3 * times['peer']:.1f} ms: "
            f"{times['peer'] / times['mpcore']:.2f} times as fast. "
            f"The fullest rank holds {held.item() / sum(slot.numel() * 4 for slot in slots):.1%} of the state.",
            flush=True,
        )


def run(rank: int, size: int, device: str, folder: str, rounds: int) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.set_num_threads(max(1, torch.get_num_threads() // size))
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if device == "cuda" else "gloo"
    distributed.init_process_group(backend, init_method=f"file://{folder}/rendezvous", rank=rank, world_size=size)
    mesh = init_device_mesh(device, (size,))
    for title, shapes in SHAPES.items():
        compare(title, shapes, mesh, rounds)
    distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.device_count() >= args.ranks else "cpu"
    print(f"{args.ranks} ranks on {torch.cuda.get_device_name() if device == 'cuda' else processor()}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        multiprocessing.spawn(run, (args.ranks, device, folder, args.rounds), args.ranks)  # type: ignore[attr-defined, no-untyped-call]


if __name__ == "__main__":
    main()
