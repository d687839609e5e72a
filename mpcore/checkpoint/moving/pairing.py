"""Finding the saved tensors of each live one: by name, as parts of a known layer, or as the layers of a scan."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from mpcore._errors import CheckpointError, listing, show, warn
from mpcore.checkpoint.moving import layers, names, origins
from mpcore.checkpoint.moving.layers import Layer, Shape
from mpcore.checkpoint.moving.matching import Guide, LiveTensor
from mpcore.checkpoint.moving.origins import Origin, Origins
from mpcore.checkpoint.moving.regrouping import Counterpart
from mpcore.checkpoint.schema import Entry


class Link(NamedTuple):
    """What a live tensor is made of."""

    origins: tuple[Origin, ...]
    part: tuple[Counterpart, str] | None = None  # The known layer, and the tensor's name in its row.

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(label for origin in self.origins for label in origin.labels)


class Pairing:
    """No tensor is read, and no shape is checked yet.

    Attributes:
        links: By the first name of each live tensor that the checkpoint has.
        homeless: The saved blocks that a live layer lacks, each with its tensor, layer, part and place.
    """

    def __init__(
        self, saved: Mapping[str, Entry], live: Sequence[LiveTensor], guide: Guide, frameworks: tuple[str, str]
    ) -> None:
        self._guide, self._frameworks = guide, frameworks
        self.homeless: list[tuple[Origin, Counterpart, str, int]] = []
        tensors, offered = {name: x for x in live for name in x.names}, origins.renamed(saved, guide)
        found = self._pair(offered, tensors)
        joined = {link.origins for name, link in found.items() if guide.rearrangement(tensors[name])}
        for name, each in offered.items():
            if each[1:] and (tuple(each) not in joined or len({len(x.names) for x in each}) > 1):
                raise CheckpointError(
                    f"rename gives both {listing(x.labels[0] for x in each)} the name {show(name)}. "
                    "To join them, pass a layout= for it."
                )
        if "jax" in frameworks:
            found |= self._scanned(offered, found, tensors)

        self.links: dict[str, Link] = {}
        for tensor in live:
            links = list({found[name].labels: found[name] for name in reversed(tensor.names) if name in found}.values())
            if len(links) > 1:
                raise CheckpointError(
                    f"the model ties {listing(tensor.names)}, but the checkpoint holds "
                    f"{listing(x.labels[0] for x in reversed(links))} apart. Untie them, or rename= one out of the way "
                    "and pass strict=False."
                )
            if links:
                self.links[tensor.names[0]] = links[0]

    def _scanned(self, offered: Origins, found: Mapping[str, Link], live: Mapping[str, LiveTensor]) -> dict[str, Link]:
        """Flax's `scan` has one module where others have a list. The ranks must show that leading axis."""
        used = {name for link in found.values() for origin in link.origins for name in origin.names}
        left = {name: x for name, (x, *_) in offered.items() if x.names[0] not in used}
        left = {name: x for name, x in left.items() if not x.stacks and x.layer is None}
        free = {name: tensor for name, tensor in live.items() if name not in found}
        if not (left and free):
            return {}
        candidates = origins.stacked(left, live) if self._frameworks[1] == "jax" else {}
        candidates |= origins.unstacked(left, offered, free) if self._frameworks[0] == "jax" else {}
        return {
            name: link
            for name, link in self._pair(candidates, free).items()
            if link.part
            or self._guide.rearrangement(free[name])
            or len(free[name].shape or ()) == len(link.origins[0].shape) + link.origins[0].stacks
        }

    def _pair(self, offered: Origins, live: Mapping[str, LiveTensor]) -> dict[str, Link]:
        found: dict[str, Link] = {}
        taken: set[str] = set()
        for stacks in {each[0].stacks for each in offered.values()}:
            single = {name: x for name, (x, *others) in offered.items() if x.stacks == stacks and not others}
            for layer in self._layers(single, live, stacks):
                parts = {leaf: single[name] for leaf, name in layer.saved.names.items()}
                taken.update(layer.saved.names.values())
                self.homeless += [(parts[leaf], layer, leaf, place) for leaf, place in layer.homeless()]
                for leaf, name in layer.live.names.items():
                    if blocks := layer.blocks(leaf):
                        found[name] = Link(tuple(parts[each] for each in layer.sources(blocks)), (layer, leaf))
        theirs, ours = (x for x in offered if x not in taken), (x for x in live if x not in found)
        pairs = names.pair(theirs, ours, names.spellings(*self._frameworks))
        return found | {name: Link(tuple(offered[other])) for name, other in pairs.items()}

    def _layers(
        self, saved: Mapping[str, Origin], live: Mapping[str, LiveTensor], stacks: bool
    ) -> Iterator[Counterpart]:
        """The known layers that both sides have in one place, and store differently."""
        if self._frameworks[0] == self._frameworks[1] != "jax":
            return
        if not (theirs := _by_address(layers.find(shapes := _shapes(saved), self._frameworks[0]))):
            return
        sizes = _shapes(live, stacks)
        for address, rows in _by_address(layers.find(sizes, self._frameworks[1])).items():
            first = theirs[address][0] if address in theirs else None
            other = first and next((x for x in rows if x.row.kind == first.row.kind), None)
            if not first or not other or first.row is other.row:
                continue
            heads = _heads(first, shapes, saved), _heads(other, sizes, live)
            if not any(heads) and other.row.has_heads:
                continue  # Without a model or a record of the heads, nothing gives the shapes.
            yield Counterpart(first, other, {leaf: saved[name].shape for leaf, name in first.names.items()}, heads)


