"""What apex's optimizers share: rules with apex's groups, which run on the kernels with or without amp."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from mpcore._errors import CheckpointError, listing
from mpcore._scaler import Clip
from mpcore._signals import signals_held
from mpcore.dialects.torch_optimizers import Dialect
from mpcore.rules._rule import Definition, Rule
from mpcore.torch._base import internals
from mpcore.torch._base.tensors import widened
from mpcore.torch._model.casting import Casting
from mpcore.torch._state import native
from mpcore.torch._step.rule_optimizer import RuleOptimizer
from mpcore.torch._step.updater import Gradients
from mpcore.torch._weights.weight import Weight, tracked, weight_of
from mpcore.torch.apex._errors import AmpError
from mpcore.torch.apex._stepper import AmpStepper, overlaid, without_model


class FusedOptimizer(RuleOptimizer):
    _is_in_engine = False  # An engine is stepping, and has no kernels for this step.
    _stepper: "FusedStepper | None" = None  # For steps without amp.
    set_grad_none: bool

    def __init__(
        self, definition: Definition, params: Iterable[Any], defaults: dict[str, Any], **attributes: Any
    ) -> None:
        """`attributes` are the options that apex keeps outside the groups."""
        self.definition, self._attributes = definition, tuple(attributes)
        vars(self).update(attributes)
        Optimizer.__init__(self, params, defaults)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Has a GradScaler leave the unscaling to `step`, since it refuses fp16 gradients."""
        return is_fused(self) and any(p.dtype is torch.float16 for group in self.param_groups for p in group["params"])

    def rule(self, group: Mapping[str, Any]) -> Rule:
        known: dict[str, Any] = vars(self) | self.defaults | dict(group) | {"count": int(group.get("step", 0)) + 1}
        if "betas" in known:
            known["beta1"], known["beta2"] = known["betas"]
        known["momentum"] = known.get("momentum") or None
        options = {key: known[key] for key in self.definition.defaults}
        return Rule(self.definition, options | {key: bool(options[key]) for key in _SWITCHES & options.keys()})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        Optimizer.add_param_group(self, param_group)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if self._is_in_engine:
            return self._step_eagerly()
        with torch.enable_grad():
            loss = closure() if closure else None
        if vars(self).get("found_inf", False):  # A GradScaler sets it, and `grad_scale`.
            return loss
        gradients = None
        if (scale := vars(self).get("grad_scale")) is not None:
            given = (parameter.grad for group in self.param_groups for parameter in group["params"])
            gradients = [None if grad is None else widened(grad) / scale.to(grad.device) for grad in given]
        # Hooks, and whatever wraps or overrides this method, have had their call.
        step = functools.wraps(type(self).step)(lambda: self._step_eagerly())
        vars(step)[internals.SCHEDULED] = True  # Which says that it changes no result.
        with signals_held(), overlaid(self, {"step": step} | {name: {} for name in internals.STEP_HOOKS}):
            self._own_stepper().run(gradients)
        return loss

    def _own_stepper(self) -> "FusedStepper":
        """If another engine is showing its masters in the parameters, this one takes them for plain fp32 weights."""
        weights = (weight_of(parameter) for group in self.param_groups for parameter in group["params"])
        is_nested = any(weight.is_hidden for weight in weights if weight)
        if not self._stepper or (is_nested and self._stepper.engine.weight_for is tracked):
            stepper = FusedStepper(casting := without_model(self), self)
            stepper.engine.weight_for = functools.cache(Weight) if is_nested else tracked
            self._stepper = stepper.start(casting)
        return self._stepper

    def _step_eagerly(self) -> None:
        with torch.no_grad():
            for group in self.param_groups:
                rule = self.rule(group)
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._update(rule, parameter, parameter.grad)

    def _translated(self, state_dict: Mapping[str, Any]) -> dict[str, Any]:
        """apex's state dict in this optimizer's layout. It must come before anything casts the state."""
        return dict(state_dict)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what apex's optimizer saved, and what torch's Adam, AdamW, Adagrad or SGD did."""
        expected = self.defaults.keys() & _KINDS
        for found in (group.keys() & _KINDS for group in state_dict["param_groups"]):
            lacking, foreign = expected - found, (found & {"norm_type"} if expected else found) - expected
            if lacking or foreign:
                difference = f"lack {listing(sorted(lacking))}" if lacking else f"have {listing(sorted(foreign))}"
                raise CheckpointError(
                    f"Expected the state dict of a {type(self).__name__}, found one whose groups {difference}."
                )
        super().load_state_dict(self._translated(state_dict))
        for group in self.param_groups:
            group.update(self.defaults | group)
            states = [self.state[parameter] for parameter in group["params"] if self.state.get(parameter)]
            if "betas" in group and "step" not in group:
                group["step"] = int(max((state.get("step", 0) for state in states), default=0))
            for state in states:
                if state.get("momentum_buffer", True) is None:
                    del state["momentum_buffer"]
                else:
                    state.setdefault("step", torch.tensor(float(group.get("step", 1))))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in ("_attributes", *self._attributes)}


_KINDS = {"betas", "momentum", "norm_type"}  # The keys of a group that tell one optimizer from another.
_SWITCHES = {
    "adagrad_w_mode", "adam_w_mode", "bias_correction", "grad_averaging", "init_zero", "nesterov",
    "reg_inside_moment", "use_nvlamb", "wd_after_momentum",
}  # fmt: skip


def is_fused(optimizer: Optimizer) -> bool:
    """A subclass may have a step of its own."""
    return FusedOptimizer in type(optimizer).__bases__


@dataclass(frozen=True, kw_only=True)
class _Dialect(Dialect):
    optimizer: FusedOptimizer

    def rule(self, group: Mapping[str, Any]) -> Rule:
        return self.optimizer.rule(group)

    def lacks(self, group: Mapping[str, Any]) -> list[str]:
        return []  # The optimizer's own loader decides.


class FusedStepper(AmpStepper):
    def __init__(self, casting: Casting, optimizer: Any) -> None:
        definition, keys = optimizer.definition, tuple(optimizer.defaults)
        slots, carried = ({key: key for key in each} for each in (definition.slots, definition.carried))
        dialect = _Dialect(definition, keys, slots=slots, carried=carried, optimizer=optimizer)
        super().__init__(casting, optimizer, dialect=dialect)

    def load(self, saved: Mapping[str, Any]) -> None:
        optimizer: Any = self.inner.optimizer
        super().load(optimizer._translated(saved) if native.is_standard(saved) else saved)

    def run(
        self, gradients: Gradients | None = None, checked: bool = False, clip: Clip | None = None, /, **options: Any
    ) -> Any:
        optimizer = self.inner.optimizer
        present = [parameter.grad for parameter in self.inner.listed()] if gradients is None else gradients
        if any(gradient is not None and gradient.is_sparse for gradient in present):
            raise AmpError(f"{self.inner.name} does not take sparse gradients. Use torch.optim.SparseAdam or SGD.")
        limit = optimizer.defaults.get("max_grad_norm")
        clip = Clip(float(limit), eps=0.0) if limit and limit < float("inf") else None
        with overlaid(optimizer, {"_is_in_engine": True}):
            super().run(gradients, checked, clip, **options)
        if "betas" in optimizer.defaults and ((checked and not clip) or not self.skipped()):
            for group in optimizer.param_groups:
                group["step"] = group.get("step", 0) + 1
