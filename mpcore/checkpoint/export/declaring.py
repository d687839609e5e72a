"""A run as if `from_rule` had saved it, where `--optimizer` and `--slots` say what its own optimizer was."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mpcore._errors import CheckpointError, ConfigError, listing, show
from mpcore.checkpoint.export.optimizer_state import typed_options
from mpcore.checkpoint.foreign import evidence
from mpcore.checkpoint.foreign.request import Request
from mpcore.checkpoint.moving import conventions
from mpcore.checkpoint.schema import Contents, Group, Optimizer, State
from mpcore.checkpoint.tensor import Stored

_CLASS = "RuleOptimizer"
_DROP = "_"
_SPELLINGS = {"b1": "beta1", "b2": "beta2", "e": "eps", "epsilon": "eps", "wd": "weight_decay"}
_SPELLINGS |= {"lower_bound": "min_norm", "upper_bound": "max_norm"}
_SQUARES = ("v", "v_max", "v_change", "sum_squares")
_MXNETS = ("lr", "wd", "num_update", "begin_num_update", "clip_gradient")  # What its base class keeps.


def declared(contents: Contents, request: Request, target: str | None) -> Contents:
    """Groups whose rule is known stay as they are, unless all are such and `--slots` insists."""
    hints, groups = request.hints, [group for saved in contents.optimizers for group in saved.groups]
    if hints.slots and not hints.rule:
        raise ConfigError("--slots needs the rule whose slots they are, as in --optimizer lamb --slots m,v.")
    if not hints.rule or hints.weights_only:
        return contents
    if not groups:
        request.note("lost", "The file has no optimizer's state, so --optimizer has no effect.")
        return contents
    is_for_adam = (target, hints.rule) == ("mxnet", "adam") and all(group.rule == "adamw" for group in groups)
    if target and not hints.slots and (contents.framework == "jax" or is_for_adam):
        return contents  # The writers know Optax's own states, and that MXNet has no AdamW.
    chosen = [group for group in groups if not group.rule]
    named = [group for group in groups if group.rule and hints.rule in (group.rule.lower(), group.optimizer.lower())]
    if hints.slots:
        chosen = chosen or named or groups
    elif named:
        chosen = named if typed_options(hints.optimizer or "") and not target else []
    elif not chosen:
        raise CheckpointError(
            f"--optimizer: the file's own rule is {listing(dict.fromkeys(group.rule for group in groups))}, not "
            f"{show(hints.rule)}. Leave the option out, or pass --slots as well to give the state to another rule."
        )
    ids = set(map(id, chosen))
    return replace(contents, optimizers=[_optimizer(saved, ids, contents, request) for saved in contents.optimizers])


def _optimizer(saved: Optimizer, chosen: set[int], contents: Contents, request: Request) -> Optimizer:
    groups, states, native, steps = [], dict(saved.state), saved.native, conventions.steps(saved)
    for group in saved.groups:
        if id(group) not in chosen:
            groups.append(group)
            continue
        options = _options(saved, group, contents.framework, request)
        arrays = {x: _arrays(states[x], contents.weights[x].tensor.shape) for x in group.names if x in states}
        found = list(dict.fromkeys(key for each in arrays.values() for key in each))
        now = _slots(found, options, request) if found else {}
        for name, each in arrays.items():
            slots = {now[key]: tensor for key, tensor in each.items() if now[key] != _DROP}
            _check_values(name, slots, request)
            states[name] = State(steps if states[name].step is None else states[name].step, slots)
        others = {key for x in arrays for key in saved.state[x].native if key not in (*found, "step", "layout")}
        _note(group, now, options, sorted(map(str, others)), request)
        if found and not steps:
            request.note("lost", "The file has no count of steps, so a bias correction starts over.")
        groups.append(_group(group, options, contents.framework, request.hints.rule))
        native = _native(saved.native, options, contents.framework)
    return replace(saved, groups=groups, state=states, native=native)


def _arrays(state: State, shape: tuple[int, ...]) -> dict[str, Stored]:
    """All that may be a slot, in the order in which it was saved."""
    others = {str(key): x for key, x in state.native.items() if isinstance(x, Stored) and key != "step"}
    return state.slots | {key: x for key, x in others.items() if x.shape == shape and shape}


def _options(saved: Optimizer, group: Group, framework: str, request: Request) -> dict[str, Any]:
    """Those that the file has under a usual name, and those that are typed."""
    rule, typed = conventions.builtin(request.hints.rule), typed_options(request.hints.optimizer or "")
    own = saved.native["optimizer"]["attributes"] if framework == "mxnet" else group.native
    own = own | dict(zip(("beta1", "beta2"), own.get("betas", ()), strict=False))
    own = {_SPELLINGS.get(bare := str(key).lstrip("_"), bare): value for key, value in own.items()}
    own |= {"lr": group.last_lr} if framework == "mxnet" and saved.native["scheduler"] else {}
    if framework == "jax" and not group.optimizer.startswith(conventions.UNKNOWN_FAMILY):
        own = conventions.known_options(group, framework, request.hints.rule)
    kept = rule.defaults if rule else ("lr",)
    found = {key: x for key, x in own.items() if key in kept and isinstance(x, int | float)}
    options = found | {key: x for key, x in group.options.items() if key in kept} | typed
    if rule is None:
        return options
    checked = rule(**options).options
    return {key: x for key, x in checked.items() if key in options or (framework == "torch" and "beta" in key)}


def _slots(found: Sequence[str], options: Mapping[str, Any], request: Request) -> dict[str, str]:
    """The rule's name for each slot that was `found`."""
    name, typed = request.hints.rule, request.hints.slots
    rule = conventions.builtin(name)
    if rule is None and not typed:
        raise ConfigError(
            f"--optimizer: {show(name)} is no built-in rule. For a rule of your own, pass --slots with its names for "
            f"the saved {listing(found, 9)}."
        )
    needed = rule(**options).trace().slots if rule else ()
    example = f"--slots {','.join(needed or rule.slots if rule else 'mv')}"
    pairs = [item.rpartition("=") for item in typed]
    if not typed:
        now = {key: key for key in found}
    elif all(equals for _, equals, _ in pairs):
        now = {key: key for key in found} | {key: new for key, _, new in pairs}
    else:
        now = dict(zip(found, typed, strict=False)) if len(typed) == len(found) else {}
    new = [slot for slot in now.values() if slot != _DROP]
    is_known = {*needed} <= {*new} <= {*rule.slots} if rule else all(map(str.isidentifier, new))
    if list(now) != list(found) or len({*new}) < len(new) or not is_known:
        raise ConfigError(
            f"--slots: the saved slots are {listing(found, 9)}"
            + (f", and {show(name)} has {listing(needed or rule.slots)}" if rule else "")
            + f". Say which is which, in that order, as in {example}, with {_DROP} for one to leave out."
        )
    if rule and (idle := {*new} - {*needed}):
        raise ConfigError(
            f"--optimizer: {show(name)} keeps {listing(sorted(idle))} only under an option that the file lacks. Pass "
            "that too, as in 'sgd(momentum=0.9)'."
        )
    return now


