"""A rule as an ordinary MXNet optimizer. Wrapped, it runs fused; on its own, it runs in NumPy."""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from mpcore._errors import ConfigError, show
from mpcore.checkpoint.foreign.mxnet_runs import carried_in, slots_of
from mpcore.dialects.mxnet_optimizers import Dialect
from mpcore.mxnet._conventions import native_rule
from mpcore.mxnet._tensors import widened
from mpcore.rules._graph import NUMPY, evaluate
from mpcore.rules._rule import Rule, as_rule


def from_rule(rule: Rule) -> mx.optimizer.Optimizer:
    """An MXNet optimizer that applies `rule`, to pass to `gluon.Trainer`.

    The rule's `lr`, which may be a scheduler, is the optimizer's learning rate, and its `weight_decay` is `wd`; so
    `lr_mult` and `wd_mult` apply. A `clip_gradient` option is the optimizer's, for the rule to apply in its own place.
    """
    return RuleOptimizer(as_rule(rule))


class RuleOptimizer(mx.optimizer.Optimizer):  # type: ignore[misc]
    def __init__(self, rule: Rule) -> None:
        self.definition = rule.definition
        options = dict(rule.options)
        lr = options.pop("lr", None)
        for key, value in options.items():
            if callable(value) or hasattr(value, "shape"):
                raise ConfigError(f"{key}: expected a number, found {show(value)}. Only `lr` may be a scheduler.")
        super().__init__(
            learning_rate=None if callable(lr) else lr,
            lr_scheduler=lr if callable(lr) else None,
            wd=options.pop(self.dialect.decay or "", None) or 0.0,
            clip_gradient=options.pop("clip_gradient", None),
            multi_precision=True,
        )
        self.options: Mapping[str, Any] = options

    @property
    def dialect(self) -> Dialect:
        return Dialect(self.definition, itemgetter("options"), tuple(self.definition.slots))

    def create_state(self, index: int, weight: NDArray) -> tuple[Any, ...]:
        """The slots, and then a dict of any carried options."""
        rule = self.dialect.rule(vars(self), 0.0, self.wd)
        slots = tuple(
            mx.nd.full(weight.shape, rule.initial(slot), weight.context) if slot in rule.trace().slots else None
            for slot in self.definition.slots
        )
        carried = {key: float(np.float32(rule.options[key])) for key in self.definition.carried}
        return (*slots, carried) if carried else slots

    def update(self, index: int, weight: NDArray, grad: NDArray, state: tuple[Any, ...]) -> None:
        # On the host, because MXNet's own norms sum in fp32, one value after another.
        self._update_count(index)
        rule = native_rule(self.dialect, vars(self), self._get_lr(index), self._get_wd(index))
        trace, slots, carried = rule.trace(), slots_of(self.dialect, state), carried_in(state)
        arrays = [weight, *(slots[slot] for slot in trace.slots)]
        g, w, *old = (widened(array).asnumpy().astype(np.float32, copy=False) for array in (grad, *arrays))
        numbers = map(np.float64, [self._index_update_count[index], *trace.numbers({**rule.options, **carried})])
        with np.errstate(all="ignore"):
            results = evaluate(trace.graph, NUMPY, [w, g * np.float32(self.rescale_grad), *old], list(numbers))
            carried.update(zip(trace.carried, np.array(results[len(arrays) :], np.float32).tolist(), strict=True))
        for array, result in zip(arrays, results, strict=False):
            array._sync_copyfrom(np.broadcast_to(result, w.shape))
