"""Mixed-precision training and inference in PyTorch."""

from mpcore.torch import _old_pickles
from mpcore.torch._audit.run import audit
from mpcore.torch._load import load
from mpcore.torch._save import save
from mpcore.torch._step.rule_optimizer import RuleOptimizer, from_rule
from mpcore.torch._trainers import bridge, extend
from mpcore.torch._weights.load_hook import LoadHook
from mpcore.torch._wrap import cast, wrap

_old_pickles.install(
    {
        "_autocast.Hooks": _old_pickles.Hooks,
        "_listener.Listener": LoadHook,
        "_weight._Listener": LoadHook,
        "_rule_optimizer.RuleOptimizer": RuleOptimizer,
        "_driven.Driven": bridge.TrainerBridge,
        "_extend._blank": extend._blank,
    }
)

__all__ = ["audit", "cast", "from_rule", "load", "save", "wrap"]
