"""NVIDIA's apex, as it was while it had `amp`, on mpcore's optimizer."""

from mpcore.torch.apex import amp, fp16_utils, multi_tensor_apply, normalization, optimizers, parallel
from mpcore.torch.apex._errors import absent as _absent
from mpcore.torch.apex._install import install

__all__ = ["amp", "fp16_utils", "install", "multi_tensor_apply", "normalization", "optimizers", "parallel"]
__getattr__ = _absent("apex")
