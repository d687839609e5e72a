"""What a trainer knows, by name and in one layout, whether it is wrapped or plain."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import mxnet as mx
from mxnet.gluon import Parameter, Trainer
from mxnet.ndarray import NDArray
from mxnet.optimizer import Optimizer

from mpcore._encodings import LARGEST_FP32
from mpcore._errors import ConfigError, show
from mpcore._stats import Progress
from mpcore.checkpoint.foreign.mxnet_runs import slots_of
from mpcore.checkpoint.moving.names import outside
from mpcore.kernels.small_slots import encoded
from mpcore.mxnet import _objects, _small_slots, _state
from mpcore.mxnet._averages import Averages
from mpcore.mxnet._conventions import native_rule
from mpcore.mxnet._dialects import dialect_of
from mpcore.mxnet._modules import shape_of
from mpcore.mxnet._tensors import at_least_fp32, widened
from mpcore.mxnet._weight import Weight
from mpcore.rules._rule import Rule


class InnerOptimizer:
    """Each context has an updater of its own, as in Gluon. Its states are those of fp32 parameters, without masters.

    A new one shares the trainer's arrays, and changes nothing of it.
    """

    built: list[str] | None = None  # The paths of the objects that the optimizer held before its first step.
    slots = "fp32"  # The policy's, which `wrap` sets. A plain trainer has no others.

    def __init__(
        self, trainer: Trainer, names: Mapping[Parameter, Sequence[str]], earlier: "InnerOptimizer | None" = None
    ) -> None:
        """`earlier` is the trainer's own, if it is wrapped."""
        self.names = names_in(trainer, names)
        self.optimizer, self.parameters = trainer._optimizer, list(trainer._params)
        if trainer._contains_sparse_weight:
            name = next(n for n, p in zip(self.names, self.parameters, strict=True) if p._stype != "default")
            raise ConfigError(
                f"{show(name)} is a sparse parameter, which only the kvstore can update, and that cannot skip a step. "
                "Use a dense one with sparse gradients, as nn.Embedding(sparse_grad=True) has."
            )
        self.weights = list(map(Weight.of, self.parameters))
        self.found_masters: dict[int, NDArray] = {}  # Those that MXNet itself kept for a plain trainer.
        sources = _updaters(trainer)
        self.progress: Progress | None = earlier.progress if earlier else getattr(sources[0], "mpcore_progress", None)
        self.last_lr: float | None = earlier.last_lr if earlier else None
        # What a load left with a plain trainer, for a later `wrap`. None stands for a run that kept no average.
        count, left = getattr(sources[0], "mpcore_averages", (None, {}))  # Its own steps leave them behind.
        self.left_averages: dict[int, NDArray | None] = dict(left) if count == self.optimizer.num_update else {}
        self.updaters: list[Any] = []
        for replica in range(len(trainer._updaters)):
            states = sources[min(replica, len(sources) - 1)].states
            self.updaters.append(self._updater({k: x if earlier else self._adopt(k, x) for k, x in states.items()}))

    @cached_property
    def averages(self) -> Averages:
        """`wrap` sets these."""
        return Averages(self.weights, None, {})

    def rule(self, lr: float, wd: float) -> Rule | None:
        """The rule that the optimizer is known to equal."""
        return dialect.rule(vars(self.optimizer), lr, wd) if (dialect := dialect_of(self.optimizer)) else None

    def encodings(self, optimizer: Optimizer) -> dict[str, str]:
        """Those of a large tensor's small slots, under the options of `optimizer`, which may rule them out."""
        if self.slots == "fp32" or not (dialect := dialect_of(optimizer)):
            return {}
        trace = encoded(native_rule(dialect, vars(optimizer), 0.0, 0.0), self.slots)
        return dict(zip(trace.slots, trace.encodings, strict=True))

    def conform(self) -> None:
        """Give the slots that exist their encodings."""
        if dialect := dialect_of(self.optimizer):
            encodings = self.encodings(self.optimizer)
            for updater in self.updaters:
                updater.states = {k: _state.conformed(dialect, x, encodings) for k, x in updater.states.items()}

    def rate_at(self, count: int) -> float:
        """Asking a scheduler may advance it, so a copy is asked."""
        scheduler = self.optimizer.lr_scheduler
        return float(self.optimizer.lr if scheduler is None else _objects.copied(scheduler)(count))

    def present_rate(self) -> float:
        scheduler, count = self.optimizer.lr_scheduler, self.optimizer.num_update
        if scheduler is not None and not count:  # No step asks a scheduler about 0, so it may not know.
            return float(getattr(scheduler, "base_lr", 0.0))
        return self.rate_at(count) if scheduler is None or self.last_lr is None else self.last_lr

    @property
    def counts(self) -> dict[int, int]:
        """The updates of each parameter. MXNet keeps them by device; these are of the latest."""
        counts: dict[int, int] = self.optimizer._index_update_count
        return counts

    def set_counts(self, counts: Mapping[int, int], contexts: Sequence[mx.Context]) -> None:
        by_device = {context.device_id: dict(counts) for context in (mx.cpu(), *contexts)}  # A kvstore counts on 0.
        self.optimizer._all_index_update_counts = by_device
        self.optimizer._index_update_count = by_device[contexts[0].device_id]

    def set_states(self, states: Mapping[int, Any], contexts: int) -> None:
        """For so many `contexts`. The list of updaters stays the same object, since a wrapped trainer shares it."""
        self.updaters[:] = [self._updater(states) for _ in range(contexts)]

    def state(self, replica: int, index: int, weight: NDArray) -> Any:
        """A parameter's state on the context of its `weight`, which is made if there is none."""
        updater = self.updaters[replica]
        if index not in updater.states:
            updater.states[index] = self.new_state(index, weight)
        elif not updater.states_synced[index]:
            updater.states[index] = _state.on_context(updater.states[index], weight.context)
        updater.states_synced[index] = True
        return updater.states[index]

    def new_state(self, index: int, weight: NDArray) -> Any:
        optimizer, dialect = self.optimizer, dialect_of(self.optimizer)
        if not dialect or weight.size <= LARGEST_FP32 or not (encodings := self.encodings(optimizer)):
            return optimizer.create_state_multi_precision(index, at_least_fp32(weight))
        values = slots_of(dialect, template := _state.fresh(optimizer, index, (1,)))
        slots = {name: _small_slots.filled(x, weight, encodings.get(name, "fp32")) for name, x in values.items()}
        return _state.with_slots(dialect, template, slots)

    def take_masters(self) -> None:
        """Move the masters that MXNet kept to their weights."""
        for index, master in self.found_masters.items():
            self.weights[index].restore(widened(master))
        self.found_masters = {}

    def hand_back(self, trainer: Trainer) -> None:
        """Give a plain trainer this state, in MXNet's own layout."""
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
            updater.mpcore_progress = self.progress  # These are for a later `wrap`.
            updater.mpcore_averages = self.optimizer.num_update, self.left_averages

    def _updater(self, states: Mapping[int, Any]) -> Any:
        """One whose states are copied to their context when they are next used."""
        updater = mx.optimizer.get_updater(self.optimizer)
        updater.states, updater.states_synced = dict(states), dict.fromkeys(states, False)
        return updater

    def _adopt(self, index: int, state: Any) -> Any:
        """A plain trainer's state without MXNet's master, which goes to `found_masters`."""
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


def names_in(trainer: Trainer, names: Mapping[Parameter, Sequence[str]]) -> list[str]:
    """Those of the trainer's parameters, in its order, given the `names` of a net's."""
    if not isinstance(trainer, Trainer):
        raise ConfigError(
            f"trainer: expected a gluon.Trainer, found {show(type(trainer))}. "
            "Build one with gluon.Trainer(net.collect_params(), optimizer)."
        )
    others = [parameter for parameter in trainer._params if parameter not in names]
    if len(others) == len(trainer._params):
        raise ConfigError("The trainer holds none of this net's parameters. Build it from net.collect_params().")
    return [names[p][0] if p in names else outside(others.index(p)) for p in trainer._params]


def _updaters(trainer: Trainer) -> list[Any]:
    on_kvstore = getattr(trainer._kvstore, "_updater", None) if trainer._update_on_kvstore else None
    return [on_kvstore] if on_kvstore else list(trainer._updaters)
