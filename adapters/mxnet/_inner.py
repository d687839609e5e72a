"""What a trainer knows, by name and in one layout, whether it is wrapped or plain."""

from collections.abc import Mapping, Sequence
from typing import Any

import mxnet as mx
from mxnet.gluon import Parameter, Trainer
from mxnet.ndarray import NDArray

from mpcore._errors import ConfigError, show
from mpcore._stats import Progress
from mpcore.checkpoint.moving.names import outside
from mpcore.mxnet import _state
from mpcore.mxnet._modules import shape_of
from mpcore.mxnet._tensors import at_least_fp32, widened
from mpcore.mxnet._weight import Weight


class InnerOptimizer:
    """Each context has an updater of its own, as in Gluon. Its states are those of fp32 parameters, without masters.

    A new part shares the trainer's arrays, and changes nothing of it.
    """

    built: list[str] | None = None  # The paths of the objects that the optimizer held before its first step.

    def __init__(self, trainer: Trainer, names: Mapping[Parameter, Sequence[str]]) -> None:
        if not isinstance(trainer, Trainer):
            raise ConfigError(
                f"trainer: expected a gluon.Trainer, found {show(type(trainer))}. "
                "Build one with gluon.Trainer(net.collect_params(), optimizer)."
            )
        self.optimizer, self.parameters = trainer._optimizer, list(trainer._params)
        if not any(parameter in names for parameter in self.parameters):
            raise ConfigError("The trainer holds none of this net's parameters. Build it from net.collect_params().")
        others = [parameter for parameter in self.parameters if parameter not in names]
        self.names = [names[p][0] if p in names else outside(others.index(p)) for p in self.parameters]
        if trainer._contains_sparse_weight:
            name = next(n for n, p in zip(self.names, self.parameters, strict=True) if p._stype != "default")
            raise ConfigError(
                f"{show(name)} is a sparse parameter, which only the kvstore can update, and that cannot skip a step. "
                "Use a dense one with sparse gradients, as nn.Embedding(sparse_grad=True) has."
            )
        self.weights = list(map(Weight.of, self.parameters))
        self.updaters = [mx.optimizer.get_updater(self.optimizer) for _ in trainer._updaters]
        self.found_masters: dict[int, NDArray] = {}  # Those that MXNet itself kept for a plain trainer.
        sources = _updaters(trainer)
        self.progress: Progress | None = getattr(sources[0], "mpcore_progress", None)
        self.last_lr: float | None = None
        self.is_wrapped = False
        if earlier := getattr(trainer, "_part", None):
            self.progress, self.last_lr = earlier.progress, earlier.last_lr
        for replica, updater in enumerate(self.updaters):
            for index, state in sources[min(replica, len(sources) - 1)].states.items():
                updater.states[index] = state if earlier else self._adopt(index, state)
        self.unsync()

    @classmethod
    def of(cls, trainer: Trainer, names: Mapping[Parameter, Sequence[str]]) -> "InnerOptimizer":
        """A wrapped trainer's own, under the names that this net gives; else a new one."""
        new = cls(trainer, names)
        own: InnerOptimizer = getattr(trainer, "_part", new)
        if own.names != new.names:
            raise ConfigError("net: expected the one that this trainer was wrapped with, found another.")
        return own

    @property
    def counts(self) -> dict[int, int]:
        """The updates of each parameter. MXNet keeps them by device; these are of the latest."""
        counts: dict[int, int] = self.optimizer._index_update_count
        return counts

    def set_counts(self, counts: Mapping[int, int], contexts: Sequence[mx.Context]) -> None:
        by_device = {context.device_id: dict(counts) for context in (mx.cpu(), *contexts)}  # A kvstore counts on 0.
        self.optimizer._all_index_update_counts = by_device
        self.optimizer._index_update_count = by_device[contexts[0].device_id]

    def unsync(self) -> None:
        """Have each state copied to its context, in fp32, when it is next used."""
        for updater in self.updaters:
            updater.states_synced = dict.fromkeys(updater.states, False)

    def state(self, replica: int, index: int, weight: NDArray) -> Any:
        """A parameter's state on the context of its `weight`, made in fp32 if there is none."""
        updater = self.updaters[replica]
        if index not in updater.states:
            updater.states[index] = self.optimizer.create_state_multi_precision(index, at_least_fp32(weight))
        elif not updater.states_synced[index]:
            updater.states[index] = _state.on_context(updater.states[index], weight.context)
        updater.states_synced[index] = True
        return updater.states[index]

    def take_masters(self) -> None:
        """Move the masters that MXNet kept to their weights."""
        for index, master in self.found_masters.items():
            self.weights[index].restore(widened(master))
        self.found_masters = {}

    def hand_back(self, trainer: Trainer) -> None:
        """Give a plain trainer this part's state, in MXNet's own layout."""
        states = self.updaters[0].states
        if halves := [index for index in states if self.weights[index].is_half]:
            self.optimizer.multi_precision, position = True, _state.master_position(self.optimizer)
            for index in halves:
                master = self.weights[index].value()
                states[index] = (states[index], master) if position else (master, states[index])
        if trainer._update_on_kvstore is None and not trainer._kv_initialized and len(self.updaters) > 1:
            trainer._init_kvstore()  # Which decides where the states live.
        for updater in _updaters(trainer):
            updater.states = {index: _state.on_context(state, mx.cpu()) for index, state in states.items()}
            updater.states_synced = dict.fromkeys(states, False)
            updater.mpcore_progress = self.progress  # For a later `wrap`.

    def _adopt(self, index: int, state: Any) -> Any:
        if not 0 <= index < len(self.parameters):
            raise ConfigError(
                f"The trainer has {len(self.parameters)} parameters, but a state for number {index}. "
                "Wrap a new trainer, and then load the states, which checks them."
            )
        optimizer, parameter = self.optimizer, self.parameters[index]
        shapes = [leaf.shape for leaf in _state.leaves(state) if isinstance(leaf, NDArray)]
        shape = shape_of(parameter) if parameter._data or not shapes else shapes[0]
        expected = _state.outline(_state.fresh(optimizer, index, shape)) if shapes else _state.outline(state)
        if _state.outline(state) == expected:
            return state
        pair = _state.without_master(state, _state.master_position(optimizer), shape)
        # A user's state may have grown since it was made, and then only the settings tell.
        if pair and (
            _state.outline(pair[1]) == expected or (optimizer.multi_precision and self.weights[index].is_half)
        ):
            self.found_masters[index], state = pair
        return state


def _updaters(trainer: Trainer) -> list[Any]:
    on_kvstore = getattr(trainer._kvstore, "_updater", None) if trainer._update_on_kvstore else None
    return [on_kvstore] if on_kvstore else list(trainer._updaters)
