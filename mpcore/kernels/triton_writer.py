"""Prints passes, and the scaler's decision, as Triton kernels."""

from mpcore import _encodings
from mpcore.kernels.control import FINITE, STEPS, UNSCALE
from mpcore.kernels.plan import MEASURE, Pass, Variant, columns, indent, passes, statements, sweep_lines
from mpcore.rules._graph import Graph
from mpcore.rules._rule import GRADIENT, STEP
from mpcore.rules._symbols import REDUCTIONS

BLOCK = 1024  # With four warps, eight elements a thread: one 128-bit access for 16-bit values.
TAIL = 128  # One element a thread. As wide as BLOCK, the masked code would double the registers of the whole kernel.
CHUNK = 8 * BLOCK
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}  # Contraction would part the kernels from the reference.
# Without a limit NVIDIA's assembler picks a lower one of its own, and spills. AMD's back end refuses the option.
NVIDIA_OPTIONS = OPTIONS | {"maxnreg": 128}

_SHARED = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "abs": "tl.abs({0})",
    "pow": "support.power({0}, {1}).to({0}.dtype)",
    "lt": "({0} < {1}).to({0}.dtype)",
    "le": "({0} <= {1}).to({0}.dtype)",
    "eq": "({0} == {1}).to({0}.dtype)",
    "ne": "({0} != {1}).to({0}.dtype)",
    "where": "tl.where({0} != 0, {1}, {2})",
}
_SCALAR = _SHARED | {
    "div": "{0} / {1}",
    "sqrt": "tl.sqrt({0})",
    "float32": "{0}.to(tl.float32).to(tl.float64)",
}
_WIDE = _SHARED | {
    "div": "tl.div_rn({0}, {1})",  # In fp32, `/` and `tl.sqrt` are approximate.
    "sqrt": "tl.sqrt_rn({0})",
    "spread": "tl.broadcast_to(s{0}, [WIDTH])",
    "load": "support.widen_{dtype}(support.load({0}, MASK))",
    "store": "tl.store({0}, support.narrow_{dtype}({1}), mask=MASK)",
    "reconcile": "support.reconcile({0}, support.widen_{dtype}(support.narrow_{dtype}({0})), "
    "support.widen_{dtype}(support.load({1}, MASK)))",
    "join": "support.join(support.load({0}, MASK), support.load({1}, MASK))",
    "split": "support.split({0}, {1}, {2}, MASK)",
    "dither": "support.dither_{dtype}({0}, key + start.to(tl.uint32) + tl.arange(0, WIDTH).to(tl.uint32))",
    "phases": "support.phases(phase + {1}, {0}, start + tl.arange(0, WIDTH))",
    "to_bf16": "tl.store({0}, support.to_bf16({1}, {2}), mask=MASK)",
    "encode": "support.encode({0}, {1}, {2}, {3}, MASK, {places}, WIDTH)",
    "decode": "support.decode(support.load({0}, MASK), support.load({1}, MASK), {places})",
}
_TERMS = {"sum_abs": "tl.abs({0}.to(tl.float64))", "sum_squares": "{0}.to(tl.float64) * {0}.to(tl.float64)"}
_ELEMENTS = {"fp32": "tl.float32", "fp16": "tl.float16", "bf16": "tl.uint16", "int16": "tl.int16"}  # Or else bytes.

_HEADER = """\
import triton
import triton.language as tl

from mpcore.kernels import triton_support as support
"""

# Counts of tensors and chunks are read from memory or the grid: Triton recompiles for special integers.
_SWEEP = """

@triton.jit
def {name}(chunks, addresses, scalars, control, partials):
    chunk, count = tl.program_id(0), tl.num_programs(0)
    if {wanted}:
        tensors = tl.load(chunks + count - 1) + 1
        tensor, start = tl.load(chunks + chunk), tl.load(chunks + count + chunk)
        is_present = tl.load(addresses + {gradient} * tensors + tensor) != 0
        end = start + tl.where(is_present, tl.load(chunks + 2 * count + chunk), 0)
{before}
        if ({alignment}) % 16 == 0:
            while start + {block} <= end:
{whole}
                start += {block}
        while start < end:
            tail = tl.arange(0, {tail_block}) < end - start
{tail}
            start += {tail_block}
{after}
"""

_PRELUDE = """

@triton.jit
def {name}(numbers, groups, counts, totals, control, scalars, addresses):
    tensor, tensors = tl.program_id(0), tl.num_programs(0)
    if (tl.load(control + {finite}) != 0) & (tl.load(addresses + {gradient} * tensors + tensor) != 0):
        numbers += tl.load(groups + tensor) * {width}
        step = tl.load(counts + tensor) + 1
{body}
"""

_DECIDE = """

@triton.jit
def decide(control, sums, last_skip, constants):
    total = support.take_total(sums, last_skip, tl.load(constants))
{body}
"""


def reductions(graph: Graph) -> list[int]:
    """A graph's reductions, in the order of the rows of `totals`."""
    return [index for sweep in passes(graph) for index in sweep.sums]


