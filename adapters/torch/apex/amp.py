"""`apex.amp`. The functions take apex's arguments, in apex's order."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mpcore import _checks
from mpcore._errors import CheckpointError, listing, show, warn
from mpcore.torch._base.device import accelerators
from mpcore.torch._base.tensors import HALF
from mpcore.torch._optimizer import MixedOptimizer
from mpcore.torch.apex._casts import Function
from mpcore.torch.apex._errors import AmpError, AmpTypeError, absent
from mpcore.torch.apex._larc import LARC
from mpcore.torch.apex._model import ModelCasting, unsynced
from mpcore.torch.apex._scaler import LossScaler, checked_entry
from mpcore.torch.apex._stash import Stash, begin, finish, stash_of
from mpcore.torch.apex._state import Properties, _amp_state, maybe_print, properties_of
from mpcore.torch.apex._stepper import without_model

__all__ = [
    "disable_casts", "float_function", "half_function", "init", "initialize", "load_state_dict",
    "master_params", "promote_function", "register_float_function", "register_half_function",
    "register_promote_function", "scale_loss", "state_dict",
]  # fmt: skip
__getattr__ = absent("apex.amp")


def initialize(
    models: Any, optimizers: Any = None, enabled: bool = True, opt_level: str = "O1",
    cast_model_type: torch.dtype | None = None, patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None, master_weights: bool | None = None,
    loss_scale: float | str | None = None, cast_model_outputs: torch.dtype | None = None, num_losses: int = 1,
    verbosity: int = 1, min_loss_scale: float | None = None, max_loss_scale: float = 2.0**24,
) -> Any:  # fmt: skip
    """Set up a model and an optimizer, or lists of them, in place. Returns both, or for inference the models alone.

    The arguments are apex's. O1 is `torch.autocast`, left on in this thread. Master weights exist from this call on,
    with all the bits of the fp32 weights, and optimizer state is fp32 at every level.
    """
    unchanged = models if optimizers is None else (models, optimizers)
    if not enabled:
        _start(Properties(opt_level, None, False, None, False, 1.0, enabled=False), [], verbosity)
        return unchanged

    # All that can be refused is refused here, before anything changes.
    properties = properties_of(
        opt_level, cast_model_type=cast_model_type, patch_torch_functions=patch_torch_functions,
        keep_batchnorm_fp32=keep_batchnorm_fp32, master_weights=master_weights, loss_scale=loss_scale,
    )  # fmt: skip
    if cast_model_outputs is not None and not isinstance(cast_model_outputs, torch.dtype):
        raise AmpTypeError(f"cast_model_outputs: expected a torch dtype, found {show(cast_model_outputs)}.")
    scalers = [
        LossScaler(properties.loss_scale, min_loss_scale=min_loss_scale, max_loss_scale=max_loss_scale)
        for _ in range(_checks.count("num_losses", num_losses))
    ]
    casting = ModelCasting(_models(models), properties)
    casting.check(casting.names)
    # A run in fp32 is the baseline for others, so it keeps the optimizer's own arithmetic to the bit.
    fused = None if properties.patch_torch_functions or properties.cast_model_type in HALF else False
    stashes = [
        Stash(optimizer, casting, master_weights=bool(properties.master_weights), fused=fused)
        for optimizer in _optimizers(optimizers)
    ]

    for stash in stashes:
        stash.start()
    casting.finish(cast_model_outputs)
    for stash in stashes:
        stash.attach()
    for scaler in scalers:
        scaler.follow(casting.names)
    _start(properties, scalers, verbosity, [parameter.device.type for parameter in casting.names])
    maybe_print(f"mpcore in place of apex: {', '.join(f'{key}={x}' for key, x in vars(properties).items())}")
    return unchanged


@contextmanager
def scale_loss(
    loss: Tensor, optimizers: Any, loss_id: int = 0, model: Any = None, delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:  # fmt: skip
    """Yields the loss times the scale, to call `backward` on.

    On exit the gradients are unscaled and added to earlier ones, and the scale is adjusted. After an overflow each
    of the `optimizers` skips its next step. `delay_overflow_check` leaves all but the unscaling to a later exit, and
    `delay_unscale` that too. `loss_id` picks one of the `num_losses` scalers, and `model` is ignored, as in apex.
    """
    properties, scalers = getattr(_amp_state, "opt_properties", None), _amp_state.loss_scalers
    if properties is None:
        raise AmpError("Call amp.initialize before amp.scale_loss.")
    if not properties.enabled:
        yield loss
        return
    if not isinstance(loss_id, int) or not -len(scalers) <= loss_id < len(scalers):
        raise AmpError(f"loss_id: expected 0 to {len(scalers) - 1}, found {show(loss_id)}. Raise num_losses.")
    stashes = list(dict.fromkeys(map(stash_of, optimizers if isinstance(optimizers, list | tuple) else [optimizers])))
    scaler, wide, _amp_state.loaded = scalers[loss_id], loss.to(torch.promote_types(loss.dtype, torch.float32)), []
    if not scaler.dynamic and scaler.loss_scale() == 1 and not any(stash.master_weights for stash in stashes):
        yield wide
        return
    if any(stash.in_block for stash in stashes):
        raise AmpError("amp.scale_loss is already open for this optimizer. Put one block after the other.")

    scale = begin(stashes, scaler, loss_id)
    try:
        for stash in stashes:
            stash.in_block = True
        yield wide * scale
    except BaseException:  # Such as running out of memory, which scripts catch.
        finish(stashes, scaler, loss_id, check=False)
        raise
    finally:
        for stash in stashes:
            stash.in_block = False
    if delay_unscale:
        return
    if not delay_overflow_check and unsynced(p for stash in stashes for p in stash.stepper.inner.parameters):
        for stash in stashes:  # DDP reduces only what is still in `.grad` when it syncs again.
            stash.unsynced = True
    else:
        finish(stashes, scaler, loss_id, check=not delay_overflow_check)


def master_params(optimizer: Any) -> Iterator[Tensor]:
    """What `optimizer` updates, in the order of its groups. After `scale_loss` their gradients are unscaled."""
    if hasattr(optimizer, "_amp_stash"):
        yield from stash_of(optimizer).master_params()
    else:
        yield from (parameter for group in optimizer.param_groups for parameter in group["params"])


def state_dict(destination: Any = None) -> Any:
    """The loss scalers, in apex's format, added to `destination`. Where there are none, what was last loaded."""
    destination = OrderedDict() if destination is None else destination
    for index, entry in enumerate([each.state_dict() for each in _amp_state.loss_scalers] or _amp_state.loaded):
        destination[f"loss_scaler{index}"] = dict(entry)
    return destination


