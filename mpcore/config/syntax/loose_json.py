"""JSON as people write it, with comments, any quotes or none, and commas to spare or left out.

DeepSpeed reads such files as Hjson and GPT-NeoX as YAML, and each of those parsers misreads the other's files.
So the text is respelled as strict JSON, line for line. A bare word or number becomes a string, as in `loose_yaml`.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from mpcore._errors import ConfigError, show
from mpcore.config.syntax import limits

_GAP = re.compile(r"(?:\s++|(?:#|//)[^\n]*+|/\*.*?\*/)*+", re.DOTALL)
_QUOTED = r"""'''(?s:.*?)'''|"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|[\u201c\u201d][^\u201c\u201d\n]*+\u201d"""
_TOKEN = re.compile(rf"""[][{{}}:,]|{_QUOTED}|(?!/\*)[^][{{}}:,\s"'#]++""")
# After a colon a bare value may hold spaces and colons, as a path does. It ends where a comment starts.
_VALUE = re.compile(r"""(?!["'\u201c\u201d:]|/\*)(?:\$\{\w++\}|[^][{},\s"#/]|(?<=:)//|/(?![/*])|[ \t]++(?=\w))++""")


def is_braced(text: str) -> bool:
    return text.startswith("{", _skip(text, 0))


def parse(text: str) -> Any:
    strict = "".join(_respell(text))
    try:
        return json.loads(strict if is_braced(text) else f"{{{strict}}}", object_pairs_hook=_mapping)
    except json.JSONDecodeError as error:
        problem = "it ends too early" if error.pos >= len(strict.rstrip()) else error.msg.lower()
        raise ValueError(f"line {error.lineno}: {problem}") from None


def _respell(text: str) -> Iterator[str]:
    """Each token in its strict spelling. Commas are dropped, and put back where they belong."""
    position = depth = count = 0
    previous, separated = "{", False
    while (start := _skip(text, position)) < len(text):
        found = (previous == ":" and _VALUE.match(text, start)) or _TOKEN.match(text, start)
        if not found:
            line = text.count("\n", 0, start) + 1
            raise ValueError(f"line {line}: a quote or a comment is never closed")
        token, breaks = found[0], "\n" * text.count("\n", position, found.end())
        depth += (token in ("{", "[")) - (token in ("}", "]"))
        count += token != ":" and (token != "," or separated)
        limits.check(depth=depth, values=count)
        position, separated = found.end(), separated or bool(breaks) or token == ","
        yield breaks
        if token == "," and previous != ":":
            continue
        if separated and previous not in ("{", "[", ":") and token not in ("}", "]", ":"):
            yield ","
        yield _strict(token)
        previous, separated = token, False


def _skip(text: str, position: int) -> int:
    return gap.end() if (gap := _GAP.match(text, position)) else position


def _strict(token: str) -> str:
    if token in (*"{}[]:,", "null"):
        return token
    if token[0] not in "\"'\u201c\u201d":
        return json.dumps(token)
    # A backslash that starts no escape stands for itself, as in a Windows path.
    body = re.sub(r'(\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}))|["\\\x00-\x1f]', _escape, token[1:-1])
    return f'"{body}"'


def _escape(found: re.Match[str]) -> str:
    return found[1] or json.dumps(found[0])[1:-1]


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ConfigError(f"the key {show(key)} appears twice. Keep one.")
        mapping[key] = value
    return mapping
