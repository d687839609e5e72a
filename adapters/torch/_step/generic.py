"""The generic path: the user's own optimizer runs, unchanged, on fp32 masters and unscaled gradients."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpcore._dtypes import Array
from mpcore._errors import ConfigError, StalledError, show
from mpcore.torch._base.shards import local
from mpcore.torch._base.tensors import blocks, widened
from mpcore.torch._step.dialects import is_only_scheduled
from mpcore.torch._step.inner import InnerOptimizer
from mpcore.torch._step.scaler import Scaler
from mpcore.torch._weights.masters import step_key
from mpcore.torch._weights.weight import Weight


def measure(gradients: Sequence[Tensor | None]) -> Array:
    """The float64 sum of the squares of each gradient, or of this rank's part of it."""
    sums, by_device = np.zeros(len(gradients)), defaultdict[torch.device, dict[int, Tensor]](dict)
    for place, gradient in enumerate(gradients):
        if gradient is not None:
            total = _sum_squares(local(gradient).detach())
            by_device[total.device][place] = total
    for totals in by_device.values():  # One wait for each device.
        sums[list(totals)] = torch.stack(list(totals.values())).tolist()
    return sums


def _sum_squares(gradient: Tensor) -> Tensor:
    values = gradient if gradient.layout is torch.strided else widened(gradient.to_sparse_coo()).values()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    values = values if values.is_cuda else values.cpu()  # Other accelerators may lack float64.
    norms = [torch.linalg.vector_norm(block, dtype=torch.float64) for (block,) in blocks(values)]
    return torch.stack(norms).square().sum()


class Session:
    """The optimizer at work on its masters. The parameters' own `.grad` is left as it was, unless it clears them."""

    def __init__(self, part: InnerOptimizer, steps: int, *, may_only_look: bool = False) -> None:
        """`steps` counts the run's applied steps, this one included."""
        self._part, self._steps, self._may_only_look = part, steps, may_only_look
        self._given: list[tuple[Weight, Tensor | None, Tensor | None, int]] = []

    @contextmanager
    def running(self) -> Iterator["Session"]:
        part = self._part
        part.follow()
        for weight in part.weights:
            weight.unpack()
        with part.on_masters():
            try:
                yield self
            finally:
                self._put_back()
                for weight in part.weights:
                    weight.pack()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Back to the model's own parameters, brought up to date, for a closure."""
        self._put_back()
        self._part.swap(to_masters=False)
        torch.clear_autocast_cache()
        try:
            yield
        finally:
            self._part.swap(to_masters=True)

    def give(self, gradients: Sequence[Tensor | None], unscale: float) -> None:
        for weight, gradient in zip(self._part.weights, gradients, strict=True):
            wide = weight.wide
            if gradient is not None and (unscale != 1 or gradient.dtype is not wide.dtype):
                # A gradient with a graph keeps it: second-order optimizers differentiate through it.
                gradient = (gradient.to(wide.dtype) if gradient.requires_grad else widened(gradient)) * unscale
            self._given.append((weight, wide.grad, gradient, 0 if gradient is None else gradient._version))
            wide.grad = gradient

    def _put_back(self) -> None:
        while self._given:
            weight, displaced, given, version = self._given.pop()
            dropped = given is not None and weight.wide.grad is None
            zeroed = given is not None and given._version != version and not local(given).any()
            weight.wide.grad = displaced
            if dropped or zeroed:  # The optimizer called its own `zero_grad`, as SAM does.
                grad = weight.parameter.grad
                weight.parameter.grad = None if dropped or grad is None else grad.detach().zero_()
                weight.gradient.reset()
        for name, weight in zip(self._part.names, self._part.weights, strict=True):
            key = step_key(name, self._steps) if weight.kind == "stochastic" else None
            # A needless write would spoil a graph that is waiting for its backward pass.
            weight.round(key, if_changed=self._may_only_look)
            weight.reclaim()


def step(
    part: InnerOptimizer, scaler: Scaler, gradients: Sequence[Tensor | None], unscale: float, options: Mapping[str, Any]
) -> None:
    with Session(part, scaler.read().scaler.steps).running() as session:
        session.give(gradients, unscale)
        _own_step(part.optimizer, **options)


