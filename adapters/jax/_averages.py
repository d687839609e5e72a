"""The moving average of the masters, in the form that XLA runs in place."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from mpcore.jax._masters import master_of

_Carry = tuple[Array, dict[str, Array]]


def started(
    averages: dict[str, Array], weights: Mapping[str, Any], kept: Mapping[str, Any], is_first: Array, applies: Array
) -> tuple[dict[str, Array], Array]:
    """The `averages`, or the masters if the step `is_first`, so that weights which are loaded after `init` count.

    On a CPU, XLA writes one array a pass, and a pass that reads both the old weight and the new would need a copy. So
    there a loop that runs at most once sets them. `applies` comes back, and makes the step wait for that loop.
    """

    def chosen(is_first: Array, average: Array, weight: Any, beside: Any) -> Array:
        return jnp.where(is_first, master_of(weight, beside), average)

    def once(carry: _Carry) -> _Carry:
        left, old = carry  # The barriers keep XLA from making all masters ahead of the loop.
        sources = {name: lax.optimization_barrier((left > 0, weights[name], kept.get(name))) for name in old}
        return left - 1, {name: chosen(flag, old[name], *rest) for name, (flag, *rest) in sources.items()}

    def on_a_cpu() -> _Carry:
        left, new = lax.while_loop(lambda carry: carry[0] > 0, once, (jnp.int32(is_first), averages))
        return applies & (left == 0), new

    def elsewhere() -> _Carry:
        return applies, {name: chosen(is_first, x, weights[name], kept.get(name)) for name, x in averages.items()}

    applies, averages = lax.platform_dependent(cpu=on_a_cpu, default=elsewhere)
    return averages, applies


def followed(average: Array, master: Array, decay: float, applies: Array) -> Array:
    """An infinite weight, as in a mask, is its own average."""
    return jnp.where(applies & ~jnp.isinf(average), average + (1 - decay) * (master - average), average)
