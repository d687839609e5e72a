"""What a checkpoint holds, and how that maps to a file's manifest and tensors."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from mpcore._errors import CheckpointError, listing, show, warn
from mpcore._stats import Progress
from mpcore.checkpoint import container, packed
from mpcore.checkpoint.tensor import Stored
from mpcore.checkpoint.values import Convert, Encoder, decode

_T = TypeVar("_T")


@dataclass(frozen=True)
class Entry:
    """A weight or a buffer."""

    tensor: Stored
    axes: tuple[str, ...] | None = None  # Such as ("out", "in"), where the layer is known.
    aliases: tuple[str, ...] = ()  # Its other names, if it is tied.
    heads: int | None = None  # Of the attention that it belongs to, where no shape shows them.


@dataclass(frozen=True)
class State:
    """What an optimizer keeps for one parameter."""

    step: int | None  # Updates applied, if the optimizer counts them.
    slots: dict[str, Stored]  # Each of the parameter's shape. A rule's slots have that rule's names.
    native: dict[Any, Any] = field(default_factory=dict)  # Whatever else there is.


@dataclass(frozen=True)
class Group:
    """Parameters that share their hyperparameters."""

    names: tuple[str, ...]
    optimizer: str  # The name of the framework's class.
    rule: str | None  # The name of the rule that this optimizer equals, if it is known.
    options: dict[str, Any]  # That rule's options.
    last_lr: float | None  # The learning rate of the latest step, which a schedule may since have changed.
    native: dict[Any, Any]  # The hyperparameters as the framework spells them.


@dataclass(frozen=True)
class Optimizer:
    """One wrapped optimizer: one scaler, and the groups that it decides for."""

    progress: Progress
    groups: list[Group]
    state: dict[str, State]
    native: Any = None
    averages: dict[str, Stored] = field(default_factory=dict)  # Of the weights, by name.


@dataclass(frozen=True)
class Contents:
    framework: str
    weights: dict[str, Entry]
    buffers: dict[str, Entry]
    optimizers: list[Optimizer]
    extra: Any = None
    native: dict[Any, Any] = field(default_factory=dict)  # Such as the random generators.


class Flat(NamedTuple):
    """What a file holds."""

    tensors: Mapping[str, Stored]
    manifest: str


def write(path: container.PathLike, contents: Contents, convert: Convert = lambda _: None) -> None:
    container.write(path, *flatten(contents, convert))


def flatten(contents: Contents, convert: Convert = lambda _: None) -> Flat:
    tensors: dict[str, Stored] = {}
    encode = Encoder(tensors, convert)

    def entries(kind: str, named: Mapping[str, Entry]) -> dict[str, Any]:
        tensors.update({f"{kind}/{name}": entry.tensor for name, entry in named.items()})
        return {
            name: {"axes": entry.axes, "aliases": entry.aliases} | ({"heads": entry.heads} if entry.heads else {})
            for name, entry in named.items()
        }

    def state(index: int, name: str, saved: State) -> dict[str, Any]:
        orders = {}
        for slot, tensor in saved.slots.items():
            tensors[_slot_key(index, slot, name)] = tensor.data if isinstance(tensor, packed.Packed) else tensor
            if isinstance(tensor, packed.Packed) and list(tensor.order) != sorted(tensor.order):
                orders[slot] = tensor.order
        native = encode(saved.native, f"the optimizer's state of {show(name)}")
        return {"step": saved.step, "slots": list(saved.slots), "native": native} | (
            {"orders": orders} if orders else {}
        )

    def averages(index: int, named: Mapping[str, Stored]) -> dict[str, Any]:
        tensors.update({_average_key(index, name): tensor for name, tensor in named.items()})
        return {"averages": list(named)} if named else {}

    def group(saved: Group) -> dict[str, Any]:
        return {key: encode(value, f"a parameter group's {key} values") for key, value in vars(saved).items()}

    manifest = {
        "framework": contents.framework,
        "weights": entries("weights", contents.weights),
        "buffers": entries("buffers", contents.buffers),
        "optimizers": [
            {
                "progress": encode(optimizer.progress.to_plain(), "the scaler"),
                "groups": list(map(group, optimizer.groups)),
                "state": {name: state(index, name, saved) for name, saved in optimizer.state.items()},
                "native": encode(optimizer.native, "the optimizer's state"),
                **averages(index, optimizer.averages),
            }
            for index, optimizer in enumerate(contents.optimizers)
        ],
        "extra": encode(contents.extra, "extra"),
        "native": encode(contents.native, "the model's state"),
    }
    return Flat(tensors, container.dumps(manifest))


def warn_of_spoiled(buffers: Sequence[str]) -> None:
    """After a save, name the `buffers` that are not finite."""
    if buffers:
        warn(
            f"The buffers {listing(buffers)} were saved with values that are not finite. A forward pass that "
            "overflows spoils batch statistics even when its step is skipped: reset them, or keep the old ones."
        )


def read(reader: container.Reader | Flat) -> Contents:
    tensors = reader.tensors

    def entries(kind: str) -> dict[str, Entry]:
        return {
            name: Entry(
                tensors[f"{kind}/{name}"],
                None if entry["axes"] is None else _strings(entry["axes"]),
                _strings(entry["aliases"]),
                max(_typed(entry.get("heads", 0), int), 0) or None,
            )
            for name, entry in manifest[kind].items()
        }

    def beside(name: str, what: str, key: str, order: Any = None) -> Stored:
        shape = weights[name].tensor.shape
        if tensors[key].encoding != "plain":
            return packed.from_file(tensors[key], shape, None if order is None else [_typed(x, int) for x in order])
        if tensors[key].shape != shape:
            raise CheckpointError(f"{what} of {show(name)}: expected shape {shape}, found {tensors[key].shape}.")
        return tensors[key]

    def state(index: int, name: str, saved: Any) -> State:
        slots = {
            slot: beside(name, f"slot {show(slot)}", _slot_key(index, slot, name), saved.get("orders", {}).get(slot))
            for slot in _strings(saved["slots"])
        }
        step = None if saved["step"] is None else _typed(saved["step"], int)
        if step is not None and not 0 <= step < 2**63:
            raise CheckpointError(f"the step count of {show(name)}: expected a count, found {show(step)}.")
        return State(step, slots, _typed(decode(saved["native"], tensors), dict))

    def group(saved: Any) -> Group:
        made = Group(**{key: decode(value, tensors) for key, value in saved.items()})
        _strings([*made.names, made.optimizer, made.rule or "", *_typed(made.options, dict)])
        _typed(made.native, dict)
        _typed(0.0 if made.last_lr is None else made.last_lr, float)
        return made

    with container.malformed("manifest"):
        manifest = json.loads(reader.manifest)
        weights = entries("weights")
        optimizers = [
            Optimizer(
                Progress.from_plain(decode(saved["progress"], tensors)),
                list(map(group, saved["groups"])),
                {name: state(index, name, entry) for name, entry in saved["state"].items()},
                decode(saved["native"], tensors),
                {x: beside(x, "the average", _average_key(index, x)) for x in _strings(saved.get("averages", []))},
            )
            for index, saved in enumerate(manifest["optimizers"])
        ]
        extra, native = decode(manifest["extra"], tensors), _typed(decode(manifest["native"], tensors), dict)
        return Contents(_typed(manifest["framework"], str), weights, entries("buffers"), optimizers, extra, native)


def _slot_key(optimizer: int, slot: str, name: str) -> str:
    return f"slots/{optimizer}/{slot}/{name}"


def _average_key(optimizer: int, name: str) -> str:
    return f"averages/{optimizer}/{name}"


def _typed(value: object, kind: type[_T]) -> _T:
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, found {show(value)}")
    return value


def _strings(values: object) -> tuple[str, ...]:
    return tuple(_typed(value, str) for value in _typed(values, list))
