"""What the JAX tests share."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import mpcore.jax as mp

SHAPES = {"dense": {"kernel": (4, 3), "bias": (3,)}}


def tree(seed, size=1.0, dtype=np.float32, shapes=SHAPES):
    """Random values that fp16 holds exactly, times `size`."""
    random = np.random.default_rng(seed)

    def draw(shape):
        return jnp.asarray((random.standard_normal(shape).astype(np.float16).astype(np.float32) * size).astype(dtype))

    return jax.tree.map(draw, shapes, is_leaf=lambda node: isinstance(node, tuple))


def spoiled(grads):
    return jax.tree.map(lambda x: np.full(x.shape, np.inf, x.dtype), grads)


def stepper(tx, *, scaled=True):
    """One step from true gradients."""

    def step(params, state, grads, **extra):
        updates, state = tx.update(mp.scale(grads, state) if scaled else grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    return step


def bits(values):
    def plain(x):
        return np.asarray(jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x)

    return [(x.dtype, x.shape, x.tobytes()) for x in map(plain, jax.tree.leaves(values))]


def types(values):
    return jax.tree.map(jax.typeof, values)
