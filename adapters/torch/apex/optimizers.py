"""`apex.optimizers`: apex's arguments, groups and arithmetic, on mpcore's kernels."""

from collections.abc import Iterable
from typing import Any

from mpcore import _checks
from mpcore.torch.apex import _rules
from mpcore.torch.apex._errors import AmpError, absent
from mpcore.torch.apex._fused import FusedOptimizer

__all__ = ["FusedAdam", "FusedLAMB", "FusedSGD"]
__getattr__ = absent("apex.optimizers")


class FusedAdam(FusedOptimizer):
    """Adam, or AdamW under `adam_w_mode`. 16-bit parameters get fp32 masters, whatever `master_weights` says."""

    step = FusedOptimizer.step  # torch gives each class its own, but only with the first instance.

    def __init__(
        self, params: Iterable[Any], lr: Any = 1e-3, bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8, adam_w_mode: bool = True,
        weight_decay: float = 0.0, amsgrad: bool = False, set_grad_none: bool = True, capturable: bool = False,
        master_weights: bool = False,
    ) -> None:  # fmt: skip
        defaults = _adam_defaults(lr, bias_correction, betas, eps, weight_decay, amsgrad)
        super().__init__(_rules.fused_adam, params, defaults, adam_w_mode=adam_w_mode, set_grad_none=set_grad_none)


class FusedLAMB(FusedOptimizer):
    """LAMB, on gradients clipped to `max_grad_norm` over all groups.

    A group without weight decay has no trust ratio, unless `use_nvlamb` is on.
    """

    step = FusedOptimizer.step

    def __init__(
        self, params: Iterable[Any], lr: Any = 1e-3, bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-6, weight_decay: float = 0.01,
        amsgrad: bool = False, adam_w_mode: bool = True, grad_averaging: bool = True, set_grad_none: bool = True,
        max_grad_norm: float = 1.0, use_nvlamb: bool = False,
    ) -> None:  # fmt: skip
        _checks.clip_norm(max_grad_norm or None)
        defaults = _adam_defaults(lr, bias_correction, betas, eps, weight_decay, amsgrad)
        defaults |= {"grad_averaging": grad_averaging, "max_grad_norm": max_grad_norm}
        super().__init__(
            _rules.fused_lamb,
            params,
            defaults,
            adam_w_mode=adam_w_mode,
            set_grad_none=set_grad_none,
            use_nvlamb=use_nvlamb,
        )


class FusedSGD(FusedOptimizer):
    """torch's SGD, with the weight decay optionally after the momentum."""

    step = FusedOptimizer.step

    def __init__(
        self, params: Iterable[Any], lr: Any = None, momentum: float = 0, dampening: float = 0,
        weight_decay: float = 0, nesterov: bool = False, wd_after_momentum: bool = False,
        materialize_master_grads: bool = True, set_grad_none: bool = False,
    ) -> None:  # fmt: skip
        _not_negative(lr=lr, momentum=momentum, weight_decay=weight_decay)
        if nesterov and (momentum <= 0 or dampening):
            raise AmpError("nesterov=True needs a momentum, and no dampening.")
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        defaults["nesterov"] = nesterov
        super().__init__(
            _rules.fused_sgd, params, defaults, wd_after_momentum=wd_after_momentum, set_grad_none=set_grad_none
        )
        if any(group["lr"] is None for group in self.param_groups):
            raise AmpError("FusedSGD has no default learning rate. Pass lr, or put one in every group.")


def _adam_defaults(
    lr: Any, bias_correction: bool, betas: tuple[float, float], eps: float, weight_decay: float, amsgrad: bool
) -> dict[str, Any]:
    if amsgrad:
        raise AmpError("apex's optimizers have no AMSGrad. Use torch.optim.Adam(amsgrad=True), which amp fuses.")
    _not_negative(lr=lr, eps=eps, weight_decay=weight_decay)
    for beta in betas:
        _checks.real("betas", beta, "numbers from 0 to below 1", lambda x: 0 <= x < 1)
    return {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps, "weight_decay": weight_decay}


def _not_negative(**options: Any) -> None:
    for name, value in options.items():
        if value is not None and not hasattr(value, "shape"):
            _checks.real(name, value, "a number that is not negative", lambda x: x >= 0)
