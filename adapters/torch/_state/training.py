"""A model and its optimizers, by name, as `save` and `load` both see them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, distributed, nn
from torch.optim import Optimizer

from mpcore._errors import ConfigError, show
from mpcore.checkpoint.foreign.request import Live, LiveGroup
from mpcore.checkpoint.moving.names import join, outside
from mpcore.torch._base.modules import axes, buffer_names, checked_model, parameter_names, walk
from mpcore.torch._optimizer import MixedOptimizer
from mpcore.torch._step.guard import guard_of
from mpcore.torch._step.inner import InnerOptimizer, name_parts
from mpcore.torch._weights.weight import Weight, weights_of
from mpcore.torch._wrap import as_optimizers

FRAMEWORK = "torch"


@dataclass(frozen=True)
class Trainer:
    """One of the optimizers passed: a wrapped one, or a plain one."""

    parts: Sequence[InnerOptimizer]
    mixed: MixedOptimizer | None


class Training:
    def __init__(self, model: nn.Module, opt: Optimizer | Sequence[Optimizer] | None) -> None:
        self.model = checked_model(model)
        self.names, self.buffers = parameter_names(model), buffer_names(model)
        self._sparse = {buffer for buffer in self.buffers if buffer.is_sparse}
        self.buffers = {buffer: names for buffer, names in self.buffers.items() if not buffer.is_sparse}
        for tensor, names in (self.names | self.buffers).items():
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise ConfigError(f"{show(names[0])} has no memory yet. Run or materialise the model first.")
        self.weights: dict[Tensor, Weight] = weights_of(model)
        self.trainers = [self._trainer(each) for each in ([] if opt is None else as_optimizers("opt", opt))]
        others = [p for t in self.trainers for part in t.parts for p in part.parameters if p not in self.names]
        self.names |= {parameter: [outside(k)] for k, parameter in enumerate(dict.fromkeys(others))}

    @property
    def is_replicated(self) -> bool:
        """Whether DDP is known to train the model, right now."""
        held = any(weight.replicated for weight in self.weights.values())
        inside = any(isinstance(module, nn.parallel.DistributedDataParallel) for module in self.model.modules())
        return (held or inside) and distributed.is_initialized() and distributed.get_world_size() > 1

    def axes(self) -> dict[Tensor, tuple[str, ...] | None]:
        """A tied tensor takes those of its first name."""
        return {
            tensor: axes(module, name, tensor.ndim)
            for _, module in reversed(list(walk(self.model)))
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        }

    def describe(self, rename: Mapping[str, str]) -> Live:
        """For the readers of old files, whose lists have no names."""

        def group(part: InnerOptimizer, values: Mapping[str, Any]) -> LiveGroup:
            rule = part.dialect.rule(values).name if part.dialect else None
            return LiveGroup(tuple(self.names[p][0] for p in values["params"]), type(part.optimizer).__name__, rule)

        tensors = self.names | self.buffers
        return Live(
            FRAMEWORK,
            shapes={names[0]: tuple(tensor.shape) for tensor, names in tensors.items()},
            buffers=frozenset(names[0] for names in self.buffers.values()),
            aliases={names[0]: tuple(names[1:]) for names in tensors.values() if names[1:]},
            optimizers=tuple(
                tuple(group(part, values) for part in trainer.parts for values in part.optimizer.param_groups)
                for trainer in self.trainers
            ),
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

    def _trainer(self, optimizer: Optimizer) -> Trainer:
        if isinstance(optimizer, MixedOptimizer):
            optimizer._track()
            self.weights |= {weight.parameter: weight for part in optimizer._parts for weight in part.weights}
            return Trainer(optimizer._parts, optimizer)
        name_parts([part := InnerOptimizer(optimizer)], self.names)
        if guard_of(optimizer) or not self.weights.keys().isdisjoint(part.parameters):
            raise ConfigError(
                "opt: expected the optimizer that `wrap` returned, which has the loss scale, the counts and any "
                f"masters, found a plain {type(optimizer).__name__}."
            )
        part.weights = list(map(Weight, part.parameters))
        return Trainer([part], None)


def _set_buffer(module: nn.Module, name: str, value: Tensor) -> None:
    setattr(module, name, value.to(getattr(module, name)))
