"""Loops as Gluon's users write them give fp32's step under the default policy, or are refused before any harm."""

import math
from concurrent.futures import ThreadPoolExecutor

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import mpcore
import mpcore.mxnet as mp
from tests.on_mxnet.driver import MASTERS, policy, trainer_for
from tests.on_mxnet.test_forward import sequential

X = np.random.default_rng(0).random((8, 4))
TWO = [mx.cpu(0), mx.cpu(1)]
BOTH = pytest.mark.parametrize("master", MASTERS)
EITHER_REQUEST = pytest.mark.parametrize("grad_req", ["write", "add"])


class Program:
    """A net of two layers and its trainer, which is plain without a `precision`."""

    def __init__(self, precision, *between, grad_req="write", contexts=None, **options):
        mx.random.seed(0)
        self.net = sequential(nn.Dense(4, in_units=4), *between, nn.Dense(2, in_units=4))
        self.net.initialize(mx.init.Uniform(0.5), contexts)
        self.all = self.net.collect_params()
        self.all.setattr("grad_req", grad_req)
        self.parameters = [p for p in self.all.values() if p.grad_req != "null"]
        self.kept = [p.list_grad()[0] for p in self.parameters]
        self.trainer = self.given = gluon.Trainer(self.all, "sgd", {"learning_rate": 0.1}, update_on_kvstore=False)
        self.start = self.weights()
        if precision:
            self.trainer = mp.wrap(self.net, self.given, precision=precision, **options)

    def loss(self, x=X, context=None):
        return (self.net(nd.array(x, context)) + 1).square().mean()

    def scale(self, loss):
        return self.trainer.scale(loss) if hasattr(self.trainer, "scale") else loss

    def backward(self, x=X, context=None, size=1):
        with autograd.record():
            loss = self.scale(size * self.loss(x, context))
        loss.backward()

    def step(self, x=X, size=1):
        self.backward(x, size=size)
        self.trainer.step(1)

    def weights(self):
        return np.concatenate([p.list_data()[-1].asnumpy().ravel() for p in self.parameters]).astype(np.float32)

    def moved(self):
        return self.weights() - self.start


def assert_near(found, expected):
    assert np.linalg.norm(found - expected) < 0.005 * np.linalg.norm(expected)


def assert_as_in_fp32(script, precision=None, **options):
    results = []
    for each in (precision or policy(scale=1024), None):
        results.append(script(program := Program(each, **options)))
        results[-1] = program.moved() if results[-1] is None else results[-1]
    assert_near(*results)


LOOKS = {
    "parameter": lambda program: [p.grad() for p in program.parameters],
    "weight": lambda program: [p.data().grad for p in program.parameters],
    "kept since before wrap": lambda program: program.kept,
}


@EITHER_REQUEST
@pytest.mark.parametrize("look", LOOKS)
@pytest.mark.parametrize("hybridize", [False, True], ids=["imperative", "static"])
def test_clipping_by_hand_gives_the_clipped_step(hybridize, look, grad_req):
    def script(program):
        program.net.hybridize(hybridize, static_alloc=True, static_shape=True)
        for _ in range(3):
            program.backward()
            program.backward(2 * X)
            assert 1 < gluon.utils.clip_global_norm(LOOKS[look](program), 0.1) < 10
            program.trainer.step(1)
            program.all.zero_grad()

    assert_as_in_fp32(script, grad_req=grad_req)


ALIASES = {
    "detach": lambda array: array.detach(),
    "numpy": lambda array: array.as_np_ndarray(),
    "there and back": lambda array: array.as_np_ndarray()[1:].as_nd_ndarray().detach(),
    "reshape": lambda array: array.reshape(-1),
    "part of a row": lambda array: array[1, 1:3],
}


@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize("grad_req", ["write", "add", "add after wrap"])
def test_a_view_of_a_gradient_that_was_kept_has_its_true_size(grad_req, alias):
    def script(program):
        program.all.setattr("grad_req", grad_req.split()[0])
        kept, seen = ALIASES[alias](program.net[0].weight.grad()), []
        for _ in range(2):
            program.backward()
            seen.append(kept.asnumpy())
            program.trainer.step(1)
        return np.array(seen)

    assert_as_in_fp32(script, grad_req="add" if grad_req == "add" else "write")


@EITHER_REQUEST
def test_gradients_have_their_true_size_at_every_look(grad_req):
    def script(program):
        seen, gradient = [], program.net[0].weight.grad()
        for _ in range(2):
            with autograd.record():
                losses = [program.scale(program.loss(x)) for x in (X, 2 * X)]
            program.all.zero_grad()
            for loss in losses:
                autograd.backward([loss])
                seen.append(gradient.asnumpy())
            program.backward()
            program.trainer.step(1)
            seen.append(gradient.asnumpy())
        return np.array(seen)

    growing = mpcore.LossScale(init_scale=256, growth_interval=1)
    assert_as_in_fp32(script, mpcore.Policy("fp16", loss_scale=growing), grad_req=grad_req)


