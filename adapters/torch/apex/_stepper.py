"""mpcore's optimizer, stepping on gradients that it is handed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mpcore._policy import Policy
from mpcore.torch._model.casting import Casting
from mpcore.torch._optimizer import MixedOptimizer
from mpcore.torch._state import state_dict as _state_dict
from mpcore.torch._step import engine as _step
from mpcore.torch._step.inner import name_parts


class AmpStepper(MixedOptimizer):
    """It keeps the masters, checks and updates. The loss scale is amp's, so the policy has none."""

    def __init__(self, casting: Casting, optimizer: Optimizer, *, fused: bool | None = None) -> None:
        """Checks, and changes nothing before `start`."""
        super().__init__(casting, [optimizer], None, fused)
        self._route = self._routes[0]
        name_parts(self._parts, casting.names)
        casting.check(self.part.parameters)
        self._loaded_first = _state_dict.loaded_first(self.part)
        self._restored = False  # Whether a load has brought masters.

    @property
    def part(self) -> Any:
        return self._parts[0]

    def start(self, casting: Casting) -> Self:
        self._track(casting)
        if loaded := self._loaded_first:
            _state_dict.restore(self._parts, loaded, at_wrap=True)
            self._loaded_first, self._restored = None, bool(loaded.masters)
        return self

    def run(self, gradients: Sequence[Tensor | None] | None = None, checked: bool = False, /, **options: Any) -> Any:
        """Step on `gradients`, one for each parameter, or on their own `.grad`. `checked` ones are finite."""
        self._given, self._route.checked = None if gradients is None else [gradients], checked and not self._scaler.clip
        try:
            return self.step(**options)
        finally:
            self._given = None

    def apply(self, gradients: Sequence[Tensor | None]) -> None:
        """The bare update, which no hook takes for a step."""
        _step.step(self._routes, self._scaler, None, lambda: None, {}, [gradients])

    def skipped(self) -> bool:
        """Whether the last step was skipped. This waits for the device."""
        return bool(self._scaler.read().scaler.streak)

    def _restore(self, loaded: _state_dict.Loaded) -> None:
        self._forget_tables()
        _state_dict.restore(self._parts, loaded)
        self._restored |= bool(loaded.masters)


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
