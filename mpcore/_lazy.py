"""A read-only mapping that makes each value as it is read, so that only one need be in memory."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from mpcore._errors import listing

_V = TypeVar("_V")


class LazyMapping(Mapping[str, _V]):
    def __init__(self, sources: Mapping[str, Any], make: Callable[[Any], _V]) -> None:
        self._sources, self._make = sources, make

    def __getitem__(self, key: str) -> _V:
        return self._make(self._sources[key])

    def __contains__(self, key: object) -> bool:
        return key in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)

    def __repr__(self) -> str:
        return f"<mapping of {listing(self._sources)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())  # Saved or copied, it is an ordinary mapping.
