"""All output. Whatever a file holds is shown as plain text: it is never markup, and never a control sequence."""

import io
import json
import math
import os
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn
from rich.text import Text

from mpcore.checkpoint.container import OnProgress

Report: TypeAlias = dict[str, Any]

LARGE = 50_000_000  # Bytes from which progress is shown.
_MAX_CELL = 1000


def plain(value: object) -> str:
    text = str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def line(text: str, style: str = "", *, stderr: bool = False) -> None:
    _print(_wrapped(plain(text), _console(stderr).width), style, stderr)


def fail(message: str) -> None:
    """Our messages quote what they take from files, so their line breaks are our own."""
    for text in f"mpcore: {message}".split("\n"):
        line(text, "red", stderr=True)


def facts(pairs: Mapping[str, object]) -> None:
    indent, width = max(map(len, pairs)) + 2, _console().width
    _print(x for name, value in pairs.items() for x in _wrapped(f"{name:{indent}}{_cell(value)}", width, indent))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, numeric: Sequence[str] = ()) -> None:
    """Where the columns are too wide, the first gets a line of its own, so that no name is cut."""
    if not (cells := [list(map(_cell, row)) for row in rows]):
        return
    sizes, width = [max(map(cell_len, column)) for column in zip(headers, *cells, strict=True)], _console().width
    needed = sum(sizes) + 3 * len(sizes[1:])

    def lines(row: Sequence[str]) -> list[str]:
        first, *rest = (
            " " * (size - cell_len(text)) + text if name in numeric else set_cell_size(text, size)
            for name, text, size in zip(headers, row, sizes, strict=True)
        )
        parts = ["   ".join([first, *rest])] if needed <= width else [first, "  ".join(["", *rest])]
        return [x for part in parts if part.strip() for x in _wrapped(part.rstrip(), width, 2)]

    line("")
    _print(lines(headers), "bold")
    _print([("-" if _console().options.ascii_only else "─") * min(needed, width)])
    _print(x for row in cells for x in lines(row))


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
    if not console.is_terminal and "COLUMNS" not in os.environ:  # A row stays on one line, for grep.
        console.width = 10 * _MAX_CELL
    return console


def _wrapped(text: str, width: int, indent: int = 0) -> list[str]:
    """Lines break between words, so a name or a path stays whole."""
    if len(text) <= width:
        return [text]
    return textwrap.wrap(text, width, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False)


def _print(lines: Iterable[str], style: str = "", stderr: bool = False) -> None:
    console = _console(stderr)
    with console.capture() as captured:
        console.print(Text("\n".join(map(str.rstrip, lines)), style), soft_wrap=True)
    print(captured.get(), end="", file=console.file, flush=True)


def _cell(value: object) -> str:
    text = "" if value is None else str(value)
    return plain(text[:_MAX_CELL]) + "..." * (len(text) > _MAX_CELL)


def _strict(value: Any) -> Any:
    """JSON has no numbers that are not finite, so they become "inf", "-inf" and "nan"."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_strict, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
