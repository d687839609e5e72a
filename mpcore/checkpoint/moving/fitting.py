"""A checkpoint's tensors and optimizer state under a live model's names, and in its layouts."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mpcore._errors import CheckpointError, listing, show, warn
from mpcore.checkpoint.moving import layouts, matching, names
from mpcore.checkpoint.moving.layouts import Move, Side
from mpcore.checkpoint.moving.matching import Guide, LiveTensor
from mpcore.checkpoint.schema import Entry, Optimizer, State
from mpcore.checkpoint.tensor import Stored
from mpcore.checkpoint.values import resolve


class Fit:
    """Making one checks every name and shape, and reads no tensor.

    Args:
        saved: The file's weights and buffers.
        live: The model's. Without a model, `counterparts` gives them.
        guide: The user's options.
        frameworks: The one that saved, and the one that loads.
        spare: Saved names that the model need not have.
        only_compares: Nothing will be loaded, so a layout that is in doubt does no harm.

    Attributes:
        tensors: By the first live name, the values to load.
        sources: By the same, the saved names that they come from.
    """

    def __init__(
        self,
        saved: Mapping[str, Entry],
        live: Sequence[LiveTensor],
        guide: Guide,
        frameworks: tuple[str, str],
        spare: Collection[str] = (),
        *,
        only_compares: bool = False,
    ) -> None:
        self._saved, self._guide, self._frameworks = saved, guide, frameworks
        self._is_foreign = frameworks[0] != frameworks[1]
        self._moves: dict[str, Move] = {}
        self._assumed: list[str] = []
        self.sources = matching.match(saved, live, guide, frameworks)
        self._check(live, spare)
        self.tensors = self.carried({name: entry.tensor for name, entry in saved.items()}, are_weights=True)
        if self._is_foreign and not only_compares:
            self._check_flattens(live)
        if self._assumed and not only_compares:
            self._check_assumed(live)

    def carried(self, tensors: Mapping[str, Stored], *, are_weights: bool = False) -> dict[str, Stored]:
        """`tensors`, which have the names and shapes of saved weights, as the model has those weights."""
        return {
            name: (move.weight if are_weights else move.slot)([tensors[source] for source in self.sources[name]])
            for name, move in self._moves.items()
            if all(source in tensors for source in self.sources[name])
        }

    def optimizer(self, saved: Optimizer) -> Optimizer:
        """`saved` for the parameters that the model has. Slots move with their weights."""
        targets: dict[str, list[str]] = {}
        for name, sources in self.sources.items():
            targets.setdefault(sources[0], []).append(name)

        def now(before: Sequence[str]) -> tuple[str, ...]:
            return tuple(name for source in before for name in targets.get(source, ()))

        states = {name: self._state(name, saved.state) for name in now(list(saved.state))}
        if inexact := [name for name, state in states.items() if state.slots and not self._moves[name].is_exact]:
            warn(
                f"The layout of {listing(inexact)} does more than rearrange, so the optimizer's state is approximate: "
                "it is averaged where elements are summed, and zero where they are new."
            )
        return replace(
            saved,
            progress=saved.progress._replace(overflowed=now(saved.progress.overflowed)),
            groups=[replace(group, names=now(group.names)) for group in saved.groups],
            state=states,
            averages=self.carried(saved.averages, are_weights=True),
        )

    def _state(self, name: str, saved: Mapping[str, State]) -> State:
        move, sources = self._moves[name], self.sources[name]
        first, *others = states = [saved.get(source, State(None, {})) for source in sources]
        if any(other.slots.keys() != first.slots.keys() or other.step != first.step for other in others):
            raise CheckpointError(
                f"{show(name)}: expected {listing(sources)}, which it joins, to have the same slots and step count. "
                "Load without an optimizer to take the weights alone."
            )
        if first.slots and not move.moves_state:
            raise CheckpointError(
                f"layout[{show(name)}] shifts or negates values, so the optimizer's state cannot follow. "
                "Load without an optimizer, or change the weight after loading."
            )

        def other_state(value: Any) -> Any:
            if not isinstance(value, Stored) or not value.shape or not isinstance(move, layouts.Custom):
                return value
            if others or value.shape != self._saved[sources[0]].tensor.shape:
                raise CheckpointError(
                    f"layout[{show(name)}] cannot move its optimizer's state of shape {value.shape}. "
                    "Load without an optimizer to take the weights alone."
                )
            return move.slot([value])

        slots = {slot: move.slot([state.slots[slot] for state in states]) for slot in first.slots}
        return State(first.step, slots, resolve(first.native, other_state))

    def _check(self, live: Sequence[LiveTensor], spare: Collection[str]) -> None:
        def counts(name: str) -> bool:
            return not (self._is_foreign and names.is_bookkeeping(name))

        errors: list[CheckpointError] = []
        for tensor in (tensor for tensor in live if tensor.names[0] in self.sources):
            try:
                self._moves[tensor.names[0]] = self._move(tensor)
            except CheckpointError as error:
                errors.append(error)
        needed = {name: entry for name, entry in self._saved.items() if name not in spare and counts(name)}
        wanted = [tensor for tensor in live if counts(tensor.names[0])]
        used = {source for sources in self.sources.values() for source in sources}
        missing = [tensor.names[0] for tensor in wanted if tensor.names[0] not in self.sources]
        unused = [name for name in needed if name not in used]
        unmatched = (missing or unused) and (self._guide.strict or not self.sources)
        if not (errors or unmatched):
            return
        fitting = {name: self.sources[name][0] for name in self._moves}
        hint = matching.proposal(needed, wanted, fitting, self._guide, self._frameworks)
        if errors:
            raise CheckpointError(f"{errors[0]}{hint}") from errors[0].__cause__
        raise CheckpointError(
            f"the names do not match. Expected by the model but missing: {listing(missing)}. Found in the "
            f"checkpoint but not in the model: {listing(unused)}. Pass rename={{saved: live}} for names or "
            f"prefixes that changed{', or strict=False to load those that match' if self.sources else ''}.{hint}"
        )

    def _move(self, tensor: LiveTensor) -> Move:
        name, sources = tensor.names[0], self.sources[tensor.names[0]]
        entry, shapes = self._saved[sources[0]], [self._saved[source].tensor.shape for source in sources]
        move, way_out = Move(shapes[0]), "Build the model as it was saved, rearrange it with layout=, or rename= it"
        if function := self._guide.rearrangement(tensor):
            move = layouts.Custom(name, function, shapes)
            way_out = "That is what its layout= gives, from the saved array as it is. Mend that, or rename= it"
        elif self._is_foreign and _is_vector(shapes[0], tensor.shape):
            move = Move(tensor.shape or ())
        elif self._is_foreign and (tensor.shape is None or len(tensor.shape) == len(shapes[0])):
            theirs, ours = (
                Side(self._frameworks[0], sources[0], entry.axes),
                Side(self._frameworks[1], name, tensor.axes),
            )
            order, assumed = layouts.order(theirs, ours, shapes[0], tied=bool(entry.aliases or tensor.names[1:]))
            move = Move(tuple(shapes[0][axis] for axis in order), order)
            self._assumed += [name] if assumed else []
        if not _fits(move.shape, tensor):
            raise CheckpointError(
                f"{show(name)}: expected shape {tensor.shape}, as in the model, found {move.shape}. "
                f"{way_out} out of the way and pass strict=False."
            )
        return move

    def _check_assumed(self, live: Sequence[LiveTensor]) -> None:
        """A `weight` is [out, in] in every standard layer, so that is taken unless the model shows other layers."""
        recorded = [len(x.axes or ()) > 1 for x in (self._saved.values() if self._frameworks[1] == "jax" else live)]
        in_flax = any(names.split(x)[1] == "kernel" for name in self._assumed for x in (name, *self.sources[name]))
        by_hand = {name: move.shape for name, move in self._moves.items() if isinstance(move, layouts.Custom)}
        is_untransposed = any(
            len(set(shape)) == len(shape) == 2 and shape == self._saved[self.sources[name][0]].tensor.shape
            for name, shape in by_hand.items()
        )
        doubt = f"Nothing records the axes of {listing(self._assumed)} on one side, and their shapes fit either way."
        if is_untransposed or (in_flax and any(recorded)):
            raise CheckpointError(
                f"{doubt} They may be no standard layer's. Pass layout= for each, with `np.transpose` for one that is "
                "[out, in] outside Flax."
            )
        warn(f"{doubt} A `weight` is taken to be [out, in], as in a standard layer. Pass layout= if it is not.")

    def _check_flattens(self, live: Sequence[LiveTensor]) -> None:
        layers = [layer for tensor in live if tensor.names[0] in self._moves and (layer := self._layer(tensor))]
        if self._frameworks[1] == "jax":  # Its names are sorted. The other side has them as the model was built.
            order = {name: index for index, name in enumerate(self._saved)}
            layers.sort(key=lambda layer: order[self.sources[layer.name][0]])
        vectors = {move.shape[0] for move in self._moves.values() if len(move.shape) == 1}
        doubtful = []
        for index, layer in enumerate(layers):
            before, after = layers[:index], layers[index + 1 :]
            if layer.is_dense and _follows_flatten(layer, before, after, vectors):
                doubtful.append(layer.name)
            elif layer.is_dense and _precedes_unflatten(layer, after):
                doubtful += [layer.name, names.join(names.split(layer.name)[0], "bias")]
        if found := [x for x in doubtful if x in self._moves and not isinstance(self._moves[x], layouts.Custom)]:
            raise CheckpointError(
                f"by their sizes, {listing(found)} may follow a flatten, or be reshaped to an image. Their order then "
                "differs between channels first and channels last, and no file records the image's shape. Pass "
                "layout= for each: a function that reorders it, or `np.transpose` if there is no such reshape."
            )

    def _layer(self, tensor: LiveTensor) -> "_Layer | None":
        name, source = tensor.names[0], self.sources[tensor.names[0]][0]
        entry, shape = self._saved[source], self._moves[name].shape
        sides = [
            (Side(self._frameworks[1], name, tensor.axes), shape),
            (Side(self._frameworks[0], source, entry.axes), entry.tensor.shape),
        ]
        known = [dict(zip(axes, each, strict=True)) for side, each in sides if (axes := side.known_axes(len(each)))]
        if len(shape) < 2 or not known or not {"out", "feature"} & known[0].keys():
            return None
        are_last = {side.is_kernel or (side.axes or ())[1:2] in (("d",), ("h",), ("w",)) for side, _ in sides}
        sizes = known[0]
        return _Layer(
            name, sizes.get("in", 0), sizes.get("out", sizes.get("feature", 0)), len(sizes), len(are_last) > 1
        )


class _Layer(NamedTuple):
    """A dense layer, a convolution, or an embedding, which has no inputs."""

    name: str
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


def _follows_flatten(layer: _Layer, before: list[_Layer], after: list[_Layer], vectors: set[int]) -> bool:
    """Whether its inputs are several times a convolution's channels, and nothing else accounts for them."""
    width, images = layer.inputs, [x for x in before if x.is_reordered]
    others = before if images else before + after  # With no convolution before it, the order says nothing.
    if any(x.outputs in (width, 2 * width) for x in others if x.rank == 2):  # A gated layer gives both halves.
        return False
    if images:
        last = images[-1]
        parallel = sum(x.outputs for x in images if x.inputs == last.inputs != x.outputs)
        grown = width in vectors and any(x.inputs + last.outputs == width for x in images)
        if parallel == width or grown:  # Channels that were joined, as in a TextCNN and a DenseNet.
            return False
        if last.outputs > 1 and width % last.outputs == 0:
            return width > last.outputs
    channels = {x.outputs for x in others if x.is_reordered and x.outputs > 1}
    return width not in channels and any(width % each == 0 for each in channels)


