"""The wrapped optimizers against MXNet's own in fp32, and LAMB2 against its recorded traces."""

import json
import runpy
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon, nd

import mpcore
import mpcore.mxnet as mp
from mpcore import rules
from tests import backends
from tests.contract import INF, fixed, random_arrays
from tests.on_mxnet.driver import Driver, Run, Weights, trainer_for
from tests.references import assert_same_path, gradients_of

ROOT = Path(__file__).parents[2]
lamb2 = runpy.run_path(ROOT / "examples" / "lamb2.py")["lamb2"]
TRACES = json.loads((ROOT / "tests/data/mxnet/lamb2_traces.json").read_text())
SHAPES = {"a": (5, 7), "b": (3,)}

FUSED = {
    "sgd": ("sgd", {}),
    "momentum": ("sgd", {"momentum": 0.9, "clip_gradient": 0.2}),
    "nag": ("nag", {"momentum": 0.9}),
    "adam": ("adam", {"begin_num_update": 3}),
    "adam-clip": ("adam", {"clip_gradient": 0.2}),
    "lamb": ("lamb", {}),
    "lamb-bounds": ("lamb", {"lower_bound": 0.3, "upper_bound": 0.4, "bias_correction": False, "clip_gradient": 0.2}),
    "rmsprop": ("rmsprop", {}),
    "centered": ("rmsprop", {"centered": True, "clip_gradient": 0.2, "clip_weights": 0.15}),
    "adagrad": ("adagrad", {"clip_gradient": 0.2}),
    "adamax": ("adamax", {"clip_gradient": 0.2}),
    "adadelta": ("adadelta", {"clip_gradient": 0.2}),
    "nadam": ("nadam", {"clip_gradient": 0.2}),
}


def runs(backend, name, options, size):
    """A plain fp32 run and a wrapped one, with all that Gluon can vary."""
    start = random_arrays(SHAPES, 0, 0.1)
    options = options | ({"clip_gradient": options["clip_gradient"] * size} if "clip_gradient" in options else {})
    for wrapped in (False, True):
        net = Weights(start)
        net.b.lr_mult, net.b.wd_mult = 0.5, 2
        lr = 0.05 / (size if name in ("sgd", "nag") else 1)
        trainer = trainer_for(
            net, name, lr_scheduler=mx.lr_scheduler.FactorScheduler(2, 0.5, base_lr=lr), lr=lr, wd=size, **options
        )
        policy = mpcore.Policy("fp16", master="copy", keep_fp32=["b"], loss_scale=1 / size)
        yield Run(net, backend.wrap(net, trainer, precision=policy) if wrapped else trainer)


def assert_equals_plain(backend, name, options, size):
    plain, wrapped = runs(backend, name, options, size)
    start = plain.weights()
    for step, gradients in enumerate(gradients_of(SHAPES, size, 5)):
        if step == 2:
            wrapped.step({"a": gradients["a"], "b": np.full(3, INF)}, batch_size=4)
        plain.step(gradients, batch_size=4)
        wrapped.step(gradients, batch_size=4)
    assert_same_path(wrapped.masters(), plain.weights(), start)
    assert wrapped.trainer.learning_rate == plain.trainer.learning_rate
    assert wrapped.stats.path.startswith(backend.path)


@pytest.mark.parametrize("size", [1.0, 2.0**-24])
@pytest.mark.parametrize("case", FUSED)
def test_a_fused_optimizer_equals_mxnets_own(backend, case, size):
    assert_equals_plain(backend, *FUSED[case], size)


@pytest.mark.parametrize("name", ["signum", "ftml", "dcasgd", "ftrl", "lars"])
def test_any_other_optimizer_equals_itself_in_fp32_and_resumes(name, path):
    assert_equals_plain(Driver("generic"), name, {}, 1.0)
    first, second = (list(runs(Driver("generic"), name, {}, 1.0))[1] for _ in range(2))
    first.step(random_arrays(SHAPES, 1))
    first.save(path)
    second.load(path)
    for run in (first, second):
        run.step(random_arrays(SHAPES, 2))
    np.testing.assert_equal(second.masters(), first.masters())


