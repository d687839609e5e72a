"""What a forward pass gets when it reads an fp16 parameter: fp32 values, whose gradients are summed in fp32."""

import sys
from contextvars import ContextVar
from functools import partial
from typing import Any

import mxnet as mx
from mxnet.gluon import Parameter

from mpcore.mxnet._tensors import is_half, without_halves
from mpcore.mxnet._watched import WatchedGradient

# Inside a net's call, whether that call is recorded. None outside.
RECORDS: ContextVar[bool | None] = ContextVar("records", default=None)
SUBGRAPH = "__subgraph_name__"  # The attribute of the symbols in the body of a `foreach` or a `while_loop`.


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
    # Code that pauses a recorded call may be about to edit the array.
    return widened(used(parameter, array)) if RECORDS.get() in (False, mx.autograd.is_recording()) else array


def _var(parameter: Parameter) -> Any:
    symbol = type(parameter).var(parameter)
    by_gluon = sys._getframe(1).f_globals.get("__name__") == "mxnet.gluon.block"
    return symbol if by_gluon or RECORDS.get() is None or not is_half(parameter) else widened(symbol)
