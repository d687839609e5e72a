"""MXNet's part of `mpcore doctor`."""

import mxnet as mx
from mxnet import gluon

from mpcore._dtypes import Array
from mpcore._stats import Stats
from mpcore.mxnet._tensors import upload
from mpcore.mxnet._wrap import wrap


def build() -> str:
    features = mx.runtime.Features()
    enabled = [name for name in ("CUDA", "CUDNN", "MKLDNN", "F16C") if name in features and features.is_enabled(name)]
    return f"{mx.__version__}, built with {', '.join(enabled) or 'no acceleration'}"


def devices() -> dict[str, str]:
    sizes = (mx.context.gpu_memory_info(index)[1] for index in range(mx.context.num_gpus()))
    return {"cpu:0": "cpu"} | {f"gpu:{index}": f"{size / 2**30:.0f} GiB" for index, size in enumerate(sizes)}


def train(device: str, start: Array, gradients: Array, rate: float) -> tuple[Stats, Array]:
    """Adam under an fp16 policy, a step for each gradient."""
    kind, _, index = device.partition(":")
    context, net = mx.Context(kind, int(index)), gluon.Block()
    net.weight = net.params.get("weight", shape=start.shape)
    net.initialize(ctx=context)
    net.weight.set_data(upload(start, context))
    trainer = wrap(net, gluon.Trainer(net.collect_params(), "adam", {"learning_rate": rate}), precision="fp16")
    for gradient in gradients:
        with mx.autograd.record():
            loss = trainer.scale((net.weight.data() * upload(gradient, context)).sum())
        loss.backward()
        trainer.step(1)
    return trainer.stats, net.weight.data().asnumpy()
