"""The subcommands and their exit codes."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from importlib import metadata
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option

from mpcore._dtypes import precision_name
from mpcore._errors import CheckpointError
from mpcore._policy import scale_settings
from mpcore.checkpoint import conversion, series, sources
from mpcore.checkpoint.foreign import detection
from mpcore.checkpoint.schema import Contents
from mpcore.cli import alignment, comparison, inspection, options, terminal, views
from mpcore.cli import doctor as checkup
from mpcore.cli.options import All, Json, Layout, ModelKey, Order, Rename, Rule, Slots, UsualOrder, WeightsOnly
from mpcore.cli.terminal import Report
from mpcore.config import files

SUCCESS, FINDING, TROUBLE = 0, 1, 2  # As those of diff and grep.

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})


def _finish(report: Report, as_json: bool, view: Callable[[Report], None], code: int = SUCCESS) -> NoReturn:
    try:
        (terminal.as_json if as_json else view)(report)
    except BrokenPipeError:  # A reader such as `head` has had enough, which does not change the verdict.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    raise typer.Exit(code)


def _version(asked: bool) -> None:
    if asked:
        try:
            terminal.line(f"mpcore {metadata.version('mpcore')}")
        except metadata.PackageNotFoundError:
            terminal.line("mpcore, not installed")
        raise typer.Exit


@app.callback(epilog="Exit codes: 0 success; 1 a finding (damaged, different or unhealthy); 2 it could not be done.")
def _root(
    version: Annotated[bool, Option("--version", callback=_version, is_eager=True, help="Show the version.")] = False,
) -> None:
    """Look into, compare and convert checkpoints, read precision configs, and check the installation."""


@app.command()
def inspect(
    paths: Annotated[list[str], Argument(metavar="FILE", help="A file or a folder, or several that make one run.")],
    check: Annotated[bool, Option("--check", help="Exit with 1 if the values are unhealthy.")] = False,
    quick: Annotated[bool, Option("--quick", help="Leave out the health, which reads every tensor.")] = False,
    everything: All = False,
    as_json: Json = False,
    model_key: ModelKey = None,
    order: Order = None,
    usual_order: UsualOrder = False,
    optimizer: Rule = None,
) -> None:
    """Show a checkpoint's tensors, rule, scaler and health."""
    if check and quick:
        raise typer.BadParameter("--check needs the health, which --quick leaves out.")
    hints = options.hints(model_key, order, usual_order, optimizer)
    with (
        sources.about(paths, "inspect"),
        sources.opened(paths, hints=hints, tolerant=True) as found,
        terminal.progress("Inspecting") as progress,
    ):
        report: Report = {"files": paths} | inspection.report(found, progress, health=not quick)
    code = FINDING if check and not report["health"]["ok"] else SUCCESS
    _finish(report, as_json, lambda report: views.inspection(report, everything), code)


@app.command()
def verify(
    paths: Annotated[list[str], Argument(metavar="FILE", help="Files or folders, each checked by itself.")],
    as_json: Json = False,
) -> None:
    """Check every checksum. Exits with 1 if a file is damaged."""
    results: list[Report] = []
    code = SUCCESS
    for path in (file for each in paths for file in _files(each)):
        try:
            with sources.about(path, "verify"), terminal.progress("Verifying") as progress:
                name, checksummed = sources.verified(path, progress)
            results.append({"file": path, "ok": True, "format": name, "checksummed": checksummed})
        except CheckpointError as error:
            terminal.fail(str(error))
            results.append({"file": path, "ok": False, "error": str(error)})
            code = max(code, TROUBLE if isinstance(error.__cause__, OSError | ImportError) else FINDING)
    _finish({"ok": code == SUCCESS, "files": results}, as_json, views.verification, code)


def _files(path: str) -> Iterator[str]:
    """Each checkpoint of a `Folder`, the oldest first. Any other path stands for itself."""
    names = []
    with contextlib.suppress(OSError, ValueError):  # Verifying it says what is wrong.
        names = series.names(path)
    files = [os.path.join(path, name) for name in reversed(names)] or [path]
    yield from filter(os.path.lexists, files[:-1])  # A running job may have removed one by its turn.
    yield files[-1]


