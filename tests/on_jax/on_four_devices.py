"""Tests that need four devices, which a process must ask for before JAX starts. `test_processes.py` runs them."""

import re
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import mpcore
import mpcore.jax as mp
from mpcore import rules
from tests.contract import fixed, random_arrays
from tests.contract.test_rules import everything
from tests.on_jax import bits, stepper

SHAPES = {"both": (128, 160), "rows": (8, 3), "columns": (3, 8), "whole": (5,)}
SPECS = {"both": P("x", "y"), "rows": P("x"), "columns": P(None, "y"), "whole": P()}
DTYPES = {"both": jnp.bfloat16, "rows": jnp.bfloat16, "columns": jnp.float32, "whole": jnp.bfloat16}
LAMB = mp.from_rule(rules.lamb(lr=0.1))


def mesh(kind=AxisType.Auto, shape=(2, 2)):
    return jax.make_mesh(shape, ("x", "y"), axis_types=(kind, kind))


def weights():
    return {name: jnp.asarray(x, DTYPES[name]) for name, x in random_arrays(SHAPES, 0).items()}


def sharded(tree, on):
    return {name: jax.device_put(x, NamedSharding(on, SPECS[name])) for name, x in tree.items()}


def wrapped(plain=LAMB, master="copy", **options):
    policy = mpcore.Policy("bf16", master=master, loss_scale=mpcore.LossScale(init_scale=8))
    return mp.wrap(plain, precision=policy, clip_norm=1.0, average=0.5, **options)


def specs_of(tx, state):
    def spec(leaf, spec):
        return None if leaf is None else spec

    options = {"transform_non_params": lambda _: P(), "is_leaf": lambda node: node is None}
    return optax.tree_map_params(tx, spec, state, SPECS, **options)


def trained(step, params, state, place=lambda grads: grads):
    """Three attempts, of which the second overflows in one shard."""
    for seed in (1, 2, 3):
        grads = random_arrays(SHAPES, seed)
        grads["rows"][-1, -1] = np.inf if seed == 2 else 1
        params, state = step(params, state, place(grads))
    return params, state


@cache
def on_one_device(plain, master):
    tx = wrapped(plain, master)
    return trained(jax.jit(stepper(tx)), weights(), tx.init(weights()))


def assert_as_on_one_device(run, plain=LAMB, master="copy"):
    expected = on_one_device(plain, master.replace("split", "copy"))
    stats = mp.stats(run[1])
    assert (stats.steps, stats.skips, stats.scale, stats.overflowed) == (2, 1, 4, ("rows",))
    assert stats.grad_norm == pytest.approx(mp.stats(expected[1]).grad_norm, rel=1e-5)
    for name, master in mp.masters(*expected).items():
        apart = ~np.isclose(np.asarray(mp.masters(*run)[name]), master, rtol=1e-5, atol=1e-6)
        apart |= ~np.isclose(*(np.asarray(mp.averages(*each)[name]) for each in (run, expected)), rtol=1e-5, atol=1e-6)
        assert apart.mean() < 1e-3, name  # The last bit of a norm may turn a rare random rounding.


def assert_laid_out(state, on):
    for keys, leaf in jax.tree.leaves_with_path(state):
        spec = SPECS.get(getattr(keys[-1], "key", None), P())
        assert leaf.sharding.is_equivalent_to(NamedSharding(on, spec), leaf.ndim), jax.tree_util.keystr(keys)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("around", [lambda init: init, jax.jit], ids=["eager", "jit"])
def test_a_new_state_is_sharded_as_its_parameters(kind, around):
    tx = wrapped(optax.chain(optax.adam(0.1), LAMB), accumulate=2)
    assert_laid_out(around(tx.init)(sharded(weights(), mesh(kind))), mesh(kind))


@pytest.mark.parametrize(("kind", "master"), [(AxisType.Auto, "split"), (AxisType.Explicit, "stochastic")])
def test_under_jit_a_step_gathers_nothing_and_equals_one_devices(kind, master):
    tx, on = wrapped(master=master), mesh(kind)
    params = sharded(weights(), on)
    with jax.set_mesh(on):
        state = tx.init(params)
        step = jax.jit(stepper(tx)).lower(params, state, sharded(random_arrays(SHAPES, 0), on)).compile()
        run = trained(step, params, state, lambda grads: sharded(grads, on))
    assert not re.search("all-gather|all-to-all|collective-permute", step.as_text())
    assert_laid_out(run, on)
    assert_as_on_one_device(run, master=master)


