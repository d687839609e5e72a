"""`apex.normalization`, over PyTorch's own layers."""

from typing import Any

from torch import Tensor, nn

from mpcore.torch.apex._errors import absent

__all__ = ["FusedLayerNorm", "FusedRMSNorm", "MixedFusedLayerNorm", "MixedFusedRMSNorm"]
__getattr__ = absent("apex.normalization")


class FusedLayerNorm(nn.LayerNorm):
    """torch's `LayerNorm` with apex's arguments. `memory_efficient` has no effect."""

    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, elementwise_affine: bool = True, memory_efficient: bool = False
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)


class FusedRMSNorm(nn.RMSNorm):
    """torch's `RMSNorm` with apex's arguments. `memory_efficient` has no effect."""

    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, elementwise_affine: bool = True, memory_efficient: bool = False
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)


class MixedFusedLayerNorm(FusedLayerNorm):
    """Its output has the dtype of its weight, whatever the input's."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.to(self.weight.dtype))


class MixedFusedRMSNorm(FusedRMSNorm):
    """Its output has the dtype of its weight, whatever the input's."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))
