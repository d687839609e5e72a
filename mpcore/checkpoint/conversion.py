"""Converting any checkpoint to ours, or to the files of a plain framework."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

from mpcore._collector import young_collections_only
from mpcore._errors import CheckpointError, ConfigError, listing, show
from mpcore.checkpoint import container, schema, sources
from mpcore.checkpoint.atomic import replacing
from mpcore.checkpoint.container import OnProgress, PathLike
from mpcore.checkpoint.export import declaring, optimizer_state, renaming, to_flax, to_mxnet, to_safetensors, to_torch
from mpcore.checkpoint.export.output import Output
from mpcore.checkpoint.foreign import detection, evidence
from mpcore.checkpoint.foreign.request import Hints, Note, Request
from mpcore.checkpoint.moving.matching import Guide, Layout, Rename
from mpcore.checkpoint.sources import Source

TARGETS = {"torch": to_torch, "mxnet": to_mxnet, "flax": to_flax, "safetensors": to_safetensors}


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
    rename: Rename | None = None,
    layout: Layout | None = None,
    progress: OnProgress | None = None,
) -> Converted:
    """Write `source` to `output`, whole or not at all. Errors are `mpcore.Error`s that name the file.

    Args:
        source: A file or a folder, or several that make one run.
        output: The file to write. For safetensors, a name without that suffix is a folder for `from_pretrained`.
        to: `--to`: one of `TARGETS`, or None for our own format.
        overwrite: `--force`: whether an existing output is replaced.
        hints: A flag for each field: `--order`, `--usual-order` and so on.
        rename: `--rename SAVED=NEW`, as in `load`.
        layout: `--layout NAME=HOW`, as in `load`.
        progress: Called with the bytes done and the bytes in all.
    """
    if to is not None and to not in TARGETS:
        raise ConfigError(f"--to: expected one of {listing(TARGETS)}, found {show(to)}.")
    hints, guide, writer = hints or Hints(), Guide.of(True, rename, layout), TARGETS.get(to or "")
    folder = None
    if writer is to_safetensors:
        hints = replace(hints, weights_only=not hints.average)
        if os.path.isdir(output) or not os.path.basename(output):
            output = os.path.join(folder := output, "model.safetensors")
    elif hints.dtype or hints.average:
        raise ConfigError("--dtype and --average are options of --to safetensors. Pass that, or leave them out.")
    paths = _paths(output, writer.SUFFIXES if writer else ("",), overwrite)
    with young_collections_only(), ExitStack() as stack:
        with sources.about(source, "convert"):
            found = stack.enter_context(sources.opened(source, hints=hints))
            # An order is of the source's nameless list where that has one, and otherwise of the output's.
            has_list = found.format != detection.OURS and found.contents.framework != "jax"
            request = Request(hints=replace(hints, order=()) if has_list else hints, notes=list(found.notes))
            contents = found.contents
            with _warnings_as_notes(request), _blaming_the_file():
                contents = declaring.declared(contents, request, writer.FRAMEWORK if writer else None)
                if writer is to_safetensors:
                    contents = to_safetensors.weights_alone(contents, request)
                if writer or rename or layout:
                    contents = renaming.renamed(contents, writer.FRAMEWORK if writer else None, guide, request)
                if writer and writer is not to_torch and contents.optimizers[1:]:
                    raise CheckpointError(
                        f"{to} resumes one optimizer from a file, and this has several. {optimizer_state.ALONE}"
                    )
                if writer and not all(saved.groups for saved in contents.optimizers):
                    raise CheckpointError(f"its optimizer has no parameters. {optimizer_state.ALONE}")
                if writer and any(saved.averages for saved in contents.optimizers):
                    request.note("approximate", f"{to}'s files have no place for the averages, which are left out.")
                if writer and writer is not to_safetensors:
                    contents = _in_fp32(contents)
                outputs = writer.outputs(contents, request) if writer else []
        # Tensors are read as they are written, so an error here may be about either file.
        with sources.about(source, "convert"), _writing(paths):
            if folder:
                os.makedirs(folder, exist_ok=True)
            if writer:
                _write(dict(zip(paths, outputs, strict=False)), progress)
            else:
                container.write(paths[0], *schema.flatten(contents), progress)
    if all(note.kind == "exact" for note in request.notes):
        request.note("exact", "Every value that is written is the file's own, or follows exactly from it.")
    return Converted(found.format, tuple(paths[: len(outputs) or 1]), tuple(request.notes))


def _paths(output: PathLike, suffixes: Sequence[str], overwrite: bool) -> list[str]:
    with container.about(output, "write"):
        stem = next((os.fspath(output).removesuffix(x) for x in suffixes if os.fspath(output).endswith(x)), output)
    paths = [f"{os.fspath(stem)}{suffix}" for suffix in suffixes]
    for path in paths:
        with container.about(path, "write"):
            if os.path.isdir(path) or os.fspath(output).endswith(os.sep):
                raise CheckpointError("it is a folder. Name a file.")
            if os.path.lexists(path) and not overwrite:
                raise CheckpointError("it exists already. Pass --force to replace it.")
    return paths


@contextmanager
def _warnings_as_notes(request: Request) -> Iterator[None]:
    """What `load` warns of is what a conversion reports."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    for warning in caught:
        text = str(warning.message).replace("layout=", "--layout").replace("The live optimizer's", "The output's")
        request.note("approximate", text)


@contextmanager
def _blaming_the_file() -> Iterator[None]:
    """For a wrong structure, but not for a wrong option."""
    try:
        with container.malformed("checkpoint"):
            yield
    except CheckpointError as error:
        if isinstance(error.__cause__, ConfigError):
            raise error.__cause__ from None
        raise


@contextmanager
def _writing(paths: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"{error.strerror or error}, while writing {listing(paths)}.") from error


def _in_fp32(contents: schema.Contents) -> schema.Contents:
    def wide(entries: Mapping[str, schema.Entry]) -> dict[str, schema.Entry]:
        return {name: replace(entry, tensor=evidence.widened(entry.tensor)) for name, entry in entries.items()}

    optimizers = list(map(evidence.with_wide_slots, contents.optimizers))
    return replace(contents, weights=wide(contents.weights), buffers=wide(contents.buffers), optimizers=optimizers)


def _write(outputs: Mapping[str, Output], progress: OnProgress | None) -> None:
    """No file takes its place until all are on the disk."""
    advance = container.counter(progress, sum(output.tensor_bytes for output in outputs.values()))
    with ExitStack() as stack:
        for path, output in outputs.items():
            output.write(file := stack.enter_context(replacing(path)), advance)
            file.flush()
            os.fsync(file.fileno())
