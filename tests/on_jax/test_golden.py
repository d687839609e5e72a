"""The state tree as the first release stored it, through Flax, Orbax and pickle. Never write these files again."""

import pickle
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import mpcore
import mpcore.jax as mp
from mpcore import rules
from tests.on_jax import bits, stepper

DATA = Path(__file__).parents[1] / "data"


def wrapped(plain, master, accumulate):
    policy = mpcore.Policy("fp16", master=master, loss_scale=mpcore.LossScale(init_scale=1024))
    return mp.wrap(plain, precision=policy, accumulate=accumulate)


TRANSFORMATIONS = {
    "copy": wrapped(optax.adam(0.125), "copy", 1),
    "param": wrapped(mp.from_rule(rules.adam(lr=0.125)), "param", 2),
}


def start(tx):
    params = {"half": jnp.array([1, 2], jnp.float16), "full": jnp.array([1, 2], jnp.float32)}
    return params, tx.init(params)


def through_flax(target, folder):
    return serialization.from_bytes(target, (DATA / "golden-v1-jax-state.msgpack").read_bytes())


def through_orbax(target, folder):
    shutil.unpack_archive(DATA / "golden-v1-jax-state-orbax.zip", folder)
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder, target)


@pytest.mark.parametrize("restore", [through_flax, through_orbax])
def test_a_state_tree_of_the_first_release_goes_on(restore, tmp_path):
    runs = restore({name: start(tx) for name, tx in TRANSFORMATIONS.items()}, tmp_path)
    for name, (params, state) in runs.items():
        # It skipped a step, and took one on gradients of 1. The window of "param" holds a gradient of -0.5.
        grads = dict.fromkeys(params, jnp.full(2, -1.0 if name == "copy" else -0.5))
        params, state = jax.jit(stepper(TRANSFORMATIONS[name]))(params, state, grads)
        stats = mp.stats(state)
        assert (stats.scale, stats.steps, stats.skips, stats.overflowed) == (512, 2, 1, ("full", "half"))
        for master in mp.masters(params, state).values():
            np.testing.assert_allclose(master, np.array([0.875, 1.875]) + 0.125 / 19, atol=1e-5)


@pytest.mark.filterwarnings("ignore:numpy.core:DeprecationWarning")
@pytest.mark.parametrize(
    ("name", "tx"),
    [
        ("fp16 weights", mp.wrap(optax.adam(1e-4), precision="fp16")),
        ("bf16 weights", mp.wrap(mp.from_rule(rules.adam(lr=1e-4)), precision="bf16", accumulate=2)),
        ("fp32 weights", mp.wrap(optax.adam(1e-4), precision="fp16")),
    ],
)
def test_a_pickle_from_when_copies_were_the_default_opens_whole_and_goes_on_in_a_loop(name, tx):
    saved = pickle.loads((DATA / "golden-v1-jax-states.pickle").read_bytes())[name]
    run = saved["params"], saved["state"]
    assert {key: x.tolist() for key, x in mp.masters(*run).items()} == saved["masters"]
    assert [x[:2] for x in bits(run[1])] == [x[:2] for x in bits(tx.init(run[0]))]

    def step(run, gradient):
        return stepper(tx)(*run, jax.tree.map(lambda x: jnp.full(x.shape, gradient), run[0])), None

    run, _ = jax.jit(lambda run: jax.lax.scan(step, run, jnp.array([0.75, -0.25, 0.5])))(run)
    assert {key: x.tolist() for key, x in mp.masters(*run).items()} == saved["masters after 0.75, -0.25 and 0.5"]
    assert mp.stats(run[1]).skips == 1
