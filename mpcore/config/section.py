"""The keys of a config, read as the types that they should have, however they are spelled."""

import difflib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from mpcore._dtypes import precision_name
from mpcore._errors import ConfigError, show
from mpcore._loss_scale import LARGEST, SMALLEST

_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


class Section:
    """A mapping whose keys are found in any case, and which remembers those that were never read."""

    def __init__(self, mapping: Mapping[str, Any], prefix: str = "") -> None:
        self._prefix = prefix
        self._entries: dict[str, tuple[str, Any]] = {}
        self._read: set[str] = set()
        for spelling, value in mapping.items():
            if (key := _plain(spelling)) in self._entries:
                raise ConfigError(f"the key {show(prefix + spelling)} appears twice, in two spellings. Keep one.")
            self._entries[key] = spelling, value

    def __contains__(self, key: str) -> bool:
        return _plain(key) in self._entries

    def has_any(self, *keys: str) -> bool:
        return any(key in self for key in keys)

    def unread(self) -> list[str]:
        return [self._prefix + spelling for key, (spelling, _) in self._entries.items() if key not in self._read]

    def name(self, key: str) -> str:
        return self._prefix + key

    def raw(self, key: str) -> Any:
        self._read.add(_plain(key))
        return self._entries.get(_plain(key), (key, None))[1]

    def word(self, key: str, default: str = "") -> str:
        """The value as lower-case text, in which null is "none"."""
        value = self.raw(key)
        if key not in self:
            return default
        # In YAML's block style a trailing comma becomes part of the value.
        return (value if isinstance(value, str) else show(value)).strip().removesuffix(",").strip().lower()

    def section(self, key: str) -> "Section":
        if not isinstance(value := self.raw(key), dict) and value not in (None, ""):
            raise self.wrong(key, "a section of keys")
        return Section(value or {}, f"{self.name(key)}.")

    def flag(self, key: str, expected: str = "true or false") -> bool:
        if (word := self.word(key, "false")) not in _FLAGS:
            raise self.wrong(key, expected)
        return _FLAGS[word]

    def is_off(self, key: str) -> bool:
        return self.word(key) in ("none", "null", "false", "no", "off")

    def precision(self, key: str) -> str:
        if re.search("fp8|float8", word := self.word(key)):
            raise ConfigError(f"{self.name(key)}: fp8 is not supported. Use fp16, bf16 or fp32.")
        try:
            return precision_name(word)
        except ConfigError:
            raise self.wrong(key, "'fp16', 'bf16' or 'fp32'") from None

    def number(self, key: str, default: float, expected: str, holds: Callable[[float], bool]) -> float:
        if key not in self:
            return default
        if not (math.isfinite(number := as_number(self.word(key))) and holds(number)):
            raise self.wrong(key, expected)
        return number

    def count(self, key: str, default: int) -> int:
        return int(
            self.number(key, default, "a whole number from 1 to 2**31 - 1", lambda x: 1 <= x < 2**31 and x % 1 == 0)
        )

    def scale(self, key: str, default: float, expected: str = "a number from 2**-126 to 2**127") -> float:
        return self.number(key, default, expected, lambda x: SMALLEST <= x <= LARGEST)

    def wrong(self, key: str, expected: str) -> ConfigError:
        found = self.raw(key)
        unfilled = isinstance(found, str) and re.fullmatch(r"[A-Z]+_[A-Z0-9_]+|\$.+|\?\?\?|<.+>", found)
        hint = " It looks like a template's placeholder: fill it in." if unfilled else ""
        return ConfigError(f"{self.name(key)}: expected {expected}, found {show(found)}.{hint}")


def as_number(word: str) -> float:
    """The number that `word` spells, perhaps as a power of two, or else NaN."""
    if power := re.fullmatch(r"2 ?(?:\*\*|\^) ?(-?\d{1,3})", word):
        return 2.0 ** int(power[1])
    try:
        return float(int(word, 16) if word.startswith("0x") else word)
    except (ValueError, OverflowError):
        return math.nan


def suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name.rpartition(".")[2][:100].lower(), list(known), n=1, cutoff=0.8)
    return f" Did you mean {show(close[0])}?" if close else ""


def _plain(key: str) -> str:
    return re.sub(r"[\s_\u200b\ufeff-]", "", key).lower()
