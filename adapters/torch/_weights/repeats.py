"""Sums a 16-bit weight's gradient in fp32 where one backward pass adds many terms to it.

That happens inside a lookup, whose rows repeat, and between the uses of a weight at many time steps. Both are found in
autograd's graph and mended by hooks on its nodes, so the forward pass is the stock one and copies no table.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mpcore.torch._base import internals
from mpcore.torch._base.tensors import HALF, map_tensors

_LOOKUPS = {f"{name}Backward0" for name in ("Embedding", "EmbeddingBag", "Index", "IndexSelect", "Gather", "Take")}
# What their backward passes call.
_SCATTERS = ("bag_backward", "bag_dense_backward", "index_put", "index_add", "scatter_add", "aten::put")
_TABLE_FIRST = (Tensor.__getitem__, Tensor.index_select, torch.index_select, Tensor.gather, torch.gather)
_TABLE_SECOND = (nn.functional.embedding, nn.functional.embedding_bag)
_SCALINGS = ("MulBackward0", "DivBackward0")
_FEW, _MANY = 3, 16  # Up to `_MANY` terms lose about one bit. A weight with more than `_FEW` may soon have more.
_PERIOD = 100
_MENDED = "mpcore_mended"

_searches: weakref.WeakValueDictionary[int, "_Search"] = weakref.WeakValueDictionary()  # By backward pass.


class Repeats:
    """Searches the first two backward passes, and now and then another. Once one has needed it, it searches all."""

    def __init__(self) -> None:
        self._left, self._calls, self._has_searched, self._is_needed = 2, 0, False, False

    @internals.never_compile_within
    def watch(self, output: Any) -> None:
        if internals.backward_task() == -1:  # And not a recomputation.
            self._calls += 1
            self._left = max(self._left - self._has_searched, self._calls % _PERIOD == 0)
            self._has_searched = False
        for node in _nodes(output) if self._left or self._is_needed else ():
            node.register_prehook(self._search)

    @internals.never_compile_within
    def _search(self, _: Any) -> None:
        if not torch.compiler.is_compiling() and (start := internals.running_node()):
            search = _searches.get(task := internals.backward_task()) or _searches.setdefault(task, _Search())
            search.extend(start)
            self._has_searched, self._is_needed = True, self._is_needed or search.was_needed


class _Search:
    """One backward pass, which keeps this alive."""

    def __init__(self) -> None:
        self.was_needed = False
        self._seen: set[Any] = {None}
        self._uses: dict[Any, list[tuple[Any, int]]] = defaultdict(list)
        self._sums: dict[Any, _Sum] = defaultdict(_Sum)
        self._handles: list[Any] = []
        internals.at_end_of_backward(self._end)

    def extend(self, start: Any) -> None:
        limit = _FEW if self._uses else _MANY  # From a later start on, uses are found only one by one.
        for node in _behind([start], self._seen):
            self.was_needed |= _mend_lookup(node)
            for place, edge in enumerate(node.next_functions):
                uses = self._uses[key := (*edge, internals.slice_taken(node))]  # Each expert's slice has one term.
                uses.append((node, place))
                if len(uses) > _FEW and _is_weight(*edge):
                    self.was_needed = True
                    for user, slot in uses[-1:] if key in self._sums else uses if len(uses) > limit else ():
                        self._handles.append(user.register_hook(self._sums[key].hook(slot)))

    def _end(self) -> None:
        for handle in self._handles:  # A graph that was retained is searched again.
            handle.remove()


class _Sum:
    """Autograd adds a weight's terms in 16 bits. Each is given what that sum lacks so far of the fp32 one."""

    def __init__(self) -> None:
        self._sums: tuple[Tensor, Tensor] | None = None
        self._left = 0

    def hook(self, place: int) -> Any:
        self._left += 1
        return partial(self._add, place)

    @internals.never_compile_within
    def _add(self, place: int, terms: tuple[Any, ...], _: Any) -> Any:
        term, sums = terms[place], self._sums
        self._left -= 1
        if term is not None and term.layout is torch.strided:
            if sums:
                exact = sums[0] + term
                term = (exact - sums[1]).to(term.dtype)
            sums = (exact, sums[1] + term) if sums else (term.float(), term)
        self._sums = sums if self._left else None
        return *terms[:place], term, *terms[place + 1 :]


