"""A run under `amp.init()`. It is a program of its own because that patches MXNet for good."""

import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.contrib import amp

import mpcore
import mpcore.mxnet as mp
from tests.contract import INF
from tests.on_mxnet.driver import Driver, Weights, trainer_for

assert "bool" not in vars(np)  # Importing the adapter left NumPy as it was.
amp.init()

for path in ("numba", "generic"):
    for master in ("copy", "param"):
        policy = mpcore.Policy("fp16", master=master, loss_scale=8)
        run = Driver(path).start({"w": [1.0001]}, precision=policy, lr=1.0)
        with pytest.raises(mpcore.ConfigError, match="on top of mpcore"):
            amp.init_trainer(run.trainer)
        run.step({"w": [INF]})
        run.step({"w": [0.25]}, {"w": [0.25]})
        assert run.masters()["w"] == np.float32(1.0001) - np.float32(0.5)
        assert run.net.w.data().dtype is (np.float16 if master == "copy" else np.float32)

for hybridize in (False, True):  # On a CPU, the products that `amp.init()` alone makes would fail.
    dense = gluon.nn.Dense(1, in_units=1, use_bias=False, weight_initializer="ones")
    dense.initialize()
    dense.hybridize(hybridize)
    trainer = mp.wrap(dense, trainer_for(dense, lr=0.25), precision=mpcore.Policy("fp16", loss_scale=8))
    with autograd.record():
        loss = trainer.scale(output := dense(nd.array([[1.0001]])))
    loss.backward()
    trainer.step(1)
    assert (output.dtype, output.asscalar(), dense.weight.data().asscalar()) == (np.float32, 1, 0.75)

amp.init_trainer(plain := trainer_for(net := Weights({"w": [1]})))
with pytest.raises(mpcore.ConfigError, match="on top of mpcore"):
    mp.wrap(net, plain, precision="fp16")
