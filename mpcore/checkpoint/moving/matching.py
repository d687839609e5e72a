"""What a load is told: the live tensors, and the user's options for matching saved ones to them by name."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from mpcore import _checks
from mpcore._errors import CheckpointError, ConfigError, listing, show
from mpcore.checkpoint.moving.layouts import Axes, Rearrangement
from mpcore.checkpoint.moving.patterns import Patterns, filled, letters, numbers_in
from mpcore.checkpoint.schema import Group

Rename: TypeAlias = Mapping[str, str | Sequence[str]]
Layout: TypeAlias = Mapping[str, Rearrangement]


class LiveTensor(NamedTuple):
    """A tensor of the model that is being loaded."""

    names: Sequence[str]  # Several if it is tied.
    shape: tuple[int, ...] | None
    axes: Axes | None = None
    deferred: bool = False  # Sizes below 1, or a shape of None, are taken from the file.
    dtype: str = "float32"  # As NumPy names it.
    heads: int | None = None  # Of the attention that it belongs to, where no shape shows them.


@dataclass(frozen=True)
class Guide:
    """The options of `load` that say how a file fits a model."""

    strict: bool
    rename: Patterns[str | Sequence[str]]
    layout: Patterns[Rearrangement]
    findings: list[Any] | None = field(default=None, compare=False)  # In a dry run, each `Fit` adds its own here.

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
        for key, value in rename.items():
            if any(len(letters(key) ^ letters(each)) > 1 for each in _listed(value)):
                raise ConfigError(
                    f"rename: {show(key)} and {show(value)} must have the same letters in braces, but for one, which "
                    "stands for the leading axis of the side that lacks it."
                )
        return cls(_checks.flag("strict", strict), Patterns(rename), Patterns(layout))

    @property
    def plain_rename(self) -> dict[str, str]:
        """Without the names that are split into several."""
        return Patterns({key: value for key, value in self.rename.items() if isinstance(value, str)})

    def check_layout(self, live: Iterable[str]) -> None:
        known = dict.fromkeys(live)
        unused = self.layout.keys() - {found[0] for name in known if (found := self.layout.find(name))}
        if unknown := [key for key in unused if all(numbers_in(name, key) is None for name in known)]:
            raise ConfigError(
                f"layout: expected names of the live model's tensors, such as {listing(known, 3)}, "
                f"found {listing(sorted(unknown))}."
            )

    def rearrangement(self, tensor: LiveTensor) -> Rearrangement | None:
        return next((self.layout[found[0]] for name in tensor.names if (found := self.layout.find(name))), None)


def _are_names(value: object) -> bool:
    several = isinstance(value, list | tuple) and value and all(isinstance(name, str) for name in value)
    return isinstance(value, str) or bool(several)


def renamed(name: str, rename: Rename) -> str:
    """`name` with its longest renamed prefix replaced. Prefixes end at dots, and may be empty.

    The layers of a stack get one name, and the name of a stack that is taken apart keeps its `{i}`.
    """
    return targets(name, rename)[1][0][0]


def targets(name: str, rename: Rename) -> tuple[str | None, list[tuple[str, int | None]]]:
    """The key of `rename` that applies to `name`, and the names that it gives, each with its layer in a stack."""
    parts, keys = name.split("."), rename if isinstance(rename, Patterns) else Patterns(rename)
    for length in range(len(parts), -1, -1) if rename else ():
        prefix = ".".join(parts[:length])
        if found := keys.find(prefix) or keys.find(f"{prefix}."):
            key, numbers = found
            return key, [
                (
                    ".".join(filter(None, [filled(start, numbers).rstrip("."), *parts[length:]])),
                    next((int(numbers[letter]) for letter in numbers.keys() - letters(start)), None),
                )
                for start in _listed(rename[key])
            ]
    return None, [(name, None)]


def _listed(value: str | Sequence[str]) -> Sequence[str]:
    return [value] if isinstance(value, str) else value


def check_same_optimizer(name: str, saved: Group, optimizer: str, rule: str | None) -> None:
    """Refuse state that another algorithm made. Classes may differ where they are known to be one rule."""
    expected, found = (rule, saved.rule) if rule and saved.rule else (optimizer, saved.optimizer)
    if expected != found:
        raise CheckpointError(
            f"{show(name)}: expected the state of {show(expected)}, the live optimizer, found that of "
            f"{show(found)}. Build that optimizer, or load without one to take the weights alone."
        )
