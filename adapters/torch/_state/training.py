"""A model and its engines, by name, as `save` and `load` both see them. Nothing here changes them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, distributed, nn

from mpcore._access import Access
from mpcore._errors import ConfigError, show
from mpcore._signals import signals_held
from mpcore.checkpoint.foreign.request import Live, LiveGroup
from mpcore.checkpoint.moving.names import join, outside
from mpcore.torch._base.modules import axes, buffer_names, parameter_names, walk
from mpcore.torch._model import ddp
from mpcore.torch._step.engine import Engine
from mpcore.torch._step.inner import InnerOptimizer
from mpcore.torch._weights.weight import Weight, weights_of

FRAMEWORK = "torch"


class Training:
    def __init__(self, model: nn.Module, engines: Sequence[Engine]) -> None:
        self.model, self.engines = model, engines
        self.inners = {engine: engine.current_inners() for engine in engines}
        self.names, self.buffers = parameter_names(model), buffer_names(model)
        self._sparse = {buffer for buffer in self.buffers if buffer.is_sparse}
        self.buffers = {buffer: names for buffer, names in self.buffers.items() if not buffer.is_sparse}
        for tensor, names in (self.names | self.buffers).items():
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise ConfigError(f"{show(names[0])} has no memory yet. Run or materialise the model first.")
        trained = [weight for inners in self.inners.values() for inner in inners for weight in inner.weights]
        self.weights: dict[Tensor, Weight] = weights_of(model) | {w.parameter: w for w in trained if w.access}
        others = dict.fromkeys(weight.parameter for weight in trained if weight.parameter not in self.names)
        self.names |= {parameter: [outside(k)] for k, parameter in enumerate(others)}

    @property
    def is_replicated(self) -> bool:
        """Whether DDP is known to train the model, right now."""
        inside = any(isinstance(module, nn.parallel.DistributedDataParallel) for module in self.model.modules())
        in_job = distributed.is_initialized() and distributed.get_world_size() > 1
        return in_job and (inside or ddp.is_replicated(self.weights))

    def axes(self) -> dict[Tensor, tuple[str, ...] | None]:
        """A tied tensor takes those of its first name."""
        return {
            tensor: axes(module, name, tensor.ndim)
            for _, module in reversed(list(walk(self.model)))
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        }

    def heads(self) -> dict[Tensor, int]:
        """Those of the attention that a parameter belongs to. Other frameworks show them in its shape."""
        layers = (module for _, module in walk(self.model) if isinstance(module, nn.MultiheadAttention))
        return {parameter: layer.num_heads for layer in layers for parameter in layer.parameters(recurse=False)}

    def group_names(self, inner: InnerOptimizer, places: range) -> tuple[str, ...]:
        return tuple(self.names[inner.parameters[place]][0] for place in places)

    def describe(self, rename: Mapping[str, str]) -> Live:
        """For the readers of old files, whose lists have no names."""

        def groups(inner: InnerOptimizer) -> Iterator[LiveGroup]:
            for group, places in inner.groups():
                rule = inner.rule(group)
                yield LiveGroup(self.group_names(inner, places), inner.name, rule.name if rule else None)

        tensors = self.names | self.buffers
        return Live(
            FRAMEWORK,
            shapes={names[0]: tuple(tensor.shape) for tensor, names in tensors.items()},
            buffers=frozenset(names[0] for names in self.buffers.values()),
            aliases={names[0]: tuple(names[1:]) for names in tensors.values() if names[1:]},
            optimizers=tuple(tuple(x for inner in inners for x in groups(inner)) for inners in self.inners.values()),
            rename=rename,
        )

    def irregular_state(self) -> dict[str, tuple[Any, Callable[[Any], None]]]:
        """Modules' extra state and their sparse buffers by name, each with a function that sets it."""
        found: dict[str, tuple[Any, Callable[[Any], None]]] = {}
        for path, module in walk(self.model):
            if getattr(type(module), "get_extra_state", None) not in (None, nn.Module.get_extra_state):
                found[join(path, "_extra_state")] = module.get_extra_state(), module.set_extra_state
            for name, buffer in module.named_buffers(recurse=False):
                if buffer in self._sparse:
                    found[join(path, name)] = buffer, partial(_set_buffer, module, name)
        return found


@contextmanager
def entering(
    block: Callable[[Access], AbstractContextManager[None]], model: nn.Module, engines: Sequence[Engine]
) -> Iterator[None]:
    """Be inside that `block` for `engines`, and hold any other engine that trains `model`."""
    own, others = {engine.access for engine in engines}, {weight.access for weight in weights_of(model).values()}
    with signals_held(), ExitStack() as stack:
        for access in sorted(filter(None, own | others), key=id):  # One order for all threads.
            stack.enter_context(block(access) if access in own else access.held())
        yield


def _set_buffer(module: nn.Module, name: str, value: Tensor) -> None:
    setattr(module, name, value.to(getattr(module, name)))
