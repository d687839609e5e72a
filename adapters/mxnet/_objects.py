"""The data inside an optimizer or a scheduler, at any depth of objects. It is read and set without a pickle."""

import copy
import enum
import io
import logging
import random
import re
import types
from collections import deque
from collections.abc import Mapping
from functools import partial
from pathlib import PurePath
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter, ParameterDict, Trainer
from mxnet.ndarray import NDArray

from mpcore._errors import CheckpointError, show
from mpcore.checkpoint.tensor import Stored
from mpcore.rules._rule import Definition

_LEAVES = (int, float, str, bytes, np.number, np.bool_, np.ndarray, NDArray, Stored, types.NoneType)
_GENERATORS: tuple[type[Any], ...] = (random.Random, np.random.RandomState, np.random.Generator)
_CONTAINERS = (dict, list, tuple, deque)
# What belongs to the program, and is no state of a run.
SET_UP = (
    *(type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, np.ufunc, np.dtype, Definition),
    *(enum.Enum, range, re.Pattern, PurePath, io.IOBase, logging.Logger),
    *(mx.Context, Parameter, ParameterDict, Block, Trainer),
)


def fields(holder: Any) -> dict[Any, Any]:
    """What it holds, by attribute, key or position. What its `__getstate__` leaves out is no state."""
    if isinstance(holder, _CONTAINERS):
        return dict(holder if isinstance(holder, dict) else enumerate(holder))
    if isinstance(holder, _GENERATORS):
        return {"state": holder.__getstate__()}
    if isinstance(holder, types.MethodType | partial):
        return {key: getattr(holder, key, None) for key in ("__self__", "func", "args", "keywords")}
    own, pickled = getattr(holder, "__dict__", {}), holder.__getstate__()
    return {key: value for key, value in own.items() if not isinstance(pickled, dict) or key in pickled}


def data(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """Those of the `values` that a file can hold, in Python's own containers."""
    plain = {key: _plain(value) for key, value in values.items()}
    return {key: value for key, value in plain.items() if _is_data(value)}


def inside(root: Any, values: Mapping[Any, Any]) -> dict[str, Any]:
    """The objects among and within these `values` of `root`, and containers of objects, by paths like ".stages.0"."""
    found, seen = [("", root)], {id(root)}
    for path, outer in found:
        for key, value in (fields(outer) if path else values).items():
            if not (id(value) in seen or isinstance(value, SET_UP) or _is_data(_plain(value))):
                seen.add(id(value))
                alone = not isinstance(outer, _CONTAINERS) and not isinstance(value, _CONTAINERS)
                found.append((f"{path}.{key}{'.0' * alone}", value))  # Files count such a one as a list of one.
    return dict(found[1:])


def copied(root: Any) -> Any:
    """A deep copy that shares what belongs to the program."""
    values = (x for holder in (root, *inside(root, fields(root)).values()) for x in fields(holder).values())
    return copy.deepcopy(root, {id(value): value for value in values if isinstance(value, SET_UP)})


def is_readable(holder: Any) -> bool:
    """Whether `fields` has all of its state."""
    known = isinstance(holder, (*_CONTAINERS, *_GENERATORS, types.MethodType))
    return known or (hasattr(holder, "__dict__") and not getattr(holder, "__slots__", None))


def fitted(holder: Any, values: Mapping[Any, Any]) -> dict[Any, Any]:
    """Saved `values` in the types of the holder's own. No file may hide a method or an object."""
    own = fields(holder)
    if isinstance(holder, _GENERATORS) and values:
        copy.deepcopy(holder).__setstate__(values["state"])  # Raises if it is damaged.
    if isinstance(holder, list | deque) and not values.keys() <= own.keys():
        raise CheckpointError(f"expected a list of {len(own)} items in the optimizer, found {show(values)}.")
    methods = () if isinstance(holder, _CONTAINERS) else dir(type(holder))
    free = (key for key in values if key not in methods and _is_data(_plain(own.get(key))))
    return {key: _like(own.get(key), values[key]) for key in free}


def update(holder: Any, values: Mapping[Any, Any]) -> None:
    if isinstance(holder, _GENERATORS) and values:
        holder.__setstate__(values["state"])
    elif isinstance(holder, dict | list | deque):
        for key, value in values.items():
            holder[key] = value
    elif not isinstance(holder, tuple | types.MethodType | partial | types.NoneType):
        getattr(holder, "__dict__", {}).update(values)


def _plain(value: Any) -> Any:
    for kind, plain in ((dict, dict), (deque, list), (tuple, tuple)):
        if isinstance(value, kind):
            return plain(value)
    return value


def _like(own: Any, value: Any) -> Any:
    """The inverse of `_plain`, with the factory of a live defaultdict or the bound of a live deque."""
    if isinstance(own, deque) and isinstance(value, list):
        return deque(value, own.maxlen)
    if isinstance(own, dict) and isinstance(value, dict):
        (result := copy.copy(own)).clear()
        result.update(value)
        return result
    return type(own)(*value) if hasattr(own, "_fields") else value


def _is_data(value: Any, depth: int = 0) -> bool:
    if type(value) in (dict, list, tuple, set, frozenset) and depth < 16:
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return all(_is_data(item, depth + 1) for item in items)
    return isinstance(value, _LEAVES)
