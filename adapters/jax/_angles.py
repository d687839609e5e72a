"""Telling of angles that 16 bits have spoiled.

A product averages the rounding of its operands away. A sine does not: at position 1000, a frequency in bf16 is off by
whole radians. `cast` cannot spare such a weight, as it does not see the model.
"""

import math
from collections.abc import Iterable
from enum import IntEnum
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from mpcore._errors import listing, warn
from mpcore.jax import _jaxprs
from mpcore.jax._jaxprs import Body
from mpcore.jax._tensors import is_half


class _Stage(IntEnum):
    ROUNDED = 1
    ANGLE = 2  # It has been multiplied out, as frequencies are with positions.
    ACTIVATION = 3


class _Value(NamedTuple):
    stage: _Stage
    weights: frozenset[str] = frozenset()


def warn_of_rounded_angles(program: Body, names: Iterable[str]) -> None:
    """For a program whose first inputs are the weights of these `names`."""
    jaxpr, spoiled = _jaxprs.opened(program), list[frozenset[str]]()

    def rule(equation: JaxprEqn, given: list[Any]) -> list[Any]:
        if equation.primitive.name in ("sin", "cos") and given[0] and given[0].stage == _Stage.ANGLE:
            spoiled.append(given[0].weights)
        return _jaxprs.follow_inside(equation, given, rule) or [_result(equation, given)] * len(equation.outvars)

    inputs = zip(names, jaxpr.invars, strict=False)
    _jaxprs.follow(jaxpr.eqns, {x: _Value(_Stage.ROUNDED, frozenset([k])) for k, x in inputs if is_half(x.aval)}, rule)
    if weights := sorted(frozenset().union(*spoiled)):
        warn(
            f"{listing(weights)} have 16 bits, and set the angles of a sine or cosine, which rounding spoils at large "
            "positions. Name them in Policy(keep_fp32=...) for `cast`, or leave the weights in fp32."
        )
    elif spoiled:
        warn(
            "The loss rounds positions or frequencies to 16 bits before it takes a sine or cosine of them, and bf16 "
            "cannot tell 997 from 996. Keep them in fp32. If they take a weight's dtype, name that weight in "
            "Policy(keep_fp32=...) for `cast`."
        )


def _result(equation: JaxprEqn, given: list[Any]) -> _Value | None:
    name, known = equation.primitive.name, list(filter(None, given))
    if not any(map(_jaxprs.is_floating, equation.outvars)):
        return None
    is_outer = name == "dot_general" and _size(equation.outvars[0]) == math.prod(map(_size, equation.invars))
    if name in ("gather", "conv_general_dilated") or (name == "dot_general" and not is_outer):
        return _Value(_Stage.ACTIVATION)
    if not known:
        is_rounded = (
            name == "convert_element_type" and is_half(equation.outvars[0].aval) and _size(*equation.invars) > 1
        )
        return _Value(_Stage.ROUNDED) if is_rounded else None
    stage = max(each.stage for each in known)
    if name in ("mul", "div", "dot_general") and _size(equation.outvars[0]) > min(map(_size, equation.invars)) > 1:
        stage = max(stage, _Stage.ANGLE)
    return _Value(stage, frozenset().union(*(each.weights for each in known if stage != _Stage.ACTIVATION)))


def _size(atom: Any) -> int:
    return math.prod(getattr(atom.aval, "shape", ()))
