"""The step of an optimizer on the generic path that calls its closure when, and as often as, it likes.

An overflow in an ordinary optimizer's one evaluation skips the step. A search such as L-BFGS cannot be left half way,
so there the evaluation counts as a skip, and is repeated at a lower scale.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch.optim import Optimizer

from mpcore._access import Access
from mpcore._dtypes import Array
from mpcore._errors import StalledError
from mpcore._scaler import Verdict
from mpcore.torch._base import internals
from mpcore.torch._step.generic import Session, after_pre_hooks, needs_closure, post_hooks
from mpcore.torch._step.inner import InnerOptimizer
from mpcore.torch._step.scaler import Scaler
from mpcore.torch._step.updater import Gradients


class Judged(NamedTuple):
    gradients: Gradients
    sums: Array
    verdict: Verdict


class _Skipped(BaseException):
    """Ends an optimizer's step from inside its closure, before it has changed anything."""


def takes_closure(optimizer: Optimizer) -> bool:
    return len(inspect.signature(type(optimizer).step).parameters) > 1


def step(
    inner: InnerOptimizer, scaler: Scaler, access: Access, closure: Callable[[], Any], options: Mapping[str, Any],
    *, judge: Callable[[], Judged], earlier: Judged,
) -> Any:  # fmt: skip
    """`judge` looks at the gradients as they are. `earlier` ones may be there for SAM, or from micro-batches."""
    searches, judged, loss, evaluations = needs_closure(inner.optimizer), earlier, None, 0

    def record() -> None:
        scaler.write(scaler.read().after(judged.verdict, judged.sums, inner.names))

    def evaluate() -> Any:
        nonlocal judged, loss, evaluations
        is_untouched = not evaluations and versions == list(map(internals.version, inner.parameters))
        evaluations += 1
        with session.paused():
            if is_untouched:  # So the closure may save.
                access.end()
            while True:
                with access.released():
                    loss = closure()
                judged = judge()
                if judged.verdict.finite:
                    break
                if is_untouched and not searches:
                    raise _Skipped
                record()
                scaler.raise_if_stalled()
                for parameter in inner.parameters:
                    parameter.grad = None
            access.begin()
        session.give(judged.gradients, judged.verdict.unscale)
        return loss

    if not earlier.verdict.finite and not searches:
        with access.released():
            loss = closure()
        record()
        return loss
    session, hooks = Session(inner, steps := scaler.read().scaler.steps + 1), post_hooks(inner.optimizer)
    try:
        with session.running(), _undone_on_stall(inner, worth_a_copy=searches):
            versions = list(map(internals.version, inner.parameters))
            if earlier.verdict.finite:
                session.give(earlier.gradients, earlier.verdict.unscale)
            own_step = after_pre_hooks(inner.optimizer, evaluate, **options)
            access.begin()
            loss = own_step()
        inner.averages.follow(inner.weights)
    except _Skipped:
        hooks = None
    record()
    access.end()
    if hooks:
        with Session(inner, steps, may_only_look=True).running() as after:
            after.give(judged.gradients, judged.verdict.unscale)
            hooks(evaluate, **options)
    return loss


@contextmanager
def _undone_on_stall(inner: InnerOptimizer, *, worth_a_copy: bool) -> Iterator[None]:
    state = inner.optimizer.state
    weights = [(wide, wide.detach().clone()) for wide in inner.parameters if worth_a_copy]
    before = {key: copy.deepcopy(value) for key, value in state.items()} if worth_a_copy else dict(state)
    try:
        yield
    except StalledError:
        for wide, value in weights:
            wide.detach().copy_(value)
        state.clear()
        state.update(before)
        raise
