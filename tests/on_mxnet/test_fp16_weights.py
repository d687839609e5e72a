"""With fp16 weights a program gets what it does in plain fp32 Gluon, or is told the cause and the way out."""

import copy
import json
import warnings

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn, rnn

import mpcore
import mpcore.mxnet as mp
from mpcore.mxnet._autocast import Forward
from mpcore.mxnet._modules import parameter_names
from tests.on_mxnet.driver import policy, trainer_for
from tests.on_mxnet.test_averages import X, assert_same, backward, build, train
from tests.on_mxnet.test_forward import sequential
from tests.on_mxnet.test_like_fp32 import EITHER_WAY, Own

STEPS = 200
HALVES = pytest.mark.parametrize("master", ["copy", "stochastic"])


class Eager(gluon.Block):
    def __init__(self, function, **parts):
        super().__init__()
        self._function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self._function(self, x)


def gradients(make, loss_of, master, **flags):
    mx.random.seed(0)
    net = make()
    net.initialize(mx.init.Normal(0.3))
    net.hybridize(**flags)
    trainer = master and mp.wrap(net, trainer_for(net), precision=policy(master, 1), fused=False)
    with autograd.record():
        loss = trainer.scale(loss_of(net)) if trainer else loss_of(net)
    loss.backward()
    return {names[0]: p.grad().asnumpy().astype(np.float32) for p, names in parameter_names(net).items()}


def assert_as_in_fp32(make, loss_of, tolerance=2e-3, master="copy", **flags):
    expected, found = (gradients(make, loss_of, each, **flags) for each in (None, master))
    gaps = {name: np.linalg.norm(found[name] - x) / np.linalg.norm(x) for name, x in expected.items() if x.any()}
    assert max(gaps.values()) < tolerance, gaps


def looped(F, x, layer):
    return F.add_n(*(layer(x) for _ in range(STEPS)))


def scanned(F, x, layer):
    series = F.broadcast_axis(F.expand_dims(x, 0), 0, STEPS)
    return F.contrib.foreach(lambda row, states: (layer(row), states), series, [x])[0]


def once(net):
    return 0.7 * net(nd.ones((1, 1))).sum()


def each_step(net):
    return nd.add_n(*(once(net) for _ in range(STEPS)))


LOOPS = {
    "a layer in a block's loop": (lambda: Own(looped, layer=nn.Dense(2, in_units=1)), once),
    "a table in a block's loop": (lambda: Own(looped, layer=nn.Embedding(2, 2)), once),
    "a layer in foreach": (lambda: Own(scanned, layer=nn.Dense(2, in_units=1)), once),
    "a table in foreach": (lambda: Own(scanned, layer=nn.Embedding(2, 2)), once),
    "a net in the program's loop": (lambda: sequential(nn.Embedding(2, 2), nn.Dense(2)), each_step),
    "a recurrent layer in it": (lambda: sequential(nn.Embedding(2, 2), rnn.RNN(2, activation="tanh")), each_step),
    "a gain in it": (lambda: Own(lambda F, x, gain: F.broadcast_mul(x, gain), gain=(1, 2)), each_step),
    "an unrolled cell": (
        lambda: rnn.RNNCell(2, input_size=1),
        lambda cell: 0.7 * cell.unroll(STEPS, nd.ones((1, STEPS, 1)), merge_outputs=True)[0].sum(),
    ),
    "a child's table that is read by hand": (
        lambda: Eager(
            lambda net, x: looped(nd, x, lambda x: net.words.weight.data().take(x)), words=nn.Embedding(2, 2)
        ),
        once,
    ),
}


@pytest.mark.parametrize("kind", LOOPS)
def test_a_weight_that_is_used_at_every_time_step_gets_its_whole_gradient(kind):
    assert_as_in_fp32(*LOOPS[kind], active=True)


@pytest.mark.parametrize("kind", ["a layer in a block's loop", "a table in foreach"])
def test_so_it_does_in_a_net_that_is_not_hybridized(kind):
    assert_as_in_fp32(*LOOPS[kind], active=False)


def test_so_does_one_in_a_graph_with_static_memory():
    assert_as_in_fp32(*LOOPS["a net in the program's loop"], master="stochastic", static_alloc=True, static_shape=True)


