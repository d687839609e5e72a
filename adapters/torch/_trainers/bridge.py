"""Wrapped optimizers as a trainer drives them: it scales a loss and clips without naming an optimizer."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mpcore import _checks
from mpcore._errors import ConfigError, show, warn
from mpcore._policy import Policy, as_policy, scale_settings
from mpcore.torch._base.shards import local
from mpcore.torch._base.tensors import DTYPES, HALF
from mpcore.torch._optimizer import MixedOptimizer, engine_of
from mpcore.torch._step import clipping
from mpcore.torch._step.engine import Engine
from mpcore.torch._weights.weight import Weight
from mpcore.torch._wrap import wrap

_STEP_IN_BACKWARD = ("Lomo", "AdaLomo", "LayerWiseDummyOptimizer")


class TrainerBridge:
    def __init__(self, precision: Any, fused: bool | None, average: float | None = None) -> None:
        self.policy, self.fused = as_policy(precision), None if fused is None else _checks.flag("fused", fused)
        self.average = _checks.decay(average)
        self.optimizers: list[MixedOptimizer] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainerBridge, (self.policy, self.fused, self.average)  # A spawned process makes its own optimizers.

    def overrule(self, dtype: str | None) -> None:
        """Take the place of the trainer's own mixed precision, which is `dtype` or off."""
        if dtype not in (None, self.policy.dtype):
            warn(f"The trainer was set to {dtype}, and will run in {self.policy.dtype}. Drop its own precision flag.")

    def wrap(self, model: nn.Module, optimizer: Optimizer, policy: Policy | None = None) -> MixedOptimizer:
        """`optimizer`, wrapped unless it already is."""
        if (name := type(optimizer).__name__) in _STEP_IN_BACKWARD:
            raise ConfigError(f"{name} steps inside the backward pass, where nothing can be skipped. Use another.")
        if not isinstance(optimizer, MixedOptimizer):
            return wrap(model, optimizer, precision=policy or self.policy, average=self.average, fused=self.fused)
        own = engine_of(optimizer).policy
        if (own.dtype, scale_settings(own)) != (self.policy.dtype, scale_settings(self.policy)):
            raise ConfigError(
                f"The optimizer was wrapped for {show(own, 300)}, and the trainer for {show(self.policy, 300)}. "
                "Give both the same precision, or pass a plain optimizer."
            )
        if self.average not in (None, decay := engine_of(optimizer).decay):
            raise ConfigError(
                f"The optimizer was wrapped with average={decay}, and the trainer with average={self.average}. "
                "Give both the same, or pass a plain optimizer."
            )
        return optimizer

    def autocast(self, device: torch.device) -> torch.autocast:
        dtype = DTYPES[self.policy.dtype]
        is_in_as_fp32 = any(engine_of(each).access.lent in ("masters", "averages") for each in self.optimizers)
        return torch.autocast(device.type, dtype, enabled=dtype is not torch.float32 and not is_in_as_fp32)

    def scale(self, loss: Tensor) -> Tensor:
        """`loss` times the one scale that all the optimizers then expect."""
        if not self.optimizers:
            return loss
        first, *others = map(engine_of, self.optimizers)
        if others:
            _share_scale([first, *others])
        scaled: Tensor = first.scale(loss, also_for=others)
        return scaled

    def metrics(self) -> dict[str, float]:
        """What goes into the trainer's log."""
        stats = [optimizer.stats for optimizer in self.optimizers]
        if not stats:
            return {}
        return {"loss_scale": min(each.scale for each in stats), "skipped_steps": sum(each.skips for each in stats)}

    def clip_norm(self, parameters: Tensor | Iterable[Tensor], max_norm: float, order: float = 2) -> Tensor:
        """As `clip_grad_norm_`, on the unscaled gradients."""
        chosen = _as_set(parameters)
        engines = self._holding(chosen)
        # A GPU keeps a launch for each limit. That suits one that was typed, and not one that adapts.
        is_typed = isinstance(max_norm, int | float) and max_norm > 0 and round(max_norm, 4) == max_norm
        if is_typed and float(order) == 2 and len(engines) == 1 and engines[0].clip_norm is None:
            trained = [parameter for parameter in engines[0].parameters if parameter.requires_grad]
            if chosen.issuperset(trained) and any(parameter.dtype in HALF for parameter in trained):
                return engines[0].clip_in_step(float(max_norm))
        return clipping.clip(_gradients(engines, chosen), max_norm, float(order))

    def clip_value(self, parameters: Tensor | Iterable[Tensor], limit: float) -> None:
        """As `clip_grad_value_`, on the unscaled gradients."""
        chosen = _as_set(parameters)
        for gradient in _gradients(self._holding(chosen), chosen):
            local(gradient).clamp_(-float(limit), float(limit))

    def _holding(self, chosen: set[Tensor]) -> list[Engine]:
        engines = list(map(engine_of, self.optimizers))
        for engine in engines:
            engine.sync()
            engine.clip_now()
        return [engine for engine in engines if not chosen.isdisjoint(engine.parameters)]


def _gradients(engines: Sequence[Engine], chosen: set[Tensor]) -> list[Tensor]:
    found: list[Tensor] = []
    for engine in engines:
        wanted = {name for name, parameter in zip(engine.names, engine.parameters, strict=True) if parameter in chosen}
        found += (gradient for name, gradient in engine.gradients().items() if name in wanted)
    return found


@torch.no_grad()
def _share_scale(engines: Sequence[Engine]) -> None:
    """Each step moves its own optimizer's scale. Before a backward pass, the others follow."""
    states = [engine.progress.scaler for engine in engines]
    scale = (min if any(state.streak for state in states) else max)(state.scale for state in states)
    factors: dict[Weight, float] = {}
    for engine, own in zip(engines, states, strict=True):
        if own.scale != scale:
            engine.clip_now()
            engine.set_scale(scale)
            factors |= {weight: scale / own.scale for inner in engine.inners for weight in inner.weights}
    for weight, factor in factors.items():  # One may be half way through its micro-batches, or already clipped.
        grad = weight.parameter.grad
        if grad is not None and grad.dtype in HALF and (edited := weight.accumulator.scaled()) is not None:
            grad.copy_(edited * factor)


def _as_set(parameters: Tensor | Iterable[Tensor]) -> set[Tensor]:
    return {parameters} if isinstance(parameters, Tensor) else set(parameters)
