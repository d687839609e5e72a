"""Tiny models of Flax's and Equinox's own layers, whose gradients must be fp32's with every product in 16 bits."""

from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import mpcore
import mpcore.jax as mp
from tests.contract import fixed
from tests.on_jax import bits, gap, normal, products, products_of, quickly, state_for

TOKENS = np.random.default_rng(0).integers(0, 3, (8, 32))  # Each row of a table is read some 80 times.
IMAGES, SERIES, X = normal(4, 6, 6, 2), normal(2, 300, 4), normal(16, 4)
SMALL = 2.0**-18  # Without a loss scale, such gradients are zero in fp16.


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x += nn.MultiHeadAttention(2, name="attention")(nn.LayerNorm()(x), mask=nn.make_causal_mask(x[..., 0]))
        return x + nn.Dense(8)(nn.gelu(nn.Dense(16)(nn.RMSNorm()(x)))), None


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(3, 8)
        blocks = nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        return embed.attend(blocks(name="blocks")(embed(tokens), None)[0])


class UNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False)(nn.Conv(4, (3, 3), use_bias=False)(x))
        low = nn.GroupNorm(2)(nn.Conv(4, (3, 3), feature_group_count=2)(nn.avg_pool(nn.silu(x), (2, 2), (2, 2))))
        return nn.Einsum((4, 2), "bhwc,cd->bhwd")(x + nn.ConvTranspose(4, (2, 2), (2, 2))(low))


def drawn(shapes):
    """Weights without the cost of compiling the initialisers."""
    leaves, structure = jax.tree.flatten(shapes)
    values = [normal(*x.shape, seed=k) / 3 + (x.ndim == 1) / 2 for k, x in enumerate(leaves)]
    return jax.tree.unflatten(
        structure, [jax.device_put(x.astype(like.dtype)) for x, like in zip(values, leaves, strict=True)]
    )


def of_linen(model, x):
    variables = drawn(jax.eval_shape(model.init, jax.random.key(0), x))
    return variables["params"], lambda params: model.apply(variables | {"params": params}, x, mutable="batch_stats")[0]


def of_nnx():
    def build(rngs):
        cell = nnx.OptimizedLSTMCell(8, 8, rngs=rngs)
        attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        return nnx.List([nnx.Embed(3, 8, rngs=rngs), attention, nnx.LayerNorm(8, rngs=rngs), nnx.RNN(cell, rngs=False)])

    graph, params = nnx.split(nnx.eval_shape(lambda: build(nnx.Rngs(0))))

    def apply(params):
        embed, attention, norm, recurrent = nnx.merge(graph, params)
        zeros = jnp.zeros((8, 8))
        return recurrent(norm(embed(TOKENS) + attention(embed(TOKENS))), initial_carry=(zeros, zeros), rngs=nnx.Rngs(0))

    return drawn(params), apply


def of_equinox():
    def build(key):
        return eqx.nn.Embedding(3, 4, key=key), eqx.nn.GRUCell(4, 4, key=key), eqx.nn.Linear(4, 2, key=key)

    def apply(layers, tokens):
        embed, cell, head = layers
        return jax.lax.scan(lambda h, token: (cell(embed(token), h), head(h)), jnp.zeros(4), tokens)[1]

    return drawn(jax.eval_shape(build, jax.random.key(0))), lambda layers: jax.vmap(partial(apply, layers))(TOKENS)


MODELS = {
    "transformer": lambda: of_linen(Transformer(), TOKENS),
    "unet": lambda: of_linen(UNet(), IMAGES),
    "gru": lambda: of_linen(nn.RNN(nn.GRUCell(4)), SERIES),
    "nnx": of_nnx,
    "equinox": of_equinox,
}


@pytest.mark.parametrize("name", MODELS)
def test_gradients_are_those_of_fp32(name):
    params, apply = MODELS[name]()

    def loss(params):
        return SMALL * jnp.square(apply(params).astype("float32") + 1).mean()

    def mixed(params, state):
        value, grads = mp.value_and_grad(loss, state)(params)
        return value, mp.unscale(grads, state)

    value, expected = quickly(jax.value_and_grad(loss))(params)
    runs = [("float16", params, 0.002)]
    if name in ("unet", "gru"):
        runs.append(("bfloat16", params if name == "unet" else mp.cast(params, "bf16"), 0.02))
    for dtype, weights, tolerance in runs:
        policy = mpcore.Policy(dtype, loss_scale=2.0**24 if dtype == "float16" else None)
        step, state = quickly(mixed), state_for(weights, policy)
        found = step(weights, state)
        assert set(products_of(step.trace(weights, state).jaxpr)) == {dtype}
        assert float(found[0]) == pytest.approx(float(value), rel=tolerance, abs=0)
        assert gap(found[1], expected) < tolerance


