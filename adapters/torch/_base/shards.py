"""DTensors: this rank's part of one, and sums over all its parts. Importing their module is slow, so few do."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from mpcore._dtypes import Array
from mpcore.torch._base.device import upload
from mpcore.torch._base.internals import LOCAL_TENSOR
from mpcore.torch._base.ranks import Ranks


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, LOCAL_TENSOR)


def local(tensor: Any) -> Any:
    """The memory that this rank holds. Other values pass."""
    held = getattr(tensor, LOCAL_TENSOR, tensor)
    return held.wait() if type(held).__name__ == "AsyncCollectiveTensor" else held


def pieces(tensor: Any) -> int:
    """Into how many different parts a tensor is cut."""
    if not is_sharded(tensor):
        return 1
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return int(math.prod(size for size, placement in sizes if not placement.is_replicate()))


def run_of(tensor: Any) -> tuple[int, int] | None:
    """If each rank's part is a run of the whole tensor's elements: the length of a full one, and this rank's place."""
    mesh, held = tensor.device_mesh, local(tensor)
    cuts = [(axis, each) for axis, each in enumerate(tensor.placements) if not each.is_replicate()]
    if not held.is_contiguous() or cuts[1:] or any(type(x).__name__ != "Shard" or x.dim for _, x in cuts):
        return None
    rows = -(-len(tensor) // pieces(tensor)) if cuts else 0
    return rows * math.prod(tensor.shape[1:]), mesh.get_local_rank(cuts[0][0]) if cuts else 0


def placed_as(model: Any, value: Any) -> Any:
    """A DTensor `value` cut as `model` is. This sums a `Partial` one, which all its ranks must then do."""
    if is_sharded(value) and is_sharded(model) and value.placements != model.placements:
        return value.redistribute(placements=model.placements)
    return value


def share_of(model: Any, value: Tensor) -> Tensor:
    """What this rank holds of `value`, a whole tensor or a DTensor, if it is cut as `model` is."""
    if is_sharded(model) and not is_sharded(value):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value.detach(), model.device_mesh, model.placements, src_data_rank=None)
    share: Tensor = local(placed_as(model, value))
    return share if share.numel() else share.reshape(local(model).shape)


def replicated(model: Any, value: Tensor) -> Tensor:
    """`value`, which all ranks have, as a DTensor on the mesh of `model`."""
    from torch.distributed.tensor import DTensor, Replicate

    return DTensor.from_local(value, model.device_mesh, [Replicate()] * model.device_mesh.ndim)


def whole(tensor: Any) -> Tensor:
    """All of a DTensor. All its ranks must call this."""
    gathered: Tensor = local(tensor.detach().to(tensor.device_mesh.device_type).full_tensor())
    return gathered


def ranks_of(tensors: Iterable[Any]) -> Ranks | None:
    """The ranks that hold the DTensors among `tensors`, if there are any."""
    meshes = list(dict.fromkeys(tensor.device_mesh for tensor in tensors if is_sharded(tensor)))
    if not meshes:
        return None
    widest = max(meshes, key=lambda mesh: mesh.size())
    if widest.size() == distributed.get_world_size():
        groups = [widest.get_group() if widest.ndim == 1 else distributed.group.WORLD]
    else:  # Making one group of them would take every rank of the job.
        every = (group for mesh in meshes for group in mesh.get_all_groups())
        groups = list({tuple(distributed.get_process_group_ranks(group)): group for group in every}.values())
    kind = widest.device_type
    return Ranks(groups, torch.device(kind, torch.cuda.current_device()) if kind == "cuda" else torch.device(kind))


class Totals:
    """Turns a rank's sums, one for each of `tensors`, into those over the whole tensors.

    Replicas are averaged and not left out, so that an overflow in any of them is seen. A plain tensor counts as
    replicated on all ranks.
    """

    def __init__(self, ranks: Ranks, tensors: Sequence[Tensor]) -> None:
        self.ranks = ranks
        self._shares = np.array([pieces(tensor) / ranks.size for tensor in tensors])
        self._uploaded: dict[torch.device, Tensor] = {}

    def on_host(self, sums: Array) -> Array:
        totals: Array = sums * self._shares
        self.ranks.reduce(torch.from_numpy(totals))
        return totals

    def in_place(self, sums: Tensor) -> None:
        if sums.device not in self._uploaded:
            self._uploaded[sums.device] = upload(self._shares.astype(f"f{sums.itemsize}"), sums.device)
        self.ranks.reduce(sums.mul_(self._uploaded[sums.device]))
