"""One step over all of a trainer's contexts: one norm, one decision, and the best path there is."""

from collections.abc import Sequence

import mxnet as mx
import numpy as np

from mpcore._scaler import Clip, judge
from mpcore._stats import Progress
from mpcore.kernels.fallback import Choice, Unfusable
from mpcore.mxnet._fused import Fused, backend
from mpcore.mxnet._generic import Generic, Item
from mpcore.mxnet._hyperparameters import objects_in
from mpcore.mxnet._part import Part


class Route:
    """The path of one trainer."""

    def __init__(self, part: Part, clip_norm: float | None, fused: bool | None) -> None:
        self._part, self._choice = part, Choice(fused)
        self._clip = None if clip_norm is None else Clip(clip_norm, eps=1e-8)  # As `clip_global_norm` has it.
        self._fused: dict[int, Fused] = {}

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
        part = self._part
        if part.built is None:
            part.built = list(objects_in(part.optimizer))
        try:
            steppers = self._prepare(contexts, replicas)
            sums = np.zeros((len(replicas), len(part.names)))
            for row, stepper, items in zip(sums, steppers, replicas, strict=True):
                row[[item.place for item in items]] = stepper.measure()
            # Reduced, the contexts agree. Where they do not, the largest decides, and a NaN is the largest.
            worst = sums.max(axis=0)
            # Sorted, because a trainer's order varies between runs and the sum must not.
            total = float(np.sort(worst).sum()) * float(part.optimizer.rescale_grad) ** 2
            verdict = judge(total, scale, self._clip)
            if verdict.finite:
                self._update(steppers, contexts, verdict.unscale, progress.scaler.steps + 1, reduced)
        finally:
            for fused in self._fused.values():
                fused.release()
        return progress.after(verdict, worst, part.names)

    def _prepare(self, contexts: Sequence[mx.Context], replicas: Sequence[Sequence[Item]]) -> Sequence[Fused | Generic]:
        try:
            if not self._choice.never:
                backend(self._part, contexts)
                for replica, items in enumerate(replicas):
                    self._fused.setdefault(replica, Fused(self._part, replica)).prepare(items)
                return [self._fused[replica] for replica in range(len(replicas))]
        except Unfusable as reason:
            self._fused.clear()
            self._choice.fall_back(reason)
        return [Generic(self._part, replica, items) for replica, items in enumerate(replicas)]

    def _update(
        self,
        steppers: Sequence[Fused | Generic],
        contexts: Sequence[mx.Context],
        unscale: float,
        steps: int,
        reduced: bool,
    ) -> None:
        part = self._part
        counts, num_update = dict(part.counts), part.optimizer.num_update
        try:
            for stepper, context in zip(steppers, contexts, strict=True):
                part.set_counts(counts, [context])  # MXNet would tie them to the device.
                stepper.update(unscale, steps)
                # An unknown optimizer may draw noise or count its calls, so it runs once, as it would on the kvstore.
                if reduced and isinstance(stepper, Generic):
                    stepper.broadcast()
                    break
        except BaseException:
            part.set_counts(counts, contexts)
            part.optimizer.num_update = num_update
            raise
        part.last_lr = float(part.optimizer.learning_rate)
