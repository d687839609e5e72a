"""A class of its own for one NDArray, which has no `__dict__` to hold a stand-in."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from mxnet.ndarray import NDArray

HANDLE = NDArray.handle


class _Equal(type):
    """MXNet compares the types of arrays, as in `a[:] = b`. So such a class counts as the one that it derives from."""

    def __eq__(cls, other: object) -> bool:
        return plain_type(cls) is plain_type(other)

    def __hash__(cls) -> int:
        return hash(plain_type(cls))

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, plain_type(cls))


def plain_type(cls: Any) -> Any:
    return cls.__base__ if isinstance(cls, _Equal) else cls


def subclass(array: NDArray, **members: Any) -> None:
    """Give `array`, and the views that are then made of it, these `members` in the place of any earlier ones."""
    array.__class__ = _derive(plain_type(type(array)), members)


def watcher(on_use: Callable[[Any], Any], methods: Iterable[str], **members: Any) -> Callable[[Any], Any]:
    """A function that has an array's handle go through `on_use`, as every use of the array asks for it.

    The array also gets the `members`. Its views are watched too, and so are the results of its `methods`.
    """

    def watching(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **keywords: watch(method(*args, **keywords))

    @cache
    def watched(plain: type) -> type:
        handle = property(lambda array: on_use(HANDLE.__get__(array)), HANDLE.__set__)
        passing_on = {name: watching(getattr(plain, name)) for name in methods}
        return _derive(plain, {"handle": handle, "__del__": _free, **passing_on, **members})

    def watch(array: Any) -> Any:
        if isinstance(array, NDArray):
            array.__class__ = watched(plain_type(type(array)))
        return array

    return watch


def _derive(plain: type, members: dict[str, Any]) -> type:
    return _Equal(plain.__name__, (plain,), {"__slots__": (), "__module__": plain.__module__, **members})


def _free(array: NDArray) -> None:
    array.__class__ = plain_type(type(array))  # Freeing an array is no use of it.
    array.__del__()
