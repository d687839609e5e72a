"""A run goes from each framework to each other one. This environment has all three."""

import itertools
import os
import re
import subprocess
import sys
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import mpcore.mxnet

# isort: split
import flax.linen as linen
import jax
import mxnet as mx
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from mxnet import gluon
from torch import nn, optim

import mpcore.jax
import mpcore.torch
from mpcore import rules
from mpcore.checkpoint import container, schema
from tests.on_mxnet.frameworks import TOKENS, Gluon, Linen, NnxNet, Torch, draw

LR, mxo = 0.01, mx.optimizer
DIRECTIONS = list(itertools.permutations((Torch, Linen, Gluon), 2))
directions = pytest.mark.parametrize(("source", "target"), DIRECTIONS, ids=lambda x: x.name)

# Each framework's own optimizer, or a rule where it has none. On ordinary gradients and a steady rate they agree.
OPTIMIZERS = {
    "sgd": (partial(optim.SGD, lr=LR), partial(optax.sgd, LR), partial(mxo.SGD, learning_rate=LR)),
    "momentum": (
        partial(optim.SGD, lr=LR, momentum=0.9),
        partial(optax.sgd, LR, 0.9),
        partial(mxo.SGD, learning_rate=LR, momentum=0.9),
    ),
    "nesterov": (
        partial(optim.SGD, lr=LR, momentum=0.9, nesterov=True),
        partial(optax.sgd, LR, 0.9, True),
        partial(mxo.NAG, learning_rate=LR, momentum=0.9),
    ),
    "adam": (partial(optim.Adam, lr=LR), partial(optax.adam, LR), partial(mxo.Adam, learning_rate=LR)),
    "adamw": (
        partial(optim.AdamW, lr=LR, weight_decay=0.1),
        partial(optax.adamw, LR, weight_decay=0.1),
        rules.adamw(lr=LR, weight_decay=0.1),
    ),
    "lamb": (
        rules.lamb(lr=LR, weight_decay=0.1),
        partial(optax.lamb, LR, weight_decay=0.1),
        partial(mxo.LAMB, learning_rate=LR, wd=0.1),
    ),
    "rmsprop": (
        partial(optim.RMSprop, lr=LR, alpha=0.9, momentum=0.5, centered=True),
        partial(optax.rmsprop, LR, momentum=0.5, centered=True),
        partial(mxo.RMSProp, learning_rate=LR, gamma2=0.5, centered=True),
    ),
    "adagrad": (
        partial(optim.Adagrad, lr=LR, eps=1e-7),
        partial(optax.adagrad, LR, initial_accumulator_value=0.0),
        partial(mxo.AdaGrad, learning_rate=LR),
    ),
}


def start(kind, optimizer, *arguments, **options):
    return kind(OPTIMIZERS[optimizer][(Torch, Linen, Gluon).index(kind)], *arguments, **options)


def train(run, seeds, size=1.0):
    for seed in seeds:
        run.step(draw(100 + seed, size))
    return run


