"""Gluon's own layers under a policy, plain and hybridized."""

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import mpcore
import mpcore.mxnet as mp
from tests.on_mxnet.driver import MASTERS, policy, trainer_for


class RMSNorm(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.gain = self.params.get("gain", shape=(1, 6), init="ones")

    def hybrid_forward(self, F, x, gain):
        return F.broadcast_mul(F.broadcast_div(x, F.sqrt(F.mean(x * x, axis=1, keepdims=True))), gain)


def sequential(*layers):
    net = nn.HybridSequential()
    net.add(*layers)
    return net


NETS = {
    "conv": lambda: [nn.Conv2D(4, 3), nn.BatchNorm(), nn.Conv2DTranspose(4, 2), nn.InstanceNorm(), nn.Dense(3)],
    "norms": lambda: [nn.GroupNorm(2), nn.Dense(6), nn.LayerNorm(), nn.PReLU(), RMSNorm(), nn.Dense(3)],
    "recurrent": lambda: [nn.HybridLambda(lambda F, x: F.reshape(x, (0, 0, -1))), gluon.rnn.LSTM(4), nn.Dense(3)],
}
X = np.random.default_rng(0).standard_normal((4, 2, 5, 5))


def build(kind, *, hybridize=False, deferred=False):
    mx.random.seed(0)
    net = sequential(*NETS[kind]())
    net.initialize(mx.init.Xavier())
    net.hybridize(hybridize)
    if not deferred:
        net(nd.array(X))
    return net


def step(net, trainer):
    with autograd.record():
        loss = (net(nd.array(X)).astype("float32") - 1).square().mean()
        scaled = trainer.scale(loss) if hasattr(trainer, "scale") else loss
    scaled.backward()
    trainer.step(1)
    return loss.asscalar()


@pytest.mark.parametrize("hybridize", [False, True], ids=["imperative", "hybridized"])
@pytest.mark.parametrize("kind", NETS)
@pytest.mark.parametrize("master", MASTERS)
def test_a_net_trains_as_it_does_in_fp32(master, kind, hybridize):
    plain, net = (build(kind, hybridize=hybridize) for _ in range(2))
    trainers = trainer_for(plain, lr=0.02), mp.wrap(net, trainer_for(net, lr=0.02), precision=policy(master, 128))
    for _ in range(4):  # The inference pass lets oneDNN reorder weights in place.
        assert step(net, trainers[1]) == pytest.approx(step(plain, trainers[0]), rel=1e-2)
        assert net(nd.array(X)).dtype is np.float32
    for name, parameter in net._collect_params_with_prefix().items():
        is_kept = type(net[int(name[0])]).__name__.endswith(("Norm", "PReLU"))
        assert parameter.data().dtype is (np.float32 if is_kept or master == "param" else np.float16), name


def test_weights_that_onednn_reordered_are_updated_in_their_own_order():
    plain, net = (sequential(nn.Conv2D(16, 3, in_channels=2), nn.Conv2D(16, 2, in_channels=16)) for _ in range(2))
    for each in (plain, net):
        mx.random.seed(0)
        each.initialize()
    trainers = trainer_for(plain, lr=0.1), mp.wrap(net, trainer_for(net, lr=0.1), precision="fp32", fused=True)
    for _ in range(3):
        for each, trainer in zip((plain, net), trainers, strict=True):
            with autograd.record():
                loss = each(nd.array(X)).square().mean()
            loss.backward()
            each(nd.array(X)).wait_to_read()
            trainer.step(1)
    np.testing.assert_allclose(net[1].weight.data().asnumpy(), plain[1].weight.data().asnumpy(), atol=1e-6)


@pytest.mark.parametrize("through", ["load", "states-first", "states-last"])
@pytest.mark.parametrize("master", MASTERS)
def test_a_run_resumes_before_its_shapes_are_known(master, through, path, tmp_path):
    nets = [build("conv", hybridize=True, deferred=True) for _ in range(2)]
    first, second = (
        mp.wrap(net, gluon.Trainer(net.collect_params(), "adam"), precision=policy(master)) for net in nets
    )
    with pytest.raises(mpcore.ConfigError, match="has no values yet"):
        first.save_states(path)
    step(nets[0], first)
    first.save_states(path)
    nets[0].save_parameters(params := str(tmp_path / "params"))
    loads = [lambda: second.load_states(path), lambda: nets[1].load_parameters(params)]
    for load in {"load": [lambda: mp.load(path, nets[1], second)], "states-first": loads}.get(through, loads[::-1]):
        load()
    for net, trainer, name in zip(nets, (first, second), "ab", strict=True):
        step(net, trainer)
        mp.save(tmp_path / name, net, trainer)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.parametrize("master", MASTERS)
def test_states_that_the_first_batch_contradicts_are_refused(master, path):
    nets = [nn.Dense(2, in_units=3), nn.Dense(2)]
    for net in nets:
        net.initialize()
    first, second = (mp.wrap(net, trainer_for(net), precision=policy(master)) for net in nets)
    first.save_states(path)
    second.load_states(path)
    with pytest.raises(mpcore.CheckpointError, match=r"shape \(2, 50\).* have \(2, 3\)"):
        step(nets[1], second)


def test_fp32_values_loaded_after_wrapping_reach_the_masters(tmp_path):
    source, net = nn.Dense(1, in_units=1, use_bias=False), nn.Dense(1, in_units=1, use_bias=False)
    source.initialize(mx.init.Constant(1.0001))
    source.save_parameters(params := str(tmp_path / "params"))
    net.initialize()
    trainer = mp.wrap(net, trainer_for(net), precision=policy("copy"))
    net.load_parameters(params)
    assert (trainer.masters()["weight"].asscalar(), net.weight.data().dtype) == (np.float32(1.0001), np.float16)
    net.weight.set_data(nd.ones((1, 1)))  # Only the rounded master, upcast.
    assert trainer.masters()["weight"].asscalar() == np.float32(1.0001)
    net.weight.set_data(nd.array([[2.0001]]))
    assert trainer.masters()["weight"].asscalar() == np.float32(2.0001)


@pytest.mark.parametrize("master", MASTERS)
def test_tied_weights_have_one_master_and_indices_stay_exact(master, path):
    embedding = nn.Embedding(30002, 1)
    net = sequential(embedding, nn.Dense(30002, in_units=1, use_bias=False, params=embedding.params))
    net.initialize(mx.init.One())
    trainer = mp.wrap(net, trainer_for(net, lr=0.1), precision=policy(master, 1024))
    with autograd.record():
        loss = trainer.scale(net(nd.array([30001]))[0, 30001])
    loss.backward()
    trainer.step(1)
    assert list(trainer.masters()) == ["0.weight"]
    assert trainer.masters()["0.weight"][30000:, 0].asnumpy() == pytest.approx([1, 0.8])
    mp.save(path, net, trainer)
    mp.load(path, net, trainer)
    assert net[0].weight is net[1].weight


@pytest.mark.parametrize("hybridize", [False, True], ids=["imperative", "hybridized"])
def test_cast_keeps_what_it_must_and_can_be_undone(hybridize):
    net = build("conv", hybridize=hybridize)
    positions = net.params.get_constant("positions", [2049.0])
    positions.initialize()
    expected = net(nd.array(X)).asnumpy()
    assert mp.cast(net, mpcore.Policy("fp16", keep_fp32=["4"])) is net
    assert [p.data().dtype for p in (net[0].weight, net[4].weight, positions)] == [np.float16, *[np.float32] * 2]
    for _ in range(2):
        found = net(nd.array(X)).asnumpy()
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, expected, atol=2e-2)
        mp.cast(net, "fp32")
    assert "hybrid_forward" not in vars(net[0])