@pytest.mark.parametrize(("grad_req", "passes"), [("write", 1), ("add", 40)])
def test_graphs_that_wait_together_have_a_backward_pass_each(grad_req, passes):
    net = nn.Dense(1, in_units=1)
    net.initialize()
    net.collect_params().setattr("grad_req", grad_req)
    trainer = mp.wrap(net, trainer_for(net), precision=policy("copy"), fused=False)
    for _ in range(2):
        with autograd.record():
            losses = trainer.scale([net(nd.ones((1, 1))) for _ in range(40)])
        with pytest.raises(mpcore.ConfigError, match=r"autograd\.grad.*keep_fp32"):
            autograd.grad(losses, [net.weight.data()])
        for loss in losses:
            loss.backward()
        assert trainer.gradients()["weight"].asscalar() == passes
        trainer.step(1)
        net.collect_params().zero_grad()


def test_on_a_gpu_only_the_later_uses_in_a_graph_are_widened(monkeypatch):
    monkeypatch.setattr(Forward, "_on_gpu", lambda _: True)
    net = Own(lambda F, x, layer: layer(layer(x)), layer=nn.Dense(2, in_units=2, use_bias=False))
    net.initialize()
    mp.wrap(net, trainer_for(net), precision=policy("copy"))
    for _ in range(2):
        net._clear_cached_op()
        nodes = json.loads(net._get_graph(nd.ones((1, 2)))[1].tojson())["nodes"]
        casts = [x for x in nodes if x["op"] == "Cast" and nodes[x["inputs"][0][0]]["name"].endswith("weight")]
        assert [cast["attrs"]["dtype"] for cast in casts] == ["float16", "float32"]


@EITHER_WAY
def test_learned_frequencies_keep_their_digits(hybridize):
    def make():
        return Own(lambda F, x, frequencies: F.sin(F.broadcast_mul(x, frequencies)), frequencies=(1, 8))

    times = nd.arange(984, 1000).reshape(-1, 1)
    assert_as_in_fp32(make, lambda net: net(times).mean(), tolerance=1e-6, active=hybridize)


def test_cast_rounds_a_large_parameter_but_no_small_one_and_still_loads_both_in_fp16(tmp_path):
    nets = [Own(None, small=(8,), large=(300, 300)) for _ in range(2)]
    for net in nets:
        net.initialize()
    nets[0].cast("float16")
    nets[0].save_parameters(params := str(tmp_path / "params"))
    mp.cast(net, "fp16").load_parameters(params)
    assert (net.small.data().dtype, net.large.data().dtype) == (np.float32, np.float16)
    np.testing.assert_array_equal(net.small.data().asnumpy(), nets[0].small.data().asnumpy())


@EITHER_WAY
def test_a_block_may_read_the_weight_of_its_child(hybridize):
    def flow(F, x, mix):
        return F.broadcast_sub(mix(x), F.linalg.slogdet(mix.weight.data() if F is nd else mix.weight.var())[1])

    def make():
        return Own(flow, mix=nn.Dense(3, in_units=3, weight_initializer=mx.init.Orthogonal()))

    assert_as_in_fp32(make, lambda net: net(nd.array(X)).mean(), active=hybridize)


def test_a_block_may_edit_the_weight_of_its_child():
    def forward(net, x):
        with autograd.pause():
            net.layer.weight.data()[0] *= 2
            net.layer.bias.data()[:] = nd.dot(x, net.layer.weight.data().T)[0]
        return net.layer(x)

    net = Eager(forward, layer=nn.Dense(2, in_units=1))
    net.initialize(mx.init.One())
    mp.wrap(net, trainer_for(net), precision=policy("copy"))
    with autograd.record():
        assert net(nd.ones((1, 1))).asnumpy().tolist() == [[4, 2]]


def test_a_cast_to_a_weights_dtype_that_fails_names_the_way_out():
    net = Eager(lambda net, x: net.layer(x.astype(net.layer.weight.dtype) * x), layer=nn.Dense(1, in_units=3))
    net.initialize()
    mp.cast(net, "fp16")
    with pytest.raises(mx.MXNetError, match=r"mpcore.*keep_fp32"):
        net(nd.array(X))


@HALVES
@pytest.mark.parametrize("by", ["index", "name", "attribute", "array"])
def test_an_optimizer_recognises_a_parameter(master, by):
    class Descent(mx.optimizer.Optimizer):
        def update(self, index, weight, grad, state):
            parameter = self.param_dict[index]
            found = {
                "index": index == 0,
                "name": parameter.name.endswith("weight"),
                "array": weight is net.weight.data(),
            }
            weight -= (0.25 if found.get(by, hasattr(parameter, "is_slow")) else 1) * grad

    net = nn.Dense(1, in_units=1)
    net.initialize(mx.init.Zero())
    net.weight.is_slow = True
    trainer = mp.wrap(net, trainer_for(net, Descent()), precision=policy(master))
    with autograd.record():
        trainer.scale(net(nd.ones((1, 1)))).backward()
    trainer.step(1)
    assert (net.weight.data().asscalar(), net.bias.data().asscalar()) == (-0.25, -1)


