"""The decision of a step, on the device."""

from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mpcore._loss_scale import LossScale
from mpcore._scaler import Clip, ScalerState, judge, record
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


@partial(jax.jit, static_argnames=("settings", "clip"))
def decide(table: Array, before: Report, due: Array | bool, settings: LossScale, clip: Clip | None) -> Decision:
    """Judge the gradients that `table` measures. Unless a step is `due`, nothing is applied or counted."""
    total, factor = _norms.in_range(table.sum(0))
    verdict = judge(total, before.scaler.scale * factor, clip, _DEVICE)
    after = Report(
        *record(settings, before.scaler, before.grad_norm, verdict, _DEVICE),
        jnp.where(verdict.finite, before.overflowed, ~_norms.are_finite(table)),
    )
    return Decision(
        verdict.finite & due, (factor, verdict.unscale), jax.tree.map(partial(jnp.where, due), after, before)
    )