def said(action, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action(*arguments, **options)
    return " ".join(str(each.message) for each in caught if each.category is UserWarning)


def parting(one, other, size=1.0):
    """How far two runs part in a few more steps, over how far the first moves."""
    before, ours, theirs = (
        one.weights(),
        train(one, range(7, 10), size).weights(),
        train(other, range(7, 10), size).weights(),
    )
    return max(abs(ours[k] - theirs[k]).max() for k in ours) / max(abs(ours[k] - before[k]).max() for k in ours)


@directions
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_plain_optimizers_go_on_as_the_source_does(source, target, optimizer, path):
    one, other = train(start(source, optimizer, 0, None), range(4)), start(target, optimizer, 1, None)
    one.save(path)
    said(other.load, path)
    np.testing.assert_equal(other.weights(), one.weights())
    np.testing.assert_allclose(other.forward(), one.forward(), atol=2e-5)
    assert parting(one, other) < 1e-4


@directions
def test_masters_counts_scaler_and_extra_move_bit_for_bit(source, target, path):
    policy = mpcore.Policy("fp16", loss_scale=mpcore.LossScale(init_scale=64, growth_interval=3))
    one, other = (kind(rules.adamw(lr=LR), seed, policy) for seed, kind in enumerate((source, target)))
    train(train(one, [0], np.inf), range(4)).save(path, extra={"epoch": (3, np.inf)})
    assert other.load(path) == {"epoch": (3, np.inf)}
    assert (other.stats.scale, other.stats.steps, other.stats.skips, len(other.stats.overflowed)) == (64, 4, 1, 9)
    other.save(there := path.with_name("there"))
    back = source(rules.adamw(lr=LR), 2, policy)
    back.load(there)
    back.save(again := path.with_name("again"))
    first, last = mpcore.Checkpoint.read(path), mpcore.Checkpoint.read(again)
    np.testing.assert_equal(
        *((dict(x.weights), dict(x.buffers), {k: dict(s) for k, s in x.slots.items()}, x.scaler) for x in (first, last))
    )
    assert train(other, range(2)).stats.scale == 128


@pytest.mark.parametrize(
    ("source", "target", "optimizer", "size", "how"),
    [
        (Gluon, Torch, "adam", 1e-6, "saved rule alone, epsilon is added before the bias correction"),
        (Gluon, Linen, "adam", 1e-6, "saved rule alone, epsilon is added before the bias correction"),
        (Torch, Gluon, "adam", 1e-6, "live rule alone, epsilon is added before the bias correction"),
        (Torch, Linen, "rmsprop", 1e-4, "live rule alone, epsilon is under the square root"),
        (Gluon, Torch, "adagrad", 1e-4, "saved rule alone, epsilon is under the square root"),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_the_rule_that_a_warning_offers_is_exact_on_small_gradients(source, target, optimizer, size, how, path):
    def saved():
        return train(start(source, optimizer, 0, None), range(4), size)

    saved().save(path)
    message = said((native := start(target, optimizer, 1, None)).load, path)
    assert how in message
    assert parting(saved(), native, size) > 0.02
    exact = target(eval(message.split("from_rule(")[1].split("). ")[0].removesuffix(").")), 1, None)
    exact.load(path)
    assert parting(saved(), exact, size) < 1e-4


def test_momentum_takes_on_the_next_rate_and_gives_up_the_last(path):
    one = train(start(Torch, "momentum"), range(4))
    one.save(path)
    schedule = mx.lr_scheduler.MultiFactorScheduler([4], 0.1, base_lr=LR)
    other = Gluon(partial(mxo.SGD, momentum=0.9, lr_scheduler=schedule), 1)
    assert "momentum holds the learning rate" in said(other.load, path)
    one.opt.param_groups[0]["lr"] = LR / 10
    assert parting(one, other) < 1e-4

    other.opt._optimizer.lr_scheduler, other.opt._optimizer.lr = None, 0.5
    other.save(path)
    back = start(Torch, "momentum")
    assert "lr=0.5 (now 0.01)" in said(back.load, path)
    assert back.opt.param_groups[0]["lr"] == LR
    torch.testing.assert_close(*(run.opt.state[run.net.fc.weight]["momentum_buffer"] for run in (back, one)))


@pytest.mark.parametrize("make", [optax.adam, optax.inject_hyperparams(optax.adam)], ids=["plain", "injected"])
def test_optaxs_schedules_go_on_from_the_count(make, path):
    one = train(start(Torch, "adam", 0, None), range(4))
    one.save(path)
    other = Linen(partial(make, optax.piecewise_constant_schedule(LR, {4: 0.1})), 1)
    with pytest.warns(UserWarning, match="Pass rule="):
        other.load(path)
    one.opt.param_groups[0]["lr"] = LR / 10
    assert other.stats.steps == 4
    assert parting(one, other) < 1e-4


def test_what_differs_is_said_and_what_does_not_is_not(path):
    train(start(Torch, "adamw"), [0]).save(path)
    assert "saved rule alone, the weight decay is decoupled" in said(start(Gluon, "adam").load, path)
    assert "beta2=0.999 (now 0.9)" in said(Gluon(rules.adamw(lr=LR, weight_decay=0.1, beta2=0.9)).load, path)
    amsgrad = Gluon(rules.adamw(lr=LR, weight_decay=0.1, amsgrad=True))
    assert "'v_max' were not saved" in said(amsgrad.load, path)
    assert "Adamax, LAMB, NAdam, RAdam and Yogi look alike" in said(start(Linen, "adamw").load, path)
    assert not said(start(Linen, "adamw", rule=rules.adamw(lr=LR, weight_decay=0.1)).load, path)
    train(start(Linen, "adam"), [0]).save(path)
    assert "taken to be that of 'adam'" in said(start(Torch, "adam").load, path)
    train(start(Linen, "adam", rule=rules.adam(lr=LR)), [0]).save(path)
    assert not said(Torch(partial(optim.AdamW, lr=LR, weight_decay=0)).load, path)


@pytest.mark.parametrize(
    ("source", "saved", "target", "live", "message"),
    [
        (Torch, optim.Adam, Gluon, mxo.SGD, r"expected the state of 'sgd'.* from_rule\(rules.adam\(lr=0.001\)\)"),
        (Gluon, mxo.LAMB, Torch, optim.AdamW, r"from_rule\(rules.lamb"),
        (Torch, optim.Adam, Linen, partial(optax.adabelief, LR), "expected the state of 'optax'"),
        (Torch, optim.Adam, Linen, partial(optax.sgd, LR), "expected the state of 'optax'"),
        (Torch, optim.Rprop, Gluon, mxo.Signum, "Only state whose rule is known"),
        (Linen, partial(optax.adabelief, LR), Torch, optim.SGD, "Only state whose rule is known"),
        (Linen, partial(optax.sgd, LR), Torch, optim.Adam, "found that of 'optax'"),
    ],
)
def test_another_algorithm_is_refused_and_nothing_changes(source, saved, target, live, message, path):
    train(source(saved, 0, None), [0]).save(path)
    with pytest.raises(mpcore.CheckpointError, match=message):
        (other := target(live, 1, None)).load(path)
    np.testing.assert_equal(other.weights(), draw(1))


@pytest.mark.parametrize("target", [Linen, Gluon], ids=lambda x: x.name)
def test_a_frozen_parameter_starts_afresh(target, path):
    one = start(Torch, "adam", 0, None)
    train(one, [0]).opt.state.pop(one.net.fc.bias)
    one.save(path)
    said((other := start(target, "adam", 1, None)).load, path)
    assert np.isfinite(train(other, [1]).weights()["fc.bias"]).all()
    one.opt = optim.Adam(one.net.conv.parameters())
    one.save(path)
    with pytest.raises(mpcore.CheckpointError, match=r"not saved with it: .*strict=False"):
        other.load(path)


def test_nnx_loads_and_saves_with_its_statistics_apart_or_not(path):
    (one := start(Gluon, "sgd")).save(path)
    graph, params, statistics = nnx.split(NnxNet(nnx.Rngs(0)), nnx.Param, ...)
    params, _, extra = mpcore.jax.load(path, params, buffers=statistics)
    np.testing.assert_allclose(nnx.merge(graph, params, extra["buffers"])(TOKENS), one.forward(), atol=2e-5)
    assert set(mpcore.jax.load(path, params)[2]["buffers"]["bn"]) == {"mean", "var"}
    whole, _, extra = mpcore.jax.load(path, nnx.state(NnxNet(nnx.Rngs(0))))
    assert extra is None
    mpcore.jax.save(path, whole)
    mpcore.torch.load(path, (other := start(Torch, "sgd", 1)).net)
    np.testing.assert_allclose(other.forward(), one.forward(), atol=2e-5)


def test_a_file_without_axes_follows_the_custom_and_says_so(path):
    (one := start(Torch, "sgd")).save(path)
    contents = schema.read(container.Reader(path))
    schema.write(path, replace(contents, weights={k: replace(x, axes=None) for k, x in contents.weights.items()}))
    other = start(Linen, "sgd", 1)
    assert "'conv.kernel', 'fc.kernel' on one side" in said(other.load, path)
    np.testing.assert_allclose(other.forward(), one.forward(), atol=2e-5)


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_files_of_version_1_move(framework):
    net = gluon.nn.Block()
    net.w = net.params.get("w", shape=(2,))
    net.initialize()
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.125})
    said(mpcore.mxnet.load, Path(__file__).parents[1] / "data" / f"golden-v1-{framework}.safetensors", net, trainer)
    with mx.autograd.record():
        loss = -net.w.data().sum()
    loss.backward()
    trainer.step(1)
    assert net.w.data().asnumpy() == pytest.approx([0.8751 + 0.125 / 19, 1.875 + 0.125 / 19], abs=1e-5)


def test_lists_of_layers_match_by_number_and_never_by_order(path):
    x, model = torch.randn(2, 3), nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 3))
    mpcore.torch.save(path, model)
    check = partial(np.testing.assert_allclose, desired=model(x).detach().numpy(), atol=1e-6)
    listed = linen.Sequential([linen.Dense(3), linen.relu, linen.Dense(3), linen.relu, linen.Dense(3)])
    check(listed.apply(mpcore.jax.load(path, listed.init(jax.random.key(0), x.numpy()))[0], x.numpy()))

    net = gluon.nn.Sequential()  # Its activations take no number, and its shapes are deferred.
    net.add(gluon.nn.Dense(3, "relu"), gluon.nn.Dense(3, "relu"), gluon.nn.Dense(3))
    net.initialize()
    with pytest.raises(mpcore.CheckpointError, match="'0', '2', '4' and '0', '1', '2' fit one another in several"):
        mpcore.mxnet.load(path, net)
    mpcore.mxnet.load(path, net, rename={"2": "1", "4": "2"})
    check(net(mx.nd.array(x.numpy())).asnumpy())


