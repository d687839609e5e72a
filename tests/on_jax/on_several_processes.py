"""A run on two, three and one processes, with one device each: python -m tests.on_jax.on_several_processes FOLDER"""

import multiprocessing
import socket
import sys
from functools import partial
from pathlib import Path
from unittest import mock
from warnings import catch_warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding

import mpcore
import mpcore.jax as mp
from mpcore import rules
from mpcore.checkpoint import container, series
from tests.contract import random_arrays
from tests.folders import disk_is_full, writes_held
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
    params = everywhere({name: x if name == "full" else x.astype(jnp.bfloat16) for name, x in drawn.items()})
    return params, wrapped().init(params)


step = jax.jit(stepper(wrapped()))


def train(run, steps):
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
    replicas_need_no_others(rank, folder, run[0]["full"])
    in_a_folder(rank, folder, run, extra)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), axis_types=(AxisType.Explicit,))):
        params = {"w": jnp.arange(4.0, out_sharding=jax.P("x"))}
        mp.save(folder / "explicit", params)
        assert local(mp.load(folder / "explicit", jax.eval_shape(lambda x: x, params))[0]) == local(params)


def in_a_folder(rank, place, run, extra):
    folder = mpcore.Folder(place / "job")
    mp.save(folder, *run, extra="earlier")
    with writes_held(then=0.1):
        mp.save(folder, *run, extra=extra)
    assert folder.latest.read_bytes() == (place / "begun").read_bytes()
    with mock.patch.object(series, "names", return_value=series.names(folder)[rank:]), catch_warnings(action="ignore"):
        assert mp.load(folder, *run)[2] == "earlier"
    with disk_is_full():
        mp.save(folder, *run)
        with pytest.raises(mpcore.CheckpointError, match="No space left"):
            mp.save(folder, *run)

    folder = mpcore.Folder(place / "replicas", keep=2)
    for value in range(3):  # Both save each state, and it counts once.
        params = everywhere({"whole": np.full(5, value, jnp.bfloat16)})
        mp.save(folder, params, state := wrapped().init(params))
        multihost_utils.sync_global_devices("a step")
    folder.wait()
    assert [mpcore.Checkpoint.read(Path(folder, x)).weights["whole"][0] for x in series.names(folder)] == [2, 1]
    with mock.patch.object(series, "names", return_value=series.names(folder)[rank:]), catch_warnings(action="ignore"):
        assert mp.load(folder, params, state)[0]["whole"].addressable_data(0)[0] == 1


def replicas_need_no_others(rank, folder, sharded):
    params = everywhere({"whole": np.arange(5).astype(jnp.bfloat16)})
    alone = folder / f"of {rank} alone"
    with mock.patch.object(multihost_utils, "process_allgather", side_effect=AssertionError("This would wait.")):
        for turn in range(1 + rank):  # So the calls of the two cannot be paired.
            run = params, wrapped().init(params)
            mp.save(alone, *run, extra=turn)
            assert local(mp.load(alone, *run)[:2]) == local(run)
        for _ in range(5):  # All write one file at once.
            mp.save(folder / "of all", *run)
            assert local(mp.load(folder / "of all", *run)[:2]) == local(run)
    mp.save(folder / "with a sharded extra", *run, extra=sharded)
    whole = mp.load(folder / "with a sharded extra", *run)[2]
    assert bits(whole[sharded.addressable_shards[0].index]) == local(sharded)


def fail_alone(rank, path, run):
    """Whichever process meets the fault, all raise, and all stay in step for the next call."""
    whole = path.read_bytes()
    with pytest.raises(mpcore.CheckpointError, match="Nothing is pickled"):
        mp.save(path, *run, extra=object() if rank == 1 else None)
    with pytest.raises(mpcore.CheckpointError, match="differ in the places of sharded arrays"):
        mp.save(path, *run, extra=[np.ones(1)] * rank + [run[0]["a"], run[0]["b"]] * 6)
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


def as_one_of(count, rank, address, task, folder):
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address, count, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    task(rank, folder)
    jax.distributed.shutdown()


def on_processes(count, task, folder):
    """They are forked, which spares their imports. So this process must not have started JAX yet."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    fork = partial(multiprocessing.get_context("fork").Process, target=as_one_of, daemon=True)
    processes = [fork(args=(count, rank, address, task, folder)) for rank in range(count)]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(120)
            assert process.exitcode == 0
    finally:
        for process in processes:
            process.kill()  # JAX takes a request to end for a notice of preemption.


if __name__ == "__main__":
    on_processes(2, begin, folder := Path(sys.argv[1]))
    on_processes(3, resume, folder)
    resume(0, folder)
    mp.save(folder / "unbroken", *train(start(0), range(1, 6)))
