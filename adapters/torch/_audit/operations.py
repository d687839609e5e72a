"""What a pass does, operation by operation: its matrix products, what is left in fp32, and its memory."""

import math
import weakref
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpcore._policy import Policy
from mpcore.torch._audit.layers import follow
from mpcore.torch._audit.subject import Subject, tensors_in
from mpcore.torch._base import internals
from mpcore.torch._base.tensors import HALF, map_tensors, widened

# Where the two factors begin among an operation's arguments.
_FACTORS = {"mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "baddbmm": 1, "addmv": 1, "_addmm_activation": 1}


class Product(NamedTuple):
    """A matrix product, a convolution or an attention."""

    layer: str
    half: bool
    flops: int
    rows: int  # These grow with the batch.
    sizes: tuple[int, ...]  # Tensor cores want these to be multiples of 8.


class Operations(internals.DispatchMode):
    """The record of one pass."""

    def __init__(self, subject: Subject, policy: Policy) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.count = 0
        self.products: list[Product] = []
        self.written = 0  # Bytes.
        self.written_wide = Counter[str]()  # Those in fp32 or wider, and those of conversions, by operation.
        self._layers = [""]
        model = subject.build(policy)
        follow(model, lambda name, _: self._layers.append(name), self._leave)
        run = subject.prepare(model)
        self._held = self.memory = sum(_storages([*model.parameters(), *model.buffers()]).values())
        with self:
            run()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = func(*args, **(kwargs or {}))
        except RuntimeError:  # A sparse product counts on autocast inside it, which does not reach below a mode.
            result = func(*map_tensors(widened, args), **(kwargs or {}))
        inputs, outputs = tensors_in((args, kwargs)), [x for x in tensors_in(result) if _is_dense(x)]
        given = _storages(inputs)
        for storage, size in _storages(outputs).items():
            if storage not in given:
                self._held += size
                weakref.finalize(storage, self._release, size)
        self.memory = max(self.memory, self._held)
        if outputs and inputs and not func.is_view and func is not internals.UNSAFE_VIEW:
            self._note(func.overloadpacket.__name__, args, inputs[0], outputs[0])
        return result

    def _note(self, name: str, args: Any, first: Tensor, output: Tensor) -> None:
        self.count += 1
        if not output.is_floating_point():
            return
        self.written += output.nbytes
        if name == "_to_copy" and first.dtype is not output.dtype:
            self.written_wide["conversions"] += output.nbytes
        elif output.dtype not in HALF:
            self.written_wide[name.strip("_").removeprefix("native_")] += output.nbytes
        if _is_dense(first) and (work := _work(name, args, output)):
            self.products.append(Product(self._layers[-1], output.dtype in HALF, *work))

    def _leave(self, name: str, output: Any) -> None:
        self._layers.pop()

    def _release(self, size: int) -> None:
        self._held -= size


def _work(name: str, args: Any, output: Tensor) -> tuple[int, int, tuple[int, ...]] | None:
    """The arithmetic, the rows and the sizes of an operation that tensor cores could run."""
    if name in _FACTORS:
        left, right = args[_FACTORS[name] :][:2]
        inner = left.shape[-1]
        return 2 * output.numel() * inner, math.prod(left.shape[:-1]), tuple(right.shape[-2:])
    if name == "convolution":
        source, weight, transposed = args[0], args[1], args[6]
        positions = source if transposed else output
        rows = len(positions) * math.prod(positions.shape[2:])
        return 2 * rows * weight.numel(), rows, (source.shape[1], output.shape[1])
    if name.startswith("_scaled_dot_product"):
        query, key = args[:2]
        return 4 * query.numel() * key.shape[-2], math.prod(query.shape[:-1]), (query.shape[-1],)
    return None


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _storages(tensors: list[Tensor]) -> dict[torch.UntypedStorage, int]:
    storages = (tensor.untyped_storage() for tensor in tensors if _is_dense(tensor))
    return {storage: storage.nbytes() for storage in storages}
