"""`apex.fp16_utils`: mixed precision for a model that the script casts itself."""

from typing import Any

import torch
from torch import nn

from mpcore.torch._base import internals
from mpcore.torch.apex._errors import absent
from mpcore.torch.apex._fp16_optimizer import FP16_Optimizer
from mpcore.torch.apex._model import cast_floats

__all__ = ["FP16Model", "FP16_Optimizer", "network_to_half", "to_python_float"]
__getattr__ = absent("apex.fp16_utils")


class FP16Model(nn.Module):
    """Holds `network`, which it converts in place to fp16 but for its affine batch norms, and casts its inputs.

    Unlike apex's, it takes keyword arguments too, and leaves integers such as token ids as they are.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = _halved(network)

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return self.network(*cast_floats(inputs, torch.float16), **cast_floats(options, torch.float16))


def network_to_half(network: nn.Module) -> nn.Module:
    """`network` in fp16 but for its affine batch norms, behind a layer that casts its input."""
    return nn.Sequential(_ToHalf(), _halved(network))


def to_python_float(t: Any) -> Any:
    """The number in `t`, a tensor of one element or a sequence."""
    return t.item() if hasattr(t, "item") else t[0]


def _halved(network: nn.Module) -> nn.Module:
    for module in network.modules():
        if not (isinstance(module, internals.BatchNorm) and module.affine):
            internals.convert_own(module, lambda x: x.half() if x.is_floating_point() else x)
    return network


class _ToHalf(nn.Module):
    def forward(self, input: Any) -> Any:
        return cast_floats(input, torch.float16)
