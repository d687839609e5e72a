"""The ranges of Flax's fp8 layers. They lie among the parameters, and their "gradient" is their next value."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

_COLLECTION = "_overwrite_with_gradient"


def is_range(name: str) -> bool:
    return _COLLECTION in name.split(".")


def measures_gradients(name: str) -> bool:
    """Such a range sees the loss scale. It is multiplied by that for the pass, so that what is kept is the true one."""
    return is_range(name) and "grad" in name.rpartition(".")[2]


def has_overflowed(old: Array, new: Array) -> Array:
    """An fp8 layer saturates, so only its range shows an infinity that reached it."""
    return jnp.isfinite(old).all() & ~jnp.isfinite(new).all()


def settled(found: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[str, Array]:
    """The gradients and ranges that were `found`, such that `update` skips the step exactly if the ranges are the old.

    A `TrainState` overwrites its ranges whatever becomes of the step, and shows none of them to `update`.
    """
    faults = [has_overflowed(weights[k], x) if is_range(k) else ~jnp.isfinite(x).all() for k, x in found.items()]
    is_spoiled = jnp.stack(faults).any()
    is_hidden = is_spoiled & ~jnp.array([x for k, x in zip(found, faults, strict=True) if not is_range(k)]).any()
    return {
        name: jnp.where(is_spoiled, weights[name], x) if is_range(name) else jnp.where(is_hidden, jnp.inf, x)
        for name, x in found.items()
    }
