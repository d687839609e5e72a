"""The one owner of a trainer's step: its optimizer, its scaler and its gradients.

A step first does all that may refuse or compile, and then takes one norm and one decision for all the contexts. Only
then does it change anything.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import mxnet as mx
import numpy as np
from mxnet.gluon import Block
from mxnet.ndarray import NDArray

from mpcore._access import Access
from mpcore._errors import ConfigError, no_average, show
from mpcore._lazy import LazyMapping
from mpcore._scaler import Clip, judge
from mpcore._stats import Progress
from mpcore.dialects.mxnet_optimizers import SHARED_PRODUCT
from mpcore.kernels.fallback import Choice, Unfusable
from mpcore.mxnet import _statistics
from mpcore.mxnet._accumulator import Accumulator, UnscaledGradients
from mpcore.mxnet._fused import FusedUpdater, backend
from mpcore.mxnet._generic import GenericUpdater, Item
from mpcore.mxnet._hyperparameters import objects_in
from mpcore.mxnet._inner import InnerOptimizer
from mpcore.mxnet._modules import is_buffer
from mpcore.mxnet._tensors import classic
from mpcore.mxnet._true_scale import TrueScale
from mpcore.mxnet._watched import WatchedGradient

Updaters: TypeAlias = Sequence[FusedUpdater | GenericUpdater]  # One for each context.


class _Stale(ConfigError, UserWarning):
    """Gluon raises a UserWarning here, and users catch that."""


class Engine:
    def __init__(self, net: Block, inner: InnerOptimizer, clip_norm: float | None, fused: bool | None) -> None:
        """This looks at neither `net` nor `inner`, which may be half way through unpickling."""
        self.net, self.inner, self.clip_norm, self._wants_fused = net, inner, clip_norm, fused
        self.access = Access()
        self._fused: dict[int, FusedUpdater] = {}
        self._is_reduced = False  # Since the latest backward pass.
        self.told_of_small_edits = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a net takes its trainer along, which then watches the copy's arrays."""
        self.access.refuse_lent("A copy or a pickle of the trainer")
        return Engine, (self.net, self.inner, self.clip_norm, self._wants_fused)

    def take_over(self, earlier: "Engine | None") -> None:
        """Start to watch the gradients and the batch statistics, in the place of an `earlier` wrap."""
        if earlier:
            self.access = earlier.access
            earlier.true_scale.release()
        self.true_scale.collect()
        _statistics.mend(self._statistics)

    @cached_property
    def true_scale(self) -> TrueScale:
        return TrueScale(self.net, self.inner.parameters, self.progress.policy)

    @cached_property
    def _choice(self) -> Choice:
        return Choice(self._wants_fused, self.inner.slots)

    @cached_property
    def _accumulators(self) -> list[Accumulator]:
        return list(map(Accumulator, self.inner.parameters))

    @cached_property
    def _statistics(self) -> list[_statistics.Statistic]:
        return _statistics.watch(self.net)

    # Reading. None of this changes the run.

    @property
    def progress(self) -> Progress:
        assert self.inner.progress
        return self.inner.progress

    def path(self, contexts: Sequence[mx.Context]) -> str:
        return self._choice.path(lambda: backend(self.inner, contexts))

    def check_path(self, contexts: Sequence[mx.Context]) -> None:
        """Refuse an optimizer that must be fused, and cannot be."""
        if self._choice.insists and (path := self.path(contexts)).startswith("generic: "):
            raise self._choice.refusal(path.removeprefix("generic: "))
        self.inner.encodings(self.inner.optimizer)

    def masters(self) -> Mapping[str, NDArray]:
        return self._by_name(lambda place: self.inner.weights[place].value())

    def averages(self) -> Mapping[str, NDArray]:
        if self.inner.averages.decay is None:
            raise no_average()
        return self._by_name(self.inner.averages.value)

    def _by_name(self, value: Callable[[int], NDArray]) -> Mapping[str, NDArray]:
        def read(place: int) -> NDArray:
            with self.access.lock, mx.autograd.pause():
                return value(place)

        floats = ((k, p) for k, p in enumerate(self.inner.parameters) if np.dtype(p.dtype).kind == "f")
        places = (place for place, parameter in floats if not is_buffer(parameter))
        return LazyMapping({self.inner.names[place]: place for place in places}, read)

    # Between two steps.

    def scale(self, loss: Any, kvstore: Any) -> Any:
        if self.access.lent:  # The net is an fp32 one.
            return loss
        scale = self.progress.scaler.scale
        self.true_scale.begin(scale)
        scaled = self.true_scale.scaled(loss, scale)
        copies = slice(0 if kvstore.rank else 1, None) if self._is_reduced and kvstore else None
        self._is_reduced = False
        with mx.autograd.pause():
            for accumulator in self._accumulators:
                accumulator.before_backward(self.true_scale.shown_scale(scale), copies)
        return scaled

    def reduce(self, allreduce: Callable[[], None] | None, kvstore: Any) -> None:
        """`allreduce` works on the parameters' own arrays, so each context's fp32 sum is first rounded into those."""
        if self._is_reduced and any(accumulator.unscaled is not None for accumulator in self._accumulators):
            return
        if allreduce:
            gradients = self._checked_gradients()
            with mx.autograd.pause():
                for gradient in gradients:
                    gradient.look(check=False)
                    gradient.spoil(gradient.array)
                for accumulator in self._accumulators:
                    accumulator.reset()
                    if kvstore:
                        accumulator.drop_stale()
                allreduce()
            for gradient in gradients:
                gradient.divisor = 1.0  # It may now hold another context's overflow, so the next look must check.
        self._is_reduced = True

    def gradients(self, allreduce_grads: Callable[[], None]) -> Mapping[str, NDArray]:
        self.access.refuse_lent("gradients()")
        gradients = self._checked_gradients()
        if not self._is_reduced and any(gradient.is_fresh for gradient in gradients):
            allreduce_grads()
        with mx.autograd.pause():
            for gradient in gradients:
                gradient.look()
                gradient.spoil(gradient.array)
            scale = self.true_scale.common_scale(gradients, self.progress.scaler.scale)
            named = zip(self.inner.names, self._accumulators, strict=True)
            return UnscaledGradients({name: each for name, each in named if each.parameter._grad}, scale)

    # The step. Its caller is inside `access.changing`.

    def step(self, contexts: Sequence[mx.Context], *, ignore_stale: bool, shared: bool) -> None:
        """Update all contexts or none. They have `shared` gradients if a kvstore has reduced them."""
        gradients = self._checked_gradients()
        with mx.autograd.pause():
            scale = self.true_scale.common_scale(
                [gradient for gradient in gradients if gradient.is_fresh or shared], self.progress.scaler.scale
            )
            try:
                self._update(contexts, self._items(contexts, scale, ignore_stale, shared), scale, shared)
            finally:
                for fused in self._fused.values():
                    fused.finish()
            _statistics.mend(self._statistics)
        for gradient in gradients:
            gradient.clear()
        for accumulator in self._accumulators:
            accumulator.reset()
        self.true_scale.end()
        self._is_reduced = False
        self.access.end()
        self.progress.raise_if_stalled()

    def _checked_gradients(self) -> list[WatchedGradient]:
        return self.true_scale.checked(zip(self.inner.names, self.inner.parameters, strict=True))

    def _items(
        self, contexts: Sequence[mx.Context], scale: float, ignore_stale: bool, shared: bool
    ) -> list[list[Item]]:
        replicas: list[list[Item]] = [[] for _ in contexts]
        for place, (weight, accumulator) in enumerate(zip(self.inner.weights, self._accumulators, strict=True)):
            if weight.parameter.grad_req == "null" or (ignore_stale and weight.parameter._deferred_init):
                continue
            weight.match_parameter()
            gradients, values = self.true_scale.gradients(weight.parameter), accumulator.values(scale)
            for replica, (items, gradient, value) in enumerate(zip(replicas, gradients, values, strict=True)):
                array = weight.parameter._data[replica]
                if gradient.is_fresh or (ignore_stale and shared and any(each.is_fresh for each in gradients)):
                    gradient.spoil(value)
                    master = weight.masters[replica] if weight.masters else None
                    items.append(Item(place, classic(array), master, value, master is None and weight.dithers))
                elif not ignore_stale:
                    raise _Stale(
                        f"The gradient of {show(self.inner.names[place])} on {array.context} has not been updated by "
                        "backward since the last step. If the net uses only some of its parameters, pass "
                        "ignore_stale_grad=True."
                    )
        return replicas

    def _update(self, contexts: Sequence[mx.Context], replicas: list[list[Item]], scale: float, shared: bool) -> None:
        inner, updaters = self.inner, self._prepared(contexts, replicas)
        sums = np.zeros((len(replicas), len(inner.names)))
        for row, updater, items in zip(sums, updaters, replicas, strict=True):
            row[[item.place for item in items]] = updater.measure()
        worst = sums.max(axis=0)  # Where the contexts differ, the largest decides, and a NaN is the largest.
        # Sorted, because a trainer's order varies between runs and the sum must not.
        total = float(np.sort(worst).sum()) * float(inner.optimizer.rescale_grad) ** 2
        clip = None if self.clip_norm is None else Clip(self.clip_norm, eps=1e-8)  # As `clip_global_norm` has it.
        verdict = judge(total, scale, clip)
        self.access.begin()
        if inner.built is None:
            inner.built = list(objects_in(inner.optimizer))
        if verdict.finite:
            inner.averages.start()
            self._apply(updaters, contexts, verdict.unscale, shared)
            inner.averages.follow({item.place for item in replicas[0]} if isinstance(updaters[0], FusedUpdater) else ())
        inner.progress = self.progress.after(verdict, worst, inner.names)

    def _prepared(self, contexts: Sequence[mx.Context], replicas: list[list[Item]]) -> Updaters:
        try:
            if not self._choice.never:
                backend(self.inner, contexts)
                for replica, items in enumerate(replicas):
                    self._fused.setdefault(replica, FusedUpdater(self.inner, replica)).prepare(items)
                return [self._fused[replica] for replica in range(len(replicas))]
        except Unfusable as reason:
            self._fused.clear()
            self._choice.fall_back(reason)
        return [GenericUpdater(self.inner, replica, items) for replica, items in enumerate(replicas)]

    def _apply(self, updaters: Updaters, contexts: Sequence[mx.Context], unscale: float, shared: bool) -> None:
        inner = self.inner
        counts, num_update = dict(inner.counts), inner.optimizer.num_update
        product = {key: x for key, x in vars(inner.optimizer).items() if key == SHARED_PRODUCT and shared}
        try:
            for updater, context in zip(updaters, contexts, strict=True):
                inner.set_counts(counts, [context])  # MXNet keeps counts by device, and all must start from the same.
                vars(inner.optimizer).update(product)
                updater.apply(unscale, self.progress.scaler.steps + 1)
                # An unknown optimizer may draw noise or count its calls, so it runs once, as it would on the kvstore.
                if shared and isinstance(updater, GenericUpdater):
                    updater.broadcast()
                    break
        except BaseException:
            inner.set_counts(counts, contexts)
            inner.optimizer.num_update = num_update
            raise
        inner.last_lr = float(inner.optimizer.learning_rate)


def engine_of(trainer: object) -> Engine | None:
    """None unless `trainer` is a wrapped one."""
    return getattr(trainer, "mpcore_engine", None)
