"""The whole step (check, unscale, clip, AdamW, round) beside PyTorch's own, and beside streaming its bytes.

python benchmarks/torch_step.py [--device cuda] [--precision bf16]
"""

import argparse
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from measure import SHAPES, interleaved, processor
from torch import Tensor, nn

import mpcore
import mpcore.torch as mp

BYTES = 32  # A parameter: 2 for the norm, then 16 read and 14 written.


def parameters(shapes: Sequence[tuple[int, ...]], device: str) -> nn.ParameterList:
    return nn.ParameterList(nn.Parameter(torch.randn(shape, device=device) * 0.02) for shape in shapes)


def give_gradients(model: nn.ParameterList) -> None:
    for parameter in model:
        parameter.grad = torch.randn_like(parameter)


def ours(model: nn.ParameterList, precision: str) -> Callable[[], object]:
    scale = mpcore.LossScale(init_scale=1024) if precision == "fp16" else None
    policy = mpcore.Policy(precision, loss_scale=scale)
    opt = mp.wrap(model, torch.optim.AdamW(model.parameters()), precision=policy, clip_norm=1.0, fused=True)
    opt.scale(torch.ones(()))
    give_gradients(model)
    return lambda: opt.step()


def pytorchs(model: nn.ParameterList, precision: str, device: str) -> Callable[[], object]:
    """fp32 weights, as under autocast. bf16 needs no scaler, which saves PyTorch a pass."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    # The same gradients serve every step. A real scale would divide them down to subnormals, which are slow.
    scaler = torch.amp.GradScaler(device, init_scale=1.0, growth_interval=2**30, enabled=precision == "fp16")
    scaler.scale(torch.ones((), device=device))
    give_gradients(model)
    listed = list(model)

    def step() -> None:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(listed, 1.0)
        scaler.step(optimizer)
        scaler.update()

    return step


def streaming(size: int, device: str) -> Callable[[], object]:
    """The same bytes with next to no arithmetic. On a GPU that is a copy; on a CPU, the same two passes."""
    if device != "cpu":
        source = torch.zeros(size * BYTES // 2, dtype=torch.uint8, device=device)
        target = torch.empty_like(source)
        return lambda: target.copy_(source)

    import numba

    def read(g: Any) -> int:
        total = np.int16(0)
        for i in range(len(g)):
            total = np.int16(total | g[i])
        return int(total)

    def rewrite(g: Any, low: Any, w: Any, m: Any, v: Any) -> None:
        for i in range(len(g)):
            low[i] ^= g[i]
            w[i] += np.float32(1)
            m[i] += np.float32(1)
            v[i] += np.float32(1)

    passes = [numba.njit(nogil=True)(function) for function in (read, rewrite)]
    arrays: list[Tensor] = [torch.ones(size, dtype=dtype) for dtype in [torch.int16] * 2 + [torch.float32] * 3]
    threads = torch.get_num_threads()
    shares, pool = [np.array_split(array.numpy(), threads) for array in arrays], ThreadPoolExecutor(threads)
    return lambda: (list(pool.map(passes[0], shares[0])), list(pool.map(passes[1], *shares)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    parser.add_argument("--precision", default="fp16", choices=["fp16", "bf16"])
    parser.add_argument("--seconds", type=float, default=10, help="for each model")
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    hardware = torch.cuda.get_device_name() if on_gpu else f"{processor()}, {torch.get_num_threads()} threads"
    print(f"{hardware}; torch {torch.__version__}; {args.precision}")
    for label, shapes in SHAPES.items():
        model = parameters(shapes, args.device)
        contenders = {
            "mpcore": ours(model, args.precision),
            "streaming": streaming(sum(p.numel() for p in model), args.device),
            "PyTorch": pytorchs(parameters(shapes, args.device), args.precision, args.device),
        }
        times = interleaved(contenders, seconds=args.seconds, wait=torch.cuda.synchronize if on_gpu else lambda: None)
        print(
            f"{label}: {', '.join(f'{name} {1e3 * seconds:.2f} ms' for name, seconds in times.items())}. "
            f"{times['PyTorch'] / times['mpcore']:.2f}x as fast as PyTorch; "
            f"{times['mpcore'] / times['streaming']:.2f}x the time of streaming."
        )


if __name__ == "__main__":
    main()
