"""Sums over a tensor that no finite values can overflow, taken on its own device, with or without float64."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mpcore._dtypes import Array
from mpcore.torch._base import internals
from mpcore.torch._base.device import widest_float
from mpcore.torch._base.tensors import blocks


def power_sums(tensors: Sequence[Tensor | None], order: int = 2) -> Array:
    """The sum of `abs(x) ** order` over each dense, real tensor, in float64 on the host. It waits once a device."""
    sums, by_device = np.zeros(len(tensors)), defaultdict[torch.device, dict[int, Tensor]](dict)
    for place, tensor in enumerate(tensors):
        if tensor is not None and tensor.numel():
            by_device[tensor.device][place] = _factors(tensor, order)
    for factors in by_device.values():
        sums[list(factors)] = np.prod(torch.stack(list(factors.values())).tolist(), 1)
    return sums


def norms_on_device(tensors: Sequence[Tensor]) -> Tensor:
    """The L2 norm of each, in the widest dtype of their one device, with no wait."""
    if widest_float(tensors[0].device) is torch.float64:
        return torch.stack(internals.foreach_norm([x.detach() for x in tensors], 2, dtype=torch.float64))
    factors = torch.stack([_factors(x.detach() if x.numel() else x.new_zeros(1), 2) for x in tensors])
    return factors[:, 0].sqrt() * factors[:, 1]


def _factors(tensor: Tensor, order: int) -> Tensor:
    """Numbers whose product is the sum. Without float64: the sum in units of the largest element, and that unit."""
    parts = [block for (block,) in blocks(tensor)]
    if widest_float(tensor.device) is torch.float64:
        norms = [torch.linalg.vector_norm(part, order, dtype=torch.float64) for part in parts]
        return torch.stack(norms).pow(order).sum(0, keepdim=True)
    # Within these bounds the unit and its inverse are normal numbers, which no device flushes to zero.
    unit = torch.stack([part.abs().amax() for part in parts]).amax().float().clamp(2.0**-100, 2.0**100)
    total = torch.stack([(part.float() / unit).abs_().pow_(order).sum() for part in parts]).sum()
    return torch.stack([total, *[unit] * order])