@pytest.mark.parametrize(("plain", "passes", "check_vma"), [(LAMB, 2, False), (mp.from_rule(everything()), 3, True)])
def test_under_shard_map_all_norms_are_global_at_one_collective_a_pass(plain, passes, check_vma):
    tx = wrapped(optax.chain(optax.identity(), plain), axis_name=("x", "y"))
    params = sharded(weights(), mesh())
    state = tx.init(params)
    specs = (SPECS, specs_of(tx, state))
    body = jax.shard_map(stepper(tx), mesh=mesh(), in_specs=(*specs, SPECS), out_specs=specs, check_vma=check_vma)
    step = jax.jit(body).lower(params, state, random_arrays(SHAPES, 0))
    assert step.as_text().count("all_reduce") == passes
    assert_as_on_one_device(trained(step.compile(), params, state), plain)


@pytest.mark.parametrize("check_vma", [True, False])
def test_under_shard_map_replicas_round_alike_and_shards_as_the_whole_would(check_vma):
    policy, specs = mpcore.Policy("bf16", master="stochastic"), {"rows": P(("x", "y")), "whole": P()}
    tx, alone = (mp.wrap(optax.sgd(1e-3), precision=policy, axis_name=axes) for axes in (("x", "y"), None))
    ones = {name: jnp.ones((64, 4), jnp.bfloat16) for name in specs}
    options = {"in_specs": (specs, P(), specs), "out_specs": (specs, P()), "check_vma": check_vma}
    found, _ = jax.jit(jax.shard_map(stepper(tx), mesh=mesh(), **options))(ones, tx.init(ones), ones)
    expected, _ = jax.jit(stepper(alone))(ones, alone.init(ones), ones)
    assert bits(found) == bits(expected)
    assert all(bits(shard.data) == bits(expected["whole"]) for shard in found["whole"].addressable_shards)


def test_under_shard_map_all_weights_may_be_replicas_along_one_of_the_axes():
    w = random_arrays(SHAPES, 0)["rows"]
    tx, alone = (wrapped(axis_name=axes) for axes in (("x", "y"), None))

    def update(tx, w):
        updates, state = tx.update(w, tx.init(w), w)
        return updates, state.grad_norm

    found = jax.shard_map(partial(update, tx), mesh=mesh(), in_specs=P("x"), out_specs=(P("x"), P()))
    for each, expected in zip(jax.jit(found)(w), jax.jit(partial(update, alone))(w), strict=True):
        np.testing.assert_allclose(each, expected, rtol=1e-5)


def test_a_state_may_be_made_under_shard_map():
    tx = wrapped(axis_name=("x", "y"))
    specs = specs_of(tx, jax.eval_shape(tx.init, weights()))
    assert_laid_out(jax.jit(jax.shard_map(tx.init, mesh=mesh(), in_specs=(SPECS,), out_specs=specs))(weights()), mesh())


def traced(tx, **options):
    state = jax.eval_shape(tx.init, weights())
    specs = (SPECS, specs_of(tx, state))
    body = jax.shard_map(stepper(tx), mesh=mesh(), in_specs=(*specs, SPECS), out_specs=specs, **options)
    return jax.eval_shape(body, weights(), state, weights())


def test_optaxs_own_norms_over_a_shard_are_refused():
    traced(wrapped(optax.adamw(0.1), axis_name=("x", "y")))
    traced(
        wrapped(
            optax.stateless(lambda grads, _: grads | {"whole": grads["whole"] / grads["whole"].sum()}),
            axis_name=("x", "y"),
        )
    )
    for plain in (optax.lamb(0.1), optax.chain(optax.clip_by_block_rms(1.0), LAMB)):
        with pytest.raises(mpcore.ConfigError, match="only its own shard"):
            traced(wrapped(plain, axis_name=("x", "y")))


def test_an_axis_that_was_left_out_is_refused():
    with pytest.raises(mpcore.ConfigError, match=r"'both'.* Name every axis"):
        traced(wrapped(axis_name="x"), check_vma=False)


def test_an_overflow_on_one_replica_skips_on_all():
    tx = mp.wrap(optax.sgd(1.0, momentum=0.5), precision=fixed(8), clip_norm=1.0, axis_name="x")
    step = jax.pmap(stepper(tx), axis_name="x")
    run = jax.tree.map(lambda x: np.stack([x, x]), (jnp.zeros(2), tx.init(jnp.zeros(2))))
    run = step(*run, np.array([[3, 4], [3, np.inf]], np.float32))
    params, state = jax.device_get(step(*run, np.array([[3, 4], [3, 4]], np.float32)))
    np.testing.assert_allclose(params, [[-0.6, -0.8]] * 2, rtol=1e-6)
    for device in range(2):
        stats = mp.stats(jax.tree.map(lambda x, device=device: x[device], state))
        assert (stats.scale, stats.skips, stats.grad_norm) == (4, 1, 5)


