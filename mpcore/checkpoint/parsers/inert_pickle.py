"""Reading a pickle as data. Nothing that it names is imported, looked up or called.

`pickle.Unpickler` with a harmless `find_class` would not do: a few bytes can still make it allocate gigabytes for
its memo, or overflow the C stack by hashing a nested key.
"""

import pickletools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mpcore._errors import CheckpointError, show
from mpcore.checkpoint.parsers.binary import Cursor, Span
from mpcore.checkpoint.values import MAX_DEPTH

MAX_VALUES = 2_000_000  # Arrays count as one each, so this is far beyond any real model.
_MAX_INSTRUCTIONS = 2 * MAX_VALUES  # A tensor takes about 30.

_LITERALS = (
    "INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT STRING BINSTRING SHORT_BINSTRING UNICODE BINUNICODE "
    "SHORT_BINUNICODE BINUNICODE8 SHORT_BINBYTES"
)
_BLOBS = {"BINBYTES": "<I", "BINBYTES8": "<Q", "BYTEARRAY8": "<Q"}  # They stay in the file, as a `Span`.
_OPCODES: dict[bytes, tuple[str, Any]] = {
    opcode.code.encode("latin-1"): (opcode.name, opcode.arg and opcode.arg.reader) for opcode in pickletools.opcodes
}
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
    items: list[Any] = field(default_factory=list)  # What was appended to it,
    entries: dict[Any, Any] = field(default_factory=dict)  # and what was set in it.

    def __repr__(self) -> str:
        return f"<{self.name}>"


def load(cursor: Cursor, persistent: Callable[[Any], Any] | None = None, *, limit: int | None = None) -> Any:
    """The next pickled value, with an `Inert` for every object. Damage raises what `malformed` catches.

    `persistent` gives the value that an identifier stands for, where the pickle refers to data outside it.
    """
    machine, limit = _Machine(persistent), limit or _MAX_INSTRUCTIONS
    for _ in range(limit):
        if (opcode := _OPCODES.get(code := cursor.read(1))) is None:
            raise ValueError(f"expected an instruction, found {code!r}")
        name, reader = opcode
        if name in _FRESH:
            machine.stack.append(_FRESH[name]())
        elif name in _BLOBS:
            machine.stack.append(cursor.take(*cursor.unpack(_BLOBS[name])))
        elif name in _LITERAL:
            if type(value := reader(cursor)) is int and value.bit_length() > 4096:
                raise ValueError("expected a number of at most 4,096 bits")
            machine.stack.append(value)
        elif name != "STOP":
            machine.execute(name, reader and reader(cursor))
        else:
            (value,) = machine.stack
            return value
    raise CheckpointError(
        f"expected a pickle of at most {limit:,} instructions, found a longer one. "
        "Save long lists of numbers as tensors."
    )


def blob(value: Any) -> Span:
    """The bytes that `value` stands for."""
    for _ in range(2):  # By protocol: bare, bytearray(bytes), bytearray(text) or bytearray(encode(text)).
        value = (value.args or (b"",))[0] if isinstance(value, Inert) else value
    if not isinstance(value, str | bytes | Span):
        raise TypeError(f"expected bytes, found {type(value).__name__}")
    return value if isinstance(value, Span) else Span.of(value.encode("latin-1") if isinstance(value, str) else value)


def numpy_dtype(value: Inert) -> "np.dtype[Any] | None":
    """The dtype that `value` stands for, if it is one of plain numbers."""
    code = value.args[0]
    known = code in ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "b1")
    return np.dtype((">" if value.state[1] == ">" else "<") + code) if known else None


def number(value: Inert) -> Any:
    """The NumPy number that `value` stands for, as Python's; anything else stays inert."""
    if value.name.endswith("multiarray.scalar") and (dtype := numpy_dtype(value.args[0])) is not None:
        return np.frombuffer(blob(value.args[1]).read(16), dtype).item()
    return value


class Unfolder:
    """Copies loaded values as trees, within a budget: a short pickle can hold cycles, or share a list 2**99 times."""

    def __init__(self, convert: Callable[[Inert, "Unfolder"], Any], size: int) -> None:
        self._convert, self._bytes, self._values = convert, 8 * size, MAX_VALUES
        self._depth = 0

    def spend(self, size: int) -> None:
        self._bytes, self._values = self._bytes - size, self._values - 1
        if self._bytes < 0 or self._values < 0:
            raise ValueError("it unfolds to far more than a file of its size can hold")

    def __call__(self, value: Any) -> Any:
        self.spend(1 + len(value) // 64 if isinstance(value, str) else 1)
        if self._depth > MAX_DEPTH:
            raise ValueError(f"expected at most {MAX_DEPTH} levels of nesting, found more, or a cycle")
        self._depth += 1
        try:
            if isinstance(value, dict):
                return {key: self(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return type(value)([self(item) for item in value])
            if isinstance(value, Span):
                self.spend(value.size)
                return value.read()
            return self._convert(value, self) if isinstance(value, Inert) else value
        finally:
            self._depth -= 1


class _Machine:
    def __init__(self, persistent: Callable[[Any], Any] | None) -> None:
        self._persistent = persistent
        self.stack: list[Any] = []
        self._outer: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def execute(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "PROTO" | "FRAME":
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
                list.extend(top.items if isinstance(top := self.stack[-1], Inert) else top, items)
            case "SETITEM" | "SETITEMS":
                items = self._take(2) if opcode == "SETITEM" else self._marked()
                dict.update(top.entries if isinstance(top := self.stack[-1], Inert) else top, pairs(items))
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
                return dict(pairs(self._marked()))
            case "FROZENSET":
                return Inert("builtins.frozenset", (self._marked(),))
            case "BINPERSID" if self._persistent is not None:
                return self._persistent(self.stack.pop())
            case "GLOBAL":
                return Inert(argument[:400].replace(" ", "."))
            case "STACK_GLOBAL":
                return Inert(".".join(part[:200] for part in self._take(2)))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, args, *_ = self._take(3 if opcode == "NEWOBJ_EX" else 2)
                if not isinstance(args, tuple):
                    raise TypeError("expected a tuple of arguments")
                if function.name.endswith(("reg._reconstructor", "reg.__newobj__")):  # Other ways to make an object.
                    return Inert(args[0].name)
                return Inert(function.name, args)
        raise ValueError(f"the instruction {opcode} is not one that holds data")

    def _take(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _marked(self) -> list[Any]:
        items, self.stack = self.stack, self._outer.pop()
        return items


def pairs(items: list[Any]) -> Iterable[tuple[Any, Any]]:
    """Keys and values that alternate."""
    return zip(map(_key, items[::2]), items[1::2], strict=True)


def _key(key: Any) -> Any:
    """Refuses keys that are slow to hash, or that can be made to collide."""
    parts = key if isinstance(key, tuple) and len(key) <= 8 else (key,)
    if any(isinstance(part, tuple) or (isinstance(part, int) and abs(part) >= 2**60) for part in parts):
        raise ValueError(f"expected a simple key, found a {show(type(key).__name__)} that is not")
    return key
