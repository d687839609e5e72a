"""`apex.parallel`, over PyTorch's own classes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mpcore.torch.apex._apex_c import flatten, unflatten
from mpcore.torch.apex._errors import AmpError, absent
from mpcore.torch.apex._larc import LARC

__all__ = [
    "LARC", "DistributedDataParallel", "Reducer", "SyncBatchNorm", "convert_syncbn_model",
    "create_syncbn_process_group", "flat_dist_call",
]  # fmt: skip
__getattr__ = absent("apex.parallel")

GradBucket: Any = getattr(dist, "GradBucket", None)  # DDP checks a hook's annotations against it.


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """The arguments that only tuned apex's buckets and streams are taken, and have no effect."""

    def __init__(
        self, module: nn.Module, message_size: float = 1e7, delay_allreduce: bool = False, shared_param: Any = None,
        allreduce_trigger_params: Any = None, retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False, num_allreduce_streams: int = 1, allreduce_communicators: Any = None,
        gradient_average: bool = True, gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: Any = None, prof: bool = False,
    ) -> None:  # fmt: skip
        if retain_allreduce_buffers:
            raise AmpError("retain_allreduce_buffers is not part of mpcore's apex layer. Read the parameters' .grad.")
        super().__init__(
            module,
            broadcast_buffers=False,
            bucket_cap_mb=max(1, round(4 * message_size / 2**20)),
            find_unused_parameters=delay_allreduce,
        )
        if allreduce_always_fp32 or not gradient_average:
            self.register_comm_hook((allreduce_always_fp32, gradient_average), _all_reduce)

    def enable_allreduce(self) -> None:
        self.require_backward_grad_sync = True

    def disable_allreduce(self) -> None:
        self.require_backward_grad_sync = False


def _all_reduce(options: tuple[bool, bool], bucket: GradBucket) -> torch.futures.Future[Tensor]:
    (in_fp32, average), gradients = options, bucket.buffer()
    share = (gradients.float() if in_fp32 else gradients) / (dist.get_world_size() if average else 1)
    future: torch.futures.Future[Tensor] = dist.all_reduce(share, async_op=True).get_future()
    return future.then(lambda _: gradients.copy_(share))


class Reducer:
    """Averages a module's gradients, or a list of tensors, over the ranks when `reduce` is called."""

    def __init__(self, module_or_grads_list: nn.Module | Sequence[Tensor]) -> None:
        self._source = module_or_grads_list
        if isinstance(self._source, nn.Module):
            flat_dist_call(self._source.parameters(), dist.broadcast, (0,))

    def reduce(self) -> None:
        source = self._source
        tensors = (
            [p.grad for p in source.parameters() if p.grad is not None] if isinstance(source, nn.Module) else source
        )
        flat_dist_call(tensors, dist.all_reduce)


def flat_dist_call(
    tensors: Iterable[Tensor], call: Callable[..., Any], extra_args: Sequence[Any] | None = None
) -> None:
    """One collective for each dtype, in place. `all_reduce` averages."""
    buckets = defaultdict[tuple[torch.device, torch.dtype], list[Tensor]](list)
    for tensor in tensors:
        buckets[tensor.device, tensor.dtype].append(tensor.detach())
    for bucket in buckets.values():
        call(flat := flatten(bucket), *extra_args or ())
        if call is dist.all_reduce:
            flat /= dist.get_world_size()
        torch._foreach_copy_(bucket, unflatten(flat, bucket))


class SyncBatchNorm(nn.SyncBatchNorm):
    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float | None = 0.1, affine: bool = True,
        track_running_stats: bool = True, process_group: Any = None, channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(num_features, eps, momentum, affine, track_running_stats, process_group)
        self.channel_last, self.fuse_relu = channel_last, fuse_relu

    def forward(self, input: Tensor, z: Tensor | None = None) -> Tensor:
        output = super().forward(input.movedim(-1, 1)).movedim(1, -1) if self.channel_last else super().forward(input)
        output = output if z is None else output + z
        return output.relu() if self.fuse_relu else output


def convert_syncbn_model(module: nn.Module, process_group: Any = None, channel_last: bool = False) -> nn.Module:
    """`module` with a SyncBatchNorm for each batch norm, on the same parameters and buffers."""
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        options = (module.eps, module.momentum, module.affine, module.track_running_stats)
        synced = SyncBatchNorm(module.num_features, *options, process_group, channel_last).train(module.training)
        for name, tensor in (module._parameters | module._buffers).items():
            setattr(synced, name, tensor)
        return synced
    for name, child in module.named_children():
        module.add_module(name, convert_syncbn_model(child, process_group, channel_last))
    return module


def create_syncbn_process_group(group_size: int) -> Any:
    """This rank's group, among groups of `group_size` neighbours. 0 stands for all ranks."""
    return dist.new_subgroups(group_size)[0] if group_size else None
