"""The report of `mpcore inspect`: what a checkpoint holds, and whether its values are healthy."""

import math

import numpy as np

from mpcore.checkpoint.container import OnProgress, counter
from mpcore.checkpoint.foreign.evidence import placeholders
from mpcore.checkpoint.packed import Packed
from mpcore.checkpoint.schema import Contents, Optimizer
from mpcore.checkpoint.sources import Found
from mpcore.checkpoint.tensor import Stored
from mpcore.cli import inventory
from mpcore.cli.terminal import Report

FP16_OVERFLOW = 65520.0  # The least value that rounds to infinity.
FP16_FLUSH = 2.0**-25  # The greatest that rounds to zero.

# Each finding: the kinds of tensor that it concerns, and the count that it sums.
_FINDINGS = {
    "non_finite": (("weight", "buffer", "slot"), "non_finite"),
    "weights_overflow_fp16": (("weight",), "overflow_fp16"),
    "weights_flush_fp16": (("weight",), "flush_fp16"),
    "slots_overflow_fp16": (("slot",), "overflow_fp16"),
    "slots_flush_fp16": (("slot",), "flush_fp16"),
}
FAULTS = ("non_finite", "weights_overflow_fp16")  # The others are usual in a sound run.


def report(found: Found, progress: OnProgress, *, health: bool) -> Report:
    contents, rows = found.contents, []
    tensors = inventory.tensors(contents)
    advance = counter(progress, sum(tensor.nbytes for tensor in tensors.values()))
    for key, tensor in tensors.items():
        row: Report = key._asdict() | {"dtype": inventory.dtype_name(tensor), "shape": tensor.shape}
        if entry := {"weight": contents.weights, "buffer": contents.buffers}.get(key.kind, {}).get(key.name):
            row |= {"axes": entry.axes, "aliases": entry.aliases}
        on_disk = tensor.data if isinstance(tensor, Packed) else tensor
        rows.append(row | {"bytes": on_disk.nbytes} | (_measure(tensor) if health else {}))
        advance(tensor.nbytes)
    return {
        "format": found.format,
        "framework": contents.framework,
        "parameters": sum(math.prod(entry.tensor.shape) for entry in contents.weights.values()),
        "optimizers": list(map(_optimizer, contents.optimizers)),
        "tensors": rows,
        "extra": {} if contents.extra is None else _described(contents.extra, "extra"),
        "health": _health(rows, contents) if health else None,
        "notes": [note._asdict() for note in found.notes],
    }


def _measure(tensor: Stored) -> Report:
    if not inventory.is_float(tensor):
        return {}
    largest, non_finite, overflow, flush = 0.0, 0, 0, 0
    for piece in inventory.pieces(tensor):
        size = np.abs(piece)
        if not (peak := float(size.max())) < FP16_OVERFLOW:
            size = size[np.isfinite(size)]
            non_finite += piece.size - size.size
            overflow += int(np.count_nonzero(size >= FP16_OVERFLOW))
            peak = float(size.max(initial=0))
        largest = max(largest, peak)
        flush += int(np.count_nonzero((size <= FP16_FLUSH) & (size > 0)))
    return {"max_abs": largest, "non_finite": non_finite, "overflow_fp16": overflow, "flush_fp16": flush}


def _health(rows: list[Report], contents: Contents) -> Report:
    health: Report = {}
    for finding, (kinds, count) in _FINDINGS.items():
        hit = [row for row in rows if row["kind"] in kinds and row.get(count)]
        health[finding] = {"values": sum(row[count] for row in hit), "tensors": list(map(label, hit))}
    is_empty = bool(placeholders(contents.weights)) or not any(x.tensor.nbytes for x in contents.weights.values())
    return {"ok": not is_empty and not any(health[x]["values"] for x in FAULTS), "empty": is_empty} | health


def label(row: Report) -> str:
    return str(row["name"] if row["slot"] is None else f"{row['name']}:{row['slot']}")


def _optimizer(optimizer: Optimizer) -> Report:
    return {
        "policy": optimizer.progress.to_plain()["policy"],
        "scaler": optimizer.progress.scaler._asdict(),
        "stalled": optimizer.progress.stalled,
        "overflowed": optimizer.progress.overflowed,
        "groups": [
            {
                "optimizer": group.optimizer,
                "rule": group.rule,
                "options": _described(group.options if group.rule else group.native),
                "last_lr": group.last_lr,
                "names": group.names,
            }
            for group in optimizer.groups
        ],
    }


def _described(value: object, path: str = "") -> Report:
    return {key: inventory.describe(leaf) for key, leaf in inventory.leaves(value, path)}
