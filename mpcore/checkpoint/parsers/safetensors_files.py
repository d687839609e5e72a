"""A safetensors file that another tool wrote."""

import json
from typing import Any

from mpcore._errors import CheckpointError, show
from mpcore.checkpoint import container
from mpcore.checkpoint.parsers.binary import Cursor, Span, checked_shape
from mpcore.checkpoint.tensor import CARRIERS, Stored


def is_ours(span: Span) -> bool:
    """Also where its header is damaged, which only our own reader would notice."""
    with container.malformed("header"):
        try:
            header = _header(Cursor(span))
        except (ValueError, RecursionError):
            return True
        metadata = header.get("__metadata__") or {}
        marks = {"version", "tensors", "manifest", "crc32"} & metadata.keys()
        return metadata.get("format") == "mpcore" or len(marks) > 2


def read(span: Span) -> dict[str, Stored]:
    """The tensors. Their order is the writer's, and says nothing about the model's."""
    with container.malformed("header"):
        header = _header(cursor := Cursor(span))
        header.pop("__metadata__", None)
        tensors, start = {}, cursor.position
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in CARRIERS:
                raise CheckpointError(f"tensor {show(name)} has the dtype {show(entry['dtype'])}, which mpcore lacks.")
            first = cursor.position - start
            tensors[name] = cursor.tensor(entry["dtype"], checked_shape(entry["shape"]))
            if entry["data_offsets"] != [first, cursor.position - start]:
                raise ValueError(f"the offsets of {show(name)} do not fit its shape")
        cursor.finish()
        return dict(sorted(tensors.items()))


def _header(cursor: Cursor) -> Any:
    (length,) = cursor.unpack("<Q")
    if length > container.MAX_HEADER:
        raise ValueError(f"it claims {length:,} bytes")
    return json.loads(cursor.read(length).decode())