def _precedes_unflatten(layer: _Layer, after: list[_Layer]) -> bool:
    """Whether a convolution comes next and takes a part of its outputs, as in a generator or a decoder."""
    if not after or not after[0].is_reordered or any(x.inputs == layer.outputs for x in after):
        return False
    return 1 < after[0].inputs <= layer.outputs // 4 and layer.outputs % after[0].inputs == 0


def _is_vector(saved: tuple[int, ...], live: tuple[int, ...] | None) -> bool:
    """Whether the two differ only in axes of size 1, as a bias that is stored ready to broadcast does."""
    return (
        live is not None and len(saved) != len(live) and 0 < math.prod(saved) == math.prod(live) in {*saved} & {*live}
    )


def _fits(shape: tuple[int, ...], tensor: LiveTensor) -> bool:
    if not tensor.deferred or tensor.shape is None:
        return tensor.shape in (shape, None)
    return len(shape) == len(tensor.shape) and all(n in (m, 0, -1) for n, m in zip(tensor.shape, shape, strict=True))


def counterparts(saved: Mapping[str, Entry], frameworks: tuple[str, str]) -> dict[str, LiveTensor]:
    """For each saved name, the tensor of a standard layer at the same path in the other framework."""
    source, target = frameworks
    norms = {
        names.split(name)[0] for name, x in saved.items() if names.role(name) == "weight" and len(x.tensor.shape) == 1
    }
    found = {}
    for name, entry in saved.items():
        rank = len(entry.tensor.shape)
        if source == target:
            found[name] = LiveTensor((name, *entry.aliases), entry.tensor.shape, entry.axes)
        elif not names.is_bookkeeping(name):
            module, leaf = names.split(name)
            axes = Side(source, name, entry.axes).known_axes(rank)
            if leaf == "weight" and not axes and 2 <= rank <= 5:
                axes = layouts.usual_axes("torch", rank)
            if axes and "in" in axes and "jax" in frameworks:
                axes = layouts.usual_axes(target, rank)
            spelled = names.join(module, names.leaf_in(target, name, axes, in_norm=bool(module) and module in norms))
            found[name] = LiveTensor((spelled, *(() if target == "jax" else entry.aliases)), None, axes)
    return found
