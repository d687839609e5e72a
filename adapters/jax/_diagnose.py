"""The passes of `diagnose`."""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from mpcore import _diagnosis
from mpcore._diagnosis import Diagnosis, Pass, host_generators
from mpcore._dtypes import Array
from mpcore._errors import ConfigError
from mpcore._policy import Policy, kept_paths
from mpcore.jax import _jaxprs
from mpcore.jax._autocast import value_and_grad
from mpcore.jax._fp8 import is_range
from mpcore.jax._layer_dtypes import follow_weights
from mpcore.jax._masters import master_of
from mpcore.jax._state import loss_scale, setup_of, unscale
from mpcore.jax._tensors import DTYPES, is_half
from mpcore.jax._trees import Tree, is_array, is_flax, is_traced, named


def diagnose(loss_fn: Callable[[Tree], Any], params: Tree, state: Any) -> Diagnosis:
    """Find which layer, if any, needs fp32. This changes nothing, not even an nnx model.

    Args:
        loss_fn: `loss_fn(params)` returns the unscaled loss of one batch. It runs as `value_and_grad` runs it, and
            in fp32.
        params: The weights, or an nnx or Equinox model.
        state: The state of a wrapped transformation, which has the policy and the loss scale.
    """
    policy, scale = setup_of(state).policy, loss_scale(state)
    if is_traced((params, scale)):
        raise ConfigError("diagnose needs the values of the gradients. Call it outside `jit`.")
    return _diagnosis.diagnose(_Passes(loss_fn, params, state), policy, float(scale))


class _Passes:
    def __init__(self, loss_fn: Callable[[Tree], Any], params: Tree, state: Any) -> None:
        self._loss_fn, self._params, self._state, self._setup = loss_fn, params, state, setup_of(state)
        self._leaves, self._kept = named(params), named(state.copies)
        self._weights = {
            name: x for name, x in self._leaves.items() if is_array(x) and jnp.issubdtype(x.dtype, jnp.floating)
        }

    def in_fp32(self, jitter: float = 0.0) -> Pass:
        values, noise = self._masters(self._weights), np.random.default_rng(0)
        for name, weight in self._weights.items():
            if jitter and weight.ndim > 1:
                factors = 1 + jitter * noise.uniform(-1, 1, weight.shape)
                values[name] = values.get(name, weight) * factors.astype(np.float32)
        return self._run(Policy("fp32"), 1.0, values)

    def mixed(self, policy: Policy, scale: float) -> Pass:
        added = policy.keep_fp32[len(self._setup.policy.keep_fp32) :]
        return self._run(policy, scale, self._masters(kept_paths(replace(policy, keep_fp32=added), self._weights)))

    def parts(self, path: str) -> Mapping[str, int]:
        prefix, sizes = path and f"{path}.", Counter[str]()
        below = {name.removeprefix(prefix): x for name, x in self._weights.items() if name.startswith(prefix)}
        for name, weight in below.items():
            sizes[prefix + name.partition(".")[0]] += weight.size
        is_layer = sum(weight.ndim > 1 for weight in below.values()) < 2 and not any("." in name for name in below)
        return {} if (path and is_layer) or is_array(self._params) else sizes

    def _masters(self, names: Iterable[str]) -> dict[str, Any]:
        halves = (name for name in names if is_half(self._weights[name]))
        return {name: master_of(self._weights[name], self._kept.get(name)) for name in halves}

    def _run(self, policy: Policy, scale: float, values: Mapping[str, Any]) -> Pass:
        """With `values` in the place of those leaves."""
        setup = replace(self._setup, policy=replace(policy, loss_scale=scale))
        state, names = self._state._replace(setup=setup.to_node()), list[str]()

        def differentiate() -> list[Any]:
            copies = _Copies()
            params = copies.of_tree(self._params, {**self._leaves, **values}.values())
            if any(is_half(self._leaves[name]) for name in values):
                follow_weights(params, DTYPES[policy.dtype])
            loss, gradients = value_and_grad(copies.of_function(self._loss_fn), state)(params)
            found = named(unscale(gradients, state))
            trained = [name for name in found if name in setup.gradients] or found
            names.extend(name for name in trained if name not in setup.unread and not is_range(name))
            return [loss, *map(found.get, names)]

        rewind = host_generators()
        try:
            program = jax.make_jaxpr(differentiate)()
        finally:
            rewind()
        loss, *gradients = _jaxprs.run(program, ())
        products = list(_products(program.eqns))
        share = sum(work for work, half in products if half) / max(sum(work for work, _ in products), 1)
        return Pass(float(loss), dict(zip(names, map(_flat, gradients), strict=True)), share)


class _Copies:
    """nnx's variables are updated in place, so each pass gets new ones. What they share stays shared."""

    def __init__(self) -> None:
        self._variables: dict[int, Any] = {}

    def of_tree(self, tree: Tree, leaves: Iterable[Any] | None = None) -> Tree:
        values = iter(jax.tree.leaves(tree) if leaves is None else leaves)

        def copied(node: Any) -> Any:
            new = jax.tree.map(lambda _: next(values), node)
            return self._variables.setdefault(id(node), new) if is_flax(node, "Variable") else new

        return jax.tree.map(copied, tree, is_leaf=lambda node: is_flax(node, "Variable"))

    def of_function(self, function: Any) -> Any:
        if inspect.ismethod(function):
            return MethodType(function.__func__, self.of_tree(function.__self__))
        if isinstance(function, partial):
            args, keywords = self.of_tree((function.args, function.keywords))
            return partial(self.of_function(function.func), *args, **keywords)
        return self.of_tree(function)


def _products(equations: Iterable[JaxprEqn], times: int = 1) -> Iterator[tuple[int, bool]]:
    """The arithmetic of each product of the forward pass, and whether it is in 16 bits."""
    for equation in (each for each in equations if not _jaxprs.is_backward(each)):
        name, options = equation.primitive.name, equation.params
        for body, _ in _jaxprs.bodies(equation):
            yield from _products(body.eqns, times * options.get("length", 1))
        if name in ("dot_general", "conv_general_dilated"):
            atoms: list[Any] = [*equation.invars, *equation.outvars]
            left, right, output = (atom.aval for atom in atoms)
            if name == "dot_general":
                terms = math.prod(left.shape[axis] for axis in options["dimension_numbers"][0][0])
            else:
                terms = right.size // right.shape[options["dimension_numbers"].rhs_spec[0]]
            yield times * terms * output.size, is_half(left) and is_half(right)


def _flat(gradient: Any) -> Array:
    values = np.ravel(gradient)
    return values.view(values.real.dtype)
