"""A file for `torch.load`, with the state dicts of a model, an optimizer and a GradScaler."""

import math
import re
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mpcore._errors import CheckpointError, listing, show
from mpcore._policy import scale_settings
from mpcore.checkpoint.export import optimizer_state
from mpcore.checkpoint.export.output import Output, Part, Raw, instructions, named, pickled
from mpcore.checkpoint.foreign import fill_gaps
from mpcore.checkpoint.foreign.request import Request
from mpcore.checkpoint.moving import names
from mpcore.checkpoint.moving.conventions import Target
from mpcore.checkpoint.parsers.inert_pickle import Inert
from mpcore.checkpoint.parsers.torch_files import STORAGES
from mpcore.checkpoint.schema import Contents, Entry, Group, Optimizer, State
from mpcore.checkpoint.tensor import Stored, from_numpy
from mpcore.checkpoint.values import untagged
from mpcore.dialects.torch_optimizers import DECOUPLED, DIALECTS

FRAMEWORK = "torch"
SUFFIXES = ("",)
_CLASSES = {name.lower(): name for name in DIALECTS}  # By rule.
_IMPLEMENTATION = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}


def outputs(contents: Contents, request: Request) -> list[Output]:
    is_native = contents.framework == FRAMEWORK
    order = list(contents.weights)
    if not is_native:
        keeps_order = contents.framework == "mxnet" and fill_gaps.IMPORTED in contents.native
        order = optimizer_state.in_order(order if keeps_order else sorted(order, key=_as_torch_orders), request)
    entries = {name: contents.weights[name] for name in order} | contents.buffers
    model = tensors_of(entries, contents.framework) | (contents.native.get("modules", {}) if is_native else {})
    top: dict[Any, Any] = {"model": OrderedDict(model)}
    made = [_state_dict(saved, contents.framework, order, request) for saved in contents.optimizers]
    if made:
        top |= {"optimizers": made} if made[1:] else {"optimizer": made[0]}
        top |= _scaler(contents.optimizers[0])
    if contents.extra is not None:
        fits = isinstance(contents.extra, dict) and top.keys().isdisjoint(contents.extra)
        top |= contents.extra if fits else {"extra": contents.extra}
    return [_archive(untagged(top))]


def tensors_of(entries: Mapping[str, Entry], framework: str) -> dict[str, Stored]:
    """A model's state dict, from the `framework` that saved it."""
    tensors = {alias: x.tensor for name, x in entries.items() for alias in (name, *x.aliases)}
    for name in () if framework == FRAMEWORK else (name for name in entries if names.role(name) == "running_mean"):
        tensors[names.join(names.split(name)[0], "num_batches_tracked")] = from_numpy(np.zeros((), np.int64))
    return tensors


def _as_torch_orders(name: str) -> Any:
    """A recurrent layer has its levels and directions in turn, and in each the input's tensor before the state's."""
    module, role = names.split(name)[0], names.role(name)
    level = "".join(re.findall(r"_l[0-9]+(?:_reverse)?$", role))
    return names.natural(module), names.natural(level), "weight" not in role, "_hh" in role, name


def _state_dict(saved: Optimizer, framework: str, order: list[str], request: Request) -> dict[str, Any]:
    classes = {group.optimizer for group in saved.groups}
    if len(classes) > 1 and framework == FRAMEWORK:
        raise CheckpointError(
            f"expected one optimizer's state, found {listing(sorted(classes))}. {optimizer_state.ALONE}"
        )
    undecided = any(map(fill_gaps.is_undecided, saved.groups))
    if framework != FRAMEWORK or "RuleOptimizer" in classes or (undecided and request.hints.rule):
        saved = replace(saved, groups=[optimizer_state.with_rule(group, framework, request) for group in saved.groups])
        saved = optimizer_state.converted(saved, (framework, FRAMEWORK), _target, request)
        groups = [replace(x, optimizer=_CLASSES[x.rule or ""], native=_hyperparameters(x)) for x in saved.groups]
        saved = replace(saved, groups=groups, native=None)
    elif foreign := [x.optimizer for x in saved.groups if x.optimizer.startswith(("Fused", "unknown"))]:
        request.note("exact", f"The state is written as the optimizer {show(foreign[0])} had it, for that class.")
    rank = {name: k for k, name in enumerate(order)}
    state, packed, first = dict[int, Any](), list[dict[str, Any]](), 0
    for group in saved.groups:
        members = list(group.names) if framework == FRAMEWORK else sorted(group.names, key=rank.__getitem__)
        places = range(first, first := first + len(members))
        packed.append(group.native | {"params": list(places), "param_names": members})
        entries = {k: _entry(group, saved.state[x]) for k, x in zip(places, members, strict=True) if x in saved.state}
        state |= {place: entry for place, entry in entries.items() if entry}
    if framework != FRAMEWORK:
        written = "; ".join(listing(group["param_names"]) for group in packed[:3])
        request.note(
            "exact" if request.hints.order else "approximate",
            f"torch matches state by position, and it is written for {written}. If model.parameters() has another "
            f"order, pass that as --order FILE, or build each group of torch.optim.{saved.groups[0].optimizer} from "
            "the saved one: [model.get_parameter(name) for name in group['param_names']].",
        )
    rest = (saved.native or [{}])[0]
    return dict(rest.get("whole") or rest.get("top", {}) | {"state": state, "param_groups": packed})


