"""The way in, and the one place where a failure becomes a message and an exit code."""

import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import numpy as np
import typer

from mpcore._errors import Error
from mpcore.cli import terminal
from mpcore.cli.commands import TROUBLE, app


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command line, by default the process's own, and exit."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words[:1] == ["--json"]:  # It is each subcommand's option, but people put it first as well.
        words[:2] = reversed(words[:2])
    # Being killed unwinds as Ctrl-C does, so that no half-written file stays.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):  # Damaged values are ours to report.
            warnings.showwarning = lambda message, *_, **__: terminal.line(f"Warning: {message}", stderr=True)
            sys.exit(typer.main.get_command(app).main(words or ["--help"], "mpcore", standalone_mode=False))
    except typer.TyperException as error:
        message = f"{terminal.plain(error.format_message())} See `mpcore --help`."
    except Error as error:
        message = str(error)
    except MemoryError:
        message = "there is not enough memory for the largest tensor."
    finally:
        signal.signal(signal.SIGTERM, previous)
    terminal.fail(message)
    if "--json" in words:
        terminal.as_json({"error": message})
    sys.exit(TROUBLE)
