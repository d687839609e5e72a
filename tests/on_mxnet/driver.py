"""Gluon in the terms of the contract suite."""

import tempfile
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd

import mpcore
import mpcore.mxnet as mp
from tests.on_mxnet.rtc_on_host import as_gpu

MASTERS = ("param", "copy")


def policy(master="param", scale=8, **options):
    """fp16, with a dynamic scale that starts at `scale`."""
    return mpcore.Policy("fp16", master=master, loss_scale=mpcore.LossScale(init_scale=scale), **options)


@contextmanager
def activate(path):
    with as_gpu() if path == "cuda-on-host" else nullcontext():
        yield Driver(path.partition("-")[0])


@dataclass
class Driver:
    path: str
    precisions = ("fp16",)
    raises_on_stall = True
    has_empty_parameters = False  # In Gluon, a length of 0 is one that is not known yet.

    def wrap(self, net, trainer, **options):
        return mp.wrap(net, trainer, fused=self.path != "generic", **options)

    def start(self, weights, optimizer="sgd", *, precision="fp16", clip_norm=None, contexts=None, **options):
        if not all(np.ndim(values) for values in weights.values()):
            return WithNumpyShapes(self, weights, optimizer, precision=precision, clip_norm=clip_norm)
        net = Weights(weights, contexts)
        return Run(
            net, self.wrap(net, trainer_for(net, optimizer, **options), precision=precision, clip_norm=clip_norm)
        )


def trainer_for(net, optimizer="sgd", **options):
    options = {{"lr": "learning_rate", "weight_decay": "wd"}.get(key, key): value for key, value in options.items()}
    if not isinstance(optimizer, str | mx.optimizer.Optimizer):
        optimizer = mp.from_rule(optimizer)
    return gluon.Trainer(list(net.collect_params().values()), optimizer, options)


class Weights(gluon.nn.Embedding):
    """Bare parameters, and a loss that has the gradients it is given. As a table's, even small ones are rounded."""

    def __init__(self, weights, contexts=None):
        gluon.HybridBlock.__init__(self)
        for name, values in weights.items():
            values = np.array(values, np.float32)
            setattr(self, name, self.params.get(name, shape=values.shape, grad_req="add", init="zeros"))
            getattr(self, name).initialize(ctx=contexts)
            getattr(self, name).set_data(nd.ndarray.array(values))

    def forward(self, gradients, context=None):
        terms = []
        for name, values in gradients.items():
            weight = getattr(self, name).data(context or getattr(self, name).list_ctx()[0])
            terms.append(
                (nd.cast(weight, "float32") * nd.ndarray.array(np.array(values, np.float32), weight.context)).sum()
            )
        return nd.add_n(*terms)


@dataclass
class Run:
    net: Weights
    trainer: gluon.Trainer

    @property
    def stats(self):
        return self.trainer.stats

    def backward(self, gradients, context=None):
        with autograd.record():
            loss = self.net(gradients, context)
            loss = self.trainer.scale(loss) if hasattr(self.trainer, "scale") else loss
        loss.backward()

    def step(self, *micro_batches, batch_size=1):
        for gradients in micro_batches:
            self.backward(gradients)
        self.trainer.step(batch_size)
        for parameter in self.net.collect_params().values():
            parameter.zero_grad()

    def masters(self):
        return {name: value.asnumpy() for name, value in self.trainer.masters().items()}

    def weights(self, replica=0):
        return {name: p.list_data()[replica].asnumpy().astype(np.float32) for name, p in self.net._reg_params.items()}

    def edit(self, name, values):
        for array in getattr(self.net, name).list_data():
            array[:] = np.array(values)

    def save(self, path, extra=None):
        mp.save(path, self.net, self.trainer, extra=extra)

    def load(self, path):
        return mp.load(path, self.net, self.trainer)

    def native_state(self):
        with tempfile.TemporaryDirectory() as folder:
            self.net.save_parameters(f"{folder}/params")
            self.trainer.save_states(f"{folder}/states")
            return {name: Path(folder, name).read_bytes() for name in ("params", "states")}

    def load_native_state(self, state):
        with tempfile.TemporaryDirectory() as folder:
            for name, data in state.items():
                Path(folder, name).write_bytes(data)
            self.net.load_parameters(f"{folder}/params")
            self.trainer.load_states(f"{folder}/states")


class WithNumpyShapes(Run):
    """MXNet has scalar arrays only under `np_shape`."""

    def __init__(self, driver, weights, optimizer, **options):
        with mx.np_shape():
            net = Weights(weights)
            super().__init__(net, driver.wrap(net, trainer_for(net, optimizer), **options))

    step, masters = mx.use_np_shape(Run.step), mx.use_np_shape(Run.masters)
