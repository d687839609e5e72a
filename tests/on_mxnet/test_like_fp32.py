"""Under the default policy, ordinary nets have fp32's gradients, and their products really are rounded."""

import json

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import contrib, nn, rnn
from mxnet.gluon.model_zoo.vision import densenet, mobilenet, resnet, squeezenet

import mpcore
import mpcore.mxnet as mp
from mpcore.mxnet._autocast import Forward
from mpcore.mxnet._modules import parameter_names
from tests.on_mxnet.driver import MASTERS, policy, trainer_for
from tests.on_mxnet.test_forward import sequential

EITHER_WAY = pytest.mark.parametrize("hybridize", [False, True], ids=["imperative", "hybridized"])


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape)


class Own(gluon.HybridBlock):
    """A user's block, of a function of `F`, its input and its parts. A shape stands for a parameter."""

    def __init__(self, function, **parts):
        super().__init__()
        self._function = function
        for name, part in parts.items():
            if isinstance(part, np.ndarray):
                part = self.params.get_constant(name, part)
            setattr(self, name, self.params.get(name, shape=part) if isinstance(part, tuple) else part)

    def hybrid_forward(self, F, x, **parameters):
        return self._function(F, x, **self._children, **parameters)


class Eager(gluon.Block):
    def __init__(self):
        super().__init__()
        self.dense, self.gain = nn.Dense(3), self.params.get("gain", shape=(1, 3))

    def forward(self, x):
        return self.dense(x) * self.gain.data()


def dense(units, **options):
    return nn.Dense(units, flatten=False, **options)


def transformer():
    def attend(F, x, norm, query, key, value, out):
        h = norm(x)
        weights = F.softmax(F.batch_dot(query(h), key(h), transpose_b=True) / 8**0.5)
        return x + out(F.batch_dot(weights, value(h)))

    words = nn.Embedding(11, 8)
    return sequential(
        words,
        Own(lambda F, x, positions: F.broadcast_add(x, positions), positions=normal(1, 6, 8)),
        Own(attend, norm=nn.LayerNorm(), query=dense(8), key=dense(8, use_bias=False), value=dense(8), out=dense(8)),
        Own(lambda F, x, mlp: x + mlp(x), mlp=sequential(nn.LayerNorm(), dense(16), nn.GELU(), dense(8))),
        dense(11, in_units=8, params=words.params),
    )


def unrolled(cell, steps=4):
    return Own(lambda F, x, cell: cell.unroll(steps, x, merge_outputs=True)[0], cell=cell)


def smooth(net):
    """With tanh for ReLU, where rounding an input near 0 would switch a whole gradient on or off."""
    net.apply(lambda block: isinstance(block, nn.Activation) and setattr(block, "_act_type", "tanh"))
    return net


def separable():
    net = sequential()
    mobilenet._add_conv_dw(net, 4, 6, stride=1)
    return net


def root_mean_square(F, x):
    return F.broadcast_div(x, F.sqrt(F.mean(x * x, axis=-1, keepdims=True)))


