"""What one call knows of an array that it returns, for a later call. It lives and dies with that very array."""

from typing import Any

import jax

from mpcore.jax._trees import Tree

ROUNDED = "rounded"  # On a 16-bit weight whose saved master `load` had no place for.


def note(tree: Tree, key: str, value: Any) -> None:
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
            setattr(leaf, f"_mpcore_{key}", value)


def noted(array: Any, key: str) -> Any:
    return None if isinstance(array, jax.core.Tracer) else getattr(array, f"_mpcore_{key}", None)
