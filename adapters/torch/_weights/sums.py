"""An fp32 sum of gradients, as a 16-bit `.grad` and a tensor that is `kept` beside it: all of it, or its remainder."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpcore import _rounding
from mpcore.kernels import host
from mpcore.kernels.fallback import Broken, building
from mpcore.torch._base.device import THREADS, runs_triton
from mpcore.torch._base.tensors import HALF, PRECISIONS, bits, rounds_to

_Kernel = Callable[[Tensor, Tensor, Tensor], None]
_BLOCK = 1024


def total(grad: Tensor, kept: Tensor | None) -> Tensor:
    """The sum, in a new tensor. Where `.grad` was edited, it wins."""
    if kept is None or (kept.shape, kept.device) != (grad.shape, grad.device):
        return grad.float()
    if kept.is_floating_point():
        return torch.where(rounds_to(kept, grad), kept, grad)
    joined: Tensor = _rounding.join(grad.float(), kept.int() + (kept == _rounding.TIE), torch)
    return joined


def store(grad: Tensor, value: Tensor, *, compact: bool) -> Tensor:
    """Round `value` into `grad`, and return what is to be kept."""
    grad.copy_(value)
    if not compact:
        return value
    return (value.view(torch.int32) - grad.float().view(torch.int32)).clamp_(-0x8000, _rounding.TIE).short()


def add(grad: Tensor, kept: Tensor | None, incoming: Tensor, *, compact: bool) -> Tensor:
    """`store` of the `total` and `incoming`, in one pass over memory where there is a kernel for that."""
    if kept is None:
        kept = torch.zeros_like(grad, dtype=torch.int16) if compact else grad.float()
    dtype, device = grad.dtype, grad.device
    fits = kept.shape == grad.shape == incoming.shape and kept.device == device == incoming.device
    fits = fits and (kept.dtype is torch.int16) == compact
    fits = fits and incoming.dtype is dtype and _are_alike(grad, kept, incoming)
    if fits and (kernel := _kernel(dtype, compact, device)):
        kernel(grad, kept, incoming)
        return kept
    return store(grad, total(grad, kept).add_(incoming), compact=compact)


def _are_alike(grad: Tensor, kept: Tensor, incoming: Tensor) -> bool:
    """Whether all are in one order in memory of their own. `kept` has no gaps, so then none has."""
    is_plain = type(grad) is type(incoming) is Tensor and bool(grad.data_ptr() and incoming.data_ptr())
    return is_plain and grad.stride() == kept.stride() == incoming.stride() and not incoming.is_neg()


@cache
def _kernel(dtype: torch.dtype, compact: bool, device: torch.device) -> _Kernel | None:
    """One that has given the right sums for a sample. If there is none, the step will say why."""
    if dtype not in HALF or not ((on_triton := runs_triton(device)) or device.type == "cpu"):
        return None
    try:
        with building(device):
            launch = (
                partial(_on_device, compact) if on_triton else partial(_on_host, host.adder(PRECISIONS[dtype], compact))
            )
            sample = torch.linspace(-1, 3, 2 * _BLOCK + 3, dtype=torch.float32, device=device).exp()
            grad, incoming = torch.empty_like(sample, dtype=dtype), sample.flip(0).to(dtype)
            kept, expected = store(grad, sample, compact=compact), torch.empty_like(grad)
            rest = store(expected, total(grad, kept).add_(incoming), compact=compact)
            launch(grad, kept, incoming)
            return launch if torch.equal(bits(grad), bits(expected)) and torch.equal(kept, rest) else None
    except Broken:
        return None


def _on_host(adder: Callable[..., None], grad: Tensor, kept: Tensor, incoming: Tensor) -> None:
    adder(grad.data_ptr(), kept.data_ptr(), incoming.data_ptr(), grad.numel(), THREADS)


def _on_device(compact: bool, grad: Tensor, kept: Tensor, incoming: Tensor) -> None:
    from mpcore.kernels.triton_support import accumulate

    is_fp16, size = grad.dtype is torch.float16, grad.numel()
    halves: Any = (x if is_fp16 else x.view(torch.int16) for x in (grad, incoming))
    with np.errstate(all="ignore"), torch.cuda.device(grad.get_device()):
        accumulate[(-(-size // _BLOCK),)](*halves, kept, size, is_fp16, compact, _BLOCK)
