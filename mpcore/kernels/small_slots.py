"""Which encoding each of a rule's slots can take, as read off its graph."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache

from mpcore._errors import ConfigError, listing, show
from mpcore.rules._graph import Graph, Op, build, element, number
from mpcore.rules._rule import FIRST_SLOT, STEP, WEIGHT, Rule, Trace
from mpcore.rules._symbols import Symbol, spread

_COMPARISONS = ("lt", "le", "eq", "ne")


def refusal(slots: str, reason: str) -> ConfigError:
    return ConfigError(f"slots={show(slots)} cannot be had, because {reason}. Leave `slots` at 'fp32'.")


def encoded(rule: Rule, slots: str) -> Trace:
    """The rule's trace for a policy's `slots`. Raises ConfigError if its slots need all their digits."""
    try:
        return rule.trace() if slots == "fp32" else _encoded(rule.trace(), slots)
    except ArithmeticError as error:
        raise refusal(slots, f"the rule {show(rule.name)} {error}") from None


@cache
def _encoded(trace: Trace, slots: str) -> Trace:
    windows = _Analysis(trace).windows()
    weight, *outputs = trace.graph.symbols(lambda op: (element if op.wide else number)(op.column))
    # The kernels store the value of this op, and take the dither's step from it.
    outputs = [Symbol("dithered", (x, spread(number(STEP))), wide=True) if x.wide else x for x in outputs]
    graph = replace(build([weight, *outputs], 0), constants=trace.graph.constants)
    return replace(trace, graph=graph, encodings=tuple(windows if slots == "8bit" else [slots] * len(windows)))


class _Analysis:
    """Options, and scalars such as `1 - beta`, are taken not to be negative."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._graph, self._ops = trace, trace.graph, trace.graph.ops
        self._new = dict(enumerate(trace.graph.outputs[1 : 1 + len(trace.slots)], FIRST_SLOT))  # By column.
        self._reads = _columns_read(trace.graph, self._is_decay)

    def windows(self) -> list[str]:
        if copies := [column for column, index in self._new.items() if WEIGHT in self._reads[index]]:
            raise ArithmeticError(f"keeps weights in {self._names(copies)}, which would be rounded")
        wide = [op for op in self._ops if op.wide]
        roots = [op.args[0] for op in wide if op.kind in ("sqrt", "pow")]
        denominators = [*roots, *(op.args[1] for op in wide if op.kind == "div")]
        unsigned = self._unsigned({inner for root in roots for inner in self._beneath(root)})
        signs = self._signs(unsigned)
        for index in denominators:
            if (read := self._reads[index] & self._new.keys()) and not signs[index]:
                raise ArithmeticError(f"divides by a difference of {self._names(read)}, which rounding would upset")
        divisors = {column for index in denominators for column in self._reads[index]}
        return ["unsigned" if column in unsigned & divisors else "signed" for column in self._new]

    def _names(self, columns: Iterable[int]) -> str:
        return listing(self._trace.slots[column - FIRST_SLOT] for column in sorted(columns))

    def _is_decay(self, op: Op) -> bool:
        """Whether this is an option of weight decay, which brings a little of the weight into a gradient."""
        name = ("step", *self._trace.options, *[""] * len(self._graph.constants))[op.column]
        return "weight_decay" in name or name in ("decay", "wd", "l2")

    def _beneath(self, index: int) -> list[int]:
        """An op, and what it merely scales or shifts by scalars."""
        op = self._ops[index]
        rest = [arg for arg in op.args if self._ops[arg].kind != "spread"]
        is_plain = op.kind in ("add", "mul", "div") and len(rest) == 1
        return [index, *self._beneath(rest[0])] if is_plain else [index]

    def _unsigned(self, rooted: set[int]) -> set[int]:
        """The slots that are never negative: those whose root is taken, and those that stay so step after step."""
        given = {column for column, index in self._new.items() if index in rooted}
        found = set(self._new)
        while True:
            signs = self._signs(found, trusted=given)
            if (kept := {column for column in found if signs[self._new[column]]}) == found:
                return found
            found = kept

    def _signs(self, unsigned: set[int], trusted: set[int] | None = None) -> list[bool]:
        """For each op, whether it cannot be negative if the old values of the `unsigned` slots are not."""
        known = {self._new[column] for column in (unsigned if trusted is None else trusted)}
        signs: list[bool] = []
        odd: list[set[int]] = []  # The factors of unknown sign that a product has an odd number of times.
        for index, op in enumerate(self._ops):
            args = [signs[arg] for arg in op.args]
            factors = set[int]()
            if op.kind in ("mul", "div"):
                factors = odd[op.args[0]] ^ odd[op.args[1]]
                sign = not factors
            elif op.kind == "number":
                constant = op.column - 1 - len(self._trace.options)
                sign = constant < 0 or self._graph.constants[constant] >= 0
            elif op.kind == "element":
                sign = op.column in unsigned
            elif op.kind == "where":
                sign = all(args[1:]) or self._is_maximum(op, signs)
            elif op.kind == "sub":
                sign = not op.wide
            else:
                sign = op.kind not in ("add", "spread") or all(args)
            signs.append(sign or index in known)
            odd.append(set() if signs[-1] else factors or {index})
        return signs

    def _is_maximum(self, op: Op, signs: list[bool]) -> bool:
        """Whether it is the larger of a value that is not negative and one that reads no slot."""
        test = self._ops[op.args[0]]
        is_safe = [signs[arg] or not self._reads[arg] & self._new.keys() for arg in test.args]
        return test.kind == "lt" and op.args[1] == test.args[1] and all(is_safe) and any(signs[x] for x in test.args)


def _columns_read(graph: Graph, is_decay: Callable[[Op], bool]) -> list[set[int]]:
    """For each op, the columns whose elements flow into its own: not through a norm, a test or a decay."""
    reads: list[set[int]] = []
    decays: list[bool] = []
    for op in graph.ops:
        decays.append(is_decay(op) if op.kind == "number" else any(decays[x] for x in op.args if not graph.ops[x].wide))
        found = {op.column} if op.kind == "element" else set().union(*(reads[arg] for arg in op.args))
        if not op.wide or op.kind in _COMPARISONS:
            found = set()
        elif op.kind == "mul" and any(decays[arg] for arg in op.args):
            found.discard(WEIGHT)
        reads.append(found)
    return reads
