"""A checkpoint's tensors and optimizer state under a live model's names, and in its layouts."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from mpcore._errors import CheckpointError, listing, show, warn
from mpcore.checkpoint.moving import flattens, layouts, names, origins, pairing, proposals
from mpcore.checkpoint.moving.layouts import Move, Side
from mpcore.checkpoint.moving.matching import Guide, LiveTensor
from mpcore.checkpoint.moving.origins import Origin
from mpcore.checkpoint.moving.pairing import Pairing
from mpcore.checkpoint.moving.regrouping import Regrouped
from mpcore.checkpoint.moving.report import Findings, Pair
from mpcore.checkpoint.schema import Entry, Optimizer, State
from mpcore.checkpoint.tensor import Stored, zeros
from mpcore.checkpoint.values import resolve

_ARITHMETIC = {
    "summed": "two saved biases are summed into one. The outputs are the same, but training is not: one bias moves "
    "half as far as the pair did.",
    "halved": "one saved bias is halved into two, and each gets its state. The outputs are the same, but training is "
    "not: the pair moves twice as far.",
    "filled with zeros": "the saved layer lacked a bias, which starts from zero. The outputs are the same, but now "
    "it trains too.",
}


class Fit:
    """Making one checks every name and shape. It reads no tensor but a bias that the model has no place for.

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
        missing: The live names that get nothing.
        unused: The saved names, or layers of them, that go nowhere.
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
        self._is_foreign = frameworks[0] != frameworks[1]
        self._conv1d = layouts.conv1d_weights(saved) if frameworks[0] == "torch" else set()
        saved = {name: replace(x, axes=("in", "out")) if name in self._conv1d else x for name, x in saved.items()}
        self._saved, self._guide, self._frameworks = saved, guide, frameworks
        self._live = {tensor.names[0]: tensor for tensor in live}
        self._moves: dict[str, Move] = {}  # In a stack, that of each layer.
        self._assumed: list[str] = []
        self._unstacked = cache(layouts.Unstacked)
        self._pairing = Pairing(saved, live, guide, frameworks)
        self._links = self._pairing.links
        self.sources = {
            name: tuple(dict.fromkeys(source for origin in link.origins for source in origin.names))
            for name, link in self._links.items()
        }
        self.missing = [name for name in self._live if name not in self._links and self._counts(name)]
        self.unused = [label for name, label in self._unused() if name not in spare and self._counts(name)]
        self._check(spare)
        self.tensors = self.carried({name: entry.tensor for name, entry in saved.items()}, are_weights=True)
        if self._is_foreign and not only_compares:
            self._check_flattens()
        if self._assumed and not only_compares:
            self._check_assumed()
        self._check_layers()
        self._warn_of_untied()

    def carried(self, tensors: Mapping[str, Stored], *, are_weights: bool = False) -> dict[str, Stored]:
        """`tensors`, which have the names and shapes of saved weights, as the model has those weights."""
        return {
            name: self._made(name, tensors, are_weights=are_weights)
            for name in self._moves
            if all(source in tensors for source in self.sources[name])
        }

    def optimizer(self, saved: Optimizer) -> Optimizer:
        """`saved` for the parameters that the model has. Slots move with their weights."""
        targets: dict[str, list[str]] = {}
        for name, sources in self.sources.items():
            for source in sources:
                targets.setdefault(source, []).append(name)

        def now(before: Collection[str]) -> tuple[str, ...]:
            return tuple(dict.fromkeys(name for source in before for name in targets.get(source, ())))

        states = {name: self._state(name, saved.state) for name in now(saved.state)}
        custom = (name for name, state in states.items() if state.slots and self._is_custom(name))
        if inexact := [name for name in custom if not self._moves[name].is_exact]:
            warn(
                f"The layout of {listing(inexact)} does more than rearrange, so the optimizer's state is approximate: "
                "it is averaged where elements are summed, and zero where they are new."
            )
        groups, first, mixed = [], dict[str, dict[str, Any]](), dict[str, None]()
        for group in saved.groups:
            members = now(group.names)
            groups.append(replace(group, names=tuple(name for name in members if name not in first)))
            mixed |= {name: None for name in members if first.setdefault(name, group.options) != group.options}
        if mixed:
            warn(f"Each of {listing(mixed, 3)} joins tensors whose hyperparameters differed, and now has one set.")
        return replace(
            saved,
            progress=saved.progress._replace(overflowed=now(saved.progress.overflowed)),
            groups=groups,
            state=states,
            averages=self.carried(saved.averages, are_weights=True),
        )

    def _made(self, name: str, tensors: Mapping[str, Stored], *, are_weights: bool = False) -> Stored:
        move, parts = self._moves[name], self._links[name].origins
        make = move.weight if are_weights else move.slot
        layers = [make(each) for each in zip(*(self._layers(origin, tensors) for origin in parts), strict=True)]
        return layouts.stack(layers) if parts[0].stacks else layers[0]

    def _layers(self, origin: Origin, tensors: Mapping[str, Stored]) -> list[Stored]:
        whole = [tensors[name] for name in origin.names]
        return whole if origin.layer is None else [self._unstacked(whole[0]).layer(origin.layer)]

    def _state(self, name: str, saved: Mapping[str, State]) -> State:
        move, sources = self._moves[name], self.sources[name]
        states = {source: saved.get(source, State(None, {})) for source in sources}
        origin, trained = self._links[name].origins[0], [x for x in sources if x in saved]
        if isinstance(move, Regrouped) and move.is_sum and not origin.stacks:  # The other bias may be frozen.
            states = {source: saved.get(source, saved[trained[0]]) for source in sources}
        first = states[sources[0]]
        if any(other.slots.keys() != first.slots.keys() or other.step != first.step for other in states.values()):
            raise CheckpointError(
                f"{show(name)}: expected {listing(sources)}, which it joins, to have the same slots and step count. "
                "Load without an optimizer to take the weights alone."
            )
        if first.slots and not move.moves_state:
            raise CheckpointError(
                f"layout[{show(name)}] shifts or negates values, so the optimizer's state cannot follow. "
                "Load without an optimizer, or change the weight after loading."
            )

        def other_state(key: Any, value: Any) -> Any:
            if not isinstance(value, Stored) or not value.shape:
                return value
            each = {source: state.native.get(key) if sources[1:] else value for source, state in states.items()}
            like = {k: x for k, x in each.items() if isinstance(x, Stored) and x.shape == self._saved[k].tensor.shape}
            if len(like) < len(each):
                raise CheckpointError(
                    f"the new layout of {show(name)} cannot move its optimizer's state of shape {value.shape}. "
                    "Load without an optimizer to take the weights alone."
                )
            return self._made(name, like)

        slots = {slot: self._made(name, {k: x.slots[slot] for k, x in states.items()}) for slot in first.slots}
        is_moved = move.change or origin.stacks or origin.layer is not None
        if not is_moved or (self._is_foreign and not self._is_custom(name)):  # No other framework reads the rest.
            return State(first.step, slots, first.native)
        return State(first.step, slots, {k: resolve(x, partial(other_state, k)) for k, x in first.native.items()})

    def _is_custom(self, name: str) -> bool:
        return isinstance(self._moves[name], layouts.Custom)

    def _counts(self, name: str) -> bool:
        return not (self._is_foreign and names.is_bookkeeping(name))

    def _unused(self) -> Iterator[tuple[str, str]]:
        used: dict[str, set[int | None]] = {}
        linked = (origin for link in self._links.values() for origin in link.origins)
        for origin in (*linked, *(origin for origin, *_ in self._pairing.homeless)):
            for name in origin.names:
                used.setdefault(name, set()).add(origin.layer)
        for name, entry in self._saved.items():
            if name not in used:
                yield name, name
            elif None not in used[name]:
                yield from ((name, f"{name}[{k}]") for k in range(entry.tensor.shape[0]) if k not in used[name])

    def _check(self, spare: Collection[str]) -> None:
        errors: list[CheckpointError] = []
        for name in self._links:
            try:
                self._moves[name] = self._move(self._live[name])
            except CheckpointError as error:
                errors.append(error)
        if self._guide.findings is not None:
            pairs = [Pair(x, name, self._change(name)) for name, link in self._links.items() for x in link.labels]
            self._guide.findings.append(Findings(pairs, self.missing, self.unused, list(map(str, errors[1:]))))
        unmatched = (self.missing or self.unused) and (self._guide.strict or not self.sources)
        if not (errors or unmatched):
            return
        needed = {name: entry for name, entry in self._saved.items() if name not in spare and self._counts(name)}
        wanted = [tensor for name, tensor in self._live.items() if self._counts(name)]
        fitting = {name: self.sources[name] for name in self._moves}
        hint = proposals.proposal(needed, wanted, fitting, self._guide.rename, self._frameworks)
        if errors:
            raise CheckpointError(f"{errors[0]}{hint}") from errors[0].__cause__
        raise CheckpointError(
            f"the names do not match. Expected by the model but missing: {listing(self.missing)}. Found in the "
            f"checkpoint but not in the model: {listing(self.unused)}. Pass rename={{saved: live}} for names or "
            f"prefixes that changed{', or strict=False to load those that match' if self.sources else ''}.{hint}"
        )

    def _change(self, name: str) -> str:
        if name not in self._moves:
            return "refused"
        move, origin = self._moves[name], self._links[name].origins[0]
        change = move.change or "reshaped" * (move.shape != origin.shape)
        return ", ".join(filter(None, [change, "stacked" * origin.stacks]))

    def _move(self, tensor: LiveTensor) -> Move:
        name, link = tensor.names[0], self._links[tensor.names[0]]
        origin, layer = link.origins[0], self._layer_of(tensor)
        move, way_out = Move(origin.shape), "Build the model as it was saved, rearrange it with layout=, or rename= it"
        if function := self._guide.rearrangement(tensor):
            move = layouts.Custom(name, function, [each.shape for each in link.origins])
            given = "array of one layer" if origin.stacks or origin.layer is not None else "array as it is"
            way_out = f"That is what its layout= gives, from the saved {given}. Mend that, or rename= it"
        elif link.part:
            move = Regrouped(name, *link.part).reshaped(layer.shape)
        elif self._is_foreign and _is_vector(origin.shape, layer.shape):
            move = Move(layer.shape or ())
        elif self._is_foreign and (layer.shape is None or len(layer.shape) == len(origin.shape)):
            move = self._by_axes(origin, layer)
        elif {origin.axes, layer.axes} == {("in", "out"), ("out", "in")} and len(origin.shape) == 2:
            move = Move(origin.shape[::-1], (1, 0))  # Between a Conv1D and a dense layer.
        if not _fits(shape := (len(origin.names),) * origin.stacks + move.shape, tensor):
            raise CheckpointError(
                f"{show(name)}: expected shape {tensor.shape}, as in the model, found {shape}. "
                f"{way_out} out of the way and pass strict=False."
            )
        return move

    def _layer_of(self, tensor: LiveTensor) -> LiveTensor:
        """One layer of it, if it is a stack."""
        if not self._links[tensor.names[0]].origins[0].stacks or tensor.shape is None:
            return tensor
        return tensor._replace(shape=tensor.shape[1:], axes=None)

    def _sides(self, origin: Origin, layer: LiveTensor) -> tuple[Side, Side]:
        return (
            Side(self._frameworks[0], origin.names[0], origin.axes),
            Side(self._frameworks[1], layer.names[0], layer.axes),
        )

    def _by_axes(self, origin: Origin, layer: LiveTensor) -> Move:
        sides, shape = self._sides(origin, layer), origin.shape
        if self._frameworks[1] == "jax" != self._frameworks[0] and not origin.axes and 2 < len(shape) <= 5:
            bias = self._saved.get(names.join(names.split(origin.names[0])[0], "bias"))
            if layouts.is_transposed_kernel(layer.axes) or (bias and bias.tensor.shape == shape[1:2] != shape[:1]):
                sides = sides[0]._replace(axes=layouts.inputs_first(len(shape))), sides[1]
        if move := layouts.transposed_convolution(*sides, shape, partial(_fits, tensor=layer)):
            return move
        is_tied = bool(self._saved[origin.names[0]].aliases or layer.names[1:])
        order, assumed = layouts.order(*sides, shape, tied=is_tied)
        is_dense = len(shape) == 2 and "in" in (sides[1].known_axes(2) or ())
        if assumed or (self._conv1d and is_dense and not origin.axes and shape[0] == shape[1] > 1):
            self._assumed.append(layer.names[0])
        return Move(tuple(shape[axis] for axis in order), order)

    def _check_assumed(self) -> None:
        """A `weight` is [out, in] in every standard layer, so that is taken unless the model shows other layers."""
        tensors = self._saved if self._frameworks[1] == "jax" else self._live
        recorded = any(len(x.axes or ()) > 1 for x in tensors.values())
        in_flax = any(names.split(x)[1] == "kernel" for name in self._assumed for x in (name, *self.sources[name]))
        by_hand = {name: move.shape for name, move in self._moves.items() if self._is_custom(name)}
        is_untransposed = any(
            len(set(shape)) == len(shape) == 2 and shape == self._links[name].origins[0].shape
            for name, shape in by_hand.items()
        )
        doubt = f"Nothing records the axes of {listing(self._assumed)} on one side, and their shapes fit either way."
        if self._conv1d:
            doubt += f" {show(min(self._conv1d))} is [in, out], as in Hugging Face's Conv1D."
        if self._conv1d or is_untransposed or (in_flax and recorded):
            raise CheckpointError(
                f"{doubt} They may be no standard layer's. Pass layout= for each, with `np.transpose` for one that is "
                "[out, in] outside Flax."
            )
        warn(f"{doubt} A `weight` is taken to be [out, in], as in a standard layer. Pass layout= if it is not.")

    def _check_layers(self) -> None:
        """Say where a known layer is another function, or trains otherwise, in the live framework."""
        weights, lost = {name: entry.tensor for name, entry in self._saved.items()}, []
        for origin, layer, leaf, place in self._pairing.homeless:
            if any(layer.cut(leaf, each.numpy())[place].any() for each in self._layers(origin, weights)):
                lost.append(origin.labels[0])
        if lost:
            cause = f"The model's layer has no place for a bias in {listing(lost, 3)}, which is not zero"
            if self._guide.strict:
                raise CheckpointError(
                    f"{cause}. nnx's GRUCell, for one, lacks the candidate's hidden bias. Use a layer that has it, "
                    "such as linen's, or pass strict=False to leave it out, which changes the outputs."
                )
            warn(f"{cause}. It is left out, which changes the outputs.")
        elif dropped := [origin.labels[0] for origin, *_ in self._pairing.homeless]:
            warn(f"The model's layer has no place for a bias in {listing(dropped, 3)}. It is zero, and now stays so.")
        for word, meaning in _ARITHMETIC.items():
            if found := [name for name, x in self._moves.items() if isinstance(x, Regrouped) and word in x.arithmetic]:
                warn(f"For {listing(found, 3)}, {meaning}")

    def _warn_of_untied(self) -> None:
        aliases: dict[str, dict[str, None]] = {}
        for origin in (origin for link in self._links.values() for origin in link.origins):
            for name, alias in zip(origin.names, origin.aliases, strict=True):
                aliases.setdefault(name, {})[alias] = None
        if untied := [" = ".join(each) for each in aliases.values() if len(each) > 1]:
            warn(
                f"The saved run tied {listing(untied, 3)}, but the model does not. Each gets a copy, and the copies "
                "will train apart. Tie them to go on with the same run."
            )

    def _check_flattens(self) -> None:
        layers = [layer for name in self._moves if (layer := self._layer(name))]
        if self._frameworks[1] == "jax":  # Its names are sorted. The other side has them as the model was built.
            order = {name: index for index, name in enumerate(self._saved)}
            layers.sort(key=lambda layer: order[self.sources[layer[0]][0]])
        vectors = {move.shape[0] for move in self._moves.values() if len(move.shape) == 1}
        if found := [x for x in flattens.doubtful(layers, vectors) if x in self._moves and not self._is_custom(x)]:
            raise CheckpointError(
                f"by their sizes, {listing(found)} may follow a flatten, or be reshaped to an image. Their order then "
                "differs between channels first and channels last, and no file records the image's shape. Pass "
                "layout= for each: a function that reorders it, or `np.transpose` if there is no such reshape."
            )

    def _layer(self, name: str) -> tuple[str, flattens.Sizes] | None:
        origin, move = self._links[name].origins[0], self._moves[name]
        if isinstance(move, Regrouped):
            return (name, flattens.Sizes(*move.widths, rank=2, changes_sides=False)) if move.widths else None
        theirs, ours = self._sides(origin, self._layer_of(self._live[name]))
        sides = [(ours, move.shape), (theirs, origin.shape)]
        sides.sort(key=lambda each: each[0].framework == "jax" and len(move.shape) > 2)  # Flax hides a transposed one.
        known = [dict(zip(axes, each, strict=True)) for side, each in sides if (axes := side.known_axes(len(each)))]
        if len(move.shape) < 2 or not known or not {"out", "feature"} & known[0].keys():
            return None
        are_last = {side.is_kernel or (side.axes or ())[1:2] in (("d",), ("h",), ("w",)) for side, _ in sides}
        sizes = known[0]
        return name, flattens.Sizes(
            sizes.get("in", 0), sizes.get("out", sizes.get("feature", 0)), len(sizes), len(are_last) > 1
        )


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
            found[name] = LiveTensor((name, *entry.aliases), entry.tensor.shape, entry.axes, heads=entry.heads)
        elif not names.is_bookkeeping(name):
            module, leaf = names.split(name)
            axes = Side(source, name, entry.axes).known_axes(rank)
            if leaf == "weight" and not axes and 2 <= rank <= 5:
                axes = layouts.usual_axes("torch", rank)
            if source == "jax" and layouts.is_transposed_kernel(axes):
                axes = layouts.inputs_first(rank)
            elif axes and "in" in axes and (rank == 2 or "jax" in frameworks):  # A Conv1D becomes a dense layer.
                axes = layouts.usual_axes(target, rank)
            spelled = names.join(module, names.leaf_in(target, name, axes, in_norm=bool(module) and module in norms))
            found[name] = LiveTensor((spelled, *(() if target == "jax" else entry.aliases)), None, axes)
    return found


def regrouped_counterparts(
    saved: Mapping[str, Entry], guide: Guide, frameworks: tuple[str, str], paths: Mapping[str, str]
) -> tuple[set[str], list[LiveTensor]]:
    """The saved names that have no single counterpart, and the tensors that they make together.

    They are those of known layers, and of stacks that `guide` takes apart. `paths` has the other framework's path
    for each saved module, which counts unless that is renamed.
    """
    offered = {name: x for name, (x, *others) in origins.renamed(saved, guide).items() if not others}
    offered = {name: x for name, x in offered.items() if x.aliases == x.names}
    taken, live = pairing.counterparts(offered, frameworks, paths)
    slices = {name: Entry(zeros(x.shape)) for name, x in offered.items() if x.layer is not None and name not in taken}
    live += [tensor._replace(shape=None) for tensor in counterparts(slices, frameworks).values()]
    return {source for name in (*taken, *slices) for source in offered[name].names}, live
