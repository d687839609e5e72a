"""The generic path: the user's own optimizer, run on fp32 masters and unscaled fp32 gradients."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from mpcore._dtypes import Array
from mpcore.mxnet._inner import InnerOptimizer
from mpcore.mxnet._modules import standing_in
from mpcore.mxnet._tensors import classic, dithered, widened


class Item(NamedTuple):
    """One parameter's share of a step, on one context."""

    place: int  # In the trainer.
    weight: NDArray
    master: NDArray | None
    gradient: NDArray  # At the step's scale.
    dithers: bool  # The weight is fp16, has no master, and is rounded at random.

    @property
    def wide(self) -> NDArray:
        """The array that an update works on."""
        return self.weight if self.master is None else self.master


class GenericUpdater:
    """One context's step."""

    def __init__(self, inner: InnerOptimizer, replica: int, items: Sequence[Item]) -> None:
        self._inner, self._replica, self._items = inner, replica, items

    def measure(self) -> Array:
        """The sum of the squares of each gradient. MXNet's own norms overflow, and lose small terms."""
        values = [item.gradient if item.gradient.stype == "default" else item.gradient.data for item in self._items]
        sums = [mx.nd.square(x.astype(np.float64)).sum() if x.size else None for x in values]
        return np.array([0.0 if total is None else total.asnumpy().item() for total in sums])

    def apply(self, unscale: float, steps: int) -> None:
        """`steps` counts the run's applied steps, this one included."""
        inner = self._inner
        items = [item._replace(master=widened(item.weight)) if item.dithers else item for item in self._items]
        for item in items:
            if item.master is not None and not item.dithers:
                inner.weights[item.place].value(self._replica).copyto(item.master)
            inner.state(self._replica, item.place, item.wide)
        if items:
            gradients = [widened(item.gradient) * unscale for item in items]
            # An optimizer may recognise a parameter by its array, or read it through `param_dict`.
            shown = {inner.parameters[x.place]: partial(_given, x.master) for x in items if x.master is not None}
            with standing_in("data", shown):
                inner.updaters[self._replica]([item.place for item in items], gradients, [item.wide for item in items])
        for item in items:
            if item.dithers:
                dithered(item.wide, inner.names[item.place], steps).copyto(item.weight)
            elif item.master is not None:
                item.master.copyto(item.weight)

    def broadcast(self) -> None:
        """Give the other contexts this one's weights, masters and states."""
        inner, source = self._inner, self._inner.updaters[self._replica]
        for replica, updater in enumerate(inner.updaters):
            if updater is source:
                continue
            updater.states, updater.states_synced = dict(source.states), dict.fromkeys(source.states, False)
            for item in self._items:
                weight = inner.weights[item.place]
                item.weight.copyto(classic(weight.parameter._data[replica]))
                if item.master is not None:
                    item.master.copyto(weight.masters[replica])


def _given(master: NDArray, ctx: mx.Context | None = None) -> NDArray:
    return master.as_in_context(ctx or master.context)
