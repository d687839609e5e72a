"""What a PyTorch optimizer is to load from a checkpoint. Making a plan checks it, and changes nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpcore._errors import CheckpointError, listing
from mpcore._stats import Progress
from mpcore.checkpoint import schema
from mpcore.checkpoint.moving import conventions, matching
from mpcore.checkpoint.moving.torch_dialects import IMPLEMENTATION_KEYS
from mpcore.checkpoint.tensor import Stored
from mpcore.checkpoint.values import resolve
from mpcore.torch._base.shards import is_sharded, replicated
from mpcore.torch._base.tensors import HALF, laid_out_as, revive
from mpcore.torch._state import state_dict as _state_dict
from mpcore.torch._state.training import FRAMEWORK, Trainer, Training
from mpcore.torch._step.inner import InnerOptimizer, undone_on_error


def converted(
    run: Training, trainer: Trainer, saved: schema.Optimizer, held: Mapping[Tensor, str], framework: str, strict: bool
) -> schema.Optimizer:
    """Another framework's state, as the live optimizer would have kept it."""
    targets: dict[str, conventions.Target] = {}
    for part in trainer.parts:
        for group in part.optimizer.param_groups:
            rule = part.dialect.rule(group) if part.dialect else None
            target = conventions.Target.of(type(part.optimizer).__name__, rule)
            targets |= {held[parameter]: target for parameter in group["params"] if parameter in held}
    frozen = {names[0] for tensor, names in (run.names | run.buffers).items() if not tensor.requires_grad}
    return conventions.convert(saved, (framework, FRAMEWORK), targets, frozen=frozen, strict=strict)


@dataclass
class Plan:
    """What one live optimizer is to load. Its tensors are not read yet."""

    trainer: Trainer
    loaded: _state_dict.Loaded
    progress: Progress  # As it was saved.
    # For a plain optimizer's 16-bit parameters: the fp32 tensors that it rounds, which `wrap` will want.
    spare: dict[Tensor, dict[str, Tensor]] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        trainer: Trainer,
        saved: schema.Optimizer,
        held: Mapping[Tensor, str],
        *,
        is_native: bool = True,
        strict: bool = False,
        exact: bool = True,
    ) -> "Plan":
        """`held` names the trainer's parameters that the file has. Only a native file sets hyperparameters."""
        wanted = set(held.values())
        group_of = {name: group for group in saved.groups for name in group.names}
        if strict and (missing := wanted - group_of.keys()) | (unused := group_of.keys() - wanted):
            raise CheckpointError(
                f"the optimizer's parameters do not match. Expected but not saved with it: {listing(sorted(missing))}. "
                f"Found but not in it: {listing(sorted(unused))}. Pass strict=False to load those that match."
            )
        loaded = _state_dict.Loaded(
            progress=saved.progress.under(trainer.mixed._policy) if trainer.mixed else None, exact=exact
        )
        has_rests = is_native and len(saved.native or ()) == len(trainer.parts)
        rests: list[Any] = saved.native if has_rests else [{}] * len(trainer.parts)
        for part, rest in zip(trainer.parts, rests, strict=True):
            hyperparameters, last_lrs = [], {}
            for position, group in enumerate(part.optimizer.param_groups):
                groups = {held[p]: group_of[held[p]] for p in group["params"] if held.get(p) in group_of}
                values, last_lrs[position] = _hyperparameters(part, group, groups if is_native else {}, strict)
                hyperparameters.append(values)
            state = {
                place: _native_state(part, saved.state[held[parameter]])
                for place, parameter in enumerate(part.parameters)
                if held.get(parameter) in saved.state
            }
            # What the file has no say on keeps its state.
            kept = {
                k: part.optimizer.state.get(p) for k, p in enumerate(part.parameters) if held.get(p) not in group_of
            }
            state |= {place: entry for place, entry in kept.items() if entry}
            loaded.natives.append(_state_dict.join(part, state, hyperparameters, rest))
            loaded.last_lrs.append(last_lrs)
        return cls(trainer, loaded, saved.progress)

    def leave_for_wrap(self) -> None:
        if self.trainer.mixed:
            return
        part = self.trainer.parts[0]
        if any(self.spare.values()):
            _state_dict.leave_for_wrap(part, self.spare, self.progress)
        else:
            vars(part.optimizer)[_state_dict.LEFT_FOR_WRAP] = self.progress

    @property
    def is_safe(self) -> bool:
        """Whether only loaders that we know will run, so that none can refuse."""
        return all(
            (part.dialect or type(part.optimizer).__module__.startswith("torch.optim."))
            and not part.optimizer._optimizer_load_state_dict_pre_hooks
            and not part.optimizer._optimizer_load_state_dict_post_hooks
            for part in self.trainer.parts
        )


