"""Which dense layers may stand beside a flatten. No file records one, so the sizes of the layers decide."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mpcore.checkpoint.moving import names


class Sizes(NamedTuple):
    """Of a dense layer, a convolution, or an embedding, which has no inputs."""

    inputs: int
    outputs: int
    rank: int
    changes_sides: bool  # Its channels come first in one framework, and last in the other.

    @property
    def is_dense(self) -> bool:
        return self.rank == 2 and self.inputs > 0

    @property
    def is_reordered(self) -> bool:
        return self.rank > 2 and self.changes_sides


def doubtful(layers: Sequence[tuple[str, Sizes]], vectors: set[int]) -> Iterator[str]:
    """`layers` are named, and in the model's order. `vectors` has the lengths of its biases and norms."""
    if not any(sizes.is_reordered for _, sizes in layers):
        return
    before, after, last = Counter[Sizes](), Counter(sizes for _, sizes in layers), None  # Few sizes are distinct.
    for index, (name, sizes) in enumerate(layers):
        after[sizes] -= 1
        if sizes.is_dense and _follows_flatten(sizes.inputs, last, before, +after, vectors):
            yield name
        elif sizes.is_dense and index + 1 < len(layers) and _precedes_unflatten(sizes, layers[index + 1][1], +after):
            yield from (name, names.join(names.split(name)[0], "bias"))
        before[sizes] += 1
        last = sizes if sizes.is_reordered else last


def _follows_flatten(
    width: int, last: Sizes | None, before: Counter[Sizes], after: Counter[Sizes], vectors: set[int]
) -> bool:
    """Whether so many inputs are several times a convolution's channels, and nothing else accounts for them."""
    others = before if last else before + after  # With no convolution before it, the order says nothing.
    if any(x.outputs in (width, 2 * width) for x in others if x.rank == 2):  # A gated layer gives both halves.
        return False
    if last:
        images = [x for x in before if x.is_reordered]
        parallel = sum(x.outputs * before[x] for x in images if x.inputs == last.inputs != x.outputs)
        grown = width in vectors and any(x.inputs + last.outputs == width for x in images)
        if parallel == width or grown:  # Channels that were joined, as in a TextCNN and a DenseNet.
            return False
        if last.outputs > 1 and width % last.outputs == 0:
            return width > last.outputs
    channels = {x.outputs for x in others if x.is_reordered and x.outputs > 1}
    return width not in channels and any(width % each == 0 for each in channels)


def _precedes_unflatten(layer: Sizes, following: Sizes, after: Counter[Sizes]) -> bool:
    """Whether a convolution comes next and takes a part of its outputs, as in a generator or a decoder."""
    if not following.is_reordered or any(x.inputs == layer.outputs for x in after):
        return False
    return 1 < following.inputs <= layer.outputs // 4 and layer.outputs % following.inputs == 0
