"""One step over all of a wrapper's optimizers: one norm, one decision, and each on the best path it has."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpcore._errors import ConfigError, listing, show
from mpcore.kernels.fallback import Broken, Choice, Unfusable
from mpcore.kernels.plan import passes
from mpcore.torch._base.device import is_capturing
from mpcore.torch._step import generic as _generic
from mpcore.torch._step.dialects import obstacle
from mpcore.torch._step.fused import Fused
from mpcore.torch._step.inner import InnerOptimizer
from mpcore.torch._step.scaler import Scaler
from mpcore.torch._step.tables import Batch


class Route:
    """The path of one optimizer."""

    def __init__(self, part: InnerOptimizer, scaler: Scaler, fused: bool | None) -> None:
        self.part, self.fused, self._choice = part, Fused(part, scaler), Choice(fused)
        self.why_generic = self._choice.never  # In the latest step.
        self.gradients: Sequence[Tensor | None] = ()
        self.checked = False  # Whether they are known to be finite and need no norm, which spares a CPU one pass.
        self.captured: list[object] = []  # A CUDA graph uses the memory of these for as long as it is replayed.

    def path(self) -> str:
        return self._choice.path(self.fused.backend, self.why_generic)

    @property
    def always_generic(self) -> bool:
        return not self._choice.insists and bool(self._choice.never or obstacle(self.part.optimizer, self.part.dialect))

    def prepare(self, gradients: Sequence[Tensor | None]) -> None:
        self.gradients, self.why_generic = gradients, self._choice.never
        try:
            if not self._choice.never:
                self.fused.prepare(self.gradients)
        except Unfusable as reason:
            self.fused.forget()
            if isinstance(reason, Broken) and not self._choice.insists and self.part.sharded and any(self.norms()):
                # The other ranks' kernels may work, and they would wait for this one in other collectives.
                raise ConfigError(f"On this rank {reason}. Pass fused=False on all ranks.") from reason.__cause__
            self._choice.fall_back(reason)
            self.why_generic = str(reason)

    def release(self) -> None:
        self.gradients = ()
        self.fused.release()

    def norms(self) -> Iterator[list[int]]:
        """For each group's rule, how many sums each of its passes takes, but for the last."""
        return ([len(sweep.sums) for sweep in passes(rule.trace().graph)[:-1]] for rule in self.fused.rules)


def step(
    routes: Sequence[Route],
    scaler: Scaler,
    closure: Callable[[], Any] | None,
    track: Callable[[], None],
    options: Mapping[str, Any],
    given: Sequence[Sequence[Tensor | None]] | None = None,
) -> Any:
    """`track` brings the parts up to date with their optimizers' groups. `options` go to the user's own `step`.

    Scaled gradients may be `given` for each part, in the place of its parameters' own.
    """
    first, loss = routes[0], None
    if options and not all(route.always_generic for route in routes):
        raise ConfigError(f"step: expected no arguments but a closure for this optimizer, found {listing(options)}.")
    for path in map(Route.path, routes) if is_capturing() else ():
        if path != "triton":
            raise ConfigError(f"A CUDA graph can capture only the fused GPU step, and this one is {show(path, 200)}.")
    if closure and len(routes) == 1 and first.always_generic and _generic.takes_closure(first.part.optimizer):
        track()
        return _generic.step_with_closure(first.part, scaler, torch.enable_grad()(closure), options)
    if closure:
        with torch.enable_grad():
            loss = closure()
    track()
    try:
        for route, gradients in zip(routes, given or scaler.gradients([route.part for route in routes]), strict=True):
            if not route.part.dialect and route.always_generic and _generic.needs_closure(route.part.optimizer):
                name = type(route.part.optimizer).__name__
                raise ConfigError(f"{name} needs a closure. Wrap it on its own, and call step(closure).")
            route.prepare(gradients)
            route.part.settle_loads()
        batches = [batch for route in routes for batch in route.fused.batches]
        if batches and all(b.on_device for b in batches) and not any(route.why_generic for route in routes):
            _decide_on_device(routes, scaler, batches[0].device)
        else:
            _decide_on_host(routes, scaler, options)
    finally:
        for route in routes:
            route.release()
    return loss


def _names(routes: Sequence[Route]) -> list[str]:
    return [name for route in routes for name in route.part.names] if routes[1:] else routes[0].part.names


def _decide_on_device(routes: Sequence[Route], scaler: Scaler, device: torch.device) -> None:
    decision = scaler.decision_on(device, _names(routes))
    for route, start in zip(routes, accumulate([len(r.part.names) for r in routes], initial=0), strict=False):
        for batch in route.fused.batches:
            batch.measure_into(decision.sums[start:] if start else decision.sums)
    scaler.true_scale.show_overflow(decision.sums)
    if scaler.totals:
        scaler.totals.in_place(decision.sums)
    decision(scaler.clip, scaler.is_applied)
    _update(routes, scaler, lambda batch, numbers: batch.update_on_device(numbers, decision.row))
    for route in routes if is_capturing() else ():
        route.captured += [decision, scaler.totals, *route.fused.batches]


def _decide_on_host(routes: Sequence[Route], scaler: Scaler, options: Mapping[str, Any]) -> None:
    sums = []
    for route in routes:
        sums.append(_generic.measure(route.gradients) if route.why_generic else np.zeros(len(route.gradients)))
        for batch in route.fused.batches:
            if batch.on_device or not route.checked:
                sums[-1][batch.places] = batch.measure()
    before = scaler.read()
    verdict = scaler.decide(scaler.whole(np.concatenate(sums)), _names(routes))
    if not verdict.finite:
        for route in routes:
            route.part.drop_unstepped()
        return
    try:  # Users' own optimizers go first, since only they can fail.
        for route in routes:
            if route.why_generic:
                _generic.step(route.part, scaler, route.gradients, verdict.unscale, options)
    except BaseException:
        scaler.write(before)
        raise

    def update(batch: Batch, numbers: Any) -> Iterator[Tensor]:
        if batch.on_device:
            return batch.update_on_device(numbers, scaler.row(verdict, batch.device))
        return batch.update_on_host(numbers, verdict.unscale, scaler.read().scaler.steps)

    _update(routes, scaler, update)


def _update(routes: Sequence[Route], scaler: Scaler, start: Callable[[Batch, Any], Iterator[Tensor]]) -> None:
    """Batches of shards go pass by pass, side by side, so that a rule's norms cost one collective a pass."""
    running, count = [], 0
    for route in routes:
        for batch in route.fused.batches:
            if batch.pieces > 1:
                running.append((start(batch, route.fused.numbers), batch, count))
            else:
                for _ in start(batch, route.fused.numbers):
                    pass
        count += len(route.part.parameters)
    if not scaler.totals:
        return
    # The table goes by the rules alone: a rank may lack gradients that the others have, and must still take part.
    rules = (widths for route in routes if not route.why_generic for widths in route.norms())
    for widths in zip_longest(*rules, fillvalue=0):
        table = torch.zeros(max(widths), count, dtype=torch.float64, device=scaler.totals.ranks.device)
        paused = [
            (sums, table[: len(sums), first:], batch.index.to(table.device))
            for update, batch, first in running
            if (sums := next(update, None)) is not None
        ]
        for sums, columns, index in paused:
            columns.index_copy_(1, index, sums.to(table.device))
        scaler.totals.in_place(table)
        for sums, columns, index in paused:
            sums.copy_(columns.index_select(1, index))
    for update, _, _ in running:
        next(update, None)  # The last pass, which stores.
