"""Opens what earlier releases pickled: each name that such a pickle holds leads to today's class."""

import sys
from functools import cached_property
from types import ModuleType
from typing import Any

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

for _path, _value in _MOVED.items():
    _module, _, _name = f"mpcore.torch.{_path}".rpartition(".")
    setattr(sys.modules.setdefault(_module, ModuleType(_module)), _name, _value)
