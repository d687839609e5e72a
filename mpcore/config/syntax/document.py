"""A config file as nested keys and values, in whichever of the three syntaxes it is written."""

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from mpcore._errors import ConfigError, listing, show, show_path
from mpcore.config.syntax import limits, loose_json, loose_toml, loose_yaml

_SYNTAXES = {".toml": "TOML", ".json": "JSON", ".yaml": "YAML", ".yml": "YAML"}
_PARSERS = {"TOML": loose_toml.parse, "JSON": loose_json.parse, "YAML": loose_yaml.parse}


@contextmanager
def about(path: str | os.PathLike[str], verb: str) -> Iterator[Path]:
    """Say which file an error is about."""
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise ConfigError(f"Cannot {verb} a policy: expected a path, found {show(path)}.")
    try:
        yield Path(os.path.expanduser(os.fsdecode(path)))
    except ConfigError as error:
        raise ConfigError(f"Cannot {verb} {show_path(path)}: {error}") from error.__cause__
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot {verb} {show_path(path)}: {getattr(error, 'strerror', None) or error}.") from error


def read(path: Path) -> dict[str, Any]:
    return parse(read_text(path, limits.MAX_BYTES), path.suffix)


def read_text(path: Path, limit: int) -> str:
    """A file that someone typed, in whichever encoding and line ends their editor chose."""
    if path.exists() and not path.is_file():
        raise ConfigError("expected a file, found a folder or a device.")
    with path.open("rb") as file:
        return decode(file.read(limit + 1), limit)


def parse(text: str, suffix: str) -> dict[str, Any]:
    """The likeliest syntax is tried first, and its complaint is the one reported if none fits."""
    likely, *others = _candidates(text, _SYNTAXES.get(suffix.lower()))
    try:
        return _parse(text, likely)
    except ConfigError:
        raise
    except ValueError as error:
        for syntax in others:
            with suppress(ValueError):
                return _parse(text, syntax)
        raise ConfigError(f"it is not valid {likely}: {show(str(error), 200)[1:-1]}. Correct that.") from None


def _candidates(text: str, named: str | None) -> list[str]:
    if loose_json.is_braced(text):
        return ["JSON", "YAML"] if named == "YAML" else ["JSON"]
    if named == "TOML" or (named != "YAML" and re.search(r"^[\w\" ]++=", text, re.MULTILINE)):
        return ["TOML", "YAML"]
    return ["YAML", "JSON"] if named == "JSON" else ["YAML", "TOML"]  # Hjson may leave its outer braces out.


def _parse(text: str, syntax: str) -> dict[str, Any]:
    if not isinstance(document := _PARSERS[syntax](text), dict):
        raise ValueError(f"expected keys with values, found {show(document, 60)}")
    return document


def spell(document: dict[str, Any], suffix: str) -> bytes:
    match _SYNTAXES.get(suffix.lower()):
        case "TOML":  # It has no null.
            import tomli_w  # Reading needs only the standard library's.

            text = tomli_w.dumps({key: "none" if value is None else value for key, value in document.items()})
        case "JSON":
            text = json.dumps(document, indent=2) + "\n"
        case "YAML":
            text = yaml.safe_dump(document, sort_keys=False)
        case _:
            raise ConfigError(f"expected a name that ends in one of {listing(_SYNTAXES)}, found {show(suffix)}.")
    return text.encode()


def decode(data: bytes, limit: int = limits.MAX_BYTES) -> str:
    if len(data) > limit:
        raise ConfigError(f"expected at most {limit:,} bytes, found a larger file.")
    # Every key and value that counts is ASCII, globs aside, so a legacy code page can only spoil comments.
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace").read()
    text = text.lstrip("\ufeff").rstrip("\x1a\0")
    if "\0" in text:
        raise ConfigError("expected text, found a binary file.")
    # What was pasted from a web page may bring its code fence, and spaces that do not break.
    return re.sub(r"^```\w*+ *+$", "", text, flags=re.MULTILINE).replace("\xa0", " ")
