"""One parameter's fp32 master, and the rule that the weight wins over it."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from mpcore.torch._gradient import Gradient
from mpcore.torch._modules import walk
from mpcore.torch._tensors import HALF, blocks, is_plain, laid_out_as, rounds_to


class Flag:
    """Raised for an optimizer when one of its weights needs a look, so that a step need not ask each."""

    raised = True


class Weight:
    """A parameter in training. All the optimizers that hold the parameter share this one object.

    Loads only leave candidates here. They are weighed against the parameter when its value is next needed,
    so the order of wrapping and loading cannot matter.
    """

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.gradient = Gradient(parameter)
        self.master: nn.Parameter | None = None  # Only a 16-bit parameter has one.
        self._memory: Tensor  # The master's, which the fused path holds the address of.
        self._dtype = parameter.dtype  # What the master was last rounded to.
        self.came_half = parameter.dtype in HALF
        self.offered: Tensor | None = None  # The fp32 values that the model last loaded.
        self.carried: tuple[Tensor, torch.dtype] | None = None  # A master from a run in another dtype.
        self.flags: set[Flag] = set()  # One for each optimizer.

    @property
    def pending(self) -> bool:
        return self.offered is not None or self.carried is not None

    @property
    def wide(self) -> Tensor:
        """The tensor that an update works on."""
        return self.parameter if self.master is None else self.master

    def value(self, out: Tensor | None = None) -> Tensor:
        """The value that the next step would start from, in `out` or in a new tensor."""
        weight = self.parameter.detach()
        if out is None:
            dtype = torch.float32 if weight.dtype in HALF else weight.dtype
            out = torch.empty(weight.shape, dtype=dtype, device=weight.device)
        candidates = [self.master, self.offered, self.carried and self.carried[0]]
        known = [x.detach() if x is not None and x.shape == weight.shape else weight for x in candidates]
        for result, now, *others in blocks(out, weight, *known):
            master, offered, carried = (x.to(now.device) for x in others)
            if self.offered is not None:  # A value that is only the rounded master, upcast, adds nothing.
                informs = rounds_to(offered, now) & (offered != master.to(now.dtype))
                master = torch.where(informs, offered, master)
            best = now if self.master is None else torch.where(rounds_to(master, now), master, now)
            if self.carried is not None:
                best = torch.where(rounds_to(carried.to(self.carried[1]), now), carried, best)
            result.copy_(best)
        return out

    def settle(self) -> None:
        """Decide the master for good."""
        if self.master is not None or self.pending:
            self.value(self.wide.data)
            if self.carried is not None and self.master is not None:
                self.parameter.data.copy_(self.master.data)
            self.offered = self.carried = None

    def round(self) -> None:
        """Give the parameter the master's new value."""
        if self.master is not None:
            self.parameter.detach().copy_(self.master.detach())

    def reclaim(self) -> None:
        """Bring the master back to its own memory, if an optimizer assigned to its `.data`."""
        if self.master is not None and self.master.data_ptr() != self._memory.data_ptr():
            self.master.data = self._memory.copy_(self.master.data)

    def follow(self, *, trained: bool = False) -> None:
        """Catch up with a parameter that was moved, cast, resized or unfrozen, or that a saved run had `trained`."""
        parameter, master = self.parameter.detach(), self.master
        self.gradient.watch()
        if parameter.dtype not in HALF:
            if master is not None:  # Such as after `model.float()`.
                self.carried, self.master, self.offered = (master.data, self._dtype), None, None
                del self._memory
                self._raise_flags()
        elif master is not None and master.shape == parameter.shape:
            master.data = self._memory = laid_out_as(parameter, master.data, torch.float32)
            if parameter.dtype is not self._dtype:
                self.carried, self._dtype = (master.data.clone(), self._dtype), parameter.dtype
                self._raise_flags()
        elif trained or master is not None or self.parameter.requires_grad or self.parameter.grad is not None:
            self._keep(parameter.float())

    def convert(self, dtype: torch.dtype) -> None:
        """Change the parameter's dtype in place, losing no bit of its fp32 value."""
        parameter = self.parameter
        if parameter.dtype is not dtype:
            self.follow()
            self.settle()
            value, grad, self.master = self.wide.data, parameter.grad, None
            parameter.grad = None
            parameter.data = value.to(dtype)
            parameter.grad = None if grad is None else grad.to(dtype)
            if dtype in HALF:
                self._keep(value.float())

    def restore(self, master: Tensor, dtype: torch.dtype, *, keep_own: bool = False) -> None:
        """Take a saved master, whose run had `dtype` weights. With `keep_own`, the present one is offered."""
        if self.master is not None:
            if keep_own:
                self.offered = self.master.detach().clone()
            self.master.detach().copy_(master)  # In place: the fused path holds its address.
        same = dtype is self.parameter.dtype
        self.carried = None if same else (master.to(self.parameter.device, torch.float32, copy=True), dtype)
        self._raise_flags()

    def assign(self, value: Tensor) -> None:
        """Set both the parameter and its master."""
        self.parameter.detach().copy_(value)
        self.follow()
        self.offered = self.carried = None
        if self.master is not None:
            self.master.data.copy_(value)
            self.round()

    def offer(self, value: Tensor | None) -> None:
        self.offered = value
        self._raise_flags()

    def _raise_flags(self) -> None:
        for flag in self.flags:
            flag.raised = True

    def _keep(self, master: Tensor) -> None:
        self.master, self._memory, self._dtype = nn.Parameter(master), master, self.parameter.dtype
        self.offered = self.carried = None


class _Listener:
    """A hook on a module, which shows its parameters' masters the fp32 values that it loads."""

    def __init__(self) -> None:
        self.weights: weakref.WeakValueDictionary[int, Weight] = weakref.WeakValueDictionary()

    def __call__(self, module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        for name, parameter in module.named_parameters(recurse=False):
            weight, value = self.weights.get(id(parameter)), state_dict.get(prefix + name)
            if weight and weight.master is not None and isinstance(value, Tensor) and value.shape == parameter.shape:
                wide = value.dtype in (torch.float32, torch.float64) and is_plain(value)
                weight.offer(value.detach().to(parameter.device, torch.float32, copy=True) if wide else None)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Listener, ()  # A copy of the model has no masters.


def weights_of(model: nn.Module) -> dict[Tensor, Weight]:
    """The model's parameters that some live wrapped optimizer holds."""
    listeners = filter(None, (_listener(module) for _, module in walk(model)))
    return {weight.parameter: weight for listener in listeners for weight in listener.weights.values()}


def announce(model: nn.Module, weights: dict[Tensor, Weight]) -> None:
    """Let the model's loads, and `weights_of`, find `weights`."""
    for _, module in walk(model):
        own = {id(p): weights[p] for p in module.parameters(recurse=False) if p in weights}
        if own and not isinstance(module, torch.jit.ScriptModule):
            if not (listener := _listener(module)):
                module.register_load_state_dict_pre_hook(listener := _Listener())
            listener.weights.update(own)


def _listener(module: nn.Module) -> _Listener | None:
    hooks = (getattr(hook, "hook", None) for hook in getattr(module, "_load_state_dict_pre_hooks", {}).values())
    return next((hook for hook in hooks if isinstance(hook, _Listener)), None)
