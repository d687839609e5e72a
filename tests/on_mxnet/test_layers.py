"""Each row of the table of layers, by its outputs and its next steps. This environment has all three frameworks."""

import warnings
from functools import partial

import mpcore.mxnet

# isort: split
import flax.linen as linen
import jax
import mxnet as mx
import numpy as np
import optax
import pytest
import torch
from flax import nnx, serialization
from mxnet import gluon
from torch import nn

import mpcore.jax
import mpcore.torch
from mpcore import rules
from mpcore.checkpoint.conversion import convert
from mpcore.checkpoint.foreign.request import Hints
from mpcore.checkpoint.moving import layers

RULE = rules.adam(lr=0.02, eps=1e-4)  # So large an eps keeps a gradient of rounding noise from moving a weight.
X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)  # As wide as the state: no shape tells a role.
close = partial(np.testing.assert_allclose, atol=2e-5)


def loss(y):
    return ((y - 0.5) ** 2).mean()


class Torch:
    framework = "torch"

    def __init__(self, layer, forward=lambda layer, x: layer(x)[0]):
        self.net, self.forward = nn.ModuleDict({"it": layer}), lambda: forward(layer, torch.tensor(X))
        for k, parameter in enumerate(layer.parameters()):
            parameter.data.uniform_(-0.6, 0.6, generator=torch.Generator().manual_seed(k))
        self.opt = mpcore.torch.from_rule(RULE, layer.parameters())
        self.shapes = {name: tuple(x.shape) for name, x in self.net.named_parameters()}

    def output(self):
        return self.forward().detach().numpy()

    def step(self, *, as_one_bias=False):
        """Two biases that are added train as one does if the second stands still."""
        added = {x: 8 if len(x) == 12 else len(x) for name, x in self.net.named_parameters() if "bias_hh" in name}
        held = [(x.data[:count], x.data[:count].clone()) for x, count in added.items() if as_one_bias]
        self.opt.zero_grad()
        loss(self.forward()).backward()
        self.opt.step()
        for view, value in held:
            view.copy_(value)

    def save(self, path):
        mpcore.torch.save(path, self.net, self.opt)

    def load(self, path):
        mpcore.torch.load(path, self.net, self.opt)


class Gluon:
    framework = "mxnet"

    def __init__(self, layer):
        self.net = gluon.nn.Block()
        self.net.it = layer
        layer.initialize(mx.init.Uniform(0.6))  # The size of its input is left to the file.
        self.opt = gluon.Trainer(layer.collect_params(), mpcore.mxnet.from_rule(RULE))
        self.shapes = {name: x.shape for name, x in self.net._collect_params_with_prefix().items()}

    def output(self):
        return self.net.it(mx.nd.array(X)).asnumpy()

    def step(self, **_):
        with mx.autograd.record():
            value = loss(self.net.it(mx.nd.array(X)))
        value.backward()
        self.opt.step(1)

    def save(self, path):
        mpcore.mxnet.save(path, self.net, self.opt)

    def load(self, path):
        mpcore.mxnet.load(path, self.net, self.opt)


class Flax:
    framework = "jax"

    def __init__(self, *levels, **options):
        """Several levels make a list."""
        shapes, applies, x = [], [], X
        for layer in levels:
            if callable(layer) and not isinstance(layer, linen.Module):
                graph, state, rest = nnx.split(nnx.eval_shape(layer), nnx.Param, ...)
                rest = jax.tree.map(lambda x: jax.random.key(0) if "key" in str(x.dtype) else np.uint32(0), rest)
                applies.append(
                    lambda p, x, g=graph, r=rest: nnx.merge(g, p, jax.tree.map(lambda a: a, r))(x, **options)
                )
            else:
                x, variables = jax.eval_shape(layer.init_with_output, jax.random.key(0), x)
                state = variables["params"]
                applies.append(lambda p, x, layer=layer: layer.apply({"params": p}, x))
            shapes.append(state)
        self.params = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), {"it": shapes if levels[1:] else shapes[0]})
        tx = optax.adam(0.02, eps=1e-4)
        self.state = jax.eval_shape(tx.init, self.params)
        self.shapes = {name: x.shape for name, x in mpcore.jax._trees.arrays(self.params).items()}

        def forward(params):
            x = X
            for apply, each in zip(applies, params["it"] if levels[1:] else [params["it"]], strict=True):
                x = apply(each, x)
            return loss(x), x

        def step(params, state):
            grads, output = jax.grad(forward, has_aux=True)(params)
            updates, state = tx.update(grads, state)
            return optax.apply_updates(params, updates), state, output

        self._step = jax.jit(step, compiler_options={"xla_backend_optimization_level": 0})

    def output(self):
        return self._step(self.params, self.state)[2]

    def step(self, **_):
        self.params, self.state, _ = self._step(self.params, self.state)

    def save(self, path):
        mpcore.jax.save(path, self.params, self.state, rule=RULE)

    def load(self, path):
        self.params, self.state, _ = mpcore.jax.load(path, self.params, self.state, rule=RULE)


