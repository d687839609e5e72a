"""JAX's part of `mpcore doctor`."""

from typing import Any

import jax
import numpy as np
import optax

from mpcore._dtypes import Array
from mpcore._stats import Stats
from mpcore.jax._state import scale, stats
from mpcore.jax._wrap import wrap


def build() -> str:
    return f"{jax.__version__}, whose default back end is {jax.default_backend()}"


def devices() -> dict[str, str]:
    return {name: device.device_kind for name, device in _devices().items()}


def train(device: str, start: Array, gradients: Array, rate: float) -> tuple[Stats, Array]:
    """Adam under an fp16 policy, a step for each gradient."""
    tx = wrap(optax.adam(rate), precision="fp16")

    @jax.jit
    def step(params: Any, state: Any, gradient: Any) -> Any:
        grads = jax.grad(lambda params: scale((params["w"] * gradient).sum(), state))(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    with jax.default_device(_devices()[device]):
        params = {"w": jax.numpy.asarray(start)}
        state = tx.init(params)
        for gradient in gradients:
            params, state = step(params, state, gradient)
    return stats(state), np.asarray(params["w"])


def _devices() -> dict[str, Any]:
    return {f"{device.platform}:{device.id}": device for device in jax.local_devices()}
