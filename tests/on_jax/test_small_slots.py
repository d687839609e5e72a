"""`Policy(slots=...)` in JAX: its bits and bytes, every way to resume, and what it refuses."""

import itertools
import pickle
from functools import cache
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch
from flax import nnx, serialization

import mpcore
import mpcore.jax as mp
import mpcore.torch
from mpcore import Checkpoint, Policy, _encodings, _rounding, rules
from mpcore.checkpoint.conversion import convert
from mpcore.kernels import reference
from mpcore.kernels.plan import Variant
from mpcore.kernels.small_slots import encoded
from tests.on_jax import bits, normal, quickly, spoiled, stepper, tree, types
from tests.on_jax.test_old_files import save_msgpack, save_orbax

SMALL = pytest.mark.parametrize("slots", ["bf16", "8bit"])
SHAPES = {"dense": {"kernel": (67, 63), "bias": (63,)}}  # The kernel's last block is short.


@cache
def built(slots):
    tx = mp.wrap(optax.adamw(0.01), precision=Policy("bf16", master="stochastic", slots=slots), accumulate=2)
    return tx.init(start := tree(0, 1, jnp.bfloat16, SHAPES)), start, quickly(stepper(tx))


def fresh(slots):
    return built(slots)[1::-1]


def trained(slots, seeds, run=None):
    run = run or fresh(slots)
    for seed in seeds:
        run = built(slots)[2](*run, tree(seed, shapes=SHAPES))
    return run


def moments(path):
    return Checkpoint.read(path).slots["dense.kernel"]


@rules.rule(slots=("z", "a"))  # Not in the order of a tree's keys.
def exact(w, g, z, a):
    """Its products are exact, so it does not matter which of them a compiler fuses with a sum."""
    return w - 0.25 * rules.sign(z) * (g / a > 1), 0.5 * z + g, 0.5 * a + abs(g)


@pytest.mark.parametrize(("slots", "shape"), [("bf16", (67, 63)), ("8bit", (67, 63)), ("8bit", (3, 24, 64))])
def test_the_slots_have_the_bits_of_the_numpy_reference(slots, shape):
    tx, variant = (
        mp.wrap(mp.from_rule(exact()), precision=Policy("fp32", slots=slots)),
        Variant(encoded(exact(), slots), "fp32", "fp32"),
    )
    row = list(map(np.zeros_like, reference.sample(variant, [np.prod(shape)])[0]))
    step, run = jax.jit(stepper(tx)), (params := {"w": jnp.zeros(shape)}, tx.init(params))
    for count in (1, 2, 3):
        row[1] = reference.sample(variant, [np.prod(shape)], count)[0][1]
        run = step(*step(*run, spoiled(params)), {"w": row[1].reshape(shape)})
        phase = _encodings.first_phase(_rounding.name_key("w"))
        row = reference.update(variant, row, [count, *variant.trace.numbers({})], 1.0, phase=phase)
    z, a = (jax.tree.leaves(run[1].slots[slot]) for slot in "za")
    found = [run[0]["w"], *itertools.chain(*zip(z, a, strict=True))]
    assert [np.asarray(x).tobytes() for x in found] == [x.tobytes() for x in (row[0], *row[2:])]


@pytest.mark.parametrize(
    ("master", "slots", "size"), [("stochastic", "8bit", 6.06), ("split", "8bit", 8.06), ("split", "bf16", 10)]
)
def test_adam_holds_the_promised_bytes_and_its_temporaries_fit_a_few_tensors(master, slots, size):
    tx = mp.wrap(optax.adam(1e-3), precision=Policy("bf16", master=master, slots=slots), clip_norm=1.0)
    params, count = [jax.ShapeDtypeStruct((256, 256), jnp.bfloat16)] * 6, 6 * 256 * 256
    run = params, jax.eval_shape(tx.init, params), params  # With the gradients.
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(run)) / count == pytest.approx(size, abs=0.01)
    if (master, slots) != ("split", "8bit") and jax.default_backend() == "cpu":
        step = jax.jit(stepper(tx, scaled=False), donate_argnums=(0, 1))
        memory = step.lower(*run).compile({"xla_backend_optimization_level": 0}).memory_analysis()
        assert memory.temp_size_in_bytes < 4 * 4 * 256 * 256  # All of the slots in fp32 would take 12 tensors.


