"""How the frameworks name a layer's tensors, and which names may stand for one another."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

Shape = tuple[int, ...]

_OUTSIDE = "<outside>."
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


def outside(place: int) -> str:
    """The name of a parameter that an optimizer holds but the model does not, by its place among such."""
    return f"{_OUTSIDE}{place}"


def is_outside(name: str) -> bool:
    return name.startswith(_OUTSIDE)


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
        return [str, lambda name: (split(name)[0], role(name)), lambda name: (bare(split(name)[0]), role(name))]
    return [str, lambda name: (bare(split(name)[0]), split(name)[1])] if live == "jax" else [str]


def numbered(path: str) -> str:
    """A module's path without Flax's collections, and with `blocks.0` for its `blocks_0`."""
    return re.sub(r"_(\d+)(?=\.|$)", r".\1", re.sub(r"^(params|batch_stats)(\.|$)", "", path))


def bare(path: str) -> str:
    """A module's path without all that Flax adds, which includes `layers_0` or `layers.0` for a list's `0`."""
    return re.sub(r"(^|\.)layers\.(?=\d+(\.|$))", r"\1", numbered(path))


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
