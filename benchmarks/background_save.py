"""How long training waits for a save of GPT-2 with Adam, 1.5 GB: to a file, and to a `Folder`.

python benchmarks/background_save.py [torch|jax|mxnet] [FOLDER]

PyTorch and JAX use a GPU if they have one.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from measure import SHAPES, processor, reset_peak, resident

import mpcore

GPT2 = SHAPES["GPT-2, 124M parameters"]
ROUNDS = 7


def torch_run() -> Callable[[Any], None]:
    import torch

    import mpcore.torch as mp

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.ParameterList(torch.randn(shape, device=device) for shape in GPT2)
    opt = mp.wrap(model, torch.optim.AdamW(model.parameters()), precision="bf16")
    opt.scale(torch.stack([x.sum() for x in model]).sum()).backward()
    opt.step()
    opt.zero_grad()
    return lambda path: mp.save(path, model, opt)


def jax_run() -> Callable[[Any], None]:
    import jax
    import optax

    import mpcore.jax as mp

    params = {str(k): jax.numpy.ones(shape) for k, shape in enumerate(GPT2)}
    state = jax.block_until_ready(mp.wrap(optax.adamw(1e-3), precision="bf16").init(params))
    return lambda path: mp.save(path, params, state)


def mxnet_run() -> Callable[[Any], None]:
    import mpcore.mxnet as mp  # isort: skip
    import mxnet as mx

    net = mx.gluon.Block()
    for k, shape in enumerate(GPT2):
        setattr(net, f"w{k}", net.params.get(f"w{k}", shape=shape))
    net.initialize(mx.init.One())
    trainer = mp.wrap(net, mx.gluon.Trainer(net.collect_params(), "adam"), precision="fp16")
    with mx.autograd.record():
        loss = trainer.scale(sum(x.data().mean() for x in net.collect_params().values()))
    loss.backward()
    trainer.step(1)
    return lambda path: mp.save(path, net, trainer)


def main(save: Callable[[Any], None], scratch: Path) -> None:
    file, folder = scratch / "run.safetensors", mpcore.Folder(scratch / "checkpoints", keep=1)
    times: dict[str, list[float]] = {"file": [], "folder": []}
    reset_peak()
    before = resident()
    for _ in range(ROUNDS):  # They take turns, so that a change in the machine's load hits both alike.
        file.unlink(missing_ok=True)
        for name, path in (("file", file), ("folder", folder)):
            start = time.perf_counter()
            save(path)
            times[name].append(time.perf_counter() - start)
            folder.wait()
    copies, plain = (resident("VmHWM") - before) / file.stat().st_size, statistics.median(times["file"])
    print(f"{file.stat().st_size / 1e9:.2f} GB, {processor()}. Target: a third of a plain save")
    print(f"{'plain save':28} {plain:6.2f} s")
    for name, seconds in (("first", times["folder"][0]), ("later", statistics.median(times["folder"][1:]))):
        print(f"{f'background save, {name}':28} {seconds:6.2f} s {seconds / plain:6.2f} of it")
    print(f"{'peak of extra host memory':28} {copies:6.2f} copies")


if __name__ == "__main__":
    run = {"torch": torch_run, "jax": jax_run, "mxnet": mxnet_run}[sys.argv[1] if sys.argv[1:] else "torch"]
    with tempfile.TemporaryDirectory(dir=sys.argv[2] if sys.argv[2:] else None) as place:
        main(run(), Path(place))
