"""Gradients reach `update` at the scale that it divides them by, or are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mpcore
import mpcore.jax as mp
from tests.contract import fixed
from tests.on_jax import gap, normal, quickly

W, X = jnp.asarray(normal(4, 2)), normal(8, 4, seed=1)
KEY = jax.random.key(0)
TX = mp.wrap(optax.sgd(1.0), precision=fixed(8))


def loss(w, x=X):
    return jnp.square(x @ w + 1).mean()


def scaled(w, state):
    return mp.value_and_grad(loss, state)(w)[1]


def clipped(grads):
    return optax.clip_by_global_norm(1.0).update(grads, None)[0]


def projected(a, b):
    return a - jnp.minimum(jnp.vdot(a, b), 0) / (jnp.vdot(b, b) + 1e-12) * b


WRONG = {
    "not scaled with this state": lambda w, state, other: jax.grad(loss)(w),
    "not scaled with this state.": lambda w, state, other: jax.jit(jax.grad(mp.autocast(loss, "fp16")))(w) / 2,
    "not scaled with this state. Take": lambda w, state, other: scaled(w, other),
    "clipped or normalised": lambda w, state, other: clipped(scaled(w, state)),
    "scales it itself": lambda w, state, other: mp.value_and_grad(lambda w: mp.scale(loss(w), state) / 2, state)(w)[1],
    "joined with a term": lambda w, state, other: scaled(w, state) + 1e-6 * w,
    "joined with a term that": lambda w, state, other: scaled(w, state) + jax.grad(loss)(w),
    "joined with a term that is": lambda w, state, other: scaled(w, state) + jax.random.normal(KEY, w.shape),
    "clipped or": lambda w, state, other: jnp.where(abs(g := scaled(w, state)) > 1, 1.0, g),
    "clipped": lambda w, state, other: jnp.clip(scaled(w, state), -other.grad_norm, other.grad_norm),
    "To normalise them": lambda w, state, other: (g := scaled(w, state)) / (jnp.linalg.norm(g) + 1e-8),
    "hides an overflow": lambda w, state, other: jnp.nan_to_num(scaled(w, state)),
    "hides an": lambda w, state, other: jnp.where(jnp.isfinite((g := scaled(w, state)).sum()), g, 0),
    "scaled twice": lambda w, state, other: mp.scale(scaled(w, state), state),
    "come from `unscale`": lambda w, state, other: mp.unscale(scaled(w, state), state),
}
RIGHT = {
    "from outside": lambda w, state, other: w,
    "scaled by hand": lambda w, state, other: jax.grad(lambda w: loss(w) * mp.stats(state).scale)(w),
    "scaled afterwards": lambda w, state, other: mp.scale(clipped(jax.grad(loss)(w)), state),
    "edited": lambda w, state, other: mp.scale(clipped(mp.unscale(scaled(w, state), state)), state),
    "with a penalty": lambda w, state, other: mp.value_and_grad(
        lambda w: jnp.linalg.norm(mp.unscale(scaled(w, state), state)), state
    )(w)[1],
    "masked": lambda w, state, other: scaled(w, state) * (w > 0) / jnp.maximum(w.sum(), 1),
    "decayed": lambda w, state, other: scaled(w, state) + mp.scale(0.1 * w, state),
    "unused": lambda w, state, other: jax.grad(lambda _: mp.scale(loss(w), state))(w),
    "recomputed": lambda w, state, other: jax.grad(jax.checkpoint(lambda w: mp.scale(loss(w), state)))(w),
    "sharpness-aware": lambda w, state, other: scaled(w + (g := scaled(w, state)) / jnp.linalg.norm(g), state),
    "projected": lambda w, state, other: projected(scaled(w, state), scaled(2 * w, state)),
    "summed": lambda w, state, other: jax.lax.fori_loop(0, 2, lambda _, total: total + scaled(w, state), 0 * w),
}


def traced(gradients):
    return jax.eval_shape(lambda w, state, other: TX.update(gradients(w, state, other), state, w), W, *[TX.init(W)] * 2)


@pytest.mark.parametrize("message", WRONG)
def test_under_jit_gradients_of_another_scale_are_refused(message):
    with pytest.raises(mpcore.ConfigError, match=message):
        traced(WRONG[message])


@pytest.mark.parametrize("name", RIGHT)
def test_under_jit_any_way_to_the_right_scale_is_taken(name):
    assert traced(RIGHT[name])[0].shape == W.shape


def test_without_a_loss_scale_no_gradient_is_refused():
    tx = mp.wrap(optax.sgd(1.0), precision="bf16")
    assert jax.eval_shape(lambda w: tx.update(clipped(jax.grad(loss)(w)), tx.init(w), w), W)[0].shape == W.shape


def test_outside_jit_a_stale_state_and_unscaled_gradients_are_refused():
    state = TX.init(W)
    once = mp.value_and_grad(loss, state)
    _, state = TX.update(once(W)[1], state, W)
    _, state = TX.update(once(W, X * np.nan)[1], state, W)
    with pytest.raises(mpcore.ConfigError, match="not scaled with this state"):
        TX.update(once(W)[1], state, W)
    with pytest.raises(mpcore.ConfigError, match="come from `unscale`"):
        TX.update(mp.unscale(scaled(W, state), state), state, W)


def test_outside_jit_a_loss_that_was_never_scaled_and_clipped_gradients_are_refused():
    tx = mp.wrap(optax.sgd(1.0), precision=fixed(1000))
    state = tx.init(W)
    with pytest.raises(mpcore.ConfigError, match="not scaled with this state"):
        tx.update(jax.grad(loss)(W), state, W)
    grads = scaled(W, state)
    with pytest.raises(mpcore.ConfigError, match="clipped or normalised"):
        tx.update(clipped(grads), state, W)
    assert gap(tx.update((grads + grads) / 2, state, W)[0], -jax.grad(loss)(W)) < 0.002


def test_an_overflow_is_skipped_though_it_was_made_finite_out_of_sight():
    state = TX.init(W)
    grads = jnp.nan_to_num(mp.value_and_grad(loss, state)(W, X * np.nan)[1])
    updates, state = TX.update(grads, state, W)
    assert (updates.any(), mp.stats(state).scale, mp.stats(state).overflowed) == (False, 4, ("params",))


def test_a_line_search_that_is_given_the_scaled_gradients_gets_the_true_ones():
    plain = optax.GradientTransformationExtraArgs(lambda _: (), lambda _, state, params, *, grad: (grad, state))
    tx = mp.wrap(plain, precision=fixed(8))
    assert (quickly(lambda g: tx.update(g, tx.init(W), W, grad=g)[0])(W) == W / 8).all()


def test_batches_that_are_never_finite_do_not_sink_the_scale():
    tx = mp.wrap(optax.sgd(0.01), precision="fp16")

    def step(run, x):
        w, state = run
        updates, state = tx.update(mp.value_and_grad(lambda w: 1e-3 * loss(w, x), state)(w)[1], state, w)
        return (w + updates, state), None

    def plain(_, w):
        return w - 1e-5 * jax.grad(loss)(w)

    start = jnp.zeros_like(W)
    (w, state), _ = quickly(lambda run: jax.lax.scan(step, run, np.stack([X, X * np.nan] * 90)))((start, tx.init(W)))
    assert mp.stats(state).steps == 90
    assert gap(w, jax.lax.fori_loop(0, 90, plain, start)) < 0.005


@pytest.mark.parametrize(
    ("saved", "live", "expected"),
    [
        ("bf16", "fp16", 2**16),
        ("fp16", "bf16", 1),
        (mpcore.Policy("fp16", loss_scale=2), mpcore.Policy("fp16", loss_scale=1024), 1024),
        (fixed(4), "fp16", 4),
    ],
)
def test_numbers_that_were_restored_into_another_policys_state_get_its_scale(saved, live, expected):
    """Orbax and Flax take the leaves from the file, and all else from their target."""
    old, new = (mp.wrap(optax.sgd(1.0), precision=each, accumulate=2) for each in (saved, live))

    @quickly
    def step(state):
        state = old.update(mp.scale(W, state), state, W)[1]
        state = state._replace(scaler=state.scaler._replace(skips=jnp.int32(20)))
        state = jax.tree.unflatten(jax.tree.structure(new.init(W)), jax.tree.leaves(state))
        return state, *new.update(mp.scale(W, state), state, W)

    restored, updates, after = step(old.init(W))
    assert mp.stats(restored).scale == mp.stats(after).scale == expected
    assert (updates == -2 * W).all()