def counterparts(
    saved: Mapping[str, Origin], frameworks: tuple[str, str], paths: Mapping[str, str]
) -> tuple[set[str], list[LiveTensor]]:
    """Where there is no model: the names of the known layers, and the tensors of those in the other framework."""
    shapes, taken, live = _shapes(saved), set[str](), []
    found = [layer for layer, *_ in layers.find(shapes, frameworks[0])] if frameworks[0] != frameworks[1] else []
    siblings: dict[str, list[layers.Place]] = {}
    for layer in found:
        siblings.setdefault(layer.place.module, []).append(layer.place)
    for layer in found:
        row = next((x for x in layers.TABLE if x.kind == layer.row.kind and frameworks[1] in x.frameworks), layer.row)
        heads, first = _heads(layer, shapes, saved), next(iter(layer.names.values()))
        if row is layer.row or frameworks[1] in layer.row.frameworks:
            continue
        if row.has_heads and not heads:
            warn(
                f"The file does not say how many heads the attention {show(layer.place.module)} has, so its tensors "
                "are not split into heads, as Flax's own layer has them. Load the file into that layer instead."
            )
            continue
        module, depth = layer.place.module, names.split(first)[0].count(".") - layer.place.module.count(".")
        if module and first == saved[first].names[0]:
            module = paths.get(names.split(first)[0], names.split(first)[0]).rsplit(".", depth)[0]
        moved = layer._replace(place=layer.place._replace(module=module))
        parts = {x: layers.spelled(moved, frameworks[1], x, siblings[layer.place.module]) for x in row.parts}
        both = Counterpart(layer, Layer(layer.place, row, parts), {}, (heads, heads))
        live += [
            LiveTensor([name], None, row.parts[x].axes, heads=heads) for x, name in parts.items() if both.blocks(x)
        ]
        taken.update(layer.names.values())
    return taken, live


def _shapes(tensors: Mapping[str, Origin | LiveTensor], start: int = 0) -> dict[str, Shape | None]:
    """From that axis on, of those that may be in a known layer. No row has Hugging Face's Conv1D."""
    return {
        name: x.shape and x.shape[start:]
        for name, x in tensors.items()
        if x.axes != layers.KERNEL or name.endswith("kernel")
    }


def _by_address(found: Sequence[list[Layer]]) -> dict[object, list[Layer]]:
    counts = Counter(rows[0].place.address for rows in found)
    return {rows[0].place.address: rows for rows in found if counts[rows[0].place.address] == 1}


def _heads(layer: Layer, shapes: Mapping[str, Shape | None], tensors: Mapping[str, Origin | LiveTensor]) -> int | None:
    leaf, name = next(iter(layer.names.items()))
    axes, shape = layer.row.parts[leaf].axes, shapes[name]
    return shape[axes.index("head")] if shape and "head" in axes else tensors[name].heads
