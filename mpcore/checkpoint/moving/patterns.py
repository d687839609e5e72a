"""Mappings whose keys may have `{i}`, or another letter in braces, where a name has a number."""

import re
from collections.abc import Mapping
from typing import TypeVar

_T = TypeVar("_T")
_LETTER = re.compile(r"\{([a-z])\}")
_NUMBER = re.compile(r"(\{[a-z]\}|[0-9])+")


class Patterns(dict[str, _T]):
    """A look-up takes no longer for there being many keys. It is not to be changed."""

    def __init__(self, items: Mapping[str, _T]) -> None:
        super().__init__(items)
        self._by_outline: dict[str, list[str]] = {}
        for key in sorted(filter(letters, self), key=lambda key: len(letters(key))):  # The more exact comes first.
            self._by_outline.setdefault(_NUMBER.sub("0", key), []).append(key)

    def find(self, name: str) -> tuple[str, dict[str, str]] | None:
        """The key that `name` fits, and the number that each of its letters stands for."""
        if name in self:
            return name, {}
        for key in self._by_outline.get(_NUMBER.sub("0", name), ()) if self._by_outline else ():
            if (numbers := numbers_in(name, key)) is not None:
                return key, numbers
        return None


def letters(pattern: str) -> set[str]:
    return set(_LETTER.findall(pattern))


def numbers_in(name: str, pattern: str) -> dict[str, str] | None:
    parts = _LETTER.split(pattern)
    if not (found := re.fullmatch("([0-9]+)".join(map(re.escape, parts[::2])), name)):
        return None
    numbers = dict(pairs := list(zip(parts[1::2], found.groups(), strict=True)))
    return numbers if len(set(pairs)) == len(numbers) else None


def filled(pattern: str, numbers: Mapping[str, str]) -> str:
    """Letters without a number stay."""
    return _LETTER.sub(lambda found: numbers.get(found[1], found[0]), pattern)
