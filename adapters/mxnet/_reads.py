"""What a forward pass gets when it reads an fp16 parameter: fp32 values, whose gradients are summed in fp32."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, partialmethod
from typing import Any

import mxnet as mx
from mxnet.gluon import Parameter

from mpcore.mxnet._modules import shape_of
from mpcore.mxnet._subclass import subclass
from mpcore.mxnet._tensors import is_half, without_halves
from mpcore.mxnet._watched import WatchedGradient

IN_CALL = ContextVar("in_call", default=False)  # Of a net, in this thread.
SUBGRAPH = "__subgraph_name__"  # The attribute of the symbols in the body of a `foreach` or a `while_loop`.
_EDITS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


def stand_in(parameter: Parameter) -> None:
    """For a block's own code, which may fetch any of the net's parameters."""
    for method, function in (("data", _data), ("var", _var)):
        if is_half(parameter):
            vars(parameter).setdefault(method, partial(function, parameter))
        elif isinstance(vars(parameter).get(method), partial):
            del vars(parameter)[method]


def used(parameter: Parameter, value: Any) -> Any:
    """The parameter's array, for one more use."""
    if mx.autograd.is_recording() and parameter._grad and is_half(parameter):
        for array, gradient in zip(parameter._data, WatchedGradient.of(parameter), strict=True):
            if array is value:
                return gradient.use()
    return value


def widened(value: Any) -> Any:
    """An array or a symbol. A graph merges these casts, and they stay outside its loops, so it sums in fp32."""
    if not isinstance(value, mx.sym.Symbol):
        return without_halves(value)
    plain = value.as_nd_ndarray()
    result = mx.sym.cast(plain, dtype="float32", attr={SUBGRAPH: ""})
    return result if plain is value else result.as_np_ndarray()


def _data(parameter: Parameter, ctx: mx.Context | None = None) -> Any:
    array, caller = type(parameter).data(parameter, ctx), sys._getframe(1)
    if caller.f_globals.get("__name__") == "mxnet.gluon.block":  # Gluon fetches it for a layer, or for a graph.
        return used(parameter, array) if caller.f_code.co_name in ("_call_cached_op", "<listcomp>") else array
    if not IN_CALL.get() or not is_half(parameter):
        return array
    wide = widened(used(parameter, array))
    if not mx.autograd.is_recording():
        subclass(wide, **{name: partialmethod(_edit, getattr(type(wide), name), parameter) for name in _EDITS})
    return wide


def _edit(wide: Any, method: Callable[..., Any], parameter: Parameter, *args: Any) -> Any:
    """An edit of the widened copy is one of the parameter. That of a slice ends in an assignment to the whole."""
    result = method(wide, *args)
    if wide.shape == shape_of(parameter):
        with mx.autograd.pause():
            parameter.set_data(wide)
    return result


def _var(parameter: Parameter) -> Any:
    symbol = type(parameter).var(parameter)
    by_gluon = sys._getframe(1).f_globals.get("__name__") == "mxnet.gluon.block"
    return symbol if by_gluon or not IN_CALL.get() or not is_half(parameter) else widened(symbol)
