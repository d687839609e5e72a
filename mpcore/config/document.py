"""A config file as nested keys and values, in whichever of the three syntaxes it is written."""

import json
import os
import re
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w
import yaml

from mpcore._errors import ConfigError, listing, show, show_path
from mpcore.config import limits, loose_json, loose_yaml

_SYNTAXES = {".toml": "TOML", ".json": "JSON", ".yaml": "YAML", ".yml": "YAML"}
_TOML_PROSE = re.compile(r""""(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?|#.*""")
_TOML_DOTTED = re.compile(r"(?:\.[\w \t-]*+)++")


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
    if path.exists() and not path.is_file():
        raise ConfigError("expected a file, found a folder or a device.")
    with path.open("rb") as file:
        return parse(file.read(limits.MAX_BYTES + 1), path.suffix)


def parse(data: bytes, suffix: str) -> dict[str, Any]:
    """The suffix says which syntax to try first, and whose complaint to report if none fits."""
    text, named = _text(data), _SYNTAXES.get(suffix.lower())
    order = [named, "YAML", "TOML"]
    if loose_json.is_braced(text):
        order = ["JSON", "YAML"] if named == "YAML" else ["JSON"]
    elif named is None and re.search(r"^[\w\" ]++=", text, re.MULTILINE):
        order = ["TOML", "YAML"]
    complaints = []
    for syntax in dict.fromkeys(filter(None, order)):
        try:
            document = _PARSERS[syntax](text)
        except ConfigError:
            raise
        except ValueError as error:
            complaints.append(f"it is not valid {syntax}: {show(str(error), 200)[1:-1]}. Correct that.")
        else:
            if isinstance(document, dict):
                return document
            complaints.append(f"expected keys with values, found {show(document, 60)}.")
    raise ConfigError(complaints[0])


def spell(document: dict[str, Any], suffix: str) -> bytes:
    match _SYNTAXES.get(suffix.lower()):
        case "TOML":  # It has no null.
            text = tomli_w.dumps({key: "none" if value is None else value for key, value in document.items()})
        case "JSON":
            text = json.dumps(document, indent=2) + "\n"
        case "YAML":
            text = yaml.safe_dump(document, sort_keys=False)
        case _:
            raise ConfigError(f"expected a name that ends in one of {listing(_SYNTAXES)}, found {show(suffix)}.")
    return text.encode()


def _text(data: bytes) -> str:
    if len(data) > limits.MAX_BYTES:
        raise ConfigError(f"expected a config of at most {limits.MAX_BYTES:,} bytes, found a larger file.")
    # Every key and value that counts is ASCII, globs aside, so a legacy code page can only spoil comments.
    text = data.decode(json.detect_encoding(data), errors="replace").lstrip("\ufeff").rstrip("\x1a\0")
    if "\0" in text:
        raise ConfigError("expected TOML, JSON or YAML text, found a binary file.")
    text = re.sub(r"\r+\n?", lambda found: "\n" if found[0].endswith("\n") else "\n" * len(found[0]), text)
    # Indentation that was pasted from a web page would silently become part of a YAML key.
    return re.sub(r"^[ \xa0]+", lambda found: " " * len(found[0]), text, flags=re.MULTILINE)


def _toml(text: str) -> Any:
    keys = _TOML_DOTTED.findall(_TOML_PROSE.sub("", text))  # tomllib takes quadratic time over a key's parts.
    limits.check(depth=max((key.count(".") for key in keys), default=0), values=text.count("=") + text.count(","))
    try:
        document = tomllib.loads(text)
    except RecursionError:
        limits.check(depth=limits.MAX_DEPTH + 1)
    level, depth = [document], 0
    while level:
        limits.check(depth=(depth := depth + 1))
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    return document


_PARSERS: dict[str, Callable[[str], Any]] = {"TOML": _toml, "JSON": loose_json.parse, "YAML": loose_yaml.parse}
