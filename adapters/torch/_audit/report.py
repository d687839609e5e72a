"""What an audit found, as data and as text."""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field

from mpcore._diagnosis import plain, table

_SHOWN = 5  # Layers.


@dataclass(frozen=True)
class Layer:
    """One module in 16 bits beside itself in fp32. Of several calls, the worst counts.

    Attributes:
        name: Its dotted path, which is "" for the model itself.
        kind: The name of its class.
        overflowed: Whether infinities, NaNs or an error begin in its own code.
        added: The drift that its own code adds to that of its inputs and its children.
        drift: The drift of its output.
        peak: The largest magnitude in its output in fp32.
    """

    name: str
    kind: str
    overflowed: bool
    added: float
    drift: float
    peak: float


@dataclass(frozen=True, kw_only=True)
class Report:
    """The answers of `audit`. Print it, read its fields, or pass it to `dataclasses.asdict`.

    Attributes:
        precision: "fp16", "bf16" or "fp32".
        device: The name of the device that ran the passes.
        safe: Whether no layer overflows, `drift` is within `tolerance`, and top-1 choices hold, near ties aside.
        drift: The norm of an output's error over its norm in fp32, for the worst output. Infinite on overflow.
        tolerance: The most drift that counts as safe.
        agreement: The share of top-1 choices that equal fp32's, or None where no output holds scores.
        error: How the pass failed, if it did. It then has no time and no memory.
        layers: Every module that ran, the worst first.
        keep_fp32: The policy's own globs, and the paths that mend the model if it needs and has any.
        mended: The report on the model with those paths in fp32, or None where none were added.
        speedup: `fp32_seconds` over `seconds`.
        seconds, fp32_seconds: The median time of a pass.
        memory, fp32_memory: The most bytes that weights, buffers and activations take at once.
        tensor_core_share: The share of a GPU's kernel time that is in tensor-core kernels, or None.
        reasons: What holds the speed back: sentences under "hardware", "fp32", "sizes", "batch" and "tf32".
        notes: What else bears on the answers.
    """

    precision: str
    device: str
    safe: bool
    drift: float
    tolerance: float
    agreement: float | None
    error: str | None
    layers: list[Layer] = field(repr=False)
    keep_fp32: list[str]
    mended: "Report | None" = None
    speedup: float | None = None
    seconds: float | None = None
    fp32_seconds: float | None = None
    memory: int | None = None
    fp32_memory: int | None = None
    tensor_core_share: float | None = None
    reasons: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        sections = (_safety(self), _table(self.layers), _remedy(self), _speed(self), _items("Notes:", self.notes))
        paragraphs = [f"Audit of {self.precision} against fp32 on {self.device}", *map("\n".join, sections)]
        return "\n\n".join(filter(None, paragraphs))


def _safety(report: Report) -> Iterator[str]:
    yield f"Is it safe? {'Yes' if report.safe else 'No'}."
    yield f"  {_accuracy(report)}"
    if not report.safe and report.drift <= report.tolerance:
        overflow = any(layer.overflowed for layer in report.layers)
        yield f"  The drift is small, but {'a layer overflows' if overflow else 'clear top-1 choices change'}."


def _accuracy(report: Report) -> str:
    if report.error:
        return f"The pass fails: {report.error}."
    drift = f"Output drift {report.drift:.2g}, with {report.tolerance:.2g} allowed."
    if report.drift == math.inf:
        drift = "Output drift is infinite: the outputs hold infinities or NaNs."
    return drift if report.agreement is None else f"{drift} Top-1 agreement {report.agreement:.1%}."


def _table(layers: list[Layer]) -> Iterator[str]:
    rows = []
    for layer in [layer for layer in layers if layer.added][:_SHOWN]:
        added = "overflow" if layer.overflowed else f"{layer.added:.2g}"
        name = plain(layer.name) or "(the model)"
        rows.append((name, plain(layer.kind), added, f"{layer.drift:.2g}", f"{layer.peak:.3g}"))
    yield from table(("Layer", "Kind", "Adds", "Drift", "Peak in fp32"), rows)
    if more := sum(layer.overflowed for layer in layers[_SHOWN:]):
        yield f"  {more} more overflow."


def _remedy(report: Report) -> Iterator[str]:
    if mended := report.mended:
        yield f"  This mends it: Policy({report.precision!r}, keep_fp32={report.keep_fp32!r})"
        yield f"  {_accuracy(mended)}"
        yield f"  {_cost(mended)}"
    elif not report.safe:
        ways = "Try bf16, or move" if report.precision == "fp16" else "Move"
        yield "  No keep_fp32 list mends it: it is unsafe even with every submodule in fp32."
        yield f"  {ways} the arithmetic of the model's own forward into a submodule."


def _speed(report: Report) -> Iterator[str]:
    if report.speedup is None:
        yield "Is it faster? Unknown, since the pass fails."
        return
    faster = report.speedup >= 1.1  # Less is within the noise of a short measurement.
    yield f"Is it faster? {'Yes' if faster else 'No'}."
    yield f"  {_cost(report)}"
    if report.tensor_core_share is not None:
        yield f"  Tensor-core kernels take {report.tensor_core_share:.0%} of the GPU's kernel time."
    if report.reasons:
        yield ""
        yield from _items("What holds it back?" if faster else "Why not?", list(report.reasons.values()))


def _cost(report: Report) -> str:
    seconds, fp32_seconds, memory, fp32_memory = (
        value or 0 for value in (report.seconds, report.fp32_seconds, report.memory, report.fp32_memory)
    )
    return (
        f"Speedup {report.speedup:.2f}x: {_figure(seconds * 1e3)} ms against {_figure(fp32_seconds * 1e3)} ms. "
        f"Memory {_figure(memory / 1e6)} MB against {_figure(fp32_memory / 1e6)} MB."
    )


def _items(title: str, sentences: list[str]) -> Iterator[str]:
    if sentences:
        yield title
    for sentence in sentences:
        yield textwrap.fill(sentence, 110, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
