"""The whole step (check, unscale, update, round) beside `Trainer.step` with fp16 `multi_precision`.

python benchmarks/mxnet_step.py [--device gpu] [--master stochastic]
"""

import argparse
import math
from collections.abc import Callable, Sequence

import mpcore
import mpcore.mxnet as mp  # Before MXNet, which does not import by itself on NumPy 1.24 and later.

# isort: split
import mxnet as mx
from measure import SHAPES, interleaved, processor
from mxnet import gluon

_GPT2 = SHAPES["GPT-2, 124M parameters"]
MODELS: dict[str, list[tuple[int, ...]]] = {
    "A transformer": [(4096, 768), (1024, 768), *_GPT2[2:38]],  # Three of GPT-2's blocks.
    "Small tensors": [(100_000,)] * 250,
}


def stepper(
    shapes: Sequence[tuple[int, ...]], optimizer: str, context: mx.Context, *, master: str | None
) -> Callable[[], None]:
    net = gluon.Block()
    for index, shape in enumerate(shapes):
        setattr(net, f"p{index}", net.params.get(f"p{index}", shape=shape, dtype="float16"))
    net.initialize(mx.init.Normal(0.02), context)
    trainer = gluon.Trainer(net.collect_params(), optimizer, {"multi_precision": True, "wd": 0.01})
    if master:
        trainer = mp.wrap(net, trainer, precision=mpcore.Policy("fp16", master=master), fused=True)
        trainer.scale(mx.nd.ones(1))
    arrays = []
    for parameter in net.collect_params().values():
        parameter.grad()[:] = mx.nd.random.normal(shape=parameter.shape).astype("float16")
        arrays.append(parameter.data())

    def step() -> None:
        for array in arrays:
            array._fresh_grad = True  # As a backward pass leaves it.
        trainer.step(1)
        mx.nd.waitall()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "gpu"])
    parser.add_argument("--master", default="copy", choices=["copy", "stochastic"])
    parser.add_argument("--seconds", type=float, default=5, help="for each comparison")
    args = parser.parse_args()
    context = mx.Context(args.device)
    print(f"{processor()}; {context}; MXNet {mx.__version__}")
    for label, shapes in MODELS.items():
        print(f"{label}: {sum(map(math.prod, shapes)) / 1e6:.0f}M parameters in {len(shapes)} tensors")
        for optimizer in ("Adam", "LAMB"):
            contenders = {
                "mpcore": stepper(shapes, optimizer, context, master=args.master),
                "MXNet": stepper(shapes, optimizer, context, master=None),
            }
            times = interleaved(contenders, seconds=args.seconds)
            print(
                f"  {optimizer}: {', '.join(f'{name} {1e3 * seconds:.1f} ms' for name, seconds in times.items())}. "
                f"{times['MXNet'] / times['mpcore']:.1f}x as fast.",
                flush=True,
            )


if __name__ == "__main__":
    main()
