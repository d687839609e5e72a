"""Opens what earlier releases pickled: each name that such a pickle holds leads to today's class."""

from functools import cached_property
from typing import Any

from mpcore._old_names import redirect
from mpcore.torch._model.old_hooks import Hooks
from mpcore.torch._step.rule_optimizer import RuleOptimizer
from mpcore.torch._trainers.bridge import TrainerBridge
from mpcore.torch._trainers.extend import blank
from mpcore.torch._weights.load_hook import LoadHook


class _OldFields:
    """Of a trainer, or a part of one."""

    @cached_property
    def mpcore_bridge(self) -> Any:
        return vars(self)["_driven"]


_MOVED = {
    "_autocast.Hooks": Hooks,
    "_driven.Driven": TrainerBridge,
    "_extend._blank": lambda *bases: blank(_OldFields, *bases),
    "_listener.Listener": LoadHook,
    "_rule_optimizer.RuleOptimizer": RuleOptimizer,
    "_weight._Listener": LoadHook,
}
redirect("mpcore.torch", _MOVED)
