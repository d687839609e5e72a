"""The masters as apex shows them: in the optimizer's groups, in place of the 16-bit parameters."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

from mpcore.torch._tensors import HALF
from mpcore.torch._weight import Weight
from mpcore.torch.apex._engine import Engine

_version = attrgetter("_version")


class Master(nn.Parameter):
    """A master's memory, under a version that counts the script's edits alone, those through `.data` too."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.detach().copy_(value)


class Masters:
    def __init__(self, engine: Engine, *, shown: bool) -> None:
        """Unless they are `shown`, the groups keep the model's parameters."""
        self._engine, self._shown = engine, shown
        self.weights: list[Weight] = []  # The 16-bit ones,
        self.parameters: list[Tensor] = []  # their parameters,
        self.masters: list[Master] = []  # and their masters.
        self.listed: list[Tensor] = []  # What the groups hold.
        self.layout: list[Any] = []  # Replaced whenever these lists are.
        self._to_masters: dict[int, Tensor] = {}
        self._to_parameters: dict[int, Tensor] = {}
        self._addresses: list[int] = []
        self._versions: list[int] = []
        self._edits: list[int] = []

    def stand(self) -> bool:
        """Whether no parameter has joined, left or moved."""
        now = self._engine.part.listed()
        return len(now) == len(self.listed) and all(map(is_, now, self.listed)) and not self._moved()

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Inside this block the optimizer holds the model's parameters, as the engine expects."""
        self._swap(self._to_parameters)
        try:
            self._follow()
            yield
            self._follow()
        finally:
            self._swap(self._to_masters)

    def take_loads(self) -> None:
        """Bring up to date the masters of weights that were loaded or edited."""
        if (versions := list(map(_version, self.parameters))) != self._versions:
            for index, (now, before) in enumerate(zip(versions, self._versions, strict=True)):
                if now != before:
                    self.weights[index].settle()
                    self._edits[index] = self.masters[index]._version
            self._versions = versions

    def settle(self, *, low_bits: bool) -> None:
        """Before a step. A master that the script edited wins over a weight that it did not."""
        self.take_loads()
        edits = list(map(_version, self.masters))
        if edits != self._edits or not low_bits:
            for weight, master, now, before in zip(self.weights, self.masters, edits, self._edits, strict=True):
                if now != before:
                    weight.assign(master.detach().clone())
                elif not low_bits and not now:
                    weight.assign(weight.parameter.detach())

    def mark(self) -> None:
        """What has changed so far was no edit."""
        self._versions, self._edits = list(map(_version, self.parameters)), list(map(_version, self.masters))

    def _moved(self) -> bool:
        return list(map(Tensor.data_ptr, self._engine.part.parameters)) != self._addresses

    def _follow(self) -> None:
        self._engine._track()
        part = self._engine.part
        if self.layout and self.layout[0] is part.weights and not self._moved():
            return
        part.follow()
        known = dict(zip(self.weights, zip(self.masters, self._versions, self._edits, strict=True), strict=True))
        self.weights = [weight for weight in part.weights if weight.parameter.dtype in HALF]
        self.parameters, self.masters, self._versions, self._edits = [w.parameter for w in self.weights], [], [], []
        for weight in self.weights:
            weight.follow(trained=True)
            memory = weight.wide.data
            master, version, edits = known.get(weight) or (Master(memory), weight.parameter._version, 0)
            if master.data_ptr() != memory.data_ptr():
                master.grad = None
                Tensor.data.__set__(master, memory)  # type: ignore[attr-defined]
            vars(master).update(vars(weight.parameter))
            self.masters.append(master.requires_grad_(weight.parameter.requires_grad))
            self._versions.append(version)
            self._edits.append(edits)
        pairs = list(zip(self.parameters, self.masters, strict=True)) if self._shown else []
        self._to_masters = {id(parameter): master for parameter, master in pairs}
        self._to_parameters = {id(master): parameter for parameter, master in pairs}
        self.listed = [self._to_masters.get(id(parameter), parameter) for parameter in part.parameters]
        self._addresses, self.layout = list(map(Tensor.data_ptr, part.parameters)), [part.weights]

    def _swap(self, replacements: Mapping[int, Tensor]) -> None:
        def replaced(keys: Any) -> list[Any]:
            return list(map(replacements.get, map(id, keys), keys))

        if replacements:
            optimizer: torch.optim.Optimizer = self._engine.part.optimizer
            for group in optimizer.param_groups:
                group["params"][:] = replaced(group["params"])
            keys, entries = replaced(optimizer.state), list(optimizer.state.values())
            optimizer.state.clear()
            optimizer.state.update(zip(keys, entries, strict=True))
