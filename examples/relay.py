"""A relay: one convolutional net trains on the digits in PyTorch fp16, then JAX bf16, then MXNet fp16.

Each leg is a process of its own. It takes its precision from relay.toml, and all else from the last leg's checkpoint.
"""

import argparse
import dataclasses
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

import mpcore
from mpcore import rules

POLICY = mpcore.Policy.load(Path(__file__).with_suffix(".toml"))
DIGITS, BATCH, LR = load_digits(), 128, 1e-3
ADAM = rules.adam(lr=LR)
NO_MXNET = 3  # The exit code of a leg that cannot run.

# A flatten orders the inputs of `fc` as (channel, y, x) in PyTorch and MXNet, and as (y, x, channel) in Flax.
TO_FLAX = {"fc.kernel": lambda w: w.reshape(10, 16, 4, 4).transpose(2, 3, 1, 0).reshape(256, 10)}
FROM_FLAX = {"fc.weight": lambda w: w.reshape(4, 4, 16, 10).transpose(3, 2, 0, 1).reshape(10, 256)}


def batch(step: int) -> tuple[Any, Any]:
    """The same in every framework, so that the losses can be compared step by step."""
    chosen = np.random.default_rng(step).integers(len(DIGITS.target), size=BATCH)
    return (DIGITS.images[chosen, None] / 16).astype(np.float32), DIGITS.target[chosen]


def in_torch(out: Path, steps: int) -> None:
    import torch
    from torch import nn

    import mpcore.torch as mp

    torch.manual_seed(0)
    layers = {"conv1": nn.Conv2d(1, 8, 3, padding=1, bias=False), "norm": nn.BatchNorm2d(8)}
    net = nn.ModuleDict(layers | {"conv2": nn.Conv2d(8, 16, 3, stride=2, padding=1), "fc": nn.Linear(256, 10)})
    opt: Any = mp.wrap(net, torch.optim.Adam(net.parameters(), lr=LR), precision=POLICY)
    losses = []
    for step in range(3 * steps):  # It hands over after a third, and then runs on for comparison.
        images, labels = map(torch.tensor, batch(step))
        features = net["conv2"](net["norm"](net["conv1"](images)).relu()).relu()
        loss = nn.functional.cross_entropy(net["fc"](features.flatten(1)).float(), labels)
        opt.scale(loss).backward()
        opt.step()
        opt.zero_grad()
        losses.append(loss.item())
        if len(losses) == steps:
            mp.save(out / "torch.safetensors", net, opt, extra={"losses": losses})
    mp.save(out / "uninterrupted.safetensors", net, opt, extra={"losses": losses})


def in_jax(out: Path, steps: int) -> None:
    import jax
    import optax
    from flax import linen as nn

    import mpcore.jax as mp

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x: Any) -> Any:
            x = nn.Conv(8, (3, 3), padding=1, use_bias=False, name="conv1")(x.transpose(0, 2, 3, 1))
            x = nn.relu(nn.BatchNorm(use_running_average=False, momentum=0.9, name="norm")(x))
            x = nn.relu(nn.Conv(16, (3, 3), strides=2, padding=1, name="conv2")(x))
            return nn.Dense(10, name="fc")(x.reshape(len(x), -1))

    policy = dataclasses.replace(POLICY, dtype="bf16")
    tx, variables = mp.wrap(optax.adam(LR), precision=policy), Net().init(jax.random.key(0), batch(0)[0])
    params, statistics = variables["params"], variables["batch_stats"]
    params, state, extra = mp.load(
        out / "torch.safetensors", params, tx.init(params), buffers=statistics, rule=ADAM, layout=TO_FLAX
    )
    losses, statistics = extra["losses"], extra["buffers"]

    @jax.jit
    def update(params: Any, state: Any, statistics: Any, images: Any, labels: Any) -> Any:
        def loss_fn(params: Any) -> Any:
            logits, new = Net().apply({"params": params, "batch_stats": statistics}, images, mutable="batch_stats")
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), new["batch_stats"]

        (loss, new_statistics), grads = mp.value_and_grad(loss_fn, state, has_aux=True)(params)
        updates, new_state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), new_state, new_statistics, loss

    for _ in range(steps):
        params, state, statistics, loss = update(params, state, statistics, *batch(len(losses)))
        losses.append(float(loss))
    mp.save(out / "jax.safetensors", params, state, buffers=statistics, rule=ADAM, extra={"losses": losses})


