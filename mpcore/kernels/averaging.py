"""An average of the weights as one more slot of a rule, so that every kernel keeps it in the update's own pass."""

from functools import cache

from mpcore.rules._graph import Op, build, element, number
from mpcore.rules._rule import FIRST_SLOT, Trace
from mpcore.rules._symbols import Symbol, symbol, where

AVERAGE, RATE = "the average", "the average's rate"  # Its slot, and 1 - decay as an option. No rule has such names.


@cache
def averaged(trace: Trace) -> Trace:
    """`trace` with the slot `AVERAGE` and the option `RATE`, each after its own."""
    rate = 1 + len(trace.options)

    def same(op: Op) -> Symbol:
        if op.wide:
            return element(op.column)
        return number(op.column) if op.column < rate else symbol(trace.graph.constants[op.column - rate])

    weight, *rest = trace.graph.symbols(same)
    slots, carried = rest[: len(trace.slots)], rest[len(trace.slots) :]
    stored = Symbol("stored", (weight,), wide=True)  # It differs from the weight after stochastic rounding.
    average = element(FIRST_SLOT + len(slots))
    gap = where(stored == average, 0, stored - average)  # A bias may mask with -inf.
    graph = build([weight, *slots, average + number(rate) * gap, *carried], rate + 1)
    return Trace(graph, (*trace.slots, AVERAGE), (*trace.options, RATE), trace.encodings, trace.carried)
