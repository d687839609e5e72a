"""The forward pass of one net: its layers' products run in fp16, and everything else sees fp32.

Gluon's hooks cannot replace an argument, so these stand in for the methods of one block, not of its class.
They work on symbols too, and so become part of a hybridized graph.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, HybridBlock, Parameter, SymbolBlock, nn, rnn

from mpcore.mxnet import _reads
from mpcore.mxnet._modules import is_stock, multiplies, own_parameters, walk
from mpcore.mxnet._products import Operators
from mpcore.mxnet._tensors import converted, is_half, precision, without_halves
from mpcore.mxnet._watched import note_passes
from mpcore.mxnet._weight import Weight

METHODS = ("forward", "hybrid_forward", "_call_cached_op", "_get_graph")
_DTYPES_DIFFER = (
    "Under mpcore a block's arrays are in fp32, even where a parameter's `dtype` is float16. Cast to float32, or name "
    "that parameter in Policy(keep_fp32=...)."
)


def install(net: Block, *, active: bool, training: bool) -> None:
    """Replace any earlier stand-ins. Unless `active`, only remove them."""
    for _, block in walk(net):
        for method in METHODS:
            if type(vars(block).get(method)).__module__.startswith("mpcore."):
                del vars(block)[method]
        methods = ["forward"]
        if isinstance(block, HybridBlock):
            methods = ["hybrid_forward", "_get_graph", "_call_cached_op" if is_stock(block, "forward") else "forward"]
            block._clear_cached_op()
        if isinstance(block, SymbolBlock) and training:  # It may be given a weight's fp32 twin.
            pin_dtypes(block, filter(is_half, own_parameters(block)))
        for parameter in own_parameters(block):
            _reads.stand_in(parameter)
        for method in methods if active else ():
            vars(block).setdefault(method, Forward(block, method, block is net, training))


def pin_dtypes(block: SymbolBlock, parameters: Iterable[Parameter]) -> None:
    """Have an imported graph, which has no layers, go on reading these parameters in the dtypes that they have now."""
    pinned = vars(block).setdefault("_mpcore_dtypes", {})
    if new := {p.name: np.dtype(p.dtype).name for p in parameters if p.name not in pinned}:
        inputs, graph = block._cached_graph
        casts = {name: mx.sym.cast(mx.sym.var(name), dtype=dtype) for name, dtype in new.items()}
        block._cached_graph = inputs, graph(**casts)
        pinned.update(new)


@dataclass(eq=False)
class Forward:
    """One `method` of a block. It gets its arrays and parameters in fp32, and the net returns fp32."""

    block: Block
    method: str
    is_root: bool = False
    training: bool = True
    calls: int = 0  # Since a graph last began.

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        forward = partial(getattr(type(self.block), self.method), self.block)
        if self.method == "_get_graph":
            for _, block in () if self.block._cached_graph else walk(self.block):
                if isinstance(stand_in := vars(block).get("hybrid_forward"), Forward):
                    stand_in.calls = 0
            return forward(*args)
        if self.training and mx.autograd.is_recording():
            note_passes(self._parameters())
        if not self._is_fp16_graph():
            args = without_halves(args)
        for parameter in own_parameters(self.block) if self.method == "forward" else ():
            _reads.stand_in(parameter)  # It may have been cast since `install`.
        outer = _reads.IN_CALL.set(True)
        try:
            result = (partial(self._hybrid, forward) if self.method == "hybrid_forward" else forward)(*args, **keywords)
        except mx.MXNetError as error:
            if "float16" in str(error) and _DTYPES_DIFFER not in getattr(error, "__notes__", ()):
                error.add_note(_DTYPES_DIFFER)
            raise
        finally:
            _reads.IN_CALL.reset(outer)
        return without_halves(result) if self.is_root else result

    def _hybrid(self, forward: Callable[..., Any], F: Any, /, *args: Any, **keywords: Any) -> Any:
        block, own = self.block, self.block._reg_params
        halves = [name for name in own if name in keywords and is_half(own[name])]
        if halves and not self.training and isinstance(block, nn.Embedding) and is_stock(block, "hybrid_forward"):
            return converted(forward(F, *args, **keywords), ["float32"])  # No gradient is summed, so the rows will do.
        if self.training:
            keywords |= {name: _reads.used(own[name], keywords[name]) for name in halves}
        if multiplies(block):
            rounds = all(Weight.of(p).is_rounded for name, p in own.items() if not name.endswith("bias"))
            sums = self.training and F is mx.sym and self._repeats()
            F = self._rounding(F) if rounds else Operators(F, [self._wide()] if halves else [], None)
            if len(halves) == len(own) and not sums:  # The operators cast them.
                halves = []
        return forward(F, *args, **keywords | {name: _reads.widened(keywords[name]) for name in halves})

    def _repeats(self) -> bool:
        """Whether a graph may use the layer many times. A recurrent layer joins its parameters, in one dtype."""
        in_loop = mx.sym.var("probe").attr(_reads.SUBGRAPH)
        return bool(self.calls or in_loop or isinstance(self.block, rnn.rnn_layer._RNNLayer))

    def _rounding(self, F: Any) -> Operators:
        self.calls += 1
        if not self._on_gpu():  # A CPU has no fp16 products, so it multiplies the rounded values in a wider dtype.
            return Operators(F, ["float16", self._wide()], None)
        # With one cast for all its uses, a weight's gradient would be summed in fp16.
        return Operators(F, ["float16"], f"{self.block.prefix}{self.calls}")

    def _parameters(self) -> list[Parameter]:
        if self.method == "_call_cached_op":
            return [item for is_input, item in self.block._cached_op_args if not is_input]
        return own_parameters(self.block)

    def _is_fp16_graph(self) -> bool:
        if not isinstance(self.block, SymbolBlock):
            return False
        pinned = vars(self.block).get("_mpcore_dtypes", {})
        return any(precision(pinned.get(p.name, p.dtype)) == "fp16" for p in own_parameters(self.block))

    def _on_gpu(self) -> bool:
        known = (p for p in self.block._reg_params.values() if p._data or p._deferred_init)
        return any(context.device_type == "gpu" for parameter in known for context in parameter.list_ctx())

    def _wide(self) -> str:
        # oneDNN fails in the backward pass of a transposed convolution whose weight was cast. It has no float64.
        return "float64" if getattr(self.block, "_op_name", "").lower() == "deconvolution" else "float32"
