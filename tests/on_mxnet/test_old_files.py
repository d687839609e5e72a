"""What MXNet saved goes on here, and what is converted for MXNet goes on without us."""

import mpcore.mxnet as mp

# isort: split
import warnings
from contextlib import suppress
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
import torch
from mxnet import gluon

import mpcore.torch
from examples.lamb2 import lamb2
from mpcore import Checkpoint, CheckpointError, rules
from mpcore.checkpoint.conversion import convert
from mpcore.checkpoint.foreign.request import Hints
from tests import fuzzing

DATA = Path(__file__).parents[1] / "data" / "mxnet"
LAMB2 = [DATA / "lamb2_amp.params", DATA / "lamb2_amp.states"]
OPTIMIZERS = {
    "sgd": {"momentum": 0.9, "wd": 0.1},
    "nag": {"momentum": 0.9},
    "adam": {"clip_gradient": 0.5},
    "lamb": {"upper_bound": 1.0},
    "rmsprop": {"centered": True},
    "adagrad": {},
    "adadelta": {},
    "nadam": {},
    "ftrl": {},
}


def run(optimizer, dtype="float32", **options):
    net = gluon.nn.HybridSequential()
    with net.name_scope():
        net.add(gluon.nn.Conv2D(3, 1, in_channels=3), gluon.nn.BatchNorm(in_channels=3))
        net.add(gluon.nn.Dense(3, in_units=3), gluon.nn.Dense(3, in_units=3))
    net.initialize(mx.init.Normal(1))
    net.cast(dtype)
    settings = {"learning_rate": 0.1, "multi_precision": dtype == "float16"} | OPTIMIZERS[optimizer] | options
    return net, gluon.Trainer(net.collect_params(), optimizer, settings)


def gradient(name, shape, seed):
    return np.random.default_rng([seed, *name.encode()]).standard_normal(shape).astype(np.float16).astype(np.float32)


def train(net, trainer, seeds=(1, 2, 3)):
    parameters = net._collect_params_with_prefix()
    for seed in seeds:
        for name, p in parameters.items():
            if p.grad_req != "null":
                p.grad()[:] = gradient(name, p.shape, seed)
                p.data()._fresh_grad = True
        trainer.step(1)
    return {name: p.data().asnumpy() for name, p in parameters.items()}


def saved(net, trainer, folder):
    net.save_parameters(str(folder / "a.params"))
    trainer.save_states(str(folder / "a.states"))
    return [folder / "a.params", folder / "a.states"]


def resumed(outputs, net, trainer):
    net.load_parameters(outputs[0])
    trainer.load_states(outputs[1])
    return net, trainer


def load(*arguments):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no loss scale|.*saved in fp16")
        mp.load(*arguments)