@app.command()
def diff(
    a: Annotated[str, Argument(metavar="A", help="A file or a folder.")],
    b: Annotated[str, Argument(metavar="B", help="Another, of any format.")],
    rtol: Annotated[float, Option(min=0, help="Values agree where |a - b| <= atol + rtol * |b|.")] = 0,
    atol: Annotated[float, Option(min=0, help="See --rtol.")] = 0,
    rename: Rename = None,
    layout: Layout = None,
    weights_only: WeightsOnly = False,
    everything: All = False,
    as_json: Json = False,
    model_key: ModelKey = None,
    order: Order = None,
    usual_order: UsualOrder = False,
    optimizer: Rule = None,
) -> None:
    """Compare two checkpoints by name. Exits with 1 if they differ."""
    hints = options.hints(model_key, order, usual_order, optimizer, weights_only=weights_only)
    tolerance, guide = comparison.Tolerance(rtol, atol), options.guide(rename, layout)
    chosen: list[str] = []
    with contextlib.ExitStack() as stack:

        def contents(path: str) -> Contents:
            with sources.about(path, "read"):
                found = stack.enter_context(sources.opened(path, hints=hints, tolerant=True))
            if found.format == detection.OURS:  # Which of a folder's files it is.
                chosen.extend(f"{path}: {note.text}" for note in found.notes)
            return found.contents

        first, second = contents(a), contents(b)
        with sources.about(a, "compare"):
            first, second, notes = alignment.aligned(first, second, guide)
        with terminal.progress("Comparing") as progress:
            report = comparison.report((a, b), first, second, tolerance, progress, weights_only=weights_only)
    code = SUCCESS if report["equal"] else FINDING
    report = {"a": a, "b": b} | report | {"notes": [*chosen, *notes]}
    _finish(report, as_json, lambda report: views.comparison(report, everything), code)


@app.command()
def convert(
    paths: Annotated[list[str], Argument(metavar="SRC", help="A file or a folder, or several that make one run.")],
    output: Annotated[
        str, Option("--output", "-o", metavar="OUT", help="The file to write. For safetensors, also a folder.")
    ],
    to: Annotated[
        str | None, Option(metavar="FORMAT", help=f"Write plain files: {', '.join(conversion.TARGETS)}.")
    ] = None,
    force: Annotated[bool, Option("--force", "-f", help="Replace an existing output.")] = False,
    rename: Rename = None,
    layout: Layout = None,
    dtype: Annotated[
        str | None, Option(metavar="NAME", help="For --to safetensors: fp32 (the default), bf16 or fp16.")
    ] = None,
    average: Annotated[bool, Option("--average", help="For --to safetensors: the averages, not the masters.")] = False,
    scheduled: Annotated[bool, Option("--scheduled", help="For --to flax: the learning rate is a schedule.")] = False,
    weights_only: WeightsOnly = False,
    as_json: Json = False,
    model_key: ModelKey = None,
    order: Order = None,
    usual_order: UsualOrder = False,
    optimizer: Rule = None,
    slots: Slots = None,
) -> None:
    """Convert any checkpoint to mpcore's format, or to a plain framework's."""
    flags = {"weights_only": weights_only, "scheduled": scheduled, "average": average, "slots": options.slots(slots)}
    hints = options.hints(model_key, order, usual_order, optimizer, dtype=dtype and precision_name(dtype), **flags)
    guide = options.guide(rename, layout)
    with terminal.progress("Converting") as progress:
        done = conversion.convert(
            paths,
            output,
            to=to and to.lower(),
            overwrite=force,
            hints=hints,
            rename=guide.rename,
            layout=guide.layout,
            progress=progress,
        )
    notes = [note._asdict() for note in done.notes]
    _finish(
        {"sources": paths, "format": done.format, "outputs": done.outputs, "notes": notes}, as_json, views.conversion
    )


@app.command()
def config(
    path: Annotated[str, Argument(metavar="FILE", help="A policy, or a DeepSpeed or accelerate config.")],
    precision: Annotated[
        str | None, Option("--precision", "-p", metavar="fp16|bf16|fp32", help='Settles "auto" in the file.')
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the policy that a config gives, and what is ignored or differs."""
    reading = files.read(path, precision)
    report: dict[str, Any] = {"file": path, "dialect": reading.dialect, "policy": asdict(reading.policy)}
    report["clip_norm"] = reading.policy.clip_norm
    _finish(report | {"scaler": asdict(scale_settings(reading.policy))} | asdict(reading.notes), as_json, views.config)


@app.command()
def doctor(as_json: Json = False) -> None:
    """Show versions and devices, and try a step on each. Exits with 1 if one fails."""
    report = checkup.report()
    _finish(report, as_json, checkup.view, SUCCESS if report["ok"] else FINDING)
