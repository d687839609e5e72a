"""Lets a closure run on the live model, and takes back all that it does.

A closure holds the model itself, so no copy can run in its place. Instead each tensor shows a stand-in, which has no
gradient and no hooks: neither the user's, nor DDP's, nor those that sum micro-batches.
"""

import threading
import warnings
from collections.abc import Callable, Container
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from mpcore._errors import ConfigError, show
from mpcore.torch._audit.watching import generators
from mpcore.torch._base import internals
from mpcore.torch._base.shards import is_sharded
from mpcore.torch._base.tensors import HALF, is_plain, map_tensors
from mpcore.torch._model import autocast
from mpcore.torch._step.engine import Engine
from mpcore.torch._weights.weight import Weight, weight_of

SCALED = "mpcore_scaled"  # The mark on the node of a scaled loss.
_LENT = "stand-ins"


class Restart(BaseException):
    """The closure has come to a DDP wrapper that was not known, and so not bypassed. It is known now."""


class Sandbox(ExitStack):
    """One pass. Other modules that the closure calls, such as a discriminator, are taken in as it comes to them."""

    def __init__(self, engine: Engine, roots: list[nn.Module], wide: Container[Tensor] | None, jitter: float) -> None:
        """`wide` are the tensors to show in fp32, or None for a pass that is all fp32. New modules join `roots`."""
        super().__init__()
        self._engine, self._roots, self._wide, self._jitter = engine, roots, wide, jitter
        self._thread, self._noise = threading.get_ident(), torch.Generator().manual_seed(0)
        self._modules, self._devices = set[nn.Module](), set[torch.device]()
        self.shown: dict[Tensor, Weight] = {}

    def open(self) -> None:
        engine = self._engine
        self.enter_context(engine.access.reading())
        engine.access.refuse_lent("diagnose")
        self.enter_context(torch.inference_mode(False))
        self.enter_context(torch.enable_grad())
        self.enter_context(torch.compiler.set_stance("force_eager"))
        self.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".* when there are global hooks on modules")
        self._keep_device(torch.device("cpu"))
        self._keep(vars(engine))
        vars(engine)["scale"] = partial(_scaled, engine.progress.scaler.scale)
        for root in self._roots:
            self._take_in(root)
        for inner in engine.current_inners():
            for parameter in inner.parameters:
                self._show(parameter)
        self.enter_context(register_module_forward_pre_hook(self._before_module))
        self.enter_context(register_optimizer_step_pre_hook(self._before_step))

    def run(self, closure: Callable[[], Any]) -> Any:
        with _Closure(self):
            return closure()

    def _before_module(self, module: nn.Module, args: Any) -> Any:
        if module not in self._modules:
            if threading.get_ident() != self._thread:
                return None
            self._roots.append(module)
            if isinstance(module, DistributedDataParallel):  # PyTorch has looked its `forward` up already.
                raise Restart
            self._take_in(module)
        if self._wide is not None:
            return None
        for kind in filter(torch.amp.is_autocast_available, {device.type for device in self._devices}):
            torch.set_autocast_enabled(kind, False)  # The user's own block sets it back at its end.
        return map_tensors(autocast.widen, args)

    def _before_step(self, *_: Any) -> None:
        if threading.get_ident() == self._thread:
            raise _does_too_much("steps an optimizer")

    def _take_in(self, root: nn.Module) -> None:
        for module in [each for each in root.modules() if each not in self._modules]:
            self._modules.add(module)
            tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
            if isinstance(module, torch.jit.ScriptModule):
                if any(x.requires_grad or module.training for x in tensors):
                    raise ConfigError(
                        f"diagnose cannot reach into the TorchScript module {show(module.original_name)}. "
                        "Use the module that it was made from."
                    )
                continue
            self._keep(vars(module))
            self._keep(internals.buffers(module))
            for tensor in (*tensors, *(x for x in vars(module).values() if isinstance(x, Tensor))):
                self._show(tensor)
            if call := autocast.call_of(module):
                self.callback(setattr, call, "observers", call.observers)
                call.observers = []
            # No other rank is waited for, so one alone may ask, and each may try other policies.
            if isinstance(module, DistributedDataParallel):
                vars(module)["forward"] = partial(_without_ddp, module)
            elif isinstance(module, nn.SyncBatchNorm):
                vars(module)["forward"] = partial(internals.BatchNorm.forward, module)
        if self._wide is None:
            self.enter_context(autocast.suspended(root))

    def _show(self, tensor: Tensor) -> None:
        if is_sharded(tensor):
            raise ConfigError(
                "diagnose cannot run a model that FSDP2 or DTensor has sharded. Load its checkpoint into one that is "
                "not sharded, and diagnose that."
            )
        if tensor in self.shown or nn.parameter.is_lazy(tensor) or not is_plain(tensor) or not tensor.is_leaf:
            return
        weight = weight_of(tensor) or Weight(tensor)
        if (access := weight.access) and access.lent != _LENT:
            access.refuse_lent("diagnose")
            self.callback(setattr, access, "lent", None)
            access.lent = _LENT
        if weight.is_hidden:
            raise ConfigError("diagnose cannot be used inside the optimizer's own step. Use it between two steps.")
        self._keep_device(tensor.device)
        if tensor.dtype in HALF and (self._wide is None or tensor in self._wide):
            value = weight.value(torch.empty_like(tensor, dtype=torch.float32))
        else:
            value = tensor.detach().clone()  # A forward pass may edit it, as an embedding's `max_norm` does.
        if self._jitter and isinstance(tensor, nn.Parameter) and value.is_floating_point() and value.ndim > 1:
            noise = torch.empty(value.shape, device="cpu").uniform_(-1, 1, generator=self._noise)
            value.addcmul_(value, noise.to(value.device), value=self._jitter)
        weight.show(value, is_master=False)
        self.callback(weight.hide)
        self.shown[tensor] = weight

    def _keep_device(self, device: torch.device) -> None:
        if device not in self._devices:
            self._devices.add(device)
            self.callback(generators([device]))
            if torch.amp.is_autocast_available(device.type):
                self.callback(torch.set_autocast_enabled, device.type, torch.is_autocast_enabled(device.type))

    def _keep(self, attributes: dict[str, Any]) -> None:
        self.callback(_put_back, attributes, dict(attributes))


class _Closure(TorchFunctionMode):
    """Stops a backward pass before it begins, and has each generator of the user's own rewound."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.backward or func is torch.autograd.backward:
            raise _does_too_much("calls backward")
        if generator := (kwargs or {}).get("generator"):
            self._stack.callback(generator.set_state, generator.get_state())
        return func(*args, **(kwargs or {}))


def _scaled(scale: float, loss: Any) -> Any:
    """`opt.scale`, which a gradient penalty needs, with no word to the run."""

    def marked(tensor: Tensor) -> Tensor:
        scaled = autocast.widen(tensor) * scale
        node: Any = scaled.grad_fn
        if node:
            node.metadata[SCALED] = True
        return scaled

    return map_tensors(marked, loss)


def _without_ddp(ddp: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
    if ddp.device_ids:
        args, kwargs = map_tensors(lambda x: x.to(ddp.device), (args, kwargs))
    return ddp.module(*args, **kwargs)


def _put_back(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    for name in attributes.keys() - before.keys():
        del attributes[name]
    attributes.update(before)


def _does_too_much(what: str) -> ConfigError:
    return ConfigError(f"diagnose: the closure {what}. It should only compute the unscaled loss, and return it.")
