"""A wrapped optimizer's state dict: the ordinary one, which a plain optimizer can load and carry along.

A plain optimizer keeps unknown keys in a parameter's state and in a group, so ours go there:

- `state[i]["mpcore_master"]` is the master, and
- `group["mpcore"]` holds the names, the scaler, and `spare`: by name, a second reference to each tensor
  that would not survive a plain loader. That is a master with no state to go in, since optimizers take
  any entry to mean that they have initialised it, and whatever the loader would cast. It also
  holds any `averages`, by name.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mpcore._encodings import LARGEST_FP32
from mpcore._errors import CheckpointError, listing, show, warn
from mpcore._stats import Progress
from mpcore.checkpoint.tensor import Stored
from mpcore.torch._base.shards import is_sharded
from mpcore.torch._base.tensors import DTYPES, HALF, PRECISIONS, bits, map_tensors, rounds_to
from mpcore.torch._state import dcp, native
from mpcore.torch._state.native import MASTER, RECORD
from mpcore.torch._step import small_slots
from mpcore.torch._step.inner import InnerOptimizer
from mpcore.torch._weights.weight import Weight, waiting

VERSION = 1
# An empty dict in the record of a fresh optimizer. A distributed checkpoint neither saves it nor loads over it.
BLANK = "blank"
LEFT_FOR_WRAP = "_mpcore_progress"  # The attribute of a plain optimizer in which `load` leaves the scaler,
LEFT_AVERAGES = "_mpcore_averages"  # and that for the averages, by parameter.


@dataclass
class Loaded:
    """Saved state that has been checked against the live optimizers, and put in their order."""

    natives: list[dict[str, Any]] = field(default_factory=list)  # Each optimizer's own state dict.
    last_lrs: list[dict[int, Any]] = field(default_factory=list)
    masters: dict[str, Tensor] = field(default_factory=dict)
    rounded_to: dict[str, str] = field(default_factory=dict)  # By name, where that is not the run's dtype.
    # For each parameter that the saved run trained: its average, or None.
    averages: dict[Tensor, Tensor | Stored | None] = field(default_factory=dict)
    progress: Progress | None = None
    exact: bool = False  # Whether the dtypes of the state are the optimizer's own choice.
    is_on_disk: bool = False  # Then its tensors are yet to be read.


def pack(inners: Sequence[InnerOptimizer], progress: Progress, *, is_primed: bool = False) -> dict[str, Any]:
    """`is_primed` if a distributed checkpoint has had the optimizers make their state."""
    packed: dict[str, Any] = {"state": {}, "param_groups": []}
    offset = 0
    for inner in inners:
        state, rest = native.split(own := native.export(inner))
        if inner.dialect and inner.slots == "8bit":
            state = {place: small_slots.decoded(entry, inner.dialect) for place, entry in state.items()}
        if dcp.may_read():
            state = dcp.completed(inner, state)
        if len(inners) == 1:  # Where a plain optimizer of the same class looks for them.
            packed |= rest.pop("top", {})
            packed["state"] |= rest.pop("state", {})
        groups = zip(native.hyperparameters(inner, own), inner.groups(), strict=True)
        for position, (group, (_, places)) in enumerate(groups):
            record = {"version": VERSION, "names": [], "spare": {}, "last_lr": inner.last_lr(position)}
            group |= {"params": [], RECORD: record | ({"rest": rest} if rest and not position else {})}
            for place in places:
                entry, spare = _entry(inner, place, state.get(place))
                group["params"].append(offset + place)
                group[RECORD]["names"].append(inner.names[place])
                if rounded := _rounded_elsewhere(inner.weights[place]):
                    group[RECORD].setdefault("rounded_to", {})[inner.names[place]] = PRECISIONS[rounded[1]]
                if inner.averages.kept_for(weight := inner.weights[place]):
                    group[RECORD].setdefault("averages", {})[inner.names[place]] = inner.averages.peek(weight)
                if spare:
                    group[RECORD]["spare"][inner.names[place]] = spare
                if entry is not None:
                    packed["state"][offset + place] = entry
            packed["param_groups"].append(group)
        offset += len(inner.parameters)
    packed["param_groups"][0][RECORD]["progress"] = progress.to_plain()
    if not dcp.make_room(packed, inners) and not is_primed and not progress.scaler.steps:
        packed["param_groups"][0][RECORD][BLANK] = {}
    return packed


def _rounded_elsewhere(weight: Weight) -> tuple[Tensor, torch.dtype] | None:
    """The fp32 value of a weight that may be rounded when it is loaded again, and to which dtype."""
    if (saved := weight.saved_master) and saved[1] is not weight.own.dtype:
        return saved  # The weight may still be what another precision made it.
    # A model that came in 16 bits will again, and may load its own state dict before `wrap` widens it.
    parameter = weight.own
    widened = weight.came_as in HALF and parameter.dtype is torch.float32 and not is_sharded(parameter)
    return (parameter.detach(), weight.came_as) if widened and not dcp.may_read() else None


def _entry(inner: InnerOptimizer, place: int, entry: Any) -> tuple[Any, dict[str, Tensor]]:
    weight, master = inner.weights[place], {}
    if rounded := _rounded_elsewhere(weight):
        master = {MASTER: rounded[0]}
    elif (stored := weight.master.stored) is not None:
        master = {MASTER: stored.detach() if stored.is_floating_point() and weight not in waiting else weight.value()}
    if not entry or not isinstance(entry, dict):
        return entry or None, master
    entry = entry | master
    # A model that came in 16 bits will again, and a plain loader then rounds even fp32 state.
    tensors = {key: value for key, value in entry.items() if isinstance(value, Tensor) and key != "step"}
    survive = (torch.float32,) if inner.slots == "fp32" else (torch.float32, torch.bfloat16)
    return entry, {key: x for key, x in tensors.items() if weight.came_as in HALF or x.dtype not in survive}


def unpack(state_dict: Any, inners: Sequence[InnerOptimizer]) -> Loaded:
    """Check a state dict, ours or a plain optimizer's, and copy it. Nothing is changed."""
    if not native.is_standard(state_dict):
        if isinstance(state_dict, Mapping) and len(inners) == 1 and "state" not in native.export(inners[0]):
            return Loaded([dict(state_dict)], [{}])  # The format of a user's own class.
        found = listing(state_dict) if isinstance(state_dict, Mapping) else show(type(state_dict))
        raise CheckpointError(f"Expected an optimizer's state dict, with 'state' and 'param_groups', found {found}.")
    try:
        return _unpack(state_dict, inners)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(f"The optimizer's state dict is damaged: {show(error, 300)}.") from error


