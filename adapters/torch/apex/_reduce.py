"""apex's ways of averaging gradients over ranks."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from mpcore.torch._base import internals
from mpcore.torch.apex._apex_c import flatten, unflatten
from mpcore.torch.apex._errors import AmpError


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """Like apex's, it reduces at the end of a backward pass whichever gradients that produced.

    Once a pass has produced them all, torch's reducer takes over, which overlaps with the pass.
    The arguments that only tuned apex's buckets and streams have no effect.
    """

    def __init__(
        self, module: nn.Module, message_size: float = 1e7, delay_allreduce: bool = False, shared_param: Any = None,
        allreduce_trigger_params: Any = None, retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False, num_allreduce_streams: int = 1, allreduce_communicators: Any = None,
        gradient_average: bool = True, gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: Any = None, prof: bool = False,
    ) -> None:  # fmt: skip
        if retain_allreduce_buffers:
            raise AmpError("retain_allreduce_buffers is not part of mpcore's apex layer. Read the parameters' .grad.")
        super().__init__(module, bucket_cap_mb=max(1, round(4 * message_size / 2**20)))
        self.broadcast_buffers = False  # Only at the start.
        self._in_fp32, self._average = allreduce_always_fp32, gradient_average
        self._listed: list[Tensor] = [p for p in module.parameters() if p.is_floating_point() or p.is_complex()]
        self._bucketed = self._trainable()  # What torch's reducer holds.
        # None until the first reduction shows.
        self._overlaps = None if gradient_average and not (delay_allreduce or allreduce_always_fp32) else False
        self._armed = self._queued = False  # Whether torch's reducer, or else ours, sees to the coming pass.
        self._due: set[int] = set()
        self._watch()

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        overlaps, self._queued = bool(self._overlaps) and self._trainable() == self._bucketed, False
        self._armed |= overlaps and self.require_backward_grad_sync and torch.is_grad_enabled()
        with nullcontext() if overlaps else self.no_sync():
            return super().forward(*inputs, **kwargs)  # type: ignore[no-untyped-call]

    def enable_allreduce(self) -> None:
        self.require_backward_grad_sync = True

    def disable_allreduce(self) -> None:
        self.require_backward_grad_sync = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._watch()

    def _passing_sync_batchnorm_handle(self, module: nn.Module) -> None:
        """All that torch does here is to refuse SyncBatchNorm on a CPU."""

    def _trainable(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._listed]

    def _watch(self) -> None:
        for place, (parameter, trains) in enumerate(zip(self._listed, self._trainable(), strict=True)):
            hook = unserializable_hook(partial(_arrived, weakref.ref(self), place))
            parameter.requires_grad_().register_post_accumulate_grad_hook(hook)  # A frozen one may thaw.
            parameter.requires_grad_(trains)

    def _after_backward(self) -> None:
        armed, self._armed, self._queued = self._armed, False, False
        if armed:
            self._due.clear()
        elif self.require_backward_grad_sync:
            self._reduce()

    def _reduce(self) -> None:
        used = torch.tensor([place in self._due for place in range(len(self._listed))], device=self.device).int()
        dist.all_reduce(used)
        counts, ranks, self._due = used.tolist(), dist.get_world_size(), set()
        if self._overlaps is None:
            self._overlaps = counts == [ranks * trains for trains in self._bucketed]
        gradients = []
        for parameter in (parameter for parameter, count in zip(self._listed, counts, strict=True) if count):
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients.append(parameter.grad)

        def average(flat: Tensor) -> None:
            dist.all_reduce(share := (flat.float() if self._in_fp32 else flat).div_(ranks if self._average else 1))
            flat.copy_(share)

        flat_dist_call(gradients, average)


def _arrived(reference: Callable[[], DistributedDataParallel | None], place: int, parameter: Tensor) -> None:
    if (wrapper := reference()) is not None:
        wrapper._due.add(place)
        if not wrapper._queued:
            wrapper._queued = True
            internals.at_end_of_backward(wrapper._after_backward)


class Reducer:
    """`reduce()` averages `module_or_grads_list` over the ranks: a module's gradients, or a list of tensors."""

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
        internals.foreach_copy(bucket, unflatten(flat, bucket))
