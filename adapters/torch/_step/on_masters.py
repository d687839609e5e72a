"""Shows an optimizer fp32 masters wherever it keeps 16-bit parameters. With fp32 parameters nothing happens here."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mpcore.torch._step.inner import InnerOptimizer
from mpcore.torch._weights.weight import Weight

_PLAIN = {str, float, bool, type(None)}


def stand_ins(inner: InnerOptimizer) -> dict[Weight, Tensor]:
    """The master of each 16-bit weight, as a leaf."""
    for weight in (rounded := _rounded(inner)):
        weight.reconcile()
    return {weight: weight.wide().detach() for weight in rounded}


@contextmanager
def showing(leaves: Mapping[Weight, Tensor], *, are_masters: bool = True) -> Iterator[None]:
    with ExitStack() as stack:
        for weight, leaf in leaves.items():
            weight.show(leaf, is_master=are_masters)
            stack.callback(weight.hide)
        yield


def shapes(inner: InnerOptimizer) -> dict[Weight, Tensor]:
    """For a loader, which needs no values: the master if it is held in fp32, and else a tensor with no memory."""

    def shaped(weight: Weight) -> Tensor:
        stored, parameter = weight.master.stored, weight.parameter
        if stored is not None and stored.is_floating_point():
            return stored.detach()
        return parameter.new_zeros((), dtype=torch.float32).expand(parameter.shape).detach()

    return {weight: shaped(weight) for weight in _rounded(inner)}


def copy_on_masters(inner: InnerOptimizer) -> Optimizer:
    """For reading: a copy of the optimizer's containers, which shares its tensors and holds the masters."""
    masters: dict[int, Tensor] = {}
    for weight, shaped in shapes(inner).items():
        masters[id(weight.parameter)] = twin = nn.Parameter(shaped, weight.parameter.requires_grad)
        vars(twin).update(vars(weight.parameter))  # Users tag parameters for their optimizers.
    return copy_with(inner.optimizer, masters) if masters else inner.optimizer


def copy_with(optimizer: Optimizer, replacements: Mapping[int, Tensor]) -> Optimizer:
    """A copy of its containers, with tensors replaced by their ids."""
    twin: Optimizer = _substituted(optimizer, replacements, {})
    return twin


def _rounded(inner: InnerOptimizer) -> list[Weight]:
    return [weight for weight in dict.fromkeys(inner.weights) if weight.has_master and not weight.is_hidden]


def _substituted(value: Any, replacements: Mapping[int, Tensor], seen: dict[int, Any]) -> Any:
    """Replace tensors, by identity, throughout an optimizer and those inside it."""

    def again(item: Any) -> Any:
        return item if type(item) in _PLAIN else _substituted(item, replacements, seen)

    if isinstance(value, Tensor):
        return replacements.get(id(value), value)
    if type(value) is int:  # Some optimizers keep tables by `id(parameter)`.
        return id(replacements[value]) if value in replacements else value
    if type(value) is tuple:
        return tuple(map(again, value))
    if id(value) in seen or not isinstance(value, Optimizer | dict | list | set):
        return seen.get(id(value), value)
    if isinstance(value, Optimizer):
        result = seen[id(value)] = object.__new__(type(value))
        vars(result).update(again(vars(value)))
        return result
    container: Any = value.copy()
    seen[id(value)] = container
    container.clear()
    if isinstance(value, dict):
        for key, item in value.items():
            container[again(key)] = again(item)
    else:
        container.extend(map(again, value)) if isinstance(value, list) else container.update(map(again, value))
    return container