def recurrent(kind, **options):
    return Torch(getattr(nn, kind)(4, 4, batch_first=True, **options))


def in_nnx(cell):
    zeros = np.zeros((2, 4), np.float32)
    carry = (zeros, zeros) if "LSTM" in cell else zeros
    return Flax(lambda: nnx.RNN(getattr(nnx, cell)(4, 4, rngs=nnx.Rngs(0))), initial_carry=carry)


def both_ways(cell):
    return linen.Bidirectional(linen.RNN(cell(4)), linen.RNN(cell(4)))


def attention(**options):
    def forward(layer, x):
        return layer(x, x[..., : layer.kdim], x[..., : layer.vdim])[0]

    return Torch(nn.MultiheadAttention(4, 2, batch_first=True, **options), forward)


class NarrowKeys(linen.MultiHeadAttention):
    def __call__(self, x):
        return super().__call__(x, x[..., :3], x[..., :2])


def four_dense_layers():
    def forward(layer, x):
        q, k, v = (layer[name](x).unflatten(2, (2, 2)).transpose(1, 2) for name in ("query", "key", "value"))
        return layer.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    return Torch(nn.ModuleDict({name: nn.Linear(4, 4) for name in ("query", "key", "value", "out")}), forward)


def transposed(outputs):
    return Torch(nn.ConvTranspose1d(4, outputs, 2), lambda layer, x: layer(x.mT).mT)


DEEP = {"num_layers": 2, "bidirectional": True}
# Each has a layer in PyTorch, the same elsewhere, and whether that has fewer biases.
CASES = {
    "LSTM, Gluon": lambda: (recurrent("LSTM", **DEEP), Gluon(gluon.rnn.LSTM(4, layout="NTC", **DEEP)), False),
    "GRU, Gluon": lambda: (recurrent("GRU", num_layers=2), Gluon(gluon.rnn.GRU(4, 2, layout="NTC")), False),
    "RNN, Gluon": lambda: (recurrent("RNN"), Gluon(gluon.rnn.RNN(4, activation="tanh", layout="NTC")), False),
    "LSTM, linen": lambda: (recurrent("LSTM", **DEEP), Flax(*[both_ways(linen.OptimizedLSTMCell)] * 2), True),
    "LSTM, nnx": lambda: (recurrent("LSTM"), in_nnx("LSTMCell"), True),
    "LSTM, fused in nnx": lambda: (recurrent("LSTM"), in_nnx("OptimizedLSTMCell"), True),
    "GRU, linen": lambda: (recurrent("GRU"), Flax(linen.RNN(linen.GRUCell(4))), True),
    "RNN, linen": lambda: (recurrent("RNN"), Flax(linen.RNN(linen.SimpleCell(4))), True),
    "RNN, nnx": lambda: (recurrent("RNN"), in_nnx("SimpleCell"), True),
    "attention, linen": lambda: (attention(), Flax(linen.MultiHeadAttention(2)), False),
    "attention with narrow keys": lambda: (attention(kdim=3, vdim=2), Flax(NarrowKeys(2)), False),
    "attention of dense layers": lambda: (four_dense_layers(), Flax(linen.MultiHeadAttention(2)), False),
    "transposed": lambda: (transposed(3), Flax(linen.ConvTranspose(3, (2,), padding="VALID")), False),
    "transpose_kernel": lambda: (
        transposed(3), Flax(linen.ConvTranspose(3, (2,), padding="VALID", transpose_kernel=True)), False
    ),
}  # fmt: skip


