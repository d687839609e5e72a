"""`apex.optimizers`: apex's arguments, groups and arithmetic, on mpcore's kernels."""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from mpcore import _checks
from mpcore._errors import CheckpointError, show
from mpcore.rules._rule import Rule
from mpcore.torch._base.tensors import HALF
from mpcore.torch.apex import _rules
from mpcore.torch.apex._errors import AmpError, absent
from mpcore.torch.apex._fused import FusedOptimizer

__all__ = ["FusedAdagrad", "FusedAdam", "FusedLAMB", "FusedMixedPrecisionLamb", "FusedNovoGrad", "FusedSGD"]
__getattr__ = absent("apex.optimizers")


class FusedAdagrad(FusedOptimizer):
    """Adagrad, with apex's arguments. The weight decay is decoupled under `adagrad_w_mode`.

    Unlike apex's, it keeps fp32 masters and sums for 16-bit parameters, and skips gradients that are not finite.
    """

    step = FusedOptimizer.step  # torch gives each class its own, but only with the first instance.

    def __init__(
        self, params: Iterable[Any], lr: Any = 1e-2, eps: float = 1e-10, weight_decay: float = 0.0,
        set_grad_none: bool = True, adagrad_w_mode: bool = False,
    ) -> None:  # fmt: skip
        _not_negative(**(defaults := {"lr": lr, "eps": eps, "weight_decay": weight_decay}))
        super().__init__(
            _rules.fused_adagrad, params, defaults, set_grad_none=set_grad_none, adagrad_w_mode=adagrad_w_mode
        )


class FusedAdam(FusedOptimizer):
    """Adam, or AdamW under `adam_w_mode`, with apex's arguments.

    16-bit parameters get fp32 masters, whatever `master_weights` says, and `capturable` has no effect.
    """

    step = FusedOptimizer.step

    def __init__(
        self, params: Iterable[Any], lr: Any = 1e-3, bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8, adam_w_mode: bool = True,
        weight_decay: float = 0.0, amsgrad: bool = False, set_grad_none: bool = True, capturable: bool = False,
        master_weights: bool = False,
    ) -> None:  # fmt: skip
        defaults = _adam_defaults(lr, bias_correction, betas, eps, weight_decay, amsgrad)
        super().__init__(_rules.fused_adam, params, defaults, adam_w_mode=adam_w_mode, set_grad_none=set_grad_none)


class FusedLAMB(FusedOptimizer):
    """LAMB, with apex's arguments, on gradients clipped to `max_grad_norm` over all groups. `.grad` stays as it is.

    A group without weight decay has no trust ratio, unless `use_nvlamb` is on.
    """

    step = FusedOptimizer.step

    def __init__(
        self, params: Iterable[Any], lr: Any = 1e-3, bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-6, weight_decay: float = 0.01,
        amsgrad: bool = False, adam_w_mode: bool = True, grad_averaging: bool = True, set_grad_none: bool = True,
        max_grad_norm: float = 1.0, use_nvlamb: bool = False,
    ) -> None:  # fmt: skip
        defaults = _adam_defaults(lr, bias_correction, betas, eps, weight_decay, amsgrad)
        defaults |= _lamb_defaults(grad_averaging, max_grad_norm)
        super().__init__(
            _rules.fused_lamb,
            params,
            defaults,
            adam_w_mode=adam_w_mode,
            set_grad_none=set_grad_none,
            use_nvlamb=use_nvlamb,
        )


