"""Which format a file or a folder has, by its content, and the plain values in it."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mpcore._errors import CheckpointError, listing, show
from mpcore.checkpoint import container
from mpcore.checkpoint.foreign.request import Request
from mpcore.checkpoint.parsers import msgpack_files, mxnet_files, orbax_files, safetensors_files, torch_files
from mpcore.checkpoint.parsers.binary import Check, Span
from mpcore.checkpoint.tensor import Stored

OURS, ZIP, LEGACY, SAFETENSORS = "mpcore", "torch zip", "torch legacy", "safetensors"
PARAMS, STATES, MSGPACK, ORBAX, JSON = "MXNet .params", "MXNet .states", "Flax msgpack", "Orbax", "JSON"

_READERS: dict[str, Callable[[Span], Any]] = {
    ZIP: torch_files.read_zip,
    LEGACY: torch_files.read_legacy,
    SAFETENSORS: safetensors_files.read,
    PARAMS: mxnet_files.read_params,
    STATES: mxnet_files.read_states,
    MSGPACK: msgpack_files.read,
}
# What the Hugging Face Trainer and accelerate call their files. Of the weights, the first that exists counts.
_WEIGHTS = (
    "model.safetensors",
    "pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "flax_model.msgpack",
)
_BESIDE = ("optimizer.pt", "optimizer.bin", "scaler.pt", "scheduler.pt", "scheduler.bin", "rng_state.pth")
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


def format_of(path: container.PathLike) -> str | None:
    """None for a folder."""
    if os.path.isdir(path):
        return None
    start = (span := Span.open(path)).read(32)
    if start.startswith(b"PK\x03\x04"):
        return ZIP
    if start.startswith(b"\x80") and torch_files.LEGACY_MAGIC in start:
        return LEGACY
    if kind := mxnet_files.kind_of(start):
        return PARAMS if kind == "params" else STATES
    if len(start) < 9 or start[4:9] == b"\0\0\0\0{":
        return OURS if safetensors_files.is_ours(span) else SAFETENSORS
    if msgpack_files.starts_like(start):
        return MSGPACK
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
    tree = _READERS[found](span)
    checks = torch_files.checks(span) if found == ZIP else list(_readings(tree))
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


def _folder(folder: Path, request: Request, *, descend: bool = True) -> list[Parsed]:
    for name in _WEIGHTS:
        if (folder / name).is_file() or (folder / f"{name}.index.json").is_file():
            return [each._replace(in_folder=True) for each in _trainer(folder, name, request)]
    if orbax_files.is_step(folder):
        return [Parsed(ORBAX, folder.name, tree := orbax_files.read(folder), list(_readings(tree)))]
    names = sorted(path.name for path in folder.iterdir())
    steps = {int(match[1]): name for name in names if (match := re.fullmatch(r"(?:[a-z]+[-_])?([0-9]{1,18})", name))}
    if not steps or not descend:
        raise CheckpointError(
            f"expected a folder of Orbax or of the Hugging Face Trainer, found one with {listing(names)}. "
            "Name the files themselves."
        )
    latest = folder / steps[max(steps)]
    request.note("exact", f"The folder's latest step is {show(latest.name)}.")
    return _folder(latest, request, descend=False) if latest.is_dir() else parse(latest, request)


def _trainer(folder: Path, weights: str, request: Request) -> list[Parsed]:
    def parsed(name: str) -> Parsed:
        if Path(name).name != name or not (folder / name).is_file():
            raise CheckpointError(f"the folder lacks {show(name)}, which its index lists. Copy it again.")
        try:
            return parse(folder / name, request)[0]
        except CheckpointError as error:
            raise CheckpointError(f"{show(name)}: {error}") from None

    with container.malformed("folder"):
        if (folder / weights).is_file():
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
        beside = [parsed(name) for name in _BESIDE if (folder / name).is_file()]
        if (state := folder / "trainer_state.json").is_file():
            beside.append(Parsed(JSON, state.stem, orbax_files.read_json(state)))
        return [model._replace(key="model"), *beside]