@pytest.mark.parametrize("order", [("embed", "head"), ("head", "embed")])
def test_a_tied_embedding_is_not_transposed(order, path):
    layers = {"embed": nn.Embedding(3, 3), "head": nn.Linear(3, 3, bias=False)}
    layers["head"].weight = layers["embed"].weight
    mpcore.torch.save(path, model := nn.ModuleDict({name: layers[name] for name in order}))
    params = mpcore.jax.load(path, {"embed": {"embedding": np.zeros((3, 3), np.float32)}})[0]
    np.testing.assert_equal(params["embed"]["embedding"], before := model.embed.weight.detach().numpy().copy())
    mpcore.jax.save(path, params)
    mpcore.torch.load(path, model)
    np.testing.assert_equal(model.embed.weight.detach().numpy(), before)


def go_on_in_flax(path, model, forward, module, x, **options):
    """Adam takes two steps in PyTorch and then one in each. The outputs before and after that one."""
    opt, tx = optim.Adam(model.parameters(), LR, eps=1e-4), optax.adam(LR, eps=1e-4)
    theirs, rule = [], rules.adam(lr=LR, eps=1e-4)
    for step in range(4):
        if step == 2:
            mpcore.torch.save(path, model, opt)
        opt.zero_grad()
        (output := forward(torch.tensor(x))).square().sum().backward()
        theirs.append(output.detach().numpy())
        opt.step()
    params = jax.eval_shape(module.init, jax.random.key(0), x)
    params, state, _ = mpcore.jax.load(path, params, jax.eval_shape(tx.init, params), rule=rule, **options)

    @jax.jit
    def outputs(params, state):
        updates, _ = tx.update(jax.grad(lambda p: (module.apply(p, x) ** 2).sum())(params), state)
        return module.apply(params, x), module.apply(optax.apply_updates(params, updates), x)

    return np.stack(outputs(params, state)), np.stack(theirs[2:])


