"""The search for a short `keep_fp32` list that mends a model."""

from collections.abc import Callable
from itertools import accumulate

from torch import nn

from mpcore.checkpoint.moving.names import join
from mpcore.torch._audit.report import Layer

TRIALS = 200  # Past these, the search settles for the best list that it has run.


def search(model: nn.Module, layers: list[Layer], mends: Callable[[list[str]], bool]) -> list[str] | None:
    """Paths for which `mends` has held, or None. Trials allowing, none can be dropped or give way to its parts.

    It starts with everything in fp32 and narrows that down. Adding the worst layers one by one would not do: where
    one overflows, those that read its output need fp32 too, though they show no fault of their own.
    """
    blame: dict[str, float] = {}
    for layer in layers:
        for path in accumulate(layer.name.split("."), join):
            blame[path] = max(blame.get(path, 0.0), layer.added)
    kept: list[str] = []
    trials = 0

    def attempt(remove: list[str], add: list[str]) -> bool:
        nonlocal kept, trials
        trials += 1
        candidate = [path for path in kept if path not in remove] + add
        if works := trials <= TRIALS and mends(candidate):
            kept = candidate
        return works

    def drop(paths: list[str]) -> None:
        if paths and not attempt(paths, []) and len(paths) > 1:
            drop(paths[: len(paths) // 2])
            drop(paths[len(paths) // 2 :])

    queue = [""]
    for path in queue:
        parts = _parts(model, path)
        if parts and attempt([path], list(parts)):
            # Of two that would each do, the one with more blame stays, or else the smaller.
            drop(sorted(parts, key=lambda part: (blame.get(part, 0.0), -parts[part])))
            queue += [part for part in parts if part in kept and _has_children(model, part)]
    order = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    return sorted(kept, key=lambda path: order.index(path) if path in order else len(order)) or None


def _parts(model: nn.Module, path: str) -> dict[str, int]:
    """The paths of a module's children and of its own parameters, with their sizes."""
    module = model.get_submodule(path)
    sizes = {name: sum(p.numel() for p in child.parameters()) for name, child in module.named_children()}
    sizes |= {name: parameter.numel() for name, parameter in module.named_parameters(recurse=False)}
    return {join(path, name): size for name, size in sizes.items()}


def _has_children(model: nn.Module, path: str) -> bool:
    parent, _, name = path.rpartition(".")
    child = dict(model.get_submodule(parent).named_children()).get(name)
    return child is not None and any(True for _ in child.children())
