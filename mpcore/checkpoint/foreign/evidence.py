"""What the values of tensors show: which weight a master rounds to, and what a file had lost."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from mpcore._dtypes import Array, narrow, widen
from mpcore._errors import listing
from mpcore.checkpoint.foreign.request import Request
from mpcore.checkpoint.moving.names import role
from mpcore.checkpoint.parsers.binary import HEAD, Located
from mpcore.checkpoint.schema import Entry, Optimizer, State
from mpcore.checkpoint.tensor import Stored

HALF = {"F16": "fp16", "BF16": "bf16"}
FLOATS = ("F64", "F32", *HALF)


def head(tensor: Stored) -> Array:
    """The first values of a floating tensor, in fp32."""
    return _single(tensor, tensor.head() if isinstance(tensor, Located) else tensor.fetch().reshape(-1)[:HEAD])


def widened(tensor: Stored) -> Stored:
    if tensor.dtype not in HALF:
        return tensor
    return Stored("F32", tensor.shape, lambda: _single(tensor, tensor.fetch()))


def with_wide_slots(saved: Optimizer) -> Optimizer:
    slots = {name: {slot: widened(x) for slot, x in state.slots.items()} for name, state in saved.state.items()}
    return replace(saved, state={name: replace(state, slots=slots[name]) for name, state in saved.state.items()})


def _single(tensor: Stored, values: Array) -> Array:
    with np.errstate(all="ignore"):
        return widen(values, "bf16") if tensor.dtype == "BF16" else values.astype(np.float32, copy=False)


def _roundings(values: Array) -> Iterator[Array]:
    return (widen(narrow(values, dtype), dtype) for dtype in ("fp32", "fp16", "bf16"))


def _digest(values: Array) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(values).data).digest()


def rounds_to(master: Stored, weight: Stored) -> bool:
    """Whether `weight` is `master`, or is that rounded to 16 bits, as far as their first values show."""
    if master.shape != weight.shape or master.dtype not in FLOATS or weight.dtype not in FLOATS:
        return False
    return _digest(head(weight)) in map(_digest, _roundings(head(master)))


def is_copy(tensor: Stored, of: Stored) -> bool:
    """The same, by all their values."""
    if tensor.dtype not in FLOATS:
        return bool(np.array_equal(tensor.fetch(), of.fetch()))
    if not rounds_to(of, tensor):
        return False
    return _digest(widened_values(tensor)) in map(_digest, _roundings(widened_values(of)))


def is_identical(a: Stored, b: Stored) -> bool:
    """With one of them in memory at a time."""
    return (a.dtype, a.shape) == (b.dtype, b.shape) and _digest(a.fetch()) == _digest(b.fetch())


def widened_values(tensor: Stored) -> Array:
    return _single(tensor, tensor.fetch().reshape(-1))


def is_constant(tensor: Stored) -> bool:
    """As an untrained bias or norm is. Such values are equal by chance, and others only where they are tied."""
    return len(np.unique(head(tensor))) < 2


class Weights:
    """Finds the weights that a master rounds to. Whole tensors are read only where first values leave a choice."""

    def __init__(self, tensors: Mapping[str, Stored]) -> None:
        self._tensors = tensors
        self._heads: dict[tuple[tuple[int, ...], bytes], list[str]] = {}
        self._whole = cache(lambda name: _digest(widened_values(tensors[name])))

    def rounded_from(self, master: Stored, *, by_heads: bool = False) -> list[str]:
        for name, tensor in () if self._heads else self._tensors.items():
            if tensor.dtype in FLOATS:
                self._heads.setdefault((tensor.shape, _digest(head(tensor))), []).append(name)
        digests = dict.fromkeys(map(_digest, _roundings(head(master)))) if master.dtype in FLOATS else {}
        names = [name for digest in digests for name in self._heads.get((master.shape, digest), ())]
        if len(names) > 1 and math.prod(master.shape) > HEAD and not by_heads:
            whole = set(map(_digest, _roundings(widened_values(master))))
            names = [name for name in names if self._whole(name) in whole]
        return names


def precision_of(weights: Iterable[Stored]) -> str | None:
    """The 16-bit precision that the weights were kept in. apex saves its fp16 weights as fp32, so values decide."""
    floating = [tensor for tensor in weights if tensor.dtype in FLOATS]
    if found := next((HALF[tensor.dtype] for tensor in floating if tensor.dtype in HALF), None):
        return found
    matrices = [head(tensor) for tensor in floating if len(tensor.shape) > 1 and tensor.nbytes][:8]
    values = np.concatenate([np.zeros(0, np.float32), *matrices])
    values = values[np.abs(values) < 2**15]
    if len(np.unique(values[values * 64 % 1 != 0])) < 4:  # Round numbers fit in 16 bits anyway.
        return None
    _, fp16, bf16 = (np.array_equal(values, rounded) for rounded in _roundings(values))
    return "bf16" if bf16 else "fp16" if fp16 else None


def placeholders(weights: Mapping[str, Entry]) -> list[str]:
    """The layers' weights and biases that have no elements."""
    return [name for name, x in weights.items() if x.tensor.shape == (0,) and role(name) in ("weight", "bias")]


def note_lost_masters(request: Request, precision: str, names: Iterable[str]) -> None:
    if names := list(names):
        request.note(
            "lost",
            f"The file has no fp32 masters for {listing(names, 3)}, only weights that were rounded to {precision}. "
            "The run goes on from those, with no spike, but not bit for bit.",
        )


def note_lost_moments(request: Request, states: Mapping[str, State]) -> None:
    def is_flushed(m: Stored, v: Stored) -> bool:
        return m.dtype == v.dtype == "F32" and bool(((head(v) == 0) & (np.abs(head(m)) > 1e-12)).any())

    narrow_ones = [name for name, state in states.items() if any(x.dtype in HALF for x in state.slots.values())]
    moments = {name: state.slots for name, state in states.items() if {"m", "v"} <= state.slots.keys()}
    flushed = [name for name, slots in moments.items() if is_flushed(slots["m"], slots["v"])]
    for names, what in [(narrow_ones, "was kept in 16 bits"), (flushed, "has second moments that were flushed to 0")]:
        if names:
            request.note(
                "lost",
                f"The optimizer's state of {listing(names, 3)} {what}. Where small values were lost, the first "
                "steps are too large: warm the learning rate up again.",
            )
