"""What was stored while fp16 weights were the default goes on. Never write these files again."""

import pickle
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import mpcore.mxnet as mp
from tests.on_mxnet.test_forward import sequential

DATA = Path(__file__).parents[1] / "data"
PARAMS, STATES = (str(DATA / f"golden-v1-mxnet.{suffix}") for suffix in ("params", "states"))
GOLDEN = pickle.loads((DATA / "golden-v1-mxnet-pickles.pkl").read_bytes())
TOKENS = np.arange(12).reshape(4, 3) % 5


def build():
    layers = nn.Embedding(5, 3), gluon.rnn.GRU(3, layout="NTC"), nn.Conv1D(2, 2), nn.BatchNorm()
    net = sequential(*layers, nn.Dense(4, activation="tanh"), nn.LayerNorm(), nn.Dense(2))
    net.initialize()
    return net, gluon.Trainer(net.collect_params(), "adam")


def assert_goes_on(net, trainer):
    """The run had taken three steps and skipped two. The next moved each weight by about 0.01."""

    def weights():
        return {name: net._collect_params_with_prefix()[name].data().asnumpy() for name in GOLDEN["masters"]}

    np.testing.assert_equal(weights(), GOLDEN["masters"])
    with autograd.record():
        loss = trainer.scale((net(nd.array(TOKENS)) - 1).square().mean())
    loss.backward()
    trainer.step(1)
    assert (trainer.stats.steps, trainer.stats.skips, trainer.stats.scale) == (4, 2, 16384)
    for name, weight in weights().items():
        if name != "2.bias":  # Before a batch norm its gradient is only rounding, which Adam magnifies.
            np.testing.assert_allclose(weight, GOLDEN["next masters"][name], atol=1e-4, err_msg=name)


@pytest.mark.parametrize("deferred", [False, True], ids=["known", "deferred"])
@pytest.mark.parametrize("order", ["wrap params states", "wrap states params", "cast wrap states", "load wrap"])
def test_parameters_and_states_load_in_any_order(order, deferred):
    net, trainer = build()
    if not deferred:
        net(nd.array(TOKENS))
    for action in order.split():
        if action == "wrap":
            trainer = mp.wrap(net, trainer, precision="fp16", clip_norm=1.0)
        elif action == "states":
            trainer.load_states(STATES)
        elif action == "load":
            mp.load(STATES, net, trainer)
        else:
            net.load_parameters(PARAMS, cast_dtype=action == "cast")
    assert_goes_on(net, trainer)


def test_a_pickled_run_opens_whole_and_goes_on(path):
    net, trainer = pickle.loads(GOLDEN["run"])
    np.testing.assert_equal({name: x.asnumpy() for name, x in trainer.masters().items()}, GOLDEN["masters"])
    np.testing.assert_allclose(net(nd.array(TOKENS)).asnumpy(), GOLDEN["output"], atol=2e-3)
    trainer.save_states(path)
    assert_goes_on(net, mp.wrap(net, trainer, precision="fp16"))


def test_a_pickled_trainer_keeps_its_clipping():
    net, trainer = pickle.loads(GOLDEN["run"])
    assert mp.wrap(net, trainer, precision="fp16").mpcore_engine.clip_norm == 1.0


def test_a_pickled_net_that_was_cast_runs():
    net = pickle.loads(GOLDEN["cast"])
    for _ in range(2):
        np.testing.assert_allclose(net(nd.array(TOKENS)).asnumpy(), GOLDEN["cast output"], atol=2e-3)
        mp.cast(net, "fp16")


def test_a_run_under_the_default_can_be_pickled():
    mx.random.seed(0)
    net, trainer = build()
    mp.load(STATES, net, trainer)
    wrapped = mp.wrap(net, trainer, precision="fp16", clip_norm=1.0)
    assert_goes_on(*pickle.loads(pickle.dumps((net, wrapped))))
    net, trainer, _ = pickle.loads(pickle.dumps((net, trainer, wrapped)))
    assert_goes_on(net, mp.wrap(net, trainer, precision="fp16"))
