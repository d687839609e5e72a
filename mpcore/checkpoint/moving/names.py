"""How the frameworks name a layer's tensors, and which names may stand for one another."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

Shape = tuple[int, ...]

_ROLES = {
    **dict.fromkeys(("kernel", "embedding", "scale", "gamma"), "weight"),
    "beta": "bias",
    **dict.fromkeys(("mean", "moving_mean"), "running_mean"),
    **dict.fromkeys(("var", "moving_var"), "running_var"),
}
_NORMS = {
    "torch": {},
    "mxnet": {"weight": "gamma", "bias": "beta"},
    "jax": {"weight": "scale", "running_mean": "mean", "running_var": "var"},
}
_BOOKKEEPING = re.compile(r"(^|\.)(num_batches_tracked|rngs\.(\w+\.)?(count|key))$")


def split(name: str) -> tuple[str, str]:
    """The module's path and the leaf."""
    module, _, leaf = name.rpartition(".")
    return module, leaf


def join(module: str, leaf: str) -> str:
    return f"{module}.{leaf}" if module else leaf


def role(name: str) -> str:
    """The leaf as PyTorch would call it."""
    leaf = split(name)[1]
    return _ROLES.get(leaf, leaf)


def unbiased(shapes: Mapping[str, Shape]) -> list[str]:
    """The matrices called `weight` that have no bias beside them. Each may be an embedding or a dense layer."""
    matrices = (name for name, shape in shapes.items() if split(name)[1] == "weight" and len(shape) == 2)
    return [name for name in matrices if join(split(name)[0], "bias") not in shapes]


def is_bookkeeping(name: str) -> bool:
    """Whether this is a counter or a random stream that a layer has in one framework alone."""
    return bool(_BOOKKEEPING.search(name))


def leaf_in(framework: str, name: str, axes: Sequence[str] | None, *, in_norm: bool) -> str:
    """What `framework` calls the leaf of `name`, which has those `axes`."""
    part = role(name)
    if in_norm or part in ("running_mean", "running_var"):
        return _NORMS[framework].get(part, part)
    if part != "weight" or axes is None:
        return split(name)[1]
    return part if framework != "jax" else "embedding" if "index" in axes else "kernel"


def spellings(saved: str, live: str) -> list[Callable[[str], object]]:
    """What two names must share to be one, from the strictest reading on, between these two frameworks."""
    if saved != live:
        return [str, lambda name: (split(name)[0], role(name)), lambda name: (_bare(name), role(name))]
    return [str, lambda name: (_bare(name), split(name)[1])] if live == "jax" else [str]


def _bare(name: str) -> str:
    """The module's path without what Flax adds: its collections, and `layers_0` or `layers.0` for a list's `0`."""
    path = re.sub(r"^(params|batch_stats)(\.|$)", "", split(name)[0])
    path = re.sub(r"_(\d+)(?=\.|$)", r".\1", path)
    return re.sub(r"(^|\.)layers\.(?=\d+(\.|$))", r"\1", path)


def pair(saved: Iterable[str], live: Iterable[str], readings: Sequence[Callable[[str], object]]) -> dict[str, str]:
    """For live names, the saved ones that they stand for. A reading counts only where it leaves no choice."""
    pairs: dict[str, str] = {}
    saved, live = list(saved), list(live)
    for read in readings:
        theirs, ours = _unique(saved, read), _unique(live, read)
        pairs |= {name: theirs[key] for key, name in ours.items() if key in theirs}
        taken = set(pairs.values())
        saved, live = [name for name in saved if name not in taken], [name for name in live if name not in pairs]
    return pairs


def _unique(names: Sequence[str], read: Callable[[str], object]) -> dict[object, str]:
    keys = list(map(read, names))
    counts = Counter(keys)
    return {key: name for key, name in zip(keys, names, strict=True) if counts[key] == 1}


def natural(name: str) -> list[tuple[int, str]]:
    """A key that sorts `Dense_2` before `Dense_10`."""
    return [(len(part) if index % 2 else 0, part) for index, part in enumerate(re.split(r"([0-9]+)", name))]


def propose(saved: Mapping[str, Shape], live: Mapping[str, Shape], pairs: Mapping[str, str]) -> dict[str, str]:
    """A `rename` that is worth checking: it pairs what is left over by shapes, and equal shapes by their order.

    `pairs` has the saved name of each live tensor that already matches. In a live shape, 0 stands for any size.
    """
    theirs, ours = _modules(saved), _modules(live)
    taken = set(pairs.values())
    # Where one layer of a list has another number, equal numbers prove nothing about its neighbours.
    shifted = {split(path)[0] for path, names in theirs.items() if split(path)[1].isdigit() and taken.isdisjoint(names)}
    settled = {
        name: source
        for name, source in pairs.items()
        if not (split(path := split(source)[0])[1].isdigit() and split(path)[0] in shifted)
    }
    started, wanted = {split(source)[0] for source in settled.values()}, {split(name)[0] for name in settled}
    free = {path: names for path, names in ours.items() if path and path not in wanted}
    proposal, placed = {}, {*settled.values()}
    for path, names in theirs.items():
        roles = {role(name): saved[name] for name in names}
        for other, others in free.items() if path and path not in started else ():
            if len(others) == len(roles) and all(role(x) in roles and _alike(roles[role(x)], live[x]) for x in others):
                proposal[path] = other
                placed.update(names)
                settled |= dict.fromkeys(free.pop(other), path)
                break
    single = [name for name in live if name not in settled]
    for name in (name for name in saved if name not in placed):
        fitting = [other for other in single if _alike(saved[name], live[other])]
        if found := [other for other in fitting if role(other) == role(name)] or fitting:
            proposal[name] = found[0]
            single.remove(found[0])
    # A prefix takes its submodules along, so those that match as they are must be told to stay.
    moved = tuple(f"{path}." for path, other in proposal.items() if path != other)
    staying = {split(source)[0]: split(name)[0] for name, source in pairs.items() if source.startswith(moved)}
    return {path: other for path, other in (staying | proposal).items() if path != other or path.startswith(moved)}


def _modules(names: Iterable[str]) -> dict[str, list[str]]:
    modules: dict[str, list[str]] = {}
    for name in names:
        modules.setdefault(split(name)[0], []).append(name)
    return modules


def _alike(saved: Shape, live: Shape) -> bool:
    """Whether the sizes are the same in some order."""
    return len(saved) == len(live) and not Counter(filter(None, live)) - Counter(saved)
