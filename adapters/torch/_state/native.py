"""The state dict of the user's own optimizer, as it would be over fp32 parameters."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mpcore.torch._base import internals
from mpcore.torch._base.shards import is_sharded
from mpcore.torch._base.tensors import laid_out_as, map_tensors
from mpcore.torch._step.inner import InnerOptimizer
from mpcore.torch._step.on_masters import copy_on_masters, shapes, showing

RECORD, MASTER = "mpcore", "mpcore_master"  # Our keys in a group, and in a parameter's state.


def export(inner: InnerOptimizer) -> dict[str, Any]:
    """This changes nothing."""
    native = copy_on_masters(inner).state_dict()
    for place, entry in list(native["state"].items()) if inner.dialect else ():
        if isinstance(step := entry.get("step"), Tensor):  # The fused path's counts are views of one tensor.
            keys = entry.keys() & {"step", *inner.dialect.carried.values()} if inner.dialect else ()
            native["state"][place] = entry | {key: torch.as_tensor(entry[key]).to("cpu", copy=True) for key in keys}
            if inner.unstepped and inner.parameters[place] in inner.unstepped and step == 0:
                del native["state"][place]
    return native


def restore(inner: InnerOptimizer, native: dict[str, Any], *, exact: bool) -> None:
    """If `exact`, its floats have the dtypes that they should keep."""
    saved = native.get("state", {})
    inner.conform(saved, native.get("param_groups", ()))
    inner.drop_unstepped()
    for place, weight in enumerate(inner.weights):
        if weight.access:  # Without its master, a parameter that is frozen just now would have its state rounded.
            weight.match_parameter(trained=place in saved)
    with showing(shapes(inner), are_masters=False):
        inner.optimizer.load_state_dict(_by_parameter(inner, native) if _has_stock_loader(inner) else native)
        for place, wide in enumerate(inner.listed()):
            if not isinstance(state := inner.optimizer.state.get(wide), dict):
                continue
            for key, value in saved[place].items() if isinstance(saved.get(place), dict) else ():
                if key in state and key != "step" and _is_mangled(value, exact and not inner.dialect):
                    state[key] = map_tensors(partial(Tensor.to, device=wide.device), value)
            for key, value in state.items() if is_sharded(wide) else ():
                if isinstance(value, Tensor) and key != "step" and value.shape == wide.shape:
                    state[key] = laid_out_as(wide.detach(), value, value.dtype)  # It may have come whole.
    if inner.slots != "fp32":  # Another loader may have widened them.
        inner.conform(inner.optimizer.state, inner.optimizer.param_groups)


def _is_step(key: object) -> bool:
    return key == "step"


def _has_stock_loader(inner: InnerOptimizer) -> bool:
    is_stock = getattr(inner.optimizer.load_state_dict, "__func__", None) is Optimizer.load_state_dict
    return is_stock and not internals.optimizer_hooks(inner.optimizer, "load_state_dict_pre")


def _by_parameter(inner: InnerOptimizer, native: dict[str, Any]) -> dict[str, Any]:
    """The state as PyTorch's loader would place it. It searches all the groups for each tensor, unless that is done."""
    parameters, saved = inner.listed(), native["state"]
    state = {key: entry for key, entry in saved.items() if key not in range(len(parameters))}
    for group in native["param_groups"]:
        for place in filter(saved.__contains__, group["params"]):
            wide, entry = parameters[place], saved[place]
            dtype = wide.dtype if wide.is_floating_point() and inner.slots == "fp32" else None
            state[wide] = placed = map_tensors(partial(Tensor.to, device=wide.device, dtype=dtype), entry, _is_step)
            if isinstance(entry, dict) and isinstance(step := entry.get("step"), Tensor):
                on_device = group.get("fused") or group.get("capturable")
                state[wide] = placed | {"step": step.to(wide.device, torch.float32) if on_device else step}
    return native | {"state": state}


def _is_mangled(value: Any, exact: bool) -> bool:
    """Whether PyTorch's loader spoils `value`: it casts every tensor, and takes strings for sequences."""
    if isinstance(value, Tensor):
        return value.dtype is not torch.float32 and (exact or not value.is_floating_point())
    if isinstance(value, dict | list | tuple):
        return any(_is_mangled(item, exact) for item in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, str)


def is_standard(native: object) -> bool:
    return isinstance(native, Mapping) and {"state", "param_groups"} <= native.keys()


def split(native: Mapping[str, Any]) -> tuple[dict[int, Any], dict[str, Any]]:
    """Its state by the place of the parameter, and all the rest but its groups."""
    if not is_standard(native):
        return {}, {"whole": dict(native)}
    index = {saved: place for place, saved in enumerate(i for g in native["param_groups"] for i in g["params"])}
    rest = {
        "top": {key: value for key, value in native.items() if key not in ("state", "param_groups")},
        "state": {key: value for key, value in native["state"].items() if key not in index},
    }
    state = {index[key]: value for key, value in native["state"].items() if key in index}
    return state, {key: value for key, value in rest.items() if value}


def join(
    inner: InnerOptimizer, state: Mapping[int, Any], groups: Sequence[Mapping[str, Any]], rest: Mapping[str, Any]
) -> Any:
    """The inverse of `split`, with the hyperparameters of `groups`."""
    if "whole" in rest:
        return rest["whole"]
    packed = [{**saved, "params": list(places)} for saved, (_, places) in zip(groups, inner.groups(), strict=True)]
    return {**rest.get("top", {}), "state": {**state, **rest.get("state", {})}, "param_groups": packed}


def hyperparameters(inner: InnerOptimizer, native: Mapping[str, Any]) -> list[dict[str, Any]]:
    groups = native["param_groups"] if is_standard(native) else inner.optimizer.param_groups
    return [{key: value for key, value in group.items() if key not in ("params", RECORD)} for group in groups]
