"""One 16-bit parameter's gradient, summed in fp32 over micro-batches.

`.grad` is what counts. The fp32 sum kept here stands only where `.grad` still agrees with it.
"""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from mpcore.torch._base import internals
from mpcore.torch._base.tensors import HALF, rounds_to
from mpcore.torch._weights.unscaled import UnscaledGradient


class Accumulator:
    def __init__(self, parameter: Tensor) -> None:
        self._parameter = parameter
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._handles)
        self.reset()

    def reset(self) -> None:
        """Begin a new window of micro-batches."""
        self.fresh = False  # Whether a backward pass has run in this window.
        self.unscaled: UnscaledGradient | None = None
        self._sum: Tensor | None = None
        self._incoming: Tensor | None = None
        self._aside: Tensor | None = None

    def watch(self) -> None:
        """Hook into the backward pass of a 16-bit parameter. A frozen one too, since it may thaw at any time."""
        parameter = self._parameter
        if parameter.dtype not in HALF:
            _remove(self._handles)
        elif not self._handles and parameter.is_leaf and not parameter.is_inference():
            trains = parameter.requires_grad
            after = parameter.requires_grad_().register_post_accumulate_grad_hook(_weakly(self._after))
            self._handles += [after, parameter.register_hook(_weakly(self._before))]
            parameter.requires_grad_(trains)

    def scaled(self) -> Tensor | None:
        """The gradient for the step."""
        return self.unscaled.scaled() if self.unscaled else self._parameter.grad

    def _before(self, incoming: Tensor | None) -> None:
        """Runs before a gradient is added to `.grad`, and also under `autograd.grad`, which adds nothing."""
        parameter, grad = self._parameter, self._parameter.grad
        total, self._sum, self._incoming = self._sum, None, None
        if incoming is None or torch.is_grad_enabled():  # The latter is create_graph=True.
            self._sum = None if grad is None else total
        elif grad is not None and grad.is_sparse:
            if incoming.is_sparse:
                # PyTorch would add these in 16 bits, or on a CPU not at all. It is shown only the new one.
                earlier = self.scaled()
                self._aside, parameter.grad = None if earlier is None else earlier.to(grad.dtype), None
                internals.at_end_of_backward(self._rejoin)
        elif self.unscaled and self.unscaled.stands():
            edited = self.scaled()
            if edited is not None or grad is not None:
                self._sum, self._incoming = torch.zeros_like(parameter) if edited is None else edited, incoming
        elif grad is not None and self.fresh and self._is_last():
            if total is None or (total.shape, total.device, total.dtype) != (grad.shape, grad.device, torch.float32):
                total = grad.float()
            else:
                torch.where(rounds_to(total, grad), total, grad, out=total)
            self._sum, self._incoming = total, incoming

    def _rejoin(self) -> None:
        """Put the earlier sparse entries beside any new ones. The step sums them in fp32."""
        earlier, new, self._aside = self._aside, self._parameter.grad, None
        if earlier is not None and new is not None:
            indices = torch.cat(list(map(internals.sparse_indices, (earlier, new))), 1)
            values = torch.cat(list(map(internals.sparse_values, (earlier, new))))
            earlier = torch.sparse_coo_tensor(indices, values, new.shape, check_invariants=False)
        if earlier is not None:
            self._parameter.grad = earlier

    def _after(self, parameter: Tensor) -> None:
        total, incoming, self._incoming, self.fresh = self._sum, self._incoming, None, True
        self.unscaled = None
        if self._aside is not None:
            self._rejoin()
        elif total is not None and incoming is not None and parameter.grad is not None:
            parameter.grad.copy_(total.add_(incoming))
        if not self._is_last():  # To see the gradient as the user's own hooks leave it.
            self._handles.pop().remove()
            self._handles.append(parameter.register_hook(_weakly(self._before)))

    def _is_last(self) -> bool:
        return next(reversed(internals.tensor_hooks(self._parameter) or ()), None) == self._handles[-1].id


def _weakly(method: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
    """A hook that does not keep its owner alive, so that a dropped optimizer frees its memory."""
    reference = weakref.WeakMethod(method)

    def hook(tensor: Tensor) -> None:
        if bound := reference():
            bound(tensor)

    unserializable_hook(hook)
    return hook


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()