def _hyperparameters(
    part: InnerOptimizer, live: Mapping[str, Any], saved: Mapping[str, schema.Group], strict: bool
) -> tuple[dict[str, Any], float | None]:
    """A live group's values after loading, and its last learning rate, given its parameters' saved groups."""
    own = {key: value for key, value in live.items() if key not in ("params", _state_dict.RECORD)}
    rule, optimizer = part.dialect.rule(live) if part.dialect else None, type(part.optimizer).__name__
    for name, group in saved.items():
        matching.check_same_optimizer(name, group, optimizer, rule.name if rule else None)
    groups = list({id(group): group for group in saved.values()}.values())
    if not groups:
        return own, None
    each = [_values(part, own, group) for group in groups]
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


def _values(part: InnerOptimizer, own: dict[str, Any], group: schema.Group) -> dict[str, Any]:
    """What a saved group says of a live one's hyperparameters."""
    optimizer = type(part.optimizer).__name__
    values = dict(group.native)
    if group.optimizer != optimizer and part.dialect:  # The same rule in another spelling.
        scheduled = {key: values[key] for key in ("initial_lr", "max_lr", "min_lr") if key in values}
        values = part.dialect.group(group.options) | scheduled
        now = part.dialect.rule(own | values).options
        if differing := [key for key, value in group.options.items() if now.get(key) != value]:
            raise CheckpointError(
                f"the run's rule has {listing(differing)} set as {optimizer} cannot. "
                f"Build the optimizer with from_rule(rules.{group.rule}(...))."
            )
    kept = {key: own[key] for key in (*IMPLEMENTATION_KEYS, "param_names") if key in own}
    return {key: value for key, value in values.items() if key != "param_names"} | kept


def _native_state(part: InnerOptimizer, saved: schema.State) -> Any:
    if None in saved.native:
        return saved.native[None]
    if not part.dialect:
        return saved.native | saved.slots
    if unknown := saved.slots.keys() - part.dialect.slots.keys():
        raise CheckpointError(
            f"expected slots among {listing(part.dialect.slots)}, found {listing(sorted(unknown))}. "
            "The rule has changed since it was saved."
        )
    step = {} if saved.step is None else {"step": torch.tensor(saved.step, dtype=torch.float32, device="cpu")}
    return step | {part.dialect.slots[slot]: tensor for slot, tensor in saved.slots.items()} | saved.native


def restore_optimizers(plans: Sequence[Plan]) -> None:
    with undone_on_error([part for plan in plans if not plan.is_safe for part in plan.trainer.parts]):
        for plan in sorted(plans, key=lambda plan: plan.is_safe):
            parts, mixed, loaded = plan.trainer.parts, plan.trainer.mixed, plan.loaded
            if mixed:
                mixed._forget_tables()
            for part in parts if plan.is_safe else ():  # Frees the old state before the new is read.
                part.optimizer.state.clear()
            loaded.natives = [_fetched(part, native) for part, native in zip(parts, loaded.natives, strict=True)]
            if not mixed:
                plan.spare = _wide_state(parts[0], loaded.natives[0])
            _state_dict.restore(parts, loaded)
            loaded.natives = []
    for plan in plans:
        if plan.trainer.mixed and plan.loaded.progress:
            plan.trainer.mixed._scaler.write(plan.loaded.progress)


def _wide_state(part: InnerOptimizer, native: Mapping[str, Any]) -> dict[Tensor, dict[str, Tensor]]:
    found = {}
    for place, parameter in enumerate(part.parameters):
        if parameter.dtype in HALF and not is_sharded(parameter):
            state = native.get("state", {}).get(place)
            items = state.items() if isinstance(state, dict) else ()
            wide = ((key, x) for key, x in items if isinstance(x, Tensor) and x.dtype is torch.float32)
            found[parameter] = {key: x.cpu() for key, x in wide if key != "step"}
    return found


def _fetched(part: InnerOptimizer, native: dict[str, Any]) -> Any:
    """A state dict with its tensors read, each straight to its parameter's device and layout."""

    def read(parameter: Tensor, saved: Any) -> Any:
        value = revive(saved)
        is_slot = isinstance(saved, Stored) and saved.shape and saved.shape == parameter.shape
        if is_slot:
            return laid_out_as(parameter, value, value.dtype)
        is_factor = is_sharded(parameter) and isinstance(saved, Stored) and saved.shape  # Such as a sum over rows.
        return replicated(parameter, value) if is_factor else value

    for place, parameter in enumerate(part.parameters):
        if place in native.get("state", ()):
            native["state"][place] = resolve(native["state"][place], partial(read, parameter))
    return resolve(native, revive)
