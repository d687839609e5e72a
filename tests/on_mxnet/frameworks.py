"""One small net in each framework, behind one interface. Arrays go in and out under PyTorch's names and layouts."""

import mpcore.mxnet

# isort: split
import flax.linen as linen
import jax
import mxnet as mx
import numpy as np
import optax
import torch
from flax import nnx
from mxnet import gluon
from torch import nn

import mpcore.jax
import mpcore.torch

# Every kernel is square, so no shape can tell its layout.
SHAPES = {
    "embed.weight": (3, 3), "conv.weight": (3, 3, 3, 3), "conv.bias": (3,), "bn.weight": (3,), "bn.bias": (3,),
    "ln.weight": (3,), "ln.bias": (3,), "fc.weight": (3, 3), "fc.bias": (3,),
}  # fmt: skip
TOKENS = np.random.default_rng(0).integers(3, size=(2, 4, 5))


def draw(seed, size=1.0):
    random = np.random.default_rng(seed)
    return {name: (size * random.standard_normal(shape)).astype(np.float32) for name, shape in SHAPES.items()}


class Torch:
    name = "torch"

    def __init__(self, make, seed=0, precision="fp32", **options):
        layers = {"embed": nn.Embedding(3, 3), "conv": nn.Conv2d(3, 3, 3), "bn": nn.BatchNorm2d(3)}
        self.net = nn.ModuleDict(layers | {"ln": nn.LayerNorm(3), "fc": nn.Linear(3, 3)}).eval()
        statistics = {"bn.running_mean": draw(seed + 9)["bn.bias"], "bn.running_var": draw(seed + 9)["bn.weight"] ** 2}
        self.net.load_state_dict({k: torch.tensor(x) for k, x in (draw(seed) | statistics).items()}, strict=False)
        parameters = self.net.parameters()
        self.opt = make(parameters) if callable(make) else mpcore.torch.from_rule(make, parameters)
        self.opt = mpcore.torch.wrap(self.net, self.opt, precision=precision, **options) if precision else self.opt

    def step(self, gradients):
        scale = self.opt.scale(torch.ones(())).item() if hasattr(self.opt, "scale") else 1
        for name, parameter in self.net.named_parameters():
            parameter.grad = torch.tensor(gradients[name] * scale).to(parameter.dtype)
        self.opt.step()

    def forward(self):
        n = self.net
        x = n.bn(n.conv(n.embed(torch.tensor(TOKENS)).permute(0, 3, 1, 2)))
        return n.fc(n.ln(x.mean((2, 3)))).detach().numpy()

    def weights(self):
        named = self.opt.masters() if hasattr(self.opt, "masters") else dict(self.net.named_parameters())
        return {name: x.detach().numpy().copy() for name, x in named.items()}

    @property
    def stats(self):
        return self.opt.stats

    def save(self, path, **options):
        mpcore.torch.save(path, self.net, self.opt, **options)

    def load(self, path, **options):
        return mpcore.torch.load(path, self.net, self.opt, **options)


