"""`autocast` and `value_and_grad` on plain functions: which products they round, and what they take and give."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental.ode import odeint

import mpcore
import mpcore.jax as mp
from tests.contract import fixed
from tests.on_jax import bits, gap, normal, products, quickly, state_for

W, X = normal(4, 4) / 2, normal(3, 4, seed=1)
BF16, F32 = "bfloat16", "float32"


@jax.custom_jvp
def steeper(w, x):
    return x @ w


steeper.defjvp(lambda values, tangents: (steeper(*values), 3 * (values[1] @ tangents[0]) + tangents[1] @ values[0]))


@jax.custom_vjp
def reversed_(w, x):
    return x @ w


reversed_.defvjp(lambda w, x: (reversed_(w, x), (w, x)), lambda saved, g: (-saved[1].T @ g, g @ saved[0].T))


def layer(w, x):
    return jnp.tanh(x @ w)


def on_a_mesh(w, x):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("data",))
    return jax.shard_map(layer, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data"))(w, x)


NESTINGS = {
    "jit": jax.jit(layer),
    "scan": lambda w, x: lax.scan(lambda x, _: (layer(w, x), None), x, length=2)[0],
    "cond": lambda w, x: lax.cond(x[0, 0] > 0, layer, lambda w, x: x @ w.T, w, x),
    "remat": jax.checkpoint(layer),
    "vmap": jax.vmap(layer, (None, 0)),
    "pmap": lambda w, x: jax.pmap(layer, in_axes=(None, 0))(w, x[None]),
    "shard_map": on_a_mesh,
    "custom_jvp": steeper,
    "custom_vjp": reversed_,
    "custom_vjp in remat in scan": lambda w, x: lax.map(jax.checkpoint(partial(reversed_, w)), x[None]),
    "grad": lambda w, x: jax.grad(lambda x: layer(w, x).sum())(x),
}


@pytest.mark.filterwarnings("ignore:The jitted function .* includes a pmap")
@pytest.mark.parametrize("name", NESTINGS)
def test_products_are_found_in_any_nesting_and_in_its_derivative(name):
    def loss(w):
        return jnp.square(NESTINGS[name](w, X)).sum()

    mixed = mp.value_and_grad(loss, state_for(W, "bf16"))
    assert set(products(mixed, W)) == {BF16}
    assert 0 < gap(*quickly(lambda w: (mixed(w), jax.value_and_grad(loss)(w)))(W)) < 0.02


def test_a_while_loop_is_followed_and_every_value_keeps_its_dtype():
    def function(w, x):
        return lax.while_loop(lambda s: (s[0] < 2) & ((s[1] @ w).sum() < 99), lambda s: (s[0] + 1, s[1] @ w), (0, x))

    mixed = mp.autocast(function, "fp16")
    assert products(mixed, W, X) == ["float16"] * 2
    assert jax.eval_shape(mixed, W, X) == jax.eval_shape(function, W, X)
    assert 0 < gap(mixed(W, X), function(W, X)) < 0.002


def test_only_operands_and_results_of_products_are_rounded():
    expected = jnp.exp((X.astype(jnp.bfloat16) @ jnp.asarray(W, BF16)).astype(F32) + W[0])
    assert bits(mp.autocast(lambda w, x: jnp.exp(x @ w + w[0]), "bf16")(W, X)) == bits(expected)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda w, x: jnp.dot(x, w, precision="highest"), F32),
        (lambda w, x: jnp.dot(x, w, precision="default"), BF16),
        (mp.autocast(layer, "fp32"), F32),
        (jax.jit(mp.autocast(layer, "fp16")), "float16"),
        (lambda w, x: x.astype("float16") @ w.astype("float16"), "float16"),
        (lambda w, x: x @ w.astype(BF16), BF16),
        (lambda w, x: x.astype(int) @ w.astype(int), "int32"),
        (lambda w, x: (1j * x) @ (1j * w), "complex64"),
        (lambda w, x: jnp.einsum("i,j->ij", x[0], w[0]), F32),
        (lambda w, x: jnp.arange(300.0)[:, None] @ w[:1], F32),  # The angles of a rotary embedding.
        (lambda w, x: x[:, :1] @ W[:1], F32),
        (lambda w, x: jnp.vdot(w, w), F32),
    ],
)
def test_a_product_is_rounded_unless_it_says_otherwise(function, expected):
    assert products(mp.autocast(function, "bf16"), W, X) == [expected]


def attention(p, tokens):
    x = p["table"][tokens] @ p["first"]["kernel"] * p["norm"]["scale"] + p["first"]["bias"]
    x = jax.jit(lambda q, k: q @ k.T)(x @ p["attend"]["query"], x @ p["attend"]["key"]) @ x
    x = lax.scan(lambda x, w: (x @ w, None), x, p["stack"])[0]
    return x @ p["table"].T


@pytest.mark.parametrize(
    ("globs", "kept"),
    [(["*.bias", "norm"], []), (["first"], [0]), (["attend"], [1, 2, 3]), (["stack"], [5]), (["table"], [6])],
)
@pytest.mark.parametrize("around", [lambda p: p, lambda p: {"params": p}], ids=["bare", "collection"])
def test_keep_fp32_reaches_the_products_of_its_weights_alone(globs, kept, around):
    params = {"table": W, "first": {"kernel": W, "bias": W[0]}, "norm": {"scale": W[0]}, "stack": W[None]}
    params["attend"] = {"query": W, "key": W}
    mixed = mp.autocast(lambda t, *, p: attention(p.get("params", p), t), mpcore.Policy("bf16", keep_fp32=globs))
    found = products(lambda p: mixed(np.arange(3), p=p), around(params))
    assert found == [F32 if index in kept else BF16 for index in range(7)]


@pytest.mark.parametrize(
    "edit", [lambda w, x: w * np.tril(W), lambda w, x: w / jnp.linalg.norm(w, axis=0) * x[0], lambda w, x: w + x.T @ x]
)
def test_a_kept_weight_stays_so_through_a_mask_a_norm_or_an_adapter(edit):
    mixed = mp.autocast(lambda p, x: x @ edit(p["head"], x) @ p["next"], mpcore.Policy("bf16", keep_fp32=["head"]))
    assert products(mixed, {"head": W, "next": W}, X)[-2:] == [F32, BF16]


def test_only_a_moving_average_is_taken_for_batch_statistics():
    def moments(old, x):
        moving = {key: 0.9 * value + 0.1 * x.mean(0) for key, value in old.items()}
        return {"mean": 2 * x, "var": jnp.exp(x)}, jax.tree.map(lambda x: x.mean(0), jax.vmap(lambda _: moving)(x))

    old, x = {"mean": W[0], "var": W[1]}, X + np.float32([0, 0, 0, np.inf])
    found, expected = quickly(lambda *values: (mp.autocast(moments, "bf16")(*values), moments(*values)))(old, x)
    assert bits(found) == bits((expected[0], old))


def test_any_argument_goes_in_and_any_result_comes_out():
    def loss(params, x, rows, how, *, repeats, mask):
        for _ in range(repeats if how == "often" else 1):
            x = x @ params["w"] * params["gain"]
        return x[mask][:rows].sum(), {"how": how, "rows": rows, "ids": params["ids"], "nothing": None}

    params, options = {"w": W, "gain": 2.0, "ids": jnp.arange(2)}, {"repeats": 2, "mask": np.array([True, False, True])}
    tx = mp.wrap(optax.sgd(1.0), precision=fixed(8))
    state = tx.init(params)
    (value, aux), grads = mp.value_and_grad(loss, state, has_aux=True)(params, X, 1, "often", **options)
    assert (aux["how"], type(aux["rows"]), aux["ids"].tolist(), grads["ids"]) == ("often", int, [0, 1], None)
    assert value == pytest.approx(4 * (X @ W @ W)[0].sum(), rel=0.01)
    assert quickly(tx.update)(grads, state, params)[0]["gain"] == pytest.approx(-float(value), rel=0.01)


def test_outside_jit_a_jitted_loss_is_compiled_once():
    loss, state = jax.jit(lambda w: layer(w, X).sum()), state_for(W, "bf16")

    def programs():
        equations = jax.make_jaxpr(mp.value_and_grad(loss, state))(W).eqns
        return [each.params["jaxpr"] for each in equations if each.params.get("name") == "<lambda>"]

    assert [a is b for a, b in zip(programs(), programs(), strict=True)] == [True, True]  # Forward and backward.


def test_a_weights_gradient_is_made_in_its_own_layout():
    def loss(w):
        return jnp.sin(jnp.einsum("bi,ijk->bjk", X, w)).sum()

    w = normal(4, 2, 3)
    mixed = mp.value_and_grad(loss, state_for(w, "fp32"))
    assert "transpose[" in str(jax.make_jaxpr(jax.grad(loss))(w))
    assert "transpose[" not in str(jax.make_jaxpr(mixed)(w))
    assert gap(*quickly(lambda w: (mixed(w)[1], jax.grad(loss)(w)))(w)) < 1e-6


REPEATS = {
    "a look-up": lambda w: w[np.zeros(2048, int)],
    "a loop": lambda w: lax.scan(lambda *_: (None, w * 1), None, length=2048)[1],
    "a bias": lambda w: jnp.zeros((32, 64, 1), w.dtype) + w,
    "many readers": lambda w: jnp.stack([w * (2048 - 39 if k == 39 else 1) for k in range(40)]),
}


@pytest.mark.parametrize("name", REPEATS)
def test_a_16_bit_weights_gradient_is_summed_in_fp32_or_refused(name):
    def loss(params):
        return REPEATS[name](mp.cast(params, "bf16")["w"]).astype(F32).sum()

    tx, half = mp.wrap(optax.sgd(1.0), precision="bf16"), {"w": jnp.ones(1, BF16)}
    state, wide = tx.init(half), {"w": jnp.ones(1)}
    found = quickly(lambda *trees: [mp.value_and_grad(loss, state)(each)[1]["w"] for each in trees])(half, wide)
    assert [x.dtype for x in found] == [BF16, F32]
    np.testing.assert_allclose(np.float32(found), 2048, rtol=2**-8)
    if name == "a bias" and jax.default_backend() != "cpu":
        return
    with pytest.raises(mpcore.ConfigError, match=r"'w' would be summed in 16 bits.* mp\.value_and_grad"):
        jax.eval_shape(jax.grad(loss), wide)
    with pytest.raises(mpcore.ConfigError, match="'w' would be summed in 16 bits"):
        jax.eval_shape(lambda p: tx.update(jax.grad(lambda p: REPEATS[name](p["w"]).sum())(p), state, p), half)


def test_what_is_no_long_sum_of_a_weights_gradient_is_not_refused():
    def loss(p):
        x = p["embedding"][jnp.arange(40)] + p["positions"]
        for _ in range(20):
            x += jnp.tanh(x)
        return lax.scan(lambda x, _: (x + jnp.tanh(x), None), x, length=20)[0].astype(F32).sum()

    params, tx = dict.fromkeys(["embedding", "positions"], jnp.ones((40, 1))), mp.wrap(optax.sgd(1), precision="bf16")
    assert jax.eval_shape(jax.grad(lambda p: loss(mp.cast(p, "bf16"))), params)
    half = mp.cast(params, "bf16")
    assert jax.eval_shape(
        lambda p, state: tx.update(mp.value_and_grad(loss, state)(p)[1], state, p), half, tx.init(half)
    )


def test_a_solvers_backward_rule_is_not_taken_for_clipping():
    def loss(w):
        return odeint(lambda y, _, w: -w * y, jnp.ones(4), jnp.arange(2.0), w)[-1].sum()

    assert jax.eval_shape(mp.value_and_grad(loss, state_for(W[0], "fp16")), W[0])[1].shape == (4,)


def test_a_backward_rule_that_clips_is_refused_under_a_loss_scale():
    @jax.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, None), lambda _, gradient: (jnp.clip(gradient, -0.5, 0.5),))
    loss = jax.jit(lambda w: clipped(w).sum())
    assert (mp.value_and_grad(loss, state_for(W, "bf16"))(W)[1] == 0.5).all()
    with pytest.raises(mpcore.ConfigError, match=r"custom_vjp rule .* clips"):
        mp.value_and_grad(loss, state_for(W, "fp16"))(W)
    assert set(products(mp.value_and_grad(lambda w: reversed_(w, X).sum(), state_for(W, "fp16")), W)) == {"float16"}