IMAGES, SERIES, ROWS = normal(4, 4, 6, 6), normal(3, 4, 5), np.zeros(8192)
NETS = {
    "resnet": (lambda: smooth(resnet.BasicBlockV1(6, 2, downsample=True)), IMAGES),
    "classifier": (lambda: sequential(smooth(resnet.BasicBlockV1(4, 1)), nn.GlobalAvgPool2D(), nn.Dense(3)), IMAGES),
    "mobilenet": (lambda: smooth(separable()), IMAGES),
    "densenet": (lambda: smooth(densenet._make_dense_block(2, 2, 3, 0, 1)), IMAGES),
    "squeezenet": (lambda: smooth(squeezenet._make_fire(2, 3, 3)), IMAGES),
    "transformer": (transformer, np.arange(18).reshape(3, 6) % 11),
    "lstm": (lambda: rnn.LSTM(4, 2, layout="NTC", bidirectional=True), SERIES),
    "gru": (lambda: rnn.GRU(4, layout="NTC"), SERIES),
    "lstm cell": (lambda: unrolled(rnn.LSTMCell(4)), SERIES),
    "gru cell": (lambda: unrolled(rnn.ResidualCell(rnn.GRUCell(5))), SERIES),
    "projected cell": (lambda: unrolled(contrib.rnn.LSTMPCell(4, 2)), SERIES),
    "convolving cell": (lambda: unrolled(contrib.rnn.Conv1DGRUCell((6, 6), 2, 3, 3)), IMAGES),
    "transposed": (lambda: sequential(nn.Conv2DTranspose(2, 2), nn.PReLU(), nn.Conv2D(2, 2)), IMAGES),
    "3d": (lambda: nn.Conv3D(2, 2), normal(2, 2, 3, 3, 3)),
    "norms": (
        lambda: sequential(nn.Conv2D(4, 2, use_bias=False), nn.InstanceNorm(), nn.GroupNorm(2), dense(2)),
        IMAGES,
    ),
    "synchronized": (lambda: sequential(nn.Conv2D(2, 2, use_bias=False), contrib.nn.SyncBatchNorm(0, 1)), IMAGES),
    "eager": (Eager, SERIES),
    "repeated rows": (lambda: sequential(nn.Embedding(2, 3), dense(2)), ROWS),
    "taken rows": (lambda: sequential(Own(lambda F, x, table: F.take(table, x), table=(2, 3)), dense(2)), ROWS),
    "long softmax": (lambda: Own(lambda F, x, head: -F.log_softmax(head(x)), head=dense(20000)), normal(2, 3)),
    "large squares": (lambda: sequential(dense(4), Own(root_mean_square), dense(2)), 1000 * SERIES),
}


def gradients(kind, precision, hybridize, size):
    """Of a loss that is `size` times an ordinary one."""
    build, x = NETS[kind]
    mx.random.seed(0)
    net = build()
    net.initialize(mx.init.Normal(0.4))
    net(nd.array(x))
    net.hybridize(hybridize)
    trainer = precision and mp.wrap(net, trainer_for(net), precision=precision)
    with autograd.record():
        output = net(nd.array(x))
        loss = size * (output - nd.array(1 + normal(*output.shape))).square().mean()
        loss = trainer.scale(loss) if trainer else loss
    loss.backward()
    assert output.dtype is np.float32
    if trainer and precision.master == "copy":
        return {name: value.asnumpy() for name, value in trainer.gradients().items()}
    return {names[0]: p.grad().asnumpy() for p, names in parameter_names(net).items() if p.grad_req != "null"}


@EITHER_WAY
@pytest.mark.parametrize("kind", NETS)
def test_gradients_are_fp32s_up_to_rounding(kind, hybridize):
    expected = gradients(kind, None, hybridize, 1)
    # Without a loss scale, fp16 would have nothing left of the small ones.
    for master, size, scale in [("param", 1, 2**10), ("param", 2**-20, 2**24), ("copy", 1, 2**10)]:
        found = gradients(kind, policy(master, scale), hybridize, size)
        gaps = {name: np.linalg.norm(found[name] / size - x) / np.linalg.norm(x) for name, x in expected.items()}
        assert all(gap < 0.01 for gap in gaps.values()), (master, size, gaps)
        assert max(gaps.values()) > 1e-5  # Something was rounded.


PRODUCTS = {
    "dense": (lambda: nn.Dense(2), (2, 3)),
    "convolution": (lambda: nn.Conv2D(2, 2), (2, 2, 3, 3)),
    "transposed": (lambda: nn.Conv1DTranspose(2, 2), (2, 2, 3)),
    "lstm": (lambda: rnn.LSTM(2), (2, 2, 3)),
    "cell": (lambda: unrolled(rnn.GRUCell(2), 1), (2, 1, 3)),
}


def is_fp16(array):
    return np.array_equal(array.asnumpy(), array.asnumpy().astype(np.float16))