def by_norm(arrays):
    norm = sum(np.square(array.asnumpy(), dtype=np.float64).sum() for array in arrays) ** 0.5
    for array in arrays:
        array *= min(1, 0.1 / norm)


@HALVES
@pytest.mark.parametrize(
    "clip",
    [lambda xs: gluon.utils.clip_global_norm(xs, 0.1), by_norm, lambda xs: [x.clip(-1, 1, out=x) for x in xs]],
    ids=["gluon's", "by norm", "by value"],
)
def test_clipping_scaled_gradients_is_refused_and_the_way_out_works(master, clip):
    (net, trainer), (plain, clipping) = build(master), build(master)
    backward(net, trainer)
    with pytest.raises(mpcore.ConfigError, match=r"loss scale.*clip_norm.*gradients\(\)"):  # noqa: PT012
        clip([p.grad() for p in net.collect_params().values() if p.grad_req != "null"])
        trainer.step(1)
    assert_same(trainer.masters(), clipping.masters())
    for run in ((net, trainer), (plain, clipping)):
        backward(*run)
        clip(list(run[1].gradients().values()))
        run[1].step(1)
    assert_same(trainer.masters(), clipping.masters())


def test_so_is_clipping_whose_norm_overflows_but_not_dropping_a_batch():
    net = nn.Dense(1, in_units=1)
    net.initialize()
    trainer = mp.wrap(net, trainer_for(net), precision=policy("copy", 1024), fused=False)
    with autograd.record():
        trainer.scale(net(nd.ones((1, 1)))).backward()
    arrays = [p.grad() for p in net.collect_params().values()]
    norm = sum((array**2).sum() for array in arrays).sqrt().asscalar()
    for array in arrays:
        array[:] *= 0.1 / norm
    with pytest.raises(mpcore.ConfigError, match="clipped by hand"):
        trainer.step(1)
    net.collect_params().zero_grad()
    trainer.step(1)


def test_a_healthy_run_may_log_mask_and_divide_and_is_quiet():
    net, trainer = build()
    weight = net[0].weight
    with warnings.catch_warnings(action="error", category=UserWarning):
        weight.set_data(weight.data() * 0.01)
        for _ in range(3):
            before = weight.data().copy()
            backward(net, trainer)
            assert weight.grad().asnumpy().any()
            weight.grad()[0] = 0
            net[2].weight.grad()[:] /= 3
            trainer.step(1)
            assert (weight.data() - before).asnumpy().any()
            weight.set_data(weight.data().clip(-0.1, 0.1) * (before != 0))
    assert trainer.stats.steps == 3


def test_a_decay_in_place_reaches_the_master():
    net, trainer = train(*build())
    expected = trainer.masters()["0.weight"]
    with warnings.catch_warnings(action="error", category=UserWarning):
        for _ in range(20):
            net[0].weight.data()[:] *= 1 - 1e-4
            expected *= 1 - 1e-4
    np.testing.assert_array_equal(trainer.masters()["0.weight"].asnumpy(), expected.asnumpy())
    np.testing.assert_array_equal(net[0].weight.data().asnumpy(), expected.astype("float16").asnumpy())


SMALL_STEPS = {
    "a decay": lambda fast, slow: fast.set_data(fast.data() * (1 - 1e-4)),
    "a decay in place": lambda fast, slow: fast.data().__imul__(1 - 1e-4),
    "a nudge": lambda fast, slow: fast.set_data(fast.data() + 1e-5 * nd.ones_like(fast.data())),
    "an average": lambda fast, slow: slow.set_data(0.999 * slow.data() + 0.001 * fast.data()),
    "a lerp": lambda fast, slow: slow.data().__iadd__(0.001 * (fast.data() - slow.data())),
}


@pytest.mark.parametrize("kind", SMALL_STEPS)
def test_a_small_step_in_fp16_is_told_once(kind):
    net, trainer = build("stochastic" if kind == "a decay in place" else "copy")
    slow = copy.deepcopy(net)
    with pytest.warns(UserWarning, match="fp16.*average=.*as_fp32") as caught:  # noqa: PT031
        for _ in range(3):
            train(net, trainer, 1)
            SMALL_STEPS[kind](net[0].weight, slow[0].weight)
    assert [each.filename for each in caught if each.category is UserWarning] == [__file__]
