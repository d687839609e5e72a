"""Prints a pass as a Numba kernel. Every thread runs it, taking chunks until none are left."""

from collections.abc import Iterable

from mpcore._encodings import BLOCK, PER_ELEMENT
from mpcore.kernels.plan import BYTES, Pass, Variant, columns, indent, sweep_lines
from mpcore.rules._rule import GRADIENT

# Run while Numba compiles, with `v` as the `Lanes` of one turn of the loop and `b` as LLVM's builder.
_FORMS = {
    **{kind: f"b.f{kind}({{0}}, {{1}})" for kind in ("add", "sub", "mul", "div")},
    **{
        kind: f"v.test('{sign}', {{0}}, {{1}})"
        for kind, sign in {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}.items()
    },
    "pow": "v.power({0}, {1})",
    "sqrt": "v.call('sqrt', {0})",
    "abs": "v.call('fabs', {0})",
    "where": "v.where({0}, {1}, {2})",
    "load": "v.load({0}, '{dtype}')",
    "store": "v.store({0}, {1}, '{dtype}')",
    "reconcile": "v.reconcile({0}, {1}, '{dtype}')",
    "join": "v.join({0}, {1})",
    "split": "v.split({0}, {1}, {2})",
    "dither": "v.dither({0}, counter, '{dtype}')",
    "phases": "v.phases(phase, {0}, {1})",
    "to_bf16": "v.to_bf16({0}, {1}, {2})",
    "encode": "v.encode({0}, {1}, {2}, {3}, {places})",
    "decode": "v.decode({0}, {1}, {places})",
}

# `job` is the address of int64 values, in this order. The tables behind them are row-major.
JOB = ("cursor", "share", "count", "tensors", "chunks", "addresses", "scalars", "partials", "factor")

_KERNEL = """\
from mpcore.kernels import numba_support as nb


@nb.{loop}
def sweep(v, {parameters}):
    b = v.b
{body}
    return [{totals}]


@nb.kernel
def run(job):
{unpack}
    while True:
        first = nb.claim(job) * share
        if first >= count:
            return
        for chunk in range(first, min(first + share, count)):
            tensor, start = nb.load_int(chunks, chunk), nb.load_int(chunks, count + chunk)
            length = nb.load_int(chunks, 2 * count + chunk) if {gradient} else 0
            sweep(length, ({integers}), ({scalars}), ({sums}))
"""

# Its `job` is a cursor, the number of elements, and the three addresses.
ADDER = """\
from mpcore.kernels import numba_support as nb


@nb.loop
def sweep(v, grad, kept, incoming):
    v.accumulate(grad, kept, incoming, '{dtype}', compact={compact})
    return []


@nb.kernel
def run(job):
    size, grad, kept, incoming = nb.load_int(job, 1), nb.load_int(job, 2), nb.load_int(job, 3), nb.load_int(job, 4)
    while True:
        start = nb.claim(job) * {chunk}
        if start >= size:
            return
        pointers = grad + 2 * start, kept + (2 if {compact} else 4) * start, incoming + 2 * start
        sweep(min(size - start, {chunk}), pointers, (), ())
"""


def source(sweep: Pass, variant: Variant) -> str:
    def entry(column: int) -> str:
        return f"nb.load_int(addresses, {column} * tensors + tensor)"

    integers = {
        f"p{column}": f"{entry(column)} + " + (f"start // {BLOCK}" if dtype == "tops" else f"start * {BYTES[dtype]}")
        for column, dtype in columns(sweep, variant).items()
    }
    if variant.dithers(sweep):
        integers["counter"] = f"{entry(variant.keys)} + start"
    if variant.encodes(sweep):
        integers["phase"] = f"{entry(variant.phases)} + start * {PER_ELEMENT}"
    scalars = {"unscale": "nb.load_fp32(factor, 0)"} | {
        f"sx{index}": f"nb.load_fp32(scalars, {row} * tensors + tensor)" for row, index in enumerate(sweep.scalars)
    }
    sums = {f"total{row}": f"partials + 8 * ({row} * count + chunk)" for row in range(len(sweep.sums))}
    reductions = [sweep.graph.ops[index] for index in sweep.sums]
    return _KERNEL.format(
        loop="loop_by_blocks" if variant.tops and sweep.stores else "loop",
        parameters=_items([*integers, *scalars, *sums]),
        body=indent(list(sweep_lines(sweep, variant, _FORMS)), 1),
        totals=_items(f"v.{op.kind}({total}, x{op.args[0]})" for total, op in zip(sums, reductions, strict=True)),
        unpack=indent([f"{name} = nb.load_int(job, {index})" for index, name in enumerate(JOB) if index], 1),
        gradient=entry(GRADIENT),
        integers=_items(integers.values()),
        scalars=_items(scalars.values()),
        sums=_items(sums.values()),
    )


def _items(items: Iterable[str]) -> str:
    return "".join(f"{item}, " for item in items)
