"""The state that the fused path keeps in an optimizer: its slots and its counts."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpcore.torch._base import internals
from mpcore.torch._base.device import upload
from mpcore.torch._base.shards import is_sharded
from mpcore.torch._base.tensors import laid_out_as
from mpcore.torch._step import small_slots

_SMALL, _PACK = 1 << 12, 1024  # Slots of up to so many elements are packed, so many at a time.


def allocate(
    key: str, parameters: Sequence[Tensor], states: Sequence[dict[str, Any]], starts: Sequence[float], encoding: str
) -> None:
    """Give each state that slot, in `encoding` and in its parameter's layout."""
    for parameter, state, start in zip(parameters, states, starts, strict=True):
        if small_slots.window_of(state, key) or (encoding != "fp32" and state.get(key) is not None):
            small_slots.convert(state, key, parameter, encoding)
        elif encoding != "fp32":
            small_slots.start(state, key, parameter, encoding, start)
    if encoding == "fp32":
        _allocate_fp32(key, parameters, states, starts)


def _allocate_fp32(
    key: str, parameters: Sequence[Tensor], states: Sequence[dict[str, Any]], starts: Sequence[float]
) -> None:
    """Small ones are packed side by side. Scattered over the heap, they cost more in cache misses than in work."""
    small = [
        index
        for index, (parameter, state) in enumerate(zip(parameters, states, strict=True))
        if 0 < parameter.numel() <= _SMALL
        and parameter.is_contiguous()
        and not is_sharded(parameter)
        and (state.get(key) is None or internals.base(state[key]) is None)
    ]
    for first in range(0, len(small), _PACK):
        indices = small[first : first + _PACK]
        sizes = (-(-parameters[index].numel() // 4) * 4 for index in indices)  # Each starts on 16 bytes.
        *offsets, total = accumulate(sizes, initial=0)
        pack = torch.zeros(total, dtype=torch.float32, device=parameters[0].device)
        views = [
            pack.as_strided(parameters[i].shape, parameters[i].stride(), at)
            for i, at in zip(indices, offsets, strict=True)
        ]
        for index, view in zip(indices, views, strict=True):
            old = states[index].get(key)
            states[index][key] = view.fill_(starts[index]) if old is None else view.copy_(old)
    for parameter, state, start in zip(parameters, states, starts, strict=True):
        if state.get(key) is None:
            state[key] = torch.full_like(parameter, start, dtype=torch.float32)
        state[key] = laid_out_as(parameter, state[key], torch.float32)


def gather(counts: Sequence[Any], device: torch.device) -> Tensor:
    """Counts as one tensor on `device`, without reading those that are already there."""
    there = {i: x for i, x in enumerate(counts) if isinstance(x, Tensor) and not x.is_cpu and x.device == device}
    known = [0.0 if index in there else float(count) for index, count in enumerate(counts)]
    gathered = upload(np.array(known, np.float32), device)
    if there:
        values = torch.stack([count.reshape(()) for count in there.values()]).float()
        gathered.index_copy_(0, upload(np.array(list(there), np.int64), device), values)
    return gathered