def test_a_look_at_one_gradient_changes_no_bit(backend):
    looked, unseen = (Program(policy(scale=1024), fused=backend.path != "generic") for _ in range(2))
    looked.backward()
    looked.net[0].bias.grad().asnumpy()
    looked.trainer.step(1)
    unseen.step()
    np.testing.assert_array_equal(looked.weights(), unseen.weights())


def test_watched_arrays_can_be_assigned_to_others():
    (program := Program(policy())).backward()
    for array in (program.net[0].bias.data(), program.net[0].bias.grad()):
        (other := nd.zeros(4))[:] = array
        array[1:3] = nd.ones(2)
        assert (other[0], array[1]) == (array[0], 1)


@BOTH
@EITHER_REQUEST
@pytest.mark.parametrize("through", ["grad", "gradients", "assignment"])
def test_an_edit_cannot_hide_an_overflow(through, grad_req, master):
    program = Program(policy(master, 2**20), grad_req=grad_req)
    before = program.weights()
    program.backward()
    if through == "assignment":
        for name, array in (gradients := program.trainer.gradients()).items():
            gradients[name] = array.clip(-1, 1)
    else:
        for array in LOOKS["parameter"](program) if through == "grad" else program.trainer.gradients().values():
            array[:] = 1
    program.trainer.step(1)
    assert (program.trainer.stats.skipped, program.trainer.stats.scale) == (True, 2**19)
    np.testing.assert_array_equal(program.weights(), before)


def test_an_edit_after_the_reduction_cannot_hide_another_contexts_overflow():
    program = Program(policy(), contexts=TWO)
    program.backward(X, TWO[0])
    program.backward(X * 1e6, TWO[1])
    program.trainer.allreduce_grads()
    for parameter in program.parameters:
        for array in parameter.list_grad():
            array[:] = 1
    program.trainer.update(1)
    assert program.trainer.stats.skipped


@BOTH
def test_zero_grad_drops_a_window_that_overflowed(master):
    program = Program(policy(master), grad_req="add")
    program.backward(X * 1e6)
    program.all.zero_grad()
    program.step()
    assert not program.trainer.stats.skipped


@EITHER_REQUEST
def test_contexts_in_threads_are_reduced_and_clipped_at_true_scale(grad_req):
    def script(program):
        for _ in range(3):
            with ThreadPoolExecutor(2) as threads:
                list(threads.map(program.backward, (X, 2 * X), TWO))
            program.trainer.allreduce_grads()
            for context in TWO:
                gluon.utils.clip_global_norm([p.grad(context) for p in program.parameters], 0.1)
            program.trainer.update(1)
            program.all.zero_grad()

    assert_as_in_fp32(script, contexts=TWO, grad_req=grad_req)


def test_a_sparse_gradient_has_its_true_size():
    net = nn.Embedding(4, 1, sparse_grad=True)
    net.initialize(mx.init.Zero())
    trainer = mp.wrap(net, trainer_for(net, lr=1.0), precision="fp16")
    with autograd.record():
        loss = trainer.scale(net(nd.array([2, 2])))
    loss.backward()
    assert gluon.utils.clip_global_norm([net.weight.grad()], 1) == 2
    trainer.step(1)
    assert net.weight.data().asnumpy().ravel().tolist() == [0, 0, -1, 0]


@BOTH
@pytest.mark.parametrize("slip", ["never", "result dropped", "second step", "first micro-batch", "last micro-batch"])
@pytest.mark.parametrize("hybridize", [False, True], ids=["imperative", "hybridized"])
def test_a_loss_that_was_not_scaled_is_refused_before_the_step(hybridize, slip, master):
    program = Program(policy(master), grad_req="add")
    program.net.hybridize(hybridize)
    if slip == "second step":
        program.step()
    if slip == "last micro-batch":
        program.backward()
    before, stats = program.weights(), program.trainer.stats
    with autograd.record():
        loss = program.loss()
        if slip == "result dropped":
            program.scale(loss)
    loss.backward()
    if slip == "first micro-batch":
        program.backward()
    with pytest.raises(mpcore.ConfigError, match=r"did not scale.*trainer\.scale\(loss\)"):
        program.trainer.step(1)
    np.testing.assert_equal((program.weights(), program.trainer.stats), (before, stats))
    program.all.zero_grad()
    program.step()
    assert program.trainer.stats.steps == stats.steps + 1


