"""Where in a training pass values first stop being finite."""

from collections import Counter
from collections.abc import Container, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpcore._diagnosis import Fault
from mpcore.torch._audit.drift import unmasked
from mpcore.torch._audit.watching import tensors_in
from mpcore.torch._base.tensors import widened


class _Output(NamedTuple):
    not_finite: int
    irregular: int  # With the values that are masks.


class Trace:
    """Counts what is not finite in each output. Each node of the graph is charged to the module that made it."""

    def __init__(self, stack: ExitStack) -> None:
        self.running: list[str] = []
        self.outputs: dict[tuple[str, int], _Output] = {}  # By the module and the number of its call, in order.
        self.spoiled: list[str | None] = []  # The owners of the nodes whose gradients were not finite, in order.
        self._stack, self._calls, self._nodes = stack, Counter[str](), set[Any]()
        self._is_forward = True

    def enter(self, name: str, inputs: Any) -> None:
        self._watch(inputs)
        self.running.append(name)

    def leave(self, name: str, output: Any) -> None:
        self._watch(output)
        self.running.pop()
        if self._is_forward:  # And not its repetition under activation checkpointing.
            values = _values(output)
            counts = (sum(x.numel() - int(test(x).sum()) for x in values) for test in (torch.isfinite, unmasked))
            self.outputs[name, self._calls[name]] = _Output(*counts)
            self._calls[name] += 1

    def end_forward(self, loss: Tensor) -> None:
        self._is_forward = False
        self.running.clear()
        self._watch(loss)

    def fault(self, fp32: "Trace", *, fp32_is_finite: bool, is_finite: bool) -> Fault | None:
        """If fp32's loss and gradients are finite, its infinities are meant, as a mask's are."""
        for key, found in self.outputs.items():
            expected = fp32.outputs.get(key, _Output(0, 0))
            if found.not_finite > (expected.irregular if fp32_is_finite else 0):
                return Fault(key[0], in_output=True, in_fp32=bool(expected.not_finite) and not fp32_is_finite)
        for name in () if is_finite else self.spoiled:
            if name is not None:
                in_fp32 = name in fp32.spoiled and not fp32_is_finite
                return Fault(name, in_output=False, in_fp32=in_fp32, from_loss=self.spoiled[0] is None)
        return None

    def _watch(self, value: Any) -> None:
        owner = self.running[-1] if self.running else None
        for tensor in tensors_in(value):
            for node in nodes_behind(tensor, self._nodes):
                self._nodes.add(node)
                if node.next_functions:
                    self._stack.enter_context(node.register_hook(partial(self._after_node, owner)))

    def _after_node(self, owner: str | None, produced: Any, received: Any) -> None:
        if owner not in self.spoiled and not all(x.isfinite().all() for x in _values(produced)):
            self.spoiled.append(owner)


def nodes_behind(tensor: Tensor, known: Container[Any] = ()) -> Iterator[Any]:
    seen, waiting = set[Any](), list[Any]([tensor.grad_fn])
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen and node not in known:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            yield node


def _values(value: Any) -> list[Tensor]:
    tensors = [x for x in tensors_in(value) if x.is_floating_point() and x.element_size() > 1]
    tensors = [torch.func.debug_unwrap(x.detach()) for x in tensors]  # Under `vmap` no value could be read.
    return [widened(x).values() if x.layout is not torch.strided or x.is_nested else x for x in tensors]
