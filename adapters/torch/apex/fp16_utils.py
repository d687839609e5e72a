"""`apex.fp16_utils`: the tools for mixed precision by hand."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mpcore._loss_scale import LossScale, checked_scale
from mpcore._scaler import advance, start
from mpcore.torch.apex._apex_c import flatten, unflatten
from mpcore.torch.apex._errors import absent
from mpcore.torch.apex._fp16_optimizer import FP16_Optimizer
from mpcore.torch.apex._model import cast_floats
from mpcore.torch.apex._unscale import are_finite

__all__ = [
    "BN_convert_float", "DynamicLossScaler", "FP16Model", "FP16_Optimizer", "LossScaler", "clip_grad_norm",
    "convert_module", "convert_network", "master_params_to_model_params", "model_grads_to_master_grads",
    "network_to_half", "prep_param_lists", "to_python_float", "tofp16",
]  # fmt: skip
__getattr__ = absent("apex.fp16_utils")

clip_grad_norm = nn.utils.clip_grad_norm_


class tofp16(nn.Module):
    def forward(self, input: Any) -> Any:
        return cast_floats(input, torch.float16)


class FP16Model(nn.Module):
    """`network` in fp16 but for its batch norms, with its floating inputs cast."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = convert_network(network, torch.float16)

    def forward(self, *inputs: Any) -> Any:
        return self.network(*cast_floats(inputs, torch.float16))


def network_to_half(network: nn.Module) -> nn.Module:
    return nn.Sequential(tofp16(), convert_network(network, torch.float16))


def BN_convert_float(module: nn.Module) -> nn.Module:
    for each in filter(_is_affine_batch_norm, module.modules()):
        each.float()
    return module


def convert_module(module: nn.Module, dtype: torch.dtype) -> None:
    """Cast the module's own parameters and buffers, and not its children's."""
    module._apply(lambda x: x.to(dtype) if x.is_floating_point() else x, recurse=False)


def convert_network(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    for module in network.modules():
        if not _is_affine_batch_norm(module):
            convert_module(module, dtype)
    return network


def prep_param_lists(model: nn.Module, flat_master: bool = False) -> tuple[list[Tensor], list[Tensor]]:
    """The trainable parameters, and fp32 copies of them: one each, or one for all."""
    parameters: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
    copies = [parameter.detach().to(torch.float32, copy=True) for parameter in parameters]
    masters: list[Tensor] = [nn.Parameter(each) for each in ([flatten(copies)] if flat_master else copies)]
    if flat_master:
        masters[0].grad = torch.zeros_like(masters[0])
    return parameters, masters


def model_grads_to_master_grads(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    gradients = [None if p.grad is None else p.grad.detach().to(torch.float32, copy=True) for p in model_params]
    if flat_master:
        pairs = zip(model_params, gradients, strict=True)
        gradients = [flatten([torch.zeros_like(p, dtype=torch.float32) if g is None else g for p, g in pairs])]
    for master, gradient in zip(master_params, gradients, strict=True):
        master.grad = gradient


def master_params_to_model_params(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    values = unflatten(master_params[0].detach(), model_params) if flat_master else master_params
    for parameter, value in zip(model_params, values, strict=True):
        parameter.data.copy_(value.detach())


def to_python_float(t: Any) -> Any:
    return t.item() if hasattr(t, "item") else t[0]


class LossScaler:
    """A static scale."""

    def __init__(self, scale: float = 1) -> None:
        self.cur_scale = checked_scale("scale", scale)

    @property
    def loss_scale(self) -> float:
        return self.cur_scale

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        return False

    def update_scale(self, overflow: bool) -> None:
        """The scale stays."""

    def scale_gradient(self, module: nn.Module, grad_in: Sequence[Tensor], grad_out: Any) -> tuple[Tensor, ...]:
        return tuple(self.loss_scale * gradient for gradient in grad_in)

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        (loss.float() * self.loss_scale).backward(retain_graph=retain_graph)


class DynamicLossScaler(LossScaler):
    def __init__(self, init_scale: float = 2.0**32, scale_factor: float = 2.0, scale_window: int = 1000) -> None:
        super().__init__(init_scale)
        self.scale_factor, self.scale_window = scale_factor, scale_window
        self.cur_iter, self.last_overflow_iter = 0, -1

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        return not are_finite([parameter.grad for parameter in params])

    def update_scale(self, overflow: bool) -> None:
        factors = {"growth_factor": self.scale_factor, "backoff_factor": 1 / self.scale_factor}
        settings = LossScale.like("apex.fp16_utils", growth_interval=self.scale_window, **factors)
        clean = (self.cur_iter - self.last_overflow_iter - 1) % self.scale_window
        self.cur_scale = advance(
            settings, start(settings)._replace(scale=self.cur_scale, clean=clean), not overflow
        ).scale
        self.last_overflow_iter = self.cur_iter if overflow else self.last_overflow_iter
        self.cur_iter += 1


def _is_affine_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm) and module.affine
