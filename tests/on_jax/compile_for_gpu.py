"""Compiles steps for an H100 without one, and prints each optimised program. It needs a process of its own."""

import json
import sys

import jax
import jax.numpy as jnp
import optax
from jax.experimental import topologies

import mpcore
import mpcore.jax as mp
from mpcore import rules

# The data sheet of an H100 SXM, in the terms of XLA's GpuTargetConfigProto.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  l2_cache_size: 52428800  device_memory_size: 84942979072  memory_bandwidth: 3352320000000
}
"""
SHAPES = {"a": (2048, 1024), "b": (1024, 3072), "c": (4099, 515)}
MANY = dict.fromkeys("abcdefgh", (1024, 1024))


def compiled(function, *arguments, donate=()):
    (device,) = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1").devices
    sharding = jax.sharding.SingleDeviceSharding(device)
    arguments = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
    program = jax.jit(function, donate_argnums=donate).lower(*arguments).compile()
    memory = program.memory_analysis()
    donated = sum(x.size * x.dtype.itemsize for index in donate for x in jax.tree.leaves(arguments[index]))
    return {
        "text": program.as_text(),
        "temporary": memory.temp_size_in_bytes,
        "not_in_place": donated - memory.alias_size_in_bytes,
    }


def step(plain, weights, gradients, precision="fp16", average=None, shapes=SHAPES):
    """The gradients come in fp32 and are rounded in the program, as at the end of a backward pass."""
    tx = mp.wrap(plain, precision=precision, clip_norm=1.0, average=average)

    def function(params, state, grads):
        updates, state = tx.update(mp.cast(grads, gradients), state, params)
        return optax.apply_updates(params, updates), state

    params, grads = ({k: jax.ShapeDtypeStruct(x, dtype) for k, x in shapes.items()} for dtype in (weights, "float32"))
    return compiled(function, params, jax.eval_shape(tx.init, params), grads, donate=(0, 1))


def small(master, slots):
    return mpcore.Policy("bf16", master=master, slots=slots)


def round_trip():
    return compiled(lambda x: x.astype(jnp.float16).astype(jnp.float32) * 3, jax.ShapeDtypeStruct((8,), "float32"))


if __name__ == "__main__":
    programs = {
        "rule": step(mp.from_rule(rules.adamw()), "float32", "float32"),
        "fp16": step(optax.adamw(1e-3), "float16", "float16"),
        "bf16": step(mp.from_rule(rules.adamw()), "bfloat16", "bfloat16"),
        "split": step(optax.adamw(1e-3), "bfloat16", "bfloat16", mpcore.Policy("bf16", master="split")),
        "stochastic": step(optax.adamw(1e-3), "float16", "float16", mpcore.Policy("fp16", master="stochastic")),
        "average": step(optax.adamw(1e-3), "bfloat16", "bfloat16", average=0.99),
        "bf16 slots": step(optax.adamw(1e-3), "bfloat16", "bfloat16", small("split", "bf16")),
        "8-bit slots": step(optax.adamw(1e-3), "bfloat16", "bfloat16", small("stochastic", "8bit"), shapes=MANY),
        "round trip": round_trip(),
    }
    json.dump(programs, sys.stdout)