def test_the_second_moment_falls_when_gradients_shrink():
    tx, w = mp.wrap(optax.adam(1.0), precision=Policy("fp32", slots="8bit")), jnp.zeros(4128)
    sizes, noise = np.where(np.arange(5500) < 1000, 1, 0.01), jnp.asarray(normal(w.size * 3))

    def gradient(step):  # Half of each block stays large.
        drawn = jax.lax.dynamic_slice(noise, (step * 37 % (2 * w.size),), w.shape)
        return drawn * jnp.where(jnp.arange(w.size) % 2, jnp.asarray(sizes)[step], 1)

    def last_v(tx):
        return jax.lax.fori_loop(0, len(sizes), lambda k, state: tx.update(gradient(k), state, w)[1], tx.init(w))

    found = jax.tree.leaves(jax.jit(lambda: last_v(tx))().inner[0].nu)
    found = _encodings.decode(found[0].reshape(-1, 32), found[1], "unsigned", jnp)
    ratios = np.sqrt(np.asarray(found, np.float32).reshape(-1) / last_v(optax.adam(1.0))[0].nu)[1::2]
    assert (np.abs(np.percentile(ratios, [2, 50, 98]) - 1) < 1 / 3).all()


@SMALL
def test_neither_a_micro_batch_nor_a_skipped_step_changes_a_bit(slots):
    params, state = run = trained(slots, (1, 2, 3, 4))
    assert types(run) == types(fresh(slots))
    for grads in (tree(5, shapes=SHAPES), spoiled(params)):
        run = built(slots)[2](*run, jax.tree.map(np.float32, grads))
        assert bits((run[0], run[1].inner)) == bits((params, state.inner))
    assert mp.stats(run[1]).skips == 1


@SMALL
@pytest.mark.parametrize("how", ["file", "pickle", "flax", "orbax", "flax's file", "orbax's folder", "converted"])
def test_it_resumes_exactly(slots, how, path):
    run, target = trained(slots, (1, 2, 3)), fresh(slots)
    if how == "pickle":
        resumed = pickle.loads(pickle.dumps(run))
    elif how == "flax":
        resumed = serialization.from_bytes(target, serialization.to_bytes(run))
    elif how == "orbax":
        save_orbax(path, run)
        resumed = ocp.StandardCheckpointer().restore(path, target)
    else:
        save = save_orbax if how.startswith("orbax") else save_msgpack
        mp.save(path, *run) if how == "file" else save(path, {"params": run[0], "opt_state": run[1]})
        if how == "converted":
            convert(path, path := path.with_name("converted"))
            assert Checkpoint.read(path).policy == Policy("bf16", master="stochastic", slots=slots)
        resumed = mp.load(path, *jax.eval_shape(lambda: target))[:2]
    assert bits(trained(slots, (4, 5, 6), resumed)) == bits(trained(slots, (4, 5, 6), run))


def test_flaxs_file_without_its_tops_is_refused(path):
    saved = serialization.to_state_dict(dict(zip(("params", "opt_state"), trained("8bit", (1, 2)), strict=True)))
    saved["opt_state"]["inner"]["0"]["mu"]["tops"] = {}
    save_msgpack(path, saved)
    with pytest.raises(mpcore.CheckpointError, match="'tops' for an 8-bit slot"):
        convert(path, path.with_name("converted"))


def test_an_nnx_optimizer_resumes_exactly(path):
    tx = mp.wrap(mp.from_rule(rules.lion()), precision=Policy("fp32", slots="8bit"))

    def start(seed):
        rngs = SimpleNamespace(params=lambda: None)  # JAX's generators take seconds to compile.
        model = nnx.Linear(67, 64, kernel_init=lambda _, shape, __: jnp.asarray(normal(*shape, seed=seed)), rngs=rngs)
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, mp.value_and_grad(lambda m: m(normal(67)).sum(), optimizer.opt_state)(model)[1])

    step(*(run := start(0)))
    mp.save(path, *run)
    save_orbax(folder := path.with_name("orbax"), nnx.state({"model": run[0], "optimizer": run[1]}))
    step(*run)
    for source in (path, folder):
        step(*(resumed := mp.load(source, *start(1))[:2]))
        assert bits((resumed[0], resumed[1].opt_state.inner)) == bits((run[0], run[1].opt_state.inner))


@pytest.mark.parametrize(("saved", "live"), list(itertools.permutations(["fp32", "bf16", "8bit"], 2)))
def test_a_file_loads_under_any_slots(saved, live, path):
    mp.save(path, *trained(saved, (1, 2)))
    mp.save(again := path.with_name("again"), *mp.load(path, *fresh(live))[:2])
    rounding = {"fp32": 0, "bf16": 2**-8 * (saved == "fp32"), "8bit": 2**-4}[live]
    for slot, expected in moments(path).items():
        floor = rounding * 2**-10 * np.abs(expected).max()
        np.testing.assert_allclose(moments(again)[slot], expected, rtol=rounding, atol=floor)
    width = {"fp32": 4, "bf16": 2, "8bit": 1.03}
    saving = (path.stat().st_size - again.stat().st_size) / (2 * 67 * 63)
    assert saving == pytest.approx(width[saved] - width[live], abs=0.02)


