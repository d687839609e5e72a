"""Pairing saved tensors and optimizers with live ones. It is by name, and never by position."""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from mpcore._errors import CheckpointError, ConfigError, listing, show
from mpcore.checkpoint.schema import Contents, Entry, Group, Optimizer


class Live(NamedTuple):
    """A tensor of the model that is being loaded."""

    names: Sequence[str]  # Several if it is tied.
    shape: tuple[int, ...]


def match(
    saved: Mapping[str, Entry], live: Sequence[Live], *, strict: bool, rename: Mapping[str, str] | None
) -> dict[str, str]:
    """For the first name of each live tensor that the checkpoint has, its name there."""
    if rename is not None and not (
        isinstance(rename, Mapping) and all(isinstance(x, str) for pair in rename.items() for x in pair)
    ):
        raise ConfigError(f"rename: expected a mapping from saved names to live ones, found {show(rename)}.")
    origins: dict[str, str] = {}
    for name, entry in saved.items():
        for alias in (name, *entry.aliases):
            if origins.setdefault(target := renamed(alias, rename or {}), name) != name:
                raise CheckpointError(f"rename gives both {listing([origins[target], name])} the name {show(target)}.")

    matched = {}
    for tensor in live:
        found = list(dict.fromkeys(origins[name] for name in tensor.names if name in origins))
        if len(found) > 1:
            raise CheckpointError(
                f"the model ties {listing(tensor.names)}, but the checkpoint holds {listing(found)} apart. "
                "Untie them, or rename= one out of the way and pass strict=False."
            )
        for name in found:
            if (shape := saved[name].tensor.shape) != tensor.shape:
                raise CheckpointError(
                    f"{show(tensor.names[0])}: expected shape {tensor.shape}, as in the model, found {shape}. "
                    "Build the model as it was saved, or rename= this out of the way and pass strict=False."
                )
            matched[tensor.names[0]] = name

    missing = [tensor.names[0] for tensor in live if tensor.names[0] not in matched]
    used = set(matched.values())
    unused = [name for name in saved if name not in used]
    if (missing or unused) and (strict or not matched):
        raise CheckpointError(
            f"the names do not match. Expected by the model but missing: {listing(missing)}. Found in the "
            f"checkpoint but not in the model: {listing(unused)}. Pass rename={{saved: live}} for names or "
            f"prefixes that changed{', or strict=False to load those that match' if matched else ''}."
        )
    return matched


def renamed(name: str, rename: Mapping[str, str]) -> str:
    """`name` with its longest renamed prefix replaced. Prefixes end at dots, and may be empty."""
    parts = name.split(".")
    for length in range(len(parts), -1, -1) if rename else ():
        prefix = ".".join(parts[:length])
        for key in (prefix, f"{prefix}."):
            if key in rename:
                return ".".join(filter(None, [rename[key].rstrip("."), *parts[length:]]))
    return name


def closest(saved: Sequence[Optimizer], names: Set[str], position: int) -> Optimizer:
    """The saved optimizer whose parameters are most like `names`. Only among equals does `position` count."""

    def distance(index: int) -> tuple[int, bool]:
        return len(names ^ {name for group in saved[index].groups for name in group.names}), index != position

    return saved[min(range(len(saved)), key=distance)]


def check_same_framework(saved: Contents, framework: str) -> None:
    if saved.framework != framework:
        raise CheckpointError(
            f"expected a run saved by {framework!r}, found one by {show(saved.framework)}, whose names and layouts "
            "differ. mpcore.Checkpoint.read gives its tensors."
        )


def check_same_optimizer(name: str, saved: Group, optimizer: str, rule: str | None) -> None:
    """Refuse state that another algorithm made. Classes may differ where they are known to be one rule."""
    expected, found = (rule, saved.rule) if rule and saved.rule else (optimizer, saved.optimizer)
    if expected != found:
        raise CheckpointError(
            f"{show(name)}: expected the state of {show(expected)}, the live optimizer, found that of "
            f"{show(found)}. Build that optimizer, or load without one to take the weights alone."
        )
