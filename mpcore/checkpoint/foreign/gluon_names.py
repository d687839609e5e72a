"""Gluon's two kinds of names: the paths of `save_parameters`, and the prefixed ones by which a trainer sorts."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from mpcore.checkpoint.foreign.request import Live
from mpcore.checkpoint.moving import layers, names


def is_prefixed(saved: Sequence[str]) -> bool:
    """Whether these are `Parameter.name`s, as `export` writes them, and not the paths of `save_parameters`."""
    return bool(saved) and all("_" in name and "." not in name for name in saved) and any(
        re.search(r"\d_", name) and not re.search(r"[ih]2[hr]_", name) for name in saved
    )  # fmt: skip


def is_sorted(live: Live) -> bool:
    """Whether the live trainer holds the whole net in Gluon's own order, as `collect_params()` gives it."""
    return list(live.optimizers[0][0].names) == [live.prefixed[name] for name in sorted(live.prefixed)]


def interchangeable(shapes: Mapping[str, tuple[int, ...]], live: Live) -> list[str]:
    """Which of the trainer's parameters, in its order, another of their shape may have changed places with.

    A trainer sorts its parameters' names. Only their first number counts the layers of the whole process, so tensors
    that share it, as those of one layer or of one `name_scope` do, have the same order in any run.
    """
    own = {name: prefixed for prefixed, name in live.prefixed.items()}
    is_by_name = list(shapes) == sorted(shapes, key=lambda name: own.get(name, ""))
    kinds: dict[object, dict[str, str]] = {}
    for name, shape in shapes.items():
        counted = re.match(r"([^_]*?)([0-9]+)_", own.get(name, ""))
        kind, number = ("", name) if not is_by_name else counted.groups() if counted else (name, "")
        kinds.setdefault((kind, shape), {})[name] = number
    return [name for numbers in kinds.values() if len(set(numbers.values())) > 1 for name in numbers]


def structural(saved: Sequence[str], live: Live) -> dict[str, str]:
    """The live names of prefixed ones. The net's own prefix counts the nets of a process, so it may differ."""
    if live.prefixed.keys() >= set(saved):
        return {name: live.prefixed[name] for name in saved}

    def without_prefix(every: Sequence[str]) -> dict[str, str]:
        start = os.path.commonprefix(list(every)).rfind("_") + 1  # noqa: RUF071
        return {name[start:]: name for name in every}

    theirs, ours = without_prefix(saved), without_prefix(list(live.prefixed))
    fits = is_prefixed(saved) and theirs.keys() == ours.keys()
    return {name: live.prefixed[ours[short]] for short, name in theirs.items()} if fits else {}


def usual_order(shapes: Mapping[str, tuple[int, ...]], embeddings: Sequence[str] = ()) -> list[str]:
    """The order of a trainer of a flat net of standard layers, which sorts `batchnorm0_beta`, `dense0_bias` and so on.

    `shapes` has the structural names in the net's order.
    """
    if is_prefixed(list(shapes)):
        return sorted(shapes)
    found = [layer for layer, *_ in layers.find(shapes, "mxnet") if layer.row.kind != "attention" and not layer.is_cell]
    recurrent = {name: layer for layer in found for name in layer.names.values()}
    modules: dict[str, dict[str, str]] = {}
    for name in shapes:
        module, leaf = names.split(name)
        if name in recurrent:  # One block has every level and direction.
            module, level, is_backward = recurrent[name].place
            leaf = f"{'lr'[is_backward]}{level}_{leaf}"
        modules.setdefault(module, {})[leaf] = name
    counts: Counter[str] = Counter()
    prefixed: dict[str, str] = {}
    for leaves in modules.values():
        weight, layer = leaves.get("weight", ""), recurrent.get(next(iter(leaves.values())))
        kind = "embedding" if weight in embeddings else "conv" if len(shapes.get(weight, ())) > 2 else "dense"
        kind = "batchnorm" if "running_mean" in leaves else "layernorm" if "gamma" in leaves else kind
        kind = layer.row.kind.split()[-1].lower() if layer else kind
        prefixed |= {f"{kind}{counts[kind]}_{leaf}": name for leaf, name in leaves.items()}
        counts[kind] += 1
    return [prefixed[key] for key in sorted(prefixed)]
