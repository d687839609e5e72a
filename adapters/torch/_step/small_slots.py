"""Slots in the encoding that a policy asks for. A bf16 one keeps its key, and an 8-bit one has two of its own.

So code that expects `state["exp_avg"]` never takes codes for values.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpcore import _encodings, _packing
from mpcore._dtypes import Array
from mpcore._encodings import BLOCK, LARGEST_FP32, WINDOWS
from mpcore._rounding import name_key
from mpcore.checkpoint import packed
from mpcore.checkpoint.tensor import Stored
from mpcore.dialects.torch_optimizers import Dialect
from mpcore.kernels.small_slots import encoded
from mpcore.rules._rule import Rule, Trace
from mpcore.torch._base.shards import is_sharded, local, run_of
from mpcore.torch._base.tensors import DTYPES, fetch, from_numpy, laid_out_as, same_layout, to_numpy

_BF16 = torch.bfloat16, "BF16"
TOPS = "_tops"  # They are each rank's own, and no DTensor.


def trace_for(parameter: Tensor, rule: Rule, slots: str) -> Trace:
    return encoded(rule, slots if parameter.numel() > LARGEST_FP32 else "fp32")


def keys(key: str, encoding: str) -> tuple[str, ...]:
    """Those under which the state has that slot: its values, or its codes and its tops."""
    return (f"{key}_{encoding}_codes", key + TOPS) if encoding in WINDOWS else (key,)


def window_of(state: Mapping[str, Any], key: str) -> str | None:
    return next((x for x in WINDOWS if key not in state and all(k in state for k in keys(key, x))), None)


def first_phase(name: str, parameter: Tensor) -> int:
    return _encodings.first_phase(name_key(name), math.prod(run_of(parameter) or [0]) if is_sharded(parameter) else 0)


def has_whole_blocks(shard: Tensor) -> bool:
    """Whether its blocks are those that the whole tensor would have."""
    return (run := run_of(shard)) is not None and run[0] % BLOCK == 0


def conform(state: Any, parameter: Tensor, dialect: Dialect, rule: Rule, slots: str) -> None:
    """Give the slots that a parameter's `state` has their encodings. Those of a file may still be on the disk."""
    trace = trace_for(parameter, rule, slots)
    wanted = dict(zip(trace.slots, trace.encodings, strict=False))
    for slot, key in dialect.slots.items() if isinstance(state, dict) else ():
        value: Any = state.get(key)
        is_dense = isinstance(value, Stored) or (isinstance(value, Tensor) and not value.is_sparse)
        changes = is_dense and value.shape == parameter.shape and (slot in wanted or value.dtype in _BF16)
        if changes or window_of(state, key):
            convert(state, key, parameter, wanted.get(slot, "fp32"))


def convert(state: dict[str, Any], key: str, parameter: Tensor, encoding: str) -> None:
    """This rounds to the nearest value, and so changes nothing where the blocks stay the same."""
    value, window = state.get(key), window_of(state, key)
    if window == encoding and _fits(parameter, *(state[each] for each in keys(key, encoding))):
        return
    value = values(state, key) if window else value
    made = _converted(value, parameter.detach(), encoding)
    for each in (key, *(each for other in WINDOWS for each in keys(key, other))):
        state.pop(each, None)
    state.update(zip(keys(key, encoding), made, strict=True))


def start(state: dict[str, Any], key: str, parameter: Tensor, encoding: str, initial: float) -> None:
    """A new slot, which is never held in fp32."""
    like = parameter.detach()
    if encoding not in WINDOWS:
        state[key] = torch.full_like(like, initial, dtype=DTYPES[encoding])
        return
    (code,), (top,) = _packing.pack(np.array([initial], np.float32), encoding)
    tops = torch.full([_packing.blocks_in(local(like).numel())], int(top), dtype=torch.uint8, device=local(like).device)
    state.update(zip(keys(key, encoding), (torch.full_like(like, int(code), dtype=torch.uint8), tops), strict=True))


def values(state: Mapping[str, Any], key: str) -> Tensor:
    """Those of an 8-bit slot, exactly, in bf16. Unless it is a shard, they are in the host's memory."""
    window = window_of(state, key)
    assert window
    codes, tops = (state[each] for each in keys(key, window))
    result = torch.empty_like(codes, dtype=torch.bfloat16, device=None if is_sharded(codes) else "cpu")
    _flat(result).copy_(from_numpy(_packing.unpack(_bytes(codes), _bytes(tops), window), "BF16"))
    return result


def decoded(state: Any, dialect: Dialect) -> Any:
    """A parameter's state, as the optimizer itself could load it."""
    for key in dialect.slots.values() if isinstance(state, dict) else ():
        if window := window_of(state, key):
            state = {k: x for k, x in state.items() if k not in keys(key, window)} | {key: values(state, key)}
    return state


def stored(codes: Tensor, tops: Tensor, window: str) -> Stored:
    return packed.from_parts(tuple(codes.shape), window, lambda: (_bytes(codes), _bytes(tops)), _order(codes))


def _converted(value: Any, like: Tensor, encoding: str) -> tuple[Tensor, ...]:
    is_same = isinstance(value, packed.Packed) and (value.window, value.order) == (encoding, _order(like))
    if is_same and not is_sharded(like):
        parts = value.parts()
    else:
        value = fetch(value) if isinstance(value, Stored) else value.detach()
        if encoding not in WINDOWS:
            return (laid_out_as(like, value, DTYPES[encoding]),)
        flat = _flat(laid_out_as(like, value, value.dtype if value.dtype is torch.bfloat16 else torch.float32))
        parts = _packing.pack(to_numpy(flat), encoding)
    codes = torch.empty_like(like, dtype=torch.uint8)
    _flat(codes).copy_(torch.from_numpy(parts[0]))
    return codes, torch.tensor(parts[1], device=local(like).device)


def _fits(parameter: Tensor, codes: Tensor, tops: Tensor) -> bool:
    held, size = local(parameter), _packing.blocks_in(local(parameter).numel())
    are_bytes = codes.dtype is tops.dtype is torch.uint8 and local(codes).device == tops.device == held.device
    return are_bytes and same_layout(local(codes), held) and tops.shape == (size,) and tops.is_contiguous()


def _order(tensor: Tensor) -> tuple[int, ...]:
    axes = range(tensor.ndim)
    return tuple(axes if tensor.is_contiguous() else sorted(axes, key=tensor.stride, reverse=True))


def _flat(tensor: Tensor) -> Tensor:
    """This rank's elements, in the order of their memory."""
    held: Tensor = local(tensor).detach()
    return held.permute(_order(held)).reshape(-1)


def _bytes(tensor: Tensor) -> Array:
    return to_numpy(_flat(tensor).to(torch.uint8))  # A plain optimizer's loader casts them.