class FusedMixedPrecisionLamb(FusedOptimizer):
    """`FusedLAMB` with each group's `lr` and `step` as tensors beside its parameters, with apex's arguments.

    All 16-bit parameters get fp32 masters, whatever `reduced_precision_dtype` says. A group's own `lr` counts, where
    apex overwrote it with the default.
    """

    def __init__(
        self, params: Iterable[Any], lr: Any = 1e-3, step: int = 0, bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-6, weight_decay: float = 0.01,
        amsgrad: bool = False, adam_w_mode: bool = True, grad_averaging: bool = True, max_grad_norm: float = 1.0,
        use_nvlamb: bool = False, reduced_precision_dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        _not_negative(step=step)
        defaults = _adam_defaults(lr, bias_correction, betas, eps, weight_decay, amsgrad)
        defaults |= _lamb_defaults(grad_averaging, max_grad_norm) | {"step": step}
        attributes = {"adam_w_mode": adam_w_mode, "use_nvlamb": use_nvlamb, "set_grad_none": True}
        super().__init__(
            _rules.fused_lamb, params, defaults, reduced_precision_dtype=reduced_precision_dtype, **attributes
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._place_counters(self.param_groups[-1])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            self._place_counters(group)

    def step(self, closure: Callable[[], Any] | None = None, scaler: Any = None, **options: Any) -> Any:
        """`scaler` is apex's `grad_scaler`, and takes that keyword too. A GradScaler would warn of the name."""
        if options.keys() - {"grad_scaler"}:
            raise AmpError(f"step: expected a closure or grad_scaler, found {show(list(options))}.")
        if not (scaler := options.get("grad_scaler", scaler)):
            return super().step(closure)
        with torch.enable_grad():
            loss = closure() if closure else None
        scaler.step(self)
        return loss

    @staticmethod
    def _place_counters(group: dict[str, Any]) -> None:
        device = next((parameter.device for parameter in group["params"]), None)
        group["lr"] = torch.tensor(float(group["lr"]), dtype=torch.float32, device=device)
        group["step"] = torch.tensor([int(group["step"])], dtype=torch.int32, device=device)


class FusedNovoGrad(FusedOptimizer):
    """NovoGrad, with apex's arguments. `norm_type=0`, the largest element, runs without the kernels.

    Each parameter's running norm is `grad_norm` in its own state, so a parameter may lack a gradient in some steps.
    apex listed the norms in a group's `exp_avg_sq`, and its state dicts load.
    """

    step = FusedOptimizer.step

    def __init__(
        self, params: Iterable[Any], lr: Any = 1e-3, bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8, weight_decay: float = 0.0,
        amsgrad: bool = False, reg_inside_moment: bool = False, grad_averaging: bool = True, norm_type: int = 2,
        init_zero: bool = False, set_grad_none: bool = True,
    ) -> None:  # fmt: skip
        defaults = _adam_defaults(lr, bias_correction, betas, eps, weight_decay, amsgrad)
        defaults |= {"grad_averaging": grad_averaging, "norm_type": norm_type, "init_zero": init_zero}
        super().__init__(
            _rules.fused_novograd, params, defaults, reg_inside_moment=reg_inside_moment, set_grad_none=set_grad_none
        )
        for group in self.param_groups:
            self.rule(group)

    def rule(self, group: Mapping[str, Any]) -> Rule:
        if (kind := group.get("norm_type", 2)) not in (0, 2):
            raise AmpError(f"norm_type: expected 2, or 0 for the largest element, found {show(kind)}.")
        return super().rule({**group, "grad_norm": 0.0, "peak": None if kind else 0.0})

    def obstacle(self) -> str | None:
        return (
            None if all(group["norm_type"] for group in self.param_groups) else "there are no kernels for norm_type=0"
        )

    def _translated(self, state_dict: Mapping[str, Any]) -> dict[str, Any]:
        """apex kept a row of norms for what was 16 bits wide in its run, as the moments show, and one for the rest."""
        state, groups = dict(state_dict["state"]), [dict(group) for group in state_dict["param_groups"]]
        for group in groups:
            if (rows := group.pop("exp_avg_sq", None)) is not None:
                stepped = [k for k in group["params"] if state.get(k)]
                narrow = [k for k in stepped if state[k]["exp_avg"].dtype in HALF] if all(map(len, rows)) else []
                wide = [k for k in stepped if k not in narrow]
                expected, found = [len(x) for x in (narrow, wide) if x], [len(row) for row in rows if len(row)]
                if expected != found:
                    raise CheckpointError(f"exp_avg_sq: expected rows of {expected} norms in a group, found {found}.")
                for k, norm in zip(narrow + wide, chain(*rows), strict=True):
                    state[k] = state[k] | {"grad_norm": norm.clone()}
        return {**state_dict, "state": state, "param_groups": groups}

    def _update(self, rule: Rule, parameter: Tensor, gradient: Tensor) -> None:
        if rule.options["peak"] is not None and gradient.numel():
            rule = Rule(rule.definition, {**rule.options, "peak": gradient.abs().max()})
        super()._update(rule, parameter, gradient)


class FusedSGD(FusedOptimizer):
    """torch's SGD, with apex's arguments. `materialize_master_grads` has no effect."""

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


def _lamb_defaults(grad_averaging: bool, max_grad_norm: float) -> dict[str, Any]:
    _checks.clip_norm(max_grad_norm or None)
    return {"grad_averaging": grad_averaging, "max_grad_norm": max_grad_norm}


def _not_negative(**options: Any) -> None:
    for name, value in options.items():
        if value is not None and not hasattr(value, "shape"):
            _checks.real(name, value, "a number that is not negative", lambda x: x >= 0)
