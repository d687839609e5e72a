"""What `from_rule` adds to the contract suite: schedules, masks, and accuracy without float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mpcore
import mpcore.jax as mp
from mpcore import rules
from tests.on_jax import stepper, tree, types

SCHEDULE = optax.linear_schedule(0.0, 0.1, 3)
MASK = {"dense": {"kernel": True, "bias": False}}


def trained(tx, steps=4):
    step, run = jax.jit(stepper(tx, scaled=False)), (tree(0), tx.init(tree(0)))
    for seed in range(steps):
        run = step(*run, tree(seed + 1, 1e-7))
    return run


@pytest.mark.parametrize(
    ("ours", "mask"),
    [
        (mp.from_rule(rules.adamw(lr=SCHEDULE, weight_decay=0.5), decay_mask=MASK), MASK),
        (mp.from_rule(rules.adamw(lr=SCHEDULE, weight_decay=0.5), decay_mask=lambda _: {"dense": False}), False),
        (optax.inject_hyperparams(lambda lr: mp.from_rule(rules.adamw(lr=lr, weight_decay=0.5)))(SCHEDULE), None),
    ],
    ids=["mask", "prefix", "injected"],
)
def test_schedules_and_masks_are_optaxs(ours, mask):
    (found, state), (expected, _) = trained(ours), trained(optax.adamw(SCHEDULE, weight_decay=0.5, mask=mask))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)
    assert jax.tree.structure(state) == jax.tree.structure(ours.init(found))


def test_another_learning_rate_takes_the_same_state():
    first, second = (mp.from_rule(rules.adam(lr=lr)) for lr in (0.1, 0.2))
    state = first.init(tree(0))
    assert types(jax.eval_shape(second.update, tree(1), state, tree(0))[1]) == types(state)


@pytest.mark.parametrize("beta", [0.0, 0.5, 0.9, 0.999, 0.999999])
def test_bias_corrections_keep_their_digits(beta):
    @rules.rule(slots=("distance", "power"))
    def probe(w, g, distance, power, *, step, beta):
        return w, 1 - beta**step, beta**step

    tx, w = mp.from_rule(probe(beta=beta)), jnp.zeros(())
    steps = np.array([1, 2, 3, 10, 1000, 10**6])
    slots = jax.jit(jax.vmap(lambda count: tx.update(w, tx.init(w)._replace(count=count), w)[1].slots))(steps - 1)
    np.testing.assert_allclose(slots["distance"], 1 - beta**steps, rtol=5e-7)
    np.testing.assert_allclose(slots["power"], beta**steps, rtol=1e-6, atol=1e-30)


def test_a_rules_norm_neither_overflows_nor_vanishes():
    tx, w = mp.from_rule(rules.rule()(lambda w, g: w - g / rules.norm(g))()), jnp.zeros(4)
    update = jax.jit(lambda g: tx.update(g, tx.init(w), w)[0])
    for size in (1e-30, 1.0, 1e30):
        np.testing.assert_allclose(update(np.full(4, size, np.float32)), -0.5, rtol=1e-6)


def test_the_checkpoint_has_the_rule_with_its_groups_and_last_learning_rate(path):
    params, state = trained(mp.from_rule(rules.adamw(lr=SCHEDULE, beta2=0.999), decay_mask=MASK), steps=3)
    mp.save(path, params, state)
    rule = mpcore.Checkpoint.read(path).rule  # That of the first parameter, the bias.
    assert (rule["name"], rule["options"]["beta2"], rule["options"]["weight_decay"]) == ("adamw", 0.999, 0)
    assert rule["last_lr"] == pytest.approx(0.2 / 3)


def test_a_mask_may_stop_at_flaxs_collection():
    params = {"params": {"w": jnp.ones(())}}
    tx = mp.from_rule(rules.sgd(lr=1.0, weight_decay=0.5), decay_mask={"params": False})
    assert tx.update(params, tx.init(params), params)[0] == {"params": {"w": -1}}
