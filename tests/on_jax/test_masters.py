"""What the smaller masters add to the contract suite: their bytes, their bits, and leaves of several dtypes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mpcore
import mpcore.jax as mp
from mpcore import _rounding
from tests.on_jax import bits, stepper, types


def wrapped(plain, master, dtype="bf16"):
    return mp.wrap(plain, precision=mpcore.Policy(dtype, master=master, loss_scale=None))


def drawn(*shape):
    random = np.random.default_rng(0)
    return (random.standard_normal(shape) * 10.0 ** random.uniform(-9, 3, shape[1:])).astype(np.float32)


@pytest.mark.parametrize(("master", "expected"), [("copy", 16), ("split", 14), ("stochastic", 12)])
def test_adams_bytes_a_parameter(master, expected):
    tx, w = wrapped(optax.adam(1e-3), master), jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16)
    held = jax.tree.leaves((w, jax.eval_shape(tx.init, w), w))  # With the gradient.
    assert sum(x.size * x.dtype.itemsize for x in held) // w.size == expected


def test_split_masters_equal_copies_through_steps_in_one_program():
    values = drawn(6, 4096)

    def trained(master):
        tx, w = wrapped(optax.sgd(1.0), master), jnp.asarray(values[0], jnp.bfloat16)
        step = stepper(tx)  # Unrolled, so that a compiler could drop the rounding of the weights between steps.
        return jax.jit(lambda run: jax.lax.scan(lambda r, g: (step(*r, g), None), run, values[1:], unroll=True)[0])(
            (w, tx.init(w))
        )

    (w, state), expected = trained("split"), np.asarray(mp.masters(*trained("copy"))["params"])
    assert bits(mp.masters(w, state)["params"]) == bits(expected)
    np.testing.assert_array_equal(w.astype(jnp.float32), _rounding.split_weight(expected, np))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_stochastic_weights_have_the_bits_of_numpys(dtype):
    values, tx = drawn(4, 3, 5, 64), wrapped(optax.sgd(1.0), "stochastic", dtype)
    params = mp.cast({"a": {"w": values[0]}}, dtype)
    step, run, expected = jax.jit(stepper(tx)), (params, tx.init(params)), np.asarray(params["a"]["w"], np.float32)
    positions = np.arange(expected.size, dtype=np.int32).reshape(expected.shape)
    for count, gradient in enumerate(values[1:], 1):
        run = step(*step(*run, {"a": {"w": gradient * np.inf}}), {"a": {"w": gradient}})
        key = _rounding.step_key(np.array([_rounding.name_key("a.w")], np.int32), np.array([count], np.int32))
        expected = _rounding.dither(expected - gradient, key, positions, dtype, np)
        np.testing.assert_array_equal(mp.masters(*run)["a.w"], expected)


@pytest.mark.parametrize("master", ["split", "stochastic"])
def test_leaves_of_every_dtype_share_a_tree(master, path):
    params = {name: jnp.ones(shape, name) for name, shape in [("bfloat16", ()), ("float16", 3), ("float32", 3)]}
    tx = wrapped(optax.sgd(1e-5), master)
    with jax.numpy_rank_promotion("raise"):
        run = jax.jit(stepper(tx))(params, tx.init(params), params)
    assert types(run) == types((params, tx.init(params)))
    for name in params if master == "split" else ["float32"]:
        np.testing.assert_array_equal(mp.masters(*run)[name], np.float32(1 - 1e-5))
    mp.save(path, *run)
    assert {x.dtype for x in mpcore.Checkpoint.read(path).weights.values()} == {np.dtype(np.float32)}
    assert bits(mp.load(path, params, tx.init(params))[:2]) == bits(run)


def test_split_masters_need_under_one_temporary_byte_a_parameter():
    tx, params = wrapped(optax.adam(1e-3), "split"), [jax.ShapeDtypeStruct((512, 512), jnp.bfloat16)] * 10
    step = jax.jit(stepper(tx, scaled=False), donate_argnums=(0, 1))
    program = step.lower(params, jax.eval_shape(tx.init, params), params).compile()
    assert program.memory_analysis().temp_size_in_bytes < 10 * 512 * 512
