"""Which layers overflow or drift: each call of each module, beside the same call in fp32."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mpcore._policy import Policy
from mpcore.torch._audit.drift import distance, unmasked
from mpcore.torch._audit.report import Layer
from mpcore.torch._audit.subject import Subject
from mpcore.torch._audit.watching import follow, tensors_in

FP16_LIMIT = torch.finfo(torch.float16).max
_SAMPLE = 4096  # Values kept of each tensor. All the activations of a pass would not fit in memory.
_STRIDE = 2_147_483_647  # A prime, so that the sample falls in step with no axis.


class _Sketch(NamedTuple):
    shape: torch.Size
    sample: Tensor
    peak: float
    irregular: int  # How many values are masks, or are not finite.


class _Event(NamedTuple):
    name: str
    entering: bool
    call: int


Trace = dict[_Event, list[_Sketch]]


class _State(NamedTuple):
    """How the values at one event stand against fp32's."""

    drift: float
    too_large: bool  # They are fp16, and in fp32 beyond its range. This shows even after an earlier overflow.


@dataclass
class _Call:
    """A call in progress. It is blamed for what is worse than its inputs and its children's outputs."""

    name: str
    inherited: _State
    added: float = 0.0

    def produced(self, state: _State) -> None:
        if state.too_large and not self.inherited.too_large:
            self.added = math.inf
        elif state.drift > self.inherited.drift:
            self.added = max(self.added, state.drift - self.inherited.drift)

    def received(self, state: _State) -> None:
        self.inherited = _State(max(state.drift, self.inherited.drift), state.too_large or self.inherited.too_large)


def compare_layers(model: nn.Module, expected: Trace, found: Trace) -> list[Layer]:
    """The modules that ran, the worst first. Each is blamed only for what its own code adds."""
    layers: dict[str, Layer] = {}
    calls: list[_Call] = []

    def finish(call: _Call, drift: float, wanted: list[_Sketch]) -> None:
        added, peak = call.added, max((sketch.peak for sketch in wanted), default=0.0)
        if old := layers.get(call.name):
            added, drift, peak = max(added, old.added), max(drift, old.drift), max(peak, old.peak)
        kind = type(model.get_submodule(call.name)).__name__
        layers[call.name] = Layer(call.name, kind, added == math.inf, added, drift, peak)

    for event, sketches in found.items():
        wanted = expected.get(event, [])
        state = _State(max(map(_drift, wanted, sketches), default=0.0), any(map(_too_large, wanted, sketches)))
        if calls:  # Between two events, only the innermost call's own code ran.
            calls[-1].produced(state)
        if event.entering:
            calls.append(_Call(event.name, state))
        else:
            finish(calls.pop(), state.drift, wanted)
            if calls:
                calls[-1].received(state)
    if calls:  # The pass raised an error in the innermost.
        calls[-1].added = math.inf
        finish(calls[-1], math.inf, expected.get(_Event(calls[-1].name, False, 0), []))
    return sorted(layers.values(), key=lambda layer: -layer.added)


def trace_layers(subject: Subject, policy: Policy) -> Trace:
    """Sketches of all that enters and leaves each module in one pass, in order."""
    trace: Trace = {}
    counts = Counter[tuple[str, bool]]()

    def note(entering: bool, name: str, value: Any) -> None:
        tensors = [x for x in tensors_in(value) if x.is_floating_point() and x.layout is torch.strided]
        trace[_Event(name, entering, counts[name, entering])] = [_sketch(x) for x in tensors if not x.is_nested]
        counts[name, entering] += 1

    model = subject.build(policy)
    follow(model, partial(note, True), partial(note, False))
    try:
        subject.prepare(model)()
    except torch.OutOfMemoryError:
        raise
    except Exception:  # The verdict has the error, and the trace shows where it was raised.
        pass
    return trace


def _sketch(tensor: Tensor) -> _Sketch:
    size, regular = tensor.numel(), unmasked(tensor)
    picks = torch.arange(min(size, _SAMPLE), device=tensor.device) * _STRIDE % max(size, 1)
    peak = float(tensor.where(regular, 0).abs().max()) if size else 0.0
    return _Sketch(tensor.shape, tensor.flatten()[picks].to("cpu"), peak, size - int(regular.sum()))


def _drift(expected: _Sketch, found: _Sketch) -> float:
    if expected.shape != found.shape:  # A router may send other tokens to an expert.
        return math.inf if found.irregular and not expected.irregular else 0.0
    return math.inf if found.irregular > expected.irregular else distance(expected.sample, found.sample)


def _too_large(expected: _Sketch, found: _Sketch) -> bool:
    return found.sample.dtype is torch.float16 and found.irregular > 0 and expected.peak > FP16_LIMIT
