"""mpcore under Lightning's Trainer, from `lightning.pytorch` or `pytorch_lightning`."""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from mpcore._errors import ConfigError, show
from mpcore.torch._base import internals
from mpcore.torch._base.tensors import HALF
from mpcore.torch._model.casting import Casting
from mpcore.torch._model.fsdp import unsupported
from mpcore.torch._step.as_fp32 import masters_shown
from mpcore.torch._trainers.bridge import TrainerBridge
from mpcore.torch._trainers.extend import Extension, extend
from mpcore.torch._weights.weight import weights_of

__all__ = ["wrap"]

_T = TypeVar("_T")
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_ENGINES = {
    "DeepSpeedStrategy": "DeepSpeed",
    "FSDPStrategy": "FSDP1",
    "XLAPrecision": "PyTorch/XLA",
    "BitsandbytesPrecision": "BitsandbytesPrecision",
    "TransformerEnginePrecision": "Transformer Engine",
    "DoublePrecision": "Lightning's '64-true'",
}
_FLAGS = {"fp16": "16-mixed", "bf16": "bf16-mixed", "fp32": "32-true"}
_DTYPES = {"16": "fp16", "bf16": "bf16"}  # By the first half of a flag.


def wrap(trainer: _T, *, precision: Any, average: float | None = None, fused: bool | None = None) -> _T:
    """Make `trainer` wrap a module's optimizers, in place of its own precision plugin, and return it.

    `precision`, `average` and `fused` are those of `mpcore.torch.wrap`.
    """
    modules = {cls.__module__ for cls in type(trainer).__mro__}
    package = next((name for name in _PACKAGES if f"{name}.trainer.trainer" in modules), None)
    if not package:
        raise ConfigError(f"trainer: expected Lightning's Trainer, found {show(type(trainer))}.")
    given: Any = trainer
    bridge, earlier = TrainerBridge(precision, fused, average), given.precision_plugin
    for cls in (*type(given.strategy).__mro__, *type(earlier).__mro__):
        if engine := _ENGINES.get(cls.__name__):
            raise unsupported(engine)
    pl = importlib.import_module(package)
    if not isinstance(earlier, _Plugin):
        bridge.overrule(_DTYPES.get(earlier.precision.partition("-")[0]))
        given.callbacks.insert(0, extend(pl.Callback(), _Log))
    plugin = extend(pl.plugins.Precision(), _Plugin)
    plugin.precision, plugin.mpcore_bridge, plugin._trainer = _FLAGS[bridge.policy.dtype], bridge, given
    given.strategy.precision_plugin = plugin
    given.strategy.lightning_module_state_dict = partial(_state_dict_of_masters, given.strategy)
    extend(given.fit_loop.epoch_loop, _EpochLoop)
    return trainer


def _state_dict_of_masters(strategy: Any) -> Any:
    with masters_shown(strategy.lightning_module):
        return type(strategy).lightning_module_state_dict(strategy)


class _Plugin(Extension):
    mpcore_bridge: TrainerBridge
    _trainer: Any
    _came_half = False

    @property
    def _own(self) -> Any:
        return super()

    def connect(self, model: nn.Module, optimizers: list[Optimizer], schedulers: Any) -> tuple[Any, Any, Any]:
        """Lightning calls this once it has made the optimizers, which is after sharding and after DDP."""
        strategy, module = self._trainer.strategy, self._trainer.lightning_module
        if self._trainer.state.fn != "fit" or not any(each.param_groups for each in optimizers):
            Casting(module, self.mpcore_bridge.policy).set_modes()
            return model, optimizers, schedulers
        self.mpcore_bridge.optimizers = [self.mpcore_bridge.wrap(module, optimizer) for optimizer in optimizers]
        self._came_half = any(weight.came_as in HALF for weight in weights_of(module).values())
        if isinstance(model, DistributedDataParallel):  # Its buckets were built for the fp32 weights.
            internals.detach_ddp(model)
            strategy.model = module
            strategy.configure_ddp()
        return strategy.model, list(self.mpcore_bridge.optimizers), schedulers

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """The weights were loaded before wrapping, where a model that came in 16 bits rounded the fp32 norms."""
        if self._came_half and self._trainer.state.fn == "fit":
            self._trainer.strategy.load_model_state_dict(checkpoint, self._trainer.lightning_module.strict_loading)

    def forward_context(self) -> AbstractContextManager[Any]:
        """A `training_step` computes its loss outside any module, and so outside their autocast."""
        return self.mpcore_bridge.autocast(self._trainer.strategy.root_device)

    def backward(self, tensor: Tensor, *args: Any, **options: Any) -> None:
        with self._without_autocast():
            self._own.backward(self.mpcore_bridge.scale(tensor), *args, **options)

    def optimizer_step(self, optimizer: Optimizer, model: Any, closure: Callable[[], Any], **options: Any) -> Any:
        def evaluate() -> Any:
            with self.forward_context():
                return closure()

        with self._without_autocast():
            return self._own.optimizer_step(optimizer, model, evaluate, **options)

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        self.mpcore_bridge.clip_norm(self.main_params(optimizer), clip_val)

    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        self.mpcore_bridge.clip_value(self.main_params(optimizer), clip_val)

    def _without_autocast(self) -> torch.autocast:
        """Under manual optimization, the backward pass and the step are inside `training_step`."""
        return torch.autocast(self._trainer.strategy.root_device.type, enabled=False)


class _EpochLoop(Extension):
    def update_lr_schedulers(self, interval: str, *args: Any, **options: Any) -> None:
        own: Any = super()
        optimizers = self.trainer.precision_plugin.mpcore_bridge.optimizers
        if interval != "step" or not any(optimizer.stats.skipped for optimizer in optimizers):
            own.update_lr_schedulers(interval, *args, **options)


class _Log(Extension):
    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        if not trainer.barebones:
            for name, value in trainer.precision_plugin.mpcore_bridge.metrics().items():
                module.log(name, float(value), on_step=True, on_epoch=False, batch_size=1)