def source(variant: Variant) -> str:
    """A module with `measure`, and with `prelude<n>` and `sweep<n>` for each pass."""
    parts = [_HEADER, _sweep("measure", MEASURE, variant)]
    for position, sweep in enumerate(passes(variant.trace.graph)):
        parts += [_prelude(f"prelude{position}", sweep, variant), _sweep(f"sweep{position}", sweep, variant)]
    return "".join(parts)


def decision_source(graph: Graph) -> str:
    """A module with `decide`, which runs the graph of `control.decision` in one program.

    Its `constants` are the number of sums, and then the graph's own.
    """
    inputs = len(graph.outputs)
    lines: list[str] = []
    for index, op in enumerate(graph.ops):
        place = f"control + {op.column}" if op.column < inputs else f"constants + {op.column - inputs}"
        load = "total" if op.column == inputs else f"tl.load({place})"
        lines += statements(graph, [index], _SCALAR | {"number": load})
    lines.append("tl.debug_barrier()")  # Every warp must have read the old state before one overwrites it.
    lines += [f"tl.store(control + {column}, x{index})" for column, index in enumerate(graph.outputs)]
    return _HEADER + _DECIDE.format(body=indent(lines, 1))


def _prelude(name: str, sweep: Pass, variant: Variant) -> str:
    graph, lines = sweep.graph, []
    carried = {x: f"counts + {row} * tensors + tensor" for row, x in enumerate(variant.trace.carried_columns, 1)}
    for index in sweep.prelude:
        op = graph.ops[index]
        if op.kind in REDUCTIONS:
            lines.append(f"x{index} = tl.load(totals + {reductions(graph).index(index)} * tensors + tensor)")
        else:
            load = "step.to(tl.float64)" if op.column == STEP else f"tl.load(numbers + {op.column - 1})"
            load = f"tl.load({carried[op.column]}).to(tl.float64)" if op.column in carried else load
            lines += statements(graph, [index], _SCALAR | {"number": load})
    for row, index in enumerate(sweep.scalars):
        lines.append(f"tl.store(scalars + {row} * tensors + tensor, x{index}.to(tl.float32))")
    if sweep.stores:
        lines += ["tl.debug_barrier()", "tl.store(counts + tensor, step)"]
        lines += [f"tl.store({at}, x{x}.to(tl.float32))" for at, x in zip(carried.values(), sweep.carried, strict=True)]
    width = len(variant.trace.options) + len(graph.constants) + 1  # Padded, so that the table is never empty.
    return _PRELUDE.format(name=name, finite=FINITE, gradient=GRADIENT, width=width, body=indent(lines, 2))


def _sweep(name: str, sweep: Pass, variant: Variant) -> str:
    used, sums = columns(sweep, variant), range(len(sweep.sums))
    before = [f"a{column} = tl.load(addresses + {column} * tensors + tensor)" for column in used]
    before += [f"sx{index} = tl.load(scalars + {row} * tensors + tensor)" for row, index in enumerate(sweep.scalars)]
    before += [
        f"whole{row}, rest{row} = tl.zeros([{BLOCK}], tl.float64), tl.zeros([{TAIL}], tl.float64)" for row in sums
    ]
    if sweep is not MEASURE:
        before.append(f"unscale = tl.load(control + {UNSCALE}).to(tl.float32)")
    if variant.dithers(sweep):
        name_key = f"tl.load(addresses + {variant.keys} * tensors + tensor)"
        before.append(f"key = support.step_key({name_key}, tl.load(control + {STEPS}))")
    if variant.encodes(sweep):
        before.append(f"phase = tl.load(addresses + {variant.phases} * tensors + tensor)")

    def block(width: int, *, hint: str, mask: str, add: str) -> list[str]:
        lines = []
        for column, dtype in used.items():
            base, places = (
                f"a{column}.to(tl.pointer_type({_ELEMENTS.get(dtype, 'tl.uint8')}))",
                f"tl.arange(0, {width})",
            )
            if dtype == "tops":
                lines.append(f"p{column} = {base} + start // {_encodings.BLOCK} + {places} // {_encodings.BLOCK}")
            else:
                lines.append(f"p{column} = {places} + " + hint.format(f"{base} + start"))
        forms = {kind: form.replace("MASK", mask).replace("WIDTH", str(width)) for kind, form in _WIDE.items()}
        lines += sweep_lines(sweep, variant, forms)
        for row, index in enumerate(sweep.sums):
            op = sweep.graph.ops[index]
            lines.append(add.format(row, _TERMS[op.kind].format(f"x{op.args[0]}")))
        return lines

    whole = block(BLOCK, hint="tl.multiple_of({}, 16)", mask="None", add="whole{} += {}")
    tail = block(TAIL, hint="({})", mask="tail", add="rest{} += tl.where(tail, {}, 0)")
    after = [f"tl.store(partials + {row} * count + chunk, tl.sum(whole{row}) + tl.sum(rest{row}))" for row in sums]
    return _SWEEP.format(
        name=name,
        wanted="True" if sweep is MEASURE else f"tl.load(control + {FINITE}) != 0",
        gradient=GRADIENT,
        block=BLOCK,
        tail_block=TAIL,
        before=indent(before, 2),
        alignment=" | ".join(f"a{column}" for column in used if used[column] != "tops") or "start",
        whole=indent(whole, 4),
        tail=indent(tail, 3),
        after=indent(after, 2),
    )
