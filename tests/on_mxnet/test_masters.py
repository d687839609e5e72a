"""What stochastic rounding adds to the contract suite: its bytes, its contexts, and changes of policy."""

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd

import mpcore
import mpcore.mxnet as mp
from mpcore import _rounding
from mpcore.mxnet import _state
from tests.contract import random_arrays

POLICY = mpcore.Policy("fp16", master="stochastic", loss_scale=None)
COPY = mpcore.Policy("fp16", master="copy", loss_scale=None)
SHAPES = {"w": (3, 40)}


def test_adam_keeps_two_fp32_moments_and_no_master(backend, path):
    run = backend.start(random_arrays(SHAPES, 0), "adam", precision=POLICY)
    run.step(random_arrays(SHAPES, 1))
    run.save(path)
    run.load(path)
    inner, parameter = run.trainer.mpcore_engine.inner, run.net.w
    held = [parameter.data(), parameter.grad(), *inner.weights[0].masters, *_state.leaves(inner.updaters[0].states)]
    assert sum(np.dtype(x.dtype).itemsize for x in held) == 12


def test_every_context_gets_the_bits_of_numpys(backend):
    start, gradient = (random_arrays(SHAPES, seed)["w"].astype(np.float16).astype(np.float32) for seed in (0, 1))
    contexts = [mx.cpu(0), mx.cpu(1)]
    run = backend.start({"w": start}, precision=POLICY, contexts=contexts, lr=2.0**-12)
    run.backward({"w": gradient}, contexts[0])
    run.backward({"w": 0 * gradient}, contexts[1])
    run.trainer.step(1)
    key = _rounding.step_key(np.array([_rounding.name_key("w")], np.int32), np.ones(1, np.int32))
    positions = np.arange(start.size, dtype=np.int32).reshape(start.shape)
    expected = _rounding.dither(start - gradient * 2.0**-12, key, positions, "fp16", np)
    for replica in range(2):
        np.testing.assert_array_equal(run.weights(replica)["w"], expected)


def test_wrapping_again_drops_the_master_and_brings_it_back(backend):
    run = backend.start({"w": [1.0001]}, precision=COPY, lr=1e-4)
    run.trainer = backend.wrap(run.net, run.trainer, precision=POLICY)
    assert run.masters()["w"] == 1
    run.step({"w": [0]})
    run.trainer = backend.wrap(run.net, run.trainer, precision=COPY)
    run.step({"w": [1]})
    assert run.masters()["w"] == pytest.approx(0.9999, abs=1e-7)


def test_deferred_shapes_resume_exactly(tmp_path):
    def build():
        net = gluon.nn.HybridSequential()
        net.add(gluon.nn.Dense(8), gluon.nn.LayerNorm(), gluon.nn.Dense(1))
        net.initialize()
        return net, mp.wrap(net, gluon.Trainer(net.collect_params(), "adam"), precision=POLICY)

    def step(net, trainer):
        with autograd.record():
            loss = trainer.scale(net(nd.arange(8).reshape(2, 4)))
        loss.backward()
        trainer.step(2)
        return {name: value.asnumpy().tobytes() for name, value in trainer.masters().items()}

    (net, trainer), (new, resumed) = build(), build()
    step(net, trainer)
    net.save_parameters(str(tmp_path / "params"))
    trainer.save_states(tmp_path / "states")
    resumed.load_states(tmp_path / "states")
    new.load_parameters(str(tmp_path / "params"))
    assert step(new, resumed) == step(net, trainer)
    assert (new[0].weight.dtype, new[1].gamma.dtype) == (np.float16, np.float32)
