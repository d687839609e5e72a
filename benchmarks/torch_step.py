"""Each rule's whole step (check, unscale, clip, update, round) beside its fastest peer, and beside streaming.

python benchmarks/torch_step.py [--device cpu] [--only rules masters slots average sizes]
"""

import argparse
import ctypes
import gc
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch_peers
from measure import SHAPES, interleaved, processor, reset_peak, resident, spread
from torch import nn

import mpcore
import mpcore.torch as mp
from mpcore import rules
from mpcore.kernels.averaging import averaged
from mpcore.kernels.plan import Variant
from mpcore.kernels.small_slots import encoded

Step = Callable[[], object]
GPT2, SMALL = SHAPES.values()
RULES = {
    rule.name: rule
    for rule in (
        rules.adamw(), rules.adam(), rules.sgd(momentum=0.9), rules.rmsprop(), rules.adagrad(),
        rules.lamb(), rules.lars(), rules.lion(),
    )
}  # fmt: skip


class Case(NamedTuple):
    model: str
    shapes: Sequence[tuple[int, ...]]
    rule: str = "adamw"
    precision: str = "fp16"
    master: str = "copy"
    slots: str = "fp32"
    average: float | None = None


CASES = {
    "rules": [Case("GPT-2", GPT2, rule) for rule in RULES],
    "masters": [Case("GPT-2", GPT2, "adamw", "bf16", master) for master in ("copy", "split", "stochastic")],
    "slots": [
        Case("GPT-2", GPT2, "adamw", "bf16", *policy)
        for policy in (("split", "bf16"), ("split", "8bit"), ("stochastic", "8bit"))
    ],
    "average": [Case("GPT-2", GPT2, master=master, average=0.999) for master in ("param", "copy")],
    "sizes": [
        *(Case(f"{size}M in {count}", spread(size * 10**6, count)) for size in (12, 124) for count in (100, 1000)),
        Case("1M in 1000", SMALL),
    ],
}


def parameters(shapes: Sequence[tuple[int, ...]], device: str) -> nn.ParameterList:
    return nn.ParameterList(nn.Parameter(torch.randn(shape, device=device) * 0.02) for shape in shapes)


def give_gradients(model: nn.ParameterList) -> None:
    for parameter in model:
        parameter.grad = torch.randn_like(parameter)


def ours(case: Case, device: str) -> Step:
    scale = mpcore.LossScale(init_scale=1, growth_interval=2**30) if case.precision == "fp16" else None
    policy = mpcore.Policy(case.precision, master=case.master, loss_scale=scale, slots=case.slots)
    plain = mp.from_rule(RULES[case.rule], list(model := parameters(case.shapes, device)))
    opt = mp.wrap(model, plain, precision=policy, clip_norm=1.0, average=case.average, fused=True)
    opt.scale(torch.ones(()))
    give_gradients(model)
    if case.master != "param":
        return lambda: opt.step()
    return lambda: (opt.scale(torch.ones(())), opt.step())  # fp32 gradients that were assigned are then unscaled.


def peer(case: Case, device: str, build: torch_peers.Build) -> Step:
    give_gradients(model := parameters(case.shapes, device))
    step = torch_peers.sequence(list(model), build, case.precision)
    if (decay := case.average) is None:
        return step
    weights = [parameter.detach() for parameter in model]
    averages = [weight.clone() for weight in weights]
    return lambda: (step(), torch._foreach_lerp_(averages, weights, 1 - decay))


def with_peak(make: Callable[[], Step], device: str) -> tuple[Step, int]:
    """A contender, and the most memory that it holds in a step: weights, gradients, state and temporaries."""

    def in_use() -> int:
        gc.collect()
        if device == "cpu" and sys.platform == "linux":
            ctypes.CDLL(None).malloc_trim(0)  # Or memory that was freed would count.
            return resident()
        return torch.cuda.memory_allocated() if device == "cuda" else 0

    before, step = in_use(), make()
    step()
    if not in_use():
        return step, 0
    torch.cuda.reset_peak_memory_stats() if device == "cuda" else reset_peak()
    step()
    return step, (torch.cuda.max_memory_allocated() if device == "cuda" else resident("VmHWM")) - before


def captured(step: Step) -> Step:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


def row(case: Case, device: str, seconds: float) -> list[str]:
    size = sum(torch.Size(shape).numel() for shape in case.shapes)
    trace, dtype = encoded(RULES[case.rule], case.slots), "fp32" if case.master == "param" else case.precision
    variant = Variant(averaged(trace) if case.average else trace, dtype, dtype, case.master.replace("param", "copy"))
    ours(case._replace(shapes=[(1,), (5000,)]), device)()  # The compiler's memory is not the step's.
    builds = torch_peers.optimizers(case.rule, device) | (torch_peers.in_8_bits() if case.slots == "8bit" else {})
    makers = {"mpcore": partial(ours, case, device)} | {n: partial(peer, case, device, b) for n, b in builds.items()}
    made = {name: with_peak(make, device) for name, make in makers.items()}
    steps = {name: step for name, (step, _) in made.items()}
    steps["streaming"] = torch_peers.streaming(variant, size, device)
    if device == "cuda":
        alone = interleaved(steps, seconds=seconds / 2, wait=torch.cuda.synchronize)
        times = interleaved(steps, seconds=seconds / 2, wait=torch.cuda.synchronize, calls=20)
        replays = interleaved({"graph": captured(steps["mpcore"])}, seconds=0, wait=torch.cuda.synchronize, calls=20)
    else:
        times = interleaved(steps, seconds=seconds)
    best = min(builds, key=times.__getitem__)
    cells = [
        f"{case.model}, {case.rule}, {case.precision}"
        + f" {case.master}, {case.slots} slots"
        + ", averaged" * bool(case.average),
        f"{1e3 * times['mpcore']:.2f}",
        ", ".join(f"{1e3 * times[name]:.2f} {name}" for name in builds),
        f"{times[best] / times['mpcore']:.2f}",
        f"{1e3 * times['streaming']:.2f} ({torch_peers.bytes_moved(variant)} B)",
        f"{times['mpcore'] / times['streaming']:.2f}",
        f"{made['mpcore'][1] / size:.1f} / {made[best][1] / size:.1f}",
    ]
    if device == "cuda":
        cells += [f"{1e3 * alone['mpcore']:.2f} / {1e3 * alone[best]:.2f}", f"{1e3 * replays['graph']:.2f}"]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    parser.add_argument("--only", nargs="+", default=list(CASES), choices=[*CASES, *RULES])
    parser.add_argument("--seconds", type=float, default=3, help="for each row")
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    hardware = torch.cuda.get_device_name() if on_gpu else f"{processor()}, {torch.get_num_threads()} threads"
    print(f"{hardware}; torch {torch.__version__}. Times in ms; peak memory in bytes a parameter, ours / the peer's.\n")
    heads = ["Step", "mpcore", "Peer", "Times as fast", "Streaming", "Time over streaming", "Peak"]
    heads += ["On an idle GPU", "In a CUDA graph"] if on_gpu else []
    print("| " + " | ".join(heads) + " |\n" + "|---" * len(heads) + "|")
    for name in args.only:
        for case in CASES.get(name) or [Case("GPT-2", GPT2, name)]:
            print("| " + " | ".join(row(case, args.device, args.seconds)) + " |", flush=True)


if __name__ == "__main__":
    main()
