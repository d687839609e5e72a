"""What a PyTorch run is to load from a checkpoint. This checks all of it, and changes nothing."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpcore._errors import CheckpointError, listing
from mpcore.checkpoint import container, schema
from mpcore.checkpoint.loading import Plan, plan_load
from mpcore.checkpoint.moving import matching
from mpcore.checkpoint.moving.conventions import Target
from mpcore.checkpoint.moving.differences import warn_of_left_out
from mpcore.checkpoint.moving.matching import Guide, LiveTensor
from mpcore.checkpoint.tensor import Stored
from mpcore.checkpoint.values import resolve
from mpcore.dialects.torch_optimizers import IMPLEMENTATION_KEYS, spellings
from mpcore.rules._rule import Rule
from mpcore.torch._base.tensors import map_tensors, revive
from mpcore.torch._state import native, rng
from mpcore.torch._state.pending_load import PendingLoad
from mpcore.torch._state.state_dict import Loaded
from mpcore.torch._state.training import FRAMEWORK, Training
from mpcore.torch._step.dialects import carried_state
from mpcore.torch._step.inner import InnerOptimizer


def pending_load(contents: schema.Contents, training: Training, guide: Guide, *, with_rng: bool) -> PendingLoad:
    named, axes, heads = training.names | training.buffers, training.axes(), training.heads()
    live = [
        LiveTensor(names, tuple(x.shape), axes.get(x), dtype=str(x.dtype).removeprefix("torch."), heads=heads.get(x))
        for x, names in named.items()
    ]
    plan = plan_load(contents, live, guide, FRAMEWORK, optimizers=len(training.engines))
    found = {tensor: names[0] for tensor, names in named.items() if names[0] in plan.tensors}
    own = contents.native if plan.is_native else {}
    with container.malformed("manifest"):
        return PendingLoad(
            {engine: _loaded(plan, inners, found, k) for k, (engine, inners) in enumerate(training.inners.items())},
            {tensor: plan.tensors[name] for tensor, name in found.items()},
            training.weights,
            _module_states(training, own["modules"], guide) if "modules" in own else (),
            rng.setter(resolve(own["rng"], revive)) if with_rng and training.engines and "rng" in own else None,
        )


def _module_states(
    training: Training, saved: Mapping[str, Any], guide: Guide
) -> list[tuple[Callable[[Any], None], Any, Any]]:
    live = training.irregular_state()
    saved = {matching.renamed(name, guide.rename): value for name, value in saved.items()}
    if guide.strict and live.keys() != saved.keys():
        raise CheckpointError(
            f"expected extra state for {listing(live)}, found it for {listing(saved)}. Pass strict=False to go on."
        )
    warn_of_left_out("modules' extra state", sorted(live.keys() - saved.keys()), sorted(saved.keys() - live.keys()))
    return [
        (put, copy.deepcopy(map_tensors(Tensor.detach, now)), resolve(saved[name], revive))  # `put` may copy in place.
        for name, (now, put) in live.items()
        if name in saved
    ]


def _loaded(plan: Plan, inners: Sequence[InnerOptimizer], found: Mapping[Tensor, str], index: int) -> Loaded:
    """One engine's part. `found` names the tensors that the file has. Only a native file sets hyperparameters."""
    held = {parameter: found[parameter] for inner in inners for parameter in inner.parameters if parameter in found}
    saved = plan.optimizer_of(set(held.values()), index)
    if not plan.is_native:
        targets: dict[str, Target] = {}
        for inner in inners:
            for group, _ in inner.groups():
                names = (held[parameter] for parameter in group["params"] if parameter in held)
                targets |= dict.fromkeys(names, Target.of(inner.name, inner.rule(group)))
        saved = plan.converted(saved, targets, {name for x, name in found.items() if not x.requires_grad})
    exact = not plan.is_native or all(plan.tensors[name].dtype not in ("F16", "BF16") for name in saved.state)
    loaded = Loaded(progress=saved.progress, exact=exact, is_on_disk=True)
    loaded.averages = {parameter: saved.averages.get(name) for parameter, name in held.items()}
    group_of = {name: group for group in saved.groups for name in group.names}
    has_rests = plan.is_native and len(saved.native or ()) == len(inners)
    rests: list[Any] = saved.native if has_rests else [{}] * len(inners)
    for inner, rest in zip(inners, rests, strict=True):
        hyperparameters, rules, last_lrs, state = [], [], {}, {}
        for position, (group, _) in enumerate(inner.groups()):
            groups = {held[p]: group_of[held[p]] for p in group["params"] if plan.is_native and held.get(p) in group_of}
            values, last_lrs[position] = _hyperparameters(inner, group, groups, plan.guide.strict)
            hyperparameters.append(values)
            rules += [inner.rule(values)] * len(group["params"])
        for place, parameter in enumerate(inner.parameters):
            if (name := held.get(parameter, "")) in saved.state:
                # Before its optimizer became a rule, a run was saved with the optimizer's own keys.
                has_rule = not plan.is_native or name not in group_of or group_of[name].rule
                state[place] = _native_state(inner, saved.state[name], rules[place] if has_rule else None)
            if held.get(parameter) not in group_of and (entry := inner.optimizer.state.get(parameter)):
                state[place] = entry  # What the file has no say on keeps its state.
        loaded.natives.append(native.join(inner, state, hyperparameters, rest))
        loaded.last_lrs.append(last_lrs)
    return loaded


