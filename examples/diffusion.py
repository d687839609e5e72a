"""A tiny diffusion model of the digits, with split masters and an EMA, beside the same run under torch.autocast.

python examples/diffusion.py [--out out]

The run is stopped half way and resumed. Its averaged weights are exported as a program that needs only PyTorch.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import mpcore
import mpcore.torch as mp

DIGITS = torch.tensor(load_digits().data / 8 - 1, dtype=torch.float32)
TIMES, WIDTH, DECAY = 1000, 128, 0.99
SIGNAL = (1 - torch.linspace(1e-4, 0.02, TIMES)).cumprod(0)  # The share of the image that is left at each time.


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.frequencies = nn.Parameter(torch.logspace(0, -3, WIDTH // 2))  # No product reads these: they stay fp32.
        self.first, self.time = nn.Linear(64, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.rest = nn.Sequential(nn.SiLU(), nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, 64))

    def forward(self, noisy: Tensor, times: Tensor) -> Tensor:
        angles = times[:, None] * self.frequencies
        noise: Tensor = self.rest(self.first(noisy) + self.time(torch.cat([angles.sin(), angles.cos()], 1)))
        return noise


def loss_of(model: nn.Module, seed: int, count: int = 64) -> Tensor:
    random = torch.Generator().manual_seed(seed)
    images = DIGITS[torch.randint(len(DIGITS), (count,), generator=random)]
    times, noise = torch.randint(TIMES, (count,), generator=random), torch.randn(count, 64, generator=random)
    noisy = SIGNAL[times, None].sqrt() * images + (1 - SIGNAL[times, None]).sqrt() * noise
    return nn.functional.mse_loss(model(noisy, times).float(), noise)


def build(seed: int = 0) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(seed)
    model = Denoiser()
    groups: list[dict[str, Any]] = [
        {"params": [model.frequencies], "lr": 1e-5},
        {"params": list(model.parameters())[1:]},
    ]
    return model, torch.optim.AdamW(groups, lr=2e-3)


def under_autocast(steps: int) -> nn.Module:
    model, opt = build()
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(DECAY))
    average.update_parameters(model)
    for step in range(steps):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model, step)
        loss.backward()
        opt.step()
        opt.zero_grad()
        average.update_parameters(model)
    return average


def wrapped(seed: int = 0) -> tuple[nn.Module, Any]:
    model, opt = build(seed)
    return model, mp.wrap(model, opt, precision=mpcore.Policy("bf16", master="split"), average=DECAY)


def train(model: nn.Module, opt: Any, steps: range) -> None:
    for step in steps:
        opt.scale(loss_of(model, step)).backward()
        opt.step()
        opt.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"))
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    half, checkpoint = args.steps // 2, args.out / "diffusion.safetensors"

    train(*(unbroken := wrapped()), range(half))
    mp.save(checkpoint, *unbroken)
    train(*unbroken, range(half, args.steps))

    model, opt = wrapped(seed=1)
    mp.load(checkpoint, model, opt)
    train(model, opt, range(half, args.steps))
    is_exact = all(torch.equal(x, unbroken[1].averages()[name]) for name, x in opt.averages().items())
    print(f"The resumed run's averages equal the unbroken run's: {is_exact}")

    with torch.no_grad(), opt.as_fp32(average=True):
        print(f"The averaged model's loss with split masters: {loss_of(model, -1, 4096):.5f}")
        program = torch.export.export(model, (DIGITS[:2], torch.tensor([0, 1])))
        torch.export.save(program, args.out / "denoiser.pt2")
    print(f"The averaged model's loss under autocast: {loss_of(under_autocast(args.steps), -1, 4096).item():.5f}")


if __name__ == "__main__":
    main()
