"""From other tools' files to the contents of a checkpoint."""

from collections.abc import Sequence
from dataclasses import replace

from mpcore._errors import CheckpointError, listing
from mpcore.checkpoint import container, schema
from mpcore.checkpoint.foreign import detection, evidence, fill_gaps, flax_runs, mxnet_runs, torch_runs
from mpcore.checkpoint.foreign.detection import Parsed
from mpcore.checkpoint.foreign.request import Request
from mpcore.checkpoint.moving import names

_READERS = {"torch": torch_runs.read, "mxnet": mxnet_runs.read, "jax": flax_runs.read}


def read(files: Sequence[Parsed], request: Request) -> schema.Contents:
    """Its `native` has the format under `fill_gaps.IMPORTED`."""
    frameworks = {row.framework for file in files if (row := detection.FORMATS.get(file.format))} - {None}
    formats = detection.format_name(files)
    if len(frameworks) > 1:
        raise CheckpointError(f"expected the files of one run, found {formats}. Pass them apart.")
    read_run = _READERS[next(iter(frameworks), None) or ("jax" if _is_flax(files[0]) else "torch")]
    with container.malformed("checkpoint"):
        contents, tool = read_run(files, request)
        name = formats + (f" ({tool})" if tool else "")
        _check_values(contents, request)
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


def _check_values(contents: schema.Contents, request: Request) -> None:
    """A model that was saved under ZeRO-3 without gathering has placeholders."""
    if empty := evidence.placeholders(contents.weights):
        text = (
            f"{listing(empty, 3)} have no values, as when a model is saved under DeepSpeed's ZeRO-3 without "
            "gathering it. Name the folder that `save_checkpoint` wrote."
        )
        if not request.tolerant and not any(x.tensor.nbytes for x in contents.weights.values()):
            raise CheckpointError(text)
        request.note("lost", text)


def _is_flax(file: Parsed) -> bool:
    """A safetensors file is any framework's, and only Flax has names of its own."""
    leaves = {names.split(name)[1] for name in file.tree}
    return not leaves.isdisjoint(("kernel", "embedding")) and "weight" not in leaves
