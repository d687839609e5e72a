"""The two hooks that each module has in an old pickle. The model's first call turns them into stand-ins."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from mpcore.torch._base import internals
from mpcore.torch._base.tensors import HALF, map_tensors
from mpcore.torch._model import autocast


@dataclass(frozen=True)
class Hooks:
    dtype: torch.dtype
    whole: bool
    fp32: bool
    inputs: Any

    @internals.never_compile
    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Runs in the first call alone, which is past the stand-in already and so is autocast here."""
        rounded = any(parameter.dtype in HALF for parameter in module.parameters())
        is_apex = hasattr(vars(module).get("forward"), "remove_casts")  # Which casts its outputs by itself.
        for each in module.modules():
            if old := remove(each):
                widens: Any = "never" if is_apex else "always" if old.whole else "outermost"
                autocast.set_mode(each, autocast.Mode(old.dtype, widens, old.fp32, old.inputs, rounded))

        def leave(module: nn.Module, args: Any, output: Any) -> Any:
            call.close()
            return output if is_apex else map_tensors(autocast.widen, output, autocast.is_cache)

        call = ExitStack()
        call.enter_context(torch.autocast(autocast.device_of(module, args, kwargs), self.dtype, not self.fp32))
        call.enter_context(module.register_forward_hook(leave, always_call=True))
        return map_tensors(autocast.widen, (args, kwargs)) if self.fp32 else None

    leave = enter  # Pickles name it, and `enter` removes it before it can run.


def remove(module: nn.Module) -> Hooks | None:
    """Returns the old hooks that the module had, if any."""
    found = None
    for hooks, flags in internals.forward_hooks(module):
        for key, hook in list(hooks.items()):
            if isinstance(owner := getattr(hook, "__self__", None), Hooks):
                del hooks[key], flags[key]
                found = owner
    return found
