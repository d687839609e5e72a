"""`apex.fp16_utils`: mixed precision for a model that the script casts itself."""

from typing import Any

import torch
from torch import nn

from mpcore.torch._base import internals
from mpcore.torch.apex._errors import absent
from mpcore.torch.apex._fp16_optimizer import FP16_Optimizer
from mpcore.torch.apex._model import cast_floats

__all__ = ["FP16_Optimizer", "network_to_half", "to_python_float"]
__getattr__ = absent("apex.fp16_utils")


def network_to_half(network: nn.Module) -> nn.Module:
    """`network` in fp16 but for its affine batch norms, behind a layer that casts its input."""
    for module in network.modules():
        if not (isinstance(module, internals.BatchNorm) and module.affine):
            internals.convert_own(module, lambda x: x.half() if x.is_floating_point() else x)
    return nn.Sequential(_ToHalf(), network)


def to_python_float(t: Any) -> Any:
    return t.item() if hasattr(t, "item") else t[0]


class _ToHalf(nn.Module):
    def forward(self, input: Any) -> Any:
        return cast_floats(input, torch.float16)
