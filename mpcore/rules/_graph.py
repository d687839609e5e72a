"""Traced symbols as a straight-line program, and its evaluation on any array library."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mpcore._errors import ConfigError
from mpcore.rules._symbols import REDUCTIONS, Symbol

MAX_OPS = 2000


class Op(NamedTuple):
    kind: str
    args: tuple[int, ...]  # Earlier ops, by position.
    wide: bool
    column: int  # Which input, for the kinds "element" and "number".
    depth: int  # How many reductions must finish, one after another, before this op is known.


@dataclass(frozen=True, eq=False)
class Graph:
    """Ops in the order of their dependence.

    Constants are further columns of the run-time numbers, so no value or name of the user's is ever
    printed into a kernel.
    """

    ops: tuple[Op, ...]
    outputs: tuple[int, ...]
    constants: tuple[float, ...]

    def needed(self, roots: Iterable[int], stop: Sequence[str] = ()) -> list[int]:
        """The ops that `roots` depend on, in order, without looking behind ops of the kinds in `stop`."""
        found = set(roots)
        for index in reversed(range(len(self.ops))):
            if index in found and self.ops[index].kind not in stop:
                found.update(self.ops[index].args)
        return sorted(found)

    def symbols(self, inputs: Callable[[Op], Symbol]) -> list[Symbol]:
        """The outputs as symbols again, to build on. `inputs` gives the symbol of an "element" or a "number"."""
        made: list[Symbol] = []
        for op in self.ops:
            made.append(Symbol(op.kind, tuple(made[arg] for arg in op.args), wide=op.wide) if op.args else inputs(op))
        return [made[index] for index in self.outputs]


def element(column: int) -> Symbol:
    return Symbol("element", wide=True, payload=column)


def number(column: int) -> Symbol:
    return Symbol("number", wide=False, payload=column)


def build(outputs: Sequence[Symbol], numbers: int) -> Graph:
    """The graph of `outputs`, with equal ops merged. Constants follow the first `numbers` columns."""
    ops: dict[Op, int] = {}
    depths: list[int] = []
    placed: dict[int, int] = {}
    constants: dict[str, int] = {}  # By their text, which tells -0.0 from 0.0.
    pending = list(reversed(outputs))
    while pending:
        top = pending[-1]
        if waiting := [arg for arg in top.args if id(arg) not in placed]:
            pending += reversed(waiting)
            continue
        pending.pop()
        kind, column = top.kind, top.payload
        if kind == "constant":
            kind, column = "number", constants.setdefault(repr(column), numbers + len(constants))
        args = tuple(placed[id(arg)] for arg in top.args)
        depth = max((depths[arg] for arg in args), default=0) + (kind in REDUCTIONS)
        placed[id(top)] = ops.setdefault(Op(kind, args, top.wide, int(column), depth), len(ops))
        if len(ops) > len(depths):
            depths.append(depth)
        if len(ops) > MAX_OPS:
            raise ConfigError(f"Expected at most {MAX_OPS} operations, found more. Simplify it.")
    return Graph(tuple(ops), tuple(placed[id(out)] for out in outputs), tuple(map(float, constants)))


Operations = Mapping[str, Callable[..., Any]]


def operations(xp: Any, cast: Callable[[Any, Any], Any]) -> Operations:
    """The primitives in a library `xp` that is spelled like NumPy. `cast(x, dtype)` converts an array."""

    def comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        return lambda a, b: cast(compare(a, b), a.dtype)

    def double(x: Any) -> Any:
        return cast(x, xp.float64)

    return {
        **{kind: getattr(operator, kind) for kind in ("add", "sub", "mul", "abs")},
        **{kind: comparison(getattr(operator, kind)) for kind in ("lt", "le", "eq", "ne")},
        "div": operator.truediv,
        "pow": lambda a, b: cast(double(a) ** double(b), a.dtype),
        "sqrt": xp.sqrt,
        "where": lambda condition, a, b: xp.where(condition != 0, a, b),
        "spread": lambda x: cast(x, xp.float32),
        "dithered": lambda x, step: x,
        "float32": lambda x: double(cast(x, xp.float32)),
        "sum_abs": lambda x: abs(double(x)).sum(),
        "sum_squares": lambda x: (double(x) ** 2).sum(),
    }


NUMPY = operations(np, np.asarray)


def evaluate(graph: Graph, ops: Operations, elements: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    """The outputs for one tensor, from its fp32 `elements` and its float64 `numbers`, constants included."""
    values: dict[int, Any] = {}
    last_use = {arg: index for index, op in enumerate(graph.ops) for arg in op.args}
    for index, op in enumerate(graph.ops):
        args = [values[arg] for arg in op.args]
        if op.kind in REDUCTIONS:  # A spread scalar counts once for each element.
            args = [ops["where"](elements[0] == elements[0], args[0], args[0])]
        if op.args:
            values[index] = ops[op.kind](*args)
        else:
            values[index] = (elements if op.wide else numbers)[op.column]
        for arg in set(op.args).difference(graph.outputs):
            if last_use[arg] == index:
                del values[arg]
    return [values[index] for index in graph.outputs]
