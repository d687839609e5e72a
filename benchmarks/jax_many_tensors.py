"""How much longer each call takes for ten times the tensors.

python benchmarks/jax_many_tensors.py
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from measure import interleaved, processor

import mpcore.jax as mp


def calls(count: int, path: Path) -> dict[str, Callable[[], object]]:
    random = np.random.default_rng(0)
    params = {f"layer_{k}": {"kernel": jnp.asarray(random.normal(size=1024), jnp.bfloat16)} for k in range(count)}
    tx = mp.wrap(optax.adamw(1e-3), precision="bf16", clip_norm=1.0)
    state = tx.init(params)

    def step(params: Any, state: Any) -> Any:
        updates, state = tx.update(params, state, params)
        return optax.apply_updates(params, updates), state

    def lowered() -> Any:
        jax.clear_caches()
        return jax.jit(step).lower(params, state)

    compiled = lowered().compile()
    mp.save(path, params, state)
    return {
        "wrap and init": lambda: jax.block_until_ready(mp.wrap(optax.adamw(1e-3), precision="bf16").init(params)),
        "update": lambda: jax.block_until_ready(compiled(params, state)),
        "save": lambda: mp.save(path, params, state),
        "load": lambda: jax.block_until_ready(mp.load(path, params, state)),
        "tracing update": lowered,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=100, help="in the smaller model")
    parser.add_argument("--seconds", type=float, default=5, help="for each call")
    args = parser.parse_args()
    hardware = processor() if jax.default_backend() == "cpu" else jax.devices()[0].device_kind
    print(f"{hardware}; JAX {jax.__version__}; {args.tensors} and {10 * args.tensors} tensors of 1,024")
    with tempfile.TemporaryDirectory() as folder:
        few, many = (calls(count, Path(folder, str(count))) for count in (args.tensors, 10 * args.tensors))
        for name in few:
            times = interleaved({"few": few[name], "many": many[name]}, seconds=args.seconds)
            print(
                f"  {name:16} {1e3 * times['few']:8.2f} ms {1e3 * times['many']:9.2f} ms "
                f"{times['many'] / times['few']:5.1f}x"
            )


if __name__ == "__main__":
    main()
