"""Reading and editing JAX's programs. An edit keeps the type of every value, so it fits wherever the program stood."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial, wraps
from itertools import compress
from typing import Any, TypeAlias, TypeVar, cast
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

from mpcore.jax._tensors import is_inexact
from mpcore.jax._trees import Tree, is_array

Body: TypeAlias = Jaxpr | ClosedJaxpr
Atom: TypeAlias = Any  # A variable or a literal.
Facts: TypeAlias = dict[Var, Any]  # What is known of some variables.
Rule: TypeAlias = Callable[[JaxprEqn, list[Any]], list[Any]]  # From the facts of an equation's inputs to its outputs'.
_Edit = TypeVar("_Edit", bound=Callable[..., tuple[Any, Any]])

# The primitives that only call other programs, with the options that hold those. Kernels and solvers stay as written.
_CALLS = {
    **dict.fromkeys(["jit", "pjit", "scan", "checkpoint", "remat2", "shard_map", "xla_metadata_call"], ("jaxpr",)),
    **dict.fromkeys(["closed_call", "xla_pmap", "custom_jvp_call", "custom_vjp_call"], ("call_jaxpr",)),
    "cond": ("branches",),
    "while": ("cond_jaxpr", "body_jaxpr"),
}


def is_input(leaf: object) -> bool:
    return is_array(leaf) and is_inexact(leaf)


def trace(function: Callable[[Tree], Tree], tree: Tree) -> tuple[ClosedJaxpr, list[Any], Callable[[Any], Tree]]:
    """The program of `function(tree)`, its inputs, and what makes the result of its outputs.

    The inputs are the floating and complex arrays. Any other leaf goes in as it is, and Python's values come out so.
    """
    leaves, structure = jax.tree.flatten(tree)
    places, results = list(map(is_input, leaves)), []

    def flat(*inputs: Any) -> list[Any]:
        found, shape = jax.tree.flatten(function(_joined(structure, leaves, places, inputs)))
        are_arrays = [isinstance(x, jax.Array) for x in found]
        results.append(
            (shape, [None if is_out else x for x, is_out in zip(found, are_arrays, strict=True)], are_arrays)
        )
        return list(compress(found, are_arrays))

    inputs = list(compress(leaves, places))
    return jax.make_jaxpr(flat)(*inputs), inputs, partial(_joined, *results.pop())


def _joined(structure: Any, leaves: Sequence[Any], places: Sequence[bool], values: Iterable[Any]) -> Tree:
    new = iter(values)
    return jax.tree.unflatten(structure, [next(new) if is_new else x for x, is_new in zip(leaves, places, strict=True)])


def run(body: Body, inputs: Iterable[Any]) -> list[Any]:
    return list(jaxpr_as_fun(body)(*inputs))


def opened(body: Body) -> Jaxpr:
    return body.jaxpr if isinstance(body, ClosedJaxpr) else body


def scope_of(equation: JaxprEqn) -> str:
    """Its named scopes and transformations within its own program, as in "transpose(jvp(Net))/Dense_0"."""
    return str(equation.source_info.name_stack)


def is_backward(equation: JaxprEqn) -> bool:
    return "transpose(" in scope_of(equation)


def is_floating(atom: Atom) -> bool:
    return hasattr(atom.aval, "dtype") and bool(jnp.issubdtype(atom.aval.dtype, jnp.floating))


def is_custom(equation: JaxprEqn) -> bool:
    return equation.primitive.name in ("custom_jvp_call", "custom_vjp_call")


def bodies(equation: JaxprEqn) -> Iterator[tuple[Body, list[int]]]:
    """The programs that it calls, each with the positions of the inputs that it gets. The last gives the outputs."""
    options, positions = equation.params, list(range(len(equation.invars)))
    for key in _CALLS.get(equation.primitive.name, ()):
        for body in options[key] if key == "branches" else [options[key]]:
            if key == "cond_jaxpr":
                yield body, positions[: options["cond_nconsts"]] + positions[-len(equation.outvars) :]
            else:
                yield body, positions[len(positions) - len(opened(body).invars) :]


def with_bodies(equation: JaxprEqn, new: Sequence[Body]) -> JaxprEqn:
    if all(body is old for body, (old, _) in zip(new, bodies(equation), strict=True)):
        return equation
    keys = _CALLS[equation.primitive.name]
    options = {"branches": tuple(new)} if keys == ("branches",) else dict(zip(keys, new, strict=True))
    return with_options(equation, **options)


def with_options(equation: JaxprEqn, **options: Any) -> JaxprEqn:
    new: JaxprEqn = equation.replace(params=equation.params | options)
    return new


def all_equations(equations: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    for equation in equations:
        yield equation
        for body, _ in bodies(equation):
            yield from all_equations(body.eqns)


def facts_of(facts: Facts, atoms: Iterable[Atom]) -> list[Any]:
    return [None if isinstance(atom, Literal) else facts.get(atom) for atom in atoms]


def follow(equations: Iterable[JaxprEqn], facts: Facts, rule: Rule) -> Facts:
    """`facts`, and all that `rule` makes of them along the `equations`."""
    for equation in equations:
        for variable, fact in zip(equation.outvars, rule(equation, facts_of(facts, equation.invars)), strict=True):
            facts.setdefault(variable, fact)
    return facts


def ancestors(equations: Sequence[JaxprEqn], atoms: Iterable[Atom]) -> set[Var]:
    """The variables among `atoms`, and all that they are made of."""
    found = {atom for atom in atoms if isinstance(atom, Var)}
    for equation in reversed(equations):
        if not found.isdisjoint(equation.outvars):
            found.update(atom for atom in equation.invars if isinstance(atom, Var))
    return found


def follow_inside(equation: JaxprEqn, given: Sequence[Any], rule: Rule) -> list[Any] | None:
    """The facts of the outputs of a call, or None for any other equation."""
    return next((follow_into(*each, given, rule) for each in list(bodies(equation))[-1:]), None)


def follow_into(body: Body, positions: Sequence[int], given: Sequence[Any], rule: Rule) -> list[Any]:
    jaxpr = opened(body)
    facts = {variable: given[position] for variable, position in zip(jaxpr.invars, positions, strict=True)}
    return facts_of(follow(jaxpr.eqns, facts, rule), jaxpr.outvars)


def traced_so_far(values: Sequence[Any]) -> tuple[list[JaxprEqn], list[Atom]]:
    """The program that `jit` is recording, and in it each of the `values`, or None for one that is no part of it.

    JAX has no public way to this. It serves only to refuse what is surely wrong, and so may come to nothing.
    """
    frames = [getattr(getattr(x, "_trace", None), "frame", None) for x in values]
    frame = next((each for each in frames if hasattr(each, "get_eqns")), None)
    if frame is None:
        return [], [None] * len(values)
    return frame.get_eqns(), [x.val if each is frame else None for x, each in zip(values, frames, strict=True)]


def constants_so_far(values: Sequence[Any]) -> dict[Var, Any]:
    """What the program of `traced_so_far` has closed over."""
    frames: Iterable[Any] = (getattr(getattr(x, "_trace", None), "frame", None) for x in values)
    return next((each.constvar_to_val for each in frames if hasattr(each, "constvar_to_val")), {})


def rebuilt(body: Body, equations: Sequence[JaxprEqn], **changes: Any) -> Body:
    """`body` itself if nothing is new, so that what JAX has compiled for it serves."""
    if len(equations) == len(body.eqns) and all(a is b for a, b in zip(equations, body.eqns, strict=True)):
        return body
    jaxpr: Jaxpr = opened(body).replace(eqns=list(equations), **changes)
    return ClosedJaxpr(jaxpr, body.consts) if isinstance(body, ClosedJaxpr) else jaxpr


def remembered(edit: _Edit) -> _Edit:
    """For an `edit` that gives a new body and more. JAX compiles again for a body that is merely equal."""
    results: WeakKeyDictionary[Body, dict[Hashable, Any]] = WeakKeyDictionary()

    @wraps(edit)
    def remembering(body: Body, *options: Hashable) -> tuple[Body, Any]:
        known = results.setdefault(body, {})
        if options not in known:
            new, more = edit(body, *options)
            known[options] = None if new is body else new, more  # A result must not keep its key alive.
        return known[options][0] or body, known[options][1]

    return cast(_Edit, remembering)


def everywhere(body: Body, edit: Callable[[Body], Body]) -> Body:
    """`edit` applied to the body, and to all that it calls."""
    return _everywhere(body, edit)[0]


@remembered
def _everywhere(body: Body, edit: Callable[[Body], Body]) -> tuple[Body, None]:
    equations = []
    for equation in body.eqns:
        new = with_bodies(equation, [everywhere(inner, edit) for inner, _ in bodies(equation)])
        is_edited = is_custom(equation) and new is not equation
        equations.append(with_rules(new, partial(everywhere, edit=edit)) if is_edited else new)
    return edit(rebuilt(body, equations)), None


def retyped(atom: Atom, dtype: Any) -> Var:
    return Var(atom.aval.update(dtype=jnp.dtype(dtype), weak_type=False))


def conversion(source: Atom, target: Atom, beside: JaxprEqn) -> JaxprEqn:
    aval = target.aval
    options = {"new_dtype": aval.dtype, "weak_type": aval.weak_type, "sharding": None}
    new: JaxprEqn = beside.replace([source], [target], lax.convert_element_type_p, options, effects=frozenset())
    return new


def computed_in(dtype: Any, equation: JaxprEqn, operands: Iterable[int], **options: Any) -> list[JaxprEqn]:
    """The `equation` on those `operands` in `dtype`, with its floating results converted back."""
    inputs: list[Atom] = list(equation.invars)
    before = []
    for position in operands:
        if (source := inputs[position]).aval.dtype != dtype:
            inputs[position] = retyped(source, dtype)
            before.append(conversion(source, inputs[position], equation))
    results = {x: retyped(x, dtype) for x in equation.outvars if is_floating(x)}
    changed = equation.replace(inputs, [results.get(x, x) for x in equation.outvars], params=equation.params | options)
    return [*before, changed, *(conversion(result, output, equation) for output, result in results.items())]


def with_rules(equation: JaxprEqn, edit: Callable[[Body], Body]) -> JaxprEqn:
    """A call with a custom derivative, whose rules are given to `edit` when JAX comes to trace them."""

    def thunk(rule: Any, *zeros: bool) -> tuple[Any, ...]:
        jaxpr, *rest = rule.call_wrapped(*zeros)
        return edit(jaxpr), *rest

    def backward(rule: Any, *values: Any) -> Any:
        closed, inputs, structure = trace(lambda values: rule.call_wrapped(*values), values)
        return structure(run(edit(closed), inputs))

    wrappers = {"jvp_jaxpr_fun": thunk, "fwd_jaxpr_thunk": thunk, "bwd": backward}
    for key in wrappers.keys() & equation.params.keys():
        equation = with_rule(equation, key, wrappers[key])
    return equation


def with_rule(equation: JaxprEqn, key: str, wrapper: Callable[..., Any]) -> JaxprEqn:
    """`wrapper` gets the rule of that name, and then its arguments."""
    rule = equation.params[key]
    wrapped = linear_util.wrap_init(lambda *values: wrapper(rule, *values), debug_info=rule.debug_info)
    return with_options(equation, **{key: wrapped})
