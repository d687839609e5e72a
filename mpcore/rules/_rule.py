"""A rule's definition, a rule with its options, and what tracing one gives."""

import functools
import inspect
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from mpcore import _checks
from mpcore._errors import ConfigError, listing, show
from mpcore.rules._graph import NUMPY, Graph, build, element, evaluate, number
from mpcore.rules._symbols import Symbol, spread

Function: TypeAlias = Callable[..., Any]

WEIGHT, GRADIENT, FIRST_SLOT = 0, 1, 2  # The columns of a trace's elements.
STEP = 0  # The first column of its numbers. The run-time options follow, then the constants.


@dataclass(frozen=True, eq=False)
class Trace:
    """A rule under one choice of its static options. The graph's outputs are the weight, then the slots.

    A `carried` option is an fp32 number that each tensor keeps, like its count. The next values are the last outputs.
    """

    graph: Graph
    slots: tuple[str, ...]  # Only those that these options use.
    options: tuple[str, ...]  # The run-time ones.
    encodings: tuple[str, ...] = ()  # Of the first slots. The others are fp32.
    carried: tuple[str, ...] = ()

    def numbers(self, options: Mapping[str, Any]) -> list[Any]:
        """The graph's numbers that follow the step."""
        return [*map(options.__getitem__, self.options), *self.graph.constants]

    @property
    def carried_columns(self) -> list[int]:
        """Among the graph's numbers."""
        return [STEP + 1 + self.options.index(key) for key in self.carried]


@dataclass(frozen=True)
class Rule:
    """An update rule with all of its options, for an adapter's `from_rule`."""

    definition: "Definition"
    options: Mapping[str, Any]

    @property
    def name(self) -> str:
        return self.definition.name

    def trace(self) -> Trace:
        return self.definition.trace(self.options)

    def initial(self, slot: str) -> float:
        """The value that `slot` starts from."""
        value = self.definition.slots[slot]
        return float(self.options[value] if isinstance(value, str) else value)

    def carried_after(self, steps: int) -> dict[str, float]:
        """The carried options after so many steps under these options, for a saved run that lacks them."""
        trace, options = self.trace(), dict(self.options)
        graph = replace(trace.graph, outputs=trace.graph.outputs[1 + len(trace.slots) :])
        graph = replace(build(graph.symbols(lambda op: number(op.column)), 0), constants=graph.constants)
        for step in range(1, steps + 1 if trace.carried else 0):
            values = evaluate(graph, NUMPY, [], [np.float64(float(x)) for x in (step, *trace.numbers(options))])
            options |= zip(trace.carried, map(np.float32, values), strict=True)
            if not any(abs(value) >= np.finfo(np.float32).tiny for value in values):  # A product has died away.
                return dict.fromkeys(trace.carried, 0.0)
        return {key: float(options[key]) for key in trace.carried}

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{key}={value!r}' for key, value in self.options.items())})"


