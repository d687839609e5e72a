"""What `save` and `load` add to the contract suite: Optax's states, buffers, keys and templates."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mpcore
import mpcore.jax as mp
from mpcore import rules
from mpcore.checkpoint import container, schema
from tests.contract import fixed
from tests.folders import writes_held
from tests.on_jax import bits, stepper, tree, types


def wrapped(plain, **options):
    return mp.wrap(plain, **{"precision": fixed(8)} | options)


def trained(tx, steps=2, **options):
    step, run = jax.jit(stepper(tx, **options)), (tree(0), tx.init(tree(0)))
    for seed in range(steps):
        run = step(*run, tree(seed + 1))
    return run


def filled(tx, params=None):
    """A run whose slots are all different, without the cost of a step."""
    params, random = params or tree(0), np.random.default_rng(0)
    state = tx.init(params)
    inner = jax.tree.map(lambda x: jnp.asarray(random.random(x.shape), x.dtype) if x.ndim else x, state.inner)
    return params, state._replace(inner=inner)


@pytest.mark.parametrize(
    ("plain", "rule"),
    [
        (optax.adam(optax.constant_schedule(0.1)), rules.adam(lr=0.1)),
        (optax.sgd(0.1, momentum=0.9), rules.sgd(lr=0.1, momentum=0.9)),
        (optax.lars(0.1), rules.lars(lr=0.1)),
        (optax.adagrad(0.1), rules.adagrad(lr=0.1, initial_sum=0.1, eps=1e-7, eps_in_sqrt=True)),
        (
            optax.rmsprop(0.1, centered=True, momentum=0.5),
            rules.rmsprop(lr=0.1, beta2=0.9, momentum=0.5, centered=True, eps_in_sqrt=True, lr_in_momentum=True),
        ),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_known_slots_mean_what_the_rules_mean(plain, rule, path):
    theirs, ours = wrapped(plain), wrapped(mp.from_rule(rule))
    step, run = jax.jit(stepper(theirs)), (tree(0), theirs.init(tree(0)))
    mp.save(path, *(run := step(*step(*run, tree(1)), tree(2))), rule=rule)
    saved = mpcore.Checkpoint.read(path)
    assert (set(saved.slots["dense.bias"]), saved.rule["name"]) == (set(rule.trace().slots), rule.name)
    moved = jax.jit(stepper(ours))(*mp.load(path, tree(5), ours.init(tree(5)))[:2], tree(9))
    expected = step(*run, tree(9))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-6), moved[0], expected[0])

    mp.save(path, *moved)
    back = mp.load(path, tree(5), theirs.init(tree(5)), rule=rule)[1]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-6), back.inner, expected[1].inner)


def test_a_plain_fp32_run_goes_on_in_16_bits_and_back(path):
    plain = optax.adam(0.1)
    params, state = trained(plain, scaled=False)
    mp.save(path, params, state)
    assert mpcore.Checkpoint.read(path).rule is None
    half = mp.cast(tree(5), "bf16")
    with pytest.warns(UserWarning, match="afresh"):
        half, mixed, _ = mp.load(path, half, mp.wrap(plain, precision="bf16").init(half))
    assert (bits(half), mp.stats(mixed).steps) == (bits(mp.cast(params, "bf16")), 2)
    mp.save(path, half, mixed)
    assert bits(mp.load(path, tree(5), plain.init(tree(5)))[:2]) == bits((params, state))


def test_moments_that_the_user_wants_in_bf16_stay_so(path):
    tx = wrapped(optax.adam(0.1, mu_dtype=jnp.bfloat16))
    mp.save(path, *(run := filled(tx)))
    assert bits(mp.load(path, tree(5), tx.init(tree(5)))[:2]) == bits(run)


@pytest.mark.parametrize(
    ("saved", "live", "message"),
    [
        (optax.adam(1), optax.rmsprop(1, centered=True), "'dense.bias': expected the state of 'rmsprop'"),
        (optax.adam(1), optax.adabelief(1), "'dense.bias': expected '0.mu', '0.nu', found 'm', 'v'"),
        (optax.sgd(1, 0.9), optax.lars(1), "learning rate in its momentum"),
        (mp.from_rule(rules.adam()), mp.from_rule(rules.lamb()), "expected the state of 'lamb'"),
        (optax.sgd(1), optax.noisy_sgd(1, key=0), "the transformation: expected '0.count', '0.rng_key', found none"),
    ],
)
def test_the_state_of_another_transformation_is_refused(saved, live, message, path):
    mp.save(path, *filled(wrapped(saved)))
    with pytest.raises(mpcore.CheckpointError, match=message):
        mp.load(path, *filled(wrapped(live)))


def test_live_hyperparameters_stand_and_a_difference_warns(path):
    mp.save(path, *filled(wrapped(mp.from_rule(rules.adam(lr=0.1)))))
    with pytest.warns(UserWarning, match=r"lr=0.1 \(now 0.2\)"):
        mp.load(path, *filled(wrapped(optax.adam(0.2))), rule=rules.adam(lr=0.2))
    with pytest.raises(mpcore.ConfigError, match=r"rule: 'dense\.bias': expected the slots of 'lion'"):
        mp.save(path, *filled(wrapped(optax.adam(0.2))), rule=rules.lion())


@pytest.mark.parametrize(
    ("plain", "field"), [(optax.adadelta(0.1), "e_g"), (optax.adafactor(0.1, min_dim_size_to_factor=2), "v_row")]
)
def test_renamed_and_partial_loads_carry_any_state_along(plain, field, path):
    tx = wrapped(plain)
    params, state = filled(tx)
    mp.save(path, params, state)
    live = {"body": tree(5)["dense"], "head": jnp.ones(2)}
    with pytest.raises(mpcore.CheckpointError, match="missing: 'head'"):
        mp.load(path, live, tx.init(live), rename={"dense": "body"})
    with pytest.warns(UserWarning, match="none for .head."):
        found, found_state, _ = mp.load(path, live, tx.init(live), rename={"dense": "body"}, strict=False)
    assert bits(found) == bits({"body": params, "head": live["head"]})
    assert bits(optax.tree.get(found_state.inner, field)["body"]) == bits(optax.tree.get(state.inner, field))


def test_micro_batches_follow_the_live_scale_or_are_dropped_aloud(path):
    mp.save(path, *trained(wrapped(optax.sgd(1.0), accumulate=2), steps=1))
    tx = wrapped(optax.sgd(1.0), accumulate=2, precision=mpcore.Policy("fp16", loss_scale=2))
    params, _ = stepper(tx)(*mp.load(path, *filled(tx))[:2], tree(2))
    assert bits(params) == bits(jax.tree.map(lambda w, a, b: w - (a + b), tree(0), tree(1), tree(2)))
    with pytest.warns(UserWarning, match="1 micro-batches .* dropped"):
        mp.load(path, *filled(wrapped(optax.sgd(1.0))))


def test_buffers_and_random_keys_come_back(path):
    buffers = {"norm": {"mean": jnp.ones(2), "seen": jnp.int32(7)}, "rng": jax.random.key(1)}
    extra = {"half": jnp.ones(2, jnp.bfloat16), "keys": (jax.random.PRNGKey(2), jax.random.key(3, impl="rbg"))}
    mp.save(path, tree(0), buffers=buffers, extra=extra)
    for template in (None, jax.tree.map(jnp.zeros_like, buffers)):
        _, state, found = mp.load(path, tree(5), buffers=template)
        assert (state, types(found)) == (None, types(extra | {"buffers": buffers}))
        assert bits(found) == bits(extra | {"buffers": buffers})
    with pytest.raises(mpcore.ConfigError, match="extra: expected a mapping without"):
        mp.save(path, tree(0), buffers=buffers, extra={"buffers": 1})


def test_spoiled_buffers_are_named(path):
    with pytest.warns(UserWarning, match=r"buffers 'norm\.var' were saved"):
        mp.save(path, tree(0), buffers={"norm": {"mean": jnp.ones(1), "var": jnp.array([jnp.inf])}})


def test_templates_may_be_abstract(path):
    tx = wrapped(mp.from_rule(rules.adam()))
    mp.save(path, *(run := filled(tx, tree(0, dtype="float16"))))
    assert bits(mp.load(path, *jax.eval_shape(lambda: run))[:2]) == bits(run)


def test_what_cannot_be_saved_leaves_no_file(path):
    tx, gone = wrapped(optax.sgd(1.0)), jnp.ones(2)
    gone.delete()
    for arguments, message in [
        (({"w": gone},), "'w': this array was donated"),
        ((jax.eval_shape(lambda: tree(0)),), "'dense.bias': expected an array with values"),
        (((tree(0), tx.init(tree(0))),), "params: expected a tree of weights"),
        ((tree(0), {"inner": jnp.ones(1)}), "state: expected the state"),
        ((tree(0), optax.chain(tx).init(tree(0))), "There is one at '0'"),
        (({"w": jnp.ones(2)}, tx.init(tree(0))), "Missing: 'dense.bias'"),
    ]:
        with pytest.raises(mpcore.Error, match=message):
            mp.save(path, *arguments)
    assert not list(path.parent.iterdir())


def test_flax_names_are_bare_and_their_axes_are_recorded(path):
    shapes = {
        "Conv_0": {"kernel": (3, 3, 1, 2), "bias": (2,)},
        "Dense_0": {"kernel": (2, 2)},
        "Embed_0": {"embedding": (5, 2)},
        "query": {"kernel": (2, 1, 2)},
    }
    mp.save(path, {"params": tree(0, shapes=shapes)})
    assert {name: entry.axes for name, entry in schema.read(container.Reader(path)).weights.items()} == {
        "Conv_0.bias": ("out",),
        "Conv_0.kernel": ("h", "w", "in", "out"),
        "Dense_0.kernel": ("in", "out"),
        "Embed_0.embedding": ("index", "feature"),
        "query.kernel": None,
    }


def test_parameters_may_have_the_names_of_a_states_fields(path):
    tx, shapes = wrapped(optax.inject_hyperparams(optax.adam)(0.1)), {"w": (2,), "mu": {"w": (2,)}, "b1": (2,)}
    params, state = filled(tx, tree(0, shapes=shapes))
    mp.save(path, params, state)
    slots = mpcore.Checkpoint.read(path).slots
    assert {name: set(slots[name]) for name in slots} == {name: {"m", "v"} for name in ("w", "mu.w", "b1")}
    params["bias"] = params.pop("b1")
    assert bits(mp.load(path, params, tx.init(params), rename={"b1": "bias"})[1]) == bits(state)


def test_a_plain_named_chain_goes_on_wrapped(path):
    plain = optax.named_chain(("adam", optax.adam(0.1)))
    params, state = filled(tx := wrapped(plain, precision="fp32"))
    mp.save(path, params, state.inner)
    assert bits(mp.load(path, params, tx.init(params))[1].inner) == bits(state.inner)


def test_pythons_integers_are_saved_with_their_tree(path):
    mp.save(path, tree(0), buffers={"seen": 7, "warm": True})
    found = mp.load(path, tree(0), buffers={"seen": 0, "warm": False})[2]["buffers"]
    assert repr(found) == "{'seen': 7, 'warm': True}"


def test_what_fp16_cannot_hold_is_not_loaded_into_it(path):
    plain, half = optax.adam(0.1), {"w": jnp.ones(1, jnp.float16)}
    mp.save(path, {"w": jnp.array([1e5])})
    with pytest.raises(mpcore.CheckpointError, match=r"'w': .* would become infinite"):
        mp.load(path, half)
    mp.save(path, params := {"w": jnp.ones(1)}, plain.update({"w": jnp.array([1e-3])}, plain.init(params))[1])
    with pytest.raises(mpcore.CheckpointError, match=r"'0\.nu\.w' of the state .* zero in fp16"):
        mp.load(path, half, plain.init(half))


def test_masters_that_a_load_rounded_away_are_not_trained_on(path):
    tx, params, half = wrapped(optax.sgd(0.1)), {"w": jnp.array([1.0001])}, {"w": jnp.zeros(1, jnp.float16)}
    mp.save(path, params, tx.init(params))
    loaded = mp.load(path, half)[0]
    assert loaded["w"] == 1
    with pytest.raises(mpcore.ConfigError, match="rounded the saved masters of 'w'"):
        tx.init(loaded)
    loaded, state, _ = mp.load(path, loaded, tx.init(half))
    assert mp.masters(loaded, state)["w"] == params["w"]
    mp.save(path, params)  # Weights alone are a start, and are rounded as by `cast`.
    assert tx.init(mp.load(path, half)[0]).masters["w"] == 1


def test_arrays_may_be_donated_as_soon_as_a_background_save_has_returned(tmp_path):
    params, folder = {"w": jnp.arange(64.0)}, mpcore.Folder(tmp_path)
    with writes_held():
        mp.save(folder, params)
        later = jax.block_until_ready(jax.jit(lambda x: -x, donate_argnums=0)(params["w"]))
        assert params["w"].is_deleted()
    assert mp.load(folder, {"w": later})[0]["w"].tolist() == list(range(64))
