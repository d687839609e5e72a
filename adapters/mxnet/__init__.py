"""Mixed-precision training and inference in MXNet's Gluon."""

from mpcore.mxnet import _import  # noqa: F401  # First: the others need it to import MXNet.
from mpcore.mxnet._load import load, match
from mpcore.mxnet._rule_optimizer import from_rule
from mpcore.mxnet._save import save
from mpcore.mxnet._wrap import cast, wrap

__all__ = ["cast", "from_rule", "load", "match", "save", "wrap"]
