"""What `match` returns: all that a load would do, found by going through one that changes nothing."""

import textwrap
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from mpcore._errors import CheckpointError, show
from mpcore.checkpoint.moving.matching import Guide

_WIDTH = 80


class Pair(NamedTuple):
    """A saved tensor and a live one that it goes into. One layer of a saved stack is named as in `kernel[2]`."""

    saved: str
    live: str
    change: str  # Of its layout, such as "transposed". It is empty if there is none.


class Findings(NamedTuple):
    """Those of one `Fit`."""

    pairs: list[Pair]
    missing: list[str]
    unused: list[str]
    errors: list[str]  # Beside the one that it raises.


@dataclass(frozen=True, repr=False)
class Match:
    """How a file fits a run.

    Attributes:
        pairs: Each saved tensor with a live one that it goes into.
        missing: The live tensors that the file lacks.
        unused: The saved tensors that go nowhere.
        notes: What `load` would warn of, and why it would refuse.
    """

    pairs: list[Pair]
    missing: list[str]
    unused: list[str]
    notes: list[str]

    @property
    def exact(self) -> bool:
        """Whether something would be loaded, with nothing assumed, approximated or left out."""
        return bool(self.pairs) and not (self.missing or self.unused or self.notes)

    def __repr__(self) -> str:
        width = max((len(pair.saved) for pair in self.pairs), default=0)
        lines = [
            f"{_plain(x.saved):{width}} -> {_plain(x.live)}{f'  ({x.change})' * bool(x.change)}" for x in self.pairs
        ]
        lines += [f"Missing: {_plain(name)}" for name in self.missing]
        lines += [f"Unused: {_plain(name)}" for name in self.unused]
        lines += [textwrap.fill(note, _WIDTH, break_long_words=False, break_on_hyphens=False) for note in self.notes]
        return "\n".join([*lines, "Exact." if self.exact else "Not exact."])


def _plain(name: str) -> str:
    return name if name.isprintable() else show(name)


def dry_run(guide: Guide, check: Callable[[Guide], object]) -> Match:
    """`check` does all of a load but change the run. Only an error that comes before any matching is raised."""
    findings: list[Findings] = []
    refusals = []
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        try:
            check(replace(guide, findings=findings))
        except CheckpointError as error:
            if not findings:
                raise
            refusals = [str(error), *(other for each in findings for other in each.errors)]
    notes = [str(each.message) for each in caught or () if each.category is UserWarning]
    return Match(
        [pair for each in findings for pair in each.pairs],
        [name for each in findings for name in each.missing],
        [name for each in findings for name in each.unused],
        list(dict.fromkeys(notes + refusals)),
    )
