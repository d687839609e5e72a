"""The options that several subcommands share, and the reading of their values."""

import re
from typing import Annotated, Any

from typer import Option

from mpcore._errors import ConfigError, show
from mpcore.checkpoint.foreign.request import Hints
from mpcore.checkpoint.moving.matching import Guide
from mpcore.cli import rearranging
from mpcore.config.syntax import document

_OLD = "Where an old file does not say"
_MAX_ORDER = 20_000_000  # Bytes: some 200,000 names.

Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
All = Annotated[bool, Option("--all", help="Show every row, not only the first 200.")]
ModelKey = Annotated[
    str | None, Option(metavar="KEY", help="The dotted key of the weights, among several models.", rich_help_panel=_OLD)
]
Order = Annotated[
    str | None,
    Option(metavar="FILE", help="The optimizer's parameters in its order, a name on each line.", rich_help_panel=_OLD),
]
Rule = Annotated[
    str | None, Option(metavar="NAME", help="The rule, such as adamw, or 'adamw(lr=1e-3)'.", rich_help_panel=_OLD)
]
Rename = Annotated[
    list[str] | None, Option(metavar="SAVED=NEW", help="Rename a tensor or a prefix. {i} stands for a number.")
]
Layout = Annotated[list[str] | None, Option(metavar="NAME=HOW", help="Rearrange a tensor and its slots.")]
Slots = Annotated[
    str | None, Option(metavar="NAMES", help="That rule's name for each saved slot, as in m,v.", rich_help_panel=_OLD)
]
WeightsOnly = Annotated[bool, Option("--weights-only", help="Take the weights and buffers alone.")]
UsualOrder = Annotated[
    bool, Option("--usual-order", help="The optimizer's parameters are in the model's order.", rich_help_panel=_OLD)
]


def hints(model_key: str | None, order: str | None, usual_order: bool, optimizer: str | None, **flags: Any) -> Hints:
    names = () if order is None else _names(order)
    return Hints(order=names, usual_order=usual_order, model_key=model_key, optimizer=optimizer, **flags)


def guide(rename: list[str] | None, layout: list[str] | None) -> Guide:
    functions = {name: rearranging.parse(how) for name, how in _pairs("--layout", layout).items()}
    return Guide.of(False, _pairs("--rename", rename), functions)


def slots(typed: str | None) -> tuple[str, ...]:
    """The items of `m,v`, or of `exp_avg=m, exp_avg_sq=v`."""
    items = tuple(re.findall(r"""[^\s,;'"()\[\]]+""", re.sub(r"\s*=\s*", "=", typed or "")))
    if typed is not None and not items:
        raise ConfigError(f"--slots: expected names with commas between them, as in m,v; found {show(typed)}.")
    return items


def _pairs(flag: str, values: list[str] | None) -> dict[str, str]:
    """The mapping that repeats of `flag KEY=VALUE` make."""
    found: dict[str, str] = {}
    for text in values or ():
        key, equals, value = (part.strip() for part in text.partition("="))
        if not equals:
            raise ConfigError(f"{flag}: expected two parts with '=' between them, found {show(text)}.")
        if found.setdefault(key, value) != value:
            raise ConfigError(f"{flag}: {show(key)} is given twice. Keep one.")
    return found


def _names(path: str) -> tuple[str, ...]:
    with document.about(path, "read --order") as file:
        lines = map(str.strip, document.read_text(file, _MAX_ORDER).splitlines())
        if not (names := tuple(line for line in lines if line and not line.startswith("#"))):
            raise ConfigError("expected a parameter's name on each line, found none.")
        return names
