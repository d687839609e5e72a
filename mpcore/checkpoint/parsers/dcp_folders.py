"""A folder of `torch.distributed.checkpoint`, as the nested values that were saved, with each tensor whole."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpcore._dtypes import Array
from mpcore._errors import CheckpointError, listing, show
from mpcore.checkpoint import container
from mpcore.checkpoint.parsers import inert_pickle, torch_files
from mpcore.checkpoint.parsers.binary import HEAD, Check, Cursor, InFile, Located, Span, allocate, checked_shape, within
from mpcore.checkpoint.parsers.inert_pickle import Inert
from mpcore.checkpoint.tensor import CARRIERS, Stored
from mpcore.checkpoint.values import MAX_DEPTH

METADATA = ".metadata"
BY_TORCH = "Join it with torch's `dcp_to_torch_save`."
_MAX_INSTRUCTIONS = 100_000_000  # A chunk takes about 70, and each rank has one of each tensor.
_MAX_CUTS = 6  # Axes along which one tensor is sharded.

Shape = tuple[int, ...]


class Saved(NamedTuple):
    tree: dict[str, Any]
    checks: list[Check]
    scalars: dict[str, list[tuple[tuple[Any, ...], Any]]]  # By file: each value without axes, after its path.


@dataclass(eq=False)
class _Item:
    """A chunk of a tensor, or a plain value. Each is a whole file of `torch.save`, within its rank's file."""

    file: str
    span: Span
    seen: dict[bytes, tuple[str, Shape]]  # Shared by the folder's items.
    offsets: Shape = ()
    sizes: Shape = ()

    @cached_property
    def value(self) -> Any:
        with within(self.file):
            return torch_files.read_zip(self.span, self.seen)

    def tensor(self, dtype: str) -> Stored:
        if not isinstance(found := self.value, Stored) or (found.dtype, found.shape) != (dtype, self.sizes):
            raise CheckpointError(
                f"{show(self.file)} does not hold what {METADATA} says, so it is of another save. {container.WAY_OUT}"
            )
        return found

    def check(self, dtype: str | None) -> None:
        if dtype:
            self.tensor(dtype)
        with within(self.file):
            for check in torch_files.checks(self.span):
                check.run()


def fits(folder: Path) -> bool:
    return (folder / METADATA).is_file() or any(folder.glob("*.distcp"))


def read(folder: Path) -> Saved:
    if (folder / "common.pt").is_file() and (folder / "metadata.json").is_file():
        raise CheckpointError("Megatron wrote it, in a layout of its own. Export the model with Megatron.")
    if not (folder / METADATA).is_file():
        raise CheckpointError(
            f"the folder lacks {METADATA}, which torch.distributed.checkpoint writes last. It is a hidden file, so "
            "copy the folder again, or use an earlier checkpoint if this save did not finish."
        )
    with container.malformed(METADATA):
        metadata = inert_pickle.load(Cursor(Span.of(Span.shard(folder / METADATA).read())), limit=_MAX_INSTRUCTIONS)
        items, paths = _items(folder, metadata.state["storage_data"]), metadata.state.get("planner_data") or {}
        saved = Saved({}, [], {})
        for key, described in metadata.state["state_dict_metadata"].items():
            if described.name.endswith("BytesStorageMetadata"):
                dtype, parts = None, [items[key, None]]
                value = parts[0].value
            else:
                dtype, parts = _chunks(key, described.state, items)
                value = _tensor(key, dtype, _size(described.state["size"]), parts)
            saved.checks.extend(Check(part.span.size, partial(part.check, dtype)) for part in parts)
            _put(saved.tree, path := tuple(paths.get(key, (key,))), value)
            if parts and not parts[0].sizes:
                saved.scalars.setdefault(parts[0].file, []).append((path, value))
        return saved._replace(tree=_with_lists(saved.tree))


def _size(value: Inert) -> Shape:
    return checked_shape(value.args[0])


def _items(folder: Path, places: Mapping[Inert, Inert]) -> dict[tuple[str, Shape | None], _Item]:
    """By their key, and a chunk's offsets."""
    ends: Counter[str] = Counter()
    for place in (place.state for place in places.values()):
        if place.get("transform_descriptors"):
            raise CheckpointError(f"it was written through {listing(place['transform_descriptors'])}. {BY_TORCH}")
        ends[place["relative_path"]] = max(ends[place["relative_path"]], place["offset"] + place["length"])
    if missing := [name for name in sorted(ends) if Path(name).name != name or not (folder / name).is_file()]:
        raise CheckpointError(
            f"the folder lacks {listing(missing)}, which its {METADATA} lists. Copy every rank's files into it."
        )
    files = {name: Span.shard(folder / name) for name in ends}
    seen: dict[bytes, tuple[str, Shape]] = {}
    for name, file in files.items():
        if file.size and not file.read(2) == b"PK":
            raise CheckpointError(f"{show(name)}: expected what torch.save writes, found another format. {BY_TORCH}")
        if file.size != ends[name]:
            raise CheckpointError(
                f"{show(name)}: expected {ends[name]:,} bytes, as {METADATA} says, found {file.size:,}. It is cut "
                f"short, or of another save. {container.WAY_OUT}"
            )
    return {
        (index.state["fqn"], index.state.get("offset") and _size(index.state["offset"])): _Item(
            name := place.state["relative_path"], files[name].cut(place.state["offset"], place.state["length"]), seen
        )
        for index, place in places.items()
    }


