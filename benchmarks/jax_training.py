"""A whole training step through `value_and_grad`, beside Flax with `dtype=bfloat16` and plain Optax.

python benchmarks/jax_training.py

Both keep fp32 weights, clip, and run AdamW. Compiling is timed from Python to machine code, with JAX's caches empty.
"""

import argparse
import statistics
import time
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from measure import interleaved, processor

import mpcore.jax as mp

WORDS = 1024


class Size(NamedTuple):
    width: int
    layers: int
    sequences: int
    tokens: int


SIZES = [Size(32, 32, 1, 16), Size(512, 8, 1, 128), Size(256, 4, 8, 256)]


class Decoder(nn.Module):
    size: Size
    dtype: Any

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        width, dtype = self.size.width, self.dtype
        x = nn.Embed(WORDS, width, dtype=dtype)(tokens)
        for _ in range(self.size.layers):
            attention = nn.MultiHeadAttention(max(width // 64, 2), dtype=dtype, use_bias=False)
            x += attention(nn.RMSNorm(dtype=dtype)(x), mask=nn.make_causal_mask(tokens))
            y = nn.RMSNorm(dtype=dtype)(x)
            gate, up = (nn.Dense(3 * width, use_bias=False, dtype=dtype)(y) for _ in range(2))
            x += nn.Dense(width, use_bias=False, dtype=dtype)(nn.silu(gate) * up)
        return nn.Dense(WORDS, use_bias=False, dtype=dtype)(nn.RMSNorm(dtype=dtype)(x))


class Contender:
    def __init__(self, size: Size, *, is_ours: bool) -> None:
        self.model, self.is_ours = Decoder(size, None if is_ours else jnp.bfloat16), is_ours
        self.tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
        if is_ours:
            self.tx = mp.wrap(optax.adamw(1e-3), precision="bf16", clip_norm=1.0)
        random = np.random.default_rng(0)
        self.tokens = jnp.asarray(random.integers(WORDS, size=(size.sequences, size.tokens + 1)))
        shapes = jax.eval_shape(self.model.init, jax.random.key(0), self.tokens)
        params = jax.tree.map(lambda x: jnp.asarray(random.normal(x.ndim == 1, 0.02, x.shape), x.dtype), shapes)
        self.run = params, self.tx.init(params)
        self.compile_times: list[float] = []

    def loss(self, params: Any, tokens: jax.Array) -> Any:
        logits = jnp.asarray(self.model.apply(params, tokens[:, :-1]), jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def step(self, run: Any, tokens: jax.Array) -> Any:
        params, state = run
        function = mp.value_and_grad(self.loss, state) if self.is_ours else jax.value_and_grad(self.loss)
        loss, grads = function(params, tokens)
        updates, state = self.tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), loss

    def compile(self) -> None:
        jax.clear_caches()
        start = time.perf_counter()
        self.compiled = jax.jit(self.step, donate_argnums=0).lower(self.run, self.tokens).compile()
        self.compile_times.append(time.perf_counter() - start)

    def __call__(self) -> None:
        self.run, _ = jax.block_until_ready(self.compiled(self.run, self.tokens))


def compare(size: Size, seconds: float, compilations: int) -> None:
    contenders = {"Flax": Contender(size, is_ours=False), "mpcore": Contender(size, is_ours=True)}
    for contender in [*contenders.values()] * compilations:
        contender.compile()
    times = interleaved(contenders, seconds=seconds)
    compiling = {name: statistics.median(each.compile_times) for name, each in contenders.items()}
    print("width {}, {} layers, {} x {} tokens".format(*size))
    for name, contender in contenders.items():
        memory: Any = contender.compiled.memory_analysis()
        print(
            f"  {name:8} {1e3 * times[name]:8.2f} ms, {times['Flax'] / times[name]:4.2f}x as fast; compiles in "
            f"{compiling[name]:5.1f} s, {compiling[name] / compiling['Flax']:4.2f}x as long; "
            f"{memory.temp_size_in_bytes / 2**20:6.1f} MiB of temporaries"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="of steps, for each size")
    parser.add_argument("--compilations", type=int, default=3, help="of each step")
    args = parser.parse_args()
    hardware = processor() if jax.default_backend() == "cpu" else jax.devices()[0].device_kind
    print(f"{hardware}; JAX {jax.__version__}")
    for size in SIZES:
        compare(size, args.seconds, args.compilations)


if __name__ == "__main__":
    main()
