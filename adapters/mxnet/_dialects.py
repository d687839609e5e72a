"""Which live optimizers are known to equal a rule."""

import numbers

import mxnet as mx
from mxnet.optimizer import Optimizer

from mpcore._errors import show
from mpcore.dialects.mxnet_optimizers import DIALECTS, Dialect
from mpcore.mxnet._conventions import CLIPS
from mpcore.mxnet._rule_optimizer import RuleOptimizer

_BY_TYPE = {getattr(mx.optimizer, name): dialect for name, dialect in DIALECTS.items()}
_METHODS = ("update", "update_multi_precision", "_update_impl", "create_state", "_get_lr", "_get_wd")


def dialect_of(optimizer: Optimizer) -> Dialect | None:
    """Only an exact type is trusted: a subclass may have changed the arithmetic."""
    return optimizer.dialect if type(optimizer) is RuleOptimizer else _BY_TYPE.get(type(optimizer))


def obstacle(optimizer: Optimizer) -> str | None:
    """Why running the optimizer's rule would not be the same as calling its `update`."""
    name, attributes = type(optimizer).__name__, vars(optimizer)
    if dialect_of(optimizer) is None:
        return f"{name} has no fused rule"
    for method in attributes.keys() & _METHODS:
        return f"the {method} of this {name} was replaced"
    for key in CLIPS if type(optimizer) in _BY_TYPE else ():  # Its operators disagree on what these mean.
        if (bound := attributes.get(key)) is not None and not (isinstance(bound, numbers.Real) and float(bound) > 0):
            return f"{name} has {key}={show(bound)}"
    if attributes.get("momentum", 0) < 0:
        return f"{name} has a negative momentum"
    return None
