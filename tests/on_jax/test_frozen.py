"""Weights that do not train: behind a mask, or outside the state."""

import jax
import jax.numpy as jnp
import optax
import pytest

import mpcore
import mpcore.jax as mp
from tests.on_jax import bits, gap, quickly, stepper, tree

SHAPES = {"base": (4, 3), "gate": (1,), "lora": (3,)}
FROZEN = {"base": True, "gate": True, "lora": False}
HALF, ADAM = tree(0, dtype=jnp.bfloat16, shapes=SHAPES), optax.adam(0.1)
PARTITION = optax.partition({True: optax.set_to_zero(), False: ADAM}, FROZEN)


def wrapped(plain, **options):
    return mp.wrap(plain, precision="bf16", accumulate=2, average=0.5, **options)


def held(values):
    return "".join(name[0] for name, x in values.items() if x is not None)


@pytest.mark.parametrize(
    ("plain", "masters", "sums"),
    [
        (PARTITION, "l", "l"),
        (optax.chain(optax.masked(optax.set_to_zero(), FROZEN), optax.sgd(lambda count: 0.1 * count)), "l", "l"),
        (optax.selective_transform(ADAM, freeze_mask=FROZEN), "l", "l"),
        (optax.chain(PARTITION, optax.contrib.reduce_on_plateau()), "l", "l"),
        (optax.chain(ADAM, optax.freeze(FROZEN)), "l", "bgl"),
        (optax.chain(optax.clip_by_global_norm(1), PARTITION), "l", "bgl"),
        (optax.chain(optax.freeze(FROZEN), optax.adamw(0.1)), "bgl", "bgl"),  # They still decay.
        (optax.masked(ADAM, FROZEN), "bgl", "bgl"),  # The rest takes its gradient as its update.
        (optax.conditionally_mask(optax.sgd(0.1), lambda step: step > 9), "bgl", "bgl"),
        (optax.sgd(0.0), "bgl", "bgl"),
    ],
)
def test_only_what_moves_has_a_master_and_an_average_and_only_what_is_read_a_sum(plain, masters, sums):
    state = jax.eval_shape(wrapped(plain).init, HALF)
    assert (held(state.copies), held(state.averages), held(state.window.sums)) == (masters, masters, sums)


def test_a_frozen_weight_keeps_its_bits_and_its_gradient_does_not_count(path):
    tx, grads = wrapped(PARTITION, clip_norm=1.0), tree(1, shapes=SHAPES) | {"gate": jnp.full(1, jnp.nan)}
    step, run = quickly(stepper(tx)), (HALF, tx.init(HALF))
    for _ in range(3):
        run = step(*run, grads)
    assert bits([run[0]["base"], run[0]["gate"]]) == bits([HALF["base"], HALF["gate"]])
    assert mp.stats(run[1]).grad_norm == pytest.approx(2 * float(jnp.linalg.norm(grads["lora"])))
    expected = mp.cast(HALF, "fp32") | {"lora": HALF["lora"] - 0.05 * jnp.sign(grads["lora"])}
    assert gap(mp.averages(*run), expected) < 1e-5
    mp.save(path, *run)
    assert bits(mp.load(path, HALF, tx.init(HALF))[:2]) == bits(run)
    with pytest.raises(mpcore.ConfigError, match="a master for 'base', 'gate', found none, as they were frozen"):
        wrapped(ADAM).update(grads, run[1], HALF)


def test_a_state_that_has_masters_and_sums_of_frozen_weights_goes_on(path):
    """As those of the first release have."""
    tx, whole = (mp.wrap(plain, precision="bf16", accumulate=2) for plain in (PARTITION, ADAM))
    new, step, grads = tx.init(HALF), quickly(stepper(tx)), tree(1, shapes=SHAPES)
    old = step(HALF, whole.init(HALF)._replace(inner=new.inner), grads)
    mp.save(path, *old)
    expected = step(*step(HALF, new, grads), grads)
    assert bits(step(*mp.load(path, HALF, new)[:2], grads)) == bits(expected)
    assert bits(dict(mp.masters(*step(*old, grads)))) == bits(dict(mp.masters(*expected)))


@pytest.mark.parametrize("part", [lambda m: m["lora"], lambda m: {"lora": m["lora"], "base": None}])
def test_a_whole_model_is_saved_with_the_state_of_a_part(part, path):
    tx, model = wrapped(ADAM), {"base": HALF, "lora": tree(1, dtype=jnp.bfloat16)}
    step, run = quickly(stepper(tx)), (part(model), tx.init(part(model)))
    for _ in range(3):
        run = step(*run, part(model))
    trained = model | {"lora": run[0].get("lora", run[0])}
    mp.save(path, trained, run[1])
    assert bits(mp.load(path, jax.tree.map(jnp.zeros_like, model), tx.init(part(model)))[:2]) == bits((trained, run[1]))
    assert bits(part(mp.averages(trained, run[1]))) == bits(mp.averages(*run))
    assert bits(mp.load(path, mp.cast(model, "fp32"))[0]["lora"]) == bits(dict(mp.masters(*run)))


def test_a_state_that_fits_two_parts_is_refused(path):
    with pytest.raises(mpcore.ConfigError, match="more than one part of it: 'student', 'teacher'"):
        mp.save(path, {"student": HALF, "teacher": HALF}, wrapped(PARTITION).init(HALF))


def test_a_run_goes_on_with_more_or_fewer_frozen_weights(path):
    """The reference is Optax itself, with the moments moved by hand."""
    part, whole = (mp.wrap(plain, precision="bf16") for plain in (PARTITION, ADAM))
    start, grads = tree(0, shapes=SHAPES), tree(1, shapes=SHAPES)
    params, state = quickly(stepper(part))(start, part.init(start), grads)
    mp.save(path, params, state)
    with pytest.raises(mpcore.CheckpointError, match="an abstract state has no first values"):
        mp.load(path, start, jax.eval_shape(whole.init, start))
    with pytest.warns(UserWarning, match="'base', 'gate' had no optimizer state"):
        thawed = mp.load(path, start, whole.init(start))[:2]
    old, (new, rest) = state.inner.inner_states[False].inner_state[0], ADAM.init(start)
    moments = (fresh | {"lora": kept["lora"]} for fresh, kept in ((new.mu, old.mu), (new.nu, old.nu)))
    assert bits((thawed[0], thawed[1].inner)) == bits((params, (optax.ScaleByAdamState(old.count, *moments), rest)))
    mp.save(path, *thawed)
    with pytest.warns(UserWarning, match="'base', 'gate' have no optimizer state now"):
        assert bits(mp.load(path, start, part.init(start))[:2]) == bits((params, state))


def test_an_extra_argument_that_unfreezes_a_weight_counts():
    def update(grads, state, params, *, thawed=False):
        return grads if thawed else grads | {"base": jnp.zeros_like(grads["base"])}, state

    tx = mp.wrap(optax.GradientTransformationExtraArgs(optax.identity().init, update), precision="bf16")
    params, grads = tree(0, shapes=SHAPES), tree(1, shapes=SHAPES)
    updates, _ = quickly(lambda state: tx.update(grads, state, params, thawed=True))(tx.init(params))
    assert bits(updates) == bits(grads)
