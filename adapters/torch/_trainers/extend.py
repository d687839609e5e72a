"""Overriding methods of one object, such as a trainer of the user's own class. No class is changed."""

from functools import cache
from typing import TYPE_CHECKING, Any


class Extension:
    """The base of what `extend` puts in front of an object's class."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle could not find the joined class by its name.
        return blank, type(self).__bases__, *super().__reduce_ex__(2)[2:]

    if TYPE_CHECKING:  # The rest comes from the object's own class.

        def __getattr__(self, name: str) -> Any: ...


def extend(instance: Any, extension: type) -> Any:
    if not isinstance(instance, extension):
        bases: tuple[type, ...] = extension, type(instance)
        instance.__class__ = _joined(bases)
    return instance


@cache
def _joined(bases: tuple[type, ...]) -> Any:
    return type(bases[-1].__name__, bases, {})


def blank(*bases: type) -> Any:
    return object.__new__(_joined(bases))
