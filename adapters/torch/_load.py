"""Reading a neutral checkpoint into a PyTorch run. Everything is checked before anything changes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mpcore import _checks
from mpcore._errors import CheckpointError, listing, show, warn
from mpcore.checkpoint import container, conventions, matching, schema, sources
from mpcore.checkpoint.fitting import Fit
from mpcore.checkpoint.matching import Guide, Layout, Rename
from mpcore.checkpoint.tensor import Stored
from mpcore.checkpoint.values import resolve, untagged
from mpcore.torch import _state_dict
from mpcore.torch._dialects import IMPLEMENTATION_KEYS
from mpcore.torch._part import Part, undone_on_error
from mpcore.torch._run import FRAMEWORK, Run, Trainer
from mpcore.torch._tensors import fetch, laid_out_as, revive


def load(
    path: sources.Source,
    model: nn.Module,
    opt: Optimizer | Sequence[Optimizer] | None = None,
    *,
    strict: bool = True,
    rename: Rename | None = None,
    layout: Layout | None = None,
    rng: bool = True,
) -> Any:
    """Load what `save` wrote, in the model's present precision, and return its `extra`.

    Args:
        path: The file, from any adapter or of an older tool, or several that make one run.
        model: Its weights, masters and buffers are set, by name.
        opt: The optimizer or list, as for `save`. Its state is set, and from PyTorch its hyperparameters.
        strict: Whether names that only one side has are an error.
        rename: From saved names, or their dotted prefixes, to live ones. A list of those splits a tensor.
        layout: From live names to functions that make that tensor, and its slots, of the saved NumPy arrays.
        rng: Whether loading an optimizer also restores torch's random generators.
    """
    guide, rng = Guide.of(strict, rename, layout), _checks.flag("rng", rng)
    with sources.about(path, "load"):
        run = Run(model, opt)
        guide.check_layout(name for names in (run.names | run.buffers).values() for name in names)
        with sources.loading(path, run.describe(guide.plain_rename)) as contents:
            return _load(run, contents, guide, rng)


def _load(run: Run, contents: schema.Contents, guide: Guide, rng: bool) -> Any:
    is_native = contents.framework == FRAMEWORK
    saved = contents.weights | contents.buffers
    if not run.trainers:  # Parameters outside the model come and go with their optimizer.
        saved = {name: entry for name, entry in saved.items() if not name.startswith("<outside>.")}
    live, axes = run.names | run.buffers, run.axes()
    tensors = [matching.Live(names, tuple(x.shape), axes.get(x)) for x, names in live.items()]
    fit = Fit(saved, tensors, guide, (contents.framework, FRAMEWORK))
    values = {tensor: fit.tensors[names[0]] for tensor, names in live.items() if names[0] in fit.tensors}
    for tensor, stored in values.items():
        if stored.dtype[0] in "FBC" and stored.dtype != "BOOL" and not _is_float(tensor):
            raise CheckpointError(
                f"{show(live[tensor][0])}: expected {tensor.dtype}, as in the model, found {stored.dtype}."
            )
    if run.trainers and len(contents.optimizers) != len(run.trainers):
        raise CheckpointError(
            f"expected the state of {len(run.trainers)} optimizer(s), found that of {len(contents.optimizers)}. "
            "Pass `opt` as it was passed to `save`, or leave it out to load the weights alone."
        )
    with container.malformed("manifest"):
        optimizers = list(map(fit.optimizer, contents.optimizers)) if run.trainers else []
        plans = []
        for index, trainer in enumerate(run.trainers):
            held = {p: run.names[p][0] for part in trainer.parts for p in part.parameters if p in values}
            found = matching.closest(optimizers, set(held.values()), index)
            if is_native:
                exact = all(fit.tensors[name].dtype not in ("F16", "BF16") for name in found.state)
                plans.append(_Plan.of(trainer, found, held, strict=guide.strict, exact=exact))
            else:
                found = _converted(run, trainer, found, held, contents.framework, guide.strict)
                plans.append(_Plan.of(trainer, found, held, is_native=False))
        modules = _module_states(run, contents, guide) if is_native and "modules" in contents.native else []
        has_generators = is_native and "rng" in contents.native
        set_generators = _generators(contents) if rng and run.trainers and has_generators else None
    extra = resolve(contents.extra if is_native else untagged(contents.extra), revive)

    # Users' own loaders may still refuse, so they go first, and are undone if one does.
    _restore_modules(modules, lambda: _restore_optimizers(plans))
    for tensor, stored in values.items():
        if weight := run.weights.get(tensor):
            weight.assign(fetch(stored))
        else:
            tensor.detach().copy_(fetch(stored))
    if set_generators:
        set_generators()
    return extra


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _converted(
    run: Run, trainer: Trainer, saved: schema.Optimizer, held: Mapping[Tensor, str], framework: str, strict: bool
) -> schema.Optimizer:
    """Another framework's state, as the live optimizer would have kept it."""
    targets = {}
    for part in trainer.parts:
        for group in part.optimizer.param_groups:
            rule = part.dialect.rule(group) if part.dialect else None
            target = conventions.Target.of(type(part.optimizer).__name__, rule)
            targets |= {held[parameter]: target for parameter in group["params"] if parameter in held}
    frozen = {names[0] for tensor, names in (run.names | run.buffers).items() if not tensor.requires_grad}
    return conventions.convert(saved, (framework, FRAMEWORK), targets, frozen=frozen, strict=strict)