def _hyperparameters(
    inner: InnerOptimizer, live: Mapping[str, Any], saved: Mapping[str, schema.Group], strict: bool
) -> tuple[dict[str, Any], float | None]:
    """A live group's values after loading, and its last learning rate, given its parameters' saved groups."""
    own = {key: value for key, value in live.items() if key not in ("params", native.RECORD)}
    rule, optimizer = inner.rule(live), inner.name
    for name, group in saved.items():
        matching.check_same_optimizer(name, group, optimizer, rule.name if rule else None)
    groups = list({id(group): group for group in saved.values()}.values())
    if not groups:
        return own, None
    each = [_values(inner, own, group) for group in groups]
    differing = [key for key in each[0] if any(not _equal(other.get(key), each[0][key]) for other in each[1:])]
    if differing and strict:
        raise CheckpointError(
            f"{listing(saved)} are in one group, but were saved in several that differ in {listing(differing)}. "
            "Group them as they were, or pass strict=False to keep the live values of those."
        )
    shared = {key: value for key, value in each[0].items() if key not in differing}
    return own | shared, None if "lr" in differing else groups[0].last_lr


def _equal(a: Any, b: Any) -> bool:
    a, b = (x.numpy() if isinstance(x, Stored) else x for x in (a, b))
    return bool(np.array_equal(a, b))


def _values(inner: InnerOptimizer, own: dict[str, Any], group: schema.Group) -> dict[str, Any]:
    """What a saved group says of a live one's hyperparameters."""
    optimizer = inner.name
    values = dict(group.native)
    if group.optimizer != optimizer and inner.dialect:  # The same rule in another spelling.
        scheduled = {key: values[key] for key in ("initial_lr", "max_lr", "min_lr") if key in values}
        values = inner.dialect.group(group.options) | scheduled
        now = inner.dialect.rule(own | values).options
        if differing := [key for key, value in group.options.items() if now.get(key) != value]:
            raise CheckpointError(
                f"the run's rule has {listing(differing)} set as {optimizer} cannot. "
                f"Build the optimizer with from_rule(rules.{group.rule}(...))."
            )
    kept = {key: own[key] for key in (*IMPLEMENTATION_KEYS, "param_names") if key in own}
    return {key: value for key, value in values.items() if key != "param_names"} | kept


def _native_state(inner: InnerOptimizer, saved: schema.State, rule: Rule | None) -> Any:
    if None in saved.native:
        return saved.native[None]
    if not inner.dialect or not rule:
        return saved.native | saved.slots
    if unknown := saved.slots.keys() - inner.dialect.slots.keys():
        raise CheckpointError(
            f"expected slots among {listing(inner.dialect.slots)}, found {listing(sorted(unknown))}. "
            "The rule has changed since it was saved."
        )
    step = {} if saved.step is None else {"step": torch.tensor(saved.step, dtype=torch.float32, device="cpu")}
    keys = {key: ours for option, ours in inner.dialect.carried.items() for key in spellings(option)}
    own = {keys.get(key, key): value for key, value in saved.native.items()}
    if saved.slots and not own.keys() >= {*keys.values()}:
        own |= carried_state(inner.dialect, rule, saved.step or 0)
    return step | {inner.dialect.slots[slot]: tensor for slot, tensor in saved.slots.items()} | own
