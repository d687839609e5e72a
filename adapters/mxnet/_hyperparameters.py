"""An optimizer's and its scheduler's settings as plain values, and their way back into live objects."""

import numbers
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from mxnet.lr_scheduler import LRScheduler
from mxnet.optimizer import Optimizer

from mpcore._errors import CheckpointError, ConfigError, listing, show, warn
from mpcore.checkpoint.parsers.inert_pickle import MAX_VALUES, Inert, Unfolder
from mpcore.checkpoint.parsers.mxnet_files import Pickled
from mpcore.checkpoint.values import resolve
from mpcore.dialects.mxnet_optimizers import DIALECTS
from mpcore.mxnet import _objects
from mpcore.mxnet._conventions import CLIPS
from mpcore.mxnet._dialects import dialect_of
from mpcore.mxnet._rule_optimizer import RuleOptimizer
from mpcore.mxnet._tensors import fetch

# What describes the live set-up, or is saved by name elsewhere.
_NOT_SETTINGS = (
    *("param_dict", "idx2name", "sym_info", "lr_mult", "wd_mult", "lr_scheduler", "rescale_grad"),
    *("multi_precision", "aggregate_num", "allow_np_array", "_index_update_count", "_all_index_update_counts"),
)
_SCHEDULERS = {cls.__name__: cls for cls in LRScheduler.__subclasses__() if "mxnet." in cls.__module__}
_OPTIONAL = ("lr", *CLIPS)
_MAY_BE_NONE = (*_OPTIONAL, "lower_bound", "upper_bound", "last_lr", "cur_lr")  # LAMB's, and LARS's before a step.

Changes: TypeAlias = list[tuple[Any, dict[Any, Any]]]  # Live objects, and the attributes that each takes.


