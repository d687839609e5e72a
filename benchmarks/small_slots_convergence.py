"""A language model from scratch and a conv net, under the smaller policies and in fp32, with several seeds.

python benchmarks/small_slots_convergence.py [--out out] [--seeds 3]

The text is the reference manual that ships with Python, read byte by byte. The images are scikit-learn's digits.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import mpcore
import mpcore.torch as mp

POLICIES = {
    "fp32": None,
    "split, bf16 slots": mpcore.Policy("bf16", master="split", slots="bf16"),
    "stochastic, 8-bit slots": mpcore.Policy("bf16", master="stochastic", slots="8bit"),
}
WIDTH, LENGTH, POINTS = 96, 48, 15


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mix, self.out = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)), nn.Linear(WIDTH, WIDTH)
        layers = nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), *layers)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.mix(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(x)
        return result


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(128, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.body = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128))

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.body(self.tokens(tokens) + self.places.weight)
        return logits.transpose(1, 2)


def conv_net() -> nn.Module:
    def stage(before: int, after: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()]

    return nn.Sequential(*stage(1, 24, 1), *stage(24, 32, 2), *stage(32, 48, 2), nn.Flatten(), nn.Linear(192, 10))


class Task(NamedTuple):
    model: Callable[[], nn.Module]
    x: Tensor
    y: Tensor
    training: int  # The samples before this one. The others are held out.
    batch: int
    steps: int


def tasks() -> dict[str, Task]:
    text = torch.tensor(list("".join(dict.fromkeys(topics.values())).encode("ascii", "replace")))
    pieces = text[: len(text) // (LENGTH + 1) * (LENGTH + 1)].view(-1, LENGTH + 1)
    pieces = pieces[torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))]
    images, labels = load_digits(return_X_y=True)
    digits = torch.tensor(images / 16, dtype=torch.float32).view(-1, 1, 8, 8), torch.tensor(labels)
    return {
        "A language model": Task(LanguageModel, pieces[:, :-1], pieces[:, 1:], len(pieces) - 400, 8, 3000),
        "A conv net": Task(conv_net, *digits, 1297, 32, 750),
    }


def train(task: Task, policy: mpcore.Policy | None, seed: int) -> list[float]:
    """The held-out loss, at even intervals."""
    torch.manual_seed(seed)
    model, losses = task.model(), []
    opt: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    opt = mp.wrap(model, opt, precision=policy) if policy else opt
    schedule = torch.optim.lr_scheduler.OneCycleLR(opt, 2e-3, task.steps, pct_start=0.05, cycle_momentum=False)
    for step, batch in enumerate(torch.randint(task.training, (task.steps, task.batch)), 1):
        cross_entropy(model.train()(task.x[batch]), task.y[batch], label_smoothing=0.05).backward()
        for call in (opt.step, opt.zero_grad, schedule.step):
            call()
        if step % (task.steps // POINTS) == 0:
            with torch.no_grad():
                losses.append(cross_entropy(model.eval()(task.x[task.training :]), task.y[task.training :]).item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"))
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for (title, task), axes in zip(tasks().items(), panels, strict=True):
        steps = np.arange(1, POINTS + 1) * (task.steps // POINTS)
        for (name, policy), style in zip(POLICIES.items(), ("-", "--", ":"), strict=True):
            curves = np.array([train(task, policy, seed) for seed in range(args.seeds)])
            axes.plot(steps, curves.mean(0), style, label=name)
            axes.fill_between(steps, curves.min(0), curves.max(0), alpha=0.15)
            last = curves[:, -1]
            print(f"{title}, {name}: {last.mean():.4f} ({last.min():.4f} to {last.max():.4f})", flush=True)
        axes.set(xlabel="step", ylabel="held-out loss", title=f"{title}: mean and range of {args.seeds} seeds")
    panels[0].legend()
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "small-slots.png", dpi=100)


if __name__ == "__main__":
    main()