def move(source, target, path):
    """Returns the warnings."""
    source.save(path)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        target.load(path)
    close(target.output(), source.output())
    return " ".join(str(x.message) for x in caught if x.category is UserWarning)


@pytest.mark.parametrize("case", CASES)
def test_a_layer_goes_there_and_back_with_its_state(case, tmp_path):
    ours, theirs, has_fewer_biases = CASES[case]()
    ours.step()
    for source, target in [(ours, theirs), (theirs, ours)]:
        said = move(source, target, tmp_path / "run")
        assert "training is not" in said if has_fewer_biases else not said
        for run in (ours, theirs):
            run.step(as_one_bias=has_fewer_biases)
        close(ours.output(), theirs.output())
        source.step(), target.step(), target.step()  # So that the way back has something to change.


@pytest.mark.parametrize("case", ["GRU, linen", "attention, linen"])
def test_convert_regroups_a_layer_without_a_model(case, tmp_path):
    (ours, theirs, _), other = CASES[case](), CASES[case]()[0]
    ours.step()
    ours.save(tmp_path / "run")
    convert(tmp_path / "run", tmp_path / "renamed", rename={"it": "other"})
    convert(tmp_path / "renamed", tmp_path / "flax", to="flax", rename={"other": "it"})
    theirs.params = serialization.msgpack_restore((tmp_path / "flax").read_bytes())["params"]
    theirs.state = optax.adam(0.1).init(theirs.params)
    close(theirs.output(), ours.output())
    theirs.save(tmp_path / "run")
    convert(tmp_path / "run", tmp_path / "torch", to="torch")
    saved = torch.load(tmp_path / "torch")
    other.net.load_state_dict(saved["model"])
    close(other.output(), ours.output())
    assert saved["optimizer"]["param_groups"][0]["param_names"] == list(other.shapes)


def test_convert_writes_a_recurrent_layers_state_in_the_order_of_gluons_trainer(tmp_path):
    ours, theirs, _ = CASES["LSTM, Gluon"]()
    ours.save(tmp_path / "run")
    convert(tmp_path / "run", tmp_path / "net", to="mxnet", hints=Hints(weights_only=True))
    theirs.net.load_parameters(str(tmp_path / "net.params"))
    close(theirs.output(), ours.output())
    names = {x.name: name for name, x in theirs.net._collect_params_with_prefix().items()}
    assert list(mx.nd.load(str(tmp_path / "net.params"))) == [names[x.name] for x in theirs.opt._params]


def test_convert_says_that_a_plain_file_lacks_the_number_of_heads(tmp_path):
    torch.save(attention().net.state_dict(), tmp_path / "plain")
    assert any("how many heads" in x.text for x in convert(tmp_path / "plain", tmp_path / "flax", to="flax").notes)


def test_nnxs_gru_takes_only_a_candidates_bias_that_is_zero(tmp_path):
    ours, theirs, path = recurrent("GRU"), in_nnx("GRUCell"), tmp_path / "run"
    ours.step()
    with pytest.raises(mpcore.CheckpointError, match=r"no place for a bias in 'it\.bias_hh_l0'"):
        move(ours, theirs, path)
    for source, target, said in [(ours, theirs, "stays so"), (theirs, ours, "starts from zero")]:
        ours.net.it.bias_hh_l0.data[8:] = 0
        assert said in move(source, target, path)
        ours.step(as_one_bias=True), theirs.step()
        ours.net.it.bias_hh_l0.data[8:] = 0
        close(ours.output(), theirs.output())


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_projected_lstm_moves_to_gluon(tmp_path):
    """MXNet trains one only on a GPU, so its cell is the reference."""
    ours, path = recurrent("LSTM", proj_size=3), tmp_path / "run"
    ours.save(path)
    net = Gluon(gluon.contrib.rnn.LSTMPCell(4, 3)).net
    mpcore.mxnet.load(path, net)
    close(net.it.unroll(3, mx.nd.array(X), merge_outputs=True)[0].asnumpy(), ours.output())