PASSES = {
    "method": lambda loss: loss.backward(),
    "function": lambda loss: autograd.backward([loss]),
    "arithmetic": lambda loss: (nd.ones(1) + loss.mean() / 2).backward(),
}


@pytest.mark.parametrize(("master", "grad_req"), [("param", "write"), ("param", "add"), ("copy", "add")])
@pytest.mark.parametrize("how", PASSES)
@pytest.mark.parametrize("bare_first", [False, True], ids=["bare last", "bare first"])
def test_a_bare_pass_right_beside_a_scaled_one_is_refused(bare_first, how, master, grad_req):
    program = Program(policy(master), grad_req=grad_req)
    before = program.weights()
    with autograd.record():
        scaled = program.scale(program.net[1](nd.array(X)).square().mean())
        passes = [lambda: PASSES[how](scaled), program.net[0].weight.data().square().sum().backward]
        for each in reversed(passes) if bare_first else passes:
            each()
    with pytest.raises(mpcore.ConfigError, match=r"'0\.weight' is of a loss that this trainer did not scale"):
        program.trainer.step(1, ignore_stale_grad=True)
    np.testing.assert_array_equal(program.weights(), before)


@pytest.mark.parametrize("how", PASSES)
def test_a_bare_pass_that_a_scaled_one_overwrites_does_no_harm(how):
    def script(program):
        with autograd.record():
            scaled = program.scale(loss := program.loss())
            loss.backward(retain_graph=True)
            PASSES[how](scaled)
        program.trainer.step(1)

    assert_as_in_fp32(script)


@pytest.mark.parametrize("other", [None, "fp32"], ids=["plain", "wrapped in fp32"])
def test_a_trainer_of_parameters_outside_the_net_does_not_step_on_a_scaled_loss(other):
    def script(program):
        for _ in range(2):  # An input with a gradient is no parameter, and must not hide those that come later.
            (x := nd.array(X)).attach_grad()
            with autograd.record():
                loss = program.scale(program.net(x).square().mean())
            loss.backward()
            program.trainer.step(1)
        (head := nn.Dense(1, in_units=2, weight_initializer="ones")).initialize()
        second = trainer_for(head)
        second = mp.wrap(head, second, precision=other) if other else second
        with autograd.record():
            loss = program.scale(head(program.net(x)).square().mean())
        loss.backward()
        if hasattr(program.trainer, "scale"):
            with pytest.raises(mpcore.ConfigError, match="into one wrapped trainer"):
                second.step(1)
            assert (head.weight.data().asnumpy() == 1).all()
        return head.weight.grad().asnumpy()

    assert_as_in_fp32(script)


@EITHER_REQUEST
def test_a_plain_critic_with_a_loss_of_its_own_trains_beside_a_wrapped_net(grad_req):
    def script(program):
        (critic := nn.Dense(1, in_units=2, weight_initializer="ones")).initialize()
        critic.collect_params().setattr("grad_req", grad_req)
        second = trainer_for(critic, lr=0.1)
        for _ in range(3):
            for trainer, scale in ((program.trainer, program.scale), (second, lambda loss: loss)):
                program.all.zero_grad()
                critic.collect_params().zero_grad()
                with autograd.record():
                    loss = scale((critic(program.net(nd.array(X))) - 1).square().mean())
                loss.backward()
                trainer.step(1)
        return np.append(program.moved(), critic.weight.data().asnumpy() - 1)

    assert_as_in_fp32(script, grad_req=grad_req)


@pytest.mark.parametrize("hybridize", [False, True], ids=["imperative", "hybridized"])
def test_an_output_layer_that_ignores_the_scale_is_refused(hybridize):
    program = Program("fp16", nn.HybridLambda(lambda F, x: F.LinearRegressionOutput(x, F.zeros_like(x))))
    program.net.hybridize(hybridize)
    with pytest.raises(mpcore.ConfigError, match="LinearRegressionOutput ignores"):
        program.backward()


@pytest.mark.parametrize(("other", "whole"), [("fp16", False), ("fp16", True), ("fp32", True), (None, True)], ids=str)
def test_one_loss_for_two_trainers_is_refused(other, whole):
    program = Program(None)
    second = trainer_for(program.net[1])
    second = mp.wrap(program.net if whole else program.net[1], second, precision=other) if other else second
    program.trainer = mp.wrap(program.net, trainer_for(program.net[0]), precision=policy())
    program.backward()
    with pytest.raises(mpcore.ConfigError, match="into one wrapped trainer"):
        second.step(1)
    assert not program.moved().any()
    with pytest.raises(mpcore.ConfigError, match="scaled already"):
        program.scale(program.scale(nd.ones(1)))


