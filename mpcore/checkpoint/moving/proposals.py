"""A `rename` for what did not match. It pairs only what can be paired in one way, and never goes by order."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from mpcore._errors import listing, show
from mpcore.checkpoint.moving import layers, names
from mpcore.checkpoint.moving.layers import Shape
from mpcore.checkpoint.moving.layouts import Axes, Side
from mpcore.checkpoint.moving.matching import LiveTensor, Rename
from mpcore.checkpoint.schema import Entry

_STATISTICS = ("running_mean", "running_var")  # JAX keeps them apart, and they follow their module.
_MAX_LISTED = 3


def proposal(
    saved: Mapping[str, Entry],
    live: Sequence[LiveTensor],
    fitting: Mapping[str, Sequence[str]],
    rename: Rename,
    frameworks: tuple[str, str],
) -> str:
    """Sentences for an error, or nothing. `fitting` has the saved names of each live tensor that needs no help."""
    ours = {x.names[0]: (x.shape, x.axes) for x in live if x.shape is not None}
    theirs = {name: (x.tensor.shape, x.axes) for name, x in saved.items()}
    used = {source for sources in fitting.values() for source in sources}
    if used >= theirs.keys() or fitting.keys() >= ours.keys():
        return ""
    # Where one item of a list has another number, equal numbers prove nothing about its neighbours.
    shifted = _lists_with_gaps(theirs, used), _lists_with_gaps(ours, fitting)
    settled = {
        name: each
        for name, each in fitting.items()
        if all(lists.isdisjoint(dict(_items(x))) for lists, x in zip(shifted, (each[0], name), strict=True))
    }
    rank = 1 if any(x.deferred for x in live) else None  # A deferred layer knows only its outputs.
    sides = (
        _Leftovers(theirs, {source for each in settled.values() for source in each}, frameworks[0], rank),
        _Leftovers(ours, settled, frameworks[1], rank),
    )
    found, doubts = _pair(*sides)
    readings = names.spellings(*frameworks)
    found = {a: b for a, b in found.items() if all(read(a) != read(b) for read in readings)}  # Those pair unaided.
    text = "".join(
        f" {listing(a)} and {listing(b)} fit one another in several ways, so pair them yourself."
        for a, b in doubts[:_MAX_LISTED]
    )
    if (proposed := {**rename, **found}) != rename:
        text += f" By their names and shapes, these fit in one way only: rename={show(proposed, 10**6)}"
    return text


def _pair(theirs: "_Leftovers", ours: "_Leftovers") -> tuple[dict[str, str], list[tuple[list[str], list[str]]]]:
    """Whole modules, from the largest on, and then single tensors. Also those that fit in several ways."""
    found, doubts, others = {}, [], ours.modules()
    for contents, paths in sorted(theirs.modules().items(), key=lambda item: -len(item[0])):
        a, b = theirs.free(paths), ours.free(others.get(contents, ()))
        if len(a) == len(b) == 1:
            found[a[0]] = b[0]
            theirs.take(a[0])
            ours.take(b[0])
        elif a and b:
            doubts.append((a, b))
    doubts = [(a, b) for x, y in doubts if (a := theirs.free(x)) and (b := ours.free(y))]
    tensors = ours.tensors()
    for shape, (name, *more) in theirs.tensors().items():
        if not more and len(fits := tensors.get(shape, [])) == 1:
            modules = {names.bare(names.split(x)[0]) for x in (name, fits[0])}
            if len(modules) == 1 or (theirs.is_alone(name) and ours.is_alone(fits[0])):
                found[name] = fits[0]
    return found, doubts


class _Leftovers:
    """One side's tensors that are not settled, with their sizes as PyTorch would order them."""

    def __init__(
        self,
        tensors: Mapping[str, tuple[Shape, Axes | None]],
        settled: Collection[str],
        framework: str,
        rank: int | None,
    ) -> None:
        self._started = {path for name in settled for path in _paths(names.split(name)[0])}
        self._taken: set[str] = set()
        self._counts = Counter(names.split(name)[0] for name in tensors)
        shapes = {name: shape for name, (shape, _) in tensors.items() if name not in settled}
        self._items: list[tuple[str, object]] = []  # What each module holds. A known layer is one item.
        for layer, *_ in layers.find(dict(shapes), framework):
            leaf, name = next(iter(layer.names.items()))
            sizes = layer.row.parts[leaf].block(shapes[name])[:rank]
            self._items.append((layer.place.module, (layer.row.kind, *layer.place[1:], sizes)))
            for name in layer.names.values():
                shapes.pop(name, None)
        self._sizes = {name: _sizes(Side(framework, name, tensors[name][1]), x, rank) for name, x in shapes.items()}
        roles = {name: role for name in shapes if (role := names.role(name)) not in _STATISTICS}
        self._items += [(names.split(name)[0], (role, self._sizes[name])) for name, role in roles.items()]

    def modules(self) -> dict[frozenset[object], list[str]]:
        """The paths in which nothing is settled, by all that they hold."""
        contents: dict[str, set[object]] = {}
        for module, item in self._items:
            for path in (path for path in _paths(module) if path not in self._started):
                contents.setdefault(path, set()).add((names.bare(module.removeprefix(path).lstrip(".")), item))
        found: dict[frozenset[object], list[str]] = {}
        for path, items in contents.items():
            found.setdefault(frozenset(items), []).append(path)
        return found

    def tensors(self) -> dict[object, list[str]]:
        found: dict[object, list[str]] = {}
        for name in (name for name in self._sizes if self._taken.isdisjoint(_paths(name))):
            found.setdefault(self._sizes[name], []).append(name)
        return found

    def free(self, paths: Sequence[str]) -> list[str]:
        return [path for path in paths if path not in self._started and self._taken.isdisjoint(_paths(path))]

    def take(self, path: str) -> None:
        self._taken.add(path)
        self._started.update(_paths(path))

    def is_alone(self, name: str) -> bool:
        """Whether it is no part of a layer with other tensors."""
        module = names.split(name)[0]
        return not module or self._counts[module] == 1 or names.role(name) not in ("weight", "bias", *_STATISTICS)


def _sizes(side: Side, shape: Shape, rank: int | None) -> object:
    sizes = dict(zip(axes, shape, strict=True)) if (axes := side.known_axes(len(shape))) else {}
    if "in" in sizes and "out" in sizes:
        shape = (sizes.pop("out"), sizes.pop("in"), *sizes.values())
    elif side.is_kernel and len(shape) > 2:
        shape = (shape[-1], shape[-2], *shape[:-2])
    return len(shape), shape[:rank]


def _paths(module: str) -> list[str]:
    """It, and the modules that it lies in."""
    parts = module.split(".") if module else []
    return [".".join(parts[:length]) for length in range(len(parts) + 1)]


def _items(name: str) -> Iterator[tuple[str, str]]:
    """Each list that `name` lies in, with the number of its item."""
    for path in _paths(names.numbered(names.split(name)[0])):
        if names.split(path)[1].isdigit():
            yield names.split(path)


def _lists_with_gaps(every: Collection[str], matched: Collection[str]) -> set[str]:
    found = {item for name in matched for item in _items(name)}
    return {item[0] for name in every for item in _items(name) if item not in found}
