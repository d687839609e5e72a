"""Checks that need two devices, which a process must ask for before JAX starts."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import mpcore.jax as mp
from tests.contract import fixed
from tests.on_jax import stepper

jax.config.update("jax_num_cpu_devices", 2)
MESH = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
TX = mp.wrap(optax.sgd(1.0, momentum=0.5), precision=fixed(8), clip_norm=1.0, axis_name="x")
SIZE = 2**16


def an_overflow_on_one_replica_skips_on_both():
    step = jax.pmap(stepper(TX), axis_name="x")
    run = jax.tree.map(lambda x: np.stack([x, x]), (jnp.zeros(2), TX.init(jnp.zeros(2))))
    run = step(*run, np.array([[3, 4], [3, np.inf]], np.float32))
    params, state = jax.device_get(step(*run, np.array([[3, 4], [3, 4]], np.float32)))
    np.testing.assert_allclose(params, [[-0.6, -0.8]] * 2, rtol=1e-6)
    for device in range(2):
        stats = mp.stats(jax.tree.map(lambda x, device=device: x[device], state))
        assert (stats.scale, stats.skips, stats.grad_norm) == (4, 1, 5)


def shards_add_up_and_replicas_count_once(path):
    params = {"shard": jnp.zeros(SIZE, jnp.float16), "whole": jnp.zeros(1)}
    run = (params, TX.init(params))
    specs = jax.tree.map(lambda x: jax.P("x") if x.size == SIZE else jax.P(), run)
    step = jax.jit(jax.shard_map(stepper(TX), mesh=MESH, in_specs=(*specs, specs[0]), out_specs=specs))
    grads = {"shard": np.full(SIZE, 3 / SIZE**0.5, np.float32), "whole": np.array([4], np.float32)}
    run = step(*run, grads)
    grads["shard"] = np.append(grads["shard"][1:], np.float32("nan"))
    assert mp.stats(run[1]).grad_norm == 5
    run = step(*run, grads)
    assert (mp.stats(run[1]).scale, mp.stats(run[1]).overflowed) == (4, ("shard",))
    np.testing.assert_allclose(mp.masters(*run)["shard"], -0.6 / SIZE**0.5, rtol=1e-6)

    mp.save(path, *run)
    for found, expected in zip(jax.tree.leaves(mp.load(path, *run)), jax.tree.leaves(run), strict=True):
        assert found.sharding == expected.sharding


if __name__ == "__main__":
    an_overflow_on_one_replica_skips_on_both()
    shards_add_up_and_replicas_count_once(sys.argv[1])
