"""An optimizer's and its scheduler's settings as plain values, and their way back into live objects."""

import numbers
from collections.abc import Mapping
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray
from mxnet.optimizer import Optimizer

from mpcore._errors import CheckpointError, ConfigError, listing, show, warn
from mpcore.checkpoint.mxnet_dialects import DIALECTS
from mpcore.checkpoint.mxnet_files import Pickled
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
_SCHEDULERS = {cls.__name__: cls for cls in mx.lr_scheduler.LRScheduler.__subclasses__() if "mxnet." in cls.__module__}
_OPTIONAL = ("lr", *CLIPS)


def settings(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Those of an object's attributes that are data."""
    return {key: value for key, value in attributes.items() if key not in _NOT_SETTINGS and _is_data(value)}


def _is_data(value: Any, depth: int = 0) -> bool:
    if isinstance(value, dict | list | tuple) and depth < 16:
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return type(value) in (dict, list, tuple) and all(_is_data(item, depth + 1) for item in items)
    return isinstance(value, int | float | str | np.number | np.bool_ | np.ndarray | NDArray | Stored | None)


def describe(value: object) -> Pickled:
    return Pickled(type(value).__name__, settings(getattr(value, "__dict__", {})))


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
    values = {key: value for key, value in values.items() if not hasattr(type(live), key) and _is_data(own.get(key))}
    known = type(live).__module__.startswith(("mxnet.", "mpcore."))  # A user's attribute may change its type.
    for key, value in values.items():
        numeric = key in (*_OPTIONAL, "wd", "num_update") or (known and isinstance(own.get(key), numbers.Real))
        unset = value is None and key in (*_OPTIONAL, "lower_bound", "upper_bound")
        if numeric and not isinstance(value, numbers.Real | np.bool_) and not unset:
            raise CheckpointError(f"the hyperparameter {show(key)}: expected a number, found {show(value)}.")
    return values


def scheduler_for(live: Any, saved: Pickled | None) -> tuple[Any, dict[str, Any]]:
    """The scheduler to go on with, and the attributes that it takes."""
    found = saved.name if saved else None
    if saved and live is None and saved.name in _SCHEDULERS:
        first = {"MultiFactorScheduler": [1]}.get(saved.name, 1)  # Each needs one argument, which is then replaced.
        live = _SCHEDULERS[saved.name](first)
    if (expected := None if live is None else type(live).__name__) != found:
        warn(f"The run was saved with the scheduler {listing([found])} and goes on with {listing([expected])}.")
    if not saved or expected != found or not hasattr(live, "__dict__"):
        return live, {}
    return live, _checked(live, resolve(settings(saved.attributes), fetch))
