"""`amp_C`: the operations that scripts call themselves. They compute in fp32, and never wait for the device.

Each sets `flag` to 1 where it meets a value that is not finite.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from mpcore.torch._base import internals
from mpcore.torch._base.tensors import widened
from mpcore.torch.apex._errors import absent

__getattr__ = absent("amp_C")

_Lists = Sequence[Sequence[Tensor]]


def multi_tensor_scale(chunk_size: int, flag: Tensor, lists: _Lists, scale: float | Tensor) -> None:
    """`target = source * scale`. As in apex, only the sources are checked."""
    sources, targets = lists
    _check(flag, sources)
    factor = scale.reshape(()) if isinstance(scale, Tensor) else scale
    for source, target in zip(sources, targets, strict=True):
        _store(target, widened(source) * factor)


def multi_tensor_axpby(chunk_size: int, flag: Tensor, lists: _Lists, a: float, b: float, arg_to_check: int) -> None:
    """`target = a * x + b * y`. It checks the list that `arg_to_check` gives, or for -1 both."""
    xs, ys, targets = lists
    _check(flag, [*xs, *ys] if arg_to_check == -1 else lists[arg_to_check])
    for x, y, target in zip(xs, ys, targets, strict=True):
        _store(target, a * widened(x) + b * widened(y))


def multi_tensor_l2norm(
    chunk_size: int, flag: Tensor, lists: _Lists, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """The norm of all the tensors together, and if asked that of each."""
    norms = _norms(lists[0]) if lists[0] else torch.zeros(0, device=flag.device)
    total = norms.norm().float().reshape(1)
    flag.masked_fill_(~total.isfinite().to(flag.device), 1)
    return total, (norms if per_tensor else norms[:0]).float()


def _norms(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(internals.foreach_norm([x.detach() for x in tensors], 2, dtype=torch.float64))


def _check(flag: Tensor, tensors: Sequence[Tensor]) -> None:
    if tensors:
        flag.masked_fill_(~_norms(tensors).isfinite().all().to(flag.device), 1)


def _store(target: Tensor, value: Tensor) -> None:
    target.detach().copy_(value.reshape(target.shape))
