"""An engine, stepping on gradients that it is handed."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer

from mpcore._policy import Policy
from mpcore._scaler import Clip
from mpcore.dialects.torch_optimizers import Dialect
from mpcore.torch._base.modules import parameter_names
from mpcore.torch._model.casting import Casting
from mpcore.torch._state import state_dict
from mpcore.torch._state.pending_load import PendingLoad
from mpcore.torch._step.engine import Engine
from mpcore.torch._step.inner import InnerOptimizer, list_parameters
from mpcore.torch._step.updater import Gradients


class AmpStepper:
    """Its engine keeps the masters, checks and updates. The loss scale is amp's, so the policy has none."""

    def __init__(
        self, casting: Casting, optimizer: Optimizer, *, fused: bool | None = None, dialect: Dialect | None = None
    ) -> None:
        """Checks, and changes nothing before `start`."""
        self.inner = InnerOptimizer(optimizer, dialect)
        self.engine = Engine(casting, [self.inner], fused=fused)
        casting.check(self.inner.parameters)
        self._loaded_first = state_dict.loaded_first([self.inner])
        self.has_loaded_masters = False

    def start(self, casting: Casting) -> Self:
        self.engine.sync(casting)
        if self._loaded_first:
            self._commit(self._loaded_first, at_wrap=True)
        return self

    def run(
        self, gradients: Gradients | None = None, checked: bool = False, clip: Clip | None = None, /, **options: Any
    ) -> Any:
        """Step on `gradients`, one for each parameter, or on their own `.grad`. `checked` ones are finite."""
        closure, given = options.pop("closure", None), None if gradients is None else [gradients]
        return self.engine.step(closure, options, gradients=given, clip=clip, checked=checked)

    def skipped(self) -> bool:
        """Whether the last step was skipped. This waits for the device."""
        return bool(self.engine.progress.scaler.streak)

    def state_dict_of(self, twin: Optimizer) -> dict[str, Any]:
        """`twin` is a copy of the optimizer that holds the model's parameters."""
        (inner := copy.copy(self.inner)).optimizer = twin
        list_parameters([inner], parameter_names(self.engine.model))
        with self.engine.access.reading():
            return state_dict.pack([inner], self.engine.progress)

    def load(self, saved: Mapping[str, Any]) -> None:
        self._commit(state_dict.unpack(saved, [self.inner]), at_wrap=False)

    def _commit(self, loaded: state_dict.Loaded, *, at_wrap: bool) -> None:
        PendingLoad({self.engine: loaded}, at_wrap=at_wrap, with_scaler=False).commit()
        self._loaded_first, self.has_loaded_masters = None, self.has_loaded_masters or bool(loaded.masters)


def without_model(optimizer: Optimizer) -> Casting:
    """For parameters whose model is unknown. They keep their dtypes, and the 16-bit ones get masters."""
    dtypes = {parameter.dtype for group in optimizer.param_groups for parameter in group["params"]}
    dtype = next((each for each in (torch.float16, torch.bfloat16) if each in dtypes), torch.float32)
    return Casting(nn.Module(), Policy(dtype, master="copy", loss_scale=None))


@contextmanager
def overlaid(target: object, attributes: Mapping[str, Any]) -> Iterator[None]:
    """Inside this block the object has these instance attributes, and lacks those that are None."""

    def put(values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            vars(target).pop(name, None) if value is None else vars(target).update({name: value})

    before = {name: vars(target).get(name) for name in attributes}
    put(attributes)
    try:
        yield
    finally:
        put(before)
