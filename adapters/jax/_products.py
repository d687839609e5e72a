"""Rounding the operands of a program's products, and nothing else."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from mpcore._policy import Policy, kept_paths
from mpcore.jax import _jaxprs
from mpcore.jax._calls import Call
from mpcore.jax._jaxprs import Body, bodies, is_floating, scope_of
from mpcore.jax._tensors import DTYPES, is_half
from mpcore.jax._trees import Path, spellings, walk

SCOPE = "mpcore_autocast"  # What ran in it has been decided, and an outer `autocast` leaves it alone.
_PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")
_DEFAULT = {lax.Precision.DEFAULT}


class _Origin(IntEnum):
    """What a value comes from. That of a result is the highest of its operands'."""

    INTEGERS = 0  # And the program's own numbers.
    KEPT_WEIGHTS = 1
    ANY = 2
    KEPT_LAYER = 3  # A product or a look-up with kept weights, and no rounded product since.


class _Options(NamedTuple):
    dtype: Any
    kept_modules: frozenset[str]


def rounded(call: Call, policy: Policy) -> Body:
    """The call's program under the policy."""
    origins, modules = [_Origin.ANY] * len(call.inputs), set()
    if policy.keep_fp32:
        names = [spellings(path[1:]) | {".".join(path)} for path, x in walk(call.arguments) if _jaxprs.is_input(x)]
        modules = set(_modules(call.program.eqns, ()))
        kept = kept_paths(policy, modules.union(*names))
        origins, modules = [_Origin.KEPT_WEIGHTS if each & kept else _Origin.ANY for each in names], modules & kept
    if policy.dtype == "fp32":
        return call.program
    return _rounded(call.program, tuple(origins), (), _Options(jnp.dtype(DTYPES[policy.dtype]), frozenset(modules)))[0]


@_jaxprs.remembered
def _rounded(body: Body, origins: Sequence[_Origin], outer: Path, options: _Options) -> tuple[Body, list[_Origin]]:
    """The new body, and the origins of its outputs. `outer` is the scope that calls it."""
    jaxpr, equations = _jaxprs.opened(body), []
    known = dict.fromkeys(jaxpr.constvars, _Origin.ANY) | dict(zip(jaxpr.invars, origins, strict=True))

    def read(atoms: Sequence[Any]) -> list[_Origin]:
        found = zip(atoms, _jaxprs.facts_of(known, atoms), strict=True)
        return [origin if origin and is_floating(atom) else _Origin.INTEGERS for atom, origin in found]

    for equation in jaxpr.eqns:
        given, name = read(equation.invars), equation.primitive.name
        new, origin = [equation], max(given, default=_Origin.INTEGERS)
        results = None
        if name == "gather" and origin == _Origin.KEPT_WEIGHTS:
            origin = _Origin.KEPT_LAYER
        elif (name in _PRODUCTS or any(bodies(equation))) and SCOPE not in scope_of(equation):
            scope = (*outer, *_scopes(equation)) if options.kept_modules else ()
            if name not in _PRODUCTS:
                new[0], results = _call(equation, given, scope, options)
            elif _are_kept(given[:2]):
                origin = origin if origin == _Origin.KEPT_WEIGHTS else _Origin.KEPT_LAYER
            elif _module(scope) not in options.kept_modules and _may_round(equation):
                new = _jaxprs.computed_in(options.dtype, equation, (0, 1), preferred_element_type=options.dtype)
                origin = _Origin.ANY
        elif origin > _Origin.KEPT_WEIGHTS and _edits_kept_matrix(equation, given):
            origin = _Origin.KEPT_WEIGHTS
        equations += new
        known.update(zip(equation.outvars, results or [origin] * len(equation.outvars), strict=True))
    return _jaxprs.rebuilt(body, equations), read(jaxpr.outvars)


def _call(equation: JaxprEqn, given: list[_Origin], scope: Path, options: _Options) -> tuple[JaxprEqn, Any]:
    if equation.primitive.name in ("scan", "while"):  # A carry that starts from zeros does not stay so.
        given = [origin or _Origin.ANY for origin in given]
    edits = [_rounded(body, tuple(given[k] for k in places), scope, options) for body, places in bodies(equation)]
    new = _jaxprs.with_bodies(equation, [body for body, _ in edits])
    if _jaxprs.is_custom(equation) and new is not equation:
        if _Origin.KEPT_WEIGHTS in given:  # Nothing tells which values of its rules are those weights.
            return equation, [_Origin.KEPT_LAYER] * len(equation.outvars)

        def edit(rule: Body) -> Body:
            return _rounded(rule, (_Origin.ANY,) * len(_jaxprs.opened(rule).invars), scope, options)[0]

        new = _jaxprs.with_rules(new, edit)
    return new, edits[-1][1]


def _edits_kept_matrix(equation: JaxprEqn, given: Sequence[_Origin]) -> bool:
    """A mask, a gain or an adapter's term leaves a weight its shape. A bias or a gain takes that of the activations."""
    shapes = [getattr(x.aval, "shape", ()) for x in (*equation.outvars[:1], *equation.invars)]
    alike = {origin for origin, shape in zip(given, shapes[1:], strict=False) if shape == shapes[0]}
    return _Origin.KEPT_WEIGHTS in alike and _Origin.KEPT_LAYER not in alike and math.prod(shapes[0][:-1]) > 1


def _are_kept(operands: Sequence[_Origin]) -> bool:
    """A kept layer's own product, or one between such layers' results, as in attention."""
    return _Origin.KEPT_WEIGHTS in operands or all(origin == _Origin.KEPT_LAYER for origin in operands)


def _may_round(equation: JaxprEqn) -> bool:
    values: list[Any] = [*equation.invars[:2], *equation.outvars]
    operands = values[:2]
    if not all(is_floating(x) and x.aval.dtype.itemsize in (2, 4) for x in values):
        return False
    if all(is_half(x.aval) for x in operands) or set(jax.tree.leaves(equation.params["precision"])) - _DEFAULT:
        return False  # The user has chosen.
    if equation.primitive is not lax.dot_general_p:
        return True
    # An outer product has no sum to speed up. Rotary embeddings are made so, of positions that 16 bits cannot count.
    # A lone sum, such as a squared norm, is no faster either, and soon passes fp16's range.
    (axes, _), _ = equation.params["dimension_numbers"]
    return math.prod(operands[0].aval.shape[axis] for axis in axes) > 1 and bool(values[2].aval.shape)


def _scopes(equation: JaxprEqn) -> Iterator[str]:
    return filter(None, re.sub(r"\w+\(|\)", "", scope_of(equation)).split("/"))


def _module(scope: Path) -> str:
    """The path of a linen module. Each call is a scope: the model's class first, and a method as "module.method"."""
    names = [each.partition(".")[0] for each in scope]
    return ".".join(names[k] for k in range(1, len(scope)) if names[k] != names[k - 1] or names[k] == scope[k])


def _modules(equations: Iterable[JaxprEqn], outer: Path) -> Iterator[str]:
    for equation in equations:
        yield _module(scope := (*outer, *_scopes(equation)))
        for body, _ in bodies(equation):
            yield from _modules(body.eqns, scope)