def _unpack(state_dict: Mapping[str, Any], inners: Sequence[InnerOptimizer]) -> Loaded:
    groups = state_dict["param_groups"]
    records = [group.get(RECORD, {}) for group in groups]
    for version in {record["version"] for record in records if record} - {VERSION}:
        raise CheckpointError(f"Expected a state dict of version {VERSION}, found {show(version)}. Upgrade mpcore.")
    # A distributed checkpoint's full state dict drops what is empty.
    saved = [
        Progress.from_plain({"overflowed": (), **record["progress"]}) for record in records if "progress" in record
    ]
    loaded = Loaded(progress=next(iter(saved), None), exact=bool(saved))
    all_state, shared_rest = native.split(state_dict)
    origins = iter(_origins(groups, inners))
    first_group = 0
    for inner in inners:
        state, hypers, last_lrs = {}, [], {}
        for position, (live, places) in enumerate(inner.groups()):
            sources = []
            for place in places:
                source, index, name = next(origins)
                entry = _repaired(all_state.get(index), records[source].get("spare", {}).get(name, {}))
                if isinstance(entry, dict) and MASTER in entry:
                    loaded.masters[inner.names[place]] = entry.pop(MASTER)
                if dtype := records[source].get("rounded_to", {}).get(name):
                    loaded.rounded_to[inner.names[place]] = PRECISIONS[DTYPES[dtype]]
                average = loaded.averages[inner.parameters[place]] = records[source].get("averages", {}).get(name)
                _check_shapes(inner, place, entry, loaded.masters)
                if average is not None and average.shape != inner.parameters[place].shape:
                    raise ValueError(f"the average of {show(name)} has the shape {tuple(average.shape)}")
                if entry and not dcp.is_blank(inner, entry):
                    state[place] = map_tensors(lambda x: x.detach().to(copy=True), entry)  # Some cannot be cloned.
                sources.append(source)
            if len(set(sources)) > 1:
                raise CheckpointError(
                    f"Parameter group {first_group + position}: expected its parameters to have been saved in "
                    f"one group, found them in groups {listing(sorted(set(sources)))}. Group them as they were."
                )
            source = sources[0] if sources else min(first_group + position, len(groups) - 1)
            hypers.append(_hyperparameters(inner, groups[source], live))
            last_lrs[position] = records[source].get("last_lr")
        rest = records[min(first_group, len(records) - 1)].get("rest", shared_rest if len(inners) == 1 else {})
        loaded.natives.append(native.join(inner, state, hypers, copy.deepcopy(rest)))
        loaded.last_lrs.append(last_lrs)
        first_group += len(inner.optimizer.param_groups)
    if loaded.progress:
        _check_whole(inners, loaded, loaded.progress, is_blank=BLANK in records[0], has_state=bool(all_state))
    return loaded


