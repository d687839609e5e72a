"""`apex.parallel`, over PyTorch's own classes."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mpcore.torch._base import internals
from mpcore.torch._base.ranks import has_group
from mpcore.torch.apex._errors import absent
from mpcore.torch.apex._larc import LARC
from mpcore.torch.apex._reduce import DistributedDataParallel, Reducer
from mpcore.torch.apex._reduce import flat_dist_call as flat_dist_call

__all__ = [
    "LARC", "DistributedDataParallel", "Reducer", "SyncBatchNorm", "convert_syncbn_model",
    "create_syncbn_process_group",
]  # fmt: skip
__getattr__ = absent("apex.parallel")


class SyncBatchNorm(nn.SyncBatchNorm):
    """torch's `SyncBatchNorm` with apex's arguments, `channel_last` and `fuse_relu` too. It also runs on a CPU."""

    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float | None = 0.1, affine: bool = True,
        track_running_stats: bool = True, process_group: Any = None, channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(num_features, eps, momentum, affine, track_running_stats, process_group)
        self.channel_last, self.fuse_relu = channel_last, fuse_relu

    def forward(self, input: Tensor, z: Tensor | None = None) -> Tensor:
        output = self._normalized(input.movedim(-1, 1)).movedim(1, -1) if self.channel_last else self._normalized(input)
        output = output if z is None else output + z
        return output.relu() if self.fuse_relu else output

    def _normalized(self, x: Tensor) -> Tensor:
        if not (x.is_cpu and self.training and has_group() and dist.get_world_size(self.process_group) > 1):
            return super().forward(x)
        rows: Tensor = x.movedim(1, -1).reshape(-1, self.num_features).double()
        sums = torch.stack([torch.ones_like(rows).sum(0), rows.sum(0), rows.square().sum(0)])
        count, total, squares = _Sum.apply(sums, self.process_group)  # type: ignore[no-untyped-call]
        mean = total / count
        variance = (squares / count - mean.square()).clamp(min=0)
        if self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None:
            self.num_batches_tracked += 1
            share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
            for running, value in ((self.running_mean, mean), (self.running_var, variance * count / (count - 1))):
                running.lerp_(value.detach().to(running.dtype), share)
        rows = (rows - mean) * (variance + self.eps).rsqrt()
        rows = rows * self.weight + self.bias if self.affine else rows
        return rows.to(x.dtype).view(x.movedim(1, -1).shape).movedim(-1, 1).contiguous()


class _Sum(torch.autograd.Function):
    """The sum over a group of ranks, whose gradient is such a sum too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        dist.all_reduce(total := x.clone(memory_format=torch.contiguous_format), group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(gradient, ctx.group), None  # type: ignore[no-untyped-call]


def convert_syncbn_model(module: nn.Module, process_group: Any = None, channel_last: bool = False) -> nn.Module:
    """`module` with a SyncBatchNorm for each batch norm, on the same parameters and buffers.

    Each gets `process_group`, where None is all ranks, and `channel_last`.
    """
    if isinstance(module, internals.BatchNorm):
        options = (module.eps, module.momentum, module.affine, module.track_running_stats)
        synced = SyncBatchNorm(module.num_features, *options, process_group, channel_last).train(module.training)
        for name, tensor in (internals.parameters(module) | internals.buffers(module)).items():
            setattr(synced, name, tensor)
        return synced
    for name, child in module.named_children():
        module.add_module(name, convert_syncbn_model(child, process_group, channel_last))
    return module


def create_syncbn_process_group(group_size: int) -> Any:
    """This rank's group, among groups of `group_size` neighbours. 0 stands for all ranks."""
    return dist.new_subgroups(group_size)[0] if group_size else None
