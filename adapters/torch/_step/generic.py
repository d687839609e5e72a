"""The generic path: the user's own optimizer runs, unchanged, on fp32 weights and unscaled gradients."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mpcore._dtypes import Array
from mpcore.torch._base import internals
from mpcore.torch._base.norms import power_sums
from mpcore.torch._base.shards import local
from mpcore.torch._base.tensors import widened
from mpcore.torch._step.dialects import has_own_step
from mpcore.torch._step.guard import Guard, unguarded
from mpcore.torch._step.inner import InnerOptimizer
from mpcore.torch._step.on_masters import showing, stand_ins
from mpcore.torch._step.updater import Criteria, Decision, Gradients
from mpcore.torch._weights.masters import step_key
from mpcore.torch._weights.weight import Weight


class GenericUpdater:
    def __init__(self, inner: InnerOptimizer) -> None:
        self._inner, self._session = inner, ExitStack()
        self._own_step: Callable[[], Any] | None = None
        self._applied: Decision | None = None

    def prepare(self, gradients: Gradients, criteria: Criteria) -> None:
        self._gradients = gradients

    def measure(self) -> Array:
        return measure(self._gradients)

    def announce(self, decision: Decision) -> None:
        if not all(isinstance(hook, Guard) for hook in internals.optimizer_hooks(self._inner.optimizer, "step_pre")):
            self._own_step = self._open(decision)

    def apply(self, decision: Decision) -> None:
        with self._session:
            own_step = self._own_step or self._open(decision)
            decision.begin()
            own_step()
        self._inner.averages.follow(self._inner.weights)
        self._applied = decision

    def _open(self, decision: Decision) -> Callable[[], Any]:
        self._session.enter_context(Session(self._inner, decision.steps).running()).give(
            self._gradients, decision.unscale
        )
        return after_pre_hooks(self._inner.optimizer, **decision.options)

    def finish(self) -> None:
        """The optimizer's own post-hooks come now, so that one which saves finds the whole step."""
        self._session.close()
        if (decision := self._applied) and (hooks := post_hooks(self._inner.optimizer)):
            with Session(self._inner, decision.steps, may_only_look=True).running() as session:
                session.give(self._gradients, decision.unscale)
                hooks(**decision.options)


def measure(gradients: Gradients) -> Array:
    return power_sums([None if gradient is None else _values(local(gradient).detach()) for gradient in gradients])


def _values(gradient: Tensor) -> Tensor:
    values = gradient if gradient.layout is torch.strided else widened(gradient.to_sparse_coo()).values()
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def after_pre_hooks(optimizer: Optimizer, /, *args: Any, **options: Any) -> Callable[[], Any]:
    """Run the optimizer's own pre-hooks, and return its bare step. The wrapper runs the hooks on all optimizers."""
    if not _is_hooked(optimizer):
        return partial(optimizer.step, *args, **options)
    args = (optimizer, *args)
    for hook in internals.optimizer_hooks(optimizer, "step_pre"):
        args, options = (None if isinstance(hook, Guard) else hook(optimizer, args, options)) or (args, options)
    return partial(type(optimizer).step.__wrapped__, *args, **options)  # type: ignore[attr-defined]


def post_hooks(optimizer: Optimizer) -> Callable[..., object] | None:
    """What runs the optimizer's own."""
    hooks = internals.optimizer_hooks(optimizer, "step_post") if _is_hooked(optimizer) else []
    return (
        (lambda *args, **options: [hook(optimizer, (optimizer, *args), options) for hook in hooks]) if hooks else None
    )


def _is_hooked(optimizer: Optimizer) -> bool:
    return getattr(type(optimizer).step, "hooked", False) and not has_own_step(optimizer)


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


class Session:
    """The optimizer at work. The parameters' own `.grad` is left as it was, unless the optimizer clears them."""

    def __init__(self, inner: InnerOptimizer, steps: int, *, may_only_look: bool = False) -> None:
        """`steps` counts the run's applied steps, this one included."""
        self._inner, self._steps, self._may_only_look = inner, steps, may_only_look
        self._given: list[tuple[Weight, Tensor | None, Tensor | None, int]] = []
        self._masters: dict[Weight, Tensor] = {}
        self._shown = ExitStack()

    @contextmanager
    def running(self) -> Iterator["Session"]:
        """Inside, each of the optimizer's parameters is its fp32 master."""
        inner = self._inner
        inner.match_parameters()
        inner.take_loads()
        inner.drop_unstepped()
        self._masters = stand_ins(inner)
        with unguarded(inner.optimizer):
            self._shown.enter_context(showing(self._masters))
            try:
                yield self
            finally:
                self._put_back()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Back to the model's own weights, brought up to date, for a closure."""
        self._put_back()
        torch.clear_autocast_cache()
        try:
            yield
        finally:
            self._shown.enter_context(showing(self._masters))

    def give(self, gradients: Gradients, unscale: float) -> None:
        for weight, gradient in zip(self._inner.weights, gradients, strict=True):
            wide = weight.parameter
            if gradient is not None and (unscale != 1 or gradient.dtype is not wide.dtype):
                # A gradient with a graph keeps it: second-order optimizers differentiate through it.
                gradient = (gradient.to(wide.dtype) if gradient.requires_grad else widened(gradient)) * unscale
            self._given.append((weight, wide.grad, gradient, 0 if gradient is None else internals.version(gradient)))
            wide.grad = gradient

    def _put_back(self) -> None:
        with self._shown:
            while self._given:
                weight, displaced, given, version = self._given.pop()
                dropped = given is not None and weight.parameter.grad is None
                zeroed = given is not None and internals.version(given) != version and not local(given).any()
                weight.parameter.grad = displaced
                if dropped or zeroed:  # The optimizer called its own `zero_grad`, as SAM does.
                    grad = weight.own.grad
                    weight.own.grad = None if dropped or grad is None else grad.detach().zero_()
                    weight.accumulator.reset()
        for name, weight in zip(self._inner.names, self._inner.weights, strict=True):
            if (wide := self._masters.get(weight)) is not None:
                parameter = weight.parameter
                key = step_key(name, self._steps) if weight.master.kind == "stochastic" else None
                # A needless write would spoil a graph that is waiting for its backward pass.
                is_unchanged = self._may_only_look and torch.equal(wide.detach().to(parameter.dtype), parameter)
                weight.master.assign(parameter.data if is_unchanged else parameter.detach(), wide.detach(), key)
