"""The devices of a `shard_map` or `pmap`, each of which sees a shard or a replica of every weight."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn

from mpcore._errors import ConfigError, show

OVER_SHARDS = "rule_over_shards"  # The scope of our own sums, which are global and excuse no others.


@dataclass(frozen=True)
class Axes:
    names: tuple[Hashable, ...]
    sizes: Mapping[str, int]  # The elements of each whole weight.

    @property
    def devices(self) -> int:
        try:
            return _count(self.names)
        except NameError as error:
            raise ConfigError(
                "axis_name: expected the axes of a `shard_map` or `pmap` around `update`, found "
                f"{show(self.names)} ({error})."
            ) from None

    def shards(self, name: str, weight: Any) -> int:
        """How many different parts of this weight the devices hold. Replicas are one."""
        if not self.names:
            return 1
        if varying := varying_axes(weight):
            return _count([axis for axis in self.names if axis in varying])
        # With `check_vma=False` only the size tells.
        whole = self.sizes.get(name, 0)
        if whole <= weight.size:
            return 1
        if not weight.size or whole % weight.size or self.devices % (whole // weight.size):
            raise ConfigError(
                f"params: {show(name)}: expected its {whole} elements to be shared among the {self.devices} devices "
                f"along {show(self.names)}, found {weight.size} on each. Name every axis that it is sharded along."
            )
        return int(whole // weight.size)

    def start(self, name: str, weight: Any) -> Array:
        """The number of this shard's first element. It is the same on replicas, so that they round alike."""
        if varying := varying_axes(weight):
            axes = tuple(axis for axis in jax.sharding.get_abstract_mesh().axis_names if axis in varying)
        else:
            axes = self.names if self.shards(name, weight) == self.devices else ()
        index: Array = jnp.uint32(lax.axis_index(axes) if axes else 0)
        return index * np.uint32(weight.size % 2**32)

    def total(self, rows: Array, shards: Sequence[int]) -> Array:
        """Each row over all the shards of its weight, by one collective. Replicas count once, so they are averaged."""
        if not self.names:
            return rows
        shares = np.array(shards, np.float32) / np.float32(self.devices)
        rows = rows * shares[:, None].astype(rows.dtype)
        if varying_axes(rows) and (others := tuple(axis for axis in self.names if axis not in varying_axes(rows))):
            rows = jnp.where(lax.axis_index(others) >= 0, rows, 0)  # `psum` needs them to vary along all axes, or none.
        total: Array = lax.psum(rows, self.names)
        return total

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Tell the rules that run within. Optax's extra arguments would not pass through every transformation."""
        token = _ENTERED.set(self)
        try:
            yield
        finally:
            _ENTERED.reset(token)


_ENTERED: ContextVar[Axes | None] = ContextVar("axes", default=None)


def entered_axes() -> Axes:
    return _ENTERED.get() or Axes((), {})


def varying_axes(x: Any) -> frozenset[Hashable]:
    return _varying(jax.typeof(x)) if isinstance(x, jax.core.Tracer) else frozenset()


def _varying(kind: Any) -> frozenset[Hashable]:
    return frozenset(kind.mat.varying if hasattr(kind, "mat") else getattr(kind, "vma", ()))  # JAX 0.10 moved it.


def whole_size(weight: Any) -> int:
    return math.prod(weight.shape) * _count(list(varying_axes(weight)))


def _count(axes: Sequence[Hashable]) -> int:
    return math.prod(lax.axis_size(axis) for axis in axes)


def refuse_local_sums(update: Jaxpr) -> None:
    """For the `update` of a transformation that is given shards."""
    equations = list(_equations(update))
    sums = [each for each in equations if each.primitive.name in ("reduce_sum", "reduce_max", "dot_general")]
    if any(_varying(x.aval) for x in update.constvars):  # Then the types tell replicas, which are whole.
        sums = [each for each in sums if _varying(each.outvars[0].aval)]
    if sums and not any(each.primitive.name.startswith(("psum", "pmax")) for each in equations):
        raise ConfigError(
            "tx: this transformation sums over tensors, as optax.lamb and optax.clip_by_global_norm do, and under "
            "`shard_map` each device sums only its own shard. Use `clip_norm` and from_rule(rules.lamb()), whose "
            "norms are global, or shard under `jit`."
        )


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        if OVER_SHARDS in str(equation.source_info.name_stack):
            continue
        yield equation
        for inner in jax.tree.leaves(dict(equation.params)):
            if hasattr(inner, "eqns"):
                yield from _equations(inner)
