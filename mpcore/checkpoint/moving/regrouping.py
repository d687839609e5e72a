"""Making one tensor of a known layer from the tensors that another framework has for that layer."""

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from mpcore._dtypes import Array
from mpcore._errors import CheckpointError, listing, show
from mpcore.checkpoint.moving.layers import Layer, Part, Shape
from mpcore.checkpoint.moving.layouts import Move, computed
from mpcore.checkpoint.tensor import Stored


class Block(NamedTuple):
    terms: list[tuple[str, int]]  # The saved parts that are summed, each with the place of its block.
    shares: int  # Among how many live blocks the sum is divided.


class Counterpart(NamedTuple):
    """One layer as it was saved and as it is live."""

    saved: Layer
    live: Layer
    shapes: Mapping[str, Shape]  # Of the saved parts.
    heads: tuple[int | None, int | None]  # Saved and live, where they are known.

    def blocks(self, leaf: str) -> list[Block] | None:
        """What a live part is made of, or None if the file lacks that. What the saved kind of layer lacks is zero."""
        blocks = []
        for place, block in enumerate(self.live.row.parts[leaf].blocks):
            theirs, ours = _holders(self.saved, block), _holders(self.live, block)
            if not theirs and block in self.saved.row.blocks:
                return None
            is_paired = len(theirs) == len(ours)
            blocks.append(Block([theirs[ours.index((leaf, place))]], 1) if is_paired else Block(theirs, len(ours)))
        return blocks

    def sources(self, blocks: Sequence[Block]) -> list[str]:
        """A part that is all new takes its step count from a saved one."""
        return list(dict.fromkeys(leaf for block in blocks for leaf, _ in block.terms)) or list(self.saved.names)[-1:]

    def homeless(self) -> list[tuple[str, int]]:
        """The saved blocks that the live kind of layer lacks."""
        return [
            x for block in sorted(self.saved.row.blocks - self.live.row.blocks) for x in _holders(self.saved, block)
        ]

    def cut(self, leaf: str, array: Array) -> list[Array]:
        """The blocks of a saved part, as [out, in]."""
        part = self.saved.row.parts[leaf]
        shape = part.as_weight(array.shape)
        rows = array.reshape(shape) if part.axes[0] == "out" else array.reshape(shape[::-1]).T
        return np.split(rows, len(part.blocks))


def _holders(layer: Layer, block: str) -> list[tuple[str, int]]:
    return [(leaf, k) for leaf in layer.names for k, each in enumerate(layer.row.parts[leaf].blocks) if each == block]


class Regrouped(Move):
    """Biases that a layer adds have one gradient. So their sum has the mean of their state, and each half has all."""

    def __init__(self, name: str, layer: Counterpart, leaf: str) -> None:
        self._layer, self._part, self._blocks = layer, layer.live.row.parts[leaf], layer.blocks(leaf) or []
        self._sources, parts = layer.sources(self._blocks), layer.saved.row.parts
        theirs, ours = layer.heads
        if theirs and ours and theirs != ours:
            raise CheckpointError(
                f"{show(name)}: expected attention with {ours} head(s), as in the model, found {theirs}. "
                "Build the layer as it was saved."
            )
        sizes = {parts[each].block(layer.shapes[each]) for each in self._sources}
        if len(sizes) > 1:
            raise CheckpointError(
                f"{show(name)}: expected blocks of one shape to join, found {listing(sorted(sizes))}. "
                "Build the layer as it was saved."
            )
        self._size = sizes.pop()[: 1 + ("in" in self._part.axes)]
        super().__init__(_shaped(self._part, self._size, ours or theirs))
        counts = [(len(block.terms), block.shares) for block in self._blocks]
        self.is_exact = all(count == (1, 1) for count in counts)
        self.is_sum = all(terms > 1 for terms, _ in counts)
        changes = {
            "summed": any(terms > 1 for terms, _ in counts),
            "halved": any(terms and shares > 1 for terms, shares in counts),
            "filled with zeros": any(not terms for terms, _ in counts),
        }
        self.arithmetic = [word for word, applies in changes.items() if applies]
        self.change = ", ".join([f"regrouped as {layer.live.row.kind}", *self.arithmetic])

    @property
    def widths(self) -> tuple[int, int] | None:
        """Of a matrix: the features of the layer's input, if it reads those, and of the layer's output."""
        if len(self._size) < 2:
            return None
        reads = self._part.blocks[0].startswith("x")
        return self._size[1] * reads, self._size[0] * (1 + self._layer.live.place.is_backward)

    def reshaped(self, live: Shape | None) -> "Regrouped":
        """Keys and values may have fewer heads than queries, which only the live shape shows."""
        if live and "head" in self._part.axes and self._part.as_weight(live) == self._size:
            self.shape = live
        return self

    def weight(self, tensors: Sequence[Stored]) -> Stored:
        return computed(tensors, self.shape, partial(self._joined, are_weights=True), widens=not self.is_exact)

    def slot(self, tensors: Sequence[Stored]) -> Stored:
        return computed(tensors, self.shape, partial(self._joined, are_weights=False), widens=not self.is_exact)

    def _joined(self, arrays: Sequence[Array], *, are_weights: bool) -> Array:
        saved = {leaf: self._layer.cut(leaf, array) for leaf, array in zip(self._sources, arrays, strict=True)}

        def made(block: Block) -> Array:
            if not block.terms:
                return np.zeros(self._size, arrays[0].dtype)
            total: Array = reduce(np.add, (saved[leaf][place] for leaf, place in block.terms))
            return total if self.is_exact else total / (block.shares if are_weights else len(block.terms))

        rows = np.concatenate(list(map(made, self._blocks)))
        return (rows if self._part.axes[0] == "out" else rows.T).reshape(self.shape)


def _shaped(part: Part, block: Shape, heads: int | None) -> Shape:
    sizes = {"out": block[0] * len(part.blocks), "in": block[-1], "head": 1}
    if "head" in part.axes and heads and sizes[axis := part.axes[part.axes.index("head") + 1]] % heads == 0:
        sizes |= {"head": heads, axis: sizes[axis] // heads}
    return tuple(sizes[axis] for axis in part.axes)