@pytest.mark.parametrize(("name", "leaf"), [("transformer", "Embed_0"), ("gru", "cell.hn"), ("equinox", "0.weight")])
def test_cast_refuses_to_be_differentiated_through_an_embedding_or_a_recurrent_cell(name, leaf):
    params, apply = MODELS[name]()
    with pytest.raises(mpcore.ConfigError, match=rf"'{leaf}.* mp\.value_and_grad"):
        jax.eval_shape(jax.grad(lambda p: apply(mp.cast(p, "bf16")).astype("float32").sum()), params)


def test_keep_fp32_names_linens_modules_with_or_without_parameters_in_sight():
    class Scores(nn.Module):
        def __call__(self, x):
            return x @ x.T

    model = nn.Sequential([nn.Dense(4), nn.Sequential([Scores(), nn.Dense(4)]), nn.Dense(4)])
    params = drawn(jax.eval_shape(model.init, jax.random.key(0), X))
    mixed = mp.autocast(lambda x: model.apply(params, x), mpcore.Policy("bf16", keep_fp32=["layers_1"]))
    assert products(mixed, X) == ["bfloat16", "float32", "float32", "bfloat16"]


def test_a_cast_nnx_model_that_begins_with_an_embedding_computes_in_16_bits():
    model = nnx.eval_shape(
        lambda: nnx.Sequential(nnx.Embed(3, 4, rngs=nnx.Rngs(0)), nnx.Linear(4, 4, rngs=nnx.Rngs(0)))
    )
    assert products(lambda model: mp.cast(model, "bf16")(TOKENS), model) == ["bfloat16"]


def given(key, shape, dtype):
    return jnp.asarray(normal(*shape), dtype)


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(jax.random.key(0, impl="rbg"))
        self.before, self.after = (nnx.BatchNorm(4, momentum=0.5, rngs=rngs) for _ in range(2))
        self.linear, self.tied = (nnx.Linear(4, 4, kernel_init=given, rngs=rngs) for _ in range(2))
        self.tied.kernel, self.dropout = self.linear.kernel, nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        self.before(x)  # Its statistics stay finite on a batch that overflows later.
        return self.tied(self.dropout(self.after(self.linear(x))))


def squares(model, x):
    return jnp.square(model(x).astype("float32")).mean()


def test_an_nnx_model_moves_on_as_under_nnxs_own_grad():
    ours, theirs = Net(), Net()
    state = nnx.Optimizer(ours, mp.wrap(optax.sgd(0.1), precision=fixed(8)), wrt=nnx.Param).opt_state

    @nnx.jit
    def both(ours, theirs):
        value, grads = mp.value_and_grad(squares, state)(ours, X)
        found = value, mp.unscale(grads, state), mp.autocast(ours, "fp16")(X)
        return found, (*nnx.value_and_grad(squares)(theirs, X), theirs(X))

    for _ in range(2):
        found, expected = both(ours, theirs)
        assert jax.tree.structure(found) == jax.tree.structure(expected)
        assert gap(found, expected) < 0.005
    assert gap(nnx.state(ours, nnx.BatchStat), nnx.state(theirs, nnx.BatchStat)) < 0.002
    assert bits(nnx.state(ours, nnx.RngState)) == bits(nnx.state(theirs, nnx.RngState))


def test_an_nnx_model_is_differentiated_as_far_as_it_is_trained_and_may_gain_a_variable():
    model = nnx.LoRALinear(4, 4, lora_rank=2, kernel_init=given, a_initializer=given, rngs=nnx.Rngs(0))
    state = nnx.Optimizer(model, mp.wrap(optax.sgd(0.1), precision="bf16"), wrt=nnx.LoRAParam).opt_state

    def loss(model):
        model.seen = nnx.Intermediate(X[0] + model.bias[0])
        return squares(model, X)

    assert list(mp.value_and_grad(loss, state)(model)[1]) == ["lora"]
    assert jax.tree.leaves(model.seen)[0].tolist() == X[0].tolist()
    policy = mpcore.Policy("bf16", keep_fp32=["lora"])
    assert products(mp.autocast(model.__call__, policy), X) == ["bfloat16", "float32", "float32"]