def _check_whole(
    inners: Sequence[InnerOptimizer], loaded: Loaded, progress: Progress, *, is_blank: bool, has_state: bool
) -> None:
    """Refuse a state dict of ours from which something was dropped on the way."""
    lacks_slots = not has_state and any(map(_has_slots, inners))
    if progress.scaler.steps and is_blank and (lacks_slots or not all(inner.dialect for inner in inners)):
        raise CheckpointError(
            f"The state dict is of a run that took {progress.scaler.steps} steps, but lacks the optimizer's state. "
            "torch.distributed.checkpoint loads only what a state dict already has: pass it the optimizer itself, or "
            "use its get_state_dict."
        )
    if progress.scaler.steps and lacks_slots:
        warn(f"The state dict is of a run that took {progress.scaler.steps} steps, but has no optimizer state.")
    policy, dtype = progress.policy, DTYPES[progress.policy.dtype]
    if progress.scaler.steps and policy.master in ("copy", "split") and dtype in HALF and not loaded.masters:
        trained = (p.detach() for inner in inners for p in inner.parameters if p.requires_grad and not is_sharded(p))
        # A sharded run has no masters, and its weights are not rounded.
        if any(
            p.dtype is torch.float32 and p.ndim > 1 and p.any() and rounds_to(p.to(dtype), p).all() for p in trained
        ):
            raise CheckpointError(
                "The state dict is of a run with 16-bit weights, but lacks their masters. torch.distributed.checkpoint "
                "loads only what a state dict already has: pass it the optimizer itself, or wrap with "
                f"master={policy.master!r}."
            )


def loaded_first(inners: Sequence[InnerOptimizer]) -> Loaded | None:
    """What plain optimizers hold of state dicts of ours, which they loaded before `wrap`."""
    whole = Loaded(exact=True)
    for inner in inners:
        has_record = any(group.get(RECORD) for group in inner.optimizer.param_groups)
        loaded = unpack(inner.optimizer.state_dict(), [inner]) if has_record else Loaded([{}], [{}])
        if any(x.dtype in HALF for x in (*loaded.masters.values(), *_fp32_slots(inner, loaded))):
            raise CheckpointError(
                "The state dict was loaded into a plain optimizer over 16-bit parameters, which rounded its masters "
                "and moments, so the loss would spike. Wrap first, and then load the model's and the optimizer's."
            )
        whole.natives += loaded.natives
        whole.last_lrs += loaded.last_lrs
        whole.masters |= loaded.masters
        whole.averages |= loaded.averages
        whole.rounded_to |= loaded.rounded_to
        whole.progress = whole.progress or loaded.progress
    return whole if any(whole.natives) else None


def _fp32_slots(inner: InnerOptimizer, loaded: Loaded) -> list[Tensor]:
    """Those that are known to have been saved in fp32."""
    states = loaded.natives[0].get("state", {}).values() if inner.dialect or inner.is_stock else ()
    slots = [x for state in states if isinstance(state, dict) for x in state.values() if isinstance(x, Tensor)]
    were_small = loaded.progress and loaded.progress.policy.slots != "fp32"
    return [x for x in slots if not (were_small and x.dtype is torch.bfloat16 and x.numel() > LARGEST_FP32)]


