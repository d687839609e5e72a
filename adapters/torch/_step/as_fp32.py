"""A model in training as a plain fp32 model, for the length of a block."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
from torch import Tensor, nn

from mpcore._errors import ConfigError, no_average
from mpcore.torch._base.shards import is_sharded
from mpcore.torch._base.tensors import HALF, bits, blocks, is_plain
from mpcore.torch._model import autocast, fsdp
from mpcore.torch._step.engine import Engine
from mpcore.torch._step.on_masters import showing
from mpcore.torch._weights.load_hook import listen
from mpcore.torch._weights.weight import Weight, weight_of, weights_of


@contextmanager
def as_fp32(engine: Engine, *, average: bool) -> Iterator[None]:
    shown = "averages" if average else "masters"
    if average and engine.decay is None:
        raise no_average()
    if engine.access.lent == shown:
        yield
        return
    stack = ExitStack()
    try:
        with engine.access.reading(), torch.inference_mode(False):
            engine.access.refuse_lent(f"as_fp32(average={average})")
            engine.sync()
            _enter(stack, engine, shown)
        yield
    finally:
        with engine.access.held(), torch.inference_mode(False):
            stack.close()


def masters_shown(model: nn.Module) -> AbstractContextManager[None]:
    """For an export, which only reads. Masters that are not held in fp32 are made in the host's memory."""

    def master(weight: Weight) -> Tensor:
        if weight.master.kind == "copy":
            return weight.wide().detach()
        return weight.value(torch.empty(weight.parameter.shape, dtype=torch.float32, device="cpu"))

    return showing({w: master(w) for w in weights_of(model).values() if w.has_master and not w.is_hidden})


def _enter(stack: ExitStack, engine: Engine, shown: str) -> None:
    model = engine.model
    fsdp.expose_parameters(model)
    weights = {p: weight_of(p) or Weight(p) for p in (*model.parameters(), *engine.parameters)}
    if any(weight.is_hidden for weight in weights.values()):
        raise ConfigError("as_fp32 cannot be used inside the optimizer's own step or hooks. Use it between two steps.")
    for access in {weight.access for weight in weights.values() if weight.access}:
        access.refuse_lent("Another optimizer's as_fp32")
        stack.callback(setattr, access, "lent", None)
        access.lent = shown

    averages: dict[Tensor, Tensor] = {}
    for inner in engine.inners:
        inner.match_parameters()
        inner.take_loads()
        if shown == "averages":
            averages |= inner.averages.tensors
            # Those that have yet to start get copies, so that the masters come back untouched.
            waiting = [w for w in inner.weights if w.parameter not in averages and inner.averages.kept_for(w)]
            averages |= {weight.parameter: weight.value() for weight in waiting}

    stack.callback(torch.clear_autocast_cache)
    stack.callback(listen, model)
    for parameter, weight in weights.items():
        stack.callback(_give_back, parameter, parameter.grad)
        parameter.grad = None
        if parameter in averages:
            stack.enter_context(_on_average(weight, averages))
        elif parameter.dtype in HALF and is_plain(parameter):
            stack.enter_context(_on_master(weight))
    for buffer in model.buffers():
        if buffer.dtype in HALF and is_plain(buffer):
            stack.enter_context(_on_master(Weight(buffer)))
    listen(model)
    stack.enter_context(autocast.suspended(model))
    stack.callback(fsdp.expose_parameters, model)


@contextmanager
def _on_master(weight: Weight) -> Iterator[None]:
    parameter = weight.parameter
    weight.show(weight.wide().detach() if weight.has_master else weight.value(), is_master=True)
    try:
        yield
    finally:
        edited = weight.hide().detach()
        if (edited.shape, edited.device) != (parameter.shape, parameter.device):
            parameter.data = edited.to(parameter.dtype)
            weight.assign(edited.float())
        else:
            _take_edits(weight, edited.float())


def _take_edits(weight: Weight, value: Tensor) -> None:
    """Autograd is told only of a change, so that a graph which waits for its backward pass outlasts the block."""
    parameter, before = weight.parameter, weight.parameter.detach().clone()
    weight.master.assign(parameter.data, value)
    if not all(torch.equal(bits(a), bits(b)) for a, b in blocks(before, parameter.detach())):
        torch.autograd.graph.increment_version(parameter)


@contextmanager
def _on_average(weight: Weight, averages: Mapping[Tensor, Tensor]) -> Iterator[None]:
    parameter, average = weight.parameter, averages[weight.parameter]
    weight.show(average if is_sharded(average) else average.detach(), is_master=False)
    try:
        yield
    finally:
        edited = weight.hide().detach()
        if not is_sharded(edited) and edited.data_ptr() != average.data_ptr() and edited.shape == average.shape:
            average.copy_(edited)  # Its `.data` was replaced.
        if edited.device != parameter.device:
            parameter.data = parameter.data.to(edited.device)


def _give_back(parameter: Tensor, grad: Tensor | None) -> None:
    fits = grad is not None and grad.shape == parameter.shape
    parameter.grad = grad.to(parameter.device) if grad is not None and fits else None
