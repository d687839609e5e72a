"""TOML, with two habits from other syntaxes forgiven: `True`, and a comma after the last value of a line or table."""

import re
import tomllib
from typing import Any

from mpcore.config.syntax import limits

_PROSE = "|".join(
    (
        r'"""(?:[^"\\]|\\[\s\S]|"(?!""))*+"{0,5}',
        r"'''(?:[^']|'(?!''))*+'{0,5}",
        r'"(?:[^"\\\n]|\\.)*+"?',
        r"'[^'\n]*+'?",
        r"#.*+",
    )
)
_SPARE_COMMA = r",(?= *+\}|[ \t]*+(?:#.*+)?(?:\n\s*+(?:#.*+\s*+)*+(?:\Z|[\w-]++ *+=|\[[A-Za-z_])|\Z))"
_HABITS = re.compile(rf"({_PROSE})|\b(True|TRUE|False|FALSE)\b|{_SPARE_COMMA}")


def parse(text: str) -> Any:
    bare = re.sub(_PROSE, "", text)
    keys = re.findall(r"(?:\.[\w \t-]*+)++", bare)  # tomllib takes quadratic time over the parts of a key.
    limits.check(depth=max((key.count(".") for key in keys), default=0), values=sum(map(bare.count, "=,[")))
    try:
        document = tomllib.loads(_HABITS.sub(lambda found: found[1] or (found[2] or "").lower(), text))
    except RecursionError:
        limits.check(depth=limits.MAX_DEPTH + 1)
    level: list[Any] = [document]
    depth = 0
    while level:
        limits.check(depth=(depth := depth + 1))
        children = [child for node in level for child in (node.values() if isinstance(node, dict) else node)]
        if any(isinstance(child, int) and child.bit_length() > 1024 for child in children):
            raise ValueError("an integer is too large")  # Python could not even print it in a message.
        level = [child for child in children if isinstance(child, dict | list)]
    return document
