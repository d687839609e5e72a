"""One step over all of a trainer's contexts: one norm, one decision, and the best path there is."""

from collections.abc import Sequence

import mxnet as mx
import numpy as np

from mpcore._scaler import Clip, judge
from mpcore._stats import Progress
from mpcore.kernels.fallback import Choice, Unfusable
from mpcore.mxnet._fused import FusedUpdater, backend
from mpcore.mxnet._generic import GenericUpdater, Item
from mpcore.mxnet._hyperparameters import objects_in
from mpcore.mxnet._inner import InnerOptimizer


class Route:
    """The path of one trainer."""

    def __init__(self, inner: InnerOptimizer, clip_norm: float | None, fused: bool | None) -> None:
        self._part, self._choice = inner, Choice(fused)
        self._clip = None if clip_norm is None else Clip(clip_norm, eps=1e-8)  # As `clip_global_norm` has it.
        self._fused: dict[int, FusedUpdater] = {}

    @property
    def clip_norm(self) -> float | None:
        return self._clip and self._clip.max_norm

    def path(self, contexts: Sequence[mx.Context]) -> str:
        return self._choice.path(lambda: backend(self._part, contexts))

    def step(
        self,
        progress: Progress,
        contexts: Sequence[mx.Context],
        replicas: Sequence[Sequence[Item]],
        scale: float,
        reduced: bool,
    ) -> Progress:
        """Update each context's items, or none, and return the progress.

        The gradients have this `scale`, and `reduced` contexts share them.
        """
        inner = self._part
        if inner.built is None:
            inner.built = list(objects_in(inner.optimizer))
        try:
            updaters = self._prepare(contexts, replicas)
            sums = np.zeros((len(replicas), len(inner.names)))
            for row, updater, items in zip(sums, updaters, replicas, strict=True):
                row[[item.place for item in items]] = updater.measure()
            # Reduced, the contexts agree. Where they do not, the largest decides, and a NaN is the largest.
            worst = sums.max(axis=0)
            # Sorted, because a trainer's order varies between runs and the sum must not.
            total = float(np.sort(worst).sum()) * float(inner.optimizer.rescale_grad) ** 2
            verdict = judge(total, scale, self._clip)
            if verdict.finite:
                self._update(updaters, contexts, verdict.unscale, progress.scaler.steps + 1, reduced)
        finally:
            for fused in self._fused.values():
                fused.release()
        return progress.after(verdict, worst, inner.names)

    def _prepare(
        self, contexts: Sequence[mx.Context], replicas: Sequence[Sequence[Item]]
    ) -> Sequence[FusedUpdater | GenericUpdater]:
        try:
            if not self._choice.never:
                backend(self._part, contexts)
                for replica, items in enumerate(replicas):
                    self._fused.setdefault(replica, FusedUpdater(self._part, replica)).prepare(items)
                return [self._fused[replica] for replica in range(len(replicas))]
        except Unfusable as reason:
            self._fused.clear()
            self._choice.fall_back(reason)
        return [GenericUpdater(self._part, replica, items) for replica, items in enumerate(replicas)]

    def _update(
        self,
        updaters: Sequence[FusedUpdater | GenericUpdater],
        contexts: Sequence[mx.Context],
        unscale: float,
        steps: int,
        reduced: bool,
    ) -> None:
        inner = self._part
        counts, num_update = dict(inner.counts), inner.optimizer.num_update
        try:
            for updater, context in zip(updaters, contexts, strict=True):
                inner.set_counts(counts, [context])  # MXNet would tie them to the device.
                updater.update(unscale, steps)
                # An unknown optimizer may draw noise or count its calls, so it runs once, as it would on the kvstore.
                if reduced and isinstance(updater, GenericUpdater):
                    updater.broadcast()
                    break
        except BaseException:
            inner.set_counts(counts, contexts)
            inner.optimizer.num_update = num_update
            raise
        inner.last_lr = float(inner.optimizer.learning_rate)
