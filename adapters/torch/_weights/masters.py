"""How each kind of master rounds into its weight."""

import torch
from torch import Tensor

from mpcore import _rounding
from mpcore._policy import master_for
from mpcore.torch._base.tensors import HALF, PRECISIONS, blocks, rounds_to


def kind(master: str, dtype: torch.dtype) -> str:
    return master_for(master, PRECISIONS[dtype]) if dtype in HALF else "copy"


def step_key(name: str, steps: int) -> int:
    return int(_rounding.step_key(*torch.tensor([[_rounding.name_key(name)], [steps]], device="cpu").int()))


def round_into(weight: Tensor, master: Tensor, kind: str, key: int | None = None) -> None:
    """Without a `step_key`, as after a load, a stochastic weight gets the nearest value."""
    if kind == "split":
        for target, source in blocks(weight, master):
            target.copy_(_rounding.split_weight(source.float(), torch))
    elif kind == "stochastic" and key is not None:
        order = sorted(range(weight.ndim), key=weight.stride, reverse=True)  # The kernels count elements in memory.
        start = 0
        for target, source in blocks(weight.permute(order), master.permute(order)):
            elements = torch.arange(start, start := start + source.numel(), device=source.device).int()
            target.copy_(_rounding.dither(source, key, elements.view(source.shape), PRECISIONS[weight.dtype], torch))
    else:
        weight.copy_(master)


def rounds_either_way(master: Tensor, weight: Tensor) -> Tensor:
    """Where a bf16 `weight` is `master` rounded, with ties to even as for a copy, or away from zero as for a split."""
    return rounds_to(master, weight) | rounds_to(_rounding.split_weight(master.float(), torch), weight)


def became(master: Tensor, dtype: torch.dtype, weight: Tensor) -> Tensor:
    """Where `weight` is what a run with `dtype` weights made of `master`, in whatever dtype it has now."""
    agrees = rounds_either_way if weight.dtype is torch.bfloat16 else rounds_to  # One fp16 value in eight is a tie.
    same = agrees(master.to(dtype), weight)
    return same | rounds_to(_rounding.split_weight(master.float(), torch), weight) if dtype is torch.bfloat16 else same
