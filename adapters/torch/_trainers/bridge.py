"""Wrapped optimizers as a trainer drives them: it scales a loss and clips without naming an optimizer."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.optim import Optimizer

from mpcore import _checks
from mpcore._errors import ConfigError, show, warn
from mpcore._policy import Policy, as_policy, scale_settings
from mpcore._scaler import Clip
from mpcore.torch._base.shards import Totals, local, ranks_of
from mpcore.torch._base.tensors import DTYPES, HALF, widened
from mpcore.torch._optimizer import MixedOptimizer
from mpcore.torch._step.scaler import CLIP_EPS
from mpcore.torch._weights.weight import Weight
from mpcore.torch._wrap import wrap

_STEP_IN_BACKWARD = ("Lomo", "AdaLomo", "LayerWiseDummyOptimizer")


class TrainerBridge:
    def __init__(self, precision: Any, fused: bool | None) -> None:
        self.policy, self.fused = as_policy(precision), None if fused is None else _checks.flag("fused", fused)
        self.optimizers: list[MixedOptimizer] = []
        self._deferred: MixedOptimizer | None = None  # The one whose coming step is to clip.

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainerBridge, (self.policy, self.fused)  # For a spawned process, which makes its own optimizers.

    def overrule(self, dtype: str | None) -> None:
        """Take the place of the trainer's own mixed precision, which is `dtype` or off."""
        if dtype not in (None, self.policy.dtype):
            warn(f"The trainer was set to {dtype}, and will run in {self.policy.dtype}. Drop its own precision flag.")

    def wrap(self, model: nn.Module, optimizer: Optimizer, policy: Policy | None = None) -> MixedOptimizer:
        """`optimizer`, wrapped unless it already is."""
        if (name := type(optimizer).__name__) in _STEP_IN_BACKWARD:
            raise ConfigError(f"{name} steps inside the backward pass, where nothing can be skipped. Use another.")
        if not isinstance(optimizer, MixedOptimizer):
            return wrap(model, optimizer, precision=policy or self.policy, fused=self.fused)
        own = optimizer._policy
        if (own.dtype, scale_settings(own)) != (self.policy.dtype, scale_settings(self.policy)):
            raise ConfigError(
                f"The optimizer was wrapped for {show(own, 300)}, and the trainer for {show(self.policy, 300)}. "
                "Give both the same precision, or pass a plain optimizer."
            )
        return optimizer

    def autocast(self, device: torch.device) -> torch.autocast:
        dtype = DTYPES[self.policy.dtype]
        return torch.autocast(device.type, dtype, enabled=dtype is not torch.float32)

    def scale(self, loss: Tensor) -> Tensor:
        """`loss` times the one scale that all the optimizers then expect."""
        self._clip_now()
        if self.optimizers[1:]:
            self._share_scale()
        if not self.optimizers:
            return loss
        scaled: Tensor = self.optimizers[0].scale(loss)
        for other in self.optimizers[1:]:
            other._scaler.true_scale.share(self.optimizers[0]._scaler.true_scale)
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
        self._clip_now()
        if optimizer := self._can_defer(chosen, max_norm, float(order)):
            gradients = [g for each in optimizer._scaler.gradients(optimizer._parts) for g in each if g is not None]
            if max_norm < math.inf:
                optimizer._scaler.clip, optimizer._postponed = Clip(float(max_norm), CLIP_EPS), self._clip_now
                self._deferred = optimizer
            return _norm(gradients, 2) / optimizer._scaler.scale
        return _clip(list(self._gradients(chosen)), max_norm, float(order))

    def clip_value(self, parameters: Tensor | Iterable[Tensor], limit: float) -> None:
        """As `clip_grad_value_`, on the unscaled gradients."""
        self._clip_now()
        for gradient in self._gradients(_as_set(parameters)):
            local(gradient).clamp_(-float(limit), float(limit))

    def stepped(self, optimizer: Optimizer) -> None:
        """To be called after each step: a clip holds for one."""
        if self._deferred and self._deferred is optimizer:
            self._deferred._scaler.clip = self._deferred._postponed = None
            self._deferred = None

    def _can_defer(self, chosen: set[Tensor], max_norm: float, order: float) -> MixedOptimizer | None:
        """The optimizer whose step can do this clip as it updates, which spares 16-bit gradients an fp32 copy."""
        # A GPU keeps a launch for each limit. That suits one that was typed, and not one that adapts.
        typed = isinstance(max_norm, int | float) and max_norm > 0 and round(max_norm, 4) == max_norm
        touched = [each for each in self.optimizers if not chosen.isdisjoint(_parameters(each))]
        if typed and order == 2 and len(touched) == 1 and not touched[0]._scaler.clip:
            touched[0]._track()
            trained = [p for p in _parameters(touched[0]) if p.requires_grad]
            if chosen.issuperset(trained) and any(p.dtype in HALF for p in trained):
                return touched[0]
        return None

    def _clip_now(self) -> None:
        """Do a deferred clip after all, because something other than its step comes next."""
        if (optimizer := self._deferred) and (clip := optimizer._scaler.clip):
            self.stepped(optimizer)
            _clip(list(optimizer.gradients().values()), clip.max_norm, 2)

    def _gradients(self, chosen: set[Tensor]) -> Iterator[Tensor]:
        for optimizer in self.optimizers:
            if not chosen.isdisjoint(_parameters(optimizer)):
                gradients, weights = optimizer.gradients(), optimizer._named_weights()
                yield from (gradient for name, gradient in gradients.items() if weights[name].parameter in chosen)

    @torch.no_grad()
    def _share_scale(self) -> None:
        """Each step moves its own optimizer's scale. Before a backward pass, the others follow."""
        stats = [optimizer.stats for optimizer in self.optimizers]
        scale = (min if any(each.skipped for each in stats) else max)(each.scale for each in stats)
        factors: dict[Weight, float] = {}
        for optimizer, own in zip(self.optimizers, stats, strict=True):
            if own.scale != scale:
                progress = optimizer._scaler.read()
                optimizer._scaler.write(progress._replace(scaler=progress.scaler._replace(scale=scale, clean=0)))
                factors |= dict.fromkeys(optimizer._named_weights().values(), scale / own.scale)
        for weight, factor in factors.items():  # One may be half way through its micro-batches, or already clipped.
            grad = weight.parameter.grad
            if grad is not None and grad.dtype in HALF and (edited := weight.gradient.scaled()) is not None:
                grad.copy_(edited * factor)


