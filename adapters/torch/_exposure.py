"""One gradient as `gradients()` hands it out: unscaled, in fp32, and open to edits while `.grad` stays as it was."""

import torch
from torch import Tensor

from mpcore._errors import ConfigError, show
from mpcore.torch._shards import local, placed_as, share_of
from mpcore.torch._tensors import widened


class Exposure:
    def __init__(self, parameter: Tensor, mapping: dict[str, Tensor], name: str, scale: float | Tensor) -> None:
        """Puts the gradient, if there is one, into `mapping`."""
        self._parameter, self.mapping, self._name = parameter, mapping, name
        self._scale = scale.to(parameter.device) if isinstance(scale, Tensor) else scale
        self._grad = grad = parameter.grad
        if grad is not None:
            self._version, self._snapshot = grad._version, grad.detach().clone()  # `.data` edits change no version.
            mapping[name] = value = widened(placed_as(parameter, grad)) / self._scale
            if not value.is_sparse:
                value.grad = value.detach()  # Lets torch's clipping functions, which look at `.grad`, work on it.

    def stands(self) -> bool:
        grad = self._parameter.grad
        return grad is self._grad and (grad is None or grad._version == self._version)

    def renew(self, mapping: dict[str, Tensor]) -> None:
        """Hand the same tensor out again, in `mapping`, so that all edits add up."""
        grad, value = self._grad, self._value()
        if value is not None:
            mapping[self._name] = value
            if grad is not None and not grad.is_sparse:
                value.copy_(torch.where(grad == self._snapshot, value, widened(grad) / self._scale))
                self._snapshot.copy_(grad)
        self.mapping = mapping

    def scaled(self) -> Tensor | None:
        """The gradient for the step: `.grad`, with the edits."""
        grad = self._parameter.grad
        if not self.stands():
            return grad
        if (value := self._value()) is None:
            return None
        edited = widened(value.to(self._parameter.device)) * self._scale
        if grad is None:
            return edited
        # An edit such as a clamp must not hide an overflow from the scaler.
        if grad.is_sparse:
            return edited if grad._values().isfinite().all() else grad
        return torch.where((grad == self._snapshot) & grad.isfinite(), edited, grad)

    def fold_in(self) -> None:
        """Put the edits into a shard's `.grad`, to which more has been added since."""
        if self.stands() and self._grad is not None:
            grad, before, value = local(self._grad), local(self._snapshot), self._value()
            edited = torch.zeros_like(grad) if value is None else share_of(self._grad, value)
            grad.copy_(torch.where(edited == before / self._scale, grad, grad - before + edited * self._scale))

    def _value(self) -> Tensor | None:
        value, shape = self.mapping.get(self._name), tuple(self._parameter.shape)
        if value is not None and (not isinstance(value, Tensor) or value.shape != shape):
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else show(type(value))
            raise ConfigError(f"gradients()[{show(self._name)}]: expected a tensor of shape {shape}, found {found}.")
        return value
