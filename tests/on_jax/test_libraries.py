"""The wrapped transformation inside the libraries that hold one."""

import pickle
from functools import partial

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
from tests.on_jax import bits, quickly, stepper, tree, types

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


def test_a_whole_nnx_model_and_the_optimizer_of_its_adapters(path):
    def build(value):
        full, rngs = nn.initializers.constant(value), nnx.Rngs(value)
        first = nnx.LoRALinear(2, 2, lora_rank=1, kernel_init=full, a_initializer=full, rngs=rngs)
        model = nnx.Sequential(first, nnx.Linear(2, 2, kernel_init=full, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        model.layers[1].kernel = first.kernel
        model = mp.cast(model, "bf16")
        return model, nnx.Optimizer(model, tx, wrt=nnx.LoRAParam)

    tx = mp.wrap(optax.adam(0.1), precision="bf16", accumulate=2, average=0.5)
    step = nnx.jit(lambda m, opt: opt.update(m, mp.value_and_grad(lambda m: m(X).sum(), opt.opt_state)(m)[1]))
    run, fresh = build(1), build(2)
    for _ in range(3):
        step(*run)
    mp.save(path, *run)
    model, optimizer, _ = mp.load(path, *fresh)
    assert (optimizer.step[...], fresh[1].step[...]) == (3, 0)
    for each in (run, (model, optimizer)):
        step(*each)
    assert bits((model, optimizer)) == bits(run)
    averaged = mp.averages(model, optimizer.opt_state)
    assert averaged.layers[0].kernel is averaged.layers[1].kernel
    assert bits(nnx.state(averaged, nnx.LoRAParam)) == bits(optimizer.opt_state.averages)


@pytest.mark.filterwarnings("ignore:The Fp8DotGeneralOp is deprecated")
@pytest.mark.parametrize("layer", [nn.Fp8DirectDotGeneralOp, nn.Fp8DotGeneralOp])
def test_fp8_ranges_are_overwritten_as_in_plain_flax_and_wait_on_a_skip(layer):
    model = nn.Dense(3, kernel_init=nn.initializers.ones, dot_general_cls=partial(layer, amax_history_length=3))
    variables, ranges = quickly(model.init)(jax.random.key(0), X), "_overwrite_with_gradient"
    tx = mp.wrap(optax.sgd(0.125), precision="fp16", clip_norm=1.0)
    plain = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.125))

    def loss(variables, x):
        return model.apply(variables, x).sum() / 4

    @quickly
    def step(run, by_hand, x):
        run = run.apply_gradients(grads=mp.value_and_grad(loss, run.opt_state)(run.params, x)[1])
        updates, state = tx.update(mp.value_and_grad(loss, by_hand[1])(by_hand[0], x)[1], by_hand[1], by_hand[0])
        return run, (optax.apply_updates(by_hand[0], updates), state)

    run, expected = (TrainState.create(apply_fn=None, params=variables, tx=each) for each in (tx, plain))
    by_hand = variables, tx.init(variables)
    reference = quickly(lambda run, x: run.apply_gradients(grads=jax.grad(loss)(run.params, x)))
    for size in (1, np.inf, 1, np.nan, 0.5):
        run, by_hand = step(run, by_hand, x := np.full((2, 2), size, np.float32))
        expected = reference(expected, x) if np.isfinite(size) else expected
        for found, slack in ((run.params, 0), (by_hand[0], 2**-24)):  # An update is added to a first value of 1.
            jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-3, atol=slack), found, expected.params)
    assert mp.stats(run.opt_state).skips == mp.stats(by_hand[1]).skips == 2
    for same in (mp.cast(run.params, "fp16"), mp.unscale(run.params, run.opt_state)):
        assert bits(same[ranges]) == bits(run.params[ranges])


def test_fp8_ranges_move_behind_a_mask_whatever_the_frozen_gradients():
    model = nn.Dense(3, kernel_init=nn.initializers.ones, dot_general_cls=nn.Fp8DirectDotGeneralOp)
    variables, ranges = quickly(model.init)(jax.random.key(0), X), "_overwrite_with_gradient"
    frozen = {ranges: True, "params": {"kernel": False, "bias": True}}
    tx = mp.wrap(optax.selective_transform(optax.sgd(0.1), freeze_mask=frozen), precision="bf16")

    def loss(variables):
        return model.apply(variables, X).sum() + jnp.sqrt(variables["params"]["bias"]).sum()

    @quickly
    def step(variables, state):
        updates = tx.update(mp.value_and_grad(loss, state)(variables)[1], state, variables)[0]
        return optax.apply_updates(variables, updates), jax.grad(loss)(variables)

    found, expected = step(variables, tx.init(variables))
    assert bits(found[ranges]) == bits(expected[ranges]) != bits(variables[ranges])