@pytest.mark.parametrize("converted", [False, True])
def test_the_run_that_mxnet_cannot_load_continues_to_its_recorded_weights(converted, path):
    net = gluon.nn.Sequential()
    with net.name_scope():
        net.add(gluon.nn.Dense(10, in_units=10), gluon.nn.Dense(10, in_units=10))
    net.initialize()
    trainer = mp.wrap(net, gluon.Trainer(net.collect_params(), mp.from_rule(lamb2())), precision="fp32")
    if converted:
        convert(LAMB2, path, hints=Hints(usual_order=True))
    load(path if converted else LAMB2, net, trainer)
    recorded = np.load(DATA / "lamb2_amp_next5.npz")
    for step in range(5):
        for name, p in net._collect_params_with_prefix().items():
            p.grad()[:] = recorded[f"grad/{name}"][step]
            p.data()._fresh_grad = True
        trainer.step(1)
    for name, master in trainer.masters().items():
        np.testing.assert_allclose(master.asnumpy(), recorded[f"weight/{name}"], rtol=0, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_plain_run_goes_on_directly_and_converted(optimizer, dtype, tmp_path, path):
    def build():
        return run(optimizer, dtype, lr_scheduler=mx.lr_scheduler.FactorScheduler(2, 0.5))

    train(*(one := build()))
    files = saved(*one, tmp_path)
    convert(files, path, hints=Hints(usual_order=True))
    expected = train(*one, [4, 5])
    for source in (files, path):
        load(source, *(other := build()))
        np.testing.assert_equal(train(*other, [4, 5]), expected)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_run_of_ours_goes_on_in_plain_mxnet(optimizer, tmp_path, path):
    schedule = {"lr_scheduler": mx.lr_scheduler.FactorScheduler(2, 0.5)} if optimizer != "ftrl" else {}
    train(*(one := run(optimizer, **schedule)))
    mp.save(path, *one)
    other = resumed(convert(path, tmp_path / "plain", to="mxnet").outputs, *run(optimizer))
    torch.testing.assert_close(train(*other, [4, 5]), train(*one, [4, 5]), rtol=0, atol=1e-6)


def test_masters_name_a_trainer_of_any_order_and_prefixed_names_a_sorted_one(tmp_path, path):
    net, _ = run("adam", "float16")
    members = [p for name, p in net.collect_params().items() if "batchnorm" not in name][::-1]
    train(net, trainer := gluon.Trainer(members, "adam", {"multi_precision": True}))
    convert(saved(net, trainer, tmp_path), path)
    master, (mean, _) = trainer._updaters[0].states[1]
    found = Checkpoint.read(path)
    np.testing.assert_equal(
        [found.weights["3.weight"], found.slots["3.weight"]["m"]], [master.asnumpy(), mean.asnumpy()]
    )

    train(*(one := run("adam")))
    files = saved(*one, tmp_path)
    with pytest.raises(CheckpointError, match="no names"):
        convert(files, tmp_path / "out")
    kinds = {name: "aux" if p.grad_req == "null" else "arg" for name, p in one[0].collect_params().items()}
    mx.nd.save(str(files[0]), {f"{kinds[name]}:{name}": p.data() for name, p in one[0].collect_params().items()})
    convert(files, tmp_path / "out")
    expected = train(*one, [4])
    for source in (files, tmp_path / "out"):
        load(source, *(other := run("adam")))
        np.testing.assert_equal(train(*other, [4]), expected)


def test_a_load_names_the_states_that_only_position_tells_apart(tmp_path):
    def build(first):
        net = gluon.nn.Sequential()
        for k, units in enumerate((3, 3, 3, 2)):
            net.add(gluon.nn.Dense(units, in_units=3, use_bias=False, prefix=f"dense{first + k}_"))
        net.add(gluon.nn.BatchNorm(in_channels=2))
        net.initialize()
        return net, gluon.Trainer(net.collect_params(), "adam")

    train(*(one := build(0)))
    files = saved(*one, tmp_path)
    with pytest.warns(UserWarning, match="states of '0.weight', '1.weight', '2.weight'. They go by position"):
        load(files, *(other := build(3)))
    np.testing.assert_equal(train(*other, [4]), train(*one, [4]))
    convert(
        files,
        tmp_path / "named",
        to="mxnet",
        hints=Hints(order=("4.beta", "4.gamma", "a", "b", *(f"{k}.weight" for k in range(4)))),
    )
    net, trainer = build(7)  # Now `dense10` comes first, and the names that were written put that right.
    net.load_parameters(str(tmp_path / "named.params"))
    (trainer := mp.wrap(net, trainer, precision="fp32")).load_states(tmp_path / "named.states")
    np.testing.assert_allclose(train(net, trainer, [4])["0.weight"], one[0][0].weight.data().asnumpy(), rtol=1e-5)


class Moments(mx.optimizer.Optimizer):
    """A user's LAMB, with its second moment first."""

    def __init__(self):
        super().__init__(learning_rate=0.1, wd=0.01)
        self.beta1, self.beta2, self.epsilon = 0.8, 0.9, 1e-6

    def create_state(self, index, weight):
        return mx.nd.zeros_like(weight), mx.nd.zeros_like(weight)

    def update(self, index, weight, grad, state):
        self._update_count(index)
        (v, m), t = state, self._index_update_count[index]
        m[:], v[:] = 0.8 * m + 0.2 * grad, 0.9 * v + 0.1 * grad**2
        change = m / (1 - 0.8**t) / ((v / (1 - 0.9**t)).sqrt() + 1e-6) + self.wd * weight
        weight -= self.learning_rate * weight.norm() / change.norm() * change


@pytest.mark.parametrize("is_ours", [False, True])
def test_a_users_optimizer_goes_on_as_a_rule_in_every_framework(is_ours, tmp_path, path):
    import optax

    import mpcore.jax

    def build(optimizer):
        (net := gluon.nn.Dense(2, in_units=3, bias_initializer="ones")).initialize()
        return net, gluon.Trainer(net.collect_params(), optimizer)

    train(*(one := build(Moments())))
    mp.save(tmp_path / "ours", *one)
    source = tmp_path / "ours" if is_ours else saved(*one, tmp_path)
    convert(source, path, hints=Hints(optimizer="lamb", slots=("v", "m")))
    expected = train(*one, [4])
    grads = {name: gradient(name, x.shape, 4) for name, x in expected.items()}
    rule = rules.lamb(lr=0.1, beta1=0.8, beta2=0.9, weight_decay=0.01)

    load(path, *(other := build(mp.from_rule(rules.lamb()))))
    np.testing.assert_allclose(train(*other, [4])["weight"], expected["weight"], atol=1e-6)
    convert(path, tmp_path / "plain", to="mxnet")
    plain = resumed([str(tmp_path / f"plain.{kind}") for kind in ("params", "states")], *build("sgd"))
    np.testing.assert_allclose(train(*plain, [4])["weight"], expected["weight"], atol=1e-6)

    model = torch.nn.Linear(3, 2)
    mpcore.torch.load(path, model, optimizer := mpcore.torch.from_rule(rule, model.parameters()))
    model.weight.grad, model.bias.grad = torch.tensor(grads["weight"]), torch.tensor(grads["bias"])
    optimizer.step()
    np.testing.assert_allclose(model.weight.detach(), expected["weight"], atol=1e-6)

    params, tx = {"kernel": np.zeros((3, 2), "f4"), "bias": np.zeros(2, "f4")}, mpcore.jax.from_rule(rule)
    params, state, _ = mpcore.jax.load(path, params, tx.init(params))
    updates, _ = tx.update({"kernel": grads["weight"].T, "bias": grads["bias"]}, state, params)
    np.testing.assert_allclose(optax.apply_updates(params, updates)["kernel"].T, expected["weight"], atol=1e-6)


def test_an_embedding_sorts_after_the_dense_layers_that_follow_it(tmp_path, path):
    net = gluon.nn.HybridSequential()
    with net.name_scope():
        net.add(gluon.nn.Embedding(3, 3), gluon.nn.Dense(4, in_units=3))
        net.add(gluon.nn.Dense(5, in_units=3, use_bias=False))
    net.initialize()
    train(net, trainer := gluon.Trainer(net.collect_params(), "adam"))
    done = convert(saved(net, trainer, tmp_path), path, hints=Hints(usual_order=True))
    assert {note.kind for note in done.notes} == {"exact", "lost"}
    for name, p in net._collect_params_with_prefix().items():
        mean, _ = trainer._updaters[0].states[trainer._param2idx[p.name]]
        np.testing.assert_array_equal(Checkpoint.read(path).slots[name]["m"], mean.asnumpy())
    expected = train(net, trainer, [4])
    resumed(convert(path, tmp_path / "plain", to="mxnet").outputs, net, trainer)
    np.testing.assert_equal(train(net, trainer, [4]), expected)


def test_a_matrix_that_may_be_an_embedding_is_spoken_of(tmp_path, path):
    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Embedding(3, 3), gluon.nn.Dense(3, in_units=3, use_bias=False))
    net.initialize()
    train(net, trainer := gluon.Trainer(net.collect_params(), "adam"))
    done = convert(saved(net, trainer, tmp_path), path, to="mxnet", hints=Hints(usual_order=True))
    assert any("'0.weight', '1.weight' may be swapped" in note.text for note in done.notes)
    model = torch.nn.Sequential(torch.nn.Embedding(3, 3), torch.nn.Linear(3, 3))
    torch.save({"model": model.state_dict(), "optimizer": torch.optim.Adam(model.parameters()).state_dict()}, path)
    done = convert(path, tmp_path / "out", to="mxnet")
    assert any("takes '0.weight' for dense layers" in note.text for note in done.notes)


