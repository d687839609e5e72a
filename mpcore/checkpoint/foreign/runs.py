"""From other tools' files to the contents of a checkpoint."""

from collections.abc import Sequence
from dataclasses import replace

from mpcore._errors import CheckpointError
from mpcore.checkpoint import container, schema
from mpcore.checkpoint.foreign import detection, evidence, fill_gaps, flax_runs, mxnet_runs, torch_runs
from mpcore.checkpoint.foreign.detection import Parsed
from mpcore.checkpoint.foreign.request import Request
from mpcore.checkpoint.moving import names

_READERS = {
    **dict.fromkeys((detection.ZIP, detection.LEGACY), torch_runs.read),
    **dict.fromkeys((detection.PARAMS, detection.STATES), mxnet_runs.read),
    **dict.fromkeys((detection.MSGPACK, detection.ORBAX), flax_runs.read),
}


def read(files: Sequence[Parsed], request: Request) -> schema.Contents:
    """Its `native` has the format under `fill_gaps.IMPORTED`."""
    readers, formats = (
        {_READERS[file.format] for file in files if file.format in _READERS},
        detection.format_name(files),
    )
    if len(readers) > 1:
        raise CheckpointError(f"expected the files of one run, found {formats}. Pass them apart.")
    read_run = readers.pop() if readers else flax_runs.read if _is_flax(files[0]) else torch_runs.read
    with container.malformed("checkpoint"):
        contents, tool = read_run(files, request)
        name = formats + (f" ({tool})" if tool else "")
        for saved in contents.optimizers:
            evidence.note_lost_moments(request, saved.state)
        optimizers = list(map(evidence.with_wide_slots, contents.optimizers))
        contents = replace(contents, optimizers=optimizers, native=contents.native | {fill_gaps.IMPORTED: name})
        schema.flatten(contents)  # Whatever cannot be written is refused here, alike for every use.
    if not request.live and any(
        x.rule is None and fill_gaps.is_undecided(x) for each in optimizers for x in each.groups
    ):
        request.note(
            "lost",
            "The file does not say whether Adam's weight decay was decoupled, so the optimizer that loads it decides. "
            "Pass --optimizer adam or --optimizer adamw to record it.",
        )
    return contents


def _is_flax(file: Parsed) -> bool:
    """A safetensors file is any framework's, and only Flax has names of its own."""
    leaves = {names.split(name)[1] for name in file.tree}
    return not leaves.isdisjoint(("kernel", "embedding")) and "weight" not in leaves
