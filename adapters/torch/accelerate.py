"""mpcore under Hugging Face's accelerate."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from mpcore._errors import ConfigError, show, warn
from mpcore._policy import Policy, policy_scales
from mpcore.torch._base import internals
from mpcore.torch._base.modules import bare
from mpcore.torch._base.shards import is_sharded
from mpcore.torch._base.tensors import HALF, widened
from mpcore.torch._model.casting import Casting
from mpcore.torch._model.fsdp import unsupported
from mpcore.torch._optimizer import MixedOptimizer, engine_of
from mpcore.torch._step.as_fp32 import masters_shown
from mpcore.torch._trainers.bridge import TrainerBridge
from mpcore.torch._trainers.extend import Extension, extend
from mpcore.torch._weights.weight import weights_of

__all__ = ["wrap"]

_T = TypeVar("_T")
_ENGINES = {"DEEPSPEED": "DeepSpeed", "FSDP": "FSDP1", "MEGATRON_LM": "Megatron-LM", "XLA": "PyTorch/XLA"}


def wrap(accelerator: _T, *, precision: Any, average: float | None = None, fused: bool | None = None) -> _T:
    """Make `accelerator` wrap each optimizer that it prepares, in place of its own mixed precision, and return it.

    `precision`, `average` and `fused` are those of `mpcore.torch.wrap`.
    """
    from accelerate import Accelerator

    if not isinstance(accelerator, Accelerator):
        raise ConfigError(f"accelerator: expected an accelerate.Accelerator, found {show(type(accelerator))}.")
    given: Any = accelerator
    bridge = TrainerBridge(precision, fused, average)
    if (engine := _ENGINES.get(given.distributed_type.name)) and not given.is_fsdp2:
        raise unsupported(engine)
    if given.mixed_precision == "fp8":
        raise unsupported("accelerate's fp8")
    if given._models or given._optimizers:
        raise ConfigError("A model or an optimizer is already prepared. Call this right after making the trainer.")
    bridge.overrule(None if given.mixed_precision == "no" else given.mixed_precision)
    given.scaler, given.native_amp, given.mpcore_bridge = None, False, bridge
    extend(given, _Accelerator)
    return accelerator


class _Accelerator(Extension):
    mpcore_bridge: TrainerBridge
    mpcore_unprepared: Sequence[nn.Module] = ()  # Models that a trainer runs without preparing them.

    @property
    def _own(self) -> Any:
        return super()

    def prepare(self, *args: Any, **options: Any) -> Any:
        # Rounding comes before DDP builds its buckets, but after sharding has replaced the parameters.
        models = [each for each in args if isinstance(each, nn.Module)]
        if self._shards():  # The shards will be the masters.
            for parameter in (
                p for model in models for p in model.parameters() if p.requires_grad and not is_sharded(p)
            ):
                parameter.data = widened(parameter)
        else:
            args = tuple(self._mixed(each, models) if _is_bare_optimizer(each) else each for each in args)
        prepared = self._own.prepare(*args, **options)
        self._adopt()
        for model in models if self.is_fsdp2 else ():  # These do not pass through `prepare_model`.
            self._hook(model)
        return prepared

    def prepare_model(self, model: nn.Module, *args: Any, **options: Any) -> Any:
        self._hook(model)
        return self._own.prepare_model(model, *args, **options)

    def prepare_optimizer(self, *args: Any, **options: Any) -> Any:
        prepared = self._own.prepare_optimizer(*args, **options)
        if not self._shards():
            self._adopt()
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = self._own.prepare_scheduler(scheduler)
        for each in self._optimizers:  # It waits for its own optimizer alone.
            inners = engine_of(each.optimizer).inners if isinstance(each.optimizer, MixedOptimizer) else ()
            if getattr(scheduler, "optimizer", None) in (each, *(inner.optimizer for inner in inners)):
                prepared.optimizers = [each]
        return prepared

    def free_memory(self, *objects: Any) -> Any:
        self.mpcore_bridge.optimizers = []
        return self._own.free_memory(*objects)

    def autocast(self, autocast_handler: Any = None) -> torch.autocast:
        if getattr(autocast_handler or self.autocast_handler, "enabled", True):
            return self.mpcore_bridge.autocast(self.device)
        return torch.autocast(self.device.type, enabled=False)

    def backward(self, loss: Tensor, **options: Any) -> None:
        self._own.backward(self.mpcore_bridge.scale(loss), **options)

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        return self.mpcore_bridge.clip_norm(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Iterable[Tensor], clip_value: float) -> None:
        self.mpcore_bridge.clip_value(parameters, clip_value)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """An fp32 `.grad` is at true scale already."""
        held = (p for each in self.mpcore_bridge.optimizers for group in each.param_groups for p in group["params"])
        if policy_scales(self.mpcore_bridge.policy) and any(p.requires_grad and p.dtype in HALF for p in held):
            raise ConfigError(
                "unscale_gradients: small gradients would vanish in a 16-bit `.grad`, so it stays scaled. Use "
                "accelerator.clip_grad_norm_, or optimizer.optimizer.gradients() for unscaled ones."
            )

    def unwrap_model(self, model: nn.Module, keep_fp32_wrapper: bool = True, *args: Any, **options: Any) -> Any:
        unwrapped = self._own.unwrap_model(model, keep_fp32_wrapper, *args, **options)
        if not keep_fp32_wrapper and self.mpcore_bridge.policy.master == "param":  # 16-bit weights need their autocast.
            Casting(unwrapped, Policy("fp32")).set_modes()
        return unwrapped

    def get_state_dict(self, model: nn.Module, *args: Any, **options: Any) -> Any:
        with masters_shown(model):
            return self._own.get_state_dict(model, *args, **options)

    def log(self, values: dict[str, Any], *args: Any, **options: Any) -> None:
        self._own.log(self.mpcore_bridge.metrics() | values, *args, **options)

    def _hook(self, model: nn.Module) -> None:
        if not weights_of(model):  # Such as a teacher, or one whose optimizer comes later.
            Casting(model, self.mpcore_bridge.policy).set_modes()

    def _shards(self) -> bool:
        return bool(self.is_fsdp2 or getattr(self.parallelism_config, "tp_enabled", False))

    def _adopt(self) -> None:
        """See that each prepared optimizer holds a wrapped one, and learns of its skips."""
        for prepared in self._optimizers:
            prepared.optimizer = self._mixed(prepared.optimizer, [])
            if not getattr(prepared, "mpcore_adopted", False):
                prepared.optimizer.register_step_post_hook(partial(self._stepped, prepared))
                prepared.mpcore_adopted = True
        self.mpcore_bridge.optimizers = [prepared.optimizer for prepared in self._optimizers]

    def _stepped(self, prepared: Any, optimizer: MixedOptimizer, *_: Any) -> None:
        prepared._is_overflow = optimizer.stats.skipped

    def _mixed(self, optimizer: Optimizer, models: Sequence[nn.Module]) -> MixedOptimizer:
        held = dict.fromkeys(parameter for group in optimizer.param_groups for parameter in group["params"])
        known = (*self._models, *self.mpcore_unprepared, *models)
        owners = [model for model in known if any(parameter in held for parameter in model.parameters())]
        policy = self.mpcore_bridge.policy
        if not owners:  # Such as a lone temperature. It is used outside autocast, and so stays in fp32.
            holder = nn.Module()
            internals.parameters(holder).update({str(place): parameter for place, parameter in enumerate(held)})
            return self.mpcore_bridge.wrap(holder, optimizer, replace(policy, master="param", keep_fp32=()))
        first, *others = dict.fromkeys(map(bare, owners))
        model = nn.ModuleList([first, *others]) if others else first
        if self.use_distributed and not self._shards() and not isinstance(optimizer, MixedOptimizer):
            built = [each for each in owners if each in self._models or _has_ddp(each)]
            policy = _keeping_dtypes([p for each in built for p in each.parameters() if p in held], model, policy)
        return self.mpcore_bridge.wrap(model, optimizer, policy)


def _is_bare_optimizer(value: object) -> bool:
    return isinstance(value, Optimizer) and not hasattr(value, "accelerator_state")


def _has_ddp(model: nn.Module) -> bool:
    return any(isinstance(module, DistributedDataParallel) for module in model.modules())


def _keeping_dtypes(in_ddp: Sequence[Tensor], model: nn.Module, policy: Policy) -> Policy:
    """A policy that changes the dtype of no parameter for which DDP has already built its buckets."""
    trained, casting = [parameter for parameter in in_ddp if parameter.requires_grad], Casting(model, policy)
    if all(casting.dtype(parameter) is parameter.dtype for parameter in trained):
        return policy
    cause, remedy = "The model went into DDP before its optimizer was prepared", "Pass both to one call of prepare."
    if any(parameter.dtype in HALF for parameter in trained):
        raise ConfigError(f"{cause}, so its 16-bit weights cannot be given the policy's dtypes. {remedy}")
    warn(f"{cause}, so its weights stay in fp32 and only its operations are in 16 bits. {remedy}")
    return replace(policy, master="param")
