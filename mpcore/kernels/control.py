"""The scaler as a row of float64 numbers on a device, and its decision as a graph over that row."""

from collections.abc import Sequence
from functools import cache

from mpcore._loss_scale import LossScale
from mpcore._scaler import Clip, ScalerState, Verdict, judge, record
from mpcore.rules import _symbols
from mpcore.rules._graph import Graph, build, number

FIELDS = ScalerState._fields + Verdict._fields
SCALE, STEPS, STREAK, FINITE, UNSCALE = map(FIELDS.index, ("scale", "steps", "streak", "finite", "unscale"))


def pack(state: ScalerState, verdict: Verdict) -> list[float]:
    return [*map(float, state), *map(float, verdict)]


def unpack(row: Sequence[float]) -> tuple[ScalerState, Verdict]:
    scale, *counts, finite, unscale, grad_norm = row
    return ScalerState(scale, *map(int, counts)), Verdict(bool(finite), unscale, grad_norm)


@cache
def decision(settings: LossScale, clip: Clip | None, scaled: bool = True) -> Graph:
    """From the row and then the gradients' sum of squares, to the next row. They may be `scaled`, or true."""
    state = ScalerState(*map(number, range(len(ScalerState._fields))))
    verdict = judge(number(len(FIELDS)), state.scale if scaled else 1.0, clip, _symbols)
    state, norm = record(settings, state, number(FIELDS.index("grad_norm")), verdict, _symbols)
    return build([*state, *verdict._replace(grad_norm=norm)], len(FIELDS) + 1)
