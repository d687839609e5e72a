"""What a reader is told about the files that it gets, and what it tells in return."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class LiveGroup(NamedTuple):
    """Parameters of a live optimizer. For Gluon it is the whole trainer, with its running statistics."""

    names: tuple[str, ...]  # In the optimizer's own order.
    optimizer: str = ""  # The name of its class.
    rule: str | None = None  # The name of the rule that it equals, if that is known.


@dataclass(frozen=True)
class Live:
    """The run that is being loaded, which settles what an old file leaves open. All names are the live ones.

    Attributes:
        framework: "torch", "jax" or "mxnet".
        shapes: Of the parameters and the buffers, under their first names. An axis that is deferred is 0.
        buffers: Which of those are buffers.
        aliases: The other names of each tied tensor.
        optimizers: The groups of each optimizer that was passed to `load`. Without any, old state is not read.
        rename: As it was passed to `load`.
        prefixed: For Gluon, the structural name of each `Parameter.name`.
    """

    framework: str
    shapes: Mapping[str, tuple[int, ...]]
    buffers: frozenset[str] = frozenset()
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    optimizers: tuple[tuple[LiveGroup, ...], ...] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    prefixed: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Hints:
    """What the user says where a file does not. Refusals name these by their flags on the command line.

    Attributes:
        order: `--order FILE`, a name on each line: the optimizer's parameters, in its order, group after group.
        usual_order: `--usual-order`: each group follows the model's order, as `model.parameters()` does, or in
            Gluon the trainer was made from `collect_params()` of the first net of its process.
        model_key: `--model-key KEY`: the dotted key of the weights, where a file holds several models. Several keys,
            with commas between them, become the prefixes of one model.
        optimizer: `--optimizer NAME`: the rule, such as "adamw", where the state fits several. For `convert`,
            it may be what a user's own optimizer equals, and have options, as in "adamw(lr=1e-3)".
        slots: `--slots m,v`: that rule's name for each saved slot in turn, or items such as "exp_avg=m".
        weights_only: `--weights-only`: leave the optimizer's state out.
        scheduled: `--scheduled`: for `--to flax`, the learning rate will be a schedule, whose state holds a count.
        dtype: `--dtype`: for `--to safetensors`, the precision of the weights.
        average: `--average`: for `--to safetensors`, write the averages in the place of the masters.
    """

    order: tuple[str, ...] = ()
    usual_order: bool = False
    model_key: str | None = None
    optimizer: str | None = None
    slots: tuple[str, ...] = ()
    weights_only: bool = False
    scheduled: bool = False
    dtype: str | None = None
    average: bool = False

    @property
    def rule(self) -> str:
        """The name in `optimizer`, or nothing."""
        return (self.optimizer or "").partition("(")[0].strip().lower()


class Note(NamedTuple):
    """One thing that a conversion did, as a sentence. What is "lost" was gone from the file already."""

    kind: Literal["exact", "approximate", "lost"]
    text: str


@dataclass
class Request:
    """One reading of some files."""

    live: Live | None = None
    hints: Hints = Hints()
    tolerant: bool = False  # State that cannot be named is shown under stand-in names, not refused.
    notes: list[Note] = field(default_factory=list)
    closing: ExitStack = field(default_factory=ExitStack)  # Holds the open files.

    def live_in(self, framework: str) -> Live | None:
        """The live run, if its order and its names mean the same as those in a file of `framework`."""
        return self.live if self.live and self.live.framework == framework else None

    @property
    def wants_state(self) -> bool:
        return not self.hints.weights_only and (self.live is None or bool(self.live.optimizers))

    def note(self, kind: Literal["exact", "approximate", "lost"], text: str) -> None:
        if Note(kind, text) not in self.notes:
            self.notes.append(Note(kind, text))