def _own_step(optimizer: torch.optim.Optimizer, *args: Any, **options: Any) -> Any:
    """`optimizer.step`, without the hooks on all optimizers: the wrapper's step has run those."""
    step, replaced = type(optimizer).step, vars(optimizer).get("step")
    if not getattr(step, "hooked", False) or (replaced and not is_only_scheduled(replaced, step)):
        return optimizer.step(*args, **options)
    args = (optimizer, *args)
    for hook in optimizer._optimizer_step_pre_hooks.values():
        args, options = hook(optimizer, args, options) or (args, options)
    result = step.__wrapped__(*args, **options)  # type: ignore[attr-defined]
    for post_hook in optimizer._optimizer_step_post_hooks.values():
        post_hook(optimizer, args, options)
    return result


def call(part: InnerOptimizer, scaler: Scaler, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run another of the optimizer's methods on the masters, with the unscaled gradients if they are finite."""
    (gradients,) = scaler.gradients([part])
    sums = measure(gradients)
    verdict = scaler.judge(scaler.whole(sums) if any(each is not None for each in gradients) else sums)
    if "step" in method.__name__.split("_")[1:] and not method.__name__.startswith(("get", "set")):
        may_overflow = scaler.settings.min_scale < scaler.settings.max_scale
        if may_overflow or not verdict.finite:
            raise ConfigError(
                f"{show(method.__name__)} can neither skip gradients that are not finite nor adjust the loss scale. "
                "Call step(closure) in its place."
            )
    with Session(part, scaler.read().scaler.steps + 1, may_only_look=True).running() as session:
        session.give(gradients if verdict.finite else [None] * len(gradients), verdict.unscale)
        return method(*args, **kwargs)


def needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def takes_closure(optimizer: torch.optim.Optimizer) -> bool:
    return len(inspect.signature(type(optimizer).step).parameters) > 1


class _Skipped(BaseException):
    """Ends an optimizer's step from inside its closure, before it has changed anything."""


def step_with_closure(
    part: InnerOptimizer, scaler: Scaler, closure: Callable[[], Any], options: Mapping[str, Any]
) -> Any:
    """Let the optimizer call `closure` when, and as often as, it likes.

    An overflow in an ordinary optimizer's one evaluation skips the step. A search such as L-BFGS cannot be
    left half way, so there the evaluation is repeated at a lower scale.
    """
    searches = needs_closure(part.optimizer)
    # There may be gradients already, such as for SAM, or from earlier micro-batches.
    gradients = [None] * len(part.weights) if scaler.true_scale.is_stale() else scaler.gradients([part])[0]
    sums, loss = scaler.whole(measure(gradients)), None
    if not (verdict := scaler.judge(sums)).finite and not searches:
        loss = closure()
        scaler.decide(sums, part.names)
        return loss

    session, evaluations = Session(part, scaler.read().scaler.steps + 1), 0

    def evaluate() -> Any:
        nonlocal sums, loss, evaluations
        can_skip = not searches and not evaluations and versions == [w.wide._version for w in part.weights]
        evaluations += 1
        with session.paused():
            while True:
                loss = closure()
                (gradients,) = scaler.gradients([part])
                sums = scaler.whole(measure(gradients))
                if (verdict := scaler.judge(sums)).finite:
                    break
                if can_skip:
                    raise _Skipped
                scaler.decide(sums, part.names)
                scaler.raise_if_stalled()
                for parameter in part.parameters:
                    parameter.grad = None
                scaler.true_scale.cleared()
        session.give(gradients, verdict.unscale)
        return loss

    try:
        with session.running(), _undone_on_stall(part, searches):
            versions = [weight.wide._version for weight in part.weights]
            if verdict.finite:
                session.give(gradients, verdict.unscale)
            loss = _own_step(part.optimizer, evaluate, **options)
    except _Skipped:
        pass
    scaler.decide(sums, part.names)
    return loss


@contextmanager
def _undone_on_stall(part: InnerOptimizer, worth_a_copy: bool) -> Iterator[None]:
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
