"""The whole step (check, unscale, clip, AdamW, apply) beside that of jmp and Optax, on 42M parameters.

python benchmarks/jax_step.py

It runs on JAX's default device, which is a GPU where there is one. Without jmp, the peer is Optax with the same few
lines of loss scaling written out.
"""

import argparse
import importlib.util
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from measure import interleaved, processor

import mpcore
import mpcore.jax as mp
from mpcore import rules

Step: TypeAlias = Callable[[Any, Any, Any], tuple[Any, Any]]

BLOCK = [(768, 2304), (2304,), (768, 768), (768,), (768, 3072), (3072,), (3072, 768), (768,), *[(768,)] * 4]
SHAPES = BLOCK * 6  # Half of GPT-2's blocks.
SIZE = sum(map(math.prod, SHAPES))
SCALE = 1024.0
POLICIES = [  # The masters and the slots of bf16 weights.
    ("copy", "fp32"),
    ("split", "fp32"),
    ("stochastic", "fp32"),
    ("split", "bf16"),
    ("split", "8bit"),
    ("stochastic", "8bit"),
]
GRADIENTS = ("float32", "float16", "bfloat16")
ON_CPU = jax.default_backend() == "cpu"
QUEUED = 1 if ON_CPU else 20  # Steps a turn. As in training, a GPU runs one while the host sends the next.
HAS_JMP = importlib.util.find_spec("jmp") is not None
PEER = "jmp + Optax" if HAS_JMP else "Optax, scaled by hand"


def arrays(seed: int, dtype: Any) -> list[jax.Array]:
    keys = jax.random.split(jax.random.key(seed), len(SHAPES))
    return [jax.random.normal(key, shape).astype(dtype) for key, shape in zip(keys, SHAPES, strict=True)]


def ours(
    plain: optax.GradientTransformation, params: Any, dtype: str = "fp16", master: str = "copy", slots: str = "fp32"
) -> tuple[Step, Any]:
    policy = mpcore.Policy(dtype, master=master, slots=slots, loss_scale=mpcore.LossScale(init_scale=SCALE))
    tx = mp.wrap(plain, precision=policy, clip_norm=1.0)

    def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step, tx.init(params)


def peers(params: Any, mu_dtype: Any = None) -> tuple[Step, Any]:
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3, mu_dtype=mu_dtype))

    def with_jmp(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        """The step as jmp's manual writes it."""
        import jmp

        inner, numbers = state
        scale = jmp.DynamicLossScale(*numbers)  # As a pytree, it fails when a step is lowered ahead of time.
        grads = scale.unscale(jax.tree.map(lambda x: x.astype(jnp.float32), grads))
        finite = jmp.all_finite(grads)
        updates, new = tx.update(grads, inner, params)
        params, inner = jmp.select_tree(finite, (optax.apply_updates(params, updates), new), (params, inner))
        scale = scale.adjust(finite)
        return params, (inner, (scale.loss_scale, scale.counter))

    def by_hand(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        inner, (scale, clean) = state
        grads = jax.tree.map(lambda x: x.astype(jnp.float32) * (1 / scale), grads)
        finite = jnp.stack([jnp.isfinite(x).all() for x in grads]).all()
        updates, new = tx.update(grads, inner, params)
        stepped = optax.apply_updates(params, updates), new
        params, inner = jax.tree.map(lambda a, b: jnp.where(finite, a, b), stepped, (params, inner))
        scale = jnp.where(finite, jnp.where(clean == 1999, scale * 2, scale), scale / 2)
        return params, (inner, (scale, (clean + 1) % 2000 * finite))

    return with_jmp if HAS_JMP else by_hand, (tx.init(params), (jnp.float32(SCALE), jnp.int32(0)))


class Contender:
    def __init__(self, build: Callable[[Any], tuple[Step, Any]], weights: Any, grads: Any) -> None:
        self.params, self.grads = arrays(0, weights), grads
        step, self.state = build(self.params)
        self.step = jax.jit(step, donate_argnums=(0, 1)).lower(self.params, self.state, grads).compile()
        memory: Any = self.step.memory_analysis()
        self.held = sum(x.nbytes for x in jax.tree.leaves((self.params, self.state, grads))) / SIZE
        self.temporary = memory.temp_size_in_bytes / SIZE

    def __call__(self) -> None:
        for _ in range(QUEUED):
            self.params, self.state = self.step(self.params, self.state, self.grads)
        jax.block_until_ready((self.params, self.state))


def compare(gradients: str, seconds: float) -> None:
    grads = arrays(1, gradients)
    builds: dict[str, Callable[[Any], tuple[Step, Any]]] = {
        "from_rule(adamw)": lambda params: ours(mp.from_rule(rules.adamw(weight_decay=1e-4)), params),
        "optax.adamw": lambda params: ours(optax.adamw(1e-3), params),
    }
    contenders = {PEER: Contender(peers, jnp.float32, grads)}
    if gradients == "bfloat16":  # Optax's own way to a smaller state.
        contenders[f"{PEER}, bf16 mu"] = Contender(partial(peers, mu_dtype=jnp.bfloat16), jnp.float32, grads)
    # A peer's temporaries are freed after it returns, which would count against whoever came next.
    rivals, turns = list(contenders), dict[str, Callable[[], object]]()
    for name in rivals:
        turns |= {name: contenders[name], f"after {name}": lambda: time.sleep(0.03 * ON_CPU)}
    for name, build in builds.items() if gradients != "bfloat16" else ():
        contenders[name] = Contender(build, jnp.float32, grads)
        if gradients == "float16":
            contenders[f"{name}, fp16 weights"] = Contender(build, jnp.float16, grads)
    for master, slots in POLICIES if gradients == "bfloat16" else ():
        build = partial(ours, optax.adamw(1e-3), dtype="bf16", master=master, slots=slots)
        contenders[f"optax.adamw, {master}, {slots} slots"] = Contender(build, jnp.bfloat16, grads)
    times = interleaved(turns | contenders, seconds=seconds)
    fastest = min(times[name] for name in rivals)
    print(f"{gradients} gradients")
    for name, contender in contenders.items():
        print(
            f"  {name:36} {1e3 * times[name] / QUEUED:7.2f} ms {fastest / times[name]:5.2f}x "
            f"{contender.held:6.2f} held and {contender.temporary:5.2f} temporary bytes a parameter"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="for each dtype of gradients")
    parser.add_argument("--gradients", nargs="+", choices=GRADIENTS, default=GRADIENTS)
    args = parser.parse_args()
    hardware = processor() if ON_CPU else jax.devices()[0].device_kind
    print(f"{hardware}; JAX {jax.__version__}; {SIZE / 1e6:.1f}M parameters")
    for gradients in args.gradients:
        compare(gradients, args.seconds)


if __name__ == "__main__":
    main()
