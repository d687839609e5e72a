"""Text that travels in a state as a part of its structure."""

from functools import cache
from typing import Any, ClassVar, NamedTuple


class _Empty(NamedTuple):
    pass


class Static(_Empty):
    """An empty named tuple whose type holds the text.

    That is the one node without leaves that JAX, Optax's tree utilities, Flax's serialisation and Orbax all know.
    They restore it from their target, so the live text stands.
    """

    text: ClassVar[str]
    was_scale_read: ClassVar[bool] = False  # Of any such state: a compiled function reads it only as it is traced.

    def __reduce__(self) -> tuple[Any, ...]:
        return static, (self.text,)


@cache
def static(text: str) -> Static:
    """Equal texts give one type, and so one tree structure."""
    node: Static = type("Static", (Static,), {"text": text})()
    return node
