"""How a model's modules know their parameters' masters, and tell them of a `load_state_dict`."""

import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from mpcore.torch._modules import walk
from mpcore.torch._tensors import is_plain

if TYPE_CHECKING:
    from mpcore.torch._weight import Weight


class Listener:
    """A hook on a module, which shows its parameters' masters the fp32 values that it loads."""

    def __init__(self) -> None:
        self.weights: weakref.WeakValueDictionary[int, Weight] = weakref.WeakValueDictionary()

    def __call__(self, module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        for name, parameter in module.named_parameters(recurse=False):
            weight, value = self.weights.get(id(parameter)), state_dict.get(prefix + name)
            if weight and weight.master is not None and isinstance(value, Tensor) and value.shape == parameter.shape:
                wide = value.dtype in (torch.float32, torch.float64) and is_plain(value)
                weight.offer(value if wide else None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Listener, ()  # A copy of the model has no masters.


def weights_of(model: nn.Module) -> dict[Tensor, "Weight"]:
    """The model's parameters that some live wrapped optimizer holds."""
    listeners = filter(None, (_listener(module) for _, module in walk(model)))
    return {weight.parameter: weight for listener in listeners for weight in listener.weights.values()}


def announce(model: nn.Module, weights: dict[Tensor, "Weight"]) -> None:
    """Let the model's loads, and `weights_of`, find `weights`."""
    for _, module in walk(model):
        own = {id(p): weights[p] for p in module.parameters(recurse=False) if p in weights}
        if own and not isinstance(module, torch.jit.ScriptModule):
            if not (listener := _listener(module)):
                module.register_load_state_dict_pre_hook(listener := Listener())
            listener.weights.update(own)


def _listener(module: nn.Module) -> Listener | None:
    hooks = (getattr(hook, "hook", None) for hook in getattr(module, "_load_state_dict_pre_hooks", {}).values())
    return next((hook for hook in hooks if isinstance(hook, Listener)), None)