@SMALL
def test_the_slots_move_to_pytorch_and_back(slots, path):
    rule, run = rules.adamw(lr=0.01, weight_decay=1e-4), trained(slots, (1, 2, 3, 4))
    mp.save(path, *run, rule=rule)
    model = torch.nn.ModuleDict({"dense": torch.nn.Linear(67, 63)})
    plain = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=1e-4)
    opt = mpcore.torch.wrap(model, plain, precision=Policy("bf16", master="stochastic", slots=slots))
    mpcore.torch.load(path, model, opt)
    expected = moments(path)
    floor = (slots == "8bit") * 2**-15 * np.abs(expected["m"]).max()  # A transposed kernel has other blocks.
    np.testing.assert_allclose(opt.state_dict()["state"][0]["exp_avg"].float().T, expected["m"], rtol=0, atol=floor)
    mpcore.torch.save(path, model, opt)
    mp.save(path, *mp.load(path, *fresh(slots), rule=rule)[:2])
    np.testing.assert_allclose(moments(path)["m"], expected["m"], rtol=0, atol=floor)
    np.testing.assert_array_equal(moments(path)["v"], expected["v"])


LABELS = {"dense": {"kernel": "a", "bias": "b"}}


@pytest.mark.parametrize(
    "plain",
    [
        optax.rmsprop(0.01, momentum=0.5),
        optax.inject_hyperparams(optax.adadelta)(1.0),
        optax.partition({"a": optax.chain(optax.clip(1.0), optax.adagrad(0.01)), "b": optax.set_to_zero()}, LABELS),
        optax.flatten(optax.lion(0.01, mu_dtype=jnp.bfloat16)),
    ],
    ids=["rmsprop", "adadelta", "adagrad", "lion"],
)
def test_optaxs_other_states_follow_fp32_and_come_back_from_a_file(plain, path):
    tx, start = mp.wrap(plain, precision=Policy("fp32", slots="8bit")), tree(0, shapes=SHAPES)
    run, expected = (start, tx.init(start)), (start, plain.init(start))
    steps = quickly(stepper(tx)), quickly(stepper(plain, scaled=False))
    for grads in (tree(seed, shapes=SHAPES) for seed in (1, 2, 3)):
        run, expected = steps[0](*run, grads), steps[1](*expected, grads)
    found, moved = (x[0]["dense"]["kernel"] - start["dense"]["kernel"] for x in (run, expected))
    assert 0 < np.abs(found - moved).mean() < 0.03 * np.abs(moved).mean()
    assert all(x.dtype == jnp.uint8 for x in jax.tree.leaves(run[1]) if x.size > 4096)
    mp.save(path, *run)
    assert bits(mp.load(path, *run)[:2]) == bits(run)


@rules.rule(slots=("slow",))
def anchored(w, g, slow):
    return w - g + 0.1 * (slow - w), 0.5 * (slow + w)


@SMALL
@pytest.mark.parametrize(
    ("plain", "why"),
    [
        (optax.rmsprop(0.1, centered=True), "difference of its slots"),
        (mp.from_rule(rules.rmsprop(centered=True)), "divides by a difference"),
        (mp.from_rule(anchored()), "keeps weights in 'slow'"),
        (optax.adafactor(0.1), "'FactoredState'"),
        (optax.chain(optax.adam(0.1), optax.ema(0.9)), "'EmaState'"),
        (optax.MultiSteps(optax.adam(0.1), 2), "`accumulate`"),
        (optax.GradientTransformation(lambda _: jnp.zeros(()), optax.identity().update), "bare array"),
    ],
)
def test_a_transformation_that_cannot_have_them_is_refused_at_wrap(plain, why, slots):
    with pytest.raises(mpcore.ConfigError, match=f"slots='{slots}' cannot be had, because .*{why}"):
        mp.wrap(plain, precision=Policy("bf16", slots=slots))


def test_what_only_the_weights_show_is_refused_at_init():
    tx = mp.wrap(optax.masked(optax.adabelief(0.1), {"w": True}), precision=Policy("bf16", slots="8bit"))
    with pytest.raises(mpcore.ConfigError, match="'ScaleByBeliefState'"):
        tx.init({"w": jnp.zeros(3)})
    with pytest.raises(mpcore.ConfigError, match="slots of 'w' are complex64"):
        mp.wrap(optax.adam(0.1), precision=Policy("bf16", slots="bf16")).init({"w": np.zeros(5000, np.complex64)})


def test_a_state_for_other_slots_is_refused():
    with pytest.raises(mpcore.ConfigError, match="made for slots='bf16', found one for slots='8bit'"):
        trained("bf16", [1], fresh("8bit"))


@pytest.mark.skipif(not hasattr(optax.transforms._adding, "WeightDecaySchedule"), reason="an older Optax")
def test_a_schedule_of_the_weight_decay_is_no_obstacle():
    tx = mp.wrap(optax.adamw(0.1, weight_decay=optax.constant_schedule(0.1)), precision=Policy("bf16", slots="8bit"))
    assert {x.dtype.name for x in jax.tree.leaves(jax.eval_shape(tx.init, jnp.zeros(5000))) if x.size > 1} == {"uint8"}
