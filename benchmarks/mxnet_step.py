"""The whole step (check, unscale, update) beside Gluon's own, which checks nothing.

python benchmarks/mxnet_step.py [--device gpu] [--master stochastic] [--slots 8bit]
"""

import argparse
import math
from collections.abc import Callable, Sequence

import mpcore
import mpcore.mxnet as mp  # Before MXNet, which does not import by itself on NumPy 1.24 and later.

# isort: split
import mxnet as mx
from measure import SHAPES, interleaved, processor
from mxnet import autograd, gluon, nd

_GPT2 = SHAPES["GPT-2, 124M parameters"]
MODELS: dict[str, list[tuple[int, ...]]] = {
    "A transformer": [(4096, 768), (1024, 768), *_GPT2[2:38]],  # Three of GPT-2's blocks.
    "Small tensors": [(100_000,)] * 250,
}
SCALE = 1.001  # The same gradients are unscaled again and again, and must not vanish.


def stepper(
    shapes: Sequence[tuple[int, ...]],
    optimizer: str,
    context: mx.Context,
    *,
    dtype: str = "float32",
    master: str | None = None,
    slots: str = "fp32",
    look: bool = False,
) -> Callable[[], None]:
    """Without a `master` the trainer is plain. A `look` at the gradients has them unscaled in a pass of their own."""
    net = gluon.Block()
    for index, shape in enumerate(shapes):
        setattr(net, f"p{index}", net.params.get(f"p{index}", shape=shape, dtype=dtype))
    net.initialize(mx.init.Normal(0.02), context)
    trainer = gluon.Trainer(net.collect_params(), optimizer, {"multi_precision": dtype == "float16", "wd": 0.01})
    if master:
        policy = mpcore.Policy("fp16", master=master, slots=slots, loss_scale=SCALE)
        trainer = mp.wrap(net, trainer, precision=policy, fused=True)
    parameters = list(net.collect_params().values())
    for parameter in parameters:
        parameter.grad()[:] = nd.random.normal(shape=parameter.shape).astype(parameter.dtype)
    weights, loss = [parameter.data() for parameter in parameters], nd.ones(1, context)
    loss.attach_grad()

    def step() -> None:
        if master:
            with autograd.record():
                scaled = nd.identity(trainer.scale(loss))  # So that the flags below count as part of its pass.
            scaled.backward()
        for weight in weights:
            nd.NDArray._fresh_grad.fset(weight, True)  # As a backward pass through the net would.
        for parameter in parameters if look else ():
            parameter.grad().wait_to_read()
        trainer.step(1)
        nd.waitall()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "gpu"])
    parser.add_argument("--master", default="copy", choices=["copy", "stochastic"], help="beside the default")
    parser.add_argument("--slots", default="fp32", choices=["fp32", "bf16", "8bit"], help="with that master")
    parser.add_argument("--seconds", type=float, default=10, help="for each comparison")
    args = parser.parse_args()
    context = mx.Context(args.device)
    print(f"{processor()}; {context}; MXNet {mx.__version__}")
    for label, shapes in MODELS.items():
        print(f"{label}: {sum(map(math.prod, shapes)) / 1e6:.0f}M parameters in {len(shapes)} tensors")
        for optimizer in ("Adam", "LAMB"):
            contenders = {
                "default": stepper(shapes, optimizer, context, master="param"),
                "after a look": stepper(shapes, optimizer, context, master="param", look=True),
                args.master: stepper(shapes, optimizer, context, master=args.master, slots=args.slots),
                "MXNet fp32": stepper(shapes, optimizer, context),
                "MXNet fp16": stepper(shapes, optimizer, context, dtype="float16"),
            }
            times = interleaved(contenders, seconds=args.seconds)
            figures = ", ".join(f"{name} {1e3 * seconds:.1f} ms" for name, seconds in times.items())
            print(f"  {optimizer}: {figures}", flush=True)


if __name__ == "__main__":
    main()
