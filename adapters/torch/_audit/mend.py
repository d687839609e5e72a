"""The parts of a model that the search for `keep_fp32` chooses among."""

from collections.abc import Callable
from functools import partial

from torch import nn

from mpcore import _mending
from mpcore.checkpoint.moving.names import join
from mpcore.torch._audit.report import Layer
from mpcore.torch._base.modules import walk

TRIALS = _mending.TRIALS


def search(model: nn.Module, layers: list[Layer], mends: Callable[[list[str]], bool]) -> list[str]:
    return _mending.search(partial(parts, model), {layer.name: layer.added for layer in layers}, mends, limit=TRIALS)


def parts(model: nn.Module, path: str) -> dict[str, int]:
    """The paths of a module's children and of its own parameters, with their sizes. A lone layer stays whole."""
    modules = dict(walk(model))
    if path not in modules or (path and not any(True for _ in modules[path].children())):
        return {}
    sizes = {name: sum(p.numel() for p in child.parameters()) for name, child in modules[path].named_children()}
    sizes |= {name: parameter.numel() for name, parameter in modules[path].named_parameters(recurse=False)}
    return {join(path, name): size for name, size in sizes.items()}