def test_a_subclass_keeps_its_own_arithmetic():
    class Doubled(mx.optimizer.Adam):
        def update(self, index, weight, grad, state):
            weight -= 2 * grad

    net = Weights({"w": [1]})
    with pytest.raises(mpcore.ConfigError, match="fused=True, but Doubled has no fused rule"):
        mp.wrap(net, trainer_for(net, Doubled()), precision="fp16", fused=True)
    assert net.w.data().dtype is np.float32
    run = Run(net, mp.wrap(net, trainer_for(net, Doubled()), precision="fp16"))
    run.step({"w": [0.25]})
    assert (run.masters()["w"], run.stats.path) == (0.5, "generic: Doubled has no fused rule")


def test_momentum_may_be_turned_on_in_a_run():
    run = Driver("numba").start({"w": [0]}, precision=fixed(8), lr=1.0)
    run.step({"w": [1]})
    run.trainer.optimizer.momentum = 0.5
    run.step({"w": [1]})
    run.step({"w": [1]})
    assert run.masters()["w"] == -3.5


def test_a_rule_takes_a_scheduler_and_runs_in_a_plain_trainer():
    net = Weights({"w": [1]})
    net.cast("float16")
    run = Run(net, trainer_for(net, rules.sgd(lr=mx.lr_scheduler.FactorScheduler(1, 0.5, base_lr=0.5))))
    run.step({"w": [2]}, batch_size=2)
    run.step({"w": [2]}, batch_size=2)
    assert run.weights()["w"] == 0.25


def gradients_in_the_traces():
    return [{k: np.float32(x) for k, x in each.items()} for each in TRACES["gradients"]]


def assert_follows(found, result):
    start = {name: np.float32(values) for name, values in TRACES["weights"].items()}
    assert_same_path(found, {name: np.float32(values) for name, values in result["weights"].items()}, start)


@pytest.mark.parametrize("result", TRACES["results"], ids=lambda result: "+".join(result["switches"]))
def test_lamb2_as_a_rule_follows_its_traces(backend, result):
    switches = dict(result["switches"])
    optimizer = mp.from_rule(
        lamb2(lr=0.01, weight_decay=0.01, **{k: x for k, x in switches.items() if k != "rescale_grad"})
    )
    optimizer.rescale_grad = switches.get("rescale_grad", 1.0)
    run = backend.start(TRACES["weights"], optimizer, precision="fp32")
    for gradients in gradients_in_the_traces():
        run.step(gradients)
    assert_follows(run.masters(), result)


@pytest.mark.parametrize("framework", ["torch-numba", "jax-xla", "mxnet-numba"])
def test_lamb2_runs_fused_in_every_framework(framework):
    result = TRACES["results"][3]
    with backends.activate(framework) as driver:
        run = driver.start(TRACES["weights"], lamb2(lr=0.01, weight_decay=0.01, **result["switches"]), precision="fp32")
        for gradients in gradients_in_the_traces():
            run.step(gradients)
        assert run.stats.path == framework.partition("-")[2]
        assert_follows(run.masters(), result)


def test_sparse_gradients_stay_sparse_and_are_summed_in_fp32():
    net = gluon.nn.Embedding(10, 2, sparse_grad=True)
    net.initialize(mx.init.Zero())
    trainer = mp.wrap(net, trainer_for(net, lr=1.0), precision=fixed(2048))
    for gradient in (INF, 40000 / 1024):
        with mx.autograd.record():
            loss = trainer.scale(net(nd.array([3, 3])).astype("float32") * gradient)
        loss.backward()
        trainer.step(1)
    assert (trainer.stats.skips, net.weight.grad().stype) == (1, "row_sparse")
    assert trainer.stats.path == "generic: the gradient of 'weight' is sparse"
    assert trainer.masters()["weight"].asnumpy()[:, 0].tolist() == [0, 0, 0, -78.125, 0, 0, 0, 0, 0, 0]