def test_an_nnx_model_keeps_the_mode_that_a_loss_sets_and_must_be_an_argument_to_change():
    model = Net()
    with pytest.raises(mpcore.ConfigError, match="Pass the model as an argument"):
        mp.autocast(lambda x: model(x), "bf16")(X)
    mp.autocast(lambda model: model.eval(), "bf16")(model)
    assert model.dropout.deterministic is model.after.use_running_average is True


@pytest.mark.parametrize(
    "gradients",
    [
        lambda model, x, state: mp.value_and_grad(squares, state)(model, x)[1],
        lambda model, x, state: nnx.grad(lambda m: mp.scale(squares(*mp.cast((m, x), "fp16")), state))(model),
    ],
    ids=["value_and_grad", "cast"],
)
def test_an_overflow_stays_out_of_nnxs_batch_statistics(gradients):
    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, gradients(model, x, optimizer.opt_state))

    model = Net()
    optimizer = nnx.Optimizer(model, mp.wrap(optax.sgd(0.1), precision=fixed(8)), wrt=nnx.Param)
    step(model, optimizer, X)
    before = bits(nnx.state(model, nnx.BatchStat))
    step(model, optimizer, X * 1e6)
    assert (bits(nnx.state(model, nnx.BatchStat)), mp.stats(optimizer.opt_state).skips) == (before, 1)
    step(model, optimizer, X)
    assert bits(nnx.state(model, nnx.BatchStat)) != before


def linen_statistics():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.BatchNorm(use_running_average=False)(nn.Dense(4)(x)), None

    axes = {"variable_axes": {"params": 0, "batch_stats": 0}, "split_rngs": {"params": True}}
    model = nn.scan(nn.remat(Layer), length=2, **axes)()
    variables = drawn(jax.eval_shape(model.init, jax.random.key(0), X, None))

    def loss(params, x):
        (y, _), new = model.apply(variables | {"params": params}, x, None, mutable="batch_stats")
        return y.std(), (new["batch_stats"], y)

    return loss, variables["params"], variables["batch_stats"]


def equinox_statistics():
    layers = [eqx.nn.Linear(4, 4, key=jax.random.key(0)), eqx.nn.BatchNorm(4, "batch", mode="batch")]
    model, old = eqx.nn.make_with_state(eqx.nn.Sequential)([*layers, eqx.nn.Lambda(jnp.tanh)])

    def loss(model, x):
        y, new = jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, old)
        return y.std(), (new, y)

    return loss, model, old


@pytest.mark.parametrize("build", [linen_statistics, equinox_statistics])
def test_an_overflow_stays_out_of_the_batch_statistics_that_a_loss_returns(build):
    def floats(tree):
        return eqx.filter(tree, eqx.is_inexact_array)

    loss, params, old = build()
    mixed = mp.value_and_grad(loss, state_for(floats(params), "fp16"), has_aux=True)
    statistics = quickly(lambda x: (mixed(params, x)[0][1], loss(params, x)[1]))
    assert gap(*(floats(new) for new, _ in statistics(X))) < 0.002
    (new, output), _ = statistics(X * 1e6)
    assert bits(floats(new)) == bits(floats(old))
    assert np.isnan(output).all()


@pytest.mark.parametrize("mode", ["ema", "batch"])
def test_the_counts_of_equinoxs_state_wait_with_its_statistics(mode):
    norm, old = eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, "batch", mode=mode)
    mixed = mp.autocast(jax.vmap(norm, (0, None), (0, None), axis_name="batch"), "fp16")
    assert bits(quickly(mixed)(X * np.nan, old)[1]) == bits(old)


def test_cast_leaves_batch_statistics_in_fp32():
    variables = jax.eval_shape(UNet().init, jax.random.key(0), IMAGES)
    for statistics in (variables["batch_stats"], equinox_statistics()[2]):
        assert bits(mp.cast(drawn(statistics), "bf16")) == bits(drawn(statistics))
    half, images = mp.cast((variables, IMAGES), "bf16")
    assert half["batch_stats"] == variables["batch_stats"]
    assert set(products(partial(UNet().apply, mutable=True), half, images)) == {"bfloat16"}