class Gluon:
    name = "mxnet"

    def __init__(self, make, seed=0, precision="fp32", **options):
        self.net = n = gluon.nn.Block()
        n.embed, n.conv, n.bn = (
            gluon.nn.Embedding(3, 3),
            gluon.nn.Conv2D(3, 3, in_channels=3),
            gluon.nn.BatchNorm(in_channels=3),
        )
        n.ln, n.fc = gluon.nn.LayerNorm(in_channels=3), gluon.nn.Dense(3, in_units=3)
        n.initialize()
        self.named = {name: getattr(getattr(n, name.split(".")[0]), self._leaf(name)) for name in SHAPES}
        for name, value in draw(seed).items():
            self.named[name].set_data(mx.nd.array(value))
        n.bn.running_mean.set_data(mx.nd.array(draw(seed + 9)["bn.bias"]))
        n.bn.running_var.set_data(mx.nd.array(draw(seed + 9)["bn.weight"] ** 2))
        self.opt = gluon.Trainer(n.collect_params(), make() if callable(make) else mpcore.mxnet.from_rule(make))
        self.opt = (
            mpcore.mxnet.wrap(n, self.opt, precision=precision, fused=False, **options) if precision else self.opt
        )

    @staticmethod
    def _leaf(name):
        layer, leaf = name.split(".")
        return {"weight": "gamma", "bias": "beta"}[leaf] if layer in ("bn", "ln") else leaf

    def step(self, gradients):
        scale = self.stats.scale if hasattr(self.opt, "stats") else 1
        for name, parameter in self.named.items():
            parameter.grad()[:] = mx.nd.array(gradients[name] * scale).astype(parameter.dtype)
            parameter.data()._fresh_grad = True
        self.opt.step(1)

    def forward(self):
        n = self.net
        return n.fc(n.ln(n.bn(n.conv(n.embed(mx.nd.array(TOKENS)).transpose((0, 3, 1, 2)))).mean((2, 3)))).asnumpy()

    def weights(self):
        if not hasattr(self.opt, "masters"):
            return {name: parameter.data().asnumpy() for name, parameter in self.named.items()}
        return {name: self.opt.masters()[f"{name.split('.')[0]}.{self._leaf(name)}"].asnumpy() for name in SHAPES}

    @property
    def stats(self):
        return self.opt.stats

    def save(self, path, **options):
        mpcore.mxnet.save(path, self.net, self.opt, **options)

    def load(self, path, **options):
        return mpcore.mxnet.load(path, self.net, self.opt, **options)


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        x = linen.Conv(3, (3, 3), padding="VALID", name="conv")(linen.Embed(3, 3, name="embed")(tokens))
        x = linen.BatchNorm(use_running_average=True, name="bn")(x).mean((1, 2))
        return linen.Dense(3, name="fc")(linen.LayerNorm(1e-5, name="ln")(x))


class NnxNet(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.conv = nnx.Embed(3, 3, rngs=rngs), nnx.Conv(3, 3, (3, 3), padding="VALID", rngs=rngs)
        self.bn, self.ln = (
            nnx.BatchNorm(3, use_running_average=True, rngs=rngs),
            nnx.LayerNorm(3, epsilon=1e-5, rngs=rngs),
        )
        self.fc = nnx.Linear(3, 3, rngs=rngs)

    def __call__(self, tokens):
        return self.fc(self.ln(self.bn(self.conv(self.embed(tokens))).mean((1, 2))))


_FLAX = {"embed": ("embedding", (0, 1)), "conv": ("kernel", (2, 3, 1, 0)), "fc": ("kernel", (1, 0))}


def _in_flax(name):
    layer, leaf = name.split(".")
    return (layer, "bias", (0,)) if leaf == "bias" else (layer, *_FLAX.get(layer, ("scale", (0,))))


def flax_tree(arrays):
    tree = {}
    for name, value in arrays.items():
        layer, leaf, order = _in_flax(name)
        tree.setdefault(layer, {})[leaf] = jax.numpy.asarray(value.transpose(order))
    return tree


class Linen:
    name = "jax"

    def __init__(self, make, seed=0, precision="fp32", rule=None):
        self.params, self.rule = flax_tree(draw(seed)), rule
        self.buffers = {"bn": {"mean": draw(seed + 9)["bn.bias"], "var": draw(seed + 9)["bn.weight"] ** 2}}
        self.tx = make() if callable(make) else mpcore.jax.from_rule(make)
        self.tx, self.wrapped = mpcore.jax.wrap(self.tx, precision=precision) if precision else self.tx, bool(precision)
        self.state = self.tx.init(self.params)

    def step(self, gradients):
        grads = mpcore.jax.scale(flax_tree(gradients), self.state) if self.wrapped else flax_tree(gradients)
        updates, self.state = self.tx.update(grads, self.state, self.params)
        self.params = optax.apply_updates(self.params, updates)

    def forward(self):
        return np.asarray(LinenNet().apply({"params": self.params, "batch_stats": self.buffers}, TOKENS))

    def weights(self):
        places = {name: _in_flax(name) for name in SHAPES}
        return {k: np.asarray(self.params[a][b]).transpose(np.argsort(order)) for k, (a, b, order) in places.items()}

    @property
    def stats(self):
        return mpcore.jax.stats(self.state)

    def save(self, path, **options):
        mpcore.jax.save(path, self.params, self.state, buffers=self.buffers, rule=self.rule, **options)

    def load(self, path, **options):
        self.params, self.state, extra = mpcore.jax.load(
            path, self.params, self.state, buffers=self.buffers, rule=self.rule, **options
        )
        self.buffers = extra.pop("buffers")
        return extra
