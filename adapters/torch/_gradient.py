"""One parameter's gradient: summed in fp32 over micro-batches, and handed out unscaled for editing.

`.grad` is what counts. The fp32 values kept here stand only where `.grad` still agrees with them.
"""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.utils.hooks import RemovableHandle, unserializable_hook

from mpcore._errors import ConfigError, show
from mpcore.torch._tensors import HALF, rounds_to


class _Exposure(NamedTuple):
    """What `gradients()` handed out, and the `.grad` that it came from."""

    owner: object
    mapping: dict[str, Tensor]
    name: str
    scale: float | Tensor
    grad: Tensor
    version: int
    snapshot: Tensor  # Edits through `.data` change no version.


class Gradient:
    def __init__(self, parameter: Tensor) -> None:
        self._parameter = parameter
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._handles)
        self.reset()

    def reset(self) -> None:
        """Begin a new window of micro-batches."""
        self.fresh = False  # Whether a backward pass has run in this window.
        self.exposure: _Exposure | None = None
        self._sum: Tensor | None = None
        self._incoming: Tensor | None = None
        self._aside: Tensor | None = None

    def watch(self) -> None:
        """Hook into the backward pass, once the parameter takes gradients."""
        if not self._handles and self._parameter.requires_grad:
            after = self._parameter.register_post_accumulate_grad_hook(_weakly(self._after))
            self._handles += [after, self._parameter.register_hook(_weakly(self._before))]

    def expose(self, owner: object, mapping: dict[str, Tensor], name: str, scale: float | Tensor) -> None:
        """Put the unscaled fp32 gradient, if there is one, into `mapping`, where it may be edited."""
        grad, old = self._parameter.grad, self.exposure
        if grad is None:
            mapping.pop(name, None)
            return
        if isinstance(scale, Tensor):
            scale = scale.to(grad.device)
        if old and self._stands(old, grad) and old.mapping.get(old.name) is not None:
            value = old.mapping[old.name]  # The same tensor again, so that all edits add up.
            if not grad.is_sparse:
                value.copy_(torch.where(grad == old.snapshot, value, widened(grad) / scale))
        else:
            value = widened(grad) / scale
        mapping[name] = value
        self.exposure = _Exposure(owner, mapping, name, scale, grad, grad._version, grad.detach().clone())

    def scaled(self) -> Tensor | None:
        """The gradient for the step: `.grad`, with the edits made to what `expose` handed out."""
        grad, exposure = self._parameter.grad, self.exposure
        if grad is None or exposure is None or not self._stands(exposure, grad):
            return grad
        if (value := exposure.mapping.get(exposure.name)) is None:
            return None
        if not isinstance(value, Tensor) or value.shape != grad.shape:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else show(type(value))
            raise ConfigError(
                f"gradients()[{show(exposure.name)}]: expected a tensor of shape {tuple(grad.shape)}, found {found}."
            )
        edited = widened(value.to(grad.device)) * exposure.scale
        # An edit such as a clamp must not hide an overflow from the scaler.
        if grad.is_sparse:
            return edited if grad._values().isfinite().all() else grad
        return torch.where((grad == exposure.snapshot) & grad.isfinite(), edited, grad)

    @staticmethod
    def _stands(exposure: _Exposure, grad: Tensor) -> bool:
        return exposure.grad is grad and exposure.version == grad._version

    def _before(self, incoming: Tensor | None) -> None:
        """Runs before a gradient is added to `.grad`, and also under `autograd.grad`, which adds nothing."""
        parameter, grad = self._parameter, self._parameter.grad
        self._incoming = None
        if grad is None:
            self._sum = self.exposure = None
        if grad is None or incoming is None or torch.is_grad_enabled():  # The last is create_graph=True.
            return
        if self.exposure:
            self._sum, self.exposure, self.fresh = self.scaled(), None, True
            if self._sum is None or self._sum is grad:
                self._sum = None
            elif grad.is_sparse:
                parameter.grad = grad = self._sum.to(grad.dtype)
            else:
                grad.copy_(self._sum)
        if grad.dtype in HALF and grad.is_sparse and incoming.is_sparse:
            # PyTorch would add these in 16 bits, or on a CPU not at all. It is shown only the new one.
            self._sum, self._aside, parameter.grad = None, grad, None
            Variable._execution_engine.queue_callback(self._rejoin)
        elif not self.fresh or grad.dtype not in HALF or grad.is_sparse or not self._is_last():
            self._sum = None
        else:
            total, self._incoming = self._sum, incoming
            if total is None or total.shape != grad.shape or total.device != grad.device:
                self._sum = grad.float()
            else:
                torch.where(rounds_to(total, grad), total, grad, out=total)

    def _rejoin(self) -> None:
        """Put the earlier sparse entries beside any new ones. The step sums them in fp32."""
        earlier, new, self._aside = self._aside, self._parameter.grad, None
        if earlier is not None and new is not None:
            indices = torch.cat([earlier._indices(), new._indices()], 1)
            values = torch.cat([earlier._values(), new._values()])
            earlier = torch.sparse_coo_tensor(indices, values, new.shape, check_invariants=False)
        if earlier is not None:
            self._parameter.grad = earlier

    def _after(self, parameter: Tensor) -> None:
        total, incoming, self._incoming, self.fresh = self._sum, self._incoming, None, True
        if self._aside is not None:
            self._rejoin()
        elif total is not None and incoming is not None and parameter.grad is not None:
            parameter.grad.copy_(total.add_(incoming))
        if not self._is_last():  # To see the gradient as the user's own hooks leave it.
            self._handles.pop().remove()
            self._handles.append(parameter.register_hook(_weakly(self._before)))

    def _is_last(self) -> bool:
        return next(reversed(self._parameter._backward_hooks or ()), None) == self._handles[-1].id


def widened(grad: Tensor) -> Tensor:
    """A gradient in at least fp32. A sparse one's duplicates are summed only then, so they cannot overflow."""
    wide = grad.detach().float() if grad.dtype in HALF else grad.detach()
    return wide.coalesce() if wide.is_sparse else wide


def _weakly(method: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
    """A hook that does not keep its owner alive, so that a dropped optimizer frees its memory."""
    reference = weakref.WeakMethod(method)

    def hook(tensor: Tensor) -> None:
        if bound := reference():
            bound(tensor)

    unserializable_hook(hook)
    return hook


def _remove(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()
