"""One 16-bit parameter's gradient, summed in fp32 over micro-batches.

`.grad` is what counts: it is the sum so far, rounded, for DDP and the user to see. A second tensor keeps the rest.
"""

import weakref
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from mpcore.torch._base import internals
from mpcore.torch._base.tensors import HALF
from mpcore.torch._weights import sums
from mpcore.torch._weights.unscaled import UnscaledGradient


class Accumulator:
    def __init__(self, parameter: Tensor) -> None:
        self._parameter, self._compact = parameter, False
        self._handles: dict[str, RemovableHandle] = {}
        self._mark = 0, 0
        self.reset()

    def reset(self) -> None:
        """Begin a new window of micro-batches."""
        self.fresh = False  # Whether a backward pass has run in this window.
        self.unscaled: UnscaledGradient | None = None
        self._kept: Tensor | None = None  # The fp32 sum, or what `.grad` lacks of it.
        self._pending: Tensor | None = None  # The new sum, if this pass turns out to add to `.grad`.
        self._aside: Tensor | None = None  # Earlier sparse entries.

    def watch(self, *, compact: bool) -> None:
        """Hook into the backward pass of a 16-bit parameter. A frozen one too, since it may thaw at any time.

        A `compact` sum of bf16 gradients takes two bytes beside `.grad`, and not four.
        """
        parameter = self._parameter
        self._compact = compact and parameter.dtype is torch.bfloat16
        if parameter.dtype not in HALF:
            _remove(self._handles)
        elif not self._handles and parameter.is_leaf and not parameter.is_inference():
            trains = parameter.requires_grad
            self._handles["before"] = parameter.requires_grad_().register_hook(self._weakly(Accumulator._before))
            parameter.requires_grad_(trains)
            weakref.finalize(self, _remove, self._handles)

    def scaled(self) -> Tensor | None:
        """The gradient for the step."""
        return self.unscaled.scaled() if self.unscaled else self._parameter.grad

    def _before(self, incoming: Tensor | None) -> Tensor | None:
        """Runs before a gradient is added to `.grad`, and also under `autograd.grad`, which adds nothing."""
        parameter, grad, self._pending = self._parameter, self._parameter.grad, None
        is_last = len(hooks := internals.tensor_hooks(parameter)) == 1 or self._stay_last(hooks)
        if incoming is None:
            return None
        # A remainder is only right for the gradient that it came from.
        if grad is None or (self._compact and self._kept is not None and self._mark != _mark(grad)):
            self._kept = None
        adds = grad is not None and self.fresh and is_last and grad.dtype in HALF and not torch.is_grad_enabled()
        if self.unscaled or not parameter.requires_grad or not internals.will_accumulate():
            self._prepare(grad, incoming, adds)
        elif grad is None:
            self.fresh = True
        elif grad.is_sparse or incoming.is_sparse or not adds:
            self._prepare(grad, incoming, adds)
        else:
            self._kept = sums.add(grad, self._kept, incoming, compact=self._compact)
            self._mark = _mark(grad, edits=1)
            return _nothing(grad.shape, grad.dtype, grad.device)  # For autograd to add, which is that edit.
        return None

    def _prepare(self, grad: Tensor | None, incoming: Tensor, adds: bool) -> None:
        """The slow way, for all other passes: a second hook finishes, if autograd does add."""
        parameter = self._parameter
        if "after" not in self._handles and parameter.requires_grad:
            self._handles["after"] = parameter.register_post_accumulate_grad_hook(self._weakly(Accumulator._after))
        if torch.is_grad_enabled():
            return
        if grad is not None and grad.is_sparse:
            if incoming.is_sparse:
                # PyTorch would add these in 16 bits, or on a CPU not at all. It is shown only the new one.
                earlier = self.scaled()
                self._aside, parameter.grad = None if earlier is None else earlier.to(grad.dtype), None
                internals.at_end_of_backward(self._rejoin)
        elif self.unscaled and self.unscaled.stands():
            if (edited := self.scaled()) is not None or grad is not None:
                self._pending = (torch.zeros_like(parameter) if edited is None else edited).float().add_(incoming)
        elif adds and grad is not None:
            self._pending = sums.total(grad, self._kept).add_(incoming)

    def _after(self, parameter: Tensor) -> None:
        total, self._pending, self.fresh, self.unscaled = self._pending, None, True, None
        if self._aside is not None:
            self._rejoin()
        elif total is not None and parameter.grad is not None:
            self._kept = sums.store(parameter.grad, total, compact=self._compact)
            self._mark = _mark(parameter.grad)

    def _rejoin(self) -> None:
        """Put the earlier sparse entries beside any new ones. The step sums them in fp32."""
        earlier, new, self._aside = self._aside, self._parameter.grad, None
        if earlier is not None and new is not None:
            indices = torch.cat(list(map(internals.sparse_indices, (earlier, new))), 1)
            values = torch.cat(list(map(internals.sparse_values, (earlier, new))))
            earlier = torch.sparse_coo_tensor(indices, values, new.shape, check_invariants=False)
        if earlier is not None:
            self._parameter.grad = earlier

    def _stay_last(self, hooks: Any) -> bool:
        """Whether this sees the gradient as the user's own hooks leave it. If not, it will in the next pass."""
        if next(reversed(hooks)) == (key := self._handles["before"].id):
            return True
        hooks[key] = hooks.pop(key)
        return False

    def _weakly(self, method: Callable[["Accumulator", Any], Any]) -> Callable[[Tensor], Any]:
        """A hook that does not keep its owner alive, so that a dropped optimizer frees its memory."""
        hook: Callable[[Tensor], Any] = unserializable_hook(partial(_call, weakref.ref(self), method))
        return hook


def _mark(grad: Tensor, edits: int = 0) -> tuple[int, int]:
    return id(grad), internals.version(grad) + edits


@lru_cache(1024)
def _nothing(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), -0.0, dtype=dtype, device=device).expand(shape)


def _call(
    reference: Callable[[], Accumulator | None], method: Callable[[Accumulator, Any], Any], tensor: Tensor
) -> Any:
    return method(owner, tensor) if (owner := reference()) else None


def _remove(handles: dict[str, RemovableHandle]) -> None:
    while handles:
        handles.popitem()[1].remove()
