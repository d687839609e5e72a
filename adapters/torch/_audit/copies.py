"""Copies of a model and of its inputs, also where `deepcopy` alone would fail. Their tensors are at least fp32."""

import copy
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mpcore.torch._base.modules import bare
from mpcore.torch._base.tensors import widened

_Value = TypeVar("_Value")
_Memo = dict[int, Any]


def copy_model(model: nn.Module, value: Callable[[Tensor], Tensor]) -> nn.Module:
    """A copy without DDP and compile wrappers, whose parameters hold what `value` gives for the original's."""
    parameters: _Memo = {}
    for p in model.parameters():
        if not nn.parameter.is_lazy(p):
            parameters[id(p)] = nn.Parameter(value(p), requires_grad=False)
            parameters[id(p)].__dict__.update(vars(p))
    modules = list(model.modules())

    def make(shared: _Memo) -> nn.Module:
        memo = shared | parameters
        for module in reversed(modules):
            if bare(module) is not module:
                memo[id(module)] = copy.deepcopy(bare(module), memo)
        return copy.deepcopy(model, memo)

    attributes = (item for module in modules if bare(module) is module for item in vars(module).values())
    twin = _copy(make, attributes, parameters | {id(module): module for module in modules})
    for module in twin.modules():
        _unwrap_forward(module)
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
    return twin


def copy_inputs(args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return _copy(lambda shared: copy.deepcopy((args, keywords), shared), (*args, *keywords.values()), {})


def _copy(make: Callable[[_Memo], _Value], parts: Iterable[object], known: _Memo) -> _Value:
    """What `make` copies. If it fails, it shares those `parts` that cannot be copied, such as a lock or a file."""
    with _Detaching():
        try:
            return make({})
        except Exception:
            return make({id(part): part for part in parts if not _copies(part, dict(known))})


def _copies(value: object, memo: _Memo) -> bool:
    try:
        copy.deepcopy(value, memo)
    except Exception:
        return False
    return True


class _Detaching(TorchFunctionMode):
    """Lets `deepcopy` take a tensor with a history, such as `weight_norm`'s weight or a cache of keys and values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return widened(args[0]).clone() if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def _unwrap_forward(module: nn.Module) -> None:
    """Undo `module.forward = torch.compile(module.forward)`, and the casts that accelerate and amp put there."""
    if remove := getattr(vars(module).get("forward"), "remove_casts", None):
        remove()
    if forward := vars(module).get("forward"):
        inner = inspect.unwrap(forward)
        compiled = hasattr(forward, "_torchdynamo_orig_callable")
        if (compiled or "_original_forward" in vars(module)) and getattr(inner, "__func__", inner) is type(
            module
        ).forward:
            del module.forward
