"""All output. Whatever a file holds is shown as plain text: it is never markup, and never a control sequence."""

import io
import json
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from rich import box
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn
from rich.table import Column, Table
from rich.text import Text

from mpcore.checkpoint.container import OnProgress

Report: TypeAlias = dict[str, Any]

LARGE = 50_000_000  # Bytes from which progress is shown.
_MAX_CELL = 1000


def plain(value: object) -> str:
    text = str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def line(text: str, style: str = "", *, stderr: bool = False) -> None:
    _print(Text(plain(text), style), stderr)


def fail(message: str) -> None:
    """Our messages quote what they take from files, so their line breaks are our own."""
    for text in f"mpcore: {message}".split("\n"):
        line(text, "red", stderr=True)


def facts(pairs: Mapping[str, object]) -> None:
    grid = Table.grid(Column(style="bold", overflow="fold"), Column(overflow="fold"), padding=(0, 2))
    for name, value in pairs.items():
        grid.add_row(_cell(name), _cell(value))
    _print(grid)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, numeric: Sequence[str] = ()) -> None:
    columns = (Column(name, overflow="fold", justify="right" if name in numeric else "left") for name in headers)
    made = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        made.add_row(*map(_cell, row))
    if made.rows:
        line("")
        _print(made)


def as_json(report: Report) -> None:
    print(json.dumps(_strict(report), indent=2, allow_nan=False), flush=True)


@contextmanager
def progress(verb: str) -> Iterator[OnProgress]:
    """A bar on standard error, if that is a terminal and there is much to do."""
    console = _console(stderr=True)
    columns = verb, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
    task = bar.add_task(verb)

    def update(done: int, total: int) -> None:
        if total >= LARGE:
            bar.update(task, completed=done, total=total)
            bar.start()

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()


def _console(stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):  # Its encoding may lack a name's characters.
        stream.reconfigure(errors="backslashreplace")
    console = Console(stderr=stderr, highlight=False)
    if not console.is_terminal:  # A row stays on one line, for grep.
        console.width = 10 * _MAX_CELL
    return console


def _print(made: Table | Text, stderr: bool = False) -> None:
    console = _console(stderr)
    with console.capture() as captured:
        console.print(made, soft_wrap=isinstance(made, Text))
    print("\n".join(row.rstrip() for row in captured.get().splitlines()), file=console.file, flush=True)


def _cell(value: object) -> Text:
    text = "" if value is None else str(value)
    return Text(plain(text[:_MAX_CELL]) + "..." * (len(text) > _MAX_CELL))


def _strict(value: Any) -> Any:
    """JSON has no numbers that are not finite, so they become "inf", "-inf" and "nan"."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_strict, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