@EITHER_WAY
@pytest.mark.parametrize("kind", PRODUCTS)
def test_operands_results_and_gradients_are_rounded(kind, hybridize):
    build, shape = PRODUCTS[kind]
    net, x = build(), nd.array(normal(*shape))
    net.initialize(mx.init.Normal(0.5))
    net.hybridize(hybridize)
    trainer, parameters = mp.wrap(net, trainer_for(net), precision=policy(scale=1)), net.collect_params().values()
    x.attach_grad()
    with autograd.record():
        loss = trainer.scale((output := net(x)).sin().sum())
    loss.backward()
    assert all(is_fp16(array) for array in (x.grad, *(p.grad() for p in parameters)))
    assert is_fp16(output) == (kind != "cell")  # Whose gates and state are in fp32.
    assert not all(is_fp16(p.data()) for p in parameters)
    for array in (x, *(p.data() for p in parameters)):
        array[:] = array.astype("float16").astype("float32")
    with autograd.record():
        np.testing.assert_array_equal(net(x).asnumpy(), output.asnumpy())


@EITHER_WAY
def test_numpy_semantics_round_too(hybridize):
    @mx.use_np
    def run():
        net = sequential(nn.Conv1D(3, 2), rnn.LSTM(2, input_size=4), nn.Dense(2)) if not hybridize else nn.Dense(2)
        net.initialize(mx.init.Normal(0.5))
        net.hybridize(hybridize)
        expected = net(x := mx.np.array(SERIES, np.float32)).asnumpy()
        trainer = mp.wrap(net, trainer_for(net), precision=policy())
        with autograd.record():
            loss = trainer.scale((output := net(x)).sum())
        loss.backward()
        assert is_fp16(output)
        np.testing.assert_allclose(output.asnumpy(), expected, atol=1e-2)
        (bias,) = net.collect_params(".*dense.*bias").values()
        assert bias.grad().asnumpy().tolist() == [3, 3]
        bias.grad()[0], bias.data()[:] = mx.np.array(1.0), mx.np.zeros(2)
        trainer.step(0.01)
        assert bias.data().asnumpy().tolist() == [-1, -3]

    run()


def test_a_cells_state_keeps_updates_below_one_fp16_step():
    net = unrolled(cell := rnn.GRUCell(1, input_size=1), 200)
    net.initialize(mx.init.Zero())
    cell.i2h_bias.set_data(nd.array([0, 9, -3]))  # The state keeps all but a ten-thousandth of itself.
    mp.wrap(net, trainer_for(net), precision="fp16")
    state = cell.unroll(200, nd.zeros((1, 200, 1)), [nd.ones((1, 1))])[1][0]
    assert state.asscalar() == pytest.approx(np.tanh(-3) + (1 - np.tanh(-3)) / (1 + np.exp(-9)) ** 200, rel=1e-4)


@EITHER_WAY
def test_a_weight_that_is_used_many_times_sums_its_gradient_in_fp32(hybridize):
    net = Own(lambda F, x, layer: F.add_n(layer(x * 2048), *(layer(x) for _ in range(7))), layer=nn.Dense(1))
    net.initialize()
    net.hybridize(hybridize)
    trainer = mp.wrap(net, trainer_for(net), precision=policy(scale=1))
    with autograd.record():
        loss = trainer.scale(net(nd.ones((1, 1))))
    loss.backward()
    assert net.layer.weight.grad().asscalar() == pytest.approx(2055, abs=1)  # The sum may be rounded, once.


def test_a_gpu_gets_fp16_products_and_a_cast_for_each_use(monkeypatch):
    monkeypatch.setattr(Forward, "_on_gpu", lambda _: True)
    net = Own(lambda F, x, layer: layer(layer(x)), layer=nn.Dense(2, in_units=2))
    net.initialize()
    mp.wrap(net, trainer_for(net), precision="fp16")
    graph = net(mx.sym.var("x", dtype="float32"))
    nodes, internals = json.loads(graph.tojson())["nodes"], graph.get_internals()
    dtypes = [dtype for node, dtype in zip(nodes, internals.infer_type()[1], strict=True) if "Fully" in node["op"]]
    assert (dtypes, graph.infer_type()[1]) == ([np.float16] * 2, [np.float32])
    casts = [str((node["inputs"], node["attrs"])) for node in nodes if node["op"] == "Cast"]
    assert len(set(casts)) == len(casts) == 8  # MXNet merges equal nodes.