@pytest.fixture(scope="module")
def run():
    params, state = on_one_device(LAMB, "copy")
    layout = jax.tree.map(lambda spec: NamedSharding(mesh(), spec), (SPECS, specs_of(wrapped(), state)))
    return jax.device_put((params, state), layout)


@pytest.mark.parametrize(
    ("kind", "make"), [(AxisType.Auto, jax.eval_shape), (AxisType.Explicit, lambda init, params: init(params))]
)
def test_a_load_shards_the_state_as_the_parameters_now_are(run, kind, make, tmp_path):
    mp.save(path := tmp_path / "run", *run)
    params = sharded(weights(), other := mesh(kind, (1, 4)))
    *loaded, _ = mp.load(path, params, make(wrapped().init, params))
    assert_laid_out(loaded, other)
    assert bits(loaded) == bits(run)


def test_a_template_without_values_keeps_its_explicit_axes(run, tmp_path):
    mp.save(path := tmp_path / "run", *run)
    with jax.set_mesh(on := mesh(AxisType.Explicit)):
        *loaded, _ = mp.load(path, *jax.eval_shape(lambda x: (x, wrapped().init(x)), sharded(weights(), on)))
    assert_laid_out(loaded, on)
    assert bits(loaded) == bits(run)


def test_the_state_goes_through_orbax_to_another_mesh(run, tmp_path):
    params = sharded(weights(), other := mesh(shape=(4, 1)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", run)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", (params, wrapped().init(params)))
    assert_laid_out(restored, other)
    assert (bits(restored), mp.stats(restored[1])) == (bits(run), mp.stats(run[1]))


WIDE = {"both": (64, 128), "columns": (66, 64), "whole": (4100,), "rows": (8, 3)}


@cache
def small(**options):
    """Its products are exact, so every layout must give the same bytes."""
    rule = rules.rule(slots=("m",))(lambda w, g, m: (w - 0.25 * m, 0.5 * m + g))()
    tx = mp.wrap(mp.from_rule(rule), precision=mpcore.Policy("fp32", slots="8bit"), **options)
    return tx, lambda w, state: stepper(tx)(*stepper(tx)(w, state, w), w)


@cache
def small_on_one_device():
    (tx, steps), params = small(), random_arrays(WIDE, 0)
    return jax.jit(steps)(params, tx.init(params))


@pytest.mark.parametrize(("kind", "around"), [(AxisType.Auto, jax.jit), (AxisType.Explicit, lambda init: init)])
def test_under_jit_small_slots_are_sharded_and_have_one_devices_bytes(kind, around, tmp_path):
    (tx, steps), params = small(), sharded(random_arrays(WIDE, 0), on := mesh(kind))
    with jax.set_mesh(on):
        assert_laid_out(state := around(tx.init)(params), on)
        step = jax.jit(steps).lower(params, state).compile()
    assert not re.search("all-gather|all-to-all|collective-permute", step.as_text())
    mp.save(tmp_path / "run", *step(params, state))
    assert_laid_out(loaded := mp.load(tmp_path / "run", params, jax.eval_shape(tx.init, params))[:2], on)
    assert bits((loaded[0], loaded[1].inner)) == bits((small_on_one_device()[0], small_on_one_device()[1].inner))


def test_under_jit_codes_stay_sharded_where_their_blocks_straddle_shards():
    tx, w = small()[0], jax.device_put(np.ones((64, 70), np.float32), NamedSharding(mesh(), P(None, "y")))
    assert jax.jit(tx.update)(w, tx.init(w), w)[1].slots["m"].signed_codes.sharding == w.sharding


def test_under_shard_map_small_slots_need_whole_blocks():
    def run(shapes, specs):
        (tx, steps), params = small(axis_name=("x", "y")), random_arrays(shapes, 0)
        options = {"transform_non_params": lambda _: P(), "is_leaf": lambda node: node is None}
        state = tx.init(params)
        both = specs, optax.tree_map_params(tx, lambda x, spec: None if x is None else spec, state, specs, **options)
        return jax.jit(jax.shard_map(steps, mesh=mesh(), in_specs=both, out_specs=both))(params, state)

    (params, state), expected = run(WIDE, SPECS | {"both": P(("x", "y"))}), small_on_one_device()
    for name in ("both", "whole", "rows"):  # Shards of columns number their elements in another order.
        assert bits(params[name]) == bits(expected[0][name])
    np.testing.assert_allclose(params["columns"], expected[0]["columns"], rtol=0.05)
    assert state.slots["m"].signed_codes["columns"].dtype == jnp.uint8
    with pytest.raises(mpcore.ConfigError, match="whole blocks of 32"):
        run({"w": (4156,)}, {"w": P("x")})
