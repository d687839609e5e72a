"""Hooks that make a model's forward pass autocast, from whichever of its modules is called first."""

import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

from mpcore.torch import _ddp
from mpcore.torch._modules import bare, is_norm, walk
from mpcore.torch._shards import is_sharded
from mpcore.torch._tensors import HALF, map_tensors


class _Mode(NamedTuple):
    enabled: bool
    dtype: torch.dtype
    cache: bool


class _Region(NamedTuple):
    module: nn.Module
    model_dtype: torch.dtype
    device: str
    before: _Mode
    inside: _Mode
    call: FrameType | None


class _Open(threading.local):
    """The regions that this thread is in. Like autocast's own state, it is empty outside a forward pass."""

    def __init__(self) -> None:
        self.regions: list[_Region] = []


_open = _Open()


@dataclass(frozen=True)
class Hooks:
    """The two hooks of one module. They hold no state, so that copies and replicas can share them."""

    dtype: torch.dtype
    whole: bool  # The module is the whole model, whose outputs are fp32.
    fp32: bool  # It computes in fp32.
    inputs: str | None  # Its floating inputs become "fp32", or take the dtype of its "weights" or of "autocast".

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        call, recomputing = None, False
        if not torch.compiler.is_compiling():
            call = sys._getframe(1)
            # Activation checkpointing restores autocast's state by itself, our mark of a disabled cache included.
            recomputing = torch._C._current_graph_task_id() != -1 and not torch.is_autocast_cache_enabled()
            if self.whole:
                close_interrupted()
            if not _open.regions:
                _ddp.notice()
        regions = _open.regions
        first = regions[-1].model_dtype != self.dtype if regions else not recomputing
        if first or self.whole or self.fp32 or (regions and regions[-1].module is module):
            device = _device(module, args, kwargs)
            if torch.amp.is_autocast_available(device):
                # With the cache on, 16-bit copies of fp32 weights could outlive a step or a load.
                inside = _Mode(not self.fp32, self.dtype, False)
                regions.append(_Region(module, self.dtype, device, _mode(device), inside, call))
                _set_mode(device, inside)
        if self.inputs == "fp32":
            return map_tensors(_widen, (args, kwargs))
        if self.inputs and (weight := next(module.parameters(), None)) is not None:
            autocasts = self.inputs == "autocast" and torch.is_autocast_enabled(weight.device.type)
            dtype = self.dtype if autocasts else weight.dtype
            return map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs))
        return None

    def leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        regions = _open.regions
        if regions and regions[-1].module is module:
            region = regions.pop()
            _set_mode(region.device, region.before)
        return map_tensors(_widen, output, _is_cache) if self.whole else None


# torch.compile may inline a hook into a graph that holds the whole call. It must not compile one on its own,
# as it would at the root or around a graph break: such a graph drops its changes to autocast's state.
for _hook in (Hooks.enter, Hooks.leave):
    set_code_exec_strategy(_hook.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))


def install(model: nn.Module, dtype: torch.dtype, fp32_modules: set[nn.Module]) -> None:
    """Make `model` compute in `dtype`, in place of whatever it was set to before."""
    wholes = set(_entry_points(model))
    for module in dict.fromkeys(module for _, module in walk(model)):
        if isinstance(module, torch.jit.ScriptModule):
            continue
        _remove(module)
        if isinstance(module, nn.TransformerEncoder):
            # Its nested tensors fail under autocast, and it looks only for CUDA's before it makes them.
            own = vars(module).setdefault("_nested_in_fp32", getattr(module, "use_nested_tensor", False))
            module.use_nested_tensor = own and dtype is torch.float32
        if dtype is not torch.float32:
            fp32 = module in fp32_modules
            hooks = Hooks(dtype, module in wholes, fp32, "fp32" if fp32 else _inputs(module))
            module.register_forward_pre_hook(hooks.enter, prepend=True, with_kwargs=True)
            module.register_forward_hook(hooks.leave, always_call=True)


def close_interrupted() -> None:
    """Leave the regions of calls that are over. PyTorch runs no hook when Ctrl-C ends a forward pass."""
    regions = _open.regions
    while regions and regions[-1].call is not None:
        frame: FrameType | None = sys._getframe()
        while frame and frame is not regions[-1].call:
            frame = frame.f_back
        if frame:
            return
        region = regions.pop()
        if _mode(region.device) == region.inside:
            _set_mode(region.device, region.before)


def _entry_points(module: nn.Module) -> Iterator[nn.Module]:
    module = bare(module)
    # A mere container, such as a GAN's ModuleDict. A scripted class has no `forward` to look at.
    if not isinstance(module, torch.jit.ScriptModule) and type(module).forward is nn.Module.forward:
        for child in module.children():
            yield from _entry_points(child)
    else:
        yield module


def _inputs(module: nn.Module) -> str | None:
    """The cast that a layer needs because autocast does not cover it on every device."""
    if is_norm(module):  # Only batch norms take 16-bit inputs with fp32 weights everywhere.
        weighted = next(module.parameters(recurse=False), None) is not None
        return "weights" if weighted and not isinstance(module, nn.modules.batchnorm._BatchNorm) else None
    if isinstance(module, nn.RNNBase):  # It picks its kernel by the input's dtype, before autocast changes that.
        return "autocast"
    return "weights" if isinstance(module, nn.Bilinear | nn.EmbeddingBag) else None


def _remove(module: nn.Module) -> None:
    for hooks, flags in (
        (module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs),
        (module._forward_hooks, module._forward_hooks_always_called),
    ):
        for key in [key for key, hook in hooks.items() if isinstance(getattr(hook, "__self__", None), Hooks)]:
            del hooks[key], flags[key]


def _device(module: nn.Module, args: Any, kwargs: Any) -> str:
    for parameter in module.parameters():
        shard: Any = parameter  # FSDP2 may keep it on the CPU, and compute elsewhere.
        return str(shard.device_mesh.device_type) if is_sharded(shard) else parameter.device.type
    for value in (*args, *kwargs.values()):  # DataParallel's replicas list no parameters.
        if isinstance(value, Tensor):
            return value.device.type
    return "cuda" if getattr(module, "_is_replica", False) else "cpu"


def _mode(device: str) -> _Mode:
    return _Mode(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device), torch.is_autocast_cache_enabled())


def _set_mode(device: str, mode: _Mode) -> None:
    torch.set_autocast_enabled(device, mode.enabled)
    torch.set_autocast_dtype(device, mode.dtype)
    torch.set_autocast_cache_enabled(mode.cache)


def _widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF else tensor


def _is_cache(key: Any) -> bool:
    return isinstance(key, str) and ("cache" in key or key.startswith("past") or key in ("presents", "mems"))
