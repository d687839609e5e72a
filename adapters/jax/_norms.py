"""Norms that neither overflow nor vanish, without float64.

Squares need twice the exponents that fp32 has. So they are summed at three magnifications in one pass, and the sum
that stayed in range is used.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mpcore.jax._jaxprs import is_backward, traced_so_far
from mpcore.jax._tensors import wide_dtype, widen

_PLAIN, _MAGNIFIED, _SHRUNK = range(3)
_FACTORS = (1.0, 2.0**80, 2.0**-80)
_TOO_SMALL = 2.0**-50  # Below this sum, the squares that were flushed to zero may matter.
_SATURATED = 2.0**120  # With room for a mean over micro-batches.
_SMALL = 2**14  # Fewer elements are not worth the time that it takes to compile a faster sum.
_BLOCK = (32, 16)  # Few enough rows for LLVM to unroll, of a vector's width.
_SUMS_ALIKE = jax.__version_info__ >= (0, 10)  # Before, a CPU's first sum has other last bits beside the two others.


@jax.jit
def squares(x: Array) -> Array:
    """The three sums of the squares of `x`. Those of several arrays may be added."""
    # The barrier stops XLA from squaring first and scaling afterwards.
    sums: Array = _sums(x, lax.optimization_barrier(_FACTORS))
    return sums


def table(arrays: Sequence[Array]) -> Array:
    """`squares` of each array, in rows."""
    rows: Array = _table(arrays, _SUMS_ALIKE and any(map(is_backward, traced_so_far(arrays)[0])))
    return rows


@partial(jax.jit, static_argnums=1)
def _table(arrays: Sequence[Array], are_fresh: bool) -> Array:
    """Arrays that `are_fresh` come from a backward pass in the same program, and need not be stored as they are."""

    def on_a_cpu() -> Array:
        # A branch has its operands stored, which costs a large fresh array more than its two other sums do.
        large = [k for k, x in enumerate(arrays) if are_fresh and x.size >= _SMALL]
        others = sorted(set(range(len(arrays))).difference(large))
        rows = [_quick([arrays[k] for k in others]), _thorough([arrays[k] for k in large])]
        return jnp.concatenate(rows)[np.argsort(others + large)]

    if sum(x.size for x in arrays) < _SMALL:
        return _thorough(arrays)
    rows: Array = lax.platform_dependent(cpu=on_a_cpu, default=partial(_thorough, arrays))
    return rows


def _thorough(arrays: Sequence[Array]) -> Array:
    return jnp.stack([squares(x) for x in arrays]) if arrays else jnp.zeros((0, len(_FACTORS)), jnp.float32)


def _quick(arrays: Sequence[Array]) -> Array:
    """A CPU pays for each sum but branches for free, and the first sum is nearly always enough."""
    if not arrays:
        return _thorough(arrays)
    plain = jnp.stack([_sums(x, (1.0,)) for x in arrays])
    enough = (plain.sum() > 2.0**20 * _TOO_SMALL) & (plain.sum() < 2.0**80)  # With room for other devices' shares.
    rows: Array = lax.cond(enough, lambda: jnp.pad(plain, ((0, 0), (0, 2))), partial(_thorough, arrays))
    return rows


def are_finite(sums: Array) -> Array:
    """Whether every element was. No finite fp32 values can overflow the shrunk sum."""
    return jnp.isfinite(sums[..., _SHRUNK])


def with_saturation(sums: Array) -> Array:
    """`sums`, but infinite for the arrays that reach the end of fp32's range, where `nan_to_num` puts an overflow."""
    return jnp.where(sums[..., _SHRUNK, None] >= (_SATURATED * _FACTORS[_SHRUNK]) ** 2, jnp.inf, sums)


def in_range(sums: Array) -> tuple[Array, Array]:
    """The one to use of three sums, and the factor that its elements were multiplied by."""
    large, small = ~jnp.isfinite(sums[_PLAIN]), sums[_PLAIN] < _TOO_SMALL

    def chosen(options: Any) -> Array:
        return jnp.where(large, options[_SHRUNK], jnp.where(small, options[_MAGNIFIED], options[_PLAIN]))

    return chosen(sums), chosen(np.array(_FACTORS, np.float32))


def root(sums: Array) -> Array:
    total, factor = in_range(sums)
    return jnp.sqrt(total) / factor


def _terms(x: Array, factors: Sequence[Any]) -> list[Array]:
    wide = jnp.abs(x) if jnp.iscomplexobj(x) else widen(x)
    return [jnp.square((wide * factor).astype(jnp.float32)) for factor in factors]


@jax.jit
def _sums(x: Array, factors: Sequence[Any]) -> Array:
    def whole(x: Array) -> Array:
        return jnp.stack([term.sum() for term in _terms(x, factors)])

    def blocked(x: Array) -> Array:
        """For a CPU, XLA stores all that a lone reduction reads: an fp32 copy of `x`. It fuses a joint one."""
        half = x.size // (2 * _BLOCK[0] * _BLOCK[1]) * _BLOCK[0] * _BLOCK[1]
        if x.dtype == jnp.bfloat16:  # As bits, or XLA would convert it there and back for each slice.
            x = (x.view(jnp.uint16).astype(jnp.uint32) << 16).view(jnp.float32)
        *halves, tail = jnp.split(x.ravel(), [half, 2 * half])
        blocks = [part.reshape(-1, *_BLOCK).astype(wide_dtype(x)) for part in halves]  # A CPU needs no `widen`.
        terms = [term for block in blocks for term in _terms(block, factors)]
        columns = lax.reduce(terms, [np.float32(0)] * len(terms), partial(jax.tree.map, lax.add), [1])
        return jnp.stack([each.sum() for each in columns]).reshape(2, -1).sum(0) + whole(tail)

    if x.size < _SMALL or not jax.typeof(x).sharding.mesh.empty:  # Blocks would cut across shards.
        return whole(x)
    sums: Array = lax.platform_dependent(x, cpu=blocked, default=whole)
    return sums