@pytest.mark.parametrize("hybridize", [False, True], ids=["imperative", "hybridized"])
@pytest.mark.parametrize("master", MASTERS)
def test_gluons_own_cast_takes_a_wrapped_net_back_to_fp32(master, hybridize):
    net = build("norms", hybridize=hybridize)
    expected = net(nd.array(X)).asnumpy()
    trainer = mp.wrap(net, trainer_for(net), precision=policy(master))
    assert not np.array_equal(net(nd.array(X)).asnumpy(), expected)
    before = trainer.masters()["1.weight"].asnumpy()
    net.cast("float32")
    np.testing.assert_array_equal(net(nd.array(X)).asnumpy(), expected)
    np.testing.assert_array_equal(trainer.masters()["1.weight"].asnumpy(), before)


@pytest.mark.parametrize("how", ["cast", "wrap"])
def test_an_exported_net_keeps_its_casts(how, tmp_path):
    net = sequential(nn.Embedding(4, 2), nn.BatchNorm(), nn.LayerNorm(), nn.Dense(3))
    net.initialize()
    net.hybridize()
    mp.cast(net, "fp16") if how == "cast" else mp.wrap(net, trainer_for(net), precision="fp16")
    expected = net(indices := nd.array([[0, 1], [2, 3]])).asnumpy()
    net.export(prefix := str(tmp_path / "net"))
    imported = gluon.SymbolBlock.imports(f"{prefix}-symbol.json", ["data"], f"{prefix}-0000.params")
    np.testing.assert_array_equal(imported(indices).asnumpy(), expected)


