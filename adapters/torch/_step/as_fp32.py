"""A model in training as a plain fp32 model, for the length of a block."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
from torch import Tensor, nn

from mpcore._errors import ConfigError, no_average
from mpcore.torch._base import internals
from mpcore.torch._base.shards import is_sharded
from mpcore.torch._base.tensors import HALF, PRECISIONS, bits, is_plain
from mpcore.torch._model import autocast, fsdp
from mpcore.torch._step.averages import Averages
from mpcore.torch._step.engine import ENGINES, Engine
from mpcore.torch._step.on_masters import showing
from mpcore.torch._weights.load_hook import listen
from mpcore.torch._weights.weight import Weight, weight_of, weights_of


@contextmanager
def as_fp32(engine: Engine, *, average: bool) -> Iterator[None]:
    shown = "averages" if average else "masters"
    if average and engine.decay is None:
        raise no_average()
    if engine.access.lent == shown and not any(map(autocast.call_of, engine.model.modules())):
        yield  # It is shown already, by this optimizer or by another of the same model.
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
    for access in (accesses := {weight.access for weight in weights.values() if weight.access}):
        access.refuse_lent("Another optimizer's as_fp32")
        stack.callback(setattr, access, "lent", None)
        access.lent = shown

    averages: dict[Tensor, Averages] = {}
    for inner in (inner for each in list(ENGINES) if each.access in accesses for inner in each.inners):
        inner.match_parameters()
        inner.take_loads()
        kept = filter(inner.averages.kept_for, inner.weights if shown == "averages" else ())
        averages |= {weight.parameter: inner.averages for weight in kept}

    stack.callback(torch.clear_autocast_cache)
    stack.callback(listen, model)
    for module in model.modules():
        stack.callback(_restore_buffers, module, dict(module.named_buffers(recurse=False)))
    halves = [Weight(buffer) for buffer in model.buffers() if buffer.dtype in HALF]
    for weight in (*weights.values(), *halves):
        if is_sharded(parameter := weight.parameter):  # Others' gradients are hidden with their contents.
            stack.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        if parameter in averages:
            stack.enter_context(_on_average(weight, averages[parameter]))
        elif parameter.dtype in PRECISIONS and not nn.parameter.is_lazy(parameter) and is_plain(parameter):
            stack.enter_context(_on_master(weight))
    listen(model)
    stack.enter_context(autocast.suspended(model))
    stack.callback(fsdp.expose_parameters, model)


@contextmanager
def _on_master(weight: Weight) -> Iterator[None]:
    parameter = weight.parameter
    if parameter.dtype is torch.float32:
        master = parameter.detach()
    else:
        master = weight.wide().detach() if weight.has_master else weight.value()
    try:
        with _showing(weight, master, is_master=True) as left:
            yield
    finally:
        if (left[0].shape, left[0].device) != (parameter.shape, parameter.device):
            _move(parameter, left[0])
            weight.assign(left[0])
        elif parameter.dtype in HALF:
            before = parameter.detach().clone()
            weight.master.assign(parameter.data, left[0])
            # Autograd is told only of a change, so that a graph which waits for its backward pass outlasts the block.
            if not torch.equal(bits(before), bits(parameter.detach())):
                torch.autograd.graph.increment_version(parameter)


@contextmanager
def _on_average(weight: Weight, averages: Averages) -> Iterator[None]:
    parameter, has_started = weight.parameter, weight.parameter in averages.tensors
    try:
        with _showing(weight, averages.peek(weight), is_master=False) as left:
            yield
    finally:
        # One that has yet to start does so only if it was edited, since its master may still be loaded.
        if not has_started and left[0].shape == parameter.shape and not _equals(left[0], weight.value()):
            averages.replace(parameter, left[0])
        if left[0].device != parameter.device:
            _move(parameter, parameter.detach().to(left[0].device))


@contextmanager
def _showing(weight: Weight, value: Tensor, *, is_master: bool) -> Iterator[list[Tensor]]:
    """Yields a list of what the block leaves: `value` with its edits, unless that was moved or resized."""
    left = [value]
    weight.show(value if is_sharded(value) else value.detach(), is_master=is_master)
    try:
        yield left
    finally:
        now = weight.hide().detach()
        if now.shape != value.shape:
            left[0] = now.to(value.dtype)
        elif not is_sharded(now) and now.data_ptr() != value.data_ptr():
            # A cast, as for an export in 16 bits, is no edit.
            here = now.to(value.device)
            left[0] = value.copy_(torch.where(value.to(here.dtype) == here, value, here)).to(now.device)


def _equals(a: Tensor, b: Tensor) -> bool:
    """For shards all ranks must say the same, so they count as edited."""
    return not is_sharded(a) and torch.equal(a, b.to(a.device))


def _move(parameter: Tensor, value: Tensor) -> None:
    grad, parameter.grad = parameter.grad, None
    parameter.data = value.to(parameter.dtype)
    parameter.grad = grad.to(value.device) if grad is not None and grad.shape == value.shape else None


def _restore_buffers(module: nn.Module, before: Mapping[str, Tensor]) -> None:
    """A module that is cast or moved gets new ones."""
    for name, now in module.named_buffers(recurse=False):
        if (old := before.get(name)) is not None and old.dtype is not now.dtype and old.shape == now.shape:
            old = old.to(now.device)
            internals.buffers(module)[name] = torch.where(old.to(now.dtype) == now, old, now.to(old.dtype))