def load_state_dict(state_dict: Mapping[str, Any]) -> None:
    """Restore the loss scalers from what `state_dict()` returned, before `initialize` or after it."""
    if not isinstance(state_dict, Mapping):
        raise _LoadError(f"Expected what amp.state_dict() returned, found {show(type(state_dict))}.")
    if unexpected := [key for key in state_dict if "loss_scaler" not in str(key)]:
        raise _LoadError(f"Expected the keys of amp.state_dict(), such as 'loss_scaler0', found {listing(unexpected)}.")
    keys = sorted(state_dict, key=lambda key: (len(key), key))  # JSON and YAML writers may have sorted them as text.
    _amp_state.loaded = [checked_entry(key, state_dict[key]) for key in keys]
    _load_scalers()


def disable_casts() -> AbstractContextManager[None]:
    """A block in which O1 casts nothing."""
    return _amp_state.handle._disable_casts()


def half_function(fn: Function) -> Function:
    """Under O1, `fn` gets its floating arguments in fp16."""
    return _amp_state.handle.decorated(fn, "half")


def float_function(fn: Function) -> Function:
    """Under O1, `fn` gets its floating arguments in fp32, and nothing inside it is cast."""
    return _amp_state.handle.decorated(fn, "float")


def promote_function(fn: Function) -> Function:
    """Under O1, `fn` gets its floating arguments in the widest of their dtypes."""
    return _amp_state.handle.decorated(fn, "promote")


def register_half_function(module: Any, name: str) -> None:
    """Apply `half_function` to the attribute `name` of `module`, before `initialize` or after it."""
    _amp_state.handle.register(module, name, "half")


