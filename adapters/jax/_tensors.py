"""Arrays: their precision, and their way into and out of a checkpoint."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mpcore._errors import CheckpointError
from mpcore.checkpoint.tensor import CARRIERS, NUMPY_DTYPES, Stored
from mpcore.jax._ranks import to_host
from mpcore.jax._shards import sharding_of, spread
from mpcore.jax._trees import is_key

DTYPES = {"fp16": jnp.float16, "bf16": jnp.bfloat16, "fp32": jnp.float32}

_TAGGED = {tag: np.dtype(code) for tag, code in NUMPY_DTYPES.items()} | {
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
}
_TAGS = {dtype: tag for tag, dtype in _TAGGED.items()}


def is_half(x: Any) -> bool:
    return x.dtype in (jnp.float16, jnp.bfloat16)


def is_inexact(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def wide_dtype(x: Any) -> Any:
    """fp32, unless `x` is wider still."""
    return jnp.result_type(x) if is_inexact(x) and x.dtype.itemsize >= 4 else jnp.float32


def widen(x: Array) -> Array:
    """`x` in at least fp32.

    For a GPU, XLA deletes a rounding to 16 bits that is directly undone, and with it any overflow. Testing the
    16-bit value in between keeps both.
    """
    if is_half(x):
        x = jnp.where(jnp.isinf(x), jnp.where(x > 0, jnp.inf, -jnp.inf), x)
    return jnp.asarray(x, wide_dtype(x))


def store(x: Any) -> Stored | None:
    """An array, to be copied to the host when it is written. A random key is stored as its bits."""
    if isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
        raise CheckpointError("expected an array with values, found an abstract one. Save outside `jit`")
    if not isinstance(x, Array | np.ndarray | np.generic):
        return None
    if isinstance(x, Array) and x.is_deleted():
        raise CheckpointError("this array was donated to a step and is gone. Save what the step returned")
    data = jax.random.key_data(x) if isinstance(x, Array) and is_key(x) else x
    if (tag := _TAGS.get(data.dtype)) is None:
        raise CheckpointError(f"expected a dtype that safetensors has, found {data.dtype}")
    return Stored(tag, data.shape, lambda: to_host(data).view(CARRIERS[tag]))


def stored_shape(x: Any) -> tuple[int, ...]:
    return tuple((jax.eval_shape(jax.random.key_data, x) if is_key(x) else x).shape)


def to_numpy(stored: Stored) -> Any:
    return stored.fetch().view(_TAGGED[stored.dtype])


def placed_like(template: Any, values: Any) -> Any:
    """Host `values` as a new array of the dtype of `template`, and on its devices."""
    if isinstance(template, np.ndarray | np.generic):
        return np.array(values, template.dtype)
    if is_key(template):
        impl = jax.random.key_impl(jnp.zeros((), template.dtype))
        array = jax.random.wrap_key_data(jnp.array(values), impl=impl)
    else:
        with np.errstate(over="ignore"):
            array = np.array(values, template.dtype)
        if is_half(template):  # A master that rounds to zero stands beside +0.0 in a run, whatever its sign.
            array[(array == 0) & (values != 0)] = 0
    return spread(array, sharding) if (sharding := sharding_of(template)) else jax.device_put(array)
