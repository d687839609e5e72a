"""From other tools' files to the contents of a checkpoint."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mpcore._errors import CheckpointError, listing
from mpcore.checkpoint import container, names, schema
from mpcore.checkpoint.foreign import detection, evidence, flax_runs, mxnet_runs, settling, torch_runs
from mpcore.checkpoint.foreign.detection import Parsed
from mpcore.checkpoint.foreign.request import Request
from mpcore.checkpoint.mxnet_files import States
from mpcore.checkpoint.tensor import Stored

_READERS = {
    **dict.fromkeys((detection.ZIP, detection.LEGACY), torch_runs),
    **dict.fromkeys((detection.PARAMS, detection.STATES), mxnet_runs),
    **dict.fromkeys((detection.MSGPACK, detection.ORBAX), flax_runs),
}


class Run(NamedTuple):
    contents: schema.Contents
    format: str
    checksummed: bool
    tensors: list[Stored]  # All that the files hold, in use or not.


def read(paths: Sequence[container.PathLike], request: Request) -> Run:
    files = [file for path in paths for file in detection.parse(path, request)]
    formats = list(dict.fromkeys(file.format for file in files if file.format != detection.JSON))
    readers = {_READERS[each] for each in formats if each in _READERS}
    if len(readers) > 1:
        raise CheckpointError(f"expected the files of one run, found the formats {listing(formats)}. Pass them apart.")
    reader = readers.pop() if readers else flax_runs if _is_flax(files[0]) else torch_runs
    with container.malformed("checkpoint"):
        contents, tool = reader.read(files, request)
        name = " + ".join(formats) + (f" ({tool})" if tool else "")
        for saved in contents.optimizers:
            evidence.note_lost_moments(request, saved.state)
        optimizers = list(map(evidence.with_wide_slots, contents.optimizers))
        contents = replace(contents, optimizers=optimizers, native=contents.native | {settling.IMPORTED: name})
        schema.flatten(contents)  # Whatever cannot be written is refused here, alike for every use.
    if not request.live and any(
        x.rule is None and settling.is_undecided(x) for each in optimizers for x in each.groups
    ):
        request.note(
            "lost",
            "The file does not say whether Adam's weight decay was decoupled, so the optimizer that loads it decides. "
            "Pass --optimizer adam or --optimizer adamw to record it.",
        )
    return Run(contents, name, formats == [detection.ZIP], [x for file in files for x in _tensors(file.tree)])


def _is_flax(file: Parsed) -> bool:
    """A safetensors file is any framework's, and only Flax has names of its own."""
    leaves = {names.split(name)[1] for name in file.tree}
    return not leaves.isdisjoint(("kernel", "embedding")) and "weight" not in leaves


def _tensors(tree: Any) -> Iterator[Stored]:
    if isinstance(tree, Stored):
        yield tree
    elif isinstance(tree, States | dict | list | tuple):
        tree = tree.states if isinstance(tree, States) else tree
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from _tensors(child)
