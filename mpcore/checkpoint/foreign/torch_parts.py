"""The parts of a PyTorch run among the values of its files. They are known by content, since people's keys vary."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from mpcore.checkpoint.foreign import model, scalers
from mpcore.checkpoint.foreign.detection import Parsed
from mpcore.checkpoint.foreign.model import Path
from mpcore.checkpoint.foreign.request import Request
from mpcore.checkpoint.foreign.torch_optimizers import is_state_dict
from mpcore.checkpoint.moving import matching
from mpcore.checkpoint.parsers.inert_pickle import Inert
from mpcore.checkpoint.tensor import Stored

EXTRA_STATE = "_extra_state"
_MASTERS = re.compile(r"(amp[ _])?master[ _](param|weight)s", re.IGNORECASE)
_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_forward_module|_checkpoint_wrapped_module)\.")
_DEPTH = 4  # How deep the parts may lie.


def merged(files: Sequence[Parsed]) -> dict[Any, Any]:
    """A file that is one part goes under its own name, and one that has several gives its keys."""
    top: dict[Any, Any] = {}
    for file in files:
        parts = Parts(file.tree)
        paths = [*parts.models, *parts.optimizers, *parts.scalers]
        is_whole = isinstance(file.tree, dict) and paths and () not in paths and not file.in_folder
        for key, value in file.tree.items() if is_whole else [(file.key, file.tree)]:
            while key in top and top[key] != value:
                key = f"{key}+"
            top[key] = value
    return top


class Parts:
    def __init__(self, top: Any) -> None:
        self.models: dict[Path, dict[str, Any]] = {}
        self.optimizers: dict[Path, Any] = {}
        self.scalers: dict[Path, Any] = {}
        self.masters: dict[Path, list[Stored]] = {}
        self._search(top, ())
        if len(self.optimizers) + len(self.scalers) + len(self.masters) > 3 * model.MAX_PARTS:
            raise ValueError(f"expected at most {model.MAX_PARTS} optimizers")
        # Metrics are often tensors too.
        self.models = {
            k: x for k, x in self.models.items() if any(getattr(t, "shape", ()) for t in x.values())
        } or self.models

    def _search(self, value: Any, path: Path) -> None:
        if is_state_dict(value):
            self.optimizers[path] = value
        elif scalers.is_scaler(value):
            self.scalers[path] = value
        elif path and _MASTERS.fullmatch(str(path[-1])) and isinstance(value, list | tuple):
            self.masters[path] = list(value)
        elif isinstance(value, dict) and _is_model(value):
            self.models[path] = dict(value)
        elif len(path) < _DEPTH and type(value) in (dict, list, tuple):
            for key, child in value.items() if isinstance(value, dict) else enumerate(value):
                if key not in ("callbacks", "loops", "hyper_parameters"):  # Lightning's, which may hold tensors.
                    self._search(child, (*path, key))


def _is_model(value: Mapping[Any, Any]) -> bool:
    if not all(isinstance(key, str) for key in value):
        return False
    items = [item for key, item in value.items() if not key.endswith(EXTRA_STATE)]
    odd = [item for item in items if not isinstance(item, Stored)]
    tensors = [item for item in items if isinstance(item, Stored) and item.dtype != "U8"]  # Not a generator's state.
    is_tensor = any(isinstance(item, Inert) and "._rebuild_" in item.name for item in odd)
    return bool(tensors or is_tensor) and all(
        isinstance(item, Inert) and item.name.startswith("torch._") for item in odd
    )


def unwrapped(values: Mapping[str, Any], request: Request) -> dict[str, Any]:
    """Without the prefixes of DDP and `torch.compile`, unless the live model has a child called `module` too."""

    def matches(names: Mapping[str, Any]) -> int:
        live = request.live
        return sum(matching.renamed(name, live.rename) in live.shapes for name in names) if live else 0

    bare = {_WRAPPER.sub("", name): value for name, value in values.items()}
    while bare and all(name.startswith("module.") for name in bare):
        shorter = {name.removeprefix("module."): value for name, value in bare.items()}
        if matches(shorter) < matches(bare):
            break
        bare = shorter
    return bare if len(bare) == len(values) else dict(values)
