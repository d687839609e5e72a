"""Opens what earlier releases pickled: each name that such a pickle holds leads to today's class."""

from typing import Any, NamedTuple

from mxnet.gluon import Block, Parameter

from mpcore._old_names import redirect
from mpcore.mxnet import _autocast
from mpcore.mxnet._engine import Engine
from mpcore.mxnet._inner import InnerOptimizer
from mpcore.mxnet._tensors import converted, is_half


class _Widths(NamedTuple):
    inputs: int | None  # How many arguments hold data. None is all.
    wide: bool
    output: str


class _Cast:
    """A layer's stand-in from when activations were fp16. It runs until a `wrap` or a `cast` replaces it."""

    block: Block
    method: str
    witness: Parameter
    widths: _Widths

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        first = int(self.method == "hybrid_forward")  # Which takes `F` first.
        last = len(args) if self.widths.inputs is None else first + self.widths.inputs
        forward = _autocast.Forward(self.block, self.method)
        result = forward(*args[:first], *converted(args[first:last], ["float32"]), *args[last:], **keywords)
        return converted(result, [self.widths.output]) if is_half(self.witness) else result


class _Fields:
    """An object that only its fields are wanted of, if any."""

    show = None  # A pickle asks for this method by name.

    def __init__(self, *_: Any) -> None: ...


class _Watched(list[Any]):
    """A parameter's gradients, between two micro-batches."""


def trainer_state(state: dict[str, Any]) -> dict[str, Any]:
    """A pickled trainer's fields as they are today."""
    if "_route" not in state:
        return state
    clip, choice = (vars(state["_route"])[field] for field in ("_clip", "_choice"))
    fused = choice.insists or (False if choice.never else None)
    gone = ("_net", "_part", "_route", "_plain", "_gradients", "_reduced", "_scale_is_known")
    engine = Engine(state["_net"], state["_part"], clip and clip.max_norm, fused)
    return {field: value for field, value in state.items() if field not in gone} | {"mpcore_engine": engine}


_MOVED = {
    "_autocast._Cast": _Cast,
    "_autocast._Widths": _Widths,
    "_fused.Fused": _Fields,
    "_gradient.Gradient": _Fields,
    "_gradient._Watched": _Watched,
    "_part.Part": InnerOptimizer,
    "_step.Route": _Fields,
}
redirect("mpcore.mxnet", _MOVED)
