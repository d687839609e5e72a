"""What the JAX tests share."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import mpcore.jax as mp

QUICK = {"xla_backend_optimization_level": 0}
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


def products(function, *arguments):
    return list(products_of(jax.make_jaxpr(function)(*arguments)))


def products_of(jaxpr):
    """The dtype of the operands of each product in the program, in order."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            yield "/".join(sorted({x.aval.dtype.name for x in equation.invars}))
        for inner in jax.tree.leaves(dict(equation.params)):
            yield from products_of(inner) if hasattr(inner, "eqns") else ()


def quickly(function):
    """`jit`, without the optimiser that would take most of a tiny program's time."""
    return jax.jit(function, compiler_options=QUICK)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def state_for(params, precision):
    return quickly(mp.wrap(optax.sgd(1.0), precision=precision).init)(params)


def gap(found, expected):
    """The largest relative error of a leaf. One whose gradient is next to nothing is measured against the others."""
    found, expected = ([np.asarray(x, float) for x in jax.tree.leaves(each)] for each in (found, expected))
    floor = 0.01 * max(map(np.linalg.norm, expected))
    return np.max([np.linalg.norm(a - b) / max(np.linalg.norm(b), floor) for a, b in zip(found, expected, strict=True)])
