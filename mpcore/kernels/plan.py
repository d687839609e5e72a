"""The passes over memory that a traced rule needs.

Each `norm` cuts the graph. The passes before the last only reduce, recomputing what they need; the last one
alone stores. So a step needs no temporaries, and can be skipped as a whole.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from mpcore._dtypes import Array
from mpcore._encodings import WINDOWS, slot_phase
from mpcore.rules._graph import Graph, build, element
from mpcore.rules._rule import FIRST_SLOT, GRADIENT, WEIGHT, Trace
from mpcore.rules._symbols import REDUCTIONS, Symbol

BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "int16": 2, "signed": 1, "unsigned": 1, "tops": 1}  # A top is a block's.


class Variant(NamedTuple):
    """All that one compiled update depends on."""

    trace: Trace
    weight: str
    gradient: str
    master: str = "copy"  # The master policy of a 16-bit weight. An fp32 one is its own master, as a "copy" is.

    @property
    def dtypes(self) -> tuple[str, ...]:
        """The dtypes along a row of addresses: the master, the gradient, the slots, any 16-bit weight, any `tops`.

        A split master is its remainders. A stochastic weight has none, and nothing touches that column.
        """
        slots = [*self.trace.encodings, *["fp32"] * (len(self.trace.slots) - len(self.trace.encodings))]
        return (
            "fp32" if self.master == "copy" else "int16",
            self.gradient,
            *slots,
            *(() if self.weight == "fp32" else (self.weight,)),
            *("tops" for slot in slots if slot in WINDOWS),
        )

    @property
    def tops(self) -> dict[int, int]:
        """For the column of each 8-bit slot's codes, that of its tops."""
        codes = [column for column, dtype in enumerate(self.dtypes) if dtype in WINDOWS]
        return dict(zip(codes, range(self.keys - len(codes), self.keys), strict=True))

    @property
    def rounded(self) -> int | None:
        """The column of the 16-bit weight."""
        return None if self.weight == "fp32" else FIRST_SLOT + len(self.trace.slots)

    @property
    def keys(self) -> int:
        """The column after the addresses, which holds the keys of stochastic rounding."""
        return len(self.dtypes)

    @property
    def phases(self) -> int:
        """The last column, which holds the `first_phase` of the slots' dither."""
        return self.keys + 1

    def dithers(self, sweep: "Pass") -> bool:
        return self.master == "stochastic" and bool(sweep.stores)

    def encodes(self, sweep: "Pass") -> bool:
        return bool(self.trace.encodings and sweep.stores)


@dataclass(frozen=True, eq=False)
class Pass:
    """One sweep over every element. All the numbers in it are positions in `graph.ops`."""

    graph: Graph
    prelude: tuple[int, ...]  # The scalar ops to work out first, once a tensor.
    scalars: tuple[int, ...]  # Those of them that the sweep reads, in the order of its table.
    body: tuple[int, ...]  # The wide ops.
    sums: tuple[int, ...]  # The reductions that it computes, or else
    stores: tuple[tuple[int, int], ...]  # the columns that it writes, each with its op,
    carried: tuple[int, ...] = ()  # and the next values of the carried options.


@cache
def passes(graph: Graph) -> tuple[Pass, ...]:
    reductions = [index for index, op in enumerate(graph.ops) if op.kind in REDUCTIONS]
    depths = sorted({graph.ops[index].depth for index in reductions})
    wide = [index for index in graph.outputs if graph.ops[index].wide]
    columns = [WEIGHT, *range(FIRST_SLOT, FIRST_SLOT + len(wide) - 1)]
    return (
        *(_pass(graph, sums=[i for i in reductions if graph.ops[i].depth == depth]) for depth in depths),
        _pass(graph, stores=list(zip(columns, wide, strict=False)), carried=graph.outputs[len(wide) :]),
    )


def _pass(
    graph: Graph, sums: Sequence[int] = (), stores: Sequence[tuple[int, int]] = (), carried: tuple[int, ...] = ()
) -> Pass:
    roots = [graph.ops[index].args[0] for index in sums] + [index for _, index in stores]
    body = graph.needed(roots, stop=["spread"])
    scalars = [graph.ops[index].args[0] for index in body if graph.ops[index].kind == "spread"]
    prelude = graph.needed([*scalars, *carried], stop=REDUCTIONS)
    return Pass(graph, tuple(prelude), tuple(scalars), tuple(body), tuple(sums), tuple(stores), carried)


# The pass that comes before any rule's. It sums the squares of each gradient, for the norm and the skip.
MEASURE = passes(build([Symbol("sum_squares", (element(GRADIENT),), wide=False)], 0))[0]


