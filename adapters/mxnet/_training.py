"""A net and its trainer, by name, as `save` and `load` both see them. Nothing here changes them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager

import numpy as np
from mxnet.gluon import Block, Parameter, Trainer

from mpcore._access import Access
from mpcore._errors import ConfigError
from mpcore.checkpoint.foreign.request import Live, LiveGroup
from mpcore.checkpoint.moving.matching import LiveTensor
from mpcore.mxnet._dialects import dialect_of
from mpcore.mxnet._engine import engine_of
from mpcore.mxnet._inner import InnerOptimizer, names_in
from mpcore.mxnet._modules import axes, checked_net, is_buffer, parameter_names, shape_of
from mpcore.mxnet._weight import Weight

FRAMEWORK = "mxnet"


class Training:
    def __init__(self, net: Block, trainer: Trainer | None = None) -> None:
        self.net, self.trainer, self.engine = checked_net(net), trainer, engine_of(trainer)
        self.names, self.access = parameter_names(net), self.engine.access if self.engine else Access()
        self.weights = {parameter: Weight.of(parameter) for parameter in self.names}
        self.inner: InnerOptimizer | None = None
        if trainer is not None:
            self.inner = inner = self.engine.inner if self.engine else InnerOptimizer(trainer, self.names)
            if inner.names != names_in(trainer, self.names):
                raise ConfigError("net: expected the one that this trainer was wrapped with, found another.")
            self.names = {p: [name] for p, name in zip(inner.parameters, inner.names, strict=True)} | self.names
            self.weights |= dict(zip(inner.parameters, inner.weights, strict=True))

    @contextmanager
    def entering(self, block: Callable[[Access], AbstractContextManager[None]]) -> Iterator[None]:
        """Be inside that `block` for the trainer, and for any other wrapped one that trains the net."""
        others = (engine.access for parameter in self.names if (engine := engine_of(parameter._trainer)))
        with ExitStack() as stack:
            for access in sorted({self.access, *others}, key=id):  # One order for all threads.
                stack.enter_context(block(access))
            yield

    def live_tensors(self, parameters: Iterable[Parameter]) -> list[LiveTensor]:
        """An operand of an fp16 product counts as fp16, since it must be within that range."""
        layout = axes(self.net)
        dtypes = {p: "float16" if self.weights[p].is_rounded else np.dtype(p.dtype).name for p in parameters}
        return [LiveTensor(self.names[p], shape_of(p), layout.get(p), p._data is None, x) for p, x in dtypes.items()]

    def describe(self, rename: Mapping[str, str]) -> Live:
        """For the readers of old files, whose lists have no names."""
        optimizers: tuple[tuple[LiveGroup, ...], ...] = ()
        if inner := self.inner:
            rule = dialect.definition.name if (dialect := dialect_of(inner.optimizer)) else None
            optimizers = ((LiveGroup(tuple(inner.names), type(inner.optimizer).__name__, rule),),)
        return Live(
            FRAMEWORK,
            shapes={each[0]: tuple(max(n, 0) for n in shape_of(p) or ()) for p, each in self.names.items()},
            buffers=frozenset(each[0] for p, each in self.names.items() if is_buffer(p)),
            aliases={each[0]: tuple(each[1:]) for each in self.names.values() if each[1:]},
            optimizers=optimizers,
            rename=rename,
            prefixed={parameter.name: each[0] for parameter, each in self.names.items()},
        )
