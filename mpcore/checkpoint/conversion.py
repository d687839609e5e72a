"""Converting any checkpoint to ours, or to the files of a plain framework."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from mpcore._errors import CheckpointError, ConfigError, listing, show
from mpcore.checkpoint import container, schema, sources
from mpcore.checkpoint.container import OnProgress, PathLike
from mpcore.checkpoint.foreign.request import Hints, Note
from mpcore.checkpoint.sources import Source

TARGETS = ("torch", "mxnet", "flax")


class Converted(NamedTuple):
    format: str  # Of the source.
    outputs: tuple[str, ...]  # The files that were written. MXNet has two: OUT.params and OUT.states.
    notes: tuple[Note, ...]


def convert(
    source: Source,
    output: PathLike,
    *,
    to: str | None = None,
    overwrite: bool = False,
    hints: Hints | None = None,
    rename: Mapping[str, str] | None = None,
    layout: Mapping[str, Any] | None = None,
    progress: OnProgress | None = None,
) -> Converted:
    """Write `source` to `output`, whole or not at all. Errors are `mpcore.Error`s that name the file.

    Args:
        source: A file or a folder, or several that make one run.
        output: The file to write.
        to: `--to`: one of `TARGETS`, or None for our own format.
        overwrite: `--force`: whether an existing output is replaced.
        hints: A flag for each field: `--order`, `--usual-order` and so on.
        rename: `--rename SAVED=NEW`, as in `load`.
        layout: `--layout NAME=HOW`, as in `load`.
        progress: Called with the bytes done and the bytes in all.
    """
    if to is not None and to not in TARGETS:
        raise ConfigError(f"--to: expected one of {listing(TARGETS)}, found {show(to)}.")
    with container.about(output, "write"):
        if os.path.lexists(output) and not overwrite:
            raise CheckpointError("it exists already. Pass --force to replace it.")
    with sources.about(source, "convert"), sources.opened(source, hints=hints) as found:
        if to is not None:
            raise CheckpointError(f"there is no writer for {to} yet.")
        container.write(output, *schema.flatten(found.contents), progress)
        return Converted(found.format, (os.fspath(output),), found.notes)