def leave_for_wrap(inner: InnerOptimizer, spare: Mapping[Tensor, dict[str, Tensor]], progress: Progress) -> None:
    """Keep in a plain optimizer the scaler, and any `spare` fp32 tensors as loading a state dict would."""
    if not any(map(spare.get, inner.parameters)):
        vars(inner.optimizer)[LEFT_FOR_WRAP] = progress
        return
    names = dict(zip(inner.parameters, inner.names, strict=True))
    for group in inner.optimizer.param_groups:
        held = [parameter for parameter in group["params"] if parameter in spare]
        group[RECORD] = {
            "version": VERSION,
            "names": [names[parameter] for parameter in group["params"]],
            "spare": {names[parameter]: spare[parameter] for parameter in held},
            "rounded_to": {names[parameter]: PRECISIONS[parameter.dtype] for parameter in held},
            "progress": progress.to_plain(),
        }


def _has_slots(inner: InnerOptimizer) -> bool:
    return any(inner.dialect and inner.dialect.rule(group).trace().slots for group in inner.optimizer.param_groups)


def _origins(
    groups: Sequence[Mapping[str, Any]], inners: Sequence[InnerOptimizer]
) -> list[tuple[int, int, str | None]]:
    """For each live parameter: the group, the place and the name that it was saved under."""
    saved: list[tuple[int, int, str | None]] = []
    for source, group in enumerate(groups):
        names = group.get(RECORD, {}).get("names") or group.get("param_names") or [None] * len(group["params"])
        saved += [
            (source, len(saved) + k, name) for k, (_, name) in enumerate(zip(group["params"], names, strict=True))
        ]
    live = [name for inner in inners for name in inner.names]
    by_name = {origin[2]: origin for origin in saved}
    if by_name.keys() == set(live):
        return [by_name[name] for name in live]
    # As PyTorch does, by position: for a plain state dict, or a model that was renamed.
    expected = [len(group["params"]) for inner in inners for group in inner.optimizer.param_groups]
    found = [len(group["params"]) for group in groups]
    if expected != found or any(
        name in by_name and name != origin[2] for name, origin in zip(live, saved, strict=True)
    ):
        missing = [name for name in live if name not in by_name and None not in by_name]
        unknown = [name for name in by_name.keys() - set(live) if name]
        raise CheckpointError(
            f"The state dict does not fit the optimizer: expected groups of {show(expected)} parameters, found "
            f"{show(found)}. Missing: {listing(missing)}. Not in the optimizer: {listing(sorted(unknown))}. "
            "mpcore.torch.load can rename, or load a subset."
        )
    return saved


def _repaired(entry: Any, spare: Mapping[str, Tensor]) -> Any:
    """A copy of a parameter's state, with the spare tensors in place of any that a plain loader only cast."""
    if entry is not None and not isinstance(entry, dict):
        return entry
    entry = dict(entry or {})
    for key, original in spare.items():
        now = entry.get(key)
        if now is None or (now.dtype is not original.dtype and torch.equal(bits(original.to(now)), bits(now))):
            entry[key] = original
    return entry


def _check_shapes(inner: InnerOptimizer, place: int, entry: Any, masters: Mapping[str, Tensor]) -> None:
    name, shape = inner.names[place], inner.parameters[place].shape
    slots = {key: entry.get(key) for key in inner.dialect.slots.values()} if inner.dialect else {}
    for key, tensor in (slots | {"master": masters.get(name)}).items():
        if tensor is not None and tensor.shape != shape:
            raise CheckpointError(
                f"The {key} of {show(name)}: expected shape {tuple(shape)}, found {tuple(tensor.shape)}. "
                "The state dict is of another model, or lists its parameters in another order."
            )


def _hyperparameters(inner: InnerOptimizer, saved: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
    if inner.dialect and (lacking := inner.dialect.lacks(saved)):
        raise CheckpointError(
            f"Expected the state dict of a {inner.name}, found one whose groups lack "
            f"{listing(lacking)}. Build the optimizer that saved it, or use mpcore.torch.save and load."
        )
    own = {"param_names": live["param_names"]} if "param_names" in live else {}
    return {key: value for key, value in saved.items() if key not in ("params", "param_names", RECORD)} | own
