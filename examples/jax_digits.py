"""Trains a Flax convolutional net on the digits in fp32 and in fp16, then resumes the fp16 run in a new process.

python examples/jax_digits.py [--steps 300] [--out out/jax_digits]
"""

import argparse
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import mpcore.jax as mp

BATCH, TEST_SIZE = 32, 360

Data: TypeAlias = tuple[Any, Any]
Step: TypeAlias = Callable[[Any, Any, Any, Data], tuple[Any, Any, Any]]


class Net(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool) -> jax.Array:
        for width, stride in ((16, 1), (32, 2)):
            x = nn.Conv(width, (3, 3), stride, use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


def digits() -> tuple[Data, Data]:
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images, labels = (images[order] / 16).astype(np.float32).reshape(-1, 8, 8, 1), labels[order].astype(np.int32)
    return (images[TEST_SIZE:], labels[TEST_SIZE:]), (images[:TEST_SIZE], labels[:TEST_SIZE])


def loss(params: Any, buffers: Any, images: Any, labels: Any) -> tuple[jax.Array, Any]:
    logits, changed = Net().apply({"params": params, "batch_stats": buffers}, images, train=True, mutable="batch_stats")
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), changed["batch_stats"]


def make_step(tx: optax.GradientTransformation) -> Step:
    def step(params: Any, buffers: Any, state: Any, batch: Data) -> tuple[Any, Any, Any]:
        (_, buffers), grads = mp.value_and_grad(loss, state, has_aux=True)(params, buffers, *batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), buffers, state

    return jax.jit(step, donate_argnums=(0, 1, 2))


def train(precision: str, steps: int, out: Path, *, resume: bool = False) -> float:
    """Train, save at the middle and at the end, and return the accuracy on held-out digits."""
    (images, labels), (test_images, test_labels) = digits()
    tx = mp.wrap(optax.adamw(optax.cosine_decay_schedule(5e-3, steps)), precision=precision, clip_norm=1.0)
    key = jax.random.key(int(resume), impl="rbg")  # Another start, so that only the file can make the runs agree.
    variables = jax.jit(lambda key: Net().init(key, images[:1], train=False))(key)
    params, buffers, first = variables["params"], variables["batch_stats"], 0
    state, step = tx.init(params), make_step(tx)
    if resume:
        params, state, extra = mp.load(out / f"{precision}-middle.safetensors", params, state, buffers=buffers)
        buffers, first = extra["buffers"], extra["next"]

    for index in range(first, steps):
        rows = np.random.default_rng(index).choice(len(labels), BATCH, replace=False)
        params, buffers, state = step(params, buffers, state, (images[rows], labels[rows]))
        if index + 1 == steps // 2:
            mp.save(out / f"{precision}-middle.safetensors", params, state, buffers=buffers, extra={"next": index + 1})
    mp.save(out / f"{precision}-{'resumed' if resume else 'end'}.safetensors", params, state, buffers=buffers)

    evaluate = jax.jit(mp.autocast(Net().apply, precision), static_argnames="train")
    logits = evaluate({"params": params, "batch_stats": buffers}, test_images, train=False)
    accuracy, stats = float(np.mean(logits.argmax(-1) == test_labels)), mp.stats(state)
    print(
        f"{precision}{f', resumed at step {first}' if resume else ''}: accuracy {accuracy:.1%}, "
        f"{stats.skips} steps skipped, loss scale {stats.scale:g}",
        flush=True,
    )
    return accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--out", type=Path, default=Path("out/jax_digits"), help="the folder for the checkpoints")
    parser.add_argument("--resume", action="store_true", help="only go on from the fp16 run's middle")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2")
    args.out.mkdir(parents=True, exist_ok=True)
    if args.resume:
        train("fp16", args.steps, args.out, resume=True)
        return
    for precision in ("fp32", "fp16"):
        train(precision, args.steps, args.out)
    subprocess.run([sys.executable, __file__, *sys.argv[1:], "--resume"], check=True)
    unbroken, resumed = ((args.out / f"fp16-{end}.safetensors").read_bytes() for end in ("end", "resumed"))
    if resumed != unbroken:
        sys.exit("The resumed run differs from the unbroken one.")
    print("The resumed run equals the unbroken one, bit for bit.")


if __name__ == "__main__":
    main()
