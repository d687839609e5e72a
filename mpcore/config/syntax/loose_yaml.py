"""YAML, built from the parser's events, so that no tag is acted on and no alias is expanded unchecked.

Every scalar but null stays a string. YAML's own guesses would make `no` a boolean and `1e-8` a string.
"""

import re
from typing import Any

import yaml

from mpcore._errors import ConfigError, show
from mpcore.config.syntax import limits

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_PLAIN_TAGS = ("str", "int", "float", "bool", "null", "seq", "map", "python/tuple")
_TAGS = {None, "!", *(f"tag:yaml.org,2002:{name}" for name in _PLAIN_TAGS)}


def parse(text: str) -> Any:
    if not re.search(r"^\t*+ ++[^\s#]", text, re.MULTILINE):  # Tabs alone leave no doubt about the nesting.
        text = re.sub(r"^\t+", lambda found: "  " * len(found[0]), text, flags=re.MULTILINE)
    try:
        documents = [document for document in _Builder(text).documents() if document]
    except yaml.MarkedYAMLError as error:
        mark, context = error.problem_mark, error.context or ""
        hint = " (a glob that starts with * needs quotes)" if "alias" in context else ""
        if mark and "\t" in "".join(text.split("\n")[mark.line : mark.line + 1]):
            hint = " (indent with spaces, not tabs)"
        raise ValueError(f"line {mark.line + 1 if mark else 1}: {error.problem} {context}".strip() + hint) from None
    except yaml.YAMLError:
        raise ValueError("it holds control characters") from None
    if len(documents) > 1:
        raise ConfigError(f"expected one YAML document, found {len(documents)}. Keep the one with the precision.")
    return documents[0] if documents else {}


class _Builder:
    def __init__(self, text: str) -> None:
        self._events: Any = yaml.parse(text, _LOADER)
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # A value, its count of values, and its levels.
        self._count = self._deepest = 0

    def documents(self) -> list[Any]:
        return [self._value(event, 1) for event in self._events if isinstance(event, yaml.NodeEvent)]

    def _value(self, event: Any, depth: int) -> Any:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise ValueError(f"line {line}: *{event.anchor} names no earlier anchor (a glob needs quotes)")
            value, count, levels = self._anchors[event.anchor]
            self._spend(count, depth + levels)
            return value
        if event.tag not in _TAGS:
            raise ConfigError(f"line {line}: expected plain data, found the tag {show(event.tag)}. Remove it.")
        count, deepest, self._deepest = self._count, self._deepest, 0
        self._spend(1, depth)
        if isinstance(event, yaml.ScalarEvent):
            value = None if not event.style and event.value in ("~", "null", "Null", "NULL") else event.value
        else:
            items = self._items(depth + 1)
            value = _mapping(items) if isinstance(event, yaml.MappingStartEvent) else [item for _, item in items]
        if event.anchor:
            self._anchors[event.anchor] = value, self._count - count, self._deepest - depth
        self._deepest = max(self._deepest, deepest)
        return value

    def _items(self, depth: int) -> list[tuple[int, Any]]:
        items = []
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            items.append((event.start_mark.line + 1, self._value(event, depth)))
        return items

    def _spend(self, count: int, depth: int) -> None:
        self._count, self._deepest = self._count + count, max(self._deepest, depth)
        limits.check(depth=depth, values=self._count)


def _mapping(items: list[tuple[int, Any]]) -> dict[str, Any]:
    own: dict[str, Any] = {}
    merged: dict[str, Any] = {}
    for (line, key), (_, value) in zip(items[::2], items[1::2], strict=True):
        if isinstance(key, list | dict):
            raise ValueError(f"line {line}: a key is not a name (is a template unfilled?)")
        if key == "<<":
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise ValueError(f"line {line}: << needs a mapping")
                merged.update({name: item for name, item in source.items() if name not in merged})
        elif str(key) in own:
            raise ConfigError(f"line {line}: the key {show(key)} appears twice. Keep one.")
        else:
            own[str(key)] = value
    return merged | own
