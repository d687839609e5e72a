"""Train an autoencoder in fp16, stop it, and resume it in a new process: once exactly, and once the usual way.

The usual way passes Adam's moments through fp16, as PyTorch's own loader does for fp16 parameters. Most second
moments become zero, the next steps are far too large, and the loss spikes.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from rich.progress import track
from sklearn.datasets import load_digits
from torch import nn

import mpcore.torch as mp

DIGITS = torch.tensor(load_digits().data / 16, dtype=torch.float32)


def build(seed: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 64))
    return model, torch.optim.Adam(model.parameters(), lr=1e-3)


def train(model: nn.Module, opt: Any, steps: int, label: str) -> list[float]:
    losses = []
    for _ in track(range(steps), description=f"{label:<28}"):
        batch = DIGITS[torch.randint(len(DIGITS), (64,))]
        loss = nn.functional.mse_loss(model(batch), batch)
        opt.scale(loss).backward()
        opt.step()
        opt.zero_grad()
        losses.append(loss.item())
    return losses


def first_process(out: Path, steps: int, more: int) -> tuple[list[float], list[float]]:
    model, adam = build(seed=0)
    opt = mp.wrap(model, adam, precision="fp16")
    before = train(model, opt, steps, "Training in fp16")
    mp.save(out / "stopped.safetensors", model, opt, extra={"step": steps})

    # What an fp16 script without mpcore has at hand: the weights, and the optimizer's own fp32 moments.
    torch.save([model.state_dict(), adam.state_dict(), torch.get_rng_state()], out / "naive.pt")

    after = train(model, opt, more, "Going on without a stop")
    mp.save(out / "unbroken.safetensors", model, opt)
    print(opt.stats)
    return before, after


def second_process(out: Path, more: int) -> None:
    model, adam = build(seed=1)
    opt = mp.wrap(model, adam, precision="fp16")
    step = mp.load(out / "stopped.safetensors", model, opt)["step"]
    exact = train(model, opt, more, f"Resuming at step {step}")
    mp.save(out / "resumed.safetensors", model, opt)

    model, adam = build(seed=1)
    weights, moments, generator = torch.load(out / "naive.pt")
    model.half().load_state_dict(weights)
    adam.load_state_dict(moments)  # Casts the moments to the dtype of the parameters.
    torch.set_rng_state(generator)
    naive = train(model, mp.wrap(model, adam, precision="fp16"), more, "Resuming naively")
    (out / "resumed.json").write_text(json.dumps([exact, naive]))


def plot(path: Path, before: list[float], unbroken: list[float], exact: list[float], naive: list[float]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes, later = figure.subplots(), range(len(before), len(before) + len(exact))
    axes.semilogy(before + unbroken, color="0.7", linewidth=3, label="never stopped")
    axes.semilogy(later, naive, color="tab:red", linewidth=1, label="naive resume")
    axes.semilogy(later, exact, color="tab:blue", linewidth=1, label="mpcore resume, in a new process")
    axes.axvline(len(before), color="0.3", linestyle=":", linewidth=1)
    axes.set(xlabel="step", ylabel="loss", title="An autoencoder on the digits in fp16, stopped and resumed")
    axes.legend(loc="upper center")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for checkpoints and the plot")
    parser.add_argument("--steps", type=int, default=2000, help="before the stop")
    parser.add_argument("--more", type=int, default=300, help="after it")
    parser.add_argument("--resume", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if min(args.steps, args.more) < 1:
        parser.error("--steps and --more must be at least 1")
    if args.resume:
        second_process(args.out, args.more)
        return

    args.out.mkdir(parents=True, exist_ok=True)
    before, unbroken = first_process(args.out, args.steps, args.more)
    subprocess.run([sys.executable, __file__, *sys.argv[1:], "--resume"], check=True)
    exact, naive = json.loads((args.out / "resumed.json").read_text())
    plot(args.out / "resume.png", before, unbroken, exact, naive)

    same = (args.out / "resumed.safetensors").read_bytes() == (args.out / "unbroken.safetensors").read_bytes()
    for label, losses in {"never stopped": unbroken, "mpcore resume": exact, "naive resume": naive}.items():
        print(f"Peak loss after the stop, {label}: {max(losses):.2e}")
    print(
        f"The resumed run's last checkpoint {'equals' if same else 'DIFFERS FROM'} the unbroken one's, byte for byte."
    )
    print(f"Plot: {args.out / 'resume.png'}")
    sys.exit(not (same and exact == unbroken))


if __name__ == "__main__":
    main()
