"""Inside `as_fp32` a net is a plain fp32 one, and after it the run goes on as if nothing had happened."""

import copy
import pickle

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd

import mpcore
import mpcore.mxnet as mp
from mpcore.mxnet import _memory
from tests.on_mxnet.driver import MASTERS, policy, trainer_for
from tests.on_mxnet.test_averages import ALL_MASTERS, X, assert_same, backward, build, train, values
from tests.on_mxnet.test_forward import sequential

EITHER = pytest.mark.parametrize("average", [False, True], ids=["masters", "averages"])


def shown(trainer, average):
    return trainer.averages() if average else trainer.masters()


@ALL_MASTERS
@EITHER
def test_code_for_an_fp32_net_works_and_the_run_goes_on_unchanged(master, average, tmp_path):
    contexts = [mx.cpu(k) for k in range(3)]
    (net, trainer), other = (train(*build(master, average=0.9, hybridize=True, contexts=contexts)) for _ in range(2))
    backward(net, trainer), backward(*other)
    plain, x, prefix = build(None, hybridize=True)[0], nd.array(X), str(tmp_path / "net")
    with trainer.as_fp32(average=average):
        net.export(prefix)
        net.save_parameters(f"{prefix}.params")
        pickled = pickle.dumps(net)
        with autograd.record(train_mode=False):
            loss = trainer.scale((output := net(x)).sum())
        loss.backward()
        gradient = net[0].weight.grad(contexts[0])
    plain.load_parameters(f"{prefix}.params")
    named = plain._collect_params_with_prefix()
    assert_same({name: named[name].data() for name in trainer.masters()}, shown(trainer, average))
    with autograd.record(train_mode=False):
        plain(x).sum().backward()
    np.testing.assert_array_equal(gradient.asnumpy(), plain[0].weight.grad().asnumpy())
    assert b"mpcore" not in pickled
    assert "float16" not in (tmp_path / "net-symbol.json").read_text()
    imported = gluon.SymbolBlock.imports(f"{prefix}-symbol.json", ["data"], f"{prefix}-0000.params")
    for each in (plain, imported, pickle.loads(pickled)):
        np.testing.assert_allclose(each(x).asnumpy(), output.asnumpy(), atol=1e-6)
    for run in ((net, trainer), other):
        run[1].step(1)
        train(*run)
    assert_same(trainer.masters(), other[1].masters())
    assert_same(trainer.averages(), other[1].averages())


@pytest.mark.parametrize("master", MASTERS)
@EITHER
def test_it_copies_no_weight(master, average):
    net, trainer = train(*build(master, average=0.9))
    inner = trainer.mpcore_engine.inner
    held = inner.averages.arrays[0] if average else (inner.weights[0].masters or net[0].weight.list_data())[0]
    with trainer.as_fp32(average=average):
        assert _memory.addresses([net[0].weight.data()]) == _memory.addresses([held])


@pytest.mark.parametrize("master", MASTERS)
@EITHER
@pytest.mark.parametrize(("steps", "how"), [(1, "in place"), (0, "set_data"), (1, "initialize")])
def test_an_edit_too_small_for_16_bits_counts(master, average, steps, how):
    net, trainer = train(*build(master, average=0.9), steps)
    masters, weight = values(trainer.masters()), net[0].weight
    with trainer.as_fp32(average=average):
        expected = weight.data() * (1 + 1e-6) + (how == "set_data")
        if how == "in place":
            weight.data()[:] *= 1 + 1e-6
        elif how == "set_data":
            weight.set_data(expected)
        else:
            weight.initialize(mx.init.Constant(expected), force_reinit=True)
    np.testing.assert_array_equal(shown(trainer, average)["0.weight"].asnumpy(), expected.asnumpy())
    assert np.array_equal(trainer.masters()["0.weight"].asnumpy(), masters["0.weight"]) == average
    np.testing.assert_array_equal(weight.data().asnumpy(), trainer.masters()["0.weight"].astype(weight.dtype).asnumpy())
    train(net, trainer)


def test_without_a_master_a_small_edit_counts_on_average():
    net = gluon.nn.Dense(100, in_units=100)
    net.initialize(mx.init.One())
    trainer = mp.wrap(net, trainer_for(net), precision=policy("stochastic"))
    with trainer.as_fp32():
        net.weight.data()[:] *= 1 - 1e-4
    assert 1 - trainer.masters()["weight"].asnumpy().mean(dtype=np.float64) == pytest.approx(1e-4, rel=0.1)


@ALL_MASTERS
def test_shapes_a_freeze_a_move_and_a_new_graph_from_inside_count(master, tmp_path):
    (net, trainer), other = build(master, deferred=True), build(master)
    with trainer.as_fp32():
        mx.random.seed(0)
        assert net(nd.array(X)).dtype is net[0].weight.data().dtype is np.float32
    assert_same(trainer.masters(), other[1].masters())
    train(net, trainer), train(*other)
    with trainer.as_fp32():
        net.hybridize()
        net[2].bias.grad_req = other[0][2].bias.grad_req = "null"
        net.collect_params().reset_ctx(mx.cpu(1))
        net(nd.array(X, mx.cpu(1)))
    net.export(str(tmp_path / "net"))
    assert "float16" in (tmp_path / "net-symbol.json").read_text()
    assert_same(train(net, trainer)[1].masters(), train(*other)[1].masters())


