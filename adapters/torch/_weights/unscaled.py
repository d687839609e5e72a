"""The gradients as `gradients()` hands them out: unscaled, in fp32, and open to edits."""

from collections import UserDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mpcore._errors import ConfigError, show
from mpcore.torch._base import internals
from mpcore.torch._base.shards import is_sharded, placed_as
from mpcore.torch._base.tensors import HALF, beside, laid_out_as, widened


class GradientsByName(UserDict[str, Tensor]):
    """An fp32 parameter's entry is its `.grad`. A 16-bit one's is a copy, which its `UnscaledGradient` looks after."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.parameters = parameters  # Emptied when the step is over, and this is the user's to keep.
        self._shown: dict[str, Tensor] = {}

    def __setitem__(self, name: str, value: Tensor) -> None:
        parameter = self.parameters.get(name)
        if parameter is None or parameter.dtype in HALF or not _fits(value, parameter):
            self.data[name] = value
        elif value is not self.data.get(name):
            is_whole = is_sharded(parameter) and not is_sharded(value)
            parameter.grad = (
                laid_out_as(parameter, value, parameter.dtype) if is_whole else value.detach().to(parameter)
            )
            self.show(name)

    def __delitem__(self, name: str) -> None:
        del self.data[name]
        if name in self.parameters and self.parameters[name].dtype not in HALF:
            self.parameters[name].grad = None

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.data,)

    def copy(self) -> Any:
        return dict(self.data)

    __copy__ = copy

    def __or__(self, other: Any) -> Any:
        return self.data | dict(other)

    def __ror__(self, other: Any) -> Any:
        return dict(other) | self.data

    def __ior__(self, other: Any) -> Any:
        self.update(other)
        return self

    def show(self, name: str) -> None:
        """List an fp32 parameter's own `.grad`, if it has one."""
        parameter = self.parameters[name]
        self.data.pop(name, None)
        if parameter.grad is not None:
            grad = placed_as(parameter, parameter.grad)
            parameter.grad = grad = grad.coalesce() if grad.is_sparse else grad
            self.data[name], self._shown[name] = _clippable(grad.detach()), grad

    def stands(self) -> bool:
        """Whether the fp32 gradients that it lists are still the parameters' own."""
        return all(self.parameters[name].grad is grad for name, grad in self._shown.items() if name in self.data)

    def check(self) -> None:
        for name, value in self.data.items():
            if name not in self.parameters:
                raise ConfigError(f"gradients(): expected the names of the optimizer's parameters, found {show(name)}.")
            if not _fits(value, parameter := self.parameters[name]):
                found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else show(type(value))
                raise ConfigError(
                    f"gradients()[{show(name)}]: expected a tensor of shape {tuple(parameter.shape)}, found {found}."
                )


class UnscaledGradient:
    """A 16-bit parameter's entry. Its edits count for as long as `.grad` stays as it was."""

    def __init__(self, parameter: Tensor, mapping: dict[str, Tensor], name: str, scale: float | Tensor) -> None:
        """Puts the gradient, if there is one, into `mapping`."""
        self._parameter, self.mapping, self._name = parameter, mapping, name
        self._scale = beside(parameter, scale)
        self._grad = grad = parameter.grad
        if grad is not None:
            self._version, self._snapshot = (
                internals.version(grad),
                grad.detach().clone(),
            )  # `.data` edits change no version.
            mapping[name] = _clippable(widened(grad) / self._scale)

    def stands(self) -> bool:
        grad = self._parameter.grad
        return grad is self._grad and (grad is None or internals.version(grad) == self._version)

    def renew(self, mapping: dict[str, Tensor]) -> None:
        """Hand the same tensor out again, in `mapping`, so that all edits add up."""
        grad, value = self._grad, self.mapping.get(self._name)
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
        if (value := self.mapping.get(self._name)) is None:
            return None
        edited = widened(value.to(self._parameter.device)) * self._scale
        if grad is None:
            return edited
        # An edit such as a clamp must not hide an overflow from the scaler.
        if grad.is_sparse:
            return edited if internals.sparse_values(grad).isfinite().all() else grad
        return torch.where((grad == self._snapshot) & grad.isfinite(), edited, grad)


def _fits(value: object, parameter: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == parameter.shape


def _clippable(gradient: Tensor) -> Tensor:
    """Lets torch's clipping functions, which look at `.grad`, work on the gradient itself."""
    if not gradient.is_sparse:
        gradient.grad = gradient.detach()
    return gradient
