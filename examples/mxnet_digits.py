"""Train a Gluon net in fp16 with a LAMB class of one's own, stop, and resume bit for bit in a new process.

python examples/mxnet_digits.py [--steps 200]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import mpcore.mxnet as mp  # Before MXNet, which does not import by itself on NumPy 1.24 and later.

# isort: split
import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from sklearn.datasets import load_digits

BATCH, HELD_OUT = 64, 300


class MyLAMB(mx.optimizer.Optimizer):  # type: ignore[misc]
    """An ordinary optimizer. It knows nothing of fp16 or of loss scales."""

    def __init__(self, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-6, **options: Any) -> None:
        super().__init__(**options)
        self.beta1, self.beta2, self.epsilon = beta1, beta2, epsilon

    def create_state(self, index: int, weight: nd.NDArray) -> tuple[nd.NDArray, nd.NDArray]:
        return nd.zeros_like(weight), nd.zeros_like(weight)

    def update(self, index: int, weight: nd.NDArray, grad: nd.NDArray, state: tuple[nd.NDArray, nd.NDArray]) -> None:
        self._update_count(index)
        mean, var = state
        grad *= self.rescale_grad
        mean[:] = self.beta1 * mean + (1 - self.beta1) * grad
        var[:] = self.beta2 * var + (1 - self.beta2) * grad * grad
        direction = mean / (var.sqrt() + self.epsilon) + self._get_wd(index) * weight
        ratio = weight.norm().clip(0.1, 10) / nd.maximum(direction.norm(), 1e-12)
        weight -= self._get_lr(index) * ratio * direction


mx.optimizer.register(MyLAMB)


def build(seed: int) -> tuple[gluon.Block, Any]:
    mx.random.seed(seed)
    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Conv2D(8, 3, padding=1), gluon.nn.BatchNorm(), gluon.nn.Activation("relu"))
    net.add(gluon.nn.Dense(64, activation="relu"), gluon.nn.LayerNorm(), gluon.nn.Dense(10))
    net.initialize(mx.init.Xavier())
    net.hybridize()
    schedule = mx.lr_scheduler.FactorScheduler(step=40, factor=0.7, base_lr=0.02)
    trainer = gluon.Trainer(net.collect_params(), "mylamb", {"lr_scheduler": schedule, "wd": 0.01})
    return net, mp.wrap(net, trainer, precision="fp16", clip_norm=5.0)


def train(net: gluon.Block, trainer: Any, steps: range) -> float:
    """Returns the accuracy on held-out digits."""
    digits, loss_of = load_digits(), gluon.loss.SoftmaxCrossEntropyLoss()
    images, labels = digits.images[:, None] / 16, digits.target
    for step in steps:
        chosen = np.random.default_rng(step).integers(HELD_OUT, len(labels), BATCH)
        with autograd.record():
            loss = trainer.scale(loss_of(net(nd.array(images[chosen])), nd.array(labels[chosen])))
        loss.backward()
        trainer.step(BATCH)
    return float((net(nd.array(images[:HELD_OUT])).asnumpy().argmax(axis=1) == labels[:HELD_OUT]).mean())


def resume(folder: Path, steps: int) -> None:
    net, trainer = build(seed=1)
    net.load_parameters(str(folder / "half.params"))
    trainer.load_states(str(folder / "half.states"))
    train(net, trainer, range(steps // 2, steps))
    mp.save(folder / "resumed.safetensors", net, trainer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--resume", type=Path, help="the folder of a stopped run; the example passes this to itself")
    args = parser.parse_args()
    if args.resume:
        return resume(args.resume, args.steps)

    with tempfile.TemporaryDirectory() as name:
        folder, (net, trainer) = Path(name), build(seed=0)
        train(net, trainer, range(args.steps // 2))
        net.save_parameters(str(folder / "half.params"))
        trainer.save_states(str(folder / "half.states"))
        accuracy = train(net, trainer, range(args.steps // 2, args.steps))
        mp.save(folder / "unbroken.safetensors", net, trainer)
        print(f"Held-out accuracy {accuracy:.1%} after {trainer.stats.steps} steps and {trainer.stats.skips} skips.")

        subprocess.run([sys.executable, __file__, "--steps", str(args.steps), "--resume", name], check=True)
        if (folder / "resumed.safetensors").read_bytes() != (folder / "unbroken.safetensors").read_bytes():
            sys.exit("The resumed run differs from the unbroken one.")
        print(f"Resumed at step {args.steps // 2} in a new process: the final checkpoints are equal, bit for bit.")


if __name__ == "__main__":
    main()
