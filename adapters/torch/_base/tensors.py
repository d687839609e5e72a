"""PyTorch's dtypes and tensors in the core's terms, and helpers over nested values."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor

from mpcore._dtypes import Array
from mpcore._errors import CheckpointError, show
from mpcore.checkpoint.tensor import CARRIERS, Stored
from mpcore.checkpoint.values import Tagged
from mpcore.torch._base import internals
from mpcore.torch._base.shards import is_sharded, local, share_of

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
PRECISIONS = {dtype: name for name, dtype in DTYPES.items()}
HALF = (torch.float16, torch.bfloat16)

TAGS = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64", torch.bool: "BOOL",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8",
    torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8",
}  # fmt: skip
_TAGGED = {tag: dtype for dtype, tag in TAGS.items()}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor is ordinary memory, unlike a sparse one or a subclass such as DTensor."""
    return type(tensor.data) is Tensor and tensor.layout is torch.strided and not tensor.is_meta


def bits(tensor: Tensor) -> Tensor:
    return tensor.view(_BITS[tensor.element_size()])


def rounds_to(wide: Tensor, narrow: Tensor) -> Tensor:
    """Where `wide`, rounded to the dtype of `narrow`, has the very bits of `narrow`."""
    return bits(wide.to(narrow.dtype)) == bits(narrow)


def exceeds_fp16(tensor: Tensor) -> bool:
    """Whether rounding to fp16 would make a finite value infinite."""
    if tensor.dtype is torch.float16 or not tensor.is_floating_point():
        return False
    return any((block.half().isinf() & block.isfinite()).any() for (block,) in blocks(tensor.detach()))


def widened(tensor: Tensor) -> Tensor:
    """A tensor in at least fp32. A sparse one's duplicates are summed only then, so they cannot overflow."""
    wide = tensor.detach().float() if tensor.dtype in HALF else tensor.detach()
    return wide.coalesce() if wide.is_sparse else wide


def beside(tensor: Tensor, number: float | Tensor) -> float | Tensor:
    """A number that may live on a device, where it can meet `tensor`."""
    return number.to(tensor.device) if isinstance(number, Tensor) else number


def same_layout(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape keep their elements in the same order in memory."""
    return (
        a.stride() == b.stride()
        or all(size <= 1 or x == y for size, x, y in zip(a.shape, a.stride(), b.stride(), strict=True))
        or a.numel() == 0
    )


def laid_out_as(model: Tensor, value: Tensor, dtype: torch.dtype) -> Tensor:
    """`value` in `dtype`, on the device and in the layout of `model`. It is copied only if it must be."""
    if value.dtype is dtype and value.device == model.device and _is_cut_as(model, value):
        return value
    return fill(torch.empty_like(model, dtype=dtype), value)


def _is_cut_as(model: Any, value: Any) -> bool:
    if not is_sharded(model):
        return same_layout(model, value)
    alike = is_sharded(value) and (value.device_mesh, value.placements) == (model.device_mesh, model.placements)
    return alike and same_layout(local(model), local(value))


def fill(target: Tensor, value: Tensor) -> Tensor:
    """`target.copy_(value)`, where a shard takes its part of a whole tensor."""
    if not is_sharded(target):
        return target.copy_(value)
    local(target).detach().copy_(share_of(target, value))
    return target


def to_numpy(tensor: Tensor) -> Array:
    """The carrier array of a tensor, sharing its memory where it can."""
    dense = tensor.detach().resolve_conj().resolve_neg().to("cpu", memory_format=torch.contiguous_format)
    return bits(dense).numpy().view(CARRIERS[TAGS[tensor.dtype]])


def from_numpy(array: Array, tag: str) -> Tensor:
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(_TAGGED[tag])


def fetch(tensor: Stored) -> Tensor:
    return from_numpy(tensor.fetch(), tensor.dtype)


def store(value: object) -> Stored | None:
    """A tensor as the checkpoint takes it, or None for any other value."""
    if not isinstance(value, Tensor):
        return None
    if type(value.data) is not Tensor:
        raise CheckpointError(
            f"expected a plain tensor, found a {type(value).__name__}, which only its own code could rebuild. "
            "Save the `state_dict()` that holds it with torch.save"
        )
    if value.dtype not in TAGS or not is_plain(value):
        raise CheckpointError(
            f"expected a dense tensor of a dtype that safetensors has, found a {type(value).__name__} "
            f"with {value.dtype} and {value.layout} on {value.device}"
        )
    return Stored(TAGS[value.dtype], tuple(value.shape), lambda: to_numpy(value))


def describe(value: object) -> Stored | Tagged | None:
    """One of PyTorch's objects inside a nested value, as the checkpoint takes it. `revive` is the inverse."""
    if isinstance(value, torch.dtype | torch.device):
        return Tagged(f"torch.{type(value).__name__}", str(value))
    if isinstance(value, Tensor) and value.is_sparse:
        parts = internals.sparse_indices(value), internals.sparse_values(value)
        return Tagged("torch.sparse", (*parts, tuple(value.shape), value.is_coalesced()))
    return store(value)


def revive(saved: Stored | Tagged) -> Any:
    if isinstance(saved, Stored):
        return fetch(saved)
    try:
        if saved.kind == "torch.sparse":
            *parts, coalesced = saved.content
            return torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, check_invariants=True)
        if saved.kind == "torch.device":
            return torch.device(saved.content)
        return {str(x): x for x in vars(torch).values() if isinstance(x, torch.dtype)}[saved.content]
    except (RuntimeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"this PyTorch cannot make its {show(saved.kind)}: {show(error)}.") from None


def blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching small views of tensors of one shape, so that work on them needs no large temporaries."""
    first = tensors[0]
    limit = 1 << (18 if first.is_cpu else 24)
    if first.numel() <= limit:
        yield tensors
    elif len(first) == 1:
        yield from blocks(*(tensor[0] for tensor in tensors))
    else:
        rows = max(1, limit * len(first) // first.numel())
        for views in zip(*(tensor.split(rows) for tensor in tensors), strict=True):
            yield from blocks(*views)


def map_tensors(change: Callable[[Tensor], Any], value: Any, skip: Callable[[Any], bool] | None = None) -> Any:
    """`value` with `change` applied to its tensors, but for those under a key that `skip` names.

    Containers keep their types, and one in which nothing changes is not copied.
    """
    return _mapped(change, value, skip)[0]


def _mapped(change: Callable[[Tensor], Any], value: Any, skip: Callable[[Any], bool] | None) -> tuple[Any, bool]:
    # Changes are reported, not found with `is`, which torch.compile cannot trace on containers.
    if isinstance(value, Tensor):
        result = change(value)
        return result, result is not value
    if value is None or isinstance(value, (str, int, float)):  # Dynamo 2.10 cannot ask whether these are dataclasses.
        return value, False
    if isinstance(value, MutableMapping):
        items = dict(value.items())
    elif isinstance(value, (list, tuple)):  # Dynamo 2.8 cannot trace a union.
        items = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    else:
        return value, False
    mapped = {key: _mapped(change, item, skip) for key, item in items.items() if not (skip and skip(key))}
    changes = {key: item for key, (item, changed) in mapped.items() if changed}
    if not changes:
        return value, False
    if isinstance(value, tuple):
        values = list((items | changes).values())
        return (type(value)(*values) if hasattr(value, "_fields") else type(value)(values)), True
    if type(value) in (dict, list):
        return (items | changes if isinstance(value, dict) else list((items | changes).values())), True
    result = copy.copy(value)
    for key, item in (items | changes).items():  # Under torch.compile, the copy of a mapping may be empty.
        if isinstance(result, (MutableMapping, list)):
            result[key] = item
        else:
            object.__setattr__(result, key, item)  # A dataclass may be frozen.
    return result, True
