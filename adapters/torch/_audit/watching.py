"""What `audit` and `diagnose` both need to watch a pass, and to run it again."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from mpcore._diagnosis import host_generators
from mpcore.torch._base.modules import walk
from mpcore.torch._base.tensors import map_tensors


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


def follow(
    model: nn.Module, enter: Callable[[str, Any], None], leave: Callable[[str, Any], None]
) -> list[RemovableHandle]:
    """Have each module report its name with its inputs, and then with its outputs."""
    handles = []
    for module, name in {module: name for name, module in reversed(list(walk(model)))}.items():
        if not isinstance(module, torch.jit.ScriptModule):
            handles += [
                module.register_forward_pre_hook(
                    lambda _, *inputs, name=name: enter(name, inputs), prepend=True, with_kwargs=True
                ),
                module.register_forward_hook(lambda _, __, output, name=name: leave(name, output)),
            ]
    return handles


def generators(devices: Iterable[torch.device]) -> Callable[[], None]:
    """A function that puts the global random generators back to where they are now."""
    rewind_host, state = host_generators(), torch.get_rng_state()
    others = {x: torch.get_device_module(x).get_rng_state(x) for x in devices if x.type not in ("cpu", "meta")}

    def rewind() -> None:
        rewind_host()
        torch.set_rng_state(state)
        for device, each in others.items():
            torch.get_device_module(device).set_rng_state(each, device)

    return rewind
