"""A rule's primitives without float64.

Options that are Python numbers are folded on the host, in float64, and rounded once. What depends on the step or on
a schedule is fp32. The two results that fp32 would spoil are put off until it is known how they are used.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mpcore.jax import _norms
from mpcore.rules._graph import NUMPY, Graph, Operations, operations
from mpcore.rules._symbols import REDUCTIONS


@dataclass(frozen=True)
class _Power:
    """`base ** exponent`. Near 1, as in a bias correction, fp32 keeps few digits of its distance from 1."""

    base: Any
    exponent: Array

    def _logarithm(self) -> Array:
        return self.exponent * _array(np.log(self.base) if _is_host(self.base) else jnp.log(self.base))

    def value(self) -> Array:
        if _is_host(self.base) and self.base > 0 and self.base != np.float32(self.base):
            return jnp.exp(self._logarithm())  # Rounding the base first would err by more with every step.
        return _array(self.base) ** self.exponent

    def minus_one(self) -> Array:
        return jnp.where(self.base > 0, jnp.expm1(self._logarithm()), self.value() - 1)


@dataclass(frozen=True)
class _SumOfSquares:
    """It may lie beyond fp32, but a rule only ever sees its root."""

    sums: Array  # As `_norms.squares` gives them.


def _is_host(x: Any) -> bool:
    return isinstance(x, np.float64)


def _array(x: Any) -> Array:
    return x.value() if isinstance(x, _Power) else jnp.float32(x) if _is_host(x) else x


def _folding(kind: str, on_device: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: np.float64(NUMPY[kind](*args)) if all(map(_is_host, args)) else on_device(*map(_array, args))


_PLAIN = {kind: _folding(kind, function) for kind, function in operations(jnp, jnp.asarray).items()}


def _pow(base: Any, exponent: Any) -> Any:
    if _is_host(base) and _is_host(exponent):
        return base**exponent
    power = _Power(base if _is_host(base) else _array(base), _array(exponent))
    return power.value() if jnp.ndim(power.base) or jnp.ndim(power.exponent) else power


def _sub(a: Any, b: Any) -> Any:
    if isinstance(b, _Power) and _is_host(a) and a == 1:
        return -b.minus_one()
    if isinstance(a, _Power) and _is_host(b) and b == 1:
        return a.minus_one()
    return _PLAIN["sub"](a, b)


OPERATIONS: Operations = _PLAIN | {
    "pow": _pow,
    "sub": _sub,
    "sqrt": lambda x: _norms.root(x.sums) if isinstance(x, _SumOfSquares) else _PLAIN["sqrt"](x),
    "where": _folding("where", lambda condition, a, b: jnp.where(condition.astype(bool), a, b)),
    "spread": _array,
    "sum_abs": lambda x: jnp.abs(x).sum(),
    "sum_squares": lambda x: _SumOfSquares(_norms.squares(x)),
}


class Inputs(NamedTuple):
    """What a rule is given for one weight."""

    elements: list[Array]
    numbers: list[Any]


def evaluate_shards(graph: Graph, tensors: Sequence[Inputs], total: Callable[[Array], Array]) -> list[list[Array]]:
    """The outputs for shards of weights. `total` adds a row of each over all its shards, and is called once a pass."""
    values: list[dict[int, Any]] = [{} for _ in tensors]
    for depth in sorted({op.depth for op in graph.ops}):
        stage = [(index, op) for index, op in enumerate(graph.ops) if op.depth == depth]
        sums = [(index, op) for index, op in stage if op.kind in REDUCTIONS]
        if sums and tensors:
            rows = [
                jnp.concatenate([_partial_sums(op.kind, known[op.args[0]], tensor.elements[0]) for _, op in sums])
                for known, tensor in zip(values, tensors, strict=True)
            ]
            for known, row in zip(values, total(jnp.stack(rows)), strict=True):
                for (index, op), each in zip(sums, row.reshape(len(sums), -1), strict=True):
                    known[index] = _SumOfSquares(each) if op.kind == "sum_squares" else each[0]
        for known, tensor in zip(values, tensors, strict=True):
            for index, op in stage:
                if not op.args:
                    known[index] = (tensor.elements if op.wide else tensor.numbers)[op.column]
                elif op.kind not in REDUCTIONS:
                    known[index] = OPERATIONS[op.kind](*(known[arg] for arg in op.args))
    return [[known[index] for index in graph.outputs] for known in values]


def _partial_sums(kind: str, x: Array, weight: Array) -> Array:
    """Three numbers of either kind. A spread scalar counts once for each element."""
    x = x if x.shape == weight.shape else jnp.full_like(weight, x)
    sums: Array = _norms.squares(x) if kind == "sum_squares" else jnp.full(3, OPERATIONS[kind](x), jnp.float32)
    return sums