def test_linen_and_nnx_take_each_others_cells(tmp_path):
    ours, first, second = recurrent("LSTM"), in_nnx("OptimizedLSTMCell"), Flax(linen.RNN(linen.LSTMCell(4)))
    ours.step()
    move(ours, first, tmp_path / "run")
    assert not move(first, second, tmp_path / "run")
    first.step(), second.step()
    close(first.output(), second.output())


def test_an_lstm_whose_second_bias_is_frozen_goes_on_exactly(tmp_path):
    ours, theirs = recurrent("LSTM"), in_nnx("OptimizedLSTMCell")
    ours.net.it.bias_hh_l0.requires_grad_(False)
    ours.step()
    move(ours, theirs, tmp_path / "run")
    ours.step(), theirs.step()
    close(ours.output(), theirs.output())


def test_every_row_is_tested():
    runs = [run for case in CASES.values() for run in case()[:2]]
    runs += [in_nnx("GRUCell"), recurrent("LSTM", proj_size=3), Gluon(gluon.contrib.rnn.LSTMPCell(4, 3))]
    tested = [layer.row for run in runs for layer, *_ in layers.find(run.shapes, run.framework)]
    assert [row for row in layers.TABLE if row not in tested] == []


def test_attention_with_other_heads_is_refused_both_ways(tmp_path):
    ours, theirs = attention(), Flax(linen.MultiHeadAttention(4))
    theirs.state = optax.adam(0.1).init(theirs.params)
    for runs in [(ours, theirs), (theirs, ours)]:
        with pytest.raises(mpcore.CheckpointError, match=r"expected attention with \d head"):
            move(*runs, tmp_path / "run")


@pytest.mark.parametrize("transpose_kernel", [False, True])
def test_a_square_transposed_convolution_moves_only_with_the_whole_nnx_layer(transpose_kernel, tmp_path):
    ours, other, path = transposed(4), transposed(4), tmp_path / "run"
    layer = nnx.ConvTranspose(4, 4, 2, padding="VALID", transpose_kernel=transpose_kernel, rngs=nnx.Rngs(0))
    mpcore.torch.save(path, ours.net.it)
    with pytest.raises(mpcore.CheckpointError, match="whether Flax flips it"):
        mpcore.jax.load(path, nnx.state(layer))
    close(mpcore.jax.load(path, layer)[0](X), ours.output())
    mpcore.jax.save(path, layer)
    mpcore.torch.load(path, other.net.it)
    close(other.output(), layer(X))


def test_match_reports_alike_in_each_framework_and_changes_nothing(tmp_path):
    (ours := recurrent("LSTM")).step()
    ours.save(path := tmp_path / "run")
    same, other, flax = recurrent("LSTM"), Gluon(gluon.rnn.LSTM(4, layout="NTC")), Flax(linen.RNN(linen.LSTMCell(4)))
    before = same.output()
    for report in (mpcore.torch.match(path, same.net, same.opt), mpcore.mxnet.match(path, other.net, other.opt)):
        assert report.exact
        assert [pair.saved for pair in sorted(report.pairs)] == sorted(ours.shapes)
    assert (same.output() == before).all()
    assert not same.opt.state
    assert other.net.it.l0_i2h_weight._data is None

    report = mpcore.jax.match(path, flax.params, flax.state, rule=RULE)
    assert ("it.bias_hh_l0", "it.cell.hf.bias", "regrouped as LSTM, summed") in report.pairs
    assert (report.exact, report.missing, report.unused, len(report.notes)) == (False, [], [], 1)
    report = mpcore.jax.match(path, {"rnn": flax.params["it"]})
    assert (report.pairs, len(report.missing), report.unused) == ([], 12, list(ours.shapes))
    assert "rename={'it': 'rnn'}" in report.notes[0]
    assert "Unused: it.weight_ih_l0\n" in str(report)
    with pytest.raises(mpcore.CheckpointError):
        mpcore.torch.match(tmp_path / "absent", same.net)
