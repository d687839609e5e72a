"""The decision of a step, on the device."""

from collections.abc import Hashable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mpcore._errors import ConfigError, show
from mpcore._loss_scale import LossScale
from mpcore._scaler import Clip, ScalerState, advance, judge
from mpcore.jax import _norms

_DEVICE = SimpleNamespace(where=jnp.where, minimum=jnp.minimum, maximum=jnp.maximum, sqrt=jnp.sqrt, float32=jnp.float32)


class Report(NamedTuple):
    """The fields of `MixedState` that a decision moves on."""

    scaler: ScalerState
    grad_norm: Array
    overflowed: Array


class Decision(NamedTuple):
    applies: Array
    factors: tuple[Array, Array]  # They unscale and clip, in turn. Their product may lie beyond fp32.
    report: Report


def on_device(scaler: ScalerState) -> ScalerState:
    return ScalerState(jnp.float32(scaler.scale), *map(jnp.int32, scaler[1:]))


def measure(gradients: Sequence[Array], weights: Sequence[Array], axes: Sequence[Hashable]) -> Array:
    """The gradients' sums of squares, which one collective makes the same on every device along `axes`."""
    table: Array = _norms.table(gradients)
    if not axes:
        return table
    try:
        sizes = {axis: lax.axis_size(axis) for axis in axes}
    except NameError as error:
        raise ConfigError(
            f"axis_name: expected the axes of a `shard_map` or `pmap` around `update`, found {show(axes)} ({error})."
        ) from None
    # Shards add up. Replicas count once, so they are averaged.
    shares = [1.0] * len(weights)
    for index, weight in enumerate(weights):
        for axis in sizes.keys() - _varying(weight):
            shares[index] /= sizes[axis]
    total: Array = lax.psum(table * jnp.array(shares, jnp.float32)[:, None], tuple(axes))
    return total


def _varying(x: Array) -> frozenset[Hashable]:
    kind = jax.typeof(x)
    return frozenset(kind.mat.varying if hasattr(kind, "mat") else kind.vma)  # JAX 0.10 moved it.


@partial(jax.jit, static_argnames=("settings", "clip"))
def decide(table: Array, before: Report, due: Array | bool, settings: LossScale, clip: Clip | None) -> Decision:
    """Judge the gradients that `table` measures. Unless a step is `due`, nothing is applied or counted."""
    total, factor = _norms.in_range(table.sum(0))
    verdict = judge(total, before.scaler.scale * factor, clip, _DEVICE)
    after = Report(
        advance(settings, before.scaler, verdict.finite, _DEVICE),
        verdict.grad_norm,
        jnp.where(verdict.finite, before.overflowed, ~_norms.are_finite(table)),
    )
    return Decision(
        verdict.finite & due, (factor, verdict.unscale), jax.tree.map(partial(jnp.where, due), after, before)
    )
