"""What a pass does, operation by operation: its matrix products, what is left in fp32, and its memory."""

import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from mpcore._policy import Policy
from mpcore.torch._audit.products import Products, is_dense
from mpcore.torch._audit.subject import Subject
from mpcore.torch._audit.watching import follow, tensors_in
from mpcore.torch._base import internals
from mpcore.torch._base.tensors import HALF


class Operations(Products):
    """The record of one pass."""

    def __init__(self, subject: Subject, policy: Policy) -> None:
        super().__init__()
        self.count = 0
        self.written = 0  # Bytes.
        self.written_wide = Counter[str]()  # Those in fp32 or wider, and those of conversions, by operation.
        model = subject.build(policy)
        follow(model, self.enter, self.leave)
        run = subject.prepare(model)
        self._held = self.memory = sum(_storages([*model.parameters(), *model.buffers()]).values())
        with self:
            run()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        inputs, outputs = tensors_in((args, kwargs)), [x for x in tensors_in(result) if is_dense(x)]
        given = _storages(inputs)
        for storage, size in _storages(outputs).items():
            if storage not in given:
                self._held += size
                weakref.finalize(storage, self._release, size)
        self.memory = max(self.memory, self._held)
        if outputs and inputs and not func.is_view and func is not internals.UNSAFE_VIEW:
            self._note(func.overloadpacket.__name__, inputs[0], outputs[0])
        return result

    def _note(self, name: str, first: Tensor, output: Tensor) -> None:
        self.count += 1
        if not output.is_floating_point():
            return
        self.written += output.nbytes
        if name == "_to_copy" and first.dtype is not output.dtype:
            self.written_wide["conversions"] += output.nbytes
        elif output.dtype not in HALF:
            self.written_wide[name.strip("_").removeprefix("native_")] += output.nbytes

    def _release(self, size: int) -> None:
        self._held -= size


def _storages(tensors: list[Tensor]) -> dict[torch.UntypedStorage, int]:
    storages = (tensor.untyped_storage() for tensor in tensors if is_dense(tensor))
    return {storage: storage.nbytes() for storage in storages}
