"""The saved tensors under the names that they are to have, with the layers of a scan stacked or taken apart."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from mpcore._errors import CheckpointError, listing, show, warn
from mpcore.checkpoint.moving import matching, names, patterns
from mpcore.checkpoint.moving.layouts import Axes
from mpcore.checkpoint.moving.matching import Guide
from mpcore.checkpoint.schema import Entry


class Origin(NamedTuple):
    """A saved tensor, one layer of it, or one tensor for each layer of a stack."""

    names: tuple[str, ...]
    aliases: tuple[str, ...]  # The name by which each was found, which differs where it is tied.
    shape: tuple[int, ...]  # Of one layer, as are the axes.
    axes: Axes | None
    heads: int | None
    stacks: bool = False
    layer: int | None = None  # The place on the saved tensor's leading axis.

    @property
    def labels(self) -> tuple[str, ...]:
        return self.names if self.layer is None else (f"{self.names[0]}[{self.layer}]",)


Origins: TypeAlias = dict[str, list[Origin]]  # Several of one name are to be joined.


def renamed(saved: Mapping[str, Entry], guide: Guide) -> Origins:
    """Those that share a name are in the order of `rename`."""
    places = {key: place for place, key in enumerate(guide.rename)}
    found: dict[str, dict[object, tuple[int, Origin]]] = {}
    stacks: dict[tuple[str, str], dict[int, Origin]] = {}
    for name, entry in saved.items():
        for alias in (name, *entry.aliases):
            whole = Origin((name,), (alias,), entry.tensor.shape, entry.axes, entry.heads)
            key, targets = matching.targets(alias, guide.rename)
            for target, layer in targets:
                if layer is not None:
                    stacks.setdefault((target, key or ""), {})[layer] = whole
                    continue
                for each, origin in _layers(target, whole) if key is not None else [(target, whole)]:
                    found.setdefault(each, {}).setdefault(name, (-1 if key is None else places[key], origin))
    for (target, key), layers in stacks.items():
        if len({origin.shape for origin in layers.values()}) > 1:
            raise CheckpointError(
                f"rename stacks {listing(x.names[0] for x in layers.values())} as {show(target)}, but they have the "
                f"shapes {listing(dict.fromkeys(x.shape for x in layers.values()))}. Rename those that differ apart."
            )
        found.setdefault(target, {})[key,] = places[key], _stack(layers)
    if gapped := {name: sorted(x) for (name, _), x in stacks.items() if max(x) - min(x) >= len(x)}:
        warn(
            f"The saved layers that rename stacks as {listing(gapped, 3)} skip some numbers, as in "
            f"{show(next(iter(gapped.values())))}. The gaps are closed, so later layers change their place."
        )
    return {name: [x for _, x in sorted(each.values(), key=lambda x: x[0])] for name, each in found.items()}


def stacked(origins: Mapping[str, Origin], live: Iterable[str]) -> Origins:
    """The items of each list that the live model does not number, as one stack."""
    lists, stacks = _lists(live), dict[str, dict[int, Origin]]()
    for name, origin in origins.items():
        if place := _first_item(name, lists):
            start, layer, end = place
            stacks.setdefault(start + end, {})[layer] = origin
    return {
        name: [_stack(layers)]
        for name, layers in stacks.items()
        if max(layers) + 1 == len(layers) and len({origin.shape for origin in layers.values()}) == 1
    }


def unstacked(origins: Mapping[str, Origin], saved: Iterable[str], live: Iterable[str]) -> Origins:
    """The layers of each tensor that lies where only the live model has a list."""
    lists, found = _lists(saved), Origins()
    starts = {place[0] for name in live if (place := _first_item(name, lists))}
    for name, origin in origins.items():
        path = _path(name)
        if start := max((x for dot in re.finditer(r"\.", path) if (x := path[: dot.end()]) in starts), default=""):
            found |= {each: [x] for each, x in _layers(f"{start}{{i}}.{path.removeprefix(start)}", origin)}
    return found


def _layers(pattern: str, whole: Origin) -> Iterator[tuple[str, Origin]]:
    if not (letters := patterns.letters(pattern)) or not whole.shape:
        yield pattern, whole
        return
    for layer in range(whole.shape[0]):
        name = patterns.filled(pattern, dict.fromkeys(letters, str(layer)))
        yield name, whole._replace(shape=whole.shape[1:], axes=None, layer=layer)


def _stack(layers: Mapping[int, Origin]) -> Origin:
    each = [layers[layer] for layer in sorted(layers)]
    return each[0]._replace(
        names=tuple(x.names[0] for x in each), aliases=tuple(x.aliases[0] for x in each), stacks=True
    )


def _path(name: str) -> str:
    module, leaf = names.split(name)
    return names.join(names.numbered(module), leaf)


def _items(name: str) -> Iterator[tuple[str, int, str]]:
    """For each list that `name` lies in, from the outermost on: what comes before its number, that, and the rest."""
    for found in re.finditer(r"(?<![^.])([0-9]+)\.", path := _path(name)):
        yield path[: found.start()], int(found[1]), path[found.end() :]


def _lists(every: Iterable[str]) -> set[str]:
    return {names.bare(f"{start}0") for name in every for start, _, _ in _items(name)}


def _first_item(name: str, but: Collection[str]) -> tuple[str, int, str] | None:
    return next((item for item in _items(name) if names.bare(f"{item[0]}0") not in but), None)