@BOTH
@EITHER_REQUEST
@pytest.mark.parametrize("whole", [False, True], ids=["two nets", "one net"])
def test_two_trainers_with_a_loss_each_train_as_a_gan_does(whole, grad_req, master):
    def run(wrap):
        program = Program(None, grad_req=grad_req)
        trainers = [trainer_for(layer, lr=0.1) for layer in program.net]
        for k, layer in enumerate(program.net if wrap else ()):
            trainers[k] = mp.wrap(program.net if whole else layer, trainers[k], precision=policy(master, 8 * 64**k))
        for _ in range(2):
            for layer, trainer in zip(program.net, trainers, strict=True):
                program.trainer = trainer
                layer.collect_params().zero_grad()
                program.step()
        return program.moved()

    assert_near(run(wrap=True), run(wrap=False))


def test_the_trainer_that_went_into_wrap_steps_and_saves_as_the_new_one(path, tmp_path):
    def script(program):
        program.backward(X)
        program.given.step(1)
        program.backward(X)
        program.given.allreduce_grads()
        program.given.update(1)

    assert_as_in_fp32(script)
    script(program := Program(policy(), nn.HybridLambda(lambda F, x: 1e6 * x)))
    earlier, program.trainer = program.trainer, mp.wrap(program.net, program.given, precision=policy())
    program.step()
    assert (program.trainer.stats.skips, program.moved().any()) == (3, False)
    mp.save(tmp_path / "expected", program.net, program.trainer)
    for save in (program.given.save_states, earlier.save_states, lambda to: mp.save(to, program.net, program.given)):
        save(path)
        assert path.read_bytes() == (tmp_path / "expected").read_bytes()


@BOTH
@pytest.mark.parametrize("hybridize", [False, True], ids=["imperative", "hybridized"])
@pytest.mark.parametrize("bad", [0, 2])
def test_batch_statistics_leave_out_a_batch_that_overflowed(bad, hybridize, master):
    program, reference = (Program(policy(master), *(nn.BatchNorm(in_channels=4) for _ in range(2))) for _ in range(2))
    for each in (program, reference):
        each.net.hybridize(hybridize)
        for step in range(3):
            if step == bad and each is program:
                each.step(X * 1e6)
            each.step()
    assert program.trainer.stats.skips == 1
    np.testing.assert_allclose(*(each.net(nd.array(X)).asnumpy() for each in (program, reference)), rtol=2e-3)


def test_finite_statistics_of_a_skipped_step_stay_and_a_load_is_not_undone():
    program = Program(policy(scale=2**20), norm := nn.BatchNorm(in_channels=4))
    program.step()
    assert program.trainer.stats.skipped
    assert norm.running_mean.data().asnumpy().all()
    program.backward()
    norm.running_mean.set_data(nd.full(4, 7))
    program.step(X * 1e6)
    assert (norm.running_mean.data().asnumpy() == 7).all()


@pytest.mark.parametrize("precision", [policy(), "fp32"], ids=["fp16", "fp32"])
@pytest.mark.parametrize("training", [False, True], ids=["outside train_mode", "inside"])
@pytest.mark.parametrize("loader", ["load", "load_parameters"])
def test_a_bad_batch_does_not_take_statistics_back_past_a_load(loader, training, precision, path):
    first, second = (Program(precision, nn.BatchNorm(in_channels=4)) for _ in range(2))
    first.step(X + 5)
    mp.save(path, first.net, first.trainer) if loader == "load" else first.net.save_parameters(str(path))
    with autograd.train_mode():
        second.loss()
    with autograd.train_mode() if training else autograd.predict_mode():
        mp.load(path, second.net, second.trainer) if loader == "load" else second.net.load_parameters(str(path))
    second.step(X * np.inf)
    np.testing.assert_array_equal(*(each.net[1].running_mean.data().asnumpy() for each in (first, second)))


def test_bad_batches_leave_the_good_ones_their_gradients():
    def script(program):
        for _ in range(45):
            program.step(size=1e-3)
            if hasattr(program.trainer, "scale"):
                program.step(X * np.nan)

    assert_as_in_fp32(script, "fp16")


def test_clipping_comes_from_a_config_and_lasts_until_it_is_turned_off(tmp_path):
    (config := tmp_path / "ds.json").write_text(
        '{"fp16": {"enabled": true, "loss_scale": 8}, "gradient_clipping": 0.5}'
    )
    program, norms = Program(mpcore.Policy.load(config)), []
    for options in ({}, {"clip_norm": 0.25}, {}, {"clip_norm": math.inf}):
        program.trainer = mp.wrap(program.net, program.trainer, precision=policy(), **options)
        program.start = program.weights()
        program.step()
        norms.append(np.linalg.norm(program.moved()) / 0.1)
    assert norms == pytest.approx([0.5, 0.25, 0.25, program.trainer.stats.grad_norm], rel=1e-4)
    assert norms[-1] > 1
