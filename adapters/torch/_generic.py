"""The generic path: the user's own optimizer runs, unchanged, on fp32 masters and unscaled gradients."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpcore._dtypes import Array
from mpcore._errors import StalledError
from mpcore.torch._gradient import widened
from mpcore.torch._part import Part
from mpcore.torch._scaler import Scaler
from mpcore.torch._tensors import blocks


def measure(gradients: Sequence[Tensor | None]) -> Array:
    """The float64 sum of the squares of each gradient."""
    sums = [None if gradient is None else _sum_squares(gradient.detach()) for gradient in gradients]
    return np.array([0.0 if total is None else float(total) for total in sums])


def _sum_squares(gradient: Tensor) -> Tensor | float:
    values = gradient if gradient.layout is torch.strided else widened(gradient.to_sparse_coo()).values()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    values = values if values.is_cuda else values.cpu()  # Other accelerators may lack float64.
    return sum(torch.linalg.vector_norm(block, dtype=torch.float64).square() for (block,) in blocks(values))


class Session:
    """The optimizer at work on its masters. The parameters' own `.grad` is as it was when this ends."""

    def __init__(self, part: Part) -> None:
        self._part = part
        self._displaced: list[tuple[Tensor, Tensor | None]] = []

    @contextmanager
    def running(self) -> Iterator["Session"]:
        part = self._part
        part.follow()
        for weight in part.weights:
            weight.settle()
        with part.on_masters():
            try:
                yield self
            finally:
                self._put_back()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Back to the model's own parameters, brought up to date, for a closure."""
        self._put_back()
        self._part.swap(to_masters=False)
        try:
            yield
        finally:
            self._part.swap(to_masters=True)

    def give(self, gradients: Sequence[Tensor | None], unscale: float) -> None:
        for weight, gradient in zip(self._part.weights, gradients, strict=True):
            wide = weight.wide
            self._displaced.append((wide, wide.grad))
            if gradient is not None and (unscale != 1 or gradient.dtype is not wide.dtype):
                # A gradient with a graph keeps it: second-order optimizers differentiate through it.
                gradient = (gradient.to(wide.dtype) if gradient.requires_grad else widened(gradient)) * unscale
            wide.grad = gradient

    def _put_back(self) -> None:
        while self._displaced:
            wide, gradient = self._displaced.pop()
            wide.grad = gradient
        for weight in self._part.weights:
            weight.round()


def step(part: Part, gradients: Sequence[Tensor | None], unscale: float) -> None:
    with Session(part).running() as session:
        session.give(gradients, unscale)
        part.optimizer.step()


def needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def takes_closure(optimizer: torch.optim.Optimizer) -> bool:
    return len(inspect.signature(type(optimizer).step).parameters) > 1


class _Skipped(BaseException):
    """Ends an optimizer's step from inside its closure, before it has changed anything."""


def step_with_closure(part: Part, scaler: Scaler, closure: Callable[[], Any]) -> Any:
    """Let the optimizer call `closure` when, and as often as, it likes.

    An overflow in an ordinary optimizer's one evaluation skips the step. A search such as L-BFGS cannot be
    left half way, so there the evaluation is repeated at a lower scale.
    """
    searches = needs_closure(part.optimizer)
    fresh = any(weight.gradient.fresh for weight in part.weights)  # Such as for SAM, or earlier micro-batches.
    gradients = part.gradients() if fresh else [None] * len(part.weights)
    sums, loss = measure(gradients), None
    if not (verdict := scaler.judge(sums)).finite and not searches:
        loss = closure()
        scaler.decide(sums, part.names)
        return loss

    session, evaluations = Session(part), 0

    def evaluate() -> Any:
        nonlocal sums, loss, evaluations
        can_skip = not searches and not evaluations and versions == [w.wide._version for w in part.weights]
        evaluations += 1
        with session.paused():
            while True:
                loss = closure()
                gradients = part.gradients()
                sums = measure(gradients)
                if (verdict := scaler.judge(sums)).finite:
                    break
                if can_skip:
                    raise _Skipped
                scaler.decide(sums, part.names)
                scaler.raise_if_stalled()
                for parameter in part.parameters:
                    parameter.grad = None
        session.give(gradients, verdict.unscale)
        return loss

    try:
        with session.running(), _undone_on_stall(part, searches):
            versions = [weight.wide._version for weight in part.weights]
            if verdict.finite:
                session.give(gradients, verdict.unscale)
            loss = part.optimizer.step(evaluate)
    except _Skipped:
        pass
    scaler.decide(sums, part.names)
    return loss


@contextmanager
def _undone_on_stall(part: Part, worth_a_copy: bool) -> Iterator[None]:
    state = part.optimizer.state
    weights = [(weight.wide, weight.wide.detach().clone()) for weight in part.weights if worth_a_copy]
    before = {key: copy.deepcopy(value) for key, value in state.items()} if worth_a_copy else dict(state)
    try:
        yield
    except StalledError:
        for wide, value in weights:
            wide.detach().copy_(value)
        state.clear()
        state.update(before)
        raise