def _chunks(key: str, described: Mapping[str, Any], items: Mapping[Any, _Item]) -> tuple[str, list[_Item]]:
    """The tensor's dtype, and the chunks that are not empty, in order."""
    properties = described["properties"].state
    name = (properties["dtype"] if isinstance(properties, dict) else properties[0]).name
    if (dtype := torch_files.DTYPES.get(name.removeprefix("torch."))) is None:
        raise CheckpointError(f"tensor {show(key)} has the dtype {show(name)}, which mpcore lacks.")
    chunks = []
    for offsets, sizes in sorted((_size(x.state["offsets"]), _size(x.state["sizes"])) for x in described["chunks"]):
        if all(sizes):
            chunks.append(chunk := items[key, offsets])
            chunk.offsets, chunk.sizes = offsets, sizes
    return dtype, chunks


def _tiles(shape: Shape, chunks: Sequence[_Item]) -> bool:
    """Whether they cover each element once. Then the corners of neighbours cancel, and only the whole's remain."""
    if [(x.offsets, x.sizes) for x in chunks] == [((0,) * len(shape), shape)]:
        return True
    cut = [k for k, n in enumerate(shape) if any((x.offsets[k], x.sizes[k]) != (0, n) for x in chunks)]
    if len(cut) > _MAX_CUTS or any(len(shape) != len(each) for x in chunks for each in (x.offsets, x.sizes)):
        return False
    corners: Counter[Shape] = Counter()
    for offsets, sizes, sign in [((0,) * len(shape), shape, -1), *((x.offsets, x.sizes, 1) for x in chunks)]:
        for ends in itertools.product((0, 1), repeat=len(cut)) if all(sizes) else ():
            corner = tuple(offsets[k] + end * sizes[k] for k, end in zip(cut, ends, strict=True))
            corners[corner] += sign * (-1) ** sum(ends)
    return not any(corners.values())


def _tensor(key: str, dtype: str, shape: Shape, chunks: Sequence[_Item]) -> Stored:
    if not _tiles(shape, chunks):
        raise CheckpointError(
            f"the shards of {show(key)} overlap, or leave gaps, so its layout is unknown. Export the model with the "
            "program that saved it."
        )
    if math.prod(shape) * CARRIERS[dtype].itemsize > sum(chunk.span.size for chunk in chunks):
        raise ValueError(f"{show(key)} is larger than its shards")

    def fetch() -> Array:
        whole = allocate(dtype, shape)
        for chunk in chunks:
            place: list[Any] = [slice(a, a + n) for a, n in zip(chunk.offsets, chunk.sizes, strict=True)]
            part, tensor = whole[(*place, ...)], chunk.tensor(dtype)
            with within(chunk.file):
                if isinstance(tensor, InFile):
                    tensor.copy_to(part)
                else:
                    part[...] = tensor.fetch()
        return whole

    @cache
    def first() -> list[Stored]:
        """The chunks that hold the first values, if they are whole rows."""
        leading = [x for x in chunks if not shape or x.offsets[0] * math.prod(shape[1:]) < HEAD]
        return [x.tensor(dtype) for x in leading] if all(x.sizes[1:] == shape[1:] for x in leading) else []

    def head() -> Array:
        heads = [x.head() if isinstance(x, Located) else x.fetch().reshape(-1) for x in first()]
        return (np.concatenate(heads) if heads else fetch().reshape(-1))[:HEAD]

    return Located(dtype, shape, fetch, head, key)


def _put(tree: dict[Any, Any], path: tuple[Any, ...], value: Any) -> None:
    if len(path) > MAX_DEPTH:
        raise ValueError(f"expected at most {MAX_DEPTH} levels of nesting")
    for key in path[:-1]:
        tree = tree.setdefault(key, _Node())
    tree[path[-1]] = value


class _Node(dict[Any, Any]):
    """A container on the way to a value. The keys of a mapping became strings, so integers are places in a list."""


def _with_lists(node: dict[Any, Any]) -> Any:
    children = {key: _with_lists(child) if isinstance(child, _Node) else child for key, child in node.items()}
    if children and all(type(key) is int and key < len(children) + HEAD for key in children):
        return [children.get(place, {}) for place in range(max(children) + 1)]  # An empty mapping is not saved.
    return children
