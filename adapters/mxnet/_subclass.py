"""A class of its own for one NDArray, which has no `__dict__` to hold a stand-in."""

from typing import Any

from mxnet.ndarray import NDArray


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
    plain = plain_type(type(array))
    array.__class__ = _Equal(plain.__name__, (plain,), {"__slots__": (), "__module__": plain.__module__, **members})