def register_float_function(module: Any, name: str) -> None:
    """Apply `float_function` to the attribute `name` of `module`, before `initialize` or after it."""
    _amp_state.handle.register(module, name, "float")


def register_promote_function(module: Any, name: str) -> None:
    """Apply `promote_function` to the attribute `name` of `module`, before `initialize` or after it."""
    _amp_state.handle.register(module, name, "promote")


def init(
    enabled: bool = True, loss_scale: float | str = "dynamic", enable_caching: bool = True, verbose: bool = False,
    allow_banned: bool = False,
) -> "_Handle":  # fmt: skip
    """apex's first API: O1, through a handle. `enable_caching`, `verbose` and `allow_banned` have no effect."""
    properties = properties_of("O1", loss_scale=loss_scale, patch_torch_functions=bool(enabled))
    properties.enabled = enabled
    scalers = [LossScaler(properties.loss_scale)] if enabled else []
    _start(properties, scalers, 1, [] if torch.cuda.is_available() else ["cpu"])
    return _Handle(properties)


class _Handle:
    def __init__(self, properties: Properties) -> None:
        self._properties, self._casts = properties, _amp_state.handle
        self.is_active, self._disable_casts = self._casts.is_active, self._casts._disable_casts
        self._deactivate = self._casts._deactivate

    def scale_loss(self, loss: Tensor, optimizer: Any, loss_id: int = 0) -> AbstractContextManager[Tensor]:
        if self._properties.enabled and not hasattr(optimizer, "_amp_stash"):
            stash = Stash(optimizer, without_model(optimizer), master_weights=False)
            stash.start()
            stash.attach()
        return scale_loss(loss, optimizer, loss_id)

    def wrap_optimizer(self, optimizer: Any, num_loss: int = 1) -> Any:
        """Gives the optimizer a `scale_loss(loss)`, whose calls take `num_loss` scalers in turn."""
        first = len(_amp_state.loss_scalers)
        ids = cycle(range(first, first + _checks.count("num_loss", num_loss)))
        _amp_state.loss_scalers += [LossScaler(self._properties.loss_scale) for _ in range(num_loss)]
        optimizer.scale_loss = lambda loss: self.scale_loss(loss, optimizer, next(ids))
        return optimizer


class _LoadError(CheckpointError, RuntimeError):
    """As apex raised it."""


def _start(properties: Properties, scalers: list[LossScaler], verbosity: int, devices: Sequence[str] = ()) -> None:
    _amp_state.opt_properties, _amp_state.loss_scalers, _amp_state.verbosity = properties, scalers, verbosity
    _amp_state.handle._deactivate()
    if properties.patch_torch_functions:
        _amp_state.handle.activate({*devices, *(accelerators() if torch.accelerator.is_available() else ())})
    _load_scalers()


def _load_scalers() -> None:
    scalers, loaded = _amp_state.loss_scalers, _amp_state.loaded
    if scalers and loaded and len(scalers) != len(loaded):
        warn(f"The state dict has {len(loaded)} loss scalers, and num_losses is {len(scalers)}. They load in order.")
    for scaler, entry in zip(scalers, loaded, strict=False):
        scaler.load_state_dict(entry)


def _models(value: Any) -> list[nn.Module]:
    models = value if isinstance(value, list) else [value]
    if not models or not all(isinstance(model, nn.Module) for model in models):
        raise AmpTypeError(f"models: expected a torch.nn.Module or a list of them, found {show(value)}.")
    return models


def _optimizers(value: Any) -> list[Optimizer]:
    given = [] if value is None else value if isinstance(value, list) else [value]
    optimizers = [each.optim if isinstance(each, LARC) else each for each in given]
    for each in optimizers:
        if isinstance(each, MixedOptimizer) or type(each).__name__ == "FP16_Optimizer":
            raise AmpError(f"optimizers: this {type(each).__name__} has masters already. Pass a plain optimizer.")
        if not isinstance(each, Optimizer):
            raise AmpTypeError(f"optimizers: expected a torch optimizer or a list of them, found {show(type(each))}.")
    if len(set(optimizers)) < len(optimizers):
        raise AmpError("optimizers: one is listed twice. List each once.")
    return optimizers