def test_sgd_without_momentum_needs_no_order(tmp_path, path):
    train(*(one := run("sgd", momentum=0)))
    convert(saved(*one, tmp_path), path)
    mp.load(path, *(other := run("sgd", momentum=0, learning_rate=9)))
    np.testing.assert_equal(train(*other, [4]), train(*one, [4]))


def test_states_without_their_optimizer(tmp_path, path):
    train(*(one := run("sgd")))
    files = saved(*one, tmp_path)
    files[1].write_bytes(one[1]._updaters[0].get_states(False))
    with pytest.raises(CheckpointError, match="--optimizer"):
        convert(files, path, hints=Hints(usual_order=True))
    convert(files, path, hints=Hints(usual_order=True, optimizer="sgd"))
    with pytest.warns(UserWarning, match="holds no optimizer"):
        mp.load(files, *(other := run("sgd")))
    mp.load(path, *(third := run("sgd")))
    np.testing.assert_equal([train(*other, [4]), train(*third, [4])], [train(*one, [4])] * 2)


def torch_run(make):
    layers = torch.nn.Conv2d(3, 3, 1), torch.nn.BatchNorm2d(3), torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
    return (model := torch.nn.Sequential(*layers)), make(model.parameters())


def torch_train(model, opt, seeds):
    names = {name: name for name, _ in model.named_parameters()} | {"1.weight": "1.gamma", "1.bias": "1.beta"}
    for seed in seeds:
        for name, p in model.named_parameters():
            p.grad = torch.tensor(gradient(names[name], tuple(p.shape), seed))
        opt.step()
    return {names[name]: p.detach().numpy() for name, p in model.named_parameters()}


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adagrad"])
def test_a_torch_run_goes_on_in_plain_mxnet_and_back_in_plain_torch(optimizer, tmp_path, path):
    def make(members):
        classes = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adagrad": torch.optim.Adagrad}
        return classes[optimizer](members, lr=0.01, **({"momentum": 0.9} if optimizer == "sgd" else {}))

    torch_train(*(one := torch_run(make)), [1, 2])
    mpcore.torch.save(path, *one)
    done = convert(path, tmp_path / "out.params", to="mxnet")
    assert any("epsilon" in note.text for note in done.notes) == (optimizer != "sgd")
    train(*(gluons := resumed(done.outputs, *run(optimizer))), [3, 4])
    convert(saved(*gluons, tmp_path), tmp_path / "back", to="torch", hints=Hints(usual_order=True))
    back, (model, opt) = torch.load(tmp_path / "back", weights_only=True), torch_run(make)
    model.load_state_dict(back["model"])
    opt.load_state_dict(back["optimizer"])
    torch.testing.assert_close(torch_train(model, opt, [5]), torch_train(*one, [3, 4, 5]), rtol=0, atol=1e-5)


def test_mxnet_has_no_adamw(tmp_path, path):
    mpcore.torch.save(path, *torch_run(torch.optim.AdamW))
    with pytest.raises(CheckpointError, match="no AdamW"):
        convert(path, tmp_path / "out", to="mxnet")
    done = convert(path, tmp_path / "out", to="mxnet", hints=Hints(optimizer="adam"))
    assert any(note.kind == "approximate" and "decoupled" in note.text for note in done.notes)


def test_damaged_states_raise_only_our_own_error(tmp_path):
    train(*(one := run("sgd", "float16", lr_scheduler=mx.lr_scheduler.FactorScheduler(2, 0.5))))
    files = saved(*one, tmp_path)
    for turn, data in enumerate(fuzzing.mutations(files[1].read_bytes(), 150)):
        files[1].write_bytes(data)
        fuzzing.use(files, tmp_path / "out", turn)
        with warnings.catch_warnings(action="ignore"), suppress(CheckpointError):
            mp.load(files, *one)
