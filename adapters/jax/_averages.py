"""The moving average of the masters, in the form that XLA runs in place."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from mpcore.jax._masters import master_of


def started(
    averages: dict[str, Array], weights: Mapping[str, Any], kept: Mapping[str, Any], is_first: Array, applies: Array
) -> tuple[dict[str, Array], Array]:
    """The `averages`, or the masters if the step `is_first`, so that weights which are loaded after `init` count.

    On a CPU, XLA writes one array a pass, and a pass that reads both the old weight and the new would need a copy. So
    there a loop that runs at most once sets them. `applies` comes back, and makes the step wait for that loop.
    """

    def chosen(is_first: Array, averages: dict[str, Array]) -> dict[str, Array]:
        # The barrier keeps XLA from making all masters ahead of the loop.
        is_first, pairs = lax.optimization_barrier((is_first, {k: (weights[k], kept.get(k)) for k in averages}))
        return {name: jnp.where(is_first, master_of(*pairs[name]), x) for name, x in averages.items()}

    def on_a_cpu() -> tuple[dict[str, Array], Array]:
        left, new = lax.while_loop(
            lambda x: x[0] > 0, lambda x: (x[0] - 1, chosen(x[0] > 0, x[1])), (jnp.int32(is_first), averages)
        )
        return new, applies & (left == 0)

    result: tuple[dict[str, Array], Array] = lax.platform_dependent(
        cpu=on_a_cpu, default=lambda: (chosen(is_first, averages), applies)
    )
    return result


def followed(average: Array, master: Array, decay: float, applies: Array) -> Array:
    """An infinite weight, as in a mask, is its own average."""
    return jnp.where(applies & ~jnp.isinf(average), average + (1 - decay) * (master - average), average)
