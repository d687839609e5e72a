"""Names for an optimizer's nameless list. They are proven by the data, or given by the user or the live model."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mpcore._errors import CheckpointError, listing, show
from mpcore.checkpoint.foreign import evidence
from mpcore.checkpoint.foreign.request import Request
from mpcore.checkpoint.tensor import Stored

UNNAMED = "<unnamed>."
OWN_ORDER = "--order FILE with the optimizer's parameters in its order, a name on each line"
_ROUNDS = 16  # Of elimination. Each may settle many names, and real files need three.


class Place(NamedTuple):
    """What a file shows of one parameter in the list."""

    group: int
    shape: tuple[int, ...] | None  # That of its state.
    master: Stored | None = None
    has_state: bool = True


class Order(NamedTuple):
    """A name, or None, for each place, and whose word that is."""

    names: Sequence[str | None]
    source: str
    is_likely: bool = False  # It is one reading of that word among several, which come likeliest first.
    doubt: str = ""  # What to say if it is taken.


@dataclass
class Naming:
    """Works out which of the `weights`, which come in the model's order, each of the `places` stands for."""

    places: Sequence[Place]
    weights: Mapping[str, Stored]
    request: Request

    def __post_init__(self) -> None:
        shaped: dict[tuple[int, ...] | None, list[str]] = {None: list(self.weights)}
        for name, tensor in self.weights.items():
            shaped.setdefault(tensor.shape, []).append(name)
        rounding = evidence.Weights(self.weights)
        self._rounded = {k: rounding.rounded_from(place.master) for k, place in enumerate(self.places) if place.master}
        self._tied: dict[str, list[str]] = {}  # One master for several weights that are not constant.
        claims = Counter(name for names in self._rounded.values() for name in names)
        for k, names in self._rounded.items():
            if names[1:] and all(claims[x] == 1 for x in names) and not evidence.is_constant(self.weights[names[0]]):
                self._tied[names[0]], self._rounded[k] = names[1:], names[:1]
        self._options = [self._rounded.get(k) or shaped.get(place.shape, []) for k, place in enumerate(self.places)]
        self._names: dict[int, str] = {}

    def solve(self, orders: Sequence[Order], given: Sequence[str], *, follows_model: bool, advice: str) -> list[str]:
        """The names. The first of `orders` that agrees with the data is taken, and then what the data proves.

        An order that the user has `given` must agree.
        `follows_model` is whether each group is known to keep the model's order. A refusal says to pass `advice`.
        """
        if given:
            if conflict := self._conflict(given):
                raise CheckpointError(f"--order does not fit the file: {conflict}.")
            orders = [Order(given, "--order")]
        notes, conflicts = len(self.request.notes), [(order, self._conflict(order.names)) for order in orders]
        if order := next((order for order, conflict in conflicts if not conflict), None):
            self._names = {k: name for k, name in enumerate(order.names) if name is not None}
            if order.doubt:
                self.request.note("approximate", order.doubt)
            self._note_rivals(x.names for x, conflict in conflicts if x.is_likely and order.is_likely and not conflict)
        source = order.source if order else "its masters and shapes" if self._rounded else "its shapes"
        self._eliminate()
        if self._open and follows_model:
            self._eliminate(in_order=True)
            source = "the model's order"
        elif self._open and self._are_ties:
            tied = self._open
            self._eliminate(in_order=True)
            self.request.note(
                "approximate",
                f"{len(tied)} masters are equal, so their state is named by the model's order, which all others keep.",
            )
        self._share_out_stateless()
        if self._open and order and self.request.live and not any(self._free().values()):
            outside = f"{len(self._open)} of the optimizer's parameters"
            self.request.note("lost", f"The file's model lacks {outside}, so their state starts afresh.")
        elif self._open:
            self._give_up({order.source: x for order, x in reversed(conflicts) if x}, advice)
        elif self.places and len(self.request.notes) == notes:  # Otherwise a part is a guess.
            self.request.note("exact", f"The optimizer's state is named by {source}.")
        return [self._names.get(k, f"{UNNAMED}{k}") for k in range(len(self.places))]

    @property
    def ties(self) -> dict[str, list[str]]:
        """After `solve`: the other names of each weight that a master shows to be tied."""
        named = set(self._names.values())
        every = [(name, *others) for name, others in self._tied.items()]
        return {x: [other for other in names if other != x] for names in every for x in names if x in named}

    @property
    def maybe_trained(self) -> set[str]:
        """After `solve`: the names, and each weight that an open place without a master may stand for."""
        choices = {id(names): names for k, names in self._free().items() if not self.places[k].master}
        return set(self._names.values()).union(*choices.values())

    @property
    def _open(self) -> list[int]:
        return [k for k in range(len(self.places)) if k not in self._names]

    def _note_rivals(self, orders: Iterable[Sequence[str | None]]) -> None:
        if differing := {name for names in orders for k, name in self._names.items() if names[k] != name}:
            self.request.note(
                "approximate",
                f"Several orders fit the file, and the first is taken. So the state of {listing(sorted(differing))} "
                f"may be swapped. To be sure, pass `mpcore convert` {OWN_ORDER}.",
            )

    def _conflict(self, names: Sequence[str | None]) -> str | None:
        if len(names) != len(self.places):
            return f"expected {len(self.places)} parameters, as the optimizer had, found {len(names)}"
        if twice := [name for name, count in Counter(names).items() if name is not None and count > 1]:
            return f"it has {listing(twice)} twice"
        for k, (name, place) in enumerate(zip(names, self.places, strict=True)):
            if name is None:
                continue
            if name not in self.weights:
                return f"expected names such as {listing(self.weights, 3)}, found {show(name)}"
            if place.shape not in (None, shape := self.weights[name].shape):
                return f"state {k} has the shape {place.shape}, and {show(name)} has {shape}"
            if (proven := self._rounded.get(k)) and name not in (*proven, *self._tied.get(proven[0], ())):
                return f"master {k} rounds to {show(proven[0])}, not to {show(name)}"
        return None

    def _eliminate(self, *, in_order: bool = False) -> None:
        """Name each place that has one choice left, unless another has that one too."""
        for _ in range(_ROUNDS):
            free = self._free()
            sure = self._pinned(free) if in_order else {k: names[0] for k, names in free.items() if len(names) == 1}
            claims = Counter(sure.values())
            if not (sure := {k: name for k, name in sure.items() if claims[name] == 1}):
                return
            self._names |= sure

    def _free(self) -> dict[int, list[str]]:
        """The choices of each open place. Places of one shape share their list, so it is sifted once."""
        taken = {each for name in self._names.values() for each in (name, *self._tied.get(name, ()))}
        lists = {id(self._options[k]): self._options[k] for k in self._open}
        sifted = {key: [name for name in names if name not in taken] for key, names in lists.items()}
        return {k: sifted[id(self._options[k])] for k in self._open}

    def _pinned(self, free: Mapping[int, list[str]]) -> dict[int, str]:
        """Where the earliest way to lay a group along the model's order and the latest one agree, there is no other."""
        names, rank = list(self.weights), {name: k for k, name in enumerate(self.weights)}
        ranked = {key: sorted(map(rank.__getitem__, x)) for key, x in {id(x): x for x in free.values()}.items()}
        groups: dict[int, dict[int, list[int]]] = {}
        for k, place in enumerate(self.places):
            groups.setdefault(place.group, {})[k] = ranked[id(free[k])] if k in free else [rank[self._names[k]]]
        pinned = {}
        for choices in groups.values():
            earliest, at = {}, -1
            for k, ranks in choices.items():
                earliest[k] = at = ranks[found] if (found := bisect_right(ranks, at)) < len(ranks) else len(names)
            if at == len(names):  # This group does not follow the model.
                continue
            at = len(names)
            for k, ranks in reversed(choices.items()):
                at = ranks[bisect_left(ranks, at) - 1]
                if at == earliest[k] and k in free:
                    pinned[k] = names[at]
        return pinned

    @property
    def _are_ties(self) -> bool:
        """Whether masters have named most of the list, and leave open only what is equal, as zero biases are."""
        return len(self._names) > len(self._open) and all(self._rounded.get(k) for k in self._open)

    def _share_out_stateless(self) -> None:
        """Where only parameters without state are left, all in one group, their order does not matter."""
        free = self._free()
        names = list({name: None for each in {id(x): x for x in free.values()}.values() for name in each})
        bare = not any(self.places[k].has_state or self.places[k].master for k in free)
        if bare and len(names) == len(free) and len({self.places[k].group for k in free}) == 1:
            self._names |= dict(zip(free, names, strict=True))

    def _give_up(self, conflicts: Mapping[str, str], advice: str) -> None:
        free = self._free()
        k = next((k for k in free if self.places[k].has_state), min(free))
        shape = "" if self.places[k].shape is None else f", of shape {self.places[k].shape},"
        choice = f"fits {listing(free[k], 3)}" if free[k] else "fits no weight"
        found = (
            f"optimizer's state has no names, and the data leaves {len(free)} of {len(self.places)} open: "
            f"number {k}{shape} {choice}."
        )
        if self.request.tolerant:
            self.request.note("lost", f"The {found}")
            return
        why = "".join(f" It does not fit {source}: {conflict}." for source, conflict in conflicts.items())
        live = self.request.live
        if live and live.framework != "jax" and not live.rename and live.shapes.keys().isdisjoint(self.weights):
            why = " The model's names differ too: a load without the optimizer proposes a rename=."
        raise CheckpointError(
            f"the {found}{why} {'Run `mpcore convert` on it with' if live else 'Pass'} {advice}, or --weights-only to "
            "leave the state out. `load` needs none of these for the model and the optimizer that saved it."
        )
