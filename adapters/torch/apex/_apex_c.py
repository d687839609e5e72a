"""`apex_C`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mpcore.torch.apex._errors import absent

__getattr__ = absent("apex_C")


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def unflatten(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Views of the start of `flat`, in the shapes of `tensors`."""
    views, start = [], 0
    for tensor in tensors:
        views.append(flat.narrow(0, start, tensor.numel()).view(tensor.shape))
        start += tensor.numel()
    return views
