"""mpcore under the Trainer of Hugging Face's transformers."""

from dataclasses import replace
from typing import Any, TypeVar

from mpcore._errors import ConfigError, show
from mpcore.torch import accelerate as on_accelerate
from mpcore.torch._base.tensors import HALF
from mpcore.torch._model.casting import Casting
from mpcore.torch._step.as_fp32 import masters_shown
from mpcore.torch._trainers.bridge import TrainerBridge
from mpcore.torch._trainers.extend import Extension, extend
from mpcore.torch._weights.weight import tracked

__all__ = ["wrap"]

_T = TypeVar("_T")


def wrap(trainer: _T, *, precision: Any, average: float | None = None, fused: bool | None = None) -> _T:
    """Make `trainer`, of any subclass, wrap its optimizer in place of its own mixed precision, and return it.

    `precision`, `average` and `fused` are those of `mpcore.torch.wrap`.
    """
    from transformers import Trainer

    if not isinstance(trainer, Trainer):
        raise ConfigError(f"trainer: expected a transformers.Trainer, found {show(type(trainer))}.")
    given: Any = trainer
    on_accelerate.wrap(given.accelerator, precision=precision, average=average, fused=fused)
    extend(given, _Trainer)
    return trainer


class _Trainer(Extension):
    """The Trainer prepares, scales and clips through its accelerator. This is what goes around that."""

    @property
    def _own(self) -> Any:
        return super()

    @property
    def mpcore_bridge(self) -> TrainerBridge:
        bridge: TrainerBridge = self.accelerator.mpcore_bridge
        return bridge

    def log(self, logs: dict[str, float], *args: Any, **options: Any) -> None:
        if "loss" in logs:
            logs |= self.mpcore_bridge.metrics()
        self._own.log(logs, *args, **options)

    def create_accelerator_and_postprocess(self) -> None:
        """Each trial of a hyperparameter search gets a new accelerator."""
        bridge = self.mpcore_bridge
        self._own.create_accelerator_and_postprocess()
        on_accelerate.wrap(self.accelerator, precision=bridge.policy, average=bridge.average, fused=bridge.fused)

    def save_model(self, *args: Any, **options: Any) -> None:
        with masters_shown(self.model):
            self._own.save_model(*args, **options)

    def _wrap_model(self, *args: Any, **options: Any) -> Any:
        """Under DataParallel, or DDP from an earlier `train`, the Trainer prepares the optimizer alone."""
        model = self._own._wrap_model(*args, **options)
        self.accelerator.mpcore_unprepared = [model]
        return model

    def _load_from_checkpoint(self, *args: Any, **options: Any) -> None:
        """This comes before wrapping, where a model that came in 16 bits would round the saved fp32 norms."""
        casting = Casting(self.model, self.mpcore_bridge.policy)
        narrow = [p for p in casting.names if p.requires_grad and p.dtype in HALF and casting.dtype(p) != p.dtype]
        if narrow and not self.is_fsdp_enabled:
            self._widened = list(map(tracked, narrow))  # Until `wrap`, they remember how they came.
            Casting(self.model, replace(casting.policy, master="param")).round(narrow)
        self._own._load_from_checkpoint(*args, **options)

    def _load_scaler(self, checkpoint: str | None) -> None:
        """The scale is in the optimizer's state. A GradScaler's file is of a run without mpcore."""

    def _has_mixed_mesh_grads(self, model: Any) -> bool:
        return False  # Or the Trainer would clip the scaled gradients by itself.
