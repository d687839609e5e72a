"""An optimizer's and its scheduler's settings as plain values, and their way back into live objects."""

import copy
import numbers
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from mxnet.lr_scheduler import LRScheduler
from mxnet.ndarray import NDArray
from mxnet.optimizer import Optimizer

from mpcore._errors import CheckpointError, ConfigError, listing, show, warn
from mpcore.checkpoint.moving.mxnet_dialects import DIALECTS
from mpcore.checkpoint.parsers.mxnet_files import Pickled
from mpcore.checkpoint.tensor import Stored
from mpcore.checkpoint.values import resolve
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


def settings(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Those of an object's attributes that are data."""
    plain = {key: _plain(value) for key, value in attributes.items() if key not in _NOT_SETTINGS}
    return {key: value for key, value in plain.items() if _is_data(value)}


def _plain(value: Any) -> Any:
    return dict(value) if isinstance(value, dict) else list(value) if isinstance(value, deque) else value


def _like(own: Any, value: Any) -> Any:
    """The inverse of `_plain`, with the factory of a live defaultdict or the bound of a live deque."""
    if isinstance(own, deque) and isinstance(value, list):
        return deque(value, own.maxlen)
    if isinstance(own, dict) and isinstance(value, dict):
        (result := copy.copy(own)).clear()
        result.update(value)
        return result
    return value


def _is_data(value: Any, depth: int = 0) -> bool:
    if isinstance(value, dict | list | tuple) and depth < 16:
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return type(value) in (dict, list, tuple) and all(_is_data(item, depth + 1) for item in items)
    return isinstance(value, int | float | str | np.number | np.bool_ | np.ndarray | NDArray | Stored | None)


def describe(value: object) -> Pickled:
    return Pickled(type(value).__name__, settings(getattr(value, "__dict__", {})))


def describe_scheduler(scheduler: object) -> Pickled:
    """With the settings of the schedulers inside it, under paths that no attribute can have."""
    own = describe(scheduler)
    return Pickled(own.name, own.attributes | {path: settings(vars(x)) for path, x in _inner(scheduler).items()})


def _inner(scheduler: object) -> dict[str, LRScheduler]:
    """The schedulers that this one chains or wraps, by paths such as ".stages.0"."""
    found = [("", scheduler)]
    for path, outer in found:
        for key, value in getattr(outer, "__dict__", {}).items():
            for position, item in enumerate(value if isinstance(value, list | tuple) else [value]):
                if isinstance(item, LRScheduler) and not any(item is seen for _, seen in found):
                    found.append((f"{path}.{key}.{position}", item))
    return dict(found[1:])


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
    elif name in DIALECTS:
        options = DIALECTS[name].rule(values, 0.0, 0.0).options
    else:
        options = {key.lstrip("_"): value for key, value in values.items()}
        options |= {"eps": values["epsilon"]} if "epsilon" in values else {}
    common = {key: values[key] for key in ("lr", "wd", "num_update", "begin_num_update", *CLIPS) if key in values}
    return common | {"options": {key: options.get(key, value) for key, value in live.options.items()}}


def _checked(live: object, values: Mapping[str, Any]) -> dict[str, Any]:
    """No file may hide a method, or put something else in the place of a number."""
    own = vars(live)
    values = {
        key: _like(own.get(key), value)
        for key, value in values.items()
        if not hasattr(type(live), key) and _is_data(_plain(own.get(key)))
    }
    known = type(live).__module__.startswith(("mxnet.", "mpcore."))  # A user's attribute may change its type.
    for key, value in values.items():
        numeric = key in (*_OPTIONAL, "wd", "num_update") or (known and isinstance(own.get(key), numbers.Real))
        unset = value is None and key in _MAY_BE_NONE
        if numeric and not isinstance(value, numbers.Real | np.bool_) and not unset:
            raise CheckpointError(f"the hyperparameter {show(key)}: expected a number, found {show(value)}.")
    return values


def scheduler_for(live: Any, saved: Pickled | None) -> tuple[Any, list[tuple[Any, dict[str, Any]]]]:
    """The scheduler to go on with, and the attributes that it and each one inside it take."""
    found = saved.name if saved else None
    if saved and live is None and saved.name in _SCHEDULERS:
        first = {"MultiFactorScheduler": [1]}.get(saved.name, 1)  # Each needs one argument, which is then replaced.
        live = _SCHEDULERS[saved.name](first)
    if (expected := None if live is None else type(live).__name__) != found:
        warn(f"The run was saved with the scheduler {listing([found])} and goes on with {listing([expected])}.")
    if not saved or expected != found or not hasattr(live, "__dict__"):
        return live, []
    values = resolve(settings(saved.attributes), fetch)
    own = {key: value for key, value in values.items() if not key.startswith(".")}
    inner = [(each, _checked(each, values.get(path, {}))) for path, each in _inner(live).items()]
    return live, [(live, _checked(live, own)), *inner]
