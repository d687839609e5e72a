"""Casts around the layers of one net. MXNet promotes no dtype, and on a CPU multiplies no fp16 matrices.

Gluon's hooks cannot replace an argument, so a cast stands in for the forward method of one block, not of its class.
It works on symbols too, and so becomes part of a hybridized graph.
"""

from collections.abc import Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, HybridBlock, Parameter, SymbolBlock, nn, rnn

from mpcore.mxnet._modules import is_buffer, is_norm, own_parameters, walk
from mpcore.mxnet._tensors import precision

_BATCH_NORMS = (nn.BatchNorm, nn.BatchNormReLU)  # They take either width.
_LAYERS = (nn.Dense, nn.conv_layers._Conv, nn.PReLU, rnn.HybridRecurrentCell, rnn.rnn_layer._RNNLayer)


def install(net: Block, witness: Parameter | None, kept: Set[Parameter]) -> None:
    """Replace any earlier casts. They act for as long as `witness`, one of the rounded parameters, is in fp16."""
    for _, block in walk(net):
        method = "hybrid_forward" if isinstance(block, HybridBlock) else "forward"
        if isinstance(vars(block).get(method), _Cast):
            del vars(block)[method]
        if witness and (widths := _widths(block, _is_stock(block, method), kept)):
            vars(block).setdefault(method, _Cast(block, method, witness, widths))
        if isinstance(block, HybridBlock):
            block._clear_cached_op()


def _is_stock(block: Block, method: str) -> bool:
    return bool(getattr(type(block), method).__module__.startswith("mxnet."))


class _Widths(NamedTuple):
    inputs: int | None  # How many of the arguments to cast, with the parameters. None is all.
    wide: bool  # Whether it computes in fp32 on a GPU too.
    output: str


def _widths(block: Block, stock: bool, kept: Set[Parameter]) -> _Widths | None:
    own = [p for p in own_parameters(block) if precision(p.dtype) and not is_buffer(p)]
    if not own or isinstance(block, SymbolBlock) or (stock and isinstance(block, _BATCH_NORMS)):
        return None
    if stock and isinstance(block, nn.Embedding):  # Its input holds indices, often as floats.
        rounds = precision(block.weight.dtype) == "fp32" and block.weight not in kept
        return _Widths(inputs=0, wide=True, output="float16") if rounds else None
    if kept >= set(own):
        return _Widths(inputs=None, wide=True, output="float32")
    if is_norm(block):
        return _Widths(inputs=None, wide=True, output="float16")
    if stock and isinstance(block, _LAYERS):  # The data, and a recurrent layer's state.
        return _Widths(inputs=2, wide=False, output="float16")
    if all(precision(p.dtype) == "fp32" for p in own) and not block._children:  # Such as one outside the trainer.
        return _Widths(inputs=None, wide=True, output="float16")
    return None  # What a user's own block takes is not known.


@dataclass(eq=False)
class _Cast:
    block: Block
    method: str
    witness: Parameter
    widths: _Widths

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        forward, (inputs, wide, output) = getattr(type(self.block), self.method), self.widths
        if precision(self.witness.dtype) != "fp16":  # After the user's own `net.cast("float32")`.
            return forward(self.block, *args, **keywords)
        if inputs != 0:
            first = int(self.method == "hybrid_forward")  # Which takes `F` first.
            last = len(args) if inputs is None else first + inputs
            dtype = "float32" if wide else "float16" if self._on_gpu() else self._on_cpu()
            args = (*args[:first], *self._cast(args[first:last], dtype), *args[last:])
            keywords = {key: self._cast(value, dtype) for key, value in keywords.items()}
        return self._cast(forward(self.block, *args, **keywords), output)

    def _on_gpu(self) -> bool:
        known = (p for p in own_parameters(self.block) if p._data or p._deferred_init)
        return any(context.device_type == "gpu" for parameter in known for context in parameter.list_ctx())

    def _on_cpu(self) -> str:
        # oneDNN fails in the backward pass of a transposed convolution whose weight was cast. It has no float64.
        return "float64" if getattr(self.block, "_op_name", "").lower() == "deconvolution" else "float32"

    def _cast(self, value: Any, dtype: str) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self._cast(item, dtype) for item in value)
        if isinstance(value, mx.nd.NDArray) and value.dtype != np.dtype(dtype) and np.dtype(value.dtype).kind == "f":
            operator = mx.nd.cast  # Not `astype`, whose backward pass ignores grad_req="add".
        elif isinstance(value, mx.sym.Symbol):
            # A symbol has no dtype yet. `amp_cast` spares integers, but `export` drops it.
            operator = mx.sym.cast if _is_stock(self.block, self.method) else mx.sym.amp_cast
        else:
            return value
        plain = value.as_nd_ndarray()
        cast = operator(plain, dtype=dtype)
        return cast if plain is value else cast.as_np_ndarray()
