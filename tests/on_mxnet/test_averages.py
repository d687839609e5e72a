"""The fp32 average of the masters, against one that NumPy keeps."""

import pickle
import warnings

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import mpcore
import mpcore.mxnet as mp
from tests.on_mxnet.driver import Weights, policy, trainer_for
from tests.on_mxnet.test_forward import sequential

ALL_MASTERS = pytest.mark.parametrize("master", ["param", "copy", "stochastic"])
X = np.random.default_rng(0).standard_normal((4, 3)).astype(np.float32)


def build(master="copy", *, seed=0, contexts=None, hybridize=False, deferred=False, **options):
    mx.random.seed(seed)
    net = sequential(nn.Dense(4, use_bias=False), nn.BatchNorm(), nn.Dense(2))
    net.initialize(mx.init.Normal(0.5), ctx=contexts)
    net.hybridize(hybridize)
    if not deferred:
        net(nd.array(X))
    trainer = trainer_for(net, lr=0.01, momentum=0.9)
    return net, mp.wrap(net, trainer, precision=policy(master), **{"fused": False} | options) if master else trainer


def backward(net, trainer):
    for context in net[0].weight.list_ctx():
        with autograd.record():
            loss = trainer.scale((net(nd.array(X, context)) - 1).square().mean())
        loss.backward()


def train(net, trainer, steps=2):
    for _ in range(steps):
        backward(net, trainer)
        trainer.step(1)
    return net, trainer


def values(named):
    return {name: value.asnumpy() for name, value in named.items()}


def assert_same(found, expected):
    np.testing.assert_equal(values(found), values(expected))


@ALL_MASTERS
def test_it_follows_the_masters_after_each_applied_step_with_or_without_a_gradient(backend, master):
    start, contexts = {"a": X[0], "b": X[1], "frozen": X[2]}, [mx.cpu(0), mx.cpu(1)]
    nets = [Weights(start, contexts) for _ in range(2)]
    trainers = [
        backend.wrap(net, trainer_for(net, lr=0.1), precision=policy(master), average=decay)
        for net, decay in zip(nets, (0.9, None), strict=True)
    ]
    expected = values(trainers[0].masters())
    for gradients in ({"a": X[2], "b": X[3]}, {"a": X[1]}, {"b": X[0] * np.inf}, {"b": X[0]}):
        for net, trainer in zip(nets, trainers, strict=True):
            net.frozen.grad_req = "null"
            with autograd.record():
                trainer.scale(net(gradients, contexts[1])).backward()
            trainer.step(1, ignore_stale_grad=True)
            net.collect_params().zero_grad()
        if all(np.isfinite(x).all() for x in gradients.values()):
            expected = {k: x + 0.1 * (trainers[0].masters()[k].asnumpy() - x) for k, x in expected.items()}
        for name, average in values(trainers[0].averages()).items():
            assert average.dtype == np.float32
            np.testing.assert_allclose(average, expected[name], rtol=3e-7)
    assert trainers[0].stats.path.startswith(backend.path)
    assert_same(*(trainer.masters() for trainer in trainers))


def test_it_starts_at_weights_that_were_loaded_after_wrap_or_that_the_first_batch_made(path):
    mp.save(path, source := build(None, seed=1)[0])
    loaded, deferred = build(average=0.5), build(average=0.5, deferred=True, seed=1)
    mp.load(path, loaded[0])
    for net, trainer in (loaded, deferred):
        train(net, trainer, 1)
        expected = (source[0].weight.data() + trainer.masters()["0.weight"]) / 2
        np.testing.assert_allclose(trainer.averages()["0.weight"].asnumpy(), expected.asnumpy(), rtol=1e-6)


def test_it_follows_a_move_and_a_second_wrap():
    (net, trainer), stayed = (train(*build(average=0.5)) for _ in range(2))
    net.collect_params().reset_ctx(mx.cpu(1))
    train(net, trainer), train(*stayed)
    trainer = mp.wrap(net, trainer, precision=policy("copy"), fused=False)
    assert_same(train(net, trainer)[1].averages(), train(*stayed)[1].averages())