def _check_values(name: str, slots: Mapping[str, Stored], request: Request) -> None:
    for slot, tensor in slots.items():
        if tensor.dtype not in evidence.FLOATS:
            raise CheckpointError(f"--slots: expected floats as {show(slot)} of {show(name)}, found {tensor.dtype}.")
        if slot in _SQUARES and conventions.builtin(request.hints.rule) and (evidence.head(tensor) < 0).any():
            raise CheckpointError(
                f"--slots: {show(slot)} holds squares, but that of {show(name)} would have negative values. "
                "Give the slots in another order."
            )


def _note(
    group: Group, now: Mapping[str, str], options: Mapping[str, Any], others: Sequence[str], request: Request
) -> None:
    renamed = ", ".join(f"{show(old)} as {show(new)}" for old, new in now.items() if new not in (old, _DROP))
    values = ", ".join(f"{key}={show(value)}" for key, value in options.items())
    dropped = [*(old for old, new in now.items() if new == _DROP), *others]
    request.note(
        "approximate",
        f"The optimizer {show(group.optimizer)} is taken to be {request.hints.rule}({values}){renamed and ', with '}"
        f"{renamed}. Its other options are those of the optimizer that loads it."
        + f" Its state {listing(dropped)} is left out."
        * bool(dropped),
    )


def _group(group: Group, options: dict[str, Any], framework: str, rule: str) -> Group:
    if framework == "jax":
        holds = options.get("lr_in_momentum", group.optimizer.endswith(conventions.HOLDS_RATE))
        return replace(group, optimizer=rule + conventions.HOLDS_RATE * bool(holds), rule=rule, options=options)
    scheduled = {key: group.native[key] for key in ("initial_lr", "max_lr", "min_lr") if key in group.native}
    native = options | scheduled if framework == "torch" else group.native
    return replace(group, optimizer=_CLASS, rule=rule, options=options, native=native)


def _native(native: Any, options: Mapping[str, Any], framework: str) -> Any:
    """What the optimizer keeps beside its parameters' state, less all that only its own class knows."""
    if framework == "torch":
        return [{} for _ in native or ()]
    if framework == "jax":
        return native | {"shared": {key: x for key, x in native["shared"].items() if key in native["optional"]}}
    own = {key: x for key, x in native["optimizer"]["attributes"].items() if key in _MXNETS}
    own |= {"wd": options["weight_decay"]} if "weight_decay" in options else {}
    own |= {"lr": options["lr"]} if "lr" in options and not native["scheduler"] else {}
    return native | {"optimizer": {"name": _CLASS, "attributes": own | {"options": dict(options)}}, "order": None}
