"""`amp_C`: the operations that scripts call themselves. They compute in fp32, and never wait for the device.

Each sets `flag` to 1 where it meets a value that is not finite.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from mpcore.torch._base.norms import norms_on_device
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
    norms = norms_on_device(lists[0]) if lists[0] else torch.zeros(0, device=flag.device)
    total = norms.norm().float().reshape(1)
    _raise(flag, total)
    return total, (norms if per_tensor else norms[:0]).float()


def multi_tensor_lamb(
    chunk_size: int, flag: Tensor, lists: _Lists, lr: float, beta1: float, beta2: float, epsilon: float, step: int,
    bias_correction: int, weight_decay: float, grad_averaging: int, mode: int, global_grad_norm: Tensor | float,
    max_grad_norm: float, use_nvlamb: bool | None = False,
) -> None:  # fmt: skip
    """LAMB's step on lists of gradients, weights and both moments. `mode` 1 decouples the weight decay.

    As in apex, each gradient is overwritten with its update, and a value that is not finite skips nothing.
    """
    first, second = (1 - beta1**step, 1 - beta2**step) if bias_correction else (1, 1)
    excess = torch.as_tensor(global_grad_norm).float().reshape(()) / max_grad_norm
    shrink = excess.where(excess > 1, 1)
    for gradient, weight, mean, square in zip(*lists, strict=True):
        w = widened(weight)
        g = widened(gradient) / shrink + (0 if mode else weight_decay * w)
        m = beta1 * widened(mean) + (1 - beta1 if grad_averaging else 1) * g
        v = beta2 * widened(square) + (1 - beta2) * g * g
        update = m / first / ((v / second).sqrt() + epsilon) + (weight_decay * w if mode else 0)
        size, length = norms = norms_on_device([w, update])
        _raise(flag, norms)
        trust = torch.where((size != 0) & (length != 0), size / length, 1).float() if use_nvlamb or weight_decay else 1
        for target, value in ((weight, w - lr * trust * update), (gradient, update), (mean, m), (square, v)):
            _store(target, value)


def _check(flag: Tensor, tensors: Sequence[Tensor]) -> None:
    if tensors:
        _raise(flag, norms_on_device(tensors))


def _raise(flag: Tensor, norms: Tensor) -> None:
    flag.masked_fill_(~norms.isfinite().all().to(flag.device), 1)


def _store(target: Tensor, value: Tensor) -> None:
    target.detach().copy_(value.reshape(target.shape))