def test_a_transposed_convolution_and_a_flatten_need_a_layout(path):
    model = nn.Sequential(nn.ConvTranspose2d(2, 2, 2), nn.Conv2d(2, 2, 1), nn.Flatten(), nn.Linear(24, 2))
    module = linen.Sequential(
        [
            linen.ConvTranspose(2, (2, 2), padding="VALID"),
            linen.Conv(2, (1, 1)),
            lambda x: x.reshape(2, -1),
            linen.Dense(2),
        ]
    )
    x = np.random.default_rng(0).random((2, 2, 3, 2), np.float32)
    go = partial(go_on_in_flax, path, model, lambda x: model(x.permute(0, 3, 1, 2)), module, x)
    with pytest.raises(mpcore.CheckpointError, match=r"transposed convolution.* layout=\{'layers_0.kernel'"):
        go()
    layout = {"layers_0.kernel": lambda w: w.transpose(2, 3, 0, 1)[::-1, ::-1]}
    with pytest.raises(mpcore.CheckpointError, match=r"'layers_3\.kernel' may follow a flatten"):
        go(layout=layout)
    layout["layers_3.kernel"] = lambda w: w.reshape(2, 2, 3, 4).transpose(2, 3, 1, 0).reshape(-1, 2)
    np.testing.assert_allclose(*go(layout=layout), atol=1e-5)


