"""What each master policy keeps beside a 16-bit weight: an fp32 copy, an int16 remainder, or nothing."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from mpcore import _rounding
from mpcore._dtypes import precision_name
from mpcore._policy import Policy, master_for
from mpcore.jax._codes import positions
from mpcore.jax._tensors import is_half, wide_dtype, widen

_TURNS = 32  # So many groups of weights share the room for their new masters.


def master_kind(policy: Policy, weight: Any) -> str | None:
    """One of "copy", "split" and "stochastic", or None for a weight that is its own master. Only bf16 can be split."""
    return master_for(policy.master, precision_name(weight.dtype)) if is_half(weight) else None


def master_of(weight: Any, kept: Any) -> Array:
    """The value that the next step starts from."""
    weight = jnp.asarray(weight)
    if kept is None:
        return widen(weight) if is_half(weight) else jnp.asarray(weight, wide_dtype(weight))
    if kept.dtype == jnp.int16:
        wide = (weight.view(jnp.uint16).astype(jnp.uint32) << 16).view(jnp.float32)  # XLA may drop a conversion.
        joined: Array = _rounding.join(wide, jnp.asarray(kept, jnp.int32), jnp)
        return joined
    return _settled(jnp.asarray(kept), weight)


def _settled(copy: Array, weight: Array) -> Array:
    """The copy, except where the weight is no longer its rounding: there the weight wins.

    The signs of zeros do not count, because adding an update to a weight cannot give -0.0.
    """
    rounded, held = (lax.bitcast_convert_type(x, jnp.uint16) for x in (copy.astype(weight.dtype), weight))
    return jnp.where((rounded == held) | ((rounded | held) << 1 == 0), copy, weight.astype(copy.dtype))


def parts(kind: str | None, master: Any, xp: Any = jnp) -> tuple[Any, Any]:
    """An fp32 value whose nearest 16-bit one is the weight of this `master`, and what is kept beside that weight."""
    if kind == "split":
        return _rounding.split_weight(master, xp), _rounding.split_remainder(master, xp).astype(xp.int16)
    return master, master if kind == "copy" else None


def stored_in_turn(masters: list[Array], applies: Array) -> list[Array]:
    """The new `masters` of split weights, in the form that needs least memory. They are junk on a skip.

    A weight and its remainder each depend on both. A GPU writes the two at once. On a CPU, XLA writes one array a
    pass, so it would copy all of both first. There each master is stored instead, and only a few are at a time.
    """

    def on_a_cpu(masters: list[Array], one: Array) -> list[Array]:
        stored, share, waiting = [], sum(x.size for x in masters) // _TURNS, 0
        for master in masters:
            # XLA does not repeat a division, so it stores the result. The choice ends the sum as a copy's does, and
            # so has the compiler round it alike.
            stored.append(jnp.where(one > 0, master, 0) / jnp.where(master > 0, one, 1))
            waiting += master.size
            if waiting > share and jax.typeof(master).sharding.mesh.empty:  # The next ones wait, and reuse the room.
                one, waiting = jnp.where(stored[-1][(0,) * master.ndim] > 0, one, 1), 0
        return stored

    stored: list[Array] = lax.platform_dependent(masters, jnp.float32(applies), cpu=on_a_cpu, default=lambda x, _: x)
    return stored


def dithered(value: Array, dtype: Any, name: str, step: Array, start: Array) -> Array:
    """`value` rounded at random to `dtype`, but still in fp32. `start` is the position of its first element."""
    key = _rounding.step_key(jnp.int32(_rounding.name_key(name)), step)
    precision = "fp16" if dtype == jnp.float16 else "bf16"
    result: Array = _rounding.dither(value, key, positions(value.shape, start), precision, jnp)
    return result
