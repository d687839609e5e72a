"""One process of several, with one device each: python -m tests.on_jax.one_of_several TASK RANK COUNT PORT FOLDER"""

import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding

import mpcore
import mpcore.jax as mp
from mpcore import rules
from mpcore.checkpoint import container
from tests.contract import random_arrays
from tests.on_jax import bits, stepper

SHAPES = {"a": (6, 4), "b": (6, 4), "full": (12,), "whole": (5,)}


def wrapped(clip_norm=1.0):
    policy = mpcore.Policy("bf16", master="split", keep_fp32=["full"], loss_scale=mpcore.LossScale(init_scale=8))
    plain = optax.chain(mp.from_rule(rules.lamb(lr=0.1)), optax.trace(0.5))
    return mp.wrap(plain, precision=policy, clip_norm=clip_norm)


def everywhere(tree):
    """Sharded by rows over all the devices there are, but for "whole"."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
    specs = {name: jax.P() if name == "whole" else jax.P("x") for name in tree}
    return {
        name: jax.make_array_from_callback(x.shape, NamedSharding(mesh, specs[name]), x.__getitem__)
        for name, x in tree.items()
    }


def start(seed):
    drawn = random_arrays(SHAPES, seed)
    params = everywhere({name: x if name == "full" else x.astype(jax.numpy.bfloat16) for name, x in drawn.items()})
    return params, wrapped().init(params)


def train(run, steps):
    step = jax.jit(stepper(wrapped()))
    for seed in steps:
        grads = random_arrays(SHAPES, seed)
        grads["a"][-1, -1] = np.inf if seed == 2 else 1  # In the last process's shard.
        run = step(*run, everywhere(grads))
    return run


def local(tree):
    return bits(jax.tree.map(lambda x: x.addressable_data(0), tree))


def begin(rank, folder):
    path, run = folder / "begun", train(start(0), [1, 2, 3])
    extra = {"average": run[0]["full"], "rank": rank, **({"only": np.ones(2)} if rank == 0 else {})}
    with mock.patch.object(container, "write", wraps=container.write) as write:
        mp.save(path, *run, extra=extra)
    assert write.call_count == (rank == 0)
    assert local(mp.load(path, *start(9))[:2]) == local(run)
    fail_alone(rank, path, train(run, [4]))


def fail_alone(rank, path, run):
    """Whichever process meets the fault, all raise, and all stay in step for the next call."""
    whole = path.read_bytes()
    with pytest.raises(mpcore.CheckpointError, match="Nothing is pickled"):
        mp.save(path, *run, extra=object() if rank == 1 else None)
    with pytest.raises(mpcore.CheckpointError, match="No such file"):
        mp.save(path.parent / "nowhere" / "run", *run)
    midway = mock.patch.object(container, "pieces", side_effect=[[], [], OSError(28, "No space left on device")])
    with midway, pytest.raises(mpcore.CheckpointError, match="No space left"):
        mp.save(path, *run)
    with pytest.raises(mpcore.CheckpointError, match="No such file"):
        mp.load(path if rank == 0 else path.with_name("absent"), *run)
    mp.save(path.with_name("later"), *run)
    with pytest.raises(mpcore.CheckpointError, match="differ in the file"):
        mp.load(path if rank == 0 else path.with_name("later"), *run)
    with pytest.raises(mpcore.ConfigError, match="differ in the arguments of `wrap`"):
        wrapped(clip_norm=1.0 + rank).init(run[0])
    assert path.read_bytes() == whole


def resume(rank, folder):
    template = start(9)
    *run, extra = mp.load(folder / "begun", template[0], jax.eval_shape(wrapped().init, template[0]))
    assert [x.sharding for x in jax.tree.leaves(run)] == [x.sharding for x in jax.tree.leaves(template)]
    mp.save(folder / f"again on {jax.process_count()}", *run, extra=extra)
    mp.save(folder / f"ended on {jax.process_count()}", *train(run, [4, 5]))


if __name__ == "__main__":
    task, rank, count, port, folder = sys.argv[1:]
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, int(count), int(rank), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    {"begin": begin, "resume": resume}[task](int(rank), Path(folder))
