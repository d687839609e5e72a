"""A rule as an ordinary MXNet optimizer. Wrapped, it runs fused; on its own, it runs in NumPy."""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from mpcore._errors import ConfigError, show
from mpcore.dialects.mxnet_optimizers import Dialect
from mpcore.kernels import reference
from mpcore.kernels.plan import Variant
from mpcore.mxnet._conventions import native_rule
from mpcore.mxnet._tensors import widened
from mpcore.rules._rule import FIRST_SLOT, WEIGHT, Rule, as_rule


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

    def create_state(self, index: int, weight: NDArray) -> tuple[NDArray | None, ...]:
        rule = self.dialect.rule(vars(self), 0.0, self.wd)
        return tuple(
            mx.nd.full(weight.shape, rule.initial(slot), weight.context) if slot in rule.trace().slots else None
            for slot in self.definition.slots
        )

    def update(self, index: int, weight: NDArray, grad: NDArray, state: tuple[NDArray | None, ...]) -> None:
        # On the host, because MXNet's own norms sum in fp32, one value after another.
        self._update_count(index)
        rule = native_rule(self.dialect, vars(self), self._get_lr(index), self._get_wd(index))
        trace, slots = rule.trace(), dict(zip(self.definition.slots, state, strict=True))
        arrays: list[NDArray] = [weight, grad, *(slots[slot] for slot in trace.slots)]
        row = [widened(array).asnumpy().astype(np.float32, copy=False) for array in arrays]
        numbers = [self._index_update_count[index], *trace.numbers(rule.options)]
        results = reference.update(Variant(trace, "fp32", "fp32"), row, numbers, self.rescale_grad)
        for column in (WEIGHT, *range(FIRST_SLOT, len(arrays))):
            arrays[column]._sync_copyfrom(results[column])