# Multiplies each fp32 gradient in place, and measures it.
RESCALE = replace(MEASURE, stores=((GRADIENT, MEASURE.body[0]),))


class Chunks(NamedTuple):
    """Tensors cut into pieces of work. An empty tensor gets one empty chunk, so that each has a sum."""

    owner: Array  # The tensor of each chunk.
    start: Array  # Its first element there.
    length: Array
    first: Array  # The first chunk of each tensor, then the number of chunks.


def cut(sizes: Sequence[int], chunk: int) -> Chunks:
    elements = np.asarray(sizes, np.int64)
    counts = np.maximum(-(-elements // chunk), 1)
    first = np.concatenate([np.zeros(1, np.int64), np.cumsum(counts)])
    owner = np.repeat(np.arange(len(elements), dtype=np.int64), counts)
    start = (np.arange(len(owner), dtype=np.int64) - first[owner]) * chunk
    return Chunks(owner, start, np.minimum(elements[owner] - start, chunk), first)


def statements(graph: Graph, indices: Sequence[int], forms: Mapping[str, str]) -> Iterator[str]:
    """Print ops as `x3 = ...`, from a language's `forms`, which may use `{0}`..., `{column}` and `{index}`."""
    for index in indices:
        op = graph.ops[index]
        yield f"x{index} = " + forms[op.kind].format(*(f"x{a}" for a in op.args), column=op.column, index=index)


def sweep_lines(sweep: Pass, variant: Variant, forms: Mapping[str, str]) -> Iterator[str]:
    """Print the work on one element or block, up to the sums, which are each language's own.

    Beside the ops, `forms` has "load" and "store", and for the master policies "reconcile", "join", "split" and
    "dither", and for small slots "phases", "to_bf16", "encode" and "decode". Pointers are called `p<column>`, and the
    scalar `x3` is `sx3` once rounded.
    """
    ops, dtypes, tops, weight = sweep.graph.ops, variant.dtypes, variant.tops, f"p{variant.rounded}"

    def load(column: int) -> str:
        if column in tops:
            return forms["decode"].format(f"p{column}", f"p{tops[column]}", places=WINDOWS[dtypes[column]])
        return forms["load"].format(f"p{column}", dtype=dtypes[column])

    def load_master() -> str:
        if variant.rounded is None or variant.master == "stochastic":
            return load(variant.rounded or WEIGHT)
        if variant.master == "split":
            return forms["join"].format(f"p{WEIGHT}", weight)
        return forms["reconcile"].format(load(WEIGHT), weight, dtype=variant.weight)

    for column in sorted(ops[index].column for index in sweep.body if ops[index].kind == "element"):
        value = load_master() if column == WEIGHT else load(column)
        if column == GRADIENT and sweep is not MEASURE:
            value = forms["mul"].format(value, "unscale")
        yield f"e{column} = {value}"
    # A compiler merges this with the same rounding in the weight's store.
    stored = forms["dither"].replace("{dtype}", variant.weight) if variant.dithers(sweep) else "{0}"
    yield from statements(
        sweep.graph,
        sweep.body,
        {"element": "e{column}", "spread": "s{0}", "stored": stored, "dithered": "{0}", **forms},
    )
    for column, index in sweep.stores:
        value = f"x{index}"
        if ops[index].kind == "dithered":
            phases = forms["phases"].format(f"x{ops[index].args[1]}", slot_phase(column - FIRST_SLOT) % 2**32)
            if column in tops:
                pointers = f"p{column}", f"p{tops[column]}"
                yield forms["encode"].format(*pointers, value, phases, places=WINDOWS[dtypes[column]])
            else:
                yield forms["to_bf16"].format(f"p{column}", value, phases)
        elif column != WEIGHT or variant.master == "copy":
            yield forms["store"].format(f"p{column}", value, dtype="fp32")
        if column == WEIGHT and variant.master == "split":
            yield forms["split"].format(f"p{WEIGHT}", weight, value)
        elif column == WEIGHT and variant.rounded is not None:
            yield forms["store"].format(weight, stored.format(value), dtype=variant.weight)


def columns(sweep: Pass, variant: Variant) -> dict[int, str]:
    """The columns of addresses that a pass touches, with their dtypes."""
    ops = sweep.graph.ops
    used = {ops[i].column for i in sweep.body if ops[i].kind == "element"} | {c for c, _ in sweep.stores}
    if WEIGHT in used and variant.rounded is not None:
        used.add(variant.rounded)
    if variant.master == "stochastic":
        used.discard(WEIGHT)
    used |= {tops for codes, tops in variant.tops.items() if codes in used}
    return {column: variant.dtypes[column] for column in sorted(used)}


def indent(lines: Sequence[str], levels: int) -> str:
    return "\n".join("    " * levels + line for line in lines)
