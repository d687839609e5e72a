"""The ranks that hold one run. They must agree, and must all fail if one does."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, distributed

from mpcore._errors import Error, show
from mpcore._together import Apart, together
from mpcore.torch._base.device import widest_float


def has_group() -> bool:
    """Whether this process is a rank of a distributed job."""
    return distributed.is_available() and distributed.is_initialized()


class Ranks:
    """All that a collective over each of `groups`, in turn, reaches. Tensors travel on `device`."""

    def __init__(self, groups: Sequence[Any], device: torch.device) -> None:
        self._groups, self.device = groups, device
        self.size: int = math.prod(group.size() for group in groups)
        self.leads = not any(group.rank() for group in groups)

    def reduce(self, values: Tensor, how: Any = None) -> None:
        """Sum `values` in place. Between GPUs this does not wait."""
        dtype = widest_float(self.device) if values.dtype is torch.float64 else values.dtype
        travelling = values if values.device.type == self.device.type else values.to(dtype).to(self.device)
        for group in self._groups:
            distributed.all_reduce(travelling, distributed.ReduceOp.SUM if how is None else how, group)
        if travelling is not values:
            values.copy_(travelling.to(values.device))

    def broadcast(self, tensor: Tensor) -> None:
        """Fill a contiguous `tensor` from the leader's."""
        for group in self._groups:
            distributed.broadcast(tensor.view(-1).view(torch.uint8), distributed.get_global_rank(group, 0), group)

    def exchange(self, value: Any) -> dict[int, Any]:
        """Each rank's `value`, in the order of the ranks. Within `together`, one comes before each collective."""
        messages = self._gather((False, value))
        for rank, (failed, text) in messages.items():
            if failed:
                raise Apart(f"Rank {rank} failed: {text}")
        return {rank: each for rank, (_, each) in messages.items()}

    def hear(self, value: Any = None) -> Any:
        """The leader's `value`."""
        messages = self.exchange(value if self.leads else None).values()
        return next((each for each in messages if each is not None), None)

    def agree(self, what: str, value: object) -> None:
        """Within `together`: go on only if every rank has got here, with the same `value`."""
        if difference := first_difference(what, self.exchange(value)):
            raise Apart(difference)

    def together(self, kind: type[Error]) -> AbstractContextManager[None]:
        """All ranks leave this block well, or all with an error."""
        return together(kind, fail=lambda text: self._gather((True, text)), finish=lambda: self.exchange(None))

    def _gather(self, message: tuple[bool, Any]) -> dict[int, Any]:
        known = {distributed.get_rank(): message}
        try:
            with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
                for group in self._groups:
                    heard: list[Any] = [None] * group.size()
                    distributed.all_gather_object(heard, known, group)
                    known = {rank: each for some in heard for rank, each in some.items()}
        except RuntimeError as error:
            raise Apart(f"Another rank has stopped, or did not make this call: {show(error, 300)}.") from error
        return dict(sorted(known.items()))


def first_difference(what: str, values: dict[int, Any]) -> str | None:
    (first, expected), *others = values.items()
    for rank, found in others:
        if found != expected:
            return (
                f"The ranks differ in {what}: rank {first} has {show(expected, 500)}, and rank {rank} has "
                f"{show(found, 500)}. Make the same call, with the same arguments, on all."
            )
    return None
