"""Adamax, AdaDelta and Nadam, fused, beside MXNet's own; and a rule with an option that each tensor carries."""

from functools import partial

import mpcore.mxnet as mp

# isort: split
import mxnet as mx
import numpy as np
import pytest
from torch import optim

import mpcore
from mpcore import rules
from mpcore.checkpoint.conversion import convert
from tests.contract import random_arrays
from tests.on_mxnet import test_moving as moving
from tests.on_mxnet.driver import Run, Weights, trainer_for
from tests.on_mxnet.frameworks import Gluon, Torch
from tests.references import assert_same_path

SHAPES = {"a": (5, 7), "b": (3,)}
START = random_arrays(SHAPES, 0, 0.1)
EACH = pytest.mark.parametrize("name", ["Adamax", "AdaDelta", "Nadam"])


def start(optimizer, fused=None, contexts=None, **options):
    """It is plain unless `fused` is given."""
    net = Weights(START, contexts)
    trainer = trainer_for(net, optimizer, **options)
    return Run(net, trainer if fused is None else mp.wrap(net, trainer, precision="fp32", fused=fused))


def train(run, steps, factor=1.0):
    """One parameter misses every third step, so that the counts differ."""
    for step in steps:
        gradients = {name: factor * x for name, x in random_arrays(SHAPES, 100 + step).items()}
        run.backward(gradients if step % 3 else {"b": gradients["b"]})
        run.trainer.step(1, ignore_stale_grad=True)
        run.net.collect_params().zero_grad()
    return run.weights()


@EACH
@pytest.mark.parametrize("factor", [1.0, 1e-12, 0.0])
def test_the_fused_step_is_mxnets(name, factor):
    plain, fused = (start(name, x, wd=0.01, clip_gradient=0.5) for x in (None, True))
    assert_same_path(train(fused, range(6), factor), train(plain, range(6), factor), START)
    assert vars(fused.trainer.optimizer).get("m_schedule") == vars(plain.trainer.optimizer).get("m_schedule")


def test_adamax_leaves_a_weight_with_no_gradient_where_mxnets_makes_it_nan():
    assert np.isnan(train(start("Adamax"), [1], 0.0)["a"]).all()
    np.testing.assert_equal(train(start("Adamax", True), [1], 0.0), START)


def test_nadams_product_advances_once_for_all_contexts():
    one, two = start("Nadam"), start("Nadam", True, [mx.cpu(0), mx.cpu(1)])
    assert_same_path(train(two, range(4)), train(one, range(4)), START)
    np.testing.assert_equal(two.weights(1), two.weights(0))


@EACH
def test_a_file_from_before_it_was_a_rule_goes_on(name, path):
    train(run := start(type(name, (getattr(mx.optimizer, name),), {})(), False), range(2))
    run.save(path)
    assert list(mpcore.Checkpoint.read(path).slots["a"]) == ["state0", "state1"]
    (resumed := start(name, True)).load(path)
    assert_same_path(train(resumed, range(2, 5)), train(run, range(2, 5)), START)


def test_a_rule_in_adadeltas_place_leaves_out_the_rate_that_it_ignored(path):
    train(run := start("AdaDelta", lr_scheduler=mx.lr_scheduler.FactorScheduler(1, 0.5), wd=0.1), range(2))
    run.save(path)
    (resumed := start(rules.adadelta(lr=0.5), True)).load(path)
    assert_same_path(train(resumed, range(2, 5)), train(run, range(2, 5)), START)


@pytest.mark.parametrize("how", ["file", "wrap", "MXNet's states"])
def test_a_carried_option_is_kept_and_not_worked_out_again(how, path):
    def fresh(fused=None):
        (optimizer := mp.from_rule(rules.nadam())).clip_gradient = 0.5
        return start(optimizer, fused)

    run, expected, resumed = fresh(), fresh(True), fresh(True)
    for each in (run, expected):
        train(each, range(2))
        each.trainer.optimizer.options |= {"beta1": 0.5}
    if how == "file":
        run.save(path)
        resumed.load(path)
    elif how == "wrap":
        resumed = Run(run.net, mp.wrap(run.net, run.trainer, precision="fp32"))
    else:
        resumed.load_native_state(run.native_state())
    np.testing.assert_equal(train(resumed, range(2, 5)), train(expected, range(2, 5)))


PAIRS = {
    "Adamax": (optim.Adamax, mx.optimizer.Adamax),
    "AdaDelta": (partial(optim.Adadelta, eps=1e-5), mx.optimizer.AdaDelta),
    "Nadam": (partial(optim.NAdam, lr=1e-3), mx.optimizer.Nadam),
}


def pair(name, seeds=(0, 1)):
    return Torch(PAIRS[name][0], seeds[0], None), Gluon(PAIRS[name][1], seeds[1], None)


@EACH
@pytest.mark.parametrize("way", ["to MXNet", "to PyTorch", "convert"])
def test_the_state_moves(name, way, path):
    """Nadam's products have all but died away by then."""
    one, other = pair(name)[:: -1 if way == "to PyTorch" else 1]
    moving.train(one, range(14)).save(path)
    if way == "convert":
        _, files, notes = convert(path, path.with_name("plain"), to="mxnet")
        told = " ".join(note.text for note in notes if note.kind == "approximate")
        other.net.load_parameters(files[0])
        other.opt = mx.gluon.Trainer([other.net._collect_params_with_prefix()[x] for x in mx.nd.load(files[0])], name)
        other.opt.load_states(files[1])
    else:
        told = moving.said(other.load, path)
    assert ("one product of its momenta" in told) == (name == "Nadam")
    assert moving.parting(one, other) < 2e-4


def test_nadam_starts_from_the_product_of_every_tensors_own(path):
    (one, other), twin = pair("Nadam"), pair("Nadam")[1]
    moving.train(one, range(2)).save(path)
    moving.said(other.load, path)
    expected = moving.train(twin, range(2)).opt.optimizer.m_schedule
    assert other.opt.optimizer.m_schedule == pytest.approx(expected, rel=1e-5, abs=0)
    twin.save(path)
    assert "goes on approximately" in moving.said(Gluon(rules.nadam()).load, path)
