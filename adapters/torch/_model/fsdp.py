"""Sharded models: what FSDP2 needs of us, and the libraries that we cannot work with."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn

from mpcore._errors import ConfigError, Error, show
from mpcore.torch._base import internals
from mpcore.torch._base.ranks import Ranks
from mpcore.torch._base.shards import is_sharded, ranks_of
from mpcore.torch._base.tensors import HALF, PRECISIONS

# By the name of a class: importing them all is slow.
_REFUSED = {
    "FullyShardedDataParallel": "FSDP1 (FullyShardedDataParallel)",
    "DeepSpeedEngine": "DeepSpeed (DeepSpeedEngine)",
}


def unsupported(engine: str) -> ConfigError:
    return ConfigError(
        f"{engine} manages the precision of its weights itself, so mpcore cannot be used with it. "
        "Use DDP or FSDP2, or leave mpcore out."
    )


def expose_parameters(model: nn.Module) -> None:
    """Make `model.parameters()` those that an optimizer holds, or refuse.

    After a forward pass, FSDP2 may leave gathered copies in their place.
    """
    for module in model.modules():
        for cls in type(module).__mro__:
            if engine := _REFUSED.get(cls.__name__):
                raise unsupported(engine)
        if internals.fsdp2_state(module):
            module.reshard()  # type: ignore[operator]
    for parameter in model.parameters():  # The module inside an engine.
        if hasattr(parameter, "ds_id"):
            raise unsupported("DeepSpeed")
        if internals.is_fsdp1_parameter(parameter):
            raise unsupported("FSDP1")


@contextmanager
def together(model: object, kind: type[Error]) -> Iterator[Ranks | None]:
    """The ranks that `model` is sharded over, if it is. They all leave this block well, or all with an error."""
    ranks = None
    if isinstance(model, nn.Module):  # The caller refuses anything else.
        expose_parameters(model)
        _check_cuts(model)
        ranks = ranks_of([*model.parameters(), *model.buffers()])
    with ranks.together(kind) if ranks else nullcontext():
        yield ranks


def _check_cuts(model: nn.Module) -> None:
    """Before 2.10, DTensor gathers a dimension in the wrong order if FSDP2 has cut it again, and unevenly."""
    for name, shard in model.named_parameters() if internals.RELEASE < (2, 10) else ():
        for axis, cut in enumerate(getattr(shard, "placements", ())):
            parts = getattr(cut, "split_factor", 0) * cast(Any, shard).device_mesh.size(axis)
            if parts and shard.shape[cut.dim] % parts:
                raise ConfigError(
                    f"{show(name)}: FSDP2 over tensor parallelism cuts {shard.shape[cut.dim]} rows into {parts} uneven "
                    f"parts, which torch {torch.__version__} saves and loads in the wrong order. Use torch 2.10 or "
                    f"later, or a size that {parts} divides."
                )


def mend_averaging(model: nn.Module) -> None:
    """Old releases may get FSDP2's average wrong: gloo sums in its place, and NCCL errs in a group of one."""
    module: Any
    for module in model.modules() if internals.RELEASE < (2, 11) else ():
        if internals.fsdp2_state(module):
            module.set_force_sum_reduction_for_comms(True)  # FSDP2 then divides by itself.


def check_not_sharded_since(model: nn.Module) -> None:
    expose_parameters(model)
    if any(map(is_sharded, model.parameters())):
        raise ConfigError(
            "The model was sharded after `wrap`, which replaced the optimizer's parameters. Shard it first, then "
            "build the optimizer, and wrap."
        )


def is_narrow_shard(parameter: Tensor) -> bool:
    """Whether it is to be trained, and cannot be its own master."""
    return parameter.dtype in HALF and is_sharded(parameter) and (parameter.requires_grad or parameter.grad is not None)


def too_narrow(name: str, parameter: Tensor) -> ConfigError:
    return ConfigError(
        f"{show(name)}: expected fp32 shards, which are the masters, found {parameter.dtype}. `wrap` widens only those "
        "that it is to train, in a model that has not yet run or loaded its optimizer. Call model.float() before "
        "sharding. To gather in 16 bits, give fully_shard a MixedPrecisionPolicy(param_dtype=...)."
    )


def may_widen(model: nn.Module) -> bool:
    """FSDP2 reads the shards' dtypes and addresses when it first gathers them, and never again."""
    if internals.is_inside_fsdp2(model) and not internals.fsdp2_state(model):
        return False  # A part of a larger unit, which we cannot see.
    return not any(map(internals.has_gathered, filter(None, map(internals.fsdp2_state, model.modules()))))


def widen(shard: Any) -> None:
    """In place, since an optimizer holds it."""
    wide, grad, shard.grad = shard.detach().float(), shard.grad, None
    internals.become(shard, wide)
    shard.grad = None if grad is None else grad.float()


def check_shard(name: str, parameter: Any) -> None:
    if is_narrow_shard(parameter):
        raise too_narrow(name, parameter)
    if parameter.device_mesh.get_coordinate() is None or any(each.is_partial() for each in parameter.placements):
        raise ConfigError(
            f"{show(name)}: expected a shard or a replica on this rank, found {parameter.placements} on "
            f"{parameter.device_mesh}. Give each rank a model of the parameters that it holds."
        )


def check_gathering(
    model: nn.Module, dtype: torch.dtype, fp32_modules: Collection[nn.Module], names: Mapping[Tensor, Sequence[str]]
) -> None:
    """Refuse a `MixedPrecisionPolicy` that contradicts a policy of `dtype`."""
    for module, gathered in _gathered_dtypes(model, None) if dtype in HALF else ():
        for parameter in filter(is_sharded, module.parameters(recurse=False)) if gathered in HALF else ():
            found = f"FSDP2's MixedPrecisionPolicy gathers {show(names[parameter][0])} in {PRECISIONS[gathered]}"
            if gathered is not dtype:
                raise ConfigError(f"{found}, but the precision is {PRECISIONS[dtype]}. Give both the same dtype.")
            if module in fp32_modules:
                raise ConfigError(
                    f"{found}, but it is to compute in fp32. Call fully_shard on that layer first, with no mp_policy."
                )


def _gathered_dtypes(module: Any, dtype: Any) -> Iterator[tuple[nn.Module, Any]]:
    if state := internals.fsdp2_state(module):
        dtype = internals.gathered_dtype(state)
    yield module, dtype
    for child in module.children():
        yield from _gathered_dtypes(child, dtype)