def in_mxnet(out: Path, steps: int) -> None:
    try:
        import mpcore.mxnet as mp  # Before MXNet, which does not import by itself on NumPy 1.24 and later.
    except (ImportError, OSError, mpcore.Error) as error:
        print(f"MXNet is not available here, so the relay ends after JAX. ({error})")
        sys.exit(NO_MXNET)
    from mxnet import autograd, gluon, nd

    net = gluon.nn.Block()
    net.conv1, net.norm = gluon.nn.Conv2D(8, 3, padding=1, use_bias=False), gluon.nn.BatchNorm()
    net.conv2, net.fc = gluon.nn.Conv2D(16, 3, strides=2, padding=1), gluon.nn.Dense(10)
    net.initialize()
    # MXNet's own Adam has its epsilon elsewhere, and `load` would say so.
    trainer: Any = mp.wrap(net, gluon.Trainer(net.collect_params(), mp.from_rule(ADAM)), precision=POLICY)
    losses = mp.load(out / "jax.safetensors", net, trainer, layout=FROM_FLAX)["losses"]
    for _ in range(steps):
        images, labels = map(nd.array, batch(len(losses)))
        with autograd.record():
            logits = net.fc(net.conv2(net.norm(net.conv1(images)).relu()).relu())
            loss = gluon.loss.SoftmaxCrossEntropyLoss()(logits, labels)
            scaled = trainer.scale(loss)
        scaled.backward()
        trainer.step(BATCH)
        losses.append(float(loss.mean().asscalar()))
    mp.save(out / "mxnet.safetensors", net, trainer, extra={"losses": losses})


LEGS = {"torch": (in_torch, "PyTorch fp16"), "jax": (in_jax, "JAX bf16"), "mxnet": (in_mxnet, "MXNet fp16")}


def plot(path: Path, uninterrupted: list[float], relay: list[float], steps: int) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.semilogy(uninterrupted, color="0.75", linewidth=4, label="PyTorch fp16, never stopped")
    for start, (_, label) in zip(range(0, len(relay), steps), LEGS.values(), strict=False):
        shown = range(max(start - 1, 0), start + steps)
        axes.semilogy(shown, [relay[step] for step in shown], linewidth=1.2, label=f"relay: {label}")
        if start:
            axes.axvline(start, color="0.3", linestyle=":", linewidth=1)
    axes.set(
        xlabel="step", ylabel="loss", title="A convolutional net on the digits, handed from framework to framework"
    )
    axes.legend(loc="upper right")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for checkpoints and the plot")
    parser.add_argument("--steps", type=int, default=60, help="in each framework")
    parser.add_argument("--leg", choices=LEGS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if args.leg:
        warnings.showwarning = lambda message, *_, **__: print(f"  {message}")
        LEGS[args.leg][0](args.out, args.steps)
        return

    args.out.mkdir(parents=True, exist_ok=True)
    relay: list[float] = []
    for leg, (_, label) in LEGS.items():
        print(f"Steps {len(relay) + 1} to {len(relay) + args.steps}: {label}", flush=True)
        code = subprocess.run([sys.executable, __file__, *sys.argv[1:], "--leg", leg], check=False).returncode
        if code == NO_MXNET:
            break
        if code:
            sys.exit(code)
        relay = mpcore.Checkpoint.read(args.out / f"{leg}.safetensors").extra["losses"]
    uninterrupted = mpcore.Checkpoint.read(args.out / "uninterrupted.safetensors").extra["losses"]
    plot(args.out / "relay.png", uninterrupted, relay, args.steps)

    gap = max(abs(ours / theirs - 1) for ours, theirs in zip(relay, uninterrupted, strict=False))
    print(f"The loss fell from {relay[0]:.3f} to {relay[-1]:.3f} in {len(relay)} steps.")
    print(f"Largest gap to the uninterrupted run's loss: {gap:.2%}")
    print(f"Plot: {args.out / 'relay.png'}")


if __name__ == "__main__":
    main()