@internals.never_compile_within
def mend_lookups(output: Any, inputs: Any) -> None:
    """For the call of a table's own layer, so that an ordinary model needs no search."""
    for node in _behind(_nodes(output), {None, *_nodes(inputs)}):
        _mend_lookup(node)


def _mend_lookup(node: Any) -> bool:
    if type(node).__name__ not in _LOOKUPS or _MENDED in node.metadata or not _is_weight(*node.next_functions[0]):
        return False
    node.metadata[_MENDED] = True
    node.register_prehook(_scatter_in_fp32)
    return True


@internals.never_compile_within
def _scatter_in_fp32(_: Any) -> None:
    if not torch.compiler.is_compiling():
        internals.dispatch_in_this_node(_WideScatters())  # type: ignore[no-untyped-call]


class _WideScatters(internals.DispatchMode):
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, first = function.name(), kwargs or {}, args[0] if args else None
        if type(first) is not Tensor or first.dtype not in HALF or not first.numel():
            return function(*args, **kwargs)
        if function is torch.ops.aten.embedding_dense_backward.default:
            # The first of the rows that share an index takes their sum, which needs no fp32 tensor of a table's size.
            indices = args[1].flatten().contiguous()
            ordered, order = indices.sort(stable=True)
            rows = first.reshape(len(indices), -1).float()
            sums = function(rows, order[torch.searchsorted(ordered, indices)], len(indices), -1, args[4])
            return function(sums.to(first.dtype), indices, *args[2:4], False)
        if not any(scatter in name for scatter in _SCATTERS):
            return function(*args, **kwargs)
        result = function(*map_tensors(_widen, args), **kwargs)
        return first.copy_(result) if name.partition(".")[0].endswith("_") else result.to(first.dtype)


class TracedLookups(TorchFunctionMode):
    """For torch.compile, whose graph has no such nodes. Inductor fuses an embedding's cast into its lookup."""

    @internals.never_compile_within
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, place = kwargs or {}, 1 if function in _TABLE_SECOND else 0 if function in _TABLE_FIRST else None
        table = args[place] if place is not None and args and torch.compiler.is_dynamo_compiling() else None
        if not isinstance(table, nn.Parameter) or table.dtype not in HALF or kwargs.get("max_norm") is not None:
            return function(*args, **kwargs)
        args, kwargs = map_tensors(_widen, (args, kwargs))
        return function(*args, **kwargs).to(table.dtype)


def _is_weight(node: Any, output: int) -> bool:
    """Whether this is a 16-bit weight, or such a view or function of one as autocast would leave in fp32."""
    if node is None or internals.gradient_dtype(node, output) not in HALF:
        return False
    while not hasattr(node, "variable"):
        name, edges = type(node).__name__, node.next_functions
        sources = [source for source, _ in edges if source]
        if name in _LOOKUPS or len(sources) != 1 or (len(edges) > 1 and name not in _SCALINGS):
            return False
        node = sources[0]
    return isinstance(node.variable, nn.Parameter) and node.variable.dtype in HALF


def _nodes(value: Any) -> list[Any]:
    nodes: list[Any] = []
    map_tensors(lambda tensor: nodes.append(tensor.grad_fn) or tensor, value)  # type: ignore[func-returns-value]
    return list(filter(None, nodes))


def _behind(starts: Iterable[Any], seen: set[Any]) -> Iterator[Any]:
    waiting = list(starts)
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            waiting += [source for source, _ in node.next_functions]


def _widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF else tensor
