"""Which optimizers are known to equal a rule."""

import torch
from torch import optim

from mpcore._errors import listing
from mpcore.dialects.torch_optimizers import DIALECTS, IMPLEMENTATION_KEYS, Dialect
from mpcore.rules._rule import Rule
from mpcore.torch._base import internals
from mpcore.torch._step.guard import Guard
from mpcore.torch._step.rule_optimizer import RuleOptimizer

_DIALECTS = {getattr(optim, name): dialect for name, dialect in DIALECTS.items()}


def dialect_of(optimizer: optim.Optimizer) -> Dialect | None:
    """Only an exact type is trusted: a subclass may have changed the arithmetic."""
    if type(optimizer) is RuleOptimizer:
        definition = optimizer.definition
        slots, carried = ({key: key for key in keys} for keys in (definition.slots, definition.carried))
        return Dialect(definition, tuple(definition.defaults), slots=slots, carried=carried)
    return _DIALECTS.get(type(optimizer))


def carried_state(dialect: Dialect, rule: Rule, steps: int) -> dict[str, torch.Tensor]:
    values = rule.carried_after(steps)
    return {dialect.carried[key]: torch.tensor(x, dtype=torch.float32, device="cpu") for key, x in values.items()}


def obstacle(optimizer: optim.Optimizer, dialect: Dialect | None) -> str | None:
    """Why running the optimizer's rule would not be the same as calling its `step`."""
    name = type(optimizer).__name__
    if dialect is None:
        return f"{name} has no fused rule"
    if unknown := optimizer.defaults.keys() - {*dialect.keys, *IMPLEMENTATION_KEYS}:
        return f"{name} has the unknown options {listing(sorted(unknown))}"
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return f"{name} is differentiable"
    if isinstance(optimizer, RuleOptimizer) and (reason := optimizer.obstacle()):
        return reason
    hooks = internals.optimizer_hooks(optimizer, "step_pre") + internals.optimizer_hooks(optimizer, "step_post")
    if not all(isinstance(hook, Guard) for hook in hooks):
        return f"{name} has step hooks of its own; register them on the wrapped optimizer instead"
    return f"the step of this {name} was replaced" if has_own_step(optimizer) else None


def has_own_step(optimizer: optim.Optimizer) -> bool:
    """A scheduler replaces `step` too, but merely to note that it was called."""
    step = vars(optimizer).get("step")
    is_scheduled = hasattr(step, internals.SCHEDULED) and getattr(step, "__wrapped__", None) is type(optimizer).step
    return step is not None and not is_scheduled
