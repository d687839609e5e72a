"""The leaves of pytrees, by name."""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from mpcore._errors import ConfigError, listing, show

Tree: TypeAlias = Any
Path: TypeAlias = tuple[str, ...]
Shape: TypeAlias = tuple[int, ...]


def is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def is_key(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jax.dtypes.prng_key))


def is_traced(tree: Tree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_from(library: str, node: object, *classes: str) -> bool:
    """A library's classes are recognised by name, since only its users have it installed."""
    kind: Any = type(node)
    return not _names_in(library, kind).isdisjoint(classes)


@lru_cache(maxsize=1024)
def _names_in(library: str, kind: Any) -> set[str]:
    return {cls.__name__ for cls in kind.__mro__ if cls.__module__.startswith(f"{library}.")}


def is_flax(node: object, *classes: str) -> bool:
    return is_from("flax", node, *classes)


def _is_box(node: object) -> bool:
    """Flax wraps arrays to attach metadata."""
    return is_flax(node, "Variable", "AxisMetadata")


def spelled(keys: Iterable[Any]) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def walk(tree: Tree) -> Iterator[tuple[Path, Any]]:
    """Every leaf with its path, in JAX's order. A box adds nothing to the path of its content."""
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=_is_box):
        content = jax.tree.leaves_with_path(node) if _is_box(node) else [((), node)]
        for inner, leaf in content:
            yield spelled(keys if len(content) == 1 else (*keys, *inner)), leaf


def paths(tree: Tree) -> dict[str, Path]:
    """The name and the path of every leaf. The collection that Flax puts around a model is no part of a name."""
    start = int(isinstance(tree, Mapping) and list(tree) == ["params"])
    found: dict[str, Path] = {}
    for path, _ in walk(tree):
        if (name := ".".join(path[start:]) or "params") in found:
            raise ConfigError(f"The leaves at {found[name]} and {path} have one name, {show(name)}. Rename a key.")
        found[name] = path
    return found


def spellings(path: Path) -> set[str]:
    """The names that a glob may give a leaf. It is written for the bare model, without Flax's collections."""
    inner = spellings(path[1:]) if path[:1] in (("params",), ("batch_stats",)) else set()
    return inner | {".".join(path)} if path else inner


def named(tree: Tree) -> dict[str, Any]:
    return dict(zip(paths(tree), jax.tree.leaves(tree), strict=True))


def arrays(tree: Tree) -> dict[str, Any]:
    """The leaves that are arrays. JAX takes Python's numbers for such, but in an Equinox module they are settings."""
    leaves = named(tree)
    if is_plain(tree):
        leaves |= {name: jnp.asarray(leaf) for name, leaf in leaves.items() if type(leaf) is float}
        leaves |= {name: np.asarray(leaf) for name, leaf in leaves.items() if type(leaf) in (int, bool)}
    return {name: leaf for name, leaf in leaves.items() if is_array(leaf)}


def is_plain(tree: Tree) -> bool:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: not isinstance(node, dict | list | tuple))
    return jax.tree_util.all_leaves([node for node in nodes if node is not None])


def filled(template: Tree, values: Mapping[str, Any]) -> Tree:
    """`template` with `values` for its leaves, and None for those that are not named."""
    return jax.tree.unflatten(jax.tree.structure(template), map(values.get, paths(template)))


def replaced(tree: Tree, values: Mapping[str, Any]) -> Tree:
    """A new tree with `values` for the leaves that they name."""
    if is_flax(tree, "Pytree", "Object"):  # As a tree, an nnx model would lose its ties.
        from flax import nnx

        graph, state = nnx.split(tree)
        return nnx.merge(graph, replaced(state, values))
    return filled(tree, named(tree) | dict(values))


def check_shapes(argument: str, found: Mapping[str, Any], shapes: Mapping[str, Shape | None], source: str) -> None:
    """Refuse leaves whose names or shapes are not those that `source` has."""
    if found.keys() != shapes.keys():
        raise ConfigError(
            f"{argument}: expected the leaves of {source}. Missing: {listing(k for k in shapes if k not in found)}. "
            f"Unexpected: {listing(k for k in found if k not in shapes)}. Use one tree and one transformation "
            "for `init` and `update`."
        )
    for name, shape in shapes.items():
        if shape is not None and np.shape(found[name]) != shape:
            raise ConfigError(
                f"{argument}: {show(name)}: expected shape {shape}, as in {source}, found {np.shape(found[name])}."
            )
