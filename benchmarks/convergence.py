"""Training on the digits under each master policy, beside fp32 and beside plain bf16 with no master.

python benchmarks/convergence.py [--out out]

The learning rate is small, as late in a run or in fine-tuning: most updates are below half a bf16 step.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import mpcore
import mpcore.torch as mp

RUNS = ("fp32", "copy", "split", "stochastic", "plain bf16")
STEPS, EVERY, TRAINING = 3000, 50, 1500


def train(run: str, seed: int, x: Tensor, y: Tensor) -> tuple[list[float], float]:
    """The loss on the training images every few steps, and the last accuracy on the others."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    if run == "plain bf16":
        model, x = model.bfloat16(), x.bfloat16()
    opt: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    if run not in ("fp32", "plain bf16"):
        opt = mp.wrap(model, opt, precision=mpcore.Policy("bf16", master=run))
    losses = []
    for step, batch in enumerate(torch.randint(TRAINING, (STEPS, 64)), 1):
        cross_entropy(model(x[batch]).float(), y[batch]).backward()
        opt.step()
        opt.zero_grad()
        if step % EVERY == 0:
            losses.append(cross_entropy(model(x[:TRAINING]).float(), y[:TRAINING]).item())
    return losses, (model(x[TRAINING:]).argmax(1) == y[TRAINING:]).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"))
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    figure, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    for run, style in zip(RUNS, ("-", "--", "-.", ":", "-"), strict=True):
        losses, accuracies = zip(*(train(run, seed, x, y) for seed in range(args.seeds)), strict=True)
        curve = np.mean(losses, axis=0)
        axes.semilogy(range(EVERY, STEPS + 1, EVERY), curve, style, label=run)
        print(f"{run}: loss {curve[-1]:.4f}, held-out accuracy {np.mean(accuracies):.1%}", flush=True)
    axes.set(xlabel="step", ylabel="training loss", title=f"AdamW at 1e-4 on the digits, mean of {args.seeds} seeds")
    axes.legend()
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "convergence.png", dpi=110)


if __name__ == "__main__":
    main()
