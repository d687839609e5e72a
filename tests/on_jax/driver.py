"""JAX in the terms of the contract suite."""

import pickle
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import mpcore
import mpcore.jax as mp
from mpcore.jax._masters import master_kind, parts


@contextmanager
def activate(path):
    with jax.default_device(jax.devices("cuda" if path == "cuda" else "cpu")[0]):
        yield Driver()


class Driver:
    path = "xla"
    precisions = ("fp16", "bf16")
    raises_on_stall = False

    def start(self, weights, optimizer="sgd", *, precision="fp16", clip_norm=None, **options):
        policy = precision if isinstance(precision, mpcore.Policy) else mpcore.Policy(precision)
        recipe = Recipe(repr(optimizer), tuple(options.items()), policy, clip_norm)
        _OPTIMIZERS[recipe.optimizer] = optimizer
        return Run(recipe, {name: jnp.asarray(np.array(x, np.float32)) for name, x in weights.items()})


_OPTIMIZERS = {}


@dataclass(frozen=True)
class Recipe:
    """Equal recipes share their compiled steps."""

    optimizer: str
    options: tuple
    policy: mpcore.Policy
    clip_norm: float | None

    @cache  # noqa: B019
    def build(self, accumulate):
        optimizer, options = _OPTIMIZERS[self.optimizer], dict(self.options)
        if isinstance(optimizer, str):
            plain = getattr(optax, optimizer)(options.pop("lr", 1e-3), **options)
        else:
            plain = mp.from_rule(optimizer)
        tx = mp.wrap(plain, precision=self.policy, clip_norm=self.clip_norm, accumulate=accumulate)

        # The suite compiles a hundred tiny steps. LLVM's optimiser would double that time; the other tests keep it.
        quick = {} if _is_on_a_gpu() else {"xla_backend_optimization_level": 0}

        @partial(jax.jit, donate_argnums=(0, 1), compiler_options=quick)
        def step(params, state, true):
            def loss(params):
                return mp.scale(sum((params[name].astype(jnp.float32) * x).sum() for name, x in true.items()), state)

            updates, new = tx.update(jax.grad(loss)(params), state, params)
            return optax.apply_updates(params, updates), new

        return tx, step


class Run:
    def __init__(self, recipe, weights):
        self.recipe, self.accumulate = recipe, 1
        self.params = mp.cast(weights, recipe.policy)
        self.state = recipe.build(1)[0].init(self.params)
        if recipe.policy.dtype != "fp32":
            kinds = {name: master_kind(recipe.policy, x) for name, x in self.params.items()}
            values, kept = ({name: parts(kinds[name], x)[i] for name, x in weights.items()} for i in range(2))
            self.params, self.state = mp.cast(values, recipe.policy), self.state._replace(masters=kept)

    @property
    def stats(self):
        return mp.stats(self.state)

    def step(self, *micro_batches):
        tx, step = self.recipe.build(len(micro_batches))
        if len(micro_batches) != self.accumulate:  # A transformation has one window; a file carries the run over.
            with tempfile.TemporaryDirectory() as folder:
                self.save(Path(folder, "run"))
                self.state, self.accumulate = tx.init(self.params), len(micro_batches)
                self.load(Path(folder, "run"))
        for gradients in micro_batches:
            true = {name: np.array(x, np.float32) for name, x in gradients.items()}
            self.params, self.state = step(self.params, self.state, true)

    def masters(self):
        return {name: np.array(x) for name, x in mp.masters(self.params, self.state).items()}

    def weights(self):
        return {name: np.array(x, np.float32) for name, x in self.params.items()}

    def edit(self, name, values):
        self.params[name] = jnp.asarray(values, self.params[name].dtype)

    def save(self, path, extra=None):
        mp.save(path, self.params, self.state, extra=extra)

    def load(self, path):
        self.params, self.state, extra = mp.load(path, self.params, self.state)
        return extra

    def native_state(self):
        if _is_on_a_gpu():  # That run does without Flax.
            return pickle.dumps(jax.device_get((self.params, self.state)))
        from flax import serialization

        return serialization.to_bytes((self.params, self.state))

    def load_native_state(self, state):
        if _is_on_a_gpu():
            self.params, self.state = pickle.loads(state)
            return
        from flax import serialization

        self.params, self.state = serialization.from_bytes((self.params, self.state), state)


def _is_on_a_gpu():
    return jnp.zeros(()).device.platform == "gpu"