def test_fused_attention_is_split_and_joined_with_its_slots(path):
    model, parts = nn.MultiheadAttention(4, 2, bias=False, batch_first=True), ("query", "key", "value")
    layout = {f"{part}.kernel": lambda w, k=k: np.split(w, 3)[k].T.reshape(4, 2, 2) for k, part in enumerate(parts)}
    found = go_on_in_flax(
        path, model, lambda x: model(x, x, x)[0], linen.MultiHeadAttention(2, use_bias=False),
        np.random.default_rng(0).random((2, 3, 4), np.float32),
        rename={"in_proj_weight": list(layout), "out_proj": "out"},
        layout=layout | {"out.kernel": lambda w: w.T.reshape(2, 2, 4)},
    )  # fmt: skip
    np.testing.assert_allclose(*found, atol=1e-5)

    params = {part: {"kernel": np.full((4, 2, 2), k, np.float32)} for k, part in enumerate(parts)}
    adam, *rest = optax.adam(LR).init(params)
    mpcore.jax.save(path, params, (adam._replace(mu=params), *rest), rule=rules.adam())
    with pytest.warns(UserWarning, match="strict=False leaves out tensors: the file has none for 'out_proj.weight'"):
        mpcore.torch.load(
            path, model, opt := optim.Adam(model.parameters()), strict=False,
            rename={f"{part}.kernel": "in_proj_weight" for part in parts},
            layout={"in_proj_weight": lambda *each: np.concatenate([w.reshape(4, 4).T for w in each])},
        )  # fmt: skip
    for tensor in (model.in_proj_weight, opt.state[model.in_proj_weight]["exp_avg"]):
        assert tensor[:, 0].tolist() == [0] * 4 + [1] * 4 + [2] * 4


def test_an_lstms_gates_are_split_and_its_biases_summed_aloud(path):
    model, rename, layout = nn.LSTM(2, 3, batch_first=True), {}, {}
    for saved, side, leaf in [
        ("weight_ih", "i", "kernel"),
        ("weight_hh", "h", "kernel"),
        ("bias_ih", "h", "bias"),
        ("bias_hh", "h", "bias"),
    ]:
        rename[f"{saved}_l0"] = names = [f"cell.{side}{gate}.{leaf}" for gate in "ifgo"]
        layout |= {name: lambda *each, k=k: np.split(sum(each), 4)[k].T for k, name in enumerate(names)}
    x = np.random.default_rng(0).random((2, 3, 2), np.float32)
    with pytest.warns(UserWarning, match="'cell.hf.bias'.* does more than rearrange"):
        ours, theirs = go_on_in_flax(
            path, model, lambda x: model(x)[0], linen.RNN(linen.LSTMCell(3)), x, rename=rename, layout=layout
        )
    np.testing.assert_allclose(ours[0], theirs[0], atol=1e-5)


def test_extra_loses_only_what_another_framework_cannot_hold(path):
    start(Linen, "sgd").save(path, extra={"key": jax.random.PRNGKey(3), "half": jax.numpy.ones(1, "bfloat16")})
    extra = start(Gluon, "sgd").load(path)
    assert (extra["key"].tolist(), extra["half"].asscalar()) == ([0, 3], 1)
    start(Torch, "sgd").save(path, extra={"dtype": torch.float16})
    assert start(Linen, "sgd").load(path) == {"dtype": "torch.float16"}