def _as_set(parameters: Tensor | Iterable[Tensor]) -> set[Tensor]:
    return {parameters} if isinstance(parameters, Tensor) else set(parameters)


def _parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _clip(gradients: Sequence[Tensor], max_norm: float, order: float) -> Tensor:
    norm = _norm(gradients, order)
    # After an overflow a factor of 0 would let the other optimizers step on no gradient. NaN makes them skip.
    factor = torch.where(norm.isfinite(), (max_norm / (norm + CLIP_EPS)).clamp(max=1), math.nan).float()
    for device in {gradient.device for gradient in gradients}:
        torch._foreach_mul_([local(gradient) for gradient in gradients if gradient.device == device], factor.to(device))
    return norm.float()


def _norm(gradients: Sequence[Tensor], order: float) -> Tensor:
    if not gradients:
        return torch.zeros(())
    values = [widened(gradient).values() if gradient.is_sparse else gradient for gradient in map(local, gradients)]
    values = [x if x.numel() else x.new_zeros(1) for x in values]  # An empty shard has no largest element.
    narrow, wide = [x for x in values if x.dtype in HALF], [x for x in values if x.dtype not in HALF]
    with torch.no_grad():
        of_narrow = iter(torch._foreach_norm(narrow, order, torch.float32) if narrow else ())
        of_wide = iter(torch._foreach_norm(wide, order) if wide else ())
    each = [next(of_narrow if x.dtype in HALF else of_wide).to(values[0].device) for x in values]
    norms, ranks = torch.stack(each), ranks_of(gradients)
    if ranks and order == math.inf:
        ranks.reduce(norms, distributed.ReduceOp.MAX)
    elif ranks:
        Totals(ranks, gradients).in_place(powers := norms.double() ** order)
        norms = (powers ** (1 / order)).to(norms.dtype)
    total: Tensor = torch.linalg.vector_norm(norms, order)
    return total
