"""The files that DeepSpeed's ranks write at one step under ZeRO: all of them, and of a layout that is known."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from mpcore._errors import CheckpointError, listing, show
from mpcore.checkpoint.parsers import torch_files
from mpcore.checkpoint.parsers.binary import Check, Span, within
from mpcore.checkpoint.parsers.inert_pickle import Inert

BY_DEEPSPEED = "Load it with DeepSpeed, and save the whole model."
_FILE = re.compile(r"(?:bf16_)?(?:zero_pp_rank_([0-9]{1,7})_?)?mp_rank_00_(model|optim)_states\.pt")
_UNKNOWN = {
    r"layer_[0-9]+-model.*\.pt": "pipeline-parallel",
    r"(.*_expert_|expp_rank_).*\.pt": "expert-parallel",
    r".*mp_rank_0*[1-9].*_states\.pt": "tensor-parallel or pipeline-parallel",
    r"offloaded_tensors": "offloaded to NVMe",
    r"zero": "universal",
}


class Ranks(NamedTuple):
    """Each mapping is by the name of a file, in the order of the ranks."""

    stage: int
    models: dict[str, Any]  # One, or in stage 3 each rank's.
    optimizers: dict[str, Any]
    checks: list[Check]


def fits(folder: Path) -> bool:
    return any(folder.glob("*mp_rank_*_states.pt"))


def is_part(tree: Any) -> bool:
    """Whether this is the content of one of ZeRO's files."""
    if not isinstance(tree, dict):
        return False
    inner = tree.get("optimizer_state_dict")
    return ("module" in tree and bool(tree.get("param_shapes"))) or (
        isinstance(inner, dict) and "partition_count" in inner
    )


def read(folder: Path) -> Ranks:
    """Without ZeRO the stage is 0, and the model's file is all that there is."""
    names = sorted(path.name for path in folder.iterdir())
    for pattern, layout in _UNKNOWN.items():
        if found := [name for name in names if re.fullmatch(pattern, name)]:
            raise _unknown(layout, listing(found, 2))
    files: dict[str, dict[int, str]] = {"model": {}, "optim": {}}
    for match in filter(None, map(_FILE.fullmatch, names)):
        if (first := files[match[2]].setdefault(int(match[1] or 0), match[0])) != match[0]:
            raise CheckpointError(f"{show(first)} and {show(match[0])} are of different saves. Keep one save's files.")
    checks: list[Check] = []

    def parsed(name: str) -> Any:
        with within(name):
            tree = torch_files.read_zip(span := Span.shard(folder / name))
            checks.extend(torch_files.checks(span))
        return tree

    models, optimizers = ({name: parsed(name) for _, name in sorted(each.items())} for each in files.values())
    optimizers = {name: tree["optimizer_state_dict"] for name, tree in optimizers.items()}
    for name, model in models.items():
        if max(model.get("mp_world_size", 1), *model.get("checkpoint_parallel_dimensions", {}).values(), 1) > 1:
            raise _unknown("tensor-parallel or pipeline-parallel", show(name))
    if not optimizers:
        if len(models) == 1 and not is_part(*models.values()):
            return Ranks(0, models, {}, checks)
        raise CheckpointError(
            "the folder lacks ZeRO's 'zero_pp_rank_R_mp_rank_00_optim_states.pt', which hold the masters. Copy every "
            "rank's files into it. For the rounded weights of stage 1 or 2, name the model's file."
        )
    stage, count = _stage_and_count(optimizers)
    example = next(iter(optimizers))
    missing = [re.sub(r"[0-9]+(?=_?mp)", str(rank), example) for rank in range(count) if rank not in files["optim"]]
    wanted = [f"zero_pp_rank_{rank}_" for rank in range(count)] if stage == 3 else [""]
    missing += [name for prefix in wanted if (name := f"{prefix}mp_rank_00_model_states.pt") not in models]
    if missing:
        raise CheckpointError(
            f"the folder lacks {listing(missing)}, of a ZeRO run on {count} ranks. Copy every rank's files into it."
        )
    spare = [
        name for kind, n in (("optim", count), ("model", len(wanted))) for k, name in files[kind].items() if k >= n
    ]
    if spare:
        raise CheckpointError(
            f"expected the files of {count} ranks, found also {listing(spare)}. If they are left from another save, "
            "remove them."
        )
    return Ranks(stage, models, optimizers, checks)


def _stage_and_count(optimizers: dict[str, Any]) -> tuple[int, int]:
    found: dict[tuple[int, int], str] = {}
    for name, saved in optimizers.items():
        stage, counts = saved.get("zero_stage", 1), saved["partition_count"]  # The bf16 optimizer names no stage.
        stage = stage.args[0] if isinstance(stage, Inert) else stage
        count, *others = set(counts) if isinstance(counts, list) else [counts]
        if others:
            raise _unknown("expert-parallel", show(name))
        masters = saved.get("fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups")
        if stage not in (1, 2, 3) or masters is None or not 0 < count <= 2**20:
            raise _unknown(f"of an unknown stage or release ({show(stage)})", show(name))
        found.setdefault((stage, count), name)
    if len(found) > 1:
        raise CheckpointError(
            f"{listing(found.values())} differ in ZeRO's stage or in the number of ranks, so they are of different "
            "saves. Keep one save's files."
        )
    return next(iter(found))


def _unknown(layout: str, evidence: str) -> CheckpointError:
    return CheckpointError(
        f"by {evidence}, this DeepSpeed checkpoint is {layout}, which mpcore does not read. {BY_DEEPSPEED}"
    )
