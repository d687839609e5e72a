"""Hooks on a model's own `load_state_dict`. They hold no state, so that the model can be copied and pickled."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mpcore.torch._base import internals
from mpcore.torch._base.modules import walk
from mpcore.torch._base.tensors import HALF, is_plain
from mpcore.torch._weights.weight import weight_of

_listeners: weakref.WeakKeyDictionary[nn.Module, list[weakref.WeakMethod[Callable[[], None]]]]
_listeners = weakref.WeakKeyDictionary()


class LoadHook:
    """Shows a 16-bit parameter's master the fp32 values that are about to be rounded."""

    def __call__(self, module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        for name, parameter in module.named_parameters(recurse=False):
            weight, value = weight_of(parameter), state_dict.get(prefix + name)
            if weight and isinstance(value, Tensor) and value.shape == parameter.shape:
                wide = value.dtype in (torch.float32, torch.float64) and is_plain(value)
                weight.before_load(value if wide else None)


def listen(model: nn.Module) -> None:
    """Put the hook on the modules that train 16-bit parameters, and on no others."""
    for _, module in walk(model):
        if not isinstance(module, torch.jit.ScriptModule):
            hooks = internals.load_hooks(module)
            ours = [key for key, hook in hooks.items() if isinstance(getattr(hook, "hook", None), LoadHook)]
            needed = any(p.dtype in HALF and weight_of(p) for p in module.parameters(recurse=False))
            if needed and not ours:
                module.register_load_state_dict_pre_hook(LoadHook())
            for key in () if needed else ours:
                del hooks[key]


def after_loads(model: nn.Module, method: Callable[[], None]) -> None:
    """Have a bound method called after each load of the model, for as long as its object lives."""
    hooks = internals.after_load_hooks(model)
    if loaded not in hooks.values() and not isinstance(model, torch.jit.ScriptModule):
        model.register_load_state_dict_post_hook(loaded)
    others = [each for each in _listeners.get(model, ()) if each() not in (None, method)]
    _listeners[model] = [*others, weakref.WeakMethod(method)]


def loaded(model: nn.Module, *_: Any) -> None:
    for reference in _listeners.get(model, ()):
        if method := reference():
            method()
