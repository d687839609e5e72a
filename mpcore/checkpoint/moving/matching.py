"""Pairing saved tensors and optimizers with live ones. It is by name, and never by position."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from mpcore import _checks
from mpcore._errors import CheckpointError, ConfigError, listing, show
from mpcore.checkpoint.moving import names
from mpcore.checkpoint.moving.layouts import Axes, Rearrangement
from mpcore.checkpoint.schema import Entry, Group

Rename: TypeAlias = Mapping[str, str | Sequence[str]]
Layout: TypeAlias = Mapping[str, Rearrangement]

_MAX_PROPOSED = 5000  # Tensors. Finding a proposal takes quadratic time.


class LiveTensor(NamedTuple):
    """A tensor of the model that is being loaded."""

    names: Sequence[str]  # Several if it is tied.
    shape: tuple[int, ...] | None
    axes: Axes | None = None
    deferred: bool = False  # Sizes below 1, or a shape of None, are taken from the file.
    dtype: str = "float32"  # As NumPy names it.


@dataclass(frozen=True)
class Guide:
    """The options of `load` that say how a file fits a model."""

    strict: bool
    rename: Rename
    layout: Layout

    @classmethod
    def of(cls, strict: bool = True, rename: Rename | None = None, layout: Layout | None = None) -> "Guide":
        rename, layout = ({} if x is None else x for x in (rename, layout))  # type: ignore[assignment]
        if not isinstance(rename, Mapping) or not all(isinstance(k, str) and _are_names(x) for k, x in rename.items()):
            raise ConfigError(f"rename: expected a mapping from saved names to live ones, found {show(rename)}.")
        if not isinstance(layout, Mapping) or not all(isinstance(k, str) and callable(x) for k, x in layout.items()):
            raise ConfigError(
                "layout: expected a mapping from live names to functions that rearrange a NumPy array, such as "
                f"{{'fc.kernel': lambda w: w.T}}, found {show(layout)}."
            )
        return cls(_checks.flag("strict", strict), rename, layout)

    @property
    def plain_rename(self) -> dict[str, str]:
        """Without the names that are split into several."""
        return {key: value for key, value in self.rename.items() if isinstance(value, str)}

    def check_layout(self, live: Iterable[str]) -> None:
        if unknown := self.layout.keys() - (known := dict.fromkeys(live)).keys():
            raise ConfigError(
                f"layout: expected names of the live model's tensors, such as {listing(known, 3)}, "
                f"found {listing(sorted(unknown))}."
            )

    def rearrangement(self, tensor: LiveTensor) -> Rearrangement | None:
        return next((self.layout[name] for name in tensor.names if name in self.layout), None)


def _are_names(value: object) -> bool:
    several = isinstance(value, list | tuple) and value and all(isinstance(name, str) for name in value)
    return isinstance(value, str) or bool(several)


def match(
    saved: Mapping[str, Entry], live: Sequence[LiveTensor], guide: Guide, frameworks: tuple[str, str]
) -> dict[str, tuple[str, ...]]:
    """For the first name of each live tensor that the checkpoint has, its names there: several if it joins them."""
    origins: dict[str, dict[str, int]] = {}  # Each with its place in `rename`, which orders those that are joined.
    places = {key: place for place, key in enumerate(guide.rename)}
    for name, entry in saved.items():
        for alias in (name, *entry.aliases):
            key, targets = _targets(alias, guide.rename)
            for target in targets:
                origins.setdefault(target, {}).setdefault(name, -1 if key is None else places[key])
    pairs = names.pair(origins, (name for tensor in live for name in tensor.names), names.spellings(*frameworks))
    joining = {pairs.get(name) for tensor in live if guide.rearrangement(tensor) for name in tensor.names}
    for target, sources in origins.items():
        if len(sources) > 1 and target not in joining:
            raise CheckpointError(
                f"rename gives both {listing(sources)} the name {show(target)}. To join them, pass a layout= for it."
            )

    matched = {}
    for tensor in live:
        each = [origins[pairs[name]] for name in tensor.names if name in pairs]
        found = list(dict.fromkeys(tuple(sorted(sources, key=sources.__getitem__)) for sources in each))
        if len(found) > 1:
            raise CheckpointError(
                f"the model ties {listing(tensor.names)}, but the checkpoint holds {listing(x[0] for x in found)} "
                "apart. Untie them, or rename= one out of the way and pass strict=False."
            )
        if found:
            matched[tensor.names[0]] = found[0]
    return matched


def proposal(
    saved: Mapping[str, Entry],
    live: Sequence[LiveTensor],
    fitting: Mapping[str, str],
    guide: Guide,
    sides: tuple[str, str],
) -> str:
    """A sentence with a `rename` for what is not `fitting` yet, or nothing."""

    def in_order(shapes: dict[str, tuple[int, ...]], framework: str) -> dict[str, tuple[int, ...]]:
        every = shapes if framework == "torch" else sorted(shapes, key=names.natural)  # The others sort their names.
        return {name: shapes[name] for name in every if names.role(name) not in ("running_mean", "running_var")}

    if max(len(saved), len(live)) > _MAX_PROPOSED:
        return ""
    theirs = in_order({name: entry.tensor.shape for name, entry in saved.items()}, sides[0])
    ours = in_order({tensor.names[0]: tuple(max(n, 0) for n in tensor.shape or ()) for tensor in live}, sides[1])
    found = names.propose(theirs, ours, fitting)
    if (proposed := {**guide.rename, **found}) == guide.rename:
        return ""
    return f" This pairs them by shape and, among equal shapes, by order, so check it: rename={show(proposed, 10**6)}"


def renamed(name: str, rename: Rename) -> str:
    """`name` with its longest renamed prefix replaced. Prefixes end at dots, and may be empty."""
    return _targets(name, rename)[1][0]


def _targets(name: str, rename: Rename) -> tuple[str | None, list[str]]:
    """The key of `rename` that applies to `name`, and the names that it gives."""
    parts = name.split(".")
    for length in range(len(parts), -1, -1) if rename else ():
        prefix = ".".join(parts[:length])
        for key in (prefix, f"{prefix}."):
            if key in rename:
                starts = [value] if isinstance(value := rename[key], str) else value
                return key, [".".join(filter(None, [start.rstrip("."), *parts[length:]])) for start in starts]
    return None, [name]


def check_same_optimizer(name: str, saved: Group, optimizer: str, rule: str | None) -> None:
    """Refuse state that another algorithm made. Classes may differ where they are known to be one rule."""
    expected, found = (rule, saved.rule) if rule and saved.rule else (optimizer, saved.optimizer)
    if expected != found:
        raise CheckpointError(
            f"{show(name)}: expected the state of {show(expected)}, the live optimizer, found that of "
            f"{show(found)}. Build that optimizer, or load without one to take the weights alone."
        )