def test_a_stock_average_follows_as_ours_does():
    net, trainer = build(average=0.999)
    with trainer.as_fp32():
        slow = copy.deepcopy(net)[0].weight
    for _ in range(5):
        train(net, trainer, 1)
        with trainer.as_fp32():
            slow.set_data(0.999 * slow.data() + 0.001 * net[0].weight.data())
    np.testing.assert_allclose(slow.data().asnumpy(), trainer.averages()["0.weight"].asnumpy(), rtol=1e-6)


@ALL_MASTERS
@EITHER
def test_a_save_inside_is_of_the_true_run(master, average, tmp_path):
    net, trainer = train(*build(master, average=0.9))
    mp.save(tmp_path / "outside", net, trainer)
    with trainer.as_fp32(average=average):
        mp.save(tmp_path / "inside", net, trainer)
    inside, outside = (mpcore.Checkpoint.read(tmp_path / name) for name in ("inside", "outside"))
    np.testing.assert_equal(*([dict(file.weights), dict(file.averages)] for file in (inside, outside)))


@ALL_MASTERS
def test_what_would_train_is_refused_and_the_exception_restores_the_net(master, path):
    (net, trainer), other = (train(*build(master, average=0.9)) for _ in range(2))
    trainer.save_states(path)
    backward(net, trainer), backward(*other)
    for call in (
        lambda: trainer.step(1),
        lambda: trainer.update(1),
        trainer.allreduce_grads,
        trainer.gradients,
        lambda: trainer.load_states(path),
        lambda: mp.load(path, net, trainer),
        lambda: mp.wrap(net, trainer_for(net), precision="fp16"),
        lambda: mp.cast(net, "fp16"),
        lambda: pickle.dumps(trainer),
        lambda: trainer.as_fp32(average=True).__enter__(),
    ):
        with pytest.raises(mpcore.ConfigError, match="inside as_fp32"), trainer.as_fp32(), trainer.as_fp32():
            call()
    trainer.step(1), other[1].step(1)
    assert_same(train(net, trainer)[1].masters(), train(*other)[1].masters())


def test_another_trainers_part_and_a_part_that_came_in_fp16_are_fp32_inside():
    net = build(None)[0]
    net[0].cast("float16")
    first, second = (mp.wrap(net, trainer_for(part), precision=policy("copy")) for part in (net[1], net[2]))
    with first.as_fp32():
        assert {p.data().dtype for p in net.collect_params().values()} == {np.float32}
        with pytest.raises(mpcore.ConfigError, match="inside as_fp32"):
            second.step(1)
    assert net[0].weight.data().dtype is net[2].weight.data().dtype is np.float16
    assert not net[0].weight._mpcore.masters


def test_an_imported_graph_shows_its_masters(tmp_path):
    build(None, hybridize=True)[0].export(prefix := str(tmp_path / "net"))
    net, plain = (gluon.SymbolBlock.imports(f"{prefix}-symbol.json", "data", f"{prefix}-0000.params") for _ in range(2))
    trainer = mp.wrap(net, trainer_for(net), precision=policy("copy"))
    rounded = net(x := nd.array(X)).asnumpy()
    with trainer.as_fp32():
        net.export(prefix)
        exported = gluon.SymbolBlock.imports(f"{prefix}-symbol.json", "data", f"{prefix}-0000.params")
        np.testing.assert_equal([net(x).asnumpy(), exported(x).asnumpy()], [plain(x).asnumpy()] * 2)
    np.testing.assert_array_equal(net(x).asnumpy(), rounded)
    assert not np.array_equal(rounded, plain(x).asnumpy())


@EITHER
def test_numpy_semantics(average):
    @mx.use_np
    def run():
        net = gluon.nn.Dense(2, in_units=3)
        net.initialize()
        net.hybridize()
        trainer = mp.wrap(net, trainer_for(net), precision=policy("copy"), average=0.5, fused=False)
        with autograd.record():
            trainer.scale(net(mx.np.array(X)).sum()).backward()
        trainer.step(1)
        with trainer.as_fp32(average=average):
            found = net(mx.np.array(X)).asnumpy()
        named = values(shown(trainer, average))
        np.testing.assert_allclose(found, X @ named["weight"].T + named["bias"], atol=1e-6)

    run()


@ALL_MASTERS
@EITHER
@pytest.mark.parametrize("dtypes", [["float16"], ["float16", "float32"]], ids=["left", "undone"])
def test_a_cast_for_an_export_loses_no_bit(master, average, dtypes):
    (net, trainer), other = (train(*build(master, average=0.9)) for _ in range(2))
    with trainer.as_fp32(average=average):
        for dtype in dtypes:
            net.cast(dtype)
    assert_same(train(net, trainer)[1].masters(), train(*other)[1].masters())
    assert_same(trainer.averages(), other[1].averages())


def test_averages_that_wait_for_their_shapes_are_not_passed_over(path):
    train(*build(average=0.9))[1].save_states(path)
    net, trainer = build(average=0.9, deferred=True)
    trainer.load_states(path)
    with pytest.raises(mpcore.ConfigError, match="Load the parameters first"), trainer.as_fp32(average=True):
        pass
    train(net, trainer)


def test_a_recurrent_layer_makes_fp32_states_inside_whatever_it_was_cast_to():
    net = sequential(gluon.rnn.GRU(2, input_size=3))
    net.initialize()
    net.hybridize()
    net.cast("float16")
    trainer = mp.wrap(net, trainer_for(net), precision=policy("copy"))
    with trainer.as_fp32():
        assert net(nd.array(X[None])).asnumpy().dtype == np.float32
        net.cast("float64")
    assert net[0].begin_state(1)[0].dtype == np.float16
