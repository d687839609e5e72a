"""`diagnose` against gradients that plain JAX computes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mpcore.jax as mp
from mpcore import ConfigError, Policy
from mpcore.jax._diagnose import diagnose
from tests.on_jax import normal

X = normal(16, 8)


def weights(gain=1.0):
    first, second, third = np.random.default_rng(0).normal(0, 0.3, (3, 8, 8)).astype(np.float32)
    return {"a": {"w": 10 * first}, "b": {"w": gain * second}, "c": {"w": third}}


def loss_of(params, factor=1.0, dot=jnp.dot):
    x = dot(dot(X, params["a"]["w"]), params["b"]["w"]).astype(jnp.float32)
    return factor * jnp.square(dot(jax.nn.standardize(x), params["c"]["w"]) - 1).mean()


def diagnosed(loss_fn, params, policy):
    params = params if policy.master == "param" else mp.cast(params, policy)
    return diagnose(loss_fn, params, mp.wrap(optax.sgd(0.1), precision=policy).init(params))


@pytest.mark.parametrize(
    "policy",
    [Policy("fp32"), Policy("fp16"), Policy("bf16", master="split"), Policy("fp16", master="stochastic")],
    ids=lambda policy: f"{policy.dtype}-{policy.master}",
)
def test_a_healthy_run_is_safe_though_its_scale_has_yet_to_fall(policy):
    report = diagnosed(partial(loss_of, factor=100.0), weights(), policy)
    assert (report.safe, report.origin, report.keep_fp32) == (True, None, [])
    assert report.share == (policy.dtype != "fp32")
    assert ("will lower it" in str(report)) == (policy.dtype == "fp16")


def test_errors_and_underflow_are_those_of_products_rounded_by_hand():
    def in_fp16(a, b):
        return jnp.dot(jnp.asarray(a, jnp.float16), jnp.asarray(b, jnp.float16)).astype(jnp.float32)

    wide, narrow = (jax.grad(loss_of)(weights(), 1e-5, dot) for dot in (jnp.dot, in_fp16))
    report = diagnosed(partial(loss_of, factor=1e-5), weights(), Policy("fp16", loss_scale=None))
    for name in "abc":
        expected, found = np.asarray(wide[name]["w"]), np.asarray(narrow[name]["w"])
        error = np.linalg.norm(expected - found) / np.linalg.norm(expected)
        assert report.errors[f"{name}.w"] == pytest.approx(error, rel=1e-3)
        assert report.underflow[f"{name}.w"] == np.mean(found == 0)
    assert not report.safe
    assert "A loss scale of 16777216 mends it" in str(report)


@pytest.mark.parametrize("master", ["param", "copy"])
def test_the_globs_mend_an_overflow(master):
    report = diagnosed(loss_of, weights(2e4), Policy("fp16", master=master))
    assert (report.safe, report.keep_fp32) == (False, ["b"])
    mended = diagnosed(loss_of, weights(2e4), Policy("fp16", master=master, keep_fp32=report.keep_fp32))
    assert (mended.safe, mended.share) == (True, 2 / 3)


def test_the_report_says_when_fp32_fails_too():
    report = diagnosed(loss_of, weights(np.nan), Policy("bf16"))
    assert (report.safe, report.keep_fp32) == (False, [])
    assert "fp32 fails too" in str(report)


def test_an_nnx_models_statistics_and_random_numbers_stay_as_they_were():
    nnx = pytest.importorskip("flax.nnx")
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    model = nnx.Sequential(*layers)
    state = mp.wrap(optax.sgd(0.1), precision="bf16").init(nnx.state(model, nnx.Param))
    before = jax.tree.leaves((model, rngs))

    def loss_fn(model, rngs):
        return jnp.square(model(X + jax.random.normal(rngs(), X.shape)) - 1).mean()

    report = diagnose(partial(loss_fn, rngs=rngs), model, state)
    assert report.safe
    assert report.errors.keys() == {"layers.0.kernel", "layers.0.bias", "layers.1.scale", "layers.1.bias"}
    assert max(report.errors.values()) < 0.05
    assert all(a is b for a, b in zip(jax.tree.leaves((model, rngs)), before, strict=True))


def test_what_is_no_loss_is_refused():
    state = mp.wrap(optax.sgd(0.1), precision="fp16").init(params := weights())
    for message, loss_fn in {
        "NoneType": lambda p: None,
        "one floating number": lambda p: p["a"]["w"],
        "true loss": lambda p: mp.scale(loss_of(p), state),
        "expected a function": 3,
    }.items():
        with pytest.raises(ConfigError, match=message):
            diagnose(loss_fn, params, state)
    with pytest.raises(ConfigError, match="outside `jit`"):
        jax.jit(partial(diagnose, loss_of))(params, state)


def test_the_fp32_pass_has_the_masters_with_an_average_too():
    def errors(average):
        tx = mp.wrap(optax.sgd(0.1), precision="bf16", average=average)
        state = tx.init(half := mp.cast(weights(), "bf16"))
        return diagnose(loss_of, half, state.with_masters(weights(), state.averages)).errors

    assert errors(0.9) == errors(None)


def test_a_gradient_that_the_step_ignores_is_not_judged():
    params = weights() | {"gate": np.zeros(1, np.float32)}
    plain = optax.selective_transform(optax.sgd(0.1), freeze_mask={name: name == "gate" for name in params})
    state = mp.wrap(plain, precision="bf16").init(params)
    report = diagnose(lambda p: loss_of(p) + jnp.sqrt(p["gate"][0]), params, state)
    assert (report.safe, list(report.errors)) == (True, ["a.w", "b.w", "c.w"])


def test_the_layers_of_a_cast_nnx_model_follow_their_weights_back_to_fp32():
    nnx = pytest.importorskip("flax.nnx")
    table = nnx.Embed(2, 2, embedding_init=nnx.initializers.constant(300), rngs=nnx.Rngs(0))
    model = mp.cast(nnx.Sequential(table, jnp.square), "fp16")  # The square overflows unless the table is in fp32.
    tx = mp.wrap(optax.sgd(0.1), precision=Policy("fp16", master="copy", loss_scale=1.0), average=0.9)
    state, ids = tx.init(nnx.state(model, nnx.Param)), np.arange(2)
    assert diagnose(lambda m: m(ids).mean(), model, state).keep_fp32 == ["layers.0"]
    assert mp.averages(model, state)(ids).tolist() == [[9e4, 9e4]] * 2
    assert model(ids).dtype == jnp.float16
