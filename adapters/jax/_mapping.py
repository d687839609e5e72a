"""What `optax.tree_map_params` needs.

It calls `init` on a tree without leaves, and expects the structure of the state that it maps. But ours depends on the
weights: it holds their names, and masters for 16-bit ones alone. So that call of `init` looks the state up,
by the documented names of Optax's arguments. Its placeholder cannot stand in: it would pair the None of an fp32 weight
with a leaf of another tree, which JAX refuses. Should the look-up ever fail, Optax raises; it cannot map wrongly.
"""

import inspect
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, TypeVar

import jax
import optax

from mpcore._errors import ConfigError
from mpcore.jax._codes import is_node
from mpcore.jax._state import MixedState, setup_of
from mpcore.jax._trees import Tree

_State = TypeVar("_State")


def states_being_mapped(params: Tree, kind: type[_State]) -> Iterator[_State]:
    """The states of this `kind` that are being mapped, if that is why `init` was given these `params`."""
    if not jax.tree.leaves(params):
        nodes = jax.tree.leaves(_arguments().get("state"), is_leaf=lambda node: isinstance(node, kind))
        yield from (node for node in nodes if isinstance(node, kind))


def template(fresh: MixedState, mapped: MixedState, placeholder: Tree) -> MixedState:
    """`fresh`, which `init` made for Optax's `placeholder`, in the structure of `mapped`."""
    count, given = len(jax.tree.leaves(mapped.copies)), _arguments()
    skips_none = given.get("is_leaf") and given["is_leaf"](None)
    tops = [node[1:] for node in jax.tree.leaves(mapped.inner, is_leaf=is_node) if is_node(node)]
    sparse = (mapped.copies, mapped.averages, mapped.window and mapped.window.sums, *tops)
    counts = [len(jax.tree.leaves(x)) for x in sparse]
    if (
        0 < min(filter(None, counts), default=0) < len(setup_of(mapped).gradients)
        and given.get("rest")
        and not skips_none
    ):
        raise ConfigError(
            "tree_map_params: the weights that need no master, sum, average or 8-bit codes have None for one, as in a "
            "masked state. To map that beside another tree, pass is_leaf=lambda x: x is None, and have the function "
            "return None for None."
        )
    return fresh.with_masters(placeholder if count else mapped.copies, placeholder)._replace(setup=mapped.setup)


def _arguments() -> Mapping[str, Any]:
    """Those of the call of `tree_map_params` that is under way, if one is."""
    code = inspect.unwrap(optax.tree_utils.tree_map_params).__code__
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return frame.f_locals if frame else {}
