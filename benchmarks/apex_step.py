"""An O2 step with Adam, from the exit of `scale_loss` through `step`, beside torch's foreach copies and fused Adam.

python benchmarks/apex_step.py [--device cuda] [--clip]
"""

import argparse
import statistics
import time
from collections.abc import Iterator, Sequence

import torch
from measure import SHAPES, processor
from torch import Tensor, nn

from mpcore.torch.apex import amp

SCALE = 1024.0

# A contender yields twice a step: at the end of the backward pass, and after the update.


def parameters(shapes: Sequence[tuple[int, ...]], device: str) -> nn.ParameterList:
    return nn.ParameterList(nn.Parameter(torch.randn(shape, device=device) * 0.02) for shape in shapes)


def ours(model: nn.ParameterList, gradients: list[Tensor], clip: bool) -> Iterator[None]:
    optimizer = torch.optim.Adam(model.parameters())
    amp.initialize(model, optimizer, opt_level="O2", max_loss_scale=SCALE, verbosity=0)
    listed, loss = list(model), torch.ones((), device=gradients[0].device)

    while True:
        with amp.scale_loss(loss, optimizer):
            for parameter, gradient in zip(listed, gradients, strict=True):
                parameter.grad = gradient
            yield
        if clip:
            nn.utils.clip_grad_norm_(list(amp.master_params(optimizer)), 1.0)
        optimizer.step()
        yield


def pytorchs(masters: nn.ParameterList, gradients: list[Tensor], clip: bool) -> Iterator[None]:
    """The fp32 gradients keep their memory from step to step. As in apex, the host decides whether to skip."""
    listed, device = list(masters), gradients[0].device
    optimizer = torch.optim.Adam(listed, fused=True)
    wide, weights = [torch.empty_like(master) for master in listed], [master.detach() for master in listed]
    rounded = [weight.half() for weight in weights]
    for master, gradient in zip(listed, wide, strict=True):
        master.grad = gradient
    overflow, unscale = torch.zeros((), device=device), torch.full((), 1 / SCALE, device=device)

    while True:
        yield
        torch._foreach_copy_(wide, gradients)
        torch._amp_foreach_non_finite_check_and_unscale_(wide, overflow.zero_(), unscale)
        skip = overflow.item()
        if clip:
            nn.utils.clip_grad_norm_(listed, 1.0)
        if not skip:
            optimizer.step()
            torch._foreach_copy_(rounded, weights)
        yield


def interleaved(contenders: dict[str, Iterator[None]], seconds: float, on_gpu: bool) -> dict[str, float]:
    """Median seconds a step, after two that compile and touch every page."""

    def now() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    times: dict[str, list[float]] = {name: [] for name in contenders}
    while min(map(len, times.values())) < 9 or sum(sum(each[2:]) for each in times.values()) < seconds:
        for name, contender in contenders.items():
            next(contender)
            start = now()
            next(contender)
            times[name].append(now() - start)
    return {name: statistics.median(each[2:]) for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    parser.add_argument("--clip", action="store_true", help="clip through master_params too")
    parser.add_argument("--seconds", type=float, default=10, help="for each model")
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    hardware = torch.cuda.get_device_name() if on_gpu else f"{processor()}, {torch.get_num_threads()} threads"
    print(f"{hardware}; torch {torch.__version__}")
    for label, shapes in SHAPES.items():
        gradients = [torch.randn(shape, device=args.device).half() for shape in shapes]
        contenders = {
            "mpcore": ours(parameters(shapes, args.device), gradients, args.clip),
            "PyTorch": pytorchs(parameters(shapes, args.device), gradients, args.clip),
        }
        times = interleaved(contenders, args.seconds, on_gpu)
        print(
            f"{label}: {', '.join(f'{name} {1e3 * seconds:.2f} ms' for name, seconds in times.items())}. "
            f"{times['PyTorch'] / times['mpcore']:.2f}x as fast as PyTorch."
        )


if __name__ == "__main__":
    main()
