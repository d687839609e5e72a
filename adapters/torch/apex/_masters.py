"""The masters as apex shows them: in the optimizer's groups, in place of the 16-bit parameters."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import is_
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from mpcore.torch._base.internals import subclasses_ignored, version
from mpcore.torch._base.tensors import HALF
from mpcore.torch._step.engine import Engine
from mpcore.torch._weights.weight import Weight


class ShownMaster(nn.Parameter):
    """A master's memory, under a version that counts the script's edits alone, those through `.data` too."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.detach().copy_(value)


def gradients_of(masters: Iterable[Tensor]) -> list[Tensor | None]:
    with subclasses_ignored():  # Or each access to a subclass takes three times as long.
        return [master.grad for master in masters]


def set_gradients(masters: Iterable[Tensor], gradients: Iterable[Tensor | None]) -> None:
    with subclasses_ignored():
        for master, gradient in zip(masters, gradients, strict=False):
            master.grad = gradient


class Masters:
    def __init__(self, engine: Engine, *, shown: bool) -> None:
        """Unless they are `shown`, the groups keep the model's parameters."""
        self._engine, self._inner, self._shown = engine, engine.inners[0], shown
        self.weights: list[Weight] = []  # The 16-bit ones,
        self.parameters: list[Tensor] = []  # their parameters,
        self.masters: list[ShownMaster] = []  # and their masters.
        self.listed: list[Tensor] = []  # What the groups hold.
        self.layout: list[Any] = []  # Replaced whenever these lists are.
        self._to_masters = self._to_parameters = _Swap()
        self._addresses: list[int] = []
        self._versions: list[int] = []
        self._edits: list[int] = []
        self.edited = False  # Whether the script had edited masters before the last step.

    def stand(self) -> bool:
        """Whether no parameter has joined, left or moved."""
        return _same(self._inner.listed(), self.listed) and not self._moved()

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Inside this block the optimizer holds the model's parameters, as the engine expects."""
        self._to_parameters(self._inner.optimizer)
        try:
            self._follow()
            yield
        finally:
            self._to_masters(self._inner.optimizer)

    def take_loads(self, *, by_value: bool = False) -> None:
        """Bring up to date the masters of weights that were loaded or edited: through `.data` too, if `by_value`."""
        if (versions := list(map(version, self.parameters))) != self._versions or by_value:
            for index, (now, before) in enumerate(zip(versions, self._versions, strict=True)):
                if now != before or (by_value and version(self.masters[index]) == self._edits[index]):
                    self.weights[index].reconcile()
                    self._edits[index] = version(self.masters[index])
            self._versions = versions

    def reconcile(self, *, low_bits: bool) -> None:
        """Before a step. A master that the script edited wins over a weight that it did not."""
        self.take_loads()
        with subclasses_ignored():
            edits = list(map(version, self.masters))
        self.edited = edits != self._edits
        if self.edited or not low_bits:
            for weight, master, now, before in zip(self.weights, self.masters, edits, self._edits, strict=True):
                if now != before:
                    weight.assign(master.detach().clone())
                elif not low_bits and not now:
                    weight.assign(weight.parameter.detach())
            self._edits = edits

    def mark(self) -> None:
        """What has changed so far was no edit."""
        self._versions = list(map(version, self.parameters))

    def _moved(self) -> bool:
        return list(map(Tensor.data_ptr, self._inner.parameters)) != self._addresses

    def _follow(self) -> None:
        self._engine.sync()
        inner = self._inner
        if self.layout and self.layout[0] is inner.weights and not self._moved():
            return
        inner.match_parameters()
        known = dict(zip(self.weights, zip(self.masters, self._versions, self._edits, strict=True), strict=True))
        self.weights = [weight for weight in inner.weights if weight.parameter.dtype in HALF]
        self.parameters, self.masters, self._versions, self._edits = [w.parameter for w in self.weights], [], [], []
        for weight in self.weights:
            weight.match_parameter(trained=True)
            assert weight.master.stored is not None
            memory = weight.master.stored.data  # With a version of its own.
            master, seen, edits = known.get(weight) or (ShownMaster(memory), version(weight.parameter), 0)
            if master.data_ptr() != memory.data_ptr():
                master.grad = None
                Tensor.data.__set__(master, memory)  # type: ignore[attr-defined]
            vars(master).update(vars(weight.parameter))
            master.requires_grad_(weight.parameter.requires_grad)
            self.masters.append(master)
            self._versions.append(seen)
            self._edits.append(edits)
        if self._shown:
            self._to_masters = _Swap(self.parameters, self.masters)
            self._to_parameters = _Swap(self.masters, self.parameters)
        self.listed = self._to_masters.replaced(inner.parameters)
        self._addresses, self.layout = list(map(Tensor.data_ptr, inner.parameters)), [inner.weights]


class _Swap:
    """Replaces tensors in an optimizer's groups, and among the keys of its state."""

    def __init__(self, old: Sequence[Tensor] = (), new: Sequence[Tensor] = ()) -> None:
        self._replacements = dict(zip(map(id, old), new, strict=True))
        self._seen: list[Any] = []  # The state that was last met, and what it became: tensors are slow to hash.
        self._state: dict[Any, Any] = {}

    def replaced(self, keys: Collection[Any]) -> list[Any]:
        return list(map(self._replacements.get, map(id, keys), keys))

    def __call__(self, optimizer: Optimizer) -> None:
        if self._replacements:
            for group in optimizer.param_groups:
                group["params"][:] = self.replaced(group["params"])
            state = optimizer.state
            if not _same(items := [*state, *state.values()], self._seen):
                self._seen, self._state = items, dict(zip(self.replaced(state), state.values(), strict=True))
            state.clear()
            state.update(self._state)


def _same(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))
