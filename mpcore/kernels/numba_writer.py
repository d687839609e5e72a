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
}
_TERMS = {"sum_abs": "abs(nb.f64({0}))", "sum_squares": "nb.f64({0}) * nb.f64({0})"}

_KERNEL = """\
from mpcore.kernels import numba_support as nb


@nb.kernel
def run(cursor, chunks, addresses, scalars, unscale, partials):
    while True:
        chunk = nb.claim(cursor.ctypes.data)
        if chunk >= chunks.shape[1]:
            return
        tensor, start = chunks[0, chunk], chunks[1, chunk]
{before}
        for i in range(chunks[2, chunk]):
{inside}
{after}
"""


def source(sweep: Pass, variant: Variant) -> str:
    before = [
        f"p{column} = addresses[{column}, tensor] + start * {4 if dtype == 'fp32' else 2}"
        for column, dtype in columns(sweep, variant).items()
    ]
    before += [f"sx{index} = scalars[{row}, tensor]" for row, index in enumerate(sweep.scalars)]
    inside, after = list(sweep_lines(sweep, variant, _FORMS)), []
    for row, index in enumerate(sweep.sums):
        op = sweep.graph.ops[index]
        before.append(f"total{row} = 0.0")
        inside.append(f"total{row} = nb.accumulate(total{row}, {_TERMS[op.kind].format(f'x{op.args[0]}')})")
        after.append(f"partials[{row}, chunk] = total{row}")
    return _KERNEL.format(before=indent(before, 2), inside=indent(inside, 3), after=indent(after, 2))