@ALL_MASTERS
@pytest.mark.parametrize("how", ["load", "states", "pickle", "before wrap"])
def test_it_resumes_exactly(master, how, path, tmp_path):
    run = train(*build(master, average=0.9))
    net, trainer = build(None if how == "before wrap" else master, seed=1, deferred=True, average=0.9)
    run[1].save_states(path)
    if how == "pickle":
        net, trainer = pickle.loads(pickle.dumps(run))
    elif how == "states":
        run[0].save_parameters(params := str(tmp_path / "params"))
        trainer.load_states(path)
        net.load_parameters(params)
    else:
        mp.load(path, net, trainer)
    if how == "before wrap":
        trainer = mp.wrap(net, trainer, precision=policy(master), average=0.9, fused=False)
    assert_same(train(net, trainer)[1].averages(), train(*run)[1].averages())


def test_a_run_that_kept_none_starts_them_from_its_masters_and_one_that_keeps_none_ignores_them(path):
    keeps, plain = train(*build(average=0.9)), train(*build(seed=1))
    mp.save(path, *keeps)
    with warnings.catch_warnings(action="error", category=UserWarning):
        mp.load(path, *plain)
    mp.save(path, *train(*plain))
    assert not mpcore.Checkpoint.read(path).averages
    with pytest.warns(UserWarning, match="no averages of '0.weight'"):
        mp.load(path, *keeps)
    assert_same(keeps[1].averages(), plain[1].masters())
    mp.load(path, *(unwrapped := build(None)))
    with pytest.warns(UserWarning, match="no averages"):
        mp.wrap(*unwrapped, precision="fp16", average=0.9)


def test_integer_codes_have_none_and_a_sparse_gradient_is_no_obstacle():
    net = nn.Embedding(3, 2, sparse_grad=True)
    net.codes = net.params.get("codes", shape=(2,), dtype="int8", grad_req="null", init="ones")
    net.initialize(mx.init.One())
    trainer = mp.wrap(net, trainer_for(net, lr=1), precision=policy("copy"), average=0.75)
    with autograd.record():
        trainer.scale(nd.Embedding(nd.zeros(1), net.weight.data(), 3, 2, sparse_grad=True)).backward()
    trainer.step(1)
    assert list(trainer.averages()) == list(trainer.masters()) == ["weight"]
    with trainer.as_fp32(average=True):
        assert (net.weight.data()[:, 0].asnumpy().tolist(), net.codes.data().dtype) == ([0.75, 1, 1], np.int8)


@pytest.mark.parametrize("decay", [1, -0.1, "0.9", True, float("nan")])
def test_a_bad_decay_is_refused_before_the_net_changes(decay):
    net, trainer = build(None)
    with pytest.raises(mpcore.ConfigError, match="average: expected a decay"):
        mp.wrap(net, trainer, precision=policy("copy"), average=decay)
    assert (net[0].weight.dtype, type(trainer)) == ("float32", gluon.Trainer)


def test_a_run_that_keeps_none_says_how_to():
    trainer = build()[1]
    for call in (trainer.averages, trainer.as_fp32(average=True).__enter__):
        with pytest.raises(mpcore.ConfigError, match=r"average=0\.999"):
            call()


def test_a_bias_that_masks_with_minus_infinity_keeps_that_average(backend):
    net = Weights({"a": X[0], "mask": np.float32([0, -np.inf, 0])})
    trainer = backend.wrap(net, trainer_for(net, lr=0.1), precision=policy("param"), average=0.9)
    with autograd.record():
        trainer.scale(net({"a": X[1]}, mx.cpu(0))).backward()
    trainer.step(1, ignore_stale_grad=True)
    assert trainer.stats.steps == 1
    np.testing.assert_equal(trainer.averages()["mask"].asnumpy(), [0, -np.inf, 0])


def test_loaded_averages_that_a_plain_trainer_has_stepped_past_start_again(path):
    mp.save(path, *train(*build(average=0.9)))
    net, trainer = build(None)
    mp.load(path, net, trainer)
    with autograd.record():
        net(nd.array(X)).square().mean().backward()
    trainer.step(1)
    trainer = mp.wrap(net, trainer, precision=policy("copy"), average=0.9)
    assert_same(trainer.averages(), trainer.masters())
