"""Reading a pickle as data. Nothing that it names is imported, looked up or called.

`pickle.Unpickler` with a harmless `find_class` would not do: a few bytes can still make it allocate gigabytes for
its memo, or overflow the C stack by hashing a nested key.
"""

import pickletools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from mpcore._errors import show
from mpcore.checkpoint.values import MAX_DEPTH

MAX_VALUES = 2_000_000  # Arrays count as one each, so this is far beyond any real model.

_LITERALS = (
    "INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT STRING BINSTRING SHORT_BINSTRING UNICODE BINUNICODE "
    "SHORT_BINUNICODE BINUNICODE8 BINBYTES SHORT_BINBYTES BINBYTES8 BYTEARRAY8"
)
_LITERAL = frozenset(_LITERALS.split())
_FRESH: dict[str, Callable[[], Any]] = {
    "NONE": lambda: None,
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_TUPLE": tuple,
    "EMPTY_LIST": list,
    "EMPTY_DICT": dict,
    "EMPTY_SET": lambda: Inert("builtins.set"),
}


@dataclass(eq=False, repr=False)
class Inert:
    """Stands for a class or a function, or for what calling it would have made."""

    name: str  # With its module.
    args: tuple[Any, ...] = ()
    state: Any = None

    def __repr__(self) -> str:
        return f"<{self.name}>"


def loads(data: bytes) -> Any:
    """The pickled value, with an `Inert` for every object. A damaged pickle raises what `malformed` catches."""
    machine = _Machine()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        if count > 10 * MAX_VALUES:
            raise ValueError(f"expected at most {10 * MAX_VALUES:,} instructions")
        machine.execute(opcode.name, argument)
    (value,) = machine.stack
    return value


class Unfolder:
    """Copies loaded values as trees, within a budget: a short pickle can hold cycles, or share a list 2**99 times."""

    def __init__(self, convert: Callable[[Inert, "Unfolder"], Any], size: int) -> None:
        self._convert, self._bytes, self._values = convert, 8 * size, MAX_VALUES

    def spend(self, size: int) -> None:
        self._bytes, self._values = self._bytes - size, self._values - 1
        if self._bytes < 0 or self._values < 0:
            raise ValueError("it unfolds to far more than a file of its size can hold")

    def __call__(self, value: Any, depth: int = 0) -> Any:
        self.spend(1)
        if depth > MAX_DEPTH:
            raise ValueError(f"expected at most {MAX_DEPTH} levels of nesting, found more, or a cycle")
        if isinstance(value, dict):
            return {key: self(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)([self(item, depth + 1) for item in value])
        return self._convert(value, self) if isinstance(value, Inert) else value


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._outer: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def execute(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self._outer.append(self.stack)
                self.stack = []
            case "POP" if self.stack:
                self.stack.pop()
            case "POP" | "POP_MARK":
                self._marked()
            case "MEMOIZE":
                self._memo[len(self._memo)] = self.stack[-1]
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                self._memo[_key(argument)] = self.stack[-1]
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._take(1) if opcode == "APPEND" else self._marked()
                if not isinstance(self.stack[-1], Inert):
                    list.extend(self.stack[-1], items)
            case "SETITEM" | "SETITEMS":
                items = self._take(2) if opcode == "SETITEM" else self._marked()
                if not isinstance(self.stack[-1], Inert):
                    dict.update(self.stack[-1], _pairs(items))
            case "BUILD":
                state = self.stack.pop()
                self.stack[-1].state = state
            case _:
                value = self._make(opcode, argument)
                self.stack.append(value)

    def _make(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case "GET" | "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._take(int(opcode[-1])))
            case "TUPLE":
                return tuple(self._marked())
            case "LIST":
                return self._marked()
            case "DICT":
                return dict(_pairs(self._marked()))
            case "FROZENSET":
                return Inert("builtins.frozenset", tuple(self._marked()))
            case "GLOBAL":
                return Inert(argument.replace(" ", "."))
            case "STACK_GLOBAL":
                return Inert(".".join(part[:200] for part in self._take(2)))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, args, *_ = self._take(3 if opcode == "NEWOBJ_EX" else 2)
                if not isinstance(args, tuple):
                    raise TypeError("expected a tuple of arguments")
                if function.name.endswith("reg._reconstructor"):  # How the oldest protocols make an object.
                    return Inert(args[0].name)
                return Inert(function.name, args)
        if opcode in _LITERAL:
            return argument
        if opcode in _FRESH:
            return _FRESH[opcode]()
        raise ValueError(f"the instruction {opcode} is not one that holds data")

    def _take(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _marked(self) -> list[Any]:
        items, self.stack = self.stack, self._outer.pop()
        return items


def _pairs(items: list[Any]) -> Iterable[tuple[Any, Any]]:
    return zip(map(_key, items[::2]), items[1::2], strict=True)


def _key(key: Any) -> Any:
    """Refuses keys that are slow to hash, or that can be made to collide."""
    parts = key if isinstance(key, tuple) and len(key) <= 8 else (key,)
    if any(isinstance(part, tuple) or (isinstance(part, int) and abs(part) >= 2**60) for part in parts):
        raise ValueError(f"expected a simple key, found a {show(type(key).__name__)} that is not")
    return key
