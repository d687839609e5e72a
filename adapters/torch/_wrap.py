"""Setting a model up for training, or for inference."""

from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from mpcore import _checks
from mpcore._collector import young_collections_only
from mpcore._errors import ConfigError
from mpcore._policy import Policy, as_policy, clip_norm_for
from mpcore._signals import signals_held
from mpcore.torch._base.modules import checked_model
from mpcore.torch._model import ddp, fsdp
from mpcore.torch._model.casting import Casting
from mpcore.torch._optimizer import MixedOptimizer, as_optimizers, engine_of
from mpcore.torch._state import state_dict
from mpcore.torch._state.pending_load import PendingLoad, announce_new_averages, restore_averages
from mpcore.torch._step.averages import Averages
from mpcore.torch._step.engine import Engine
from mpcore.torch._step.guard import guard_of
from mpcore.torch._step.inner import InnerOptimizer
from mpcore.torch._weights.weight import weights_of

_Model = TypeVar("_Model", bound=nn.Module)


def wrap(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    precision: Any,
    clip_norm: float | None = None,
    average: float | None = None,
    fused: bool | None = None,
) -> MixedOptimizer:
    """Put `model` into mixed precision, in place, and return the optimizer to train it with.

    Args:
        model: Any module. The optimizer's trainable parameters get the policy's dtype, by default fp32.
        optimizer: Any optimizer, or a list that shares one scale, one norm and one skip. Its state is kept.
            A wrapped one may be wrapped again, to change its precision.
        precision: "fp16", "bf16", "fp32", a torch dtype, or an `mpcore.Policy`.
        clip_norm: The largest global norm of the unscaled gradients. By default the policy's, or an earlier wrap's.
        average: The decay of an fp32 average of the masters, such as 0.999. By default an earlier wrap's, or none.
        fused: None takes the fused path where it applies, True insists on it, and False never takes it.
    """
    with fsdp.together(model, ConfigError) as ranks, young_collections_only():
        casting = Casting(checked_model(model), as_policy(precision))
        given = as_optimizers("optimizer", optimizer)
        clip_norm = _limit(clip_norm, casting.policy, given)
        average = _decay(average, given)
        fused = None if fused is None else _checks.flag("fused", fused)
        if ranks:
            ranks.agree(ddp.TERMS, ddp.terms(casting.policy, clip_norm))
            ranks.agree("fused=False", fused is False)
            ranks.agree("average and slots", (average, casting.policy.slots))
        return _wrap(casting, given, clip_norm, average, fused)


def _wrap(
    casting: Casting, given: Sequence[Optimizer], clip_norm: float | None, decay: float | None, fused: bool | None
) -> MixedOptimizer:
    optimizers = [inner for each in given for inner in _unwrapped(each)]
    engine = Engine(casting, list(map(InnerOptimizer, optimizers)), clip_norm, fused)
    for inner in engine.inners:
        inner.averages = Averages(decay, guard.averages.tensors if (guard := guard_of(inner.optimizer)) else {})

    # All that can be refused is refused here, before the model changes.
    _refuse_lent(casting.model, "wrap")
    if casting.names.keys().isdisjoint(engine.parameters):
        raise ConfigError("The optimizer holds none of this model's parameters. Build it from model.parameters().")
    narrow = _shards_to_widen(casting, optimizers)
    casting.check((parameter for parameter in engine.parameters if parameter not in narrow), training=True)
    engine.check_paths()
    loaded = state_dict.loaded_first(engine.inners)
    left_averages = [vars(optimizer).get(state_dict.LEFT_AVERAGES, {}) for optimizer in optimizers]
    for inner, averages in zip(engine.inners, left_averages, strict=True):
        announce_new_averages([inner], (loaded.averages if loaded else {}) | averages)
    earlier = [engine_of(each).progress for each in given if isinstance(each, MixedOptimizer)]

    with signals_held():
        for shard in narrow:
            fsdp.widen(shard)
        engine.take_over(casting)
        if loaded:
            PendingLoad({engine: loaded}, at_wrap=True, with_scaler=False).commit()
        for inner, averages in zip(engine.inners, left_averages, strict=True):
            vars(inner.optimizer).pop(state_dict.LEFT_AVERAGES, None)
            restore_averages(inner, averages)
        left = [vars(optimizer).pop(state_dict.LEFT_FOR_WRAP, None) for optimizer in optimizers]
        left = [progress for progress in left if progress and progress.policy.dtype == casting.policy.dtype]
        if progress := next(filter(None, (*earlier, loaded.progress if loaded else None, *left)), None):
            engine.resume(progress.under(casting.policy))
        return MixedOptimizer(engine)


def _limit(clip_norm: float | None, policy: Policy, given: Sequence[Optimizer]) -> float | None:
    """Optimizers that were wrapped before go on clipping, unless told otherwise."""
    guards = (guard_of(inner) for each in given for inner in _unwrapped(each))
    earlier = {guard.clip_norm for guard in guards if guard}
    if len(earlier) > 1 and clip_norm is None and policy.clip_norm is None:
        raise ConfigError(
            "These optimizers were wrapped with different clipping. Pass clip_norm, or math.inf for none."
        )
    return clip_norm_for(clip_norm, policy, next(iter(earlier), None))


def _decay(average: object, given: Sequence[Optimizer]) -> float | None:
    """Optimizers that were wrapped before go on averaging."""
    guards = filter(None, (guard_of(inner) for each in given for inner in _unwrapped(each)))
    earlier = {guard.averages.decay for guard in guards} - {None}
    if len(earlier) > 1 and average is None:
        raise ConfigError("These optimizers were wrapped with different decays. Pass one as `average`.")
    return _checks.decay(next(iter(earlier), None) if average is None else average)


def _refuse_lent(model: nn.Module, what: str) -> None:
    for access in {weight.access for weight in weights_of(model).values() if weight.access}:
        access.refuse_lent(what)


def _shards_to_widen(casting: Casting, optimizers: Sequence[Optimizer]) -> set[Tensor]:
    """Those of a model that came in 16 bits. If state was loaded over one, its master has been rounded for good."""
    if not casting.sharded or not fsdp.may_widen(casting.model):
        return set()
    fresh = (p for each in optimizers for group in each.param_groups for p in group["params"] if not each.state.get(p))
    return {p for p in fresh if p in casting.names and fsdp.is_narrow_shard(p) and not p.is_meta}


def cast(model: _Model, precision: Any) -> _Model:
    """Round all of `model` for inference, in place, and return it.

    Args:
        model: Any module. Its norms and buffers stay in fp32, and so do its outputs.
        precision: "fp16", "bf16", a torch dtype, or an `mpcore.Policy`, whose `master` has no say.
            "fp32" undoes all but the rounding itself.
    """
    casting = Casting.for_inference(checked_model(model), as_policy(precision))
    _refuse_lent(model, "A cast of the model itself, and not of a copy,")
    parameters = [p for p in casting.names if casting.dtype(p) is not p.dtype]
    casting.check(casting.names if casting.sharded else parameters)
    casting.round(parameters)
    casting.set_modes()
    return model


def _unwrapped(optimizer: Optimizer) -> list[Optimizer]:
    return [x.optimizer for x in engine_of(optimizer).inners] if isinstance(optimizer, MixedOptimizer) else [optimizer]
