"""What `optax.tree_map_params` needs.

It calls `init` on a tree without leaves, and expects the structure of the state that it maps. But ours depends on the
weights: it holds their names, and masters for 16-bit ones alone. So that call of `init` looks the state up.
"""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import TypeVar

import jax
import optax

from mpcore.jax._trees import Tree

_State = TypeVar("_State")


def states_being_mapped(params: Tree, kind: type[_State]) -> Iterator[_State]:
    """The states of this `kind` that are being mapped, if that is why `init` was given these `params`."""
    if jax.tree.leaves(params):
        return
    code = inspect.unwrap(optax.tree_utils.tree_map_params).__code__
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not code:
        frame = frame.f_back
    if frame:
        nodes = jax.tree.leaves(frame.f_locals["state"], is_leaf=lambda node: isinstance(node, kind))
        yield from (node for node in nodes if isinstance(node, kind))
