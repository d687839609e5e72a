"""The symbols that a rule is called with, and the operations on them.

Everything is spelled in a few primitives, so that a back end has little to implement. There is no boolean
type: a comparison is the number 1 or 0.
"""

import numbers
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

from mpcore._errors import ConfigError, show

Value: TypeAlias = "Symbol | float"

REDUCTIONS = ("sum_abs", "sum_squares")


def _operator(kind: str, *, swap: bool = False) -> Callable[["Symbol", Value], "Symbol"]:
    return (lambda a, b: apply(kind, b, a)) if swap else (lambda a, b: apply(kind, a, b))


class Symbol:
    """A traced value. A `wide` one is fp32 and varies by element; the others are one float64 a tensor."""

    __slots__ = ("args", "kind", "payload", "wide")
    __array_ufunc__ = None  # Makes NumPy's scalars defer to the operators below.

    def __init__(self, kind: str, args: tuple["Symbol", ...] = (), *, wide: bool, payload: float = 0) -> None:
        self.kind, self.args, self.wide, self.payload = kind, args, wide, payload

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __rpow__ = _operator("pow", swap=True)

    def __pow__(self, exponent: Value) -> "Symbol":
        # The usual powers become operations that are fast, and exactly rounded on every back end.
        if isinstance(exponent, numbers.Real) and exponent in (0.5, 1, 2, 3, 4, -0.5, -1, -2):
            if exponent < 0:
                return 1 / self ** -float(exponent)
            if exponent == 0.5:
                return sqrt(self)
            return self if exponent == 1 else self * self ** (float(exponent) - 1)
        return apply("pow", self, exponent)

    def __neg__(self) -> "Symbol":
        return self * -1

    def __pos__(self) -> "Symbol":
        return self

    def __abs__(self) -> "Symbol":
        return apply("abs", self)

    def __and__(self, other: Value) -> "Symbol":
        return where(self, apply("ne", other, 0), 0)

    def __or__(self, other: Value) -> "Symbol":
        return where(self, 1, apply("ne", other, 0))

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> "Symbol":
        return apply("eq", self, 0)

    def __bool__(self) -> NoReturn:
        raise ConfigError(
            "`if`, `and`, `or`, `min` and `max` cannot decide on a tensor or a number in a rule, because "
            "those are known only when it runs. Use rules.where(condition, a, b), rules.minimum or "
            "rules.maximum, or make the option a boolean."
        )

    def __float__(self) -> NoReturn:
        raise ConfigError(
            "A value in a rule is known only when it runs, so it cannot become a Python number. "
            "Use the operations of mpcore.rules, such as rules.sqrt, in place of those of `math`."
        )


def symbol(value: object) -> Symbol:
    if isinstance(value, Symbol):
        return value
    if isinstance(value, numbers.Real):
        return Symbol("constant", wide=False, payload=float(value))
    raise ConfigError(f"A rule computes with its arguments and with numbers; found {show(value)}.")


def spread(value: Value) -> Symbol:
    """`value` for every element. This is the one place where a scalar is rounded to fp32."""
    value = symbol(value)
    return value if value.wide else Symbol("spread", (value,), wide=True)


def apply(kind: str, *values: Any) -> Symbol:
    args = tuple(map(symbol, values))
    wide = any(arg.wide for arg in args)
    return Symbol(kind, tuple(map(spread, args)) if wide else args, wide=wide)


def sqrt(x: Value) -> Symbol:
    """The square root of each element of `x`."""
    return apply("sqrt", x)


def abs(x: Value) -> Symbol:
    """The magnitude of each element of `x`."""
    return apply("abs", x)


def where(condition: Value, a: Value, b: Value) -> Symbol:
    """`a` where `condition` holds and `b` elsewhere. A NaN in the side not taken does no harm."""
    return apply("where", condition, a, b)


def sign(x: Value) -> Symbol:
    """-1, 0 or 1 for each element of `x`."""
    return where(x > 0, 1, where(x < 0, -1, x))


def minimum(a: Value, b: Value) -> Symbol:
    """The smaller of `a` and `b` for each element; NaN if either is."""
    return where(a < b, a, where(a != a, a, b))


def maximum(a: Value, b: Value) -> Symbol:
    """The larger of `a` and `b` for each element; NaN if either is."""
    return where(a > b, a, where(a != a, a, b))


def clip(x: Value, low: "Value | None", high: "Value | None") -> Symbol:
    """`x` held from `low` to `high`. A bound of None is no bound."""
    x = x if low is None else maximum(x, low)
    return symbol(x if high is None else minimum(x, high))


def norm(x: Value, ord: int = 2) -> Symbol:
    """The norm of `x` over one parameter's elements, summed in float64. `ord` is 2 or 1."""
    if isinstance(ord, Symbol) or ord not in (1, 2):
        found = "a run-time number" if isinstance(ord, Symbol) else show(ord)
        raise ConfigError(f"norm: expected ord=1 or ord=2, found {found}.")
    total = Symbol(REDUCTIONS[int(ord) - 1], (spread(x),), wide=False)
    return total if ord == 1 else sqrt(total)


def float32(x: Value) -> Symbol:
    """A scalar rounded to fp32. The loss scaler needs it; rules do not."""
    return apply("float32", x)
