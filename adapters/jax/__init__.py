"""Mixed-precision training and inference in JAX, with any Optax transformation."""

from mpcore.jax._autocast import autocast, value_and_grad
from mpcore.jax._cast import cast
from mpcore.jax._diagnose import diagnose
from mpcore.jax._load import load, match
from mpcore.jax._rule_optimizer import from_rule
from mpcore.jax._save import save
from mpcore.jax._state import averages, masters, scale, stats, unscale
from mpcore.jax._wrap import wrap

__all__ = [
    "autocast",
    "averages",
    "cast",
    "diagnose",
    "from_rule",
    "load",
    "masters",
    "match",
    "save",
    "scale",
    "stats",
    "unscale",
    "value_and_grad",
    "wrap",
]
