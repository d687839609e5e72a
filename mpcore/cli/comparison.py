"""The report of `mpcore diff`. It holds one pair of tensors at a time."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from mpcore._dtypes import Array
from mpcore.checkpoint import sources
from mpcore.checkpoint.container import OnProgress, counter
from mpcore.checkpoint.schema import Contents
from mpcore.checkpoint.tensor import Stored
from mpcore.cli import inventory
from mpcore.cli.terminal import Report

_ABSENT = object()


class Tolerance(NamedTuple):
    """Values agree where |a - b| <= atol + rtol * |b|."""

    rtol: float
    atol: float


def report(
    paths: tuple[str, str], a: Contents, b: Contents, tolerance: Tolerance, progress: OnProgress, *, weights_only: bool
) -> Report:
    first, second = (_everything(contents, weights_only) for contents in (a, b))
    for own, contents, other in ((first, a, second), (second, b, first)):  # Some formats repeat a tied weight.
        aliases = {inventory.Key("weight", name): x.tensor for x in contents.weights.values() for name in x.aliases}
        own |= {key: tensor for key, tensor in aliases.items() if key in other}
    advance = counter(progress, sum(value.nbytes for value in first.values() if isinstance(value, Stored)))
    tensors, settings, compared = [], [], 0
    for key in first | second:
        x, y = first.get(key, _ABSENT), second.get(key, _ABSENT)
        sides = {side: None if v is _ABSENT else inventory.describe(v) for side, v in (("a", x), ("b", y))}
        if isinstance(x, Stored) and isinstance(y, Stored):
            change = _compare(x, y, paths, tolerance, advance)
            compared += 1
        elif x is _ABSENT or y is _ABSENT:
            change = {"change": "only in a" if y is _ABSENT else "only in b"}
        else:
            change = {} if _same(x, y, tolerance) else {"change": "value"}
        if change and (isinstance(x, Stored) or isinstance(y, Stored)):
            tensors.append(key._asdict() | sides | change)
        elif change:
            settings.append({"name": key.name} | sides | change)
    equal = not (tensors or settings)
    return {"equal": equal, "compared": compared, "tensors": tensors, "settings": settings}


def _everything(contents: Contents, weights_only: bool) -> dict[inventory.Key, Any]:
    tensors = inventory.tensors(contents)
    if weights_only:
        return {key: tensor for key, tensor in tensors.items() if key.kind != "slot"}
    return tensors | {inventory.Key("other", path): value for path, value in inventory.settings(contents).items()}


def _same(x: Any, y: Any, tolerance: Tolerance) -> bool:
    if isinstance(x, float) and isinstance(y, float) and x != y:
        both_nan = math.isnan(x) and math.isnan(y)
        return both_nan or (math.isfinite(y) and abs(x - y) <= tolerance.atol + tolerance.rtol * abs(y))
    return bool(x == y)


def _compare(
    a: Stored, b: Stored, paths: tuple[str, str], tolerance: Tolerance, advance: Callable[[int], None]
) -> Report:
    advance(a.nbytes)
    if a.shape != b.shape:
        return {"change": "shape"}
    if a.dtype != b.dtype and "F8" in a.dtype + b.dtype:  # Those are at hand only as their bits.
        return {"change": "dtype"}
    differing, largest = 0, 0.0
    exact = not (any(tolerance) and inventory.is_float(a) and inventory.is_float(b))
    for x, y in zip(_pieces(a, paths[0]), _pieces(b, paths[1]), strict=True):
        if not (unequal := x != y).any():
            continue
        unequal &= (x == x) | (y == y)  # NaN agrees with NaN.
        x, y = (piece[unequal].astype(np.result_type(piece, np.float64)) for piece in (x, y))
        gap = np.nan_to_num(np.abs(x - y), nan=math.inf, posinf=math.inf)
        close = np.isfinite(gap) & (gap <= tolerance.atol + tolerance.rtol * np.abs(y))
        differing += gap.size - (0 if exact else int(np.count_nonzero(close)))
        largest = max(largest, float(gap.max(initial=0)))
    if differing:
        return {"change": "values", "differing": differing, "size": math.prod(a.shape), "max_abs_diff": largest}
    return {"change": "dtype"} if exact and a.dtype != b.dtype else {}


def _pieces(tensor: Stored, path: str) -> Iterator[Array]:
    with sources.about(path, "read"):
        yield from inventory.pieces(tensor)
