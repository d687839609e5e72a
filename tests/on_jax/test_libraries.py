"""The wrapped transformation inside the libraries that hold one."""

import pickle

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import mpcore.jax as mp
from mpcore import rules
from tests.contract import fixed
from tests.on_jax import bits, stepper, tree, types

X = np.eye(2, dtype=np.float16)
TX = mp.wrap(mp.from_rule(rules.sgd(lr=1e-4, momentum=0.5)), precision=fixed(8))
MOVED = -1e-4 * (1 + 1.5)  # Two steps with gradients of 1. It is lost on 16-bit weights near 1.


def assert_moved(before, after):
    assert before.keys() == after.keys()
    for name in before:
        np.testing.assert_allclose(after[name] - before[name], MOVED * (2 if "bias" in name else 1), rtol=2e-3)


def test_a_train_state_with_partitioned_parameters(path):
    model = nn.Dense(3, kernel_init=nn.with_partitioning(nn.initializers.ones, (None, "model")))
    run = TrainState.create(apply_fn=model.apply, params=mp.cast(model.init(jax.random.key(0), X), "fp16"), tx=TX)

    @jax.jit
    def step(run):
        grads = jax.grad(lambda p: mp.scale(run.apply_fn(p, X).sum(), run.opt_state))(run.params)
        return run.apply_gradients(grads=grads)

    after = step(step(run))
    mp.save(path, after.params, after.opt_state)
    params, state, _ = mp.load(path, run.params, run.opt_state)
    assert list(mp.masters(params, state)) == ["bias", "kernel"]
    assert_moved(mp.masters(run.params, run.opt_state), mp.masters(params, state))
    assert nn.get_partition_spec(state).masters["params"]["kernel"] == jax.P(None, "model")


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.float32])
def test_an_nnx_optimizer(dtype, path):
    def build(seed):
        model = nnx.Sequential(nnx.Linear(2, 3, param_dtype=dtype, rngs=nnx.Rngs(seed)))
        return model, nnx.Optimizer(model, TX, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: mp.scale(mp.cast(m, "fp16")(X).sum(), optimizer.opt_state))(model))

    model, optimizer = build(0)
    before = dict(mp.masters(nnx.state(model, nnx.Param), optimizer.opt_state))
    step(model, optimizer)
    mp.save(path, nnx.state(model, nnx.Param), optimizer.opt_state)
    model, optimizer = build(1)
    params, optimizer.opt_state, _ = mp.load(path, nnx.state(model, nnx.Param), optimizer.opt_state)
    nnx.update(model, params)
    step(model, optimizer)
    assert (list(before), mp.stats(optimizer.opt_state).steps) == (["layers.0.bias", "layers.0.kernel"], 2)
    assert_moved(before, mp.masters(nnx.state(model, nnx.Param), optimizer.opt_state))


def test_a_tied_nnx_weight_has_one_master():
    first, second = (nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0)) for _ in range(2))
    second.kernel = first.kernel
    model = mp.cast(nnx.Sequential(first, second), "fp16")
    optimizer = nnx.Optimizer(model, mp.wrap(optax.sgd(0.1), precision=fixed(1024)), wrt=nnx.Param)
    start = float(model.layers[0].kernel[0, 0])

    def loss(model):
        return mp.scale(model.layers[0].kernel[0, 0] + 2 * model.layers[1].kernel[0, 0], optimizer.opt_state)

    optimizer.update(model, nnx.grad(loss)(model))
    (master,) = mp.masters(nnx.state(model, nnx.Param), optimizer.opt_state).values()
    assert master.item() == pytest.approx(start - 0.3)


def test_a_cast_nnx_model_moves_the_originals_statistics_and_random_keys():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(64, momentum=0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    forward = nnx.jit(lambda model: mp.cast(model, "fp16")(jnp.array([[0] * 64, [2] * 64], jnp.float16)))
    first, second = forward(model), forward(model)
    assert (first.dtype, model.layers[0].mean.dtype, model.layers[0].mean[0]) == (jnp.float16, jnp.float32, 0.75)
    assert (first != second).any()
    assert model.layers[0].dtype is mp.cast(mp.cast(model, "fp16"), "fp32").layers[0].dtype is None


@pytest.mark.parametrize("kept", [eqx.is_array, eqx.is_inexact_array])
@pytest.mark.parametrize(
    "tx", [mp.wrap(optax.sgd(1.0, 0.5), precision="fp32"), mp.from_rule(rules.sgd(lr=1.0, momentum=0.5))]
)
def test_an_equinox_model_with_an_integer_array(tx, kept, path):
    class Model(eqx.Module):
        w: jax.Array
        count: jax.Array

    model = Model(jnp.float32(3), jnp.int32(7))
    updates, state = tx.update(eqx.filter_grad(lambda m: m.w)(model), tx.init(eqx.filter(model, kept)), model)
    mp.save(path, eqx.apply_updates(model, updates), state)
    model, loaded, _ = mp.load(path, model, tx.init(eqx.filter(model, kept)))
    assert (model.w, model.count, bits(loaded)) == (2, 7, bits(state))


def test_a_whole_equinox_model(path):
    def build(seed):
        layers = [eqx.nn.Linear(2, 3, key=jax.random.key(seed)), eqx.nn.Dropout(0.0), eqx.nn.Lambda(jnp.positive)]
        model = mp.cast(eqx.nn.Sequential(layers), "fp16")
        return model, TX.init(eqx.filter(model, eqx.is_inexact_array))

    @eqx.filter_jit(donate="all")
    def step(model, state):
        grads = eqx.filter_grad(lambda m: mp.scale(jax.vmap(m)(X).sum(), state))(model)
        updates, state = TX.update(grads, state, model)
        return eqx.apply_updates(model, updates), state

    model, state = build(0)
    before = {name: np.array(x) for name, x in mp.masters(model, state).items()}
    model, state = step(model, state)
    with pytest.warns(UserWarning, match="cast its result back"):
        mp.save(path, model, state)
    model, state = step(*mp.load(path, *build(1))[:2])
    assert_moved(before, mp.masters(mp.cast(model, "fp16"), state))


def test_the_state_survives_orbax_and_pickle(tmp_path):
    tx = mp.wrap(optax.chain(optax.adam(0.1), mp.from_rule(rules.lion())), precision=fixed(8), accumulate=2)
    params = {"half": tree(0, dtype="float16"), "full": tree(1)}
    step, run = jax.jit(stepper(tx)), (params, tx.init(params))
    for _ in range(3):
        run = step(*run, params)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", run)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", (params, tx.init(params)))
    for each in (restored, pickle.loads(pickle.dumps(run))):
        assert (bits(each), types(each), mp.stats(each[1])) == (bits(run), types(run), mp.stats(run[1]))
