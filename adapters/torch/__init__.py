"""Mixed-precision training and inference in PyTorch."""

from mpcore.torch import _old_pickles  # noqa: F401
from mpcore.torch._audit.run import audit
from mpcore.torch._load import load, match
from mpcore.torch._save import save
from mpcore.torch._step.rule_optimizer import from_rule
from mpcore.torch._wrap import cast, wrap

__all__ = ["audit", "cast", "from_rule", "load", "match", "save", "wrap"]
