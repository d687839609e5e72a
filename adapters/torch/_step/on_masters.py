"""Shows an optimizer fp32 masters wherever it keeps 16-bit parameters. With fp32 parameters nothing happens here.

Swapping the parameters' `.data` would be simpler, but makes autograd drop DDP's hooks.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mpcore.torch._step.inner import InnerOptimizer
from mpcore.torch._weights.weight import Weight

_PLAIN = {str, float, bool, type(None)}


@contextmanager
def on_masters(inner: InnerOptimizer, *, with_values: bool) -> Iterator[dict[Weight, nn.Parameter]]:
    """Yields what stands in for each 16-bit weight. A loader needs only the shape and the dtype, and no values."""
    inner.stand_ins = {w: inner.stand_ins[w] if w in inner.stand_ins else nn.Parameter() for w in _rounded(inner)}
    for weight, stand_in in inner.stand_ins.items():
        if with_values:
            weight.reconcile()
        stand_in.data = weight.wide() if with_values else _shaped(weight)
    try:
        swap(inner, to_masters=True)
        yield inner.stand_ins
    finally:
        swap(inner, to_masters=False)
        for weight, stand_in in inner.stand_ins.items():
            stand_in.data = _shaped(weight)


def swap(inner: InnerOptimizer, *, to_masters: bool) -> None:
    pairs = [(weight.parameter, _like(weight, stand_in)) for weight, stand_in in inner.stand_ins.items()]
    if pairs:
        _substituted(inner.optimizer, {id(a): b for a, b in (pairs if to_masters else map(reversed, pairs))}, {})
    inner.is_on_masters = to_masters


def copy_on_masters(inner: InnerOptimizer) -> Optimizer:
    """For reading: a copy of the optimizer's containers, which shares its tensors and holds the masters."""
    rounded = [] if inner.is_on_masters else _rounded(inner)
    masters = {id(weight.parameter): _like(weight, nn.Parameter(_shaped(weight))) for weight in rounded}
    return copy_with(inner.optimizer, masters) if masters else inner.optimizer


def copy_with(optimizer: Optimizer, replacements: Mapping[int, Tensor]) -> Optimizer:
    """A copy of its containers, with tensors replaced by their ids."""
    twin: Optimizer = _substituted(optimizer, replacements, {}, in_place=False)
    return twin


def _rounded(inner: InnerOptimizer) -> list[Weight]:
    return [weight for weight in inner.weights if weight.has_master]


def _shaped(weight: Weight) -> Tensor:
    """The master if it is held in fp32, and else a tensor of its shape with no memory."""
    stored, parameter = weight.master.stored, weight.parameter
    if stored is not None and stored.is_floating_point():
        return stored
    return parameter.new_zeros((), dtype=torch.float32).expand(parameter.shape)


def _like(weight: Weight, stand_in: nn.Parameter) -> Tensor:
    vars(stand_in).update(vars(weight.parameter))  # Users tag parameters for their optimizers.
    return stand_in.requires_grad_(weight.parameter.requires_grad)


def _substituted(value: Any, replacements: Mapping[int, Tensor], seen: dict[int, Any], in_place: bool = True) -> Any:
    """Replace tensors, by identity, throughout an optimizer and those inside it."""

    def again(item: Any) -> Any:
        return item if type(item) in _PLAIN else _substituted(item, replacements, seen, in_place)

    if isinstance(value, Tensor):
        return replacements.get(id(value), value)
    if type(value) is int:  # Some optimizers keep tables by `id(parameter)`.
        return id(replacements[value]) if value in replacements else value
    if type(value) is tuple:
        return tuple(map(again, value))
    if id(value) in seen or not isinstance(value, Optimizer | dict | list | set):
        return seen.get(id(value), value)
    if isinstance(value, Optimizer):
        result = seen[id(value)] = value if in_place else object.__new__(type(value))
        vars(result).update(again(vars(value)))
        return result
    container: Any = value if in_place else value.copy()
    seen[id(value)] = container
    keys, values = list(map(again, value)), list(map(again, value.values())) if isinstance(value, dict) else ()
    container.clear()
    if isinstance(value, dict):
        for key, item in zip(keys, values, strict=True):
            container[key] = item
    else:
        container.extend(keys) if isinstance(value, list) else container.update(keys)
    return container
