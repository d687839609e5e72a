"""Which format a file or a folder has, by its content, and the plain values in it."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mpcore._errors import CheckpointError, listing, show
from mpcore.checkpoint import container
from mpcore.checkpoint.foreign import dcp_runs, zero_runs
from mpcore.checkpoint.foreign.request import Request
from mpcore.checkpoint.parsers import (
    dcp_folders,
    msgpack_files,
    mxnet_files,
    orbax_files,
    safetensors_files,
    torch_files,
    zero_folders,
)
from mpcore.checkpoint.parsers.binary import Check, Span, Tree, within
from mpcore.checkpoint.tensor import Stored

OURS, ZIP, LEGACY, SAFETENSORS = "mpcore", "torch zip", "torch legacy", "safetensors"
PARAMS, STATES, MSGPACK, ORBAX, JSON = "MXNet .params", "MXNet .states", "Flax msgpack", "Orbax", "JSON"
ZERO, DCP = "DeepSpeed ZeRO", "torch.distributed.checkpoint"


class FileFormat(NamedTuple):
    framework: str | None  # Whose runs it holds, unless only the names in it tell.
    fits: Callable[[bytes], bool]  # Its first bytes.
    read: Callable[[Span], Any]
    checks: Callable[[Span], list[Check]] | None = None  # If it has checksums.


class FolderFormat(NamedTuple):
    framework: str
    fits: Callable[[Path], bool]
    read: Callable[[Path, Request], Tree]
    checks: bool = False


# The first that fits counts.
FORMATS: dict[str, FileFormat | FolderFormat] = {
    ZIP: FileFormat("torch", lambda start: start.startswith(b"PK\x03\x04"), torch_files.read_zip, torch_files.checks),
    LEGACY: FileFormat("torch", torch_files.starts_like_legacy, torch_files.read_legacy),
    PARAMS: FileFormat("mxnet", lambda start: mxnet_files.kind_of(start) == "params", mxnet_files.read_params),
    STATES: FileFormat("mxnet", lambda start: mxnet_files.kind_of(start) == "states", mxnet_files.read_states),
    SAFETENSORS: FileFormat(None, lambda start: len(start) < 9 or start[4:9] == b"\0\0\0\0{", safetensors_files.read),
    MSGPACK: FileFormat("jax", msgpack_files.starts_like, msgpack_files.read),
    ZERO: FolderFormat("torch", zero_folders.fits, zero_runs.read, checks=True),
    DCP: FolderFormat("torch", dcp_folders.fits, dcp_runs.read, checks=True),
    ORBAX: FolderFormat("jax", orbax_files.is_step, lambda folder, _: _unchecked(orbax_files.read(folder))),
}
# What the Hugging Face Trainer and accelerate call their files. Of the weights, the first that exists counts.
_WEIGHTS = (
    "model.safetensors",
    "pytorch_model.bin",
    "pytorch_model_fsdp.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "flax_model.msgpack",
)
_BESIDE = ("optimizer.pt", "optimizer.bin", "scaler.pt", "scheduler.pt", "scheduler.bin", "rng_state.pth")
_SHARDED = ("pytorch_model_fsdp_0", "optimizer_0")  # Their folders under FSDP.
_UNREADABLE = {
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to fetch the file itself",
    b"\x1f\x8b": "a gzip archive. Unpack it first",
    b"\x89HDF": "an HDF5 file, which mpcore does not read",
}


class Parsed(NamedTuple):
    format: str
    key: str  # What its content is called among that of other files.
    tree: Any
    checks: Sequence[Check] = ()  # Together they read all of it.
    in_folder: bool = False
    buffers: frozenset[str] = frozenset()  # The tensors that it says are no parameters.


def format_of(path: container.PathLike) -> str | None:
    """None for a folder."""
    if os.path.isdir(path):
        return None
    start = (span := Span.open(path)).read(32)
    for name, row in FORMATS.items():
        if isinstance(row, FileFormat) and row.fits(start):
            return OURS if name == SAFETENSORS and safetensors_files.is_ours(span) else name
    found = next((text for magic, text in _UNREADABLE.items() if start.startswith(magic)), None)
    raise CheckpointError(
        "expected a checkpoint of mpcore, torch, safetensors, MXNet, Flax or Orbax, found "
        f"{found or f'a file that starts with {start[:9]!r}. It is damaged, or of another format'}."
    )


def parse(path: container.PathLike, request: Request) -> list[Parsed]:
    if (found := format_of(path)) is None:
        return _folder(Path(path), request)
    if found == OURS:
        container.Reader(path).close()
        raise CheckpointError(f"{show(Path(path).name)} is a whole checkpoint of mpcore's. Pass it alone.")
    span = Span.open(path)
    request.closing.callback(span.file.close)
    row = FORMATS[found]
    assert isinstance(row, FileFormat)
    tree = row.read(span)
    checks = row.checks(span) if row.checks else list(_readings(tree))
    return [Parsed(found, Path(path).name.partition(".")[0], tree, checks)]


def format_name(files: Sequence[Parsed]) -> str:
    return " + ".join(dict.fromkeys(file.format for file in files if file.format != JSON))


def verify(files: Sequence[Parsed], progress: container.OnProgress | None = None) -> None:
    checks = [check for file in files for check in file.checks]
    advance = container.counter(progress, sum(check.size for check in checks))
    for check in checks:
        check.run()
        advance(check.size)


def _readings(tree: Any) -> Iterator[Check]:
    if isinstance(tree, Stored):
        yield Check(tree.nbytes, tree.fetch)
    elif isinstance(tree, mxnet_files.States):
        yield from _readings(tree.states)
    elif isinstance(tree, dict | list | tuple):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from _readings(child)


def _unchecked(values: Any) -> Tree:
    return Tree(values, list(_readings(values)))


def _folder(folder: Path, request: Request, *, descend: bool = True) -> list[Parsed]:
    if named := _named_by_deepspeed(folder):  # Before any weights beside it, which have no masters.
        request.note("exact", f"The folder's latest step is {show(named.name)}.")
        return _whole(named, request)
    for name in (_SHARDED[0], *_WEIGHTS):
        if (folder / name).exists() or (folder / f"{name}.index.json").is_file():
            return [each._replace(in_folder=True) for each in _trainer(folder, name, request)]
    if found := _whole(folder, request):
        return found
    names = sorted(path.name for path in folder.iterdir())
    steps = {int(match[1]): name for name in names if (match := re.fullmatch(r"(?:[a-z_]+-?)?([0-9]{1,18})", name))}
    if not steps or not descend:
        raise CheckpointError(
            "expected a folder of mpcore, DeepSpeed, torch.distributed.checkpoint, Orbax or the Hugging Face Trainer, "
            f"found one with {listing(names)}. Name the files themselves."
        )
    latest = folder / steps[max(steps)]
    request.note("exact", f"The folder's latest step is {show(latest.name)}.")
    return _folder(latest, request, descend=False) if latest.is_dir() else parse(latest, request)


def _whole(folder: Path, request: Request) -> list[Parsed]:
    """The folder as one of `FORMATS`, or nothing."""
    for name, row in FORMATS.items():
        if isinstance(row, FolderFormat) and row.fits(folder):
            tree = row.read(folder, request)
            return [Parsed(name, folder.name, tree.values, tree.checks, buffers=tree.buffers)]
    return []


def _named_by_deepspeed(folder: Path) -> Path | None:
    """The step that the file `latest` names."""
    if not (folder / "latest").is_file():
        return None
    tag = Span.open(folder / "latest").read(1000).decode("utf-8-sig", "replace").strip()
    if tag.isprintable() and Path(tag).name == tag != ".." and zero_folders.fits(folder / tag):
        return folder / tag
    if any(zero_folders.fits(child) for child in folder.iterdir()):
        raise CheckpointError(f"its file 'latest' names {show(tag)}, which it lacks. Name the folder of a step.")
    return None


def _trainer(folder: Path, weights: str, request: Request) -> list[Parsed]:
    def parsed(name: str) -> Parsed:
        if Path(name).name != name or not (folder / name).exists():
            raise CheckpointError(f"the folder lacks {show(name)}, which its index lists. Copy it again.")
        with within(name):
            file = parse(folder / name, request)[0]
        return file._replace(tree=file.tree.get("model", file.tree)) if name == _SHARDED[0] else file

    with container.malformed("folder"):
        if (folder / weights).exists():
            model = parsed(weights)
        else:
            index = orbax_files.read_json(folder / f"{weights}.index.json")["weight_map"]
            shards = {name: parsed(name) for name in sorted(set(index.values()))}
            tensors = {key: tensor for shard in shards.values() for key, tensor in shard.tree.items()}
            if missing := index.keys() - tensors.keys():
                raise ValueError(f"its shards lack {listing(sorted(missing))}")
            model = shards[min(shards)]._replace(
                tree=tensors, checks=[x for each in shards.values() for x in each.checks]
            )
        if model.format == MSGPACK:
            return [model]
        beside = [parsed(name) for name in (*_BESIDE, _SHARDED[1]) if (folder / name).exists()]
        if (state := folder / "trainer_state.json").is_file():
            beside.append(Parsed(JSON, state.stem, orbax_files.read_json(state)))
        return [model._replace(key="model"), *beside]
