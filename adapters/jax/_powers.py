"""How each value of a program depends on the loss scale.

An edit of scaled gradients is right if it commutes with scaling. So each value gets the power of the scale that it
holds, like a unit in physics: a product adds powers, and the terms of a sum or a comparison must have the same one.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from mpcore.jax import _jaxprs
from mpcore.jax._jaxprs import Atom, scope_of
from mpcore.jax._state import FACTOR, GRADIENTS, UNSCALE, UPDATE

MIXED, HIDDEN = "mixed", "hidden"  # Unlike powers have met, or an overflow has been looked for.


class Power(NamedTuple):
    """None stands in its place for a value from outside the program."""

    exponent: float | None  # None for a value that scaling leaves as it is, such as zero.
    is_gradient: bool = False
    fault: str | None = None


PLAIN, SCALED, _ANY = Power(0), Power(1, is_gradient=True), Power(None)

_EPSILON = 1e-5  # A number up to this only guards a division.
_ROOTS = {"sqrt": 0.5, "rsqrt": -0.5, "cbrt": 1 / 3, "square": 2, "sign": 0}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_CURVES = ("tanh", "exp", "expm1", "log", "log1p", "logistic", "atan", "asinh", "erf", "round", "floor", "ceil")


def of_outputs(equation: JaxprEqn, given: list[Power | None]) -> list[Any]:
    """The rule for `_jaxprs.follow`."""
    name, scope, count = equation.primitive.name, scope_of(equation), len(equation.outvars)
    given = [_of_number(x.val) if isinstance(x, Literal) else p for x, p in zip(equation.invars, given, strict=True)]
    faulty = next((each for each in given if each and each.fault), None)
    if UPDATE in scope or name == "while":  # A solver compares its errors with a tolerance, only to set its steps.
        return [None] * count
    if GRADIENTS in scope:
        return [faulty or SCALED] * count
    if _jaxprs.is_backward(equation) and any(each != _ANY for each in given):  # It is linear in its first gradient.
        is_scaled = any(each and each.exponent for each in given) or _reads_scale(equation)
        return [faulty or Power(int(is_scaled), is_gradient=True)] * count
    if FACTOR in scope:
        return [Power(1)] * count
    if (inside := _jaxprs.follow_inside(equation, given, of_outputs)) is not None:
        return [given[0]] * count if name == "cond" and given[0] and given[0].fault else inside
    if UNSCALE in scope and name == "div" and given[0] is None:
        return [Power(0, is_gradient=True)]
    return [faulty or _of_result(equation, given)] * count


def _reads_scale(equation: JaxprEqn) -> bool:
    return any(FACTOR in scope_of(each) for each in _jaxprs.all_equations([equation]))


def _of_number(value: Any) -> Power:
    sizes = np.abs(np.asarray(value).astype(complex))
    return PLAIN if ((sizes > _EPSILON) & (sizes < np.inf)).any() else _ANY


def _of_result(equation: JaxprEqn, given: Sequence[Power | None]) -> Power | None:
    name, atoms = equation.primitive.name, equation.invars
    if name in ("mul", "div", "max", "min", "clamp", *_COMPARISONS):  # A lone number from outside is a setting.
        given = [each or (None if _rank(atom) else PLAIN) for atom, each in zip(atoms, given, strict=True)]
    if name in ("mul", "div", "dot_general"):
        return _of_product(equation, given)
    if not any(map(_jaxprs.is_floating, atoms)):
        return given[0] if name == "convert_element_type" and given[0] == _ANY else PLAIN
    joined = _of_sum([each for atom, each in zip(atoms, given, strict=True) if _jaxprs.is_floating(atom)])
    if joined and joined.fault and name == "concatenate":  # Packed side by side, they do not meet.
        return None
    if not (joined and joined.exponent):
        return joined
    if name == "is_finite" or (name in _COMPARISONS and (atoms[0] is atoms[1] or any(map(_is_infinite, atoms)))):
        return joined._replace(fault=HIDDEN)
    if name in _CURVES:
        return joined._replace(fault=MIXED)
    if name == "pow":
        return None
    factor = 0 if name in _COMPARISONS else equation.params["y"] if name == "integer_pow" else _ROOTS.get(name, 1)
    return joined._replace(exponent=joined.exponent * factor)


def _of_product(equation: JaxprEqn, given: Sequence[Power | None]) -> Power | None:
    name = equation.primitive.name
    if any(isinstance(atom, Literal) and not np.any(atom.val) for atom in equation.invars):
        return _ANY
    left, right = (each.exponent or 0 if each else 0 for each in given)
    exponent = left - right if name == "div" else left + right
    if None in given and (exponent <= 0 or name == "dot_general"):
        return None
    if any(each == _ANY and _rank(atom) for atom, each in zip(equation.invars, given, strict=True)):
        return _ANY
    return Power(exponent, _is_gradient(given))


def _of_sum(terms: Sequence[Power | None]) -> Power | None:
    exponents = {each.exponent for each in terms if each and each.exponent is not None}
    if None in terms and not any(exponents) and not _is_gradient(terms):
        return None
    return Power(max(exponents, key=abs, default=None), _is_gradient(terms), MIXED if len(exponents) > 1 else None)


def _is_gradient(powers: Iterable[Power | None]) -> bool:
    return any(each and each.is_gradient for each in powers)


def _is_infinite(atom: Atom) -> bool:
    return isinstance(atom, Literal) and bool(np.isinf(np.asarray(atom.val).astype(complex)).all())


def _rank(atom: Atom) -> int:
    return len(atom.aval.shape)
