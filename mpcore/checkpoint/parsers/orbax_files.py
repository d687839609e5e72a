"""Orbax's folders, as nested dicts. TensorStore reads their arrays; Orbax would import the handlers that they name."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from mpcore._dtypes import Array
from mpcore._errors import CheckpointError, show
from mpcore.checkpoint import container
from mpcore.checkpoint.parsers import msgpack_files
from mpcore.checkpoint.parsers.binary import Span, checked_shape
from mpcore.checkpoint.tensor import CARRIERS, Stored
from mpcore.checkpoint.values import MAX_DEPTH

_PLACEHOLDER = "PLACEHOLDER://"
_COMPRESSION = 2**16  # Zeros compress about half as well as this.


def is_tree(folder: Path) -> bool:
    older = (folder / "checkpoint").is_file() and msgpack_files.starts_like(_start(folder / "checkpoint"))
    return older or (folder / "_METADATA").is_file()


def is_step(folder: Path) -> bool:
    """Whether it holds one tree, or several items as a CheckpointManager saves them."""
    items = (item for item in folder.iterdir() if item.is_dir() and not item.name[-1].isdigit())
    return is_tree(folder) or (folder / "_CHECKPOINT_METADATA").is_file() or any(map(is_tree, items))


def read(folder: Path) -> Any:
    if ".orbax-checkpoint-tmp" in folder.name:
        raise CheckpointError("Orbax has not finished writing it. Use an earlier checkpoint.")
    with container.malformed("Orbax folder"):
        if is_tree(folder):
            return _tree(folder)
        items = {
            item.name: _tree(item) if is_tree(item) else read_json(item / "metadata")
            for item in sorted(folder.iterdir())
            if item.is_dir() and (is_tree(item) or (item / "metadata").is_file())
        }
        return items["default"] if list(items) == ["default"] else items


def read_json(path: Path) -> Any:
    if (span := Span.open(path)).size > container.MAX_HEADER:
        raise ValueError(f"expected at most {container.MAX_HEADER:,} bytes in {show(path.name)}")
    return json.loads(span.read())


def _start(path: Path) -> bytes:
    return Span.open(path).read(8) or b"\0"


def _tree(folder: Path) -> Any:
    """Older releases keep the structure, and small values, in a msgpack file."""
    metadata = read_json(folder / "_METADATA") if (folder / "_METADATA").exists() else {}
    arrays = _Arrays(folder, zarr3=bool(metadata.get("use_zarr3")))
    arrays.sparse = not metadata.get("store_array_data_equal_to_fill_value")
    strings = read_json(folder / "_strings.json") if (folder / "_strings.json").exists() else {}

    def filled(node: Any) -> Any:
        if isinstance(node, dict | list):
            return {str(k): filled(x) for k, x in (node.items() if isinstance(node, dict) else enumerate(node))}
        if isinstance(node, str) and node.startswith(_PLACEHOLDER):
            return strings[name] if (name := node.removeprefix(_PLACEHOLDER)) in strings else arrays.open(name)
        return node

    if (folder / "checkpoint").is_file():
        return filled(msgpack_files.read(Span.open(folder / "checkpoint")))
    tree: dict[str, Any] = {}
    for entry in metadata["tree_metadata"].values():
        *keys, last = path = [str(key["key"]) for key in entry["key_metadata"]]
        if len(path) > MAX_DEPTH:
            raise ValueError(f"expected at most {MAX_DEPTH} levels of nesting")
        node = tree
        for key in keys:
            node = node.setdefault(key, {})
        node[last] = None if entry["value_metadata"]["skip_deserialize"] else filled(_PLACEHOLDER + ".".join(path))
    return tree


class _Arrays:
    def __init__(self, folder: Path, *, zarr3: bool) -> None:
        try:
            import tensorstore
        except ImportError as error:
            raise CheckpointError("an Orbax folder is read with TensorStore: pip install tensorstore") from error
        self._open, self._context = tensorstore.open, tensorstore.Context()
        self._base = {"driver": "file", "path": f"{folder.resolve()}/"}
        self._driver, self._packed = "zarr3" if zarr3 else "zarr", (folder / "manifest.ocdbt").exists()
        self._budget = _COMPRESSION * sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        self.sparse = False  # Whether chunks of zeros were left out. If not, a missing one is damage.

    def open(self, name: str) -> Stored:
        if ".." in name.split("/") or name.startswith("/") or "\\" in name:
            raise ValueError(f"the array {show(name)} lies outside the folder")
        packed = {"driver": "ocdbt", "base": self._base, "path": name}
        store = packed if self._packed else self._base | {"path": self._base["path"] + name}
        spec = {"driver": self._driver, "kvstore": store, "fill_missing_data_reads": self.sparse}
        array = self._open(spec, open=True, read=True, context=self._context).result()
        dtype, shape = msgpack_files.dtype_named(array.dtype.name), checked_shape(array.shape)
        chunk = checked_shape([n or 0 for n in array.chunk_layout.read_chunk.shape or ()])
        self._budget -= max(math.prod(shape), math.prod(chunk)) * CARRIERS[dtype].itemsize
        if self._budget < 0:
            raise ValueError("it unfolds to far more than a folder of its size can hold")

        def fetch() -> Array:
            with container.malformed(f"array {show(name)}"):
                return np.require(array.read().result(), requirements=["C", "W"]).view(CARRIERS[dtype])

        return Stored(dtype, shape, fetch)
