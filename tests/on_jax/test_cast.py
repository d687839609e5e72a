import warnings
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mpcore
import mpcore.jax as mp
from tests.on_jax import quickly

ONE = np.ones(1, np.float32)


def test_only_floating_arrays_change_and_containers_stay():
    others = [jnp.array([30001]), np.array([True]), jax.random.key(0), jnp.ones(1, jnp.complex64), 0.1, "relu", None]
    found = mp.cast(OrderedDict(z=np.ones(1), others=others), jnp.bfloat16)
    assert (type(found), list(found), found["z"].dtype) == (OrderedDict, ["z", "others"], jnp.bfloat16)
    assert all(a is b for a, b in zip(found["others"], others, strict=True))


@pytest.mark.parametrize(
    "around", [lambda p: p, lambda p: {"params": p}, lambda p: (p, ONE), lambda p: ({"params": p}, {"x": ONE})]
)
def test_keep_fp32_names_the_bare_models_paths(around):
    params = {"body": {"bias": ONE, "kernel": ONE}, "head": {"kernel": ONE.astype(np.float16)}}
    found = jax.tree.leaves(mp.cast(around(params), mpcore.Policy("fp16", keep_fp32=["head", "*.bias"])))
    assert [x.dtype.itemsize for x in found] == [4, 2, 4, 2][: len(found)]


def test_a_glob_that_matches_nothing_warns_unless_nothing_has_a_name():
    policy = mpcore.Policy("fp16", keep_fp32=["haed"])
    with pytest.warns(UserWarning, match="'haed'"):
        mp.cast({"head": ONE}, policy)
    assert mp.cast(ONE, policy).dtype == mp.cast((ONE, ONE), policy)[1].dtype == jnp.float16


def test_an_abstract_tree_is_cast_to_a_template():
    assert mp.cast(jax.ShapeDtypeStruct((2,), jnp.float32), "bf16") == jax.ShapeDtypeStruct((2,), jnp.bfloat16)


def test_a_weight_beyond_fp16s_range_is_refused_and_a_batch_is_not():
    params = {"gain": ONE * 1e5, "mask": -np.inf * ONE, "edge": ONE * 65519}
    with pytest.raises(mpcore.ConfigError, match=r"^'gain' would become infinite"):
        mp.cast(params, "fp16")
    with pytest.raises(mpcore.ConfigError, match=r"^'gain' would become infinite"):
        jax.eval_shape(lambda: mp.cast(params, "fp16"))
    assert mp.cast(params, mpcore.Policy("fp16", keep_fp32=["gain"]))["gain"] == 1e5
    assert mp.cast(({"w": ONE}, jnp.array(1e5)), "fp16")[1] == np.inf  # Its step is skipped.


STEPS, EYE = np.arange(984, 1000)[:, None], np.eye(4, dtype=np.float32)


def gradients(function, policy="bf16"):
    half = mp.cast({"rates": EYE[0], "kernel": 2 * EYE}, policy)
    state = jax.eval_shape(mp.wrap(optax.sgd(1.0), precision=policy).init, half)
    return quickly(lambda state: mp.value_and_grad(lambda p: function(p).sum(), state)(half)[1]), state


@pytest.mark.parametrize(
    ("message", "kept", "angles"),
    [
        ("'rates' have 16 bits", "rates", lambda p: STEPS.astype(np.float32) * p["rates"]),
        ("cannot tell 997", "kernel", lambda p: jnp.asarray(STEPS).astype(p["kernel"].dtype) * EYE[0]),
    ],
)
def test_angles_that_16_bits_spoil_are_told_of_with_a_way_out(message, kept, angles):
    def function(p):
        return jnp.sin(p["rates"] * (jnp.sin(angles(p)) @ p["kernel"] + p["rates"]))  # The outer one is sound.

    with pytest.warns(UserWarning, match=f"{message}.*keep_fp32"):
        jax.eval_shape(*gradients(function))
    with warnings.catch_warnings(action="error"):
        jax.eval_shape(*gradients(function, mpcore.Policy("bf16", keep_fp32=[kept])))


def test_a_factorisation_may_read_a_16_bit_weight_and_an_error_about_dtypes_names_a_way_out():
    step, state = gradients(lambda p: jnp.linalg.slogdet(p["kernel"])[1])
    assert (step(jax.tree.map(jnp.zeros_like, state))["kernel"] == EYE / 2).all()
    with pytest.raises(TypeError, match=r"mpcore: .*keep_fp32"):
        jax.eval_shape(*gradients(lambda p: jax.lax.add(p["kernel"], EYE)))


def test_outside_jit_a_table_is_refused_by_its_use_and_not_by_its_name():
    def gradient(name, rows):
        return jax.grad(lambda p: jnp.take(mp.cast(p, "bf16")[name], rows).astype("float32").sum())(
            {name: jnp.ones(40)}
        )

    with pytest.raises(mpcore.ConfigError, match="'wte' would be summed in 16 bits"):
        gradient("wte", jnp.zeros(40, int))
    assert (gradient("embedding", jnp.arange(40))["embedding"] == 1).all()
