"""A model's tensors as an old file has them: which are buffers, which are tied, and what else lies around them."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mpcore._dtypes import Array
from mpcore._errors import CheckpointError, listing, show
from mpcore.checkpoint.foreign import evidence
from mpcore.checkpoint.foreign.request import Live, Request
from mpcore.checkpoint.moving import matching, names
from mpcore.checkpoint.moving.layouts import flax_axes
from mpcore.checkpoint.parsers.binary import Located
from mpcore.checkpoint.parsers.inert_pickle import Inert
from mpcore.checkpoint.schema import Entry
from mpcore.checkpoint.tensor import Stored
from mpcore.checkpoint.values import Tagged

Path = tuple[Any, ...]
MAX_PARTS = 100  # Models or optimizers in one run.


@dataclass
class Model:
    framework: str
    entries: dict[str, Entry]
    buffers: set[str]
    mastered: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, framework: str, tensors: Mapping[str, Stored], request: Request, *, trained: bool) -> "Model":
        """Tensors that shared their memory become one only where that matters: for a model, or for `trained` state."""
        axes = {name: flax_axes(name, len(x.shape)) if framework == "jax" else None for name, x in tensors.items()}
        model = cls(framework, {name: Entry(tensor, axes[name]) for name, tensor in tensors.items()}, set())
        first: dict[object, str] = {}
        for name, tensor in tensors.items() if trained or request.live else ():
            if isinstance(tensor, Located) and tensor.nbytes and first.setdefault(tensor.place, name) != name:
                model.tie(first[tensor.place], [name])
        model.buffers = {name for name, entry in model.entries.items() if _is_buffer(name, entry.tensor)}
        if live := request.live_in(framework):
            model.entries = tied_as(live, model.entries)
            saved = saved_names(live, model.entries)
            model.buffers -= set(saved.values())
            model.buffers |= {saved[name] for name in live.buffers if name in saved}
        return model

    @property
    def weights(self) -> dict[str, Stored]:
        return {name: entry.tensor for name, entry in self.entries.items() if name not in self.buffers}

    def tie(self, name: str, others: Sequence[str]) -> None:
        _tie(self.entries, name, others)

    def tie_copies(self, trained: Sequence[str]) -> None:
        """Some formats write a tied weight under each name, and its master or its average only under one."""
        weights, held = self.weights, set(trained)
        others = evidence.Weights({name: x for name, x in weights.items() if name not in held})
        for name in (name for name in trained if name in weights):
            alike = [x for x in others.rounded_from(weights[name], by_heads=True) if x in self.entries]
            if alike and not evidence.is_constant(weights[name]):
                self.tie(name, [x for x in alike if evidence.is_identical(weights[x], weights[name])])

    def take_masters(self, masters: Mapping[str, Stored], request: Request) -> None:
        """A master that no longer rounds to its weight is stale: the weight was loaded or edited since."""
        stale = []
        for name, master in masters.items():
            if name in self.entries and master.dtype not in evidence.HALF:
                if evidence.rounds_to(master, self.entries[name].tensor):
                    self.entries[name] = replace(self.entries[name], tensor=master)
                    self.mastered.add(name)
                else:
                    stale.append(name)
        if stale:
            request.note(
                "approximate",
                f"The masters of {listing(stale, 3)} do not round to their weights, so the weights stand.",
            )

    def take_loose_masters(self, masters: Iterable[Any], names: Iterable[str], request: Request) -> None:
        """Without its optimizer, a master still refines the one weight among `names` that it rounds to."""
        taken = {id(self.entries[name].tensor) for name in self.mastered}
        weights = evidence.Weights({name: self.entries[name].tensor for name in names if name not in self.mastered})
        found: dict[str, dict[int, Stored]] = {}
        for master in (master for master in masters if isinstance(master, Stored) and id(master) not in taken):
            for name in weights.rounded_from(master):
                found.setdefault(name, {})[id(master)] = master
        if unclear := [name for name, each in found.items() if len(each) > 1]:
            request.note("approximate", f"Several masters round to {listing(unclear, 3)}, so the weights stand.")
        self.take_masters({name: each.popitem()[1] for name, each in found.items() if len(each) == 1}, request)

    def note_lost_masters(self, trained: Collection[str], request: Request) -> None:
        bare = {name: x for name, x in self.weights.items() if name in trained and name not in self.mastered}
        if precision := evidence.precision_of(bare.values()):
            halves = [name for name, tensor in bare.items() if tensor.dtype in evidence.HALF]
            evidence.note_lost_masters(request, precision, halves or bare)

    def split(self) -> tuple[dict[str, Entry], dict[str, Entry]]:
        """The weights and the buffers."""
        weights = {name: entry for name, entry in self.entries.items() if name not in self.buffers}
        return weights, {name: entry for name, entry in self.entries.items() if name in self.buffers}


def _is_buffer(name: str, tensor: Stored) -> bool:
    statistic = names.role(name).endswith(("running_mean", "running_var", "moving_mean", "moving_var"))
    return statistic or tensor.dtype[0] in "IU" or tensor.dtype == "BOOL"


def _tie(entries: dict[str, Entry], name: str, others: Sequence[str]) -> None:
    more = [alias for other in others for alias in (other, *entries.pop(other).aliases)]
    entries[name] = replace(entries[name], aliases=(*entries[name].aliases, *more))


def saved_names(live: Live, entries: Mapping[str, Entry]) -> dict[str, str]:
    """The saved name of each live tensor that the file has."""
    saved = _by_live_name(live, entries)
    found = {name: [saved[x] for x in (name, *live.aliases.get(name, ())) if x in saved] for name in live.shapes}
    return {name: each[0] for name, each in found.items() if each}


def _by_live_name(live: Live, entries: Mapping[str, Entry]) -> dict[str, str]:
    return {matching.renamed(alias, live.rename): name for name, x in entries.items() for alias in (name, *x.aliases)}


def tied_as(live: Live, entries: Mapping[str, Entry], trained: Collection[str] = ()) -> dict[str, Entry]:
    """With the copies joined that the live model ties. Many formats write a tied tensor once for each name."""
    joined, saved = dict(entries), _by_live_name(live, entries) if live.aliases else {}
    for name, aliases in live.aliases.items():
        found = dict.fromkeys(saved[alias] for alias in (name, *aliases) if saved.get(alias) in joined)
        first, *others = sorted(found, key=lambda each: each not in trained) or [name]
        if others and all(
            x not in trained and evidence.is_copy(joined[x].tensor, joined[first].tensor) for x in others
        ):
            _tie(joined, first, others)
    return joined


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(tree, dict):
        for key, child in tree.items():
            yield from leaves(child, (*path, key))
    else:
        yield path, tree


def without(tree: Any, taken: Collection[Path], path: Path = ()) -> Any:
    """`tree` less the parts at the paths `taken`, and less the containers that this empties."""
    if path in taken:
        return None
    if not any(each[: len(path)] == path for each in taken):
        return tree
    children = tree.items() if isinstance(tree, dict) else enumerate(tree)
    kept = {key: (child, without(child, taken, (*path, key))) for key, child in children}
    rest = {key: after for key, (before, after) in kept.items() if after is not None or before is None}
    return (rest if isinstance(tree, dict) else list(rest.values())) or None


def plain(value: Any, dropped: list[str], path: Path = ()) -> Any:
    """`value` without the objects that only running a pickle could rebuild. `dropped` gets their paths."""
    if isinstance(value, Inert):
        dropped.append(dotted(path))
        return None
    if isinstance(value, dict):
        items = {key: plain(item, dropped, (*path, key)) for key, item in value.items() if _is_plain_key(key)}
        dropped += [dotted(path)] * (len(items) < len(value))
        return type(value)({key: item for key, item in items.items() if not isinstance(value[key], Inert)})
    if isinstance(value, list | tuple) and not isinstance(value, Tagged):
        return type(value)(plain(item, dropped, (*path, k)) for k, item in enumerate(value))
    return value


def _is_plain_key(key: Any) -> bool:
    return all(isinstance(x, str | bytes | int | float | None) for x in (key if isinstance(key, tuple) else (key,)))


def choose(candidates: Mapping[Path, Mapping[str, Any]], usual: Sequence[str], request: Request) -> list[Path]:
    """Which of several sets of tensors is the model. More than one are joined, under their keys."""
    keys = {dotted(path): path for path in candidates}
    if request.hints.model_key is not None:
        wanted = [key.strip() for key in request.hints.model_key.split(",")]
        if unknown := [key for key in wanted if key not in keys]:
            raise CheckpointError(f"--model-key: expected one of {listing(keys, 20)}, found {show(unknown[0])}.")
        return [keys[key] for key in dict.fromkeys(wanted)]
    if len(candidates) < 2:
        return list(candidates)
    if live := request.live:

        def fits(path: Path, prefix: Path) -> bool:
            renamed = {matching.renamed(dotted((*prefix, name)), live.rename) for name in candidates[path]}
            return bool(renamed & live.shapes.keys() if prefix else renamed >= live.shapes.keys())

        if (parts := [path for path in candidates if fits(path, path[-1:])])[1:] and len(parts) <= MAX_PARTS:
            return parts
        candidates = {path: x for path, x in candidates.items() if fits(path, ())} or candidates
    named = [path for path in candidates if all(str(key).lower() in usual for key in path[-1:])]
    named = [path for path in named if not any("ema" in str(key).lower() for key in path)]
    if len(found := named or list(candidates)) == 1 or (request.tolerant and len(found) <= MAX_PARTS):
        return found
    raise CheckpointError(
        f"expected one model, found weights under {listing(map(dotted, found), 20)}. Convert it with `mpcore convert`, "
        "and pass --model-key KEY for one of them, or several keys with commas between them to join those."
    )


def joined(candidates: Mapping[Path, Mapping[str, Any]], chosen: Sequence[Path]) -> dict[str, Any]:
    short = len({path[-1:] for path in chosen}) == len(chosen)
    prefixes = {path: () if len(chosen) == 1 else path[-1:] if short else path for path in chosen}
    return {dotted((*prefixes[path], name)): x for path in chosen for name, x in candidates[path].items()}


def negated(tensor: Stored) -> Stored:
    if tensor.dtype not in evidence.FLOATS:
        raise TypeError(f"expected a floating momentum, found {tensor.dtype}")

    def fetch() -> Array:
        values = tensor.fetch()  # From a file, so it is new.
        if tensor.dtype == "BF16":
            return np.bitwise_xor(values, np.uint16(0x8000), out=values)
        return np.negative(values, out=values)

    return Stored(tensor.dtype, tensor.shape, fetch)
