"""The loss scaler's state, and the decision that each step makes from its gradients.

`judge` and `record` have no branch on data. They take their operations from `xp`, so the same lines run
on Python numbers, on a framework's arrays, and on symbols that are printed as a GPU kernel.
"""

import math
from types import SimpleNamespace
from typing import Any, NamedTuple

from mpcore._errors import warn
from mpcore._loss_scale import LossScale, single
from mpcore._policy import Policy, scale_settings

HOST = SimpleNamespace(
    where=lambda condition, yes, no: yes if condition else no,
    minimum=min,
    maximum=max,
    sqrt=math.sqrt,
    float32=single,
)

# A batch that holds a NaN overflows at any scale. Backing off for each would sink the scale until the good batches'
# gradients vanish in fp16. But a batch that is only large looks the same, so the scale must first sink to find out.
_SUNK, _RESCUED = 2.0**-12, 2.0**-6  # Shares of `init_scale`: how far it sinks, and where it then goes back to.
_STARVED, _ROOMY = 1.0, 2.0**12  # Scaled norms: below the first digits are lost, and below the second none overflows.
_HOLD = 1000  # So many overflows are then put down to bad batches.


class ScalerState(NamedTuple):
    scale: Any  # What the next loss is multiplied by; an fp32 value.
    clean: Any  # Clean steps since the last growth or overflow.
    credit: Any  # Overflows left until one backs off, that one included.
    steps: Any  # Steps applied.
    skips: Any  # Steps skipped.
    streak: Any  # Steps skipped since the last applied one.


class Verdict(NamedTuple):
    finite: Any  # Whether the step is applied.
    unscale: Any  # What gradients are multiplied by, to unscale and clip them at once.
    grad_norm: Any  # Their norm, unscaled and before clipping.


def start(settings: LossScale) -> ScalerState:
    return ScalerState(single(settings.init_scale), 0, settings.hysteresis, 0, 0, 0)


def advance(settings: LossScale, state: ScalerState, finite: Any, xp: Any = HOST) -> ScalerState:
    """The state after a step whose gradients were, or were not, `finite`."""
    due, tolerated = state.clean + 1 >= settings.growth_interval, state.credit > 1
    grown = xp.minimum(state.scale * single(settings.growth_factor), single(settings.max_scale))
    shrunk = xp.maximum(state.scale * single(settings.backoff_factor), single(settings.min_scale))
    after_clean = ScalerState(
        scale=xp.where(due, xp.float32(grown), state.scale),
        clean=xp.where(due, 0, state.clean + 1),
        credit=xp.where(settings.consecutive or due, settings.hysteresis, state.credit),
        steps=state.steps + 1,
        skips=state.skips,
        streak=0,
    )
    after_overflow = ScalerState(
        scale=xp.where(tolerated, state.scale, xp.float32(shrunk)),
        clean=0,
        credit=xp.where(tolerated, state.credit - 1, state.credit),
        steps=state.steps,
        skips=state.skips + 1,
        streak=state.streak + 1,
    )
    return ScalerState(*(xp.where(finite, a, b) for a, b in zip(after_clean, after_overflow, strict=True)))


def _advance_past_bad_batches(settings: LossScale, state: ScalerState, finite: Any, norm: Any, xp: Any) -> ScalerState:
    """`advance`, but a scale that has sunk goes back up and is held. `norm` is that of the last applied step."""
    scaled, is_held = norm * state.scale, state.credit > settings.hysteresis
    # After a long run of skips, the gradients may have grown for good.
    may_be_bad = finite | ((norm > 0) & (state.streak < settings.max_skips // 3))
    credit = xp.where(is_held, xp.where(finite | (may_be_bad & (scaled < _ROOMY)), state.credit, 1), state.credit)
    after = advance(settings, state._replace(credit=credit), finite, xp)
    credit = xp.where(is_held & (after.clean > 0), credit, after.credit)
    has_sunk = may_be_bad & (state.scale <= settings.init_scale * _SUNK) & (scaled < _STARVED)
    return after._replace(
        scale=xp.where(has_sunk, single(settings.init_scale * _RESCUED), after.scale),
        credit=xp.where(has_sunk, most_credit(settings), credit),
    )


class Clip(NamedTuple):
    """Clipping by the global norm. Frameworks differ in the `eps` that they add to that norm."""

    max_norm: float
    eps: float


def judge(sum_squares: Any, scale: Any, clip: Clip | None, xp: Any = HOST) -> Verdict:
    """Decide a step from the float64 sum of its scaled gradients' squares.

    Finite fp32 values cannot overflow that sum, so it is finite exactly when they all are.
    """
    norm = xp.sqrt(sum_squares) / scale
    shrink = 1.0 if clip is None else clip.max_norm / xp.maximum(norm + clip.eps, clip.max_norm)
    return Verdict(sum_squares < math.inf, xp.float32(shrink / scale), norm)


def most_credit(settings: LossScale) -> int:
    """Where a floor was chosen, as a peer's is, the scale may sink to it and is never held."""
    return settings.hysteresis + (_HOLD if settings.min_scale == LossScale.min_scale else 0)


def record(settings: LossScale, state: ScalerState, norm: Any, verdict: Verdict, xp: Any = HOST) -> tuple[Any, Any]:
    """The `state`, and the `norm` of the last applied step, after one more step."""
    norm = xp.where(verdict.finite, verdict.grad_norm, norm)
    if most_credit(settings) == settings.hysteresis:
        return advance(settings, state, verdict.finite, xp), norm
    return _advance_past_bad_batches(settings, state, verdict.finite, norm, xp), norm


def resume(saved: ScalerState, saved_policy: Policy, policy: Policy) -> ScalerState:
    """The state with which a run saved under `saved_policy` goes on under `policy`."""
    settings, before = scale_settings(policy), scale_settings(saved_policy)
    fresh = start(settings)._replace(steps=saved.steps, skips=saved.skips)
    if saved_policy.dtype != policy.dtype:
        warn(
            f"The run was saved in {saved_policy.dtype} and goes on in {policy.dtype}, "
            f"so the loss scaler starts afresh, at a scale of {fresh.scale:g}."
        )
        return fresh
    if before.min_scale == before.max_scale and before != settings:
        return fresh  # A static scale says nothing about where a dynamic one should be.
    scale = single(min(max(saved.scale, settings.min_scale), settings.max_scale))
    return saved._replace(
        scale=scale, credit=saved.credit if before == settings else min(saved.credit, settings.hysteresis)
    )
