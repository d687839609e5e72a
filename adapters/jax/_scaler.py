"""The decision of a step, on the device."""

import math
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mpcore._loss_scale import LossScale
from mpcore._scaler import Clip, ScalerState, judge, most_credit, record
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


def held(scaler: ScalerState, settings: LossScale) -> ScalerState:
    """The scaler as a state holds it. A run without scaling has no use for credit, and is known by having none."""
    return scaler if _scales(settings) else scaler._replace(credit=scaler.credit * 0)


def _scales(settings: LossScale) -> bool:
    return (settings.min_scale, settings.max_scale) != (1, 1)


def in_force(scaler: ScalerState, settings: LossScale, xp: Any = jnp) -> ScalerState:
    """The scaler as the live settings have it. Orbax and Flax restore its numbers, but not the settings they had.

    The scale of a run without scaling says nothing about this one. Where an old state of such a run has credit, it is
    known by a scale of 1 that too few skips have led to.
    """
    halvings = math.log(settings.init_scale) / (-math.log(settings.backoff_factor) or 1e-9)
    is_early = scaler.skips < min(max(math.ceil(halvings - 1e-6), 0), 2**31 - 1)
    scale = xp.where(
        (scaler.scale == 1) & (is_early | (scaler.credit == 0)), np.float32(settings.init_scale), scaler.scale
    )
    limits = np.float32(settings.min_scale), np.float32(settings.max_scale)
    return scaler._replace(scale=xp.clip(scale, *limits), credit=xp.clip(scaler.credit, 1, most_credit(settings)))


@partial(jax.jit, static_argnames=("settings", "clip"))
def decide(table: Array, before: Report, due: Array | bool, settings: LossScale, clip: Clip | None) -> Decision:
    """Judge the gradients that `table` measures. Unless a step is `due`, nothing is applied or counted."""
    if _scales(settings):
        table = _norms.with_saturation(table)
    total, factor = _norms.in_range(table.sum(0))
    verdict = judge(total, before.scaler.scale * factor, clip, _DEVICE)
    after = Report(
        *record(settings, before.scaler, before.grad_norm, verdict, _DEVICE),
        jnp.where(verdict.finite, before.overflowed, ~_norms.are_finite(table)),
    )
    report = jax.tree.map(partial(jnp.where, due), after, before)
    return Decision(
        verdict.finite & due, (factor, verdict.unscale), report._replace(scaler=held(report.scaler, settings))
    )