def _hyperparameters(group: Group) -> dict[str, Any]:
    if group.rule not in _CLASSES:
        raise CheckpointError(f"torch has no optimizer for the rule {show(group.rule)}. {optimizer_state.ALONE}")
    dialect = DIALECTS[_CLASSES[group.rule]]
    scheduled = {key: group.native[key] for key in ("initial_lr", "max_lr", "min_lr") if key in group.native}
    decoupled = {DECOUPLED: group.rule == "adamw"} if group.rule in ("adam", "adamw") else {}
    if group.options.get("momentum_decay", 0) is None:
        raise CheckpointError(f"torch's NAdam has no constant momentum, as this run has. {optimizer_state.ALONE}")
    values = dialect.group(group.options | {"momentum": group.options.get("momentum") or 0.0})
    return values | decoupled | _IMPLEMENTATION | scheduled


def _target(group: Group) -> Target:
    values, name = _hyperparameters(group), _CLASSES[group.rule or ""]
    return Target.of(name, DIALECTS[name].rule(values))


def _entry(group: Group, state: State) -> Any:
    if None in state.native:
        return state.native[None]
    if not group.options or not state.slots:  # The slots of an unknown class have its own names.
        return state.native | state.slots
    dialect = DIALECTS[_CLASSES.get(group.rule or "", "Adam")]
    values = dialect.definition(**group.options).carried_after(state.step or 0) if dialect.carried else {}
    carried = {dialect.carried[key]: np.array(value, np.float32) for key, value in values.items()}
    step = {} if state.step is None or group.rule == "sgd" else {"step": np.array(state.step, np.float32)}
    return step | carried | {dialect.slots[slot]: tensor for slot, tensor in state.slots.items()} | state.native


def _scaler(saved: Optimizer) -> dict[str, Any]:
    policy, state = saved.progress.policy, saved.progress.scaler
    if policy.dtype != "fp16":
        return {}
    settings = {
        key: getattr(scale_settings(policy), key) for key in ("growth_factor", "backoff_factor", "growth_interval")
    }
    return {"scaler": {"scale": state.scale, **settings, "_growth_tracker": state.clean}}


def _archive(top: Any) -> Output:
    keys: dict[Stored, str] = {}  # Tied tensors share a storage.
    kinds = {dtype: kind for kind, dtype in reversed(STORAGES.items())}

    def tensor(stored: Stored) -> Inert:
        if stored.dtype not in kinds:  # Such as a random key of JAX's.
            stored = from_numpy(stored.numpy().astype(np.int64)) if stored.dtype[0] == "U" else stored
        if stored.dtype not in kinds:
            raise CheckpointError(f"a tensor has the dtype {stored.dtype}, which cannot be written for torch.")
        kind, key = Raw([named(f"torch.{kinds[stored.dtype]}")]), keys.setdefault(stored, str(len(keys)))
        storage = Raw([*instructions(("storage", kind, key, "cpu", math.prod(stored.shape)), tensor), b"Q"])
        strides = tuple(math.prod(stored.shape[k + 1 :]) for k in range(len(stored.shape)))
        return Inert("torch._utils._rebuild_tensor_v2", (storage, 0, stored.shape, strides, False, OrderedDict()))

    pickle = b"".join(part for part in pickled(top, 2, tensor) if isinstance(part, bytes))
    records: dict[str, Part] = {
        "data.pkl": pickle,
        "byteorder": b"little",
        **{f"data/{key}": x for x, key in keys.items()},
    }
    return Output(records={f"archive/{name}": part for name, part in (records | {"version": b"3\n"}).items()})