class Definition:
    """What `@rule` makes of a function. Call it with options to get a `Rule`."""

    def __init__(self, function: Function, slots: Mapping[str, float | str], carried: tuple[str, ...] = ()) -> None:
        functools.update_wrapper(self, function)
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self.function, self.slots, self.carried = function, slots, carried
        parameters = inspect.signature(function).parameters.values()
        positional = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
        if len(positional) != FIRST_SLOT + len(slots):
            expected = ", ".join(["w", "g", *slots])
            raise ConfigError(
                f"Rule {show(self.name)}: expected the positional arguments {show(expected)}, found "
                f"{show(', '.join(positional))}. Put `step` and the options after a `*`."
            )
        self.defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
        self._takes_step = "step" in self.defaults
        self.defaults.pop("step", None)
        self.__signature__ = inspect.Signature([p for p in parameters if p.name in self.defaults])
        self._traces: dict[tuple[Any, ...], Trace] = {}

    def __call__(self, **options: Any) -> Rule:
        try:
            if unknown := options.keys() - self.defaults.keys():
                raise ConfigError(f"expected options among {listing(self.defaults, 20)}, found {listing(unknown)}.")
            options = self.defaults | options
            if missing := [key for key, value in options.items() if value is inspect.Parameter.empty]:
                raise ConfigError(f"pass a value for {listing(missing)}, which has no default.")
            options = {key: self.checked(key, value) for key, value in options.items()}
        except ConfigError as error:
            raise ConfigError(f"Rule {show(self.name)}: {error}") from None
        self.trace(options)  # A fault in the rule shows here, not at the first step.
        return Rule(self, options)

    def checked(self, key: str, value: Any) -> Any:
        """The value to keep for an option, or an error."""
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, _STATIC) or callable(value) or getattr(value, "shape", None) == ():
            return value  # Schedules and a framework's scalars are the adapter's to resolve.
        if isinstance(value, numbers.Real) and value == value:
            return value
        raise ConfigError(f"{key}: expected a number, a boolean, a string or None, found {show(value)}.")

    def static(self, key: str, value: Any) -> Any:
        """What the function is traced with for an option, or `...` for a run-time number."""
        return value if isinstance(value, _STATIC) else ...

    def trace(self, options: Mapping[str, Any]) -> Trace:
        statics = tuple([self.static(key, options[key]) for key in self.defaults])
        if statics not in self._traces:
            try:
                self._traces[statics] = self._trace(dict(zip(self.defaults, statics, strict=True)))
            except ConfigError as error:
                raise ConfigError(f"Rule {show(self.name)}: {error}") from error
            except (TypeError, AttributeError) as error:
                raise ConfigError(
                    f"Rule {show(self.name)} cannot be traced: {error}. A rule may use arithmetic, "
                    "comparisons and the operations of mpcore.rules, but no framework's functions."
                ) from error
        return self._traces[statics]

    def _trace(self, statics: dict[str, Any]) -> Trace:
        dynamic = tuple(key for key, value in statics.items() if value is ...)
        arguments = statics | {key: number(column) for column, key in enumerate(dynamic, STEP + 1)}
        if self._takes_step:
            arguments["step"] = number(STEP)
        inputs = [element(column) for column in range(FIRST_SLOT + len(self.slots))]
        result, carried = self.function(*inputs, **arguments), {}
        if self.carried:
            result, values = result[: -len(self.carried)], result[-len(self.carried) :]
            carried = {key: x for key, x in zip(self.carried, values, strict=True) if x is not arguments[key]}
        weight, *slots = self._outputs(result)

        # A slot that the rule only passes through takes no memory.
        pairs = dict(zip(self.slots, zip(inputs[FIRST_SLOT:], slots, strict=True), strict=True))
        changed = build([weight, *(new for old, new in pairs.values() if new is not old)], 1 + len(dynamic))
        read = {op.column for op in changed.ops if op.kind == "element"}
        used = {name: (old, new) for name, (old, new) in pairs.items() if new is not old or old.payload in read}
        for column, (old, _) in enumerate(used.values(), FIRST_SLOT):
            old.payload = column
        graph = build([weight, *(new for _, new in used.values()), *carried.values()], 1 + len(dynamic))
        return Trace(graph, tuple(used), dynamic, carried=tuple(carried))

    def _outputs(self, result: Any) -> list[Symbol]:
        values = list(result) if isinstance(result, tuple | list) else [result]
        if len(values) != 1 + len(self.slots):
            raise ConfigError(
                f"expected it to return {1 + len(self.slots)} values, the new weight and then each slot "
                f"({listing(self.slots, 20)}), found {len(values)}."
            )
        return [spread(value) for value in values]

    def __reduce__(self) -> str:
        return str(self.function.__qualname__)  # By name, as the function that it replaces would be.


def rule(*, slots: Iterable[str] | Mapping[str, float] = ()) -> Callable[[Function], Definition]:
    """Make an update rule of `function(w, g, *slots, step, **options)`, which returns `w` and the slots anew.

    Args:
        slots: The names of the fp32 state kept for each parameter, or a mapping from those names to their
            initial values, which are otherwise 0.

    `step` counts from 1 and may be left out. Options that are numbers are run-time arguments, so changing
    one compiles nothing. Booleans, strings and None are static, and the function may branch on them.
    """
    names = list(slots) if isinstance(slots, Iterable) and not isinstance(slots, str) else [slots]
    valid = all(isinstance(name, str) and name.isidentifier() and name != "step" for name in names)
    if not valid or len(set(names)) != len(names):
        raise ConfigError(f"slots: expected distinct identifiers other than 'step', found {show(slots)}.")
    starts = slots if isinstance(slots, Mapping) else dict.fromkeys(map(str, names), 0.0)
    checked = {
        name: _checks.real(f"slots[{name!r}]", start, "a finite initial value", lambda _: True)
        for name, start in starts.items()
    }
    return lambda function: Definition(function, checked)


_STATIC = (bool, str, type(None))


def as_rule(value: object) -> Rule:
    if not isinstance(value, Rule):
        hint = f" Call it: {value.name}(...)." if isinstance(value, Definition) else ""
        raise ConfigError(
            f"rule: expected one with its options, such as rules.adamw(lr=1e-3), found {show(value)}.{hint}"
        )
    return value
