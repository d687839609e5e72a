"""The names in nets that were pickled when activations were fp16. They run as they did until a `wrap` or a `cast`."""

import sys
from types import ModuleType
from typing import Any, NamedTuple

from mxnet.gluon import Block, Parameter

from mpcore.mxnet import _autocast
from mpcore.mxnet._accumulator import Accumulator
from mpcore.mxnet._engine import Route
from mpcore.mxnet._fused import FusedUpdater
from mpcore.mxnet._inner import InnerOptimizer
from mpcore.mxnet._tensors import converted, is_half


class _Widths(NamedTuple):
    inputs: int | None  # How many arguments hold data. None is all.
    wide: bool
    output: str


class _Cast:
    block: Block
    method: str
    witness: Parameter
    widths: _Widths

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        first = int(self.method == "hybrid_forward")  # Which takes `F` first.
        last = len(args) if self.widths.inputs is None else first + self.widths.inputs
        forward = _autocast.Forward(self.block, self.method)
        result = forward(*args[:first], *converted(args[first:last], ["float32"]), *args[last:], **keywords)
        return converted(result, [self.widths.output]) if is_half(self.witness) else result


class _Watched(list[Any]):
    """A parameter's gradients, between two micro-batches."""


_MOVED = {
    "_autocast._Cast": _Cast,
    "_autocast._Widths": _Widths,
    "_fused.Fused": FusedUpdater,
    "_gradient.Gradient": Accumulator,
    "_gradient._Watched": _Watched,
    "_part.Part": InnerOptimizer,
    "_step.Route": Route,
}

for _path, _value in _MOVED.items():
    _module, _, _name = f"mpcore.mxnet.{_path}".rpartition(".")
    setattr(sys.modules.setdefault(_module, ModuleType(_module)), _name, _value)
