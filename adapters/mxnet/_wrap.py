"""Setting a net up for training, or for inference."""

from functools import cache
from typing import Any, TypeVar

from mxnet.gluon import Block, Trainer

from mpcore import _checks
from mpcore._access import Access
from mpcore._errors import ConfigError, show
from mpcore._policy import as_policy, clip_norm_for
from mpcore._stats import Progress
from mpcore.checkpoint.loading import warn_of_new_averages
from mpcore.mxnet._averages import Averages
from mpcore.mxnet._casting import Casting
from mpcore.mxnet._engine import Engine, engine_of
from mpcore.mxnet._inner import InnerOptimizer
from mpcore.mxnet._modules import is_buffer
from mpcore.mxnet._optimizer import SCALED_TWICE, MixedTrainer
from mpcore.mxnet._replaced import current, replace
from mpcore.mxnet._training import Training
from mpcore.mxnet._weight import Weight

_Net = TypeVar("_Net", bound=Block)


def wrap(
    net: Block,
    trainer: Trainer,
    *,
    precision: Any,
    clip_norm: float | None = None,
    average: float | None = None,
    fused: bool | None = None,
) -> MixedTrainer:
    """Put `net` into mixed precision, in place, and return the trainer to train it with.

    Args:
        net: Any block. The products of its layers run in the precision, and its parameters stay in fp32 unless the
            policy asks for 16-bit weights. Then the trainer's are rounded.
        trainer: A trainer with any optimizer. Its state is kept, and the result takes its place.
            A wrapped one may be wrapped again, to change its precision.
        precision: "fp16", "fp32", a NumPy dtype, or an `mpcore.Policy`.
        clip_norm: The largest global norm of the gradients, unscaled and divided by the batch size.
            None takes the policy's, or else that of an earlier wrap; `math.inf` turns clipping off.
        average: The decay of an fp32 average of the masters, such as 0.999. By default an earlier wrap's, or none.
        fused: None takes the fused path where it applies, True insists on it, and False never takes it.
            A policy's small `slots` insist on it too.
    """
    casting = Casting(net, policy := as_policy(precision), training=True)
    earlier = engine_of(trainer := current(trainer))
    with (earlier.access if earlier else Access()).changing():
        # All that can be refused is refused before the net changes.
        inner = InnerOptimizer(trainer, casting.names, earlier.inner if earlier else None)
        limit = clip_norm_for(clip_norm, policy, earlier.clip_norm if earlier else None)
        before = earlier.inner.averages if earlier else inner.averages
        decay = _checks.decay(before.decay if average is None else average)
        left, inner.left_averages = inner.left_averages, {}
        inner.averages = Averages(inner.weights, decay, left | before.arrays)
        inner.slots = policy.slots
        engine = Engine(net, inner, limit, None if fused is None else _checks.flag("fused", fused))
        _check_can_skip(trainer)
        if len(set(inner.parameters)) < len(inner.parameters):
            raise ConfigError("The trainer holds a parameter twice. Build it from net.collect_params().")
        engine.check_path(trainer._contexts)
        weights = [weight for weight in inner.weights if not is_buffer(weight.parameter)]
        casting.check(weights)
        inner.conform()
        warn_of_new_averages(inner.names[k] for k in inner.averages.places if k in left and left[k] is None)
        inner.progress = inner.progress.under(policy) if inner.progress else Progress.start(policy)

        inner.take_masters()
        for weight in weights:
            weight.use(policy.master)
            weight.attach()
        casting.apply(weights)
        engine.take_over(earlier)
        base: Any = type(trainer)
        replace(trainer, wrapped := _mixed_type(base)(trainer, engine))
    return wrapped


def cast(net: _Net, precision: Any) -> _Net:
    """Round all of `net` for inference, in place, and return it.

    Args:
        net: Any block. Its norms and buffers stay in fp32, and so do its activations and outputs.
        precision: "fp16", a NumPy dtype, or an `mpcore.Policy`, whose `master` has no say.
            "fp32" undoes all but the rounding itself.
    """
    casting = Casting(net, as_policy(precision), training=False)
    with Training(net).entering(Access.held):
        casting.check(weights := list(map(Weight.of, casting.names)))
        casting.apply(weights)
    return net


@cache
def _mixed_type(base: type) -> type[MixedTrainer]:
    """A subclass of Trainer, such as Horovod's, keeps its own way to reduce gradients."""
    if base is Trainer:
        return MixedTrainer
    return base if issubclass(base, MixedTrainer) else type(f"Mixed{base.__name__}", (MixedTrainer, base), {})


def _check_can_skip(trainer: Trainer) -> None:
    if getattr(trainer, "_amp_loss_scaler", None):
        raise ConfigError(SCALED_TWICE)
    if type(trainer)._update not in (Trainer._update, MixedTrainer._update):
        raise ConfigError(
            f"{type(trainer).__name__} has its own `_update`, whose place the checked update would take. "
            "Move that code into the optimizer, or into `step`."
        )
    given = trainer._kvstore_params["kvstore"]
    kind = given if isinstance(given, str | None) else given.type
    if trainer._kvstore_params["update_on_kvstore"] or "async" in (kind or ""):
        raise ConfigError(
            "With update_on_kvstore=True, which an asynchronous kvstore implies, the weights change before anyone "
            "can check the gradients, so an overflow would ruin them. Build the trainer with update_on_kvstore=False."
        )
    if trainer._compression_params:
        raise ConfigError(
            f"compression_params={show(trainer._compression_params)} hides overflows, and its threshold would apply "
            "to scaled gradients. Build the trainer without it."
        )
    used = trainer._kvstore is not None and (not isinstance(given, str) or "dist" in given)
    if used or getattr(given, "_updater", None):
        raise ConfigError(
            f"The {show(kind)} kvstore already holds the parameters or an optimizer, and cannot be reset. "
            "Wrap a trainer with a new kvstore before its first step, and then load the states."
        )