def settings(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Those of an object's attributes that are data."""
    return _objects.data({key: x for key, x in _own(attributes).items() if not key.startswith(".")})


def objects_in(live: object) -> dict[str, Any]:
    return _objects.inside(live, _own(_objects.fields(live)))


def describe(live: object, built: Collection[str] | None = None) -> Pickled:
    """With the data of the objects inside it, under paths that no attribute can have.

    Nothing could be loaded into one that is not among those that were `built` before the first step.
    """
    name, inner = type(live).__name__, objects_in(live)
    for path, each in inner.items():
        if not _objects.is_readable(each) or (built is not None and path not in built):
            raise CheckpointError(
                f"{name}{path.removesuffix('.0')} is a {show(type(each))}, whose state could not be loaded again. "
                "Keep it in numbers, arrays, their containers, or plain objects that are made before the first step; "
                "or leave it out in `__getstate__`."
            )
    described = {path: _objects.data(_objects.fields(each)) for path, each in inner.items()}
    return Pickled(name, settings(_objects.fields(live)) | described)


def unpickled(saved: Pickled, live: object) -> Pickled:
    """An object of one of MXNet's own files, with the objects inside it as `describe` has them."""
    seen: set[Inert] = set()

    def revive(value: Inert, unfold: Unfolder) -> SimpleNamespace:
        if value in seen or not (value.args or value.state or value.items or value.entries):  # A function, say.
            return SimpleNamespace()
        seen.add(value)
        if not isinstance(value.state, dict) or "handle" in value.state or value.items or value.entries:
            raise CheckpointError(
                f"its {show(saved.name)} holds {show(value)}, which only running the pickle could rebuild. "
                "If you trust the file, load it into the plain trainer, and then wrap that."
            )
        return SimpleNamespace(**unfold(value.state))

    own = [key for key, value in _own(_objects.fields(live)).items() if not isinstance(value, _objects.SET_UP)]
    rest = saved.attributes.keys() - settings(saved.attributes)
    others = {key: saved.attributes[key] for key in own if key in rest}
    inner = describe(SimpleNamespace(**Unfolder(revive, MAX_VALUES)(others)))
    return Pickled(saved.name, saved.attributes | inner.attributes)


def goes_by_position(optimizer: Optimizer, count: int) -> bool:
    """Whether it has an attribute that looks like one entry for each of `count` parameters."""
    tables = (x for x in _own(vars(optimizer)).values() if isinstance(x, dict | list) and x)
    return any(len(x) == count if isinstance(x, list) else x.keys() <= set(range(count)) for x in tables)


def inner_changes(live: object, saved: Pickled) -> Changes:
    """What the objects inside `live` take."""
    found = {path: values for path, values in saved.attributes.items() if path.startswith(".")}
    inner = objects_in(live)
    if absent := [path.removesuffix(".0") for path, values in found.items() if values and path not in inner]:
        raise CheckpointError(f"the live {saved.name} has no object at {listing(absent)}. Build it as it was saved.")
    return [(each, _checked(each, resolve(found.get(path, {}), fetch))) for path, each in inner.items()]


def _own(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if key not in _NOT_SETTINGS}


def for_optimizer(live: Optimizer, saved: Pickled, rule: str | None) -> dict[str, Any]:
    """The attributes that `live` takes from a `saved` optimizer, which equals `rule` if that is known."""
    values = resolve(settings(saved.attributes), fetch)
    name = live.definition.name if isinstance(live, RuleOptimizer) else type(live).__name__
    found = rule or saved.name if isinstance(live, RuleOptimizer) else saved.name
    if found.lower() != name.lower():
        hint = (
            f"from_rule of the rule {show(rule)}"
            if saved.name == RuleOptimizer.__name__
            else "that optimizer, or a rule of its name"
        )
        raise CheckpointError(
            f"expected the state of {show(name)}, the live optimizer, found that of {show(found)}. Build {hint}, "
            "or load without a trainer to take the weights alone."
        )
    if isinstance(live, RuleOptimizer):
        values = _as_options(live, saved.name, values)
    values = _checked(live, values)
    if dialect := dialect_of(live):
        merged = vars(live) | values
        try:  # The rule knows the range of its options.
            dialect.definition(**dialect.rule(merged, merged["lr"] or 0.0, merged["wd"]).options)
        except ConfigError as error:
            raise CheckpointError(f"its hyperparameters are damaged. {error}") from None
    return values


def _as_options(live: RuleOptimizer, name: str, values: dict[str, Any]) -> dict[str, Any]:
    """A rule takes its options from the same rule, from MXNet's class for it, or from a user's class of its name."""
    if name == RuleOptimizer.__name__:
        options = values["options"]
    else:
        options = {key.lstrip("_"): value for key, value in values.items()}
        options |= {"eps": values["epsilon"]} if "epsilon" in values else {}
    if dialect := DIALECTS.get(name):
        options |= dialect.rule(values, 0.0, 0.0).options
        values = values if dialect.has_rate else values | {"lr": 1.0}
    common = {key: values[key] for key in ("lr", "wd", "num_update", "begin_num_update", *CLIPS) if key in values}
    return common | {"options": {key: options.get(key, value) for key, value in live.options.items()}}


def _checked(live: object, saved: Mapping[Any, Any]) -> dict[Any, Any]:
    """No file may put something else in the place of a number."""
    own, values = _objects.fields(live), _objects.fitted(live, saved)
    if not isinstance(live, Optimizer | LRScheduler):
        return values
    known = type(live).__module__.startswith(("mxnet.", "mpcore."))  # A user's attribute may change its type.
    for key, value in values.items():
        numeric = key in (*_OPTIONAL, "wd", "num_update") or (known and isinstance(own.get(key), numbers.Real))
        unset = value is None and key in _MAY_BE_NONE
        if numeric and not isinstance(value, numbers.Real | np.bool_) and not unset:
            raise CheckpointError(f"the hyperparameter {show(key)}: expected a number, found {show(value)}.")
    return values


def scheduler_for(live: Any, saved: Pickled | None, strict: bool) -> tuple[Any, Changes]:
    """The scheduler to go on with, and the attributes that it and each object inside it take."""
    found = saved.name if saved else None
    if saved and live is None and saved.name in _SCHEDULERS:
        first = {"MultiFactorScheduler": [1]}.get(saved.name, 1)  # Each needs one argument, which is then replaced.
        live = _SCHEDULERS[saved.name](first)
    if saved and live is None and strict:
        raise CheckpointError(
            f"the run was saved with the scheduler {show(found)}, which only your code can build, and the live "
            "optimizer has none. Give it one, or pass strict=False to mpcore.mxnet.load to go on at the live rate."
        )
    if (expected := None if live is None else type(live).__name__) != found:
        warn(f"The run was saved with the scheduler {listing([found])} and goes on with {listing([expected])}.")
    if not saved or expected != found:
        return live, []
    return live, [(live, _checked(live, resolve(settings(saved.attributes), fetch))), *inner_changes(live, saved)]
