"""Sparing the transposition of each weight's gradient.

JAX computes it as [out, in] and transposes that. On a CPU, each pass of the update would then read it across its rows.
"""

from collections import Counter
from itertools import chain
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Var

from mpcore.jax._jaxprs import Atom, Body, opened, rebuilt


def untransposed(body: Body) -> Body:
    """The same values, with a product's operands swapped where its result is only transposed."""
    reads = chain(opened(body).outvars, *(equation.invars for equation in body.eqns))
    readers = Counter(atom for atom in reads if isinstance(atom, Var))
    equations = dict(enumerate(body.eqns))
    products: dict[Atom, int] = {}
    for index, equation in enumerate(body.eqns):
        if equation.primitive is lax.dot_general_p and readers[equation.outvars[0]] == 1:
            products[equation.outvars[0]] = index
        elif equation.primitive is lax.transpose_p and isinstance(equation.invars[0], Var):
            place = products.get(equation.invars[0])
            if place is not None and (new := _swapped(equations[place], equation)):
                equations[place] = new
                del equations[index]
    return rebuilt(body, list(equations.values()))


def _swapped(product: JaxprEqn, transposition: JaxprEqn) -> JaxprEqn | None:
    left: Any = product.invars[0].aval
    result: Any = product.outvars[0].aval
    summed, batch = product.params["dimension_numbers"]
    kept = left.ndim - len(summed[0])
    is_plain = not batch[0] and product.params["precision"] is None and result.sharding.mesh.empty
    if not is_plain or transposition.params["permutation"] != (*range(kept, result.ndim), *range(kept)):
        return None
    options = product.params | {"dimension_numbers": (summed[::-1], batch)}
    new: JaxprEqn = product.replace(product.invars[::-1], transposition.outvars, params=options)
    return new
