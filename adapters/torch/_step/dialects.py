"""Which optimizers are known to equal a rule."""

from typing import Any

from torch import optim

from mpcore._errors import listing
from mpcore.checkpoint.moving.torch_dialects import DIALECTS, IMPLEMENTATION_KEYS, Dialect
from mpcore.torch._step.guard import guard_of
from mpcore.torch._step.rule_optimizer import RuleOptimizer

_DIALECTS = {getattr(optim, name): dialect for name, dialect in DIALECTS.items()}


def dialect_of(optimizer: optim.Optimizer) -> Dialect | None:
    """Only an exact type is trusted: a subclass may have changed the arithmetic."""
    if type(optimizer) is RuleOptimizer:
        definition = optimizer.definition
        return Dialect(definition, tuple(definition.defaults), slots={slot: slot for slot in definition.slots})
    return _DIALECTS.get(type(optimizer))


def obstacle(optimizer: optim.Optimizer, dialect: Dialect | None) -> str | None:
    """Why running the optimizer's rule would not be the same as calling its `step`."""
    name = type(optimizer).__name__
    if dialect is None:
        return f"{name} has no fused rule"
    if unknown := optimizer.defaults.keys() - {*dialect.keys, *IMPLEMENTATION_KEYS}:
        return f"{name} has the unknown options {listing(sorted(unknown))}"
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return f"{name} is differentiable"
    if len(optimizer._optimizer_step_pre_hooks) > bool(guard_of(optimizer)) or optimizer._optimizer_step_post_hooks:
        return f"{name} has step hooks of its own; register them on the wrapped optimizer instead"
    if (step := vars(optimizer).get("step")) and not is_only_scheduled(step, type(optimizer).step):
        return f"the step of this {name} was replaced"
    return None


def is_only_scheduled(step: Any, original: Any) -> bool:
    """A scheduler wraps `step`, merely to note that it was called."""
    return hasattr(step, "_wrapped_by_lr_sched") and getattr(step, "__wrapped__", None) is original
