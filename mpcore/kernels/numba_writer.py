"""Prints a pass as a Numba kernel. Every thread runs it, taking chunks until none are left."""

from mpcore.kernels.plan import Pass, Variant, columns, indent, sweep_lines

_FORMS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "pow": "nb.f32(nb.f64({0}) ** nb.f64({1}))",
    "sqrt": "nb.sqrt({0})",
    "abs": "abs({0})",
    "lt": "nb.f32({0} < {1})",
    "le": "nb.f32({0} <= {1})",
    "eq": "nb.f32({0} == {1})",
    "ne": "nb.f32({0} != {1})",
    "where": "{1} if {0} != nb.f32(0) else {2}",
    "load": "nb.load_{dtype}({0}, i)",
    "store": "nb.store_{dtype}({0}, i, {1})",
    "settle": "nb.settle_{dtype}({0}, {1}, i)",
    "join": "nb.join({0}, {1}, i)",
    "split": "nb.split({0}, {1}, i, {2})",
    "dither": "nb.dither_{dtype}({0}, counter + i)",
}
_TERMS = {"sum_abs": "abs(nb.f64({0}))", "sum_squares": "nb.f64({0}) * nb.f64({0})"}

# `job` is the address of int64 values, in this order. The tables behind them are row-major.
JOB = ("cursor", "share", "count", "tensors", "chunks", "addresses", "scalars", "partials", "factor")

_KERNEL = """\
from mpcore.kernels import numba_support as nb


@nb.kernel
def run(job):
{unpack}
    unscale = nb.load_fp32(factor, 0)
    while True:
        first = nb.claim(job) * share
        if first >= count:
            return
        for chunk in range(first, min(first + share, count)):
            tensor, start = nb.load_int(chunks, chunk), nb.load_int(chunks, count + chunk)
{before}
            for i in range(nb.load_int(chunks, 2 * count + chunk)):
{inside}
{after}
"""


def source(sweep: Pass, variant: Variant) -> str:
    before = [
        f"p{column} = nb.load_int(addresses, {column} * tensors + tensor) + start * {4 if dtype == 'fp32' else 2}"
        for column, dtype in columns(sweep, variant).items()
    ]
    before += [
        f"sx{index} = nb.load_fp32(scalars, {row} * tensors + tensor)" for row, index in enumerate(sweep.scalars)
    ]
    if variant.dithers(sweep):
        before.append(f"counter = nb.load_int(addresses, {variant.keys} * tensors + tensor) + start")
    inside, after = list(sweep_lines(sweep, variant, _FORMS)), []
    for row, index in enumerate(sweep.sums):
        op = sweep.graph.ops[index]
        before.append(f"total{row} = 0.0")
        inside.append(f"total{row} = nb.accumulate(total{row}, {_TERMS[op.kind].format(f'x{op.args[0]}')})")
        after.append(f"nb.store_fp64(partials, {row} * count + chunk, total{row})")
    unpack = [f"{name} = nb.load_int(job, {index})" for index, name in enumerate(JOB) if index]
    return _KERNEL.format(
        unpack=indent(unpack, 1), before=indent(before, 3), inside=indent(inside, 4), after=indent(after, 3)
    )
