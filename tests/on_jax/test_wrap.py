"""`wrap` around Optax's own transformations, against the same transformations alone in fp32."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mpcore
import mpcore.jax as mp
from tests.contract import fixed
from tests.on_jax import bits, spoiled, stepper, tree, types
from tests.references import assert_same_path

WARM_UP = optax.linear_schedule(0.01, 0.1, 5)
TRANSFORMATIONS = {
    "chain": optax.chain(optax.trace(0.5), optax.clip(0.5), optax.sgd(WARM_UP, momentum=0.9)),
    "masks": optax.multi_transform(
        {"slow": optax.adamw(0.01, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)), "fast": optax.lion(0.1)},
        {"dense": {"kernel": "slow", "bias": "fast"}},
    ),
    "injected": optax.inject_hyperparams(optax.rmsprop)(WARM_UP, momentum=0.5),
    "factored": optax.adafactor(0.1, min_dim_size_to_factor=2),
    "noise": optax.noisy_sgd(0.1, key=jax.random.key(0)),
    "aliasing": optax.contrib.schedule_free_sgd(0.1),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_any_transformation_follows_itself_through_skips_and_a_resume(name, path):
    plain, size = TRANSFORMATIONS[name], 2.0**-24  # Only tiny gradients show that they were unscaled first.
    tx = mp.wrap(plain, precision=mpcore.Policy("fp16", loss_scale=1 / size))
    step, reference = jax.jit(stepper(tx), donate_argnums=(0, 1)), jax.jit(stepper(plain, scaled=False))
    start = jax.tree.map(jnp.zeros_like, tree(0)) if name in ("chain", "aliasing") else tree(0)
    params, expected = mp.cast(start, "fp16") if name != "chain" else jax.tree.map(jnp.copy, start), start
    state, plain_state = tx.init(params), plain.init(expected)
    first = types(state)
    for seed in range(1, 4):
        before = bits((params, state.inner, state.masters))
        params, state = step(params, state, spoiled(start))
        assert bits((params, state.inner, state.masters)) == before
        params, state = step(params, state, tree(seed, size))
        expected, plain_state = reference(expected, plain_state, tree(seed, size))
    flat = [{f"dense.{k}": np.asarray(x) for k, x in each["dense"].items()} for each in (expected, start)]
    assert_same_path(mp.masters(params, state), *flat)

    mp.save(path, params, state)
    *resumed, _ = mp.load(path, params, tx.init(params))
    assert types(resumed[1]) == types(state) == first
    assert bits(step(*resumed, tree(9, size))) == bits(step(params, state, tree(9, size)))


def test_extra_arguments_reach_a_line_search_and_an_overflow_does_not():
    def loss(w):
        return jnp.sum((w - 3) ** 2)

    tx = mp.wrap(optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(8)), precision=fixed(16384))

    def step(carry, _):
        w, state = carry
        grads = jax.grad(lambda w: mp.scale(loss(mp.cast(w, "fp32")), state))(w)
        extra = {"value": loss(mp.cast(w, "fp32")), "grad": mp.unscale(grads, state), "value_fn": loss}
        updates, state = tx.update(grads, state, w, **extra)
        return (optax.apply_updates(w, updates), state), None

    w = jnp.zeros(2, jnp.float16)
    (w, state), _ = jax.lax.scan(step, (w, tx.init(w)), length=30)
    assert mp.stats(state).skips == 1
    np.testing.assert_allclose(w, 3, atol=0.01)


def test_lookahead_has_more_weights_than_gradients():
    plain = optax.lookahead(optax.sgd(0.5), 2, 0.5)
    tx = mp.wrap(plain, precision=fixed(8))
    params = optax.LookaheadParams.init_synced(jnp.ones(2, jnp.float16))
    step, run = jax.jit(stepper(tx)), (params, tx.init(params))
    for _ in range(2):
        run = step(*run, jnp.ones(2))
    assert run[0].slow.tolist() == run[0].fast.tolist() == [0.5, 0.5]


def test_a_schedule_waits_on_skipped_steps():
    tx = mp.wrap(optax.adam(WARM_UP), precision="fp16")
    step, run = jax.jit(stepper(tx)), (tree(0), tx.init(tree(0)))
    for attempt in range(1, 11):
        run = step(*run, spoiled(tree(0)) if attempt in (1, 2, 6) else tree(attempt))
    assert [int(count) for _, count in optax.tree.get_all_with_path(run[1].inner, "count")] == [7, 7]


def test_optax_can_set_an_injected_hyperparameter_through_the_wrapper():
    tx, w = mp.wrap(optax.inject_hyperparams(optax.sgd)(1.0), precision="fp16"), {"w": 1.0}
    state = optax.tree.set(tx.init(w), learning_rate=jnp.float32(0.25))
    assert mp.masters(*jax.jit(stepper(tx))(w, state, w)) == {"w": 0.75}


def test_a_step_needs_no_implicit_promotion():
    tx = mp.wrap(mp.from_rule(mpcore.rules.lamb()), precision="fp16", clip_norm=1.0, accumulate=2)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        updates, _ = jax.eval_shape(
            tx.update, tree(1, dtype="float16"), tx.init(half := tree(0, dtype="float16")), half
        )
    assert updates["dense"]["bias"].dtype == jnp.float32


def test_accumulation_keeps_one_type_under_scan_and_counts_once(path):
    tx = mp.wrap(optax.adam(0.1), precision="bf16", accumulate=2)
    params, step = tree(0, dtype=jnp.bfloat16), stepper(tx)
    calls = [tree(1), tree(2), tree(3), spoiled(tree(0)), tree(4)]
    stacked = jax.tree.map(lambda *x: np.stack(x), *calls)

    def body(run, grads):
        run = step(*run, grads)
        return run, (mp.stats(run[1]).steps, mp.stats(run[1]).skipped)

    (params, state), (steps, skipped) = jax.lax.scan(body, (params, tx.init(params)), stacked)
    assert (steps.tolist(), skipped.tolist()) == ([0, 1, 1, 1, 1], [False, False, False, True, True])
    assert state.inner[0].nu["dense"]["bias"].dtype == jnp.float32
    total = calls[0]["dense"]["bias"] + calls[1]["dense"]["bias"]
    np.testing.assert_allclose(state.inner[0].mu["dense"]["bias"], 0.1 * total, rtol=1e-6)

    mp.save(path, params, state)  # In the middle of a window.
    *resumed, _ = mp.load(path, params, tx.init(params))
    assert bits(resumed) == bits((params, state))
    assert types(resumed[1]) == types(tx.init(params))


def test_two_transformations_each_unscale_by_their_own_scale():
    tx = mp.wrap(optax.sgd(1.0), precision=fixed(1024))
    step, w = jax.jit(stepper(tx)), jnp.zeros(())
    (a, first), (b, second) = step(w, tx.init(w), jnp.float32(jnp.inf)), step(w, tx.init(w), jnp.float32(1))
    assert (a, b, mp.stats(first).scale, mp.stats(second).scale) == (0, -1, 512, 1024)


def test_a_gradient_penalty_is_unscaled_out_of_place():
    w = jnp.array([3.0, 4.0])
    state = mp.wrap(optax.sgd(1.0), precision=fixed(1024)).init(w)

    def penalty(w):
        inner = jax.grad(lambda x: mp.scale(w @ x, state))(jnp.ones(2))
        return (jnp.linalg.norm(mp.unscale(inner, state)) - 1) ** 2

    value, grads = jax.jit(jax.value_and_grad(lambda w: mp.scale(penalty(w), state)))(w)
    assert value / 1024 == pytest.approx(16)
    np.testing.assert_allclose(mp.unscale(grads, state), [4.8, 6.4], rtol=1e-6)


def test_scaling_and_unscaling_happen_in_fp32():
    state = mp.wrap(optax.sgd(1.0), precision="fp16").init(jnp.zeros(1))
    assert mp.scale(jnp.float16(2), state) == 2**17
    assert mp.unscale({"w": jnp.float16(2**-20)}, state) == {"w": 2**-36}


def test_integer_leaves_and_an_infinite_weight_are_left_alone():
    params = {"ids": jnp.array([30001]), "mask": jnp.array([-jnp.inf, 1], jnp.float16), "off": None, "heads": 3}
    tx = mp.wrap(optax.sgd(0.5), precision=fixed(8))
    state = tx.init(params)
    grads = jax.grad(lambda p: mp.scale(p["mask"][1], state), allow_int=True)(params)
    after = optax.apply_updates(params, tx.update(grads, state, params)[0])
    assert (after["ids"].tolist(), after["mask"].tolist(), after["heads"]) == ([30001], [-np.inf, 0.5], 3)


def test_a_skip_keeps_the_sign_of_a_zero():
    params = {"a": jnp.array([-0.0, 0.0]), "b": jnp.array([-0.0, 0.0], jnp.float16)}
    tx = mp.wrap(optax.sgd(1.0), precision="fp16")
    assert bits(jax.jit(stepper(tx))(params, tx.init(params), spoiled(params))[0]) == bits(params)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_weights_are_always_their_rounded_masters(dtype):
    random = np.random.default_rng(0)
    values = (random.standard_normal((6, 4096)) * 10.0 ** random.uniform(-9, 3, 4096)).astype(np.float32)
    tx = mp.wrap(optax.sgd(1.0), precision=mpcore.Policy(dtype, loss_scale=None))
    w = jnp.asarray(values[0], dtype)
    step, state, expected = jax.jit(stepper(tx)), tx.init(w), np.asarray(w, np.float32)
    for gradient in values[1:]:
        w, state = step(w, state, gradient)
        expected = expected - gradient
        np.testing.assert_array_equal(mp.masters(w, state)["params"], expected)
        np.testing.assert_array_equal(w, expected.astype(dtype))


def test_the_norm_is_right_over_all_of_fp32_and_every_overflow_is_named():
    random, tx = np.random.default_rng(0), mp.wrap(optax.sgd(1.0), precision="fp32", clip_norm=1e-3)
    shapes = {"large": (3, 7001), "small": (5,)}  # Whole blocks and a tail.
    zeros, step = {k: jnp.zeros(x) for k, x in shapes.items()}, jax.jit(stepper(tx))
    for exponent in range(-33, 37, 3):
        grads = {k: (random.standard_normal(x) * 10.0**exponent).astype(np.float32) for k, x in shapes.items()}
        norm = np.sqrt(sum(np.square(x, dtype=float).sum() for x in grads.values()))
        params, state = step(zeros, tx.init(zeros), grads)
        assert mp.stats(state).grad_norm == pytest.approx(norm, rel=2e-6, abs=0)
        np.testing.assert_allclose(params["small"], -grads["small"].astype(float) * min(1, 1e-3 / norm), rtol=3e-6)
        name = random.choice(list(shapes))
        grads[name].flat[random.integers(grads[name].size)] = random.choice([np.nan, np.inf, -np.inf])
        assert mp.stats(step(params, state, grads)[1]).overflowed == (name,)


def test_a_leaf_of_more_than_2_to_the_31_elements_compiles():
    tx, w = mp.wrap(optax.sgd(1.0), precision="fp16"), jax.ShapeDtypeStruct((2**31 + 1,), jnp.float16)
    program = jax.jit(stepper(tx, scaled=False)).lower(w, jax.eval_shape(tx.init, w), w).compile()
    assert program.memory_analysis().output_size_in_bytes // w.size == 2 + 4


def test_outside_jit_a_stall_raises_and_may_be_recovered_from():
    tx, w = mp.wrap(optax.sgd(1.0), precision=fixed(8, max_skips=2)), {"w": jnp.zeros(1)}
    step, run = stepper(tx), (w, tx.init(w))
    for _ in range(2):
        run = step(*run, spoiled(w))
    assert jax.jit(lambda state: mp.stats(state).stalled)(run[1])
    with pytest.raises(mpcore.StalledError, match="'w'"):
        step(*run, spoiled(w))
    assert not mp.stats(step(*run, w)[1]).stalled


def test_a_model_learns_with_loss_scaling_and_not_without():
    x = np.random.default_rng(0).standard_normal((32, 4)).astype(np.float32)
    y = x @ np.array([1, -2, 0.5, 3], np.float32)

    def error(w):
        return jnp.mean((jnp.dot(*mp.cast((x, w), "fp16")).astype(jnp.float32) - y) ** 2)

    def trained(loss_scale):
        tx = mp.wrap(optax.adam(0.1, eps=1e-16), precision=mpcore.Policy("fp16", loss_scale=loss_scale))

        def step(_, run):  # The loss is weighted as one term among very many would be.
            w, state = run
            updates, state = tx.update(jax.grad(lambda w: mp.scale(1e-8 * error(w), state))(w), state, w)
            return optax.apply_updates(w, updates), state

        return error(jax.lax.fori_loop(0, 200, step, (jnp.zeros(4), tx.init(jnp.zeros(4))))[0])

    assert trained("auto") < 1e-3
    assert trained(None) == error(jnp.zeros(4)) > 1


def test_float64_stays_float64():
    with jax.enable_x64() if hasattr(jax, "enable_x64") else jax.experimental.enable_x64():
        tx, w = mp.wrap(mp.from_rule(mpcore.rules.sgd(lr=1)), precision="fp16"), jnp.ones(2, jnp.float64)
        state = tx.init(w)
        w, after = jax.jit(stepper(tx))(w, state, w * 1e-12)
        assert types(after) == types(state)
        assert w.tolist() == [1 - 1e-12] * 2


def test_a_state_that_starts_from_an_integer_is_not_truncated():
    summing = optax.GradientTransformation(lambda _: 0, lambda grads, total, _: (grads, total + grads))
    tx, w = mp.wrap(summing, precision=fixed(8)), jnp.float32(0.25)
    assert jax.jit(stepper(tx))(w, tx.init(w), w)[1].inner == 0.25


def test_extra_arguments_reach_any_update_that_takes_them():
    def init(_):
        return optax.EmptyState()

    def named(grads, state, params=None, *, rate=1.0):
        return grads * rate, state

    def every(grads, state, params=None, **extra):
        return grads * extra.get("rate", 1.0), state

    w = jnp.float32(1)
    multi = optax.MultiSteps(optax.GradientTransformationExtraArgs(init, every), 1)
    for plain, expected in [(optax.GradientTransformation(init, named), 4), (multi, 4), (optax.identity(), 2)]:
        tx = mp.wrap(plain, precision=fixed(8))
        assert stepper(tx)(w, tx.init(w), w, rate=3.0, unused=None)[0] == expected


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_tree_map_params_reaches_masters_slots_and_sums(dtype):
    mask = {"dense": {"kernel": True, "bias": False}}
    plain = optax.chain(optax.adam(0.1), mp.from_rule(mpcore.rules.lion(), decay_mask=mask))
    tx, params = mp.wrap(plain, precision="fp16", accumulate=2), tree(0, dtype=dtype)
    state, names = tx.init(params), {"dense": {"kernel": "kernel", "bias": "bias"}}
    tx.init({"dense": {"bias": jnp.zeros(1)}})
    labels = optax.tree_map_params(tx, lambda _, name: name, state, names, transform_non_params=lambda _: "other")
    assert jax.tree.structure(labels) == jax.tree.structure(state)
    assert jax.tree.leaves(labels).count("kernel") == 4 + (dtype == "float16")
    assert (labels.inner[0][0].nu, labels.scaler.scale) == (names, "other")
    assert mp.stats(optax.tree_map_params(tx.init, jnp.ones_like, state)) == mp.stats(state)


def test_optaxs_helpers_read_the_fields_of_the_inner_state():
    plain, w = optax.contrib.schedule_free_adamw(0.1), jnp.linspace(1.0, 2.0, 4)

    def evaluated(tx):
        run = jax.lax.fori_loop(0, 5, lambda _, run: stepper(tx, scaled=False)(*run, run[0]), (w, tx.init(w)))
        return optax.contrib.schedule_free_eval_params(run[1], run[0])

    np.testing.assert_allclose(evaluated(tx := mp.wrap(plain, precision="bf16")), evaluated(plain), rtol=1e-6)
    with pytest.raises(AttributeError, match="`inner`"):
        _ = tx.init(w).hyperparams


def test_gradients_are_measured_alike_whether_the_same_program_made_them_or_not():
    tx, shapes = mp.wrap(optax.sgd(1.0), precision="bf16"), {"a": (5,), "large": (3, 7001), "z": (2, 2)}

    @jax.jit
    def measured(given):
        state = tx.init(given)
        first = tx.update(given, state, given)[1]
        made = jax.grad(lambda p: optax.tree.vdot(p, given))(given)
        return first, tx.update(made, state, given)[1]

    for size in (1e-25, 1, 1e25):
        assert bits((states := measured(tree(0, size, shapes=shapes)))[0]) == bits(states[1])
    assert mp.stats(measured(tree(0, shapes=shapes) | {"z": np.full((2, 2), np.inf, "f")})[1]).overflowed == ("z",)