def test_what_optax_has_masked_starts_afresh_only_on_request(path):
    def masked():
        labels = {layer: "frozen" if layer == "embed" else "adam" for layer in ("embed", "conv", "bn", "ln", "fc")}
        return optax.multi_transform({"adam": optax.adam(LR), "frozen": optax.set_to_zero()}, labels)

    train(Linen(masked, 0, None), [0]).save(path)
    other = start(Torch, "adam", 1, None)
    with pytest.raises(mpcore.CheckpointError, match=r"not saved with it: 'embed\.weight'"):
        other.load(path)
    other.net.embed.requires_grad_(False)
    said(other.load, path)
    assert other.net.embed.weight not in other.opt.state
    other.save(path, extra=7)
    with pytest.warns(UserWarning, match="Pass rule="), pytest.warns(UserWarning, match=r"under extra\['extra'\]"):
        assert Linen(masked, 2, None).load(path) == {"extra": 7}


def test_a_mask_on_the_weight_decay_is_no_difference_but_the_lack_of_one_is(path):
    def in_torch(parameters):
        every = list(parameters)
        groups = [{"params": [p for p in every if (p.ndim > 1) == x], "weight_decay": 0.1 * x} for x in (True, False)]
        return optim.AdamW(groups, lr=LR)

    def in_flax(mask):
        return Linen(
            partial(optax.adamw, LR, weight_decay=0.1, mask=mask), 1, None, rules.adamw(lr=LR, weight_decay=0.1)
        )

    one, other = train(Torch(in_torch, 0, None), [0]), in_flax(partial(jax.tree.map, lambda x: x.ndim > 1))
    one.save(path)
    assert "no mask is known" in said(in_flax(None).load, path)
    assert not said(other.load, path)
    assert parting(one, other) < 1e-4
    other.save(path)
    assert not said(one.load, path)


def test_a_class_of_ones_own_is_told_how_to_name_its_rule(path):
    train(Gluon(type("Mine", (mxo.Adam,), {}), 0, None), [0]).save(path)
    for make, words in [(rules.lamb(), "lamb --slots m,v`. Then load that file,"), (optim.Rprop, "live 'Rprop'")]:
        with pytest.raises(mpcore.CheckpointError, match=f"'Mine'.*`mpcore convert FILE --optimizer .*{words}"):
            Torch(make, 1, None).load(path)


def test_a_trace_after_the_learning_rate_is_mxnets_momentum(path):
    one = train(start(Gluon, "momentum", 0, None), range(4))
    one.save(path)
    other = Linen(lambda: optax.chain(optax.scale_by_learning_rate(LR), optax.trace(0.9)), 1, None)
    assert "taken to hold the learning rate" in said(other.load, path)
    assert parting(one, other) < 1e-4


def test_the_relay_follows_the_uninterrupted_run(tmp_path):
    command = [sys.executable, Path(__file__).parents[2] / "examples" / "relay.py", "--steps", "8"]
    quick = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    output = subprocess.check_output(command, cwd=tmp_path, env=os.environ | quick, encoding="utf-8")
    assert "in 24 steps" in output
    assert float(re.search(r"Largest gap.*: (\S+)%", output)[1]) < 0.5
    assert (tmp_path / "out" / "relay.png").stat().st_size > 0


@rules.rule(slots=("m",))
def signum(w, g, m, *, lr=LR, beta=0.9):
    m = beta * m + (1 - beta) * g
    return w - lr * rules.sign(m), m


@directions
def test_a_users_rule_moves_without_a_word(source, target, path):
    one, other = train(source(signum(), 0, None), range(3)), target(signum(), 1, None)
    one.save(path)
    assert not said(other.load, path)
    assert parting(one, other) < 1e-4


@pytest.mark.parametrize(("source", "target"), [(Torch, Gluon), (Gluon, Torch)], ids=lambda x: x.name)
def test_an_average_moves_with_its_weight(source, target, path):
    def averages(run):
        named = run.opt.averages().items()
        arrays = {name: x.numpy() if isinstance(x, torch.Tensor) else x.asnumpy() for name, x in named}
        return {name.replace("gamma", "weight").replace("beta", "bias"): x for name, x in arrays.items()}

    first, second = train(start(source, "sgd", average=0.5), range(2)), start(target, "sgd", 1, average=0.5)
    first.save(path)
    second.load(path)
    np.testing.assert_equal(averages(second), averages(first))
    assert not np.array_equal(averages(second)["fc.weight"], second.weights()["fc.weight"])
    expected, found = (averages(train(run, [2])) for run in (first, second))
    for name, average in expected.items():
        np.testing.assert_allclose(found[name], average, atol=1e-6)
