"""A call of any function on any arguments, as a program of arrays. nnx's objects are split for it, and then updated."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax

from mpcore._errors import ConfigError
from mpcore.jax._jaxprs import trace
from mpcore.jax._statistics import kept_usable
from mpcore.jax._tensors import is_half
from mpcore.jax._trees import Tree, is_array, is_flax


class Call:
    """Making one traces the function, and changes nothing.

    Attributes:
        arguments: The positional ones, then the keywords' values, what the function holds, and the function itself,
            which may be a model. Each nnx object stands there as its state.
        program: The function of the `inputs`, which are the floating arrays of the `arguments`.
    """

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        function, held, keywords = _opened(function)
        keywords, count = {**keywords, **kwargs}, len(args)
        self._models = models = _Models((*args, *keywords.values(), *held, function))

        def pure(arguments: Tree) -> tuple[Any, Any]:
            (*values, function), changes = models.copied(arguments)
            named = dict(zip(keywords, values[count:], strict=False))
            return function(*values[count + len(named) :], *values[:count], **named), changes()

        self.arguments = models.states
        try:
            self.program, self.inputs, self._structure = trace(pure, self.arguments)
        except Exception as error:
            if is_flax(error, "TraceContextError"):
                raise ConfigError(
                    "The function changes an nnx variable, such as a batch statistic, of a model that it only closes "
                    "over. Pass the model as an argument, as in autocast(lambda model, x: model(x), ...)(model, x)."
                ) from error
            if "float16" in str(error) and any(is_array(x) and is_half(x) for x in jax.tree.leaves(self.arguments)):
                error.add_note(
                    "mpcore: this function was given 16-bit arrays. If it needs a weight in fp32, name that in "
                    "Policy(keep_fp32=...) for `cast`, or leave all weights in fp32."
                )
            raise

    def result(self, outputs: Sequence[Any]) -> Any:
        """What the function returns, of the program's `outputs`."""
        return self._structure(outputs)[0]

    def finish(self, outputs: Sequence[Any]) -> Any:
        """The `result`, after the arguments have been changed as the function changed them."""
        result, changes = self._structure(kept_usable(self.program, self.arguments, outputs, self._structure))
        self._models.update(changes)
        return result


def _opened(function: Callable[..., Any]) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """A method and a partial function hold arguments, among which the model often is."""
    if inspect.ismethod(function):
        return function.__func__, (function.__self__,), {}
    if isinstance(function, partial):
        inner, args, keywords = _opened(function.func)
        return inner, (*args, *function.args), keywords | function.keywords
    return function, (), {}


def _is_nnx(node: object) -> bool:
    return is_flax(node, "Variable", "Pytree", "Object")


class _Models:
    """The nnx objects of a tree. They are split together, so that what they share stays one."""

    def __init__(self, tree: Tree) -> None:
        self._structure: Any
        leaves, self._structure = jax.tree.flatten(tree, is_leaf=_is_nnx)
        self._objects = {index: leaf for index, leaf in enumerate(leaves) if _is_nnx(leaf)}
        self._switched: set[tuple[Any, str, Any]] = set()
        self.states = tree
        if self._objects:
            from flax import nnx

            self._graph, state = nnx.split(self._objects)
            states = [state.get(index) if index in self._objects else leaf for index, leaf in enumerate(leaves)]
            self.states = jax.tree.unflatten(self._structure, states)

    def copied(self, states: Tree) -> tuple[Tree, Callable[[], Any]]:
        """The tree with new objects of those `states`, and a function for what has changed in them since."""
        if not self._objects:
            return states, lambda: None
        from flax import nnx

        leaves = self._structure.flatten_up_to(states)
        objects = nnx.merge(self._graph, nnx.State({k: leaves[k] for k in self._objects if leaves[k] is not None}))
        before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(nnx.state(objects))}
        settings = _settings(objects)

        def has_changed(path: Any, variable: Any) -> bool:
            return list(map(id, jax.tree.leaves(variable))) != list(map(id, before.get(path, ())))

        def changes() -> Any:
            self._switched = _settings(objects) - settings
            return nnx.filter_state(nnx.state(objects), has_changed)

        return jax.tree.unflatten(self._structure, [objects.get(k, leaf) for k, leaf in enumerate(leaves)]), changes

    def update(self, changes: Any) -> None:
        if changes or self._switched:
            from flax import nnx

            nnx.update(self._objects, changes)
            nodes = dict(nnx.iter_graph(self._objects)) if self._switched else {}
            for path, key, value in self._switched:
                if path in nodes:
                    setattr(nodes[path], key, value)


def _settings(objects: Any) -> set[tuple[Any, str, Any]]:
    """The plain attributes of every module, such as those that `eval` sets."""
    from flax import nnx

    modules = [(path, vars(node)) for path, node in nnx.iter_graph(objects) if isinstance(node, nnx.Module)]
    return {(path, k, x) for path, each in modules for k, x in each.items() if isinstance(x, int | float | str | None)}