@EITHER_WAY
@pytest.mark.parametrize("master", MASTERS)
@pytest.mark.parametrize("kept", ["1", "1.layer.weight"])
def test_what_keep_fp32_names_is_not_rounded(kept, master, hybridize):
    net = sequential(nn.Dense(2), Own(lambda F, x, layer: layer(x * 1e6), layer=nn.Dense(2)))
    net.initialize(mx.init.One())
    net.hybridize(hybridize)
    mp.wrap(net, trainer_for(net), precision=policy(master, keep_fp32=[kept]))
    assert net(nd.array([[1.0001]])).asnumpy().tolist() == [[2e6, 2e6]]


@EITHER_WAY
@pytest.mark.parametrize("master", MASTERS)
def test_a_net_that_came_in_fp16_takes_fp16_inputs(master, hybridize):
    net = sequential(Own(lambda F, x, gain: F.broadcast_mul(x, gain), gain=(1, 2)), nn.LayerNorm(), nn.Dense(1))
    net.initialize(mx.init.Normal(1))
    expected = net(x := nd.array([[1, 2]])).asscalar()
    net.cast("float16")
    net.hybridize(hybridize)
    mp.wrap(net, trainer_for(net[2]), precision=policy(master))
    assert net(x.astype("float16")).asscalar() == pytest.approx(expected, abs=1e-2)


def test_a_gradient_penalty_has_its_second_derivative():
    def run(precision):
        mx.random.seed(0)
        net, x = sequential(nn.Dense(3, use_bias=False), Own(lambda F, x: F.tanh(x))), nd.array(normal(4, 2))
        net.initialize(mx.init.Normal(1))
        x.attach_grad()
        trainer = mp.wrap(net, trainer_for(net), precision=precision)
        with autograd.record():
            loss = trainer.scale(autograd.grad(net(x), [x], create_graph=True)[0].square().sum())
        loss.backward()
        return net[0].weight.grad().asnumpy()

    np.testing.assert_allclose(run(policy()), run("fp32"), atol=2e-2)


def large(value, **options):
    net = sequential(nn.Dense(1, in_units=1, **options), nn.Dense(1, in_units=1))
    net.initialize(mx.init.Constant(value if value < 2 else 0.5))
    net[1].bias.set_data(nd.array([value]))
    return net


def values(net):
    return [(p.dtype, p.data().asscalar()) for p in net.collect_params().values()]


@pytest.mark.parametrize("action", ["wrap", "cast"])
def test_a_weight_beyond_fp16_is_refused_until_it_is_kept(action):
    def apply(precision):
        return mp.cast(net, precision) if action == "cast" else mp.wrap(net, trainer_for(net), precision=precision)

    before = values(net := large(1e5))
    with pytest.raises(mpcore.ConfigError, match=r"'1\.bias' .* 100000.*keep_fp32"):
        apply("fp16")
    assert (values(net), net(nd.ones((1, 1))).asscalar()) == (before, 100000.25)
    apply(mpcore.Policy("fp16", keep_fp32=["1"]))
    assert net(nd.ones((1, 1))).asscalar() == 100000.25


@pytest.mark.parametrize("master", [*MASTERS, None])
def test_a_load_of_a_weight_beyond_fp16_changes_nothing(master, path, tmp_path):
    mp.save(path, large(1e5))
    large(1e5).save_parameters(params := str(tmp_path / "params"))
    net = large(1)
    mp.wrap(net, trainer_for(net), precision=policy(master)) if master else mp.cast(net, "fp16")
    before, loads = values(net), [lambda: mp.load(path, net), lambda: net.load_parameters(params, cast_dtype=True)]
    for load in loads + [lambda: net[1].bias.set_data(nd.array([1e5]))] * bool(master):
        with pytest.raises(mpcore.Error, match=r"beyond (its|fp16's) range"):
            load()
        assert values(net) == before


def test_a_large_parameter_that_no_product_reads_is_not_rounded():
    net = Own(lambda F, x, gain: F.broadcast_mul(x, gain), gain=(1,))
    net.initialize(mx.init.Constant(1e5))
    mp.wrap(net, trainer_for(net), precision="fp16")
    assert net(nd.ones(1)).asscalar() == 1e5