@pytest.mark.parametrize("master", MASTERS)
def test_an_imported_graph_trains_and_resumes(master, tmp_path, path):
    net, indices = sequential(nn.Embedding(4, 2), nn.BatchNorm(), nn.Dense(2)), nd.array([[0, 1], [2, 3]])
    net.initialize()
    net.hybridize()
    net(indices)
    net.export(prefix := str(tmp_path / "net"))
    nets = [gluon.SymbolBlock.imports(f"{prefix}-symbol.json", ["data"], f"{prefix}-0000.params") for _ in range(2)]
    first, second = (mp.wrap(each, trainer_for(each, "adam"), precision=policy(master)) for each in nets)
    with autograd.record():
        loss = first.scale(nets[0](indices))
    loss.backward()
    first.step(1)
    mp.save(path, nets[0], first)
    mp.load(path, nets[1], second)
    assert (second.stats.steps, nets[1](indices).dtype) == (1, np.float32)
    np.testing.assert_array_equal(nets[1](indices).asnumpy(), nets[0](indices).asnumpy())


def test_a_deferred_parameter_starts_from_its_fp32_value():
    net = nn.Dense(1, use_bias=False)
    net.initialize(mx.init.Constant(1.0001))
    trainer = mp.wrap(net, trainer_for(net, lr=0.0), precision=policy("copy"))
    step(net, trainer)
    assert (trainer.masters()["weight"].asnumpy() == np.float32(1.0001)).all()
    assert net.weight.data().dtype is np.float16


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("master", MASTERS)
def test_numpy_semantics_train_accumulate_and_resume(master, fused, path):
    @mx.use_np
    def run():
        net = sequential(nn.Dense(4), nn.LayerNorm(), nn.Dense(1))
        net.initialize()
        net.collect_params().setattr("grad_req", "add")
        trainer = mp.wrap(net, trainer_for(net, lr=0.25), precision=policy(master), fused=fused)
        for _ in range(2):
            with autograd.record():
                loss = trainer.scale(net(mx.np.ones((1, 3))).sum())
            loss.backward()
        trainer.step(1)
        mp.save(path, net, trainer)
        mp.load(path, net, trainer)
        assert net[2].bias.data().asnumpy() == -0.5

    run()


@pytest.mark.parametrize("hybridize", [False, True], ids=["imperative", "hybridized"])
@pytest.mark.parametrize("master", MASTERS)
def test_a_head_trains_on_a_users_frozen_fp32_block(master, hybridize):
    class Gain(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.gain = self.params.get("gain", shape=(1, 6), init="ones")

        def hybrid_forward(self, F, x, gain):
            return F.broadcast_mul(x, gain)

    net = sequential(nn.Dense(6), Gain(), nn.Dense(3))
    net.initialize()
    net.hybridize(hybridize)
    expected = (net(nd.array(X)) - 1).square().mean().asscalar()
    assert step(net, mp.wrap(net, trainer_for(net[2]), precision=policy(master))) == pytest.approx(expected, rel=1e-2)
    assert net[1].gain.data().dtype is np.float32
