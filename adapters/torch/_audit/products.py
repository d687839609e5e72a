"""The matrix products that a pass really runs, and their dtypes."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpcore.torch._audit.watching import tensors_in
from mpcore.torch._base import internals
from mpcore.torch._base.tensors import HALF, map_tensors, widened

# Where the two factors begin among an operation's arguments.
_FACTORS = {"mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "baddbmm": 1, "addmv": 1, "_addmm_activation": 1}


class Product(NamedTuple):
    """A matrix product, a convolution, an attention or a recurrent layer."""

    layer: str
    half: bool
    flops: int
    rows: int  # These grow with the batch.
    sizes: tuple[int, ...]  # Tensor cores want these to be multiples of 8.


class Products(internals.DispatchMode):
    """Lists those that run inside it. `enter` and `leave` are for `follow`."""

    supports_higher_order_operators = True  # Such as `cond`. What runs inside them is not seen.

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.products: list[Product] = []
        self._layers = [""]

    def enter(self, name: str, inputs: Any) -> None:
        self._layers.append(name)

    def leave(self, name: str, output: Any) -> None:
        self._layers.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = func(*args, **(kwargs or {}))
        except RuntimeError:  # A sparse product counts on autocast inside it, which does not reach below a mode.
            if all(map(is_dense, tensors_in(args))):
                raise
            result = func(*map_tensors(widened, args), **(kwargs or {}))
        inputs, outputs = tensors_in(args), tensors_in(result)
        counts = inputs and outputs and is_dense(inputs[0]) and is_dense(outputs[0]) and outputs[0].is_floating_point()
        if counts and (work := _work(func.__name__.partition(".")[0], args, outputs[0])):
            self.products.append(Product(self._layers[-1], outputs[0].dtype in HALF, *work))
        return result


def share_of(some: list[Product], every: list[Product]) -> float:
    return sum(product.flops for product in some) / max(sum(product.flops for product in every), 1)


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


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
    if name.startswith("_scaled_dot_product") and not name.endswith("backward"):
        query, key = args[:2]
        return 4 * query.numel() * key.shape[-2], math.prod(query.shape[:-1]), (query.shape[-1],)
    if name in ("mkldnn_rnn_layer", "_cudnn_rnn"):
        matrices = [x for x in (args[1] if name == "_cudnn_rnn" else args[1:3]) if x.ndim == 2]
        rows = math.prod(args[0].shape[:-1])
        return 2 * rows * sum(x.numel() for x in matrices), rows, tuple(x.shape[1] for x in matrices)
    return None