@dataclass
class _Plan:
    """What one live optimizer is to load. Its tensors are not read yet."""

    trainer: Trainer
    loaded: _state_dict.Loaded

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
    ) -> "_Plan":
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
        for part, rest in zip(trainer.parts, saved.native if has_rests else [{}] * len(trainer.parts), strict=True):
            hyperparameters, last_lrs = [], {}
            for position, group in enumerate(part.optimizer.param_groups):
                groups = {held[p]: group_of[held[p]] for p in group["params"] if held.get(p) in group_of}
                values, last_lrs[position] = _hyperparameters(part, group, groups if is_native else {})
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
        return cls(trainer, loaded)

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
    part: Part, live: Mapping[str, Any], saved: Mapping[str, schema.Group]
) -> tuple[dict[str, Any], float | None]:
    """A live group's values after loading, and its last learning rate, given its parameters' saved groups."""
    own = {key: value for key, value in live.items() if key not in ("params", _state_dict.RECORD)}
    rule, optimizer = part.dialect.rule(live) if part.dialect else None, type(part.optimizer).__name__
    for name, group in saved.items():
        matching.check_same_optimizer(name, group, optimizer, rule.name if rule else None)
    groups = list({id(group): group for group in saved.values()}.values())
    if len(groups) > 1:
        warn(f"{listing(saved)} are in one group but were saved in several, so its hyperparameters stay as they are.")
    if len(groups) != 1:
        return own, None
    group = groups[0]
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
    return own | {key: value for key, value in values.items() if key != "param_names"} | kept, group.last_lr


def _native_state(part: Part, saved: schema.State) -> Any:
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


def _restore_optimizers(plans: Sequence[_Plan]) -> None:
    with undone_on_error([part for plan in plans if not plan.is_safe for part in plan.trainer.parts]):
        for plan in sorted(plans, key=lambda plan: plan.is_safe):
            parts, mixed, loaded = plan.trainer.parts, plan.trainer.mixed, plan.loaded
            if mixed:
                mixed._forget_tables()
            for part in parts if plan.is_safe else ():  # Frees the old state before the new is read.
                part.optimizer.state.clear()
            loaded.natives = [_fetched(part, native) for part, native in zip(parts, loaded.natives, strict=True)]
            _state_dict.restore(parts, loaded)
            loaded.natives = []
    for plan in plans:
        if plan.trainer.mixed and plan.loaded.progress:
            plan.trainer.mixed._scaler.write(plan.loaded.progress)


def _fetched(part: Part, native: dict[str, Any]) -> Any:
    """A state dict with its tensors read, each straight to its parameter's device and layout."""

    def read(parameter: Tensor, saved: Any) -> Any:
        value = revive(saved)
        is_slot = isinstance(saved, Stored) and saved.shape and saved.shape == parameter.shape
        return laid_out_as(parameter, value, value.dtype) if is_slot else value

    for place, parameter in enumerate(part.parameters):
        if place in native.get("state", ()):
            native["state"][place] = resolve(native["state"][place], partial(read, parameter))
    return resolve(native, revive)


def _module_states(run: Run, contents: schema.Contents, guide: Guide) -> list[tuple[Callable[[Any], None], Any, Any]]:
    """For each piece of state that is no dense tensor: its setter, its present value and its saved one."""
    live = run.irregular_state()
    saved = {matching.renamed(name, guide.rename): value for name, value in contents.native["modules"].items()}
    if guide.strict and live.keys() != saved.keys():
        raise CheckpointError(
            f"expected extra state for {listing(live)}, found it for {listing(saved)}. Pass strict=False to go on."
        )
    return [(put, now, resolve(saved[name], revive)) for name, (now, put) in live.items() if name in saved]


def _restore_modules(states: Sequence[tuple[Callable[[Any], None], Any, Any]], then: Callable[[], None]) -> None:
    try:
        for put, _, saved in states:
            put(saved)
        then()
    except BaseException:
        for put, before, _ in states:
            put(before)
        raise


def _generators(contents: schema.Contents) -> Callable[[], None]:
    saved = resolve(contents.native["rng"], revive)
    try:
        torch.Generator().set_state(saved["cpu"])
    except RuntimeError as error:
        raise CheckpointError(f"this PyTorch refuses its random state ({error}). Pass rng=False.") from None

    def restore() -> None:
        torch.set_rng_state(saved["cpu"])
        for device, state in enumerate(saved["cuda"][: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(state, device)

    return restore
