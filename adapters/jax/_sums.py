"""The sums that make up the gradient of a 16-bit value. JAX gives them that value's dtype, where they soon stick.

They come of each use that repeats it: a look-up, a broadcast, a loop, or many readers.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from mpcore._errors import ConfigError, listing
from mpcore.jax import _jaxprs
from mpcore.jax._jaxprs import Atom, Body, conversion, retyped
from mpcore.jax._state import GRADIENTS
from mpcore.jax._tensors import is_half
from mpcore.jax._trees import is_array, is_traced
from mpcore.jax._watch import unwatched

_FEW = 16  # So many terms cost no more digits than the products do.
_BROADCASTING = ("broadcast_in_dim", "add", "sub", "mul", "div", "max", "min")
# A look-up, and the factorisations, which have no kernels in 16 bits.
_WIDE = ("gather", "lu", "cholesky", "qr", "eigh", "svd", "triangular_solve")
_PRODUCTS = ("dot_general", "conv_general_dilated")
# XLA sums an axis in fp32 on other devices. On a CPU it sums blocks of this edge in the values' own dtype.
_CPU_BLOCK, _CPU_LIMIT = 32, 512


def widened(body: Body) -> Body:
    """The same values, with each repeated use made of an fp32 copy. So its gradient is summed in fp32."""
    readers = Counter(atom for equation in body.eqns for atom in equation.invars if _is_narrow(atom))
    copies: dict[Atom, Var] = {}
    equations = []
    for equation in body.eqns:
        inputs = list(equation.invars)
        for position, atom in enumerate(equation.invars):
            if _is_narrow(atom) and readers[atom] > _FEW:
                if atom not in copies:
                    copies[atom] = retyped(atom, jnp.float32)
                    equations.append(conversion(atom, copies[atom], equation))
                inputs[position] = Var(atom.aval)
                equations.append(conversion(copies[atom], inputs[position], equation))
                equation = equation.replace(list(inputs))
        equations += _equations(equation)
    return _jaxprs.rebuilt(body, equations)


def _equations(equation: JaxprEqn) -> list[JaxprEqn]:
    name = equation.primitive.name
    narrow = [position for position, atom in enumerate(equation.invars) if _is_narrow(atom)]
    if narrow and (name in _WIDE or (name in _BROADCASTING and _repeats(equation, narrow))):
        operands = [k for k, atom in enumerate(equation.invars) if _jaxprs.is_floating(atom)]
        return _jaxprs.computed_in(jnp.float32, equation, operands)
    constants = tuple(k for k in narrow if name == "scan" and k < equation.params["num_consts"])
    if constants and equation.params["jaxpr"].eqns:
        inputs = [retyped(x, jnp.float32) if k in constants else x for k, x in enumerate(equation.invars)]
        body, _ = _rounding_inside(equation.params["jaxpr"], constants)
        conversions = [conversion(equation.invars[k], inputs[k], equation) for k in constants]
        return [*conversions, equation.replace(inputs, params=equation.params | {"jaxpr": body})]
    return [unwatched(equation)]  # A `cast` has nothing left to refuse.


@_jaxprs.remembered
def _rounding_inside(body: Body, positions: Sequence[int]) -> tuple[Body, None]:
    """A body that takes those inputs in fp32."""
    old = _jaxprs.opened(body).invars
    new = [retyped(x, jnp.float32) if k in positions else x for k, x in enumerate(old)]
    conversions = [conversion(new[k], old[k], body.eqns[0]) for k in positions]
    return _jaxprs.rebuilt(body, [*conversions, *body.eqns], invars=new), None


def _is_narrow(atom: Atom) -> bool:
    return isinstance(atom, Var) and hasattr(atom.aval, "dtype") and is_half(atom.aval)


def _repeats(equation: JaxprEqn, positions: Sequence[int]) -> bool:
    sizes = [math.prod(_shape(atom)) for atom in (equation.outvars[0], *(equation.invars[k] for k in positions))]
    return bool(sizes[0] > _FEW * min(sizes[1:]))


def _shape(atom: Atom) -> tuple[int, ...]:
    return tuple(atom.aval.shape)


def refuse_16_bit_sums(names: Sequence[str]) -> None:
    if names:
        raise ConfigError(
            f"The gradients of {listing(names)} would be summed in 16 bits, over repeated rows or steps, and lose most "
            "of their terms. In place of the line with `grad`, `scale` and any `cast`, write: "
            "loss, grads = mp.value_and_grad(loss_fn, state)(params, batch)"
        )


def summed_in_16_bits(gradients: Sequence[Any]) -> list[bool]:
    """For each gradient, whether the program that `jit` is recording shows it to be a long sum in 16 bits."""
    equations, atoms = _jaxprs.traced_so_far([x if x is not None and is_half(x) else None for x in gradients])
    readers = Counter(x for each in _jaxprs.all_equations(equations) for x in each.invars if _is_narrow(x))
    distinct = {x: 0 for x, value in _jaxprs.constants_so_far(gradients).items() if _is_distinct(value)}
    terms = _jaxprs.facts_of(_jaxprs.follow(equations, distinct, partial(_terms, readers)), atoms)
    return [(count or 1) > _FEW for count in terms]


def _terms(readers: Mapping[Atom, int], equation: JaxprEqn, given: list[Any]) -> list[Any]:
    """How many terms may have been added, one after another and in 16 bits, to make an element of each output.

    A sum that is also read on its way is the gradient of a residual stream, and no weight's. Integers that are known to
    differ from each other have the count 0.
    """
    name, options = equation.primitive.name, equation.params
    counts = [n or 1 if _is_narrow(x) and readers[x] == 1 else 1 for x, n in zip(equation.invars, given, strict=True)]
    if GRADIENTS in _jaxprs.scope_of(equation):  # `value_and_grad` has widened its sums.
        return [1] * len(equation.outvars)
    if (inside := _jaxprs.follow_inside(equation, given, partial(_terms, readers))) is not None:
        carries = (
            options["jaxpr"].jaxpr.invars[options["num_consts"] :][: options["num_carry"]] if name == "scan" else []
        )
        sums = [k for k, carry in enumerate(carries) if readers.get(carry) == 1 and (inside[k] or 1) > 1]
        return [n * options["length"] if k in sums else n for k, n in enumerate(inside)]
    if name in _PRODUCTS or not any(map(_is_narrow, equation.outvars)):
        count = int(not _are_distinct(equation, given))
    elif name == "add_any":
        count = sum(counts)
    elif name == "scatter-add":
        is_once = options["unique_indices"] or given[1] == 0
        count = counts[0] + (1 if is_once else math.prod(_shape(equation.invars[1])[:-1]))
    elif name == "reduce_sum":
        terms: Any = equation.invars[0].aval
        block = math.prod(min(terms.shape[axis], _CPU_BLOCK) for axis in options["axes"])
        is_coarse = terms.dtype == jnp.bfloat16 and jax.default_backend() == "cpu"
        count = counts[0] if block == 1 else block if is_coarse and block > _CPU_LIMIT else 1
    else:
        count = max(counts, default=1)
    return [count] * len(equation.outvars)


def _is_distinct(value: Any) -> bool:
    return (
        is_array(value)
        and not is_traced(value)
        and value.dtype in (np.int32, np.int64)
        and len(np.unique(value)) == value.size
    )


def _are_distinct(equation: JaxprEqn, given: Sequence[Any]) -> bool:
    """Whether it gives a range, such as the positions of a sequence, in the forms that a look-up takes it through."""
    name, shapes = (
        equation.primitive.name,
        [getattr(x.aval, "shape", ()) for x in (*equation.outvars, *equation.invars)],
    )
    if name == "iota":
        return bool(math.prod(shapes[0]) == shapes[0][equation.params["dimension"]])
    if name not in ("add", "lt", "select_n", "reshape", "broadcast_in_dim", "convert_element_type") or 0 not in given:
        return False
    pairs = zip(shapes[1:], given, strict=True)
    return all(not shape or (n == 0 and math.prod(shape) == math.prod(shapes[0])) for shape, n in pairs)
