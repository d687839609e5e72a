"""Multiplies the gradients that are kept at true scale, in place and in one pass."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import TypeAlias

import torch
from torch import Tensor

from mpcore.kernels.fallback import Broken, building
from mpcore.kernels.host import Rescaler
from mpcore.torch._base import internals
from mpcore.torch._base.device import THREADS
from mpcore.torch._base.shards import local
from mpcore.torch._base.tensors import HALF, beside

Scale: TypeAlias = float | Tensor
_Memory: TypeAlias = dict[tuple[torch.device, torch.dtype], list[Tensor]]

_kind = attrgetter("__class__", "is_cpu", "dtype", "layout", "requires_grad")
_ORDINARY = {(Tensor, True, torch.float32, torch.strided, False)}


@torch.no_grad()
def multiply(parameters: Sequence[Tensor], factor: Scale) -> bool:
    """Returns whether there were any gradients."""
    if (gradients := _wide(parameters)) and _on_host(gradients, factor) is None:
        for memory in _memory(parameters, factor).values():
            internals.foreach_mul(memory, beside(memory[0], factor))
    return bool(gradients)


@torch.no_grad()
def divide(parameters: Sequence[Tensor], scale: Scale, overflowed: dict[torch.device, Tensor]) -> None:
    """This raises a device's flag in `overflowed` if it finds a value that is not finite."""

    def flag_on(device: torch.device) -> Tensor:
        if device not in overflowed:
            overflowed[device] = torch.zeros((), dtype=torch.float32, device=device)
        return overflowed[device]

    if not (gradients := _wide(parameters)):
        return
    if (are_finite := _on_host(gradients, inverse := 1 / scale)) is False:
        flag_on(gradients[0].device).fill_(1)
    for (device, _), memory in _memory(parameters, inverse).items() if are_finite is None else ():
        flag = flag_on(device)
        factor = inverse.to(flag) if isinstance(inverse, Tensor) else torch.full_like(flag, inverse)
        internals.check_and_unscale(memory, flag, factor)


def _wide(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [grad for parameter in parameters if (grad := parameter.grad) is not None and grad.dtype not in HALF]


def _memory(parameters: Sequence[Tensor], factor: Scale) -> _Memory:
    """The real, dense memory of the gradients. One that has a graph is multiplied here."""
    found: _Memory = defaultdict(list)
    for parameter in parameters:
        if (grad := parameter.grad) is None or grad.dtype in HALF:
            continue
        if grad.requires_grad:
            with torch.enable_grad():
                parameter.grad = grad * factor
            continue
        grad = local(grad)
        if grad.layout is not torch.strided:
            grad = internals.sparse_values(grad) if grad.is_sparse else grad.values()
        if not grad.is_contiguous() and 0 in grad.stride():
            parameter.grad = grad = grad.contiguous()  # One that was expanded and assigned.
        found[grad.device, grad.dtype].append(torch.view_as_real(grad) if grad.is_complex() else grad)
    return found


def _on_host(gradients: Sequence[Tensor], factor: Scale) -> bool | None:
    """With a CPU's kernel, since PyTorch's loop is slow for each tensor. Returns None if that cannot be done."""
    if (
        not gradients[0].is_cpu
        or set(map(_kind, gradients)) != _ORDINARY
        or not all(map(Tensor.is_contiguous, gradients))
    ):
        return None
    if not (kernel := _rescaler(tuple(map(Tensor.numel, gradients)), threading.get_ident())):
        return None
    return kernel(list(map(Tensor.data_ptr, gradients)), float(factor), THREADS)


@lru_cache(8)
def _rescaler(sizes: tuple[int, ...], thread: int) -> Rescaler | None:
    """One for each `thread`, since it holds the addresses."""
    try:
        with building("cpu"):
            return Rescaler(sizes)
    except Broken:  # The step will say why.
        return None
