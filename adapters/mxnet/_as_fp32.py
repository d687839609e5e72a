"""A net in training as a plain fp32 net, for the length of a block.

All that mpcore hangs on the net and its parameters is put aside, so a copy that is made inside is a plain net too.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, HybridBlock, Parameter, SymbolBlock
from mxnet.gluon.rnn.rnn_layer import _RNNLayer
from mxnet.ndarray import NDArray

from mpcore._errors import ConfigError, no_average, show
from mpcore.mxnet import _autocast
from mpcore.mxnet._averages import Averages
from mpcore.mxnet._engine import Engine, engine_of
from mpcore.mxnet._modules import LENT, own_parameters, parameter_names, refuse_lent, walk
from mpcore.mxnet._tensors import classic, dithered, is_half, rounded, widened
from mpcore.mxnet._weight import Weight

_BLOCK_STAND_INS = (*_autocast.METHODS, "load_parameters")
_PARAMETER_STAND_INS = (
    *("_mpcore", "cast", "set_data", "data", "var"),
    *("_load_init", "_finish_deferred_init", "_init_grad", "_reduce", LENT),
)
_ARRAYS = ("_data", "_grad", "_grad_req", "_ctx_list", "_ctx_map", "_dtype")
_GRAPH = ("_cached_graph", "_cached_op", "_cached_op_args")


@contextmanager
def as_fp32(engine: Engine, *, average: bool) -> Iterator[None]:
    shown = "averages" if average else "masters"
    if average and engine.inner.averages.decay is None:
        raise no_average()
    if engine.access.lent == shown:
        yield
        return
    stack = ExitStack()
    try:
        with engine.access.reading(), mx.autograd.pause():
            _enter(stack, engine, shown)
        yield
    finally:
        with engine.access.held(), mx.autograd.pause():
            stack.close()


def _enter(stack: ExitStack, engine: Engine, shown: str) -> None:
    inner = engine.inner
    names = {p: each[0] for p, each in parameter_names(engine.net).items()}
    names |= dict(zip(inner.parameters, inner.names, strict=True))
    refuse_lent(names, "Another as_fp32")
    for each in {engine, *filter(None, (engine_of(parameter._trainer) for parameter in names))}:
        each.true_scale.collect()
        stack.callback(setattr, each.access, "lent", None)
        each.access.lent = shown

    blocks = list(dict.fromkeys(block for _, block in walk(engine.net)))
    graphs = stack.enter_context(ExitStack())  # It ends last, when the net has its casts again.
    for block in blocks:
        if isinstance(block, SymbolBlock):
            _autocast.pin_dtypes(block, filter(is_half, own_parameters(block)))
        if isinstance(block, _RNNLayer):  # Its first states have the dtype of its last cast.
            stack.callback(setattr, block, "_dtype", block._dtype)
            block._dtype = np.promote_types(block._dtype, np.float32).name
        stack.enter_context(_put_aside(block, [k for k in _BLOCK_STAND_INS if _is_ours(vars(block).get(k))]))
    averaged = {inner.parameters[place]: place for place in inner.averages.places if shown == "averages"}
    for parameter, name in names.items():
        weight = Weight.of(parameter)
        if parameter._data is None:
            if averaged.get(parameter) in inner.averages.arrays:
                raise ConfigError(f"{show(name)} has no shape yet to show its average in. Load the parameters first.")
            stack.enter_context(_deferred(weight))
        elif parameter in averaged:
            stack.enter_context(_on_average(weight, inner.averages, averaged[parameter]))
        else:
            stack.enter_context(_on_masters(weight, name, engine.progress.scaler.steps))
    for block in blocks:
        if isinstance(block, HybridBlock):
            graphs.enter_context(_traced_anew(block))


@contextmanager
def _on_masters(weight: Weight, name: str, steps: int) -> Iterator[None]:
    arrays = list(map(classic, weight.parameter._data))
    if weight.masters:
        weight.match_parameter()
    for replica, master in enumerate(weight.masters):
        weight.value(replica).copyto(master)
    shown = weight.masters or (list(map(widened, arrays)) if weight.is_half else arrays)
    try:
        with _showing(weight.parameter, shown):
            yield
    finally:
        if weight.is_half and (weight.masters or not all(map(_equal, arrays, shown))):
            for replica, array in enumerate(weight.parameter._data):
                value = shown[min(replica, len(shown) - 1)]
                # At random, as an update is, or a small edit would be lost. No step has a negative count.
                (dithered(value, name, -1 - steps) if weight.dithers else value).copyto(classic(array))
            if not weight.masters:
                weight.restore(shown[0])


@contextmanager
def _on_average(weight: Weight, averages: Averages, place: int) -> Iterator[None]:
    parameter, started = weight.parameter, averages.arrays.get(place)
    average = weight.value() if started is None else averages.placed(place)
    weight.parameter = copy.copy(parameter)  # So `masters()` and a save still find the true run.
    try:
        with _showing(parameter, [average.as_in_context(context) for context in parameter.list_ctx()]):
            yield
    finally:
        weight.parameter = parameter
        if started is None and not _equal(average, weight.value()):
            averages.replace(place, average)


@contextmanager
def _showing(parameter: Parameter, arrays: list[NDArray]) -> Iterator[None]:
    """The parameter has the memory of these `arrays`, which take all its edits, and gradients of its own."""
    own, is_numpy = {key: vars(parameter)[key] for key in _ARRAYS}, isinstance(parameter._data[0], mx.np.ndarray)
    views = [NDArray.detach(array) for array in arrays]
    views = [view.as_np_ndarray() for view in views] if is_numpy else views
    try:
        with _plain(parameter):
            parameter._data = views
            parameter._dtype = np.float32 if is_half(parameter) else parameter._dtype
            with mx.np_shape(is_numpy or mx.is_np_shape()), mx.util.np_array(is_numpy):
                parameter._init_grad()
            yield
    finally:
        edited, contexts, grad_req = parameter._data, parameter._ctx_list, parameter.grad_req
        vars(parameter).update(own)
        if edited and edited is not views:  # It was initialized again, moved, cast or frozen.
            for replica, array in enumerate(arrays):
                value = classic(edited[min(replica, len(edited) - 1)]).astype(array.dtype)
                if not _equal(value, rounded(array)):  # A cast for an export is no edit.
                    array[:] = value
        if grad_req != parameter.grad_req:
            parameter.grad_req = grad_req
        if contexts != parameter._ctx_list:
            parameter.reset_ctx(contexts)


@contextmanager
def _deferred(weight: Weight) -> Iterator[None]:
    """A parameter without values, which it may get inside."""
    parameter, loaded, dtype = weight.parameter, weight.masters, weight.parameter.dtype
    weight.convert(np.float32 if weight.is_half else dtype)
    try:
        with _plain(parameter):
            yield
    finally:
        if parameter._data is not None:
            parameter._data = [array.detach() for array in parameter._data]
            parameter._init_grad()
        weight.convert(dtype)
        weight.masters = loaded or weight.masters


@contextmanager
def _plain(parameter: Parameter) -> Iterator[None]:
    reduce = _Reduce(parameter, parameter._reduce)
    with _put_aside(parameter, [*_PARAMETER_STAND_INS, "_trainer", "_var"]):
        vars(parameter).update({"_trainer": None, "_var": None, "_reduce": reduce, LENT: _Mark()})
        yield


class _Mark:
    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()  # A copy is not lent.


@dataclass
class _Reduce:
    """The one stand-in that stays, so that a file has the exact values of several contexts."""

    parameter: Parameter
    stand_in: Callable[[], NDArray]

    def __call__(self) -> NDArray:
        return self.stand_in()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (Parameter._reduce, self.parameter)  # A copy has Gluon's own.


@contextmanager
def _put_aside(holder: Block | Parameter, keys: list[str]) -> Iterator[None]:
    fields = vars(holder)
    aside = {key: fields.pop(key) for key in keys if key in fields}
    try:
        yield
    finally:
        for key in keys:
            fields.pop(key, None)
        fields.update(aside)


@contextmanager
def _traced_anew(block: HybridBlock) -> Iterator[None]:
    """A hybridized block gets a graph without casts. Its own comes back, unless the block is changed inside."""
    own, graph = {key: vars(block)[key] for key in _GRAPH}, None
    try:
        _trace(block)
        graph, flags = block._cached_graph, block._flags
        yield
    finally:
        is_same = block._cached_graph is graph and block._flags is flags and not isinstance(block, SymbolBlock)
        if graph is None or is_same:
            vars(block).update(own)
        else:
            _trace(block)


def _trace(block: HybridBlock) -> None:
    """Replace the block's graph, so that `export` needs no forward pass first. A backend would need real inputs."""
    has_run = block._cached_op_args and not block._backend
    inputs = iter(block._cached_graph[0] if has_run else ())

    def arguments(form: Any) -> Any:
        if isinstance(form, list) or form < 0:
            return None if form == -1 else list(map(arguments, form))
        return mx.np.zeros(1) if isinstance(next(inputs), mx.sym.np._Symbol) else mx.nd.zeros(1)

    block._clear_cached_op()
    if has_run:
        block._build_cache(*arguments(block._in_format))
        block._cached_op = None  # It cannot be copied, and the first call builds it.


def _is_ours(stand_in: Any) -> bool:
    return str(getattr(getattr(stand_in, "func", stand_in), "__module__", "")).startswith("mpcore.")


def _equal(one: NDArray, other: NDArray) -> bool:
    return np.array_equal(one.asnumpy(), other.asnumpy(), equal_nan=True)
