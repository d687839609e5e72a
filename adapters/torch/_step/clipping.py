"""Norms of gradients, and clipping ahead of the step, as `clip_grad_norm_` does them. Shards count whole."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, distributed

from mpcore.torch._base import internals
from mpcore.torch._base.device import widest_float
from mpcore.torch._base.shards import Totals, local, ranks_of
from mpcore.torch._base.tensors import HALF, widened

EPS = 1e-6


def clip(gradients: Sequence[Tensor], max_norm: float, order: float = 2) -> Tensor:
    """Returns the norm from before."""
    total = norm(gradients, order)
    # After an overflow a factor of 0 would let the other optimizers step on no gradient. NaN makes them skip.
    factor = torch.where(total.isfinite(), (max_norm / (total + EPS)).clamp(max=1), math.nan).float()
    for device in {gradient.device for gradient in gradients}:
        internals.foreach_mul([local(x) for x in gradients if x.device == device], factor.to(device))
    return total.float()


@torch.no_grad()
def norm(gradients: Sequence[Tensor], order: float = 2) -> Tensor:
    if not gradients:
        return torch.zeros(())
    values = [widened(gradient).values() if gradient.is_sparse else gradient for gradient in map(local, gradients)]
    values = [x if x.numel() else x.new_zeros(1) for x in values]  # An empty shard has no largest element.
    narrow, wide = [x for x in values if x.dtype in HALF], [x for x in values if x.dtype not in HALF]
    of_narrow = iter(internals.foreach_norm(narrow, order, torch.float32) if narrow else ())
    of_wide = iter(internals.foreach_norm(wide, order) if wide else ())
    norms = torch.stack([next(of_narrow if x.dtype in HALF else of_wide).to(values[0].device) for x in values])
    if (ranks := ranks_of(gradients)) and order == math.inf:
        ranks.reduce(norms, distributed.ReduceOp.MAX)
    elif ranks:
        Totals(ranks, gradients).in_place(powers := norms.to(widest_float(norms.device)) ** order)
        norms = (powers ** (1 / order)).to(norms.dtype)
    total: Tensor = torch.linalg.vector_norm(norms, order)
    return total
