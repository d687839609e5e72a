"""The trainer that `wrap` returns."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import mxnet as mx
from mxnet.gluon import Block, Trainer
from mxnet.ndarray import NDArray

from mpcore import _checks
from mpcore._errors import ConfigError, show
from mpcore._lazy import LazyMapping
from mpcore._stats import Progress, Stats
from mpcore.checkpoint.container import PathLike
from mpcore.mxnet import _load, _save, _statistics
from mpcore.mxnet._accumulator import Accumulator
from mpcore.mxnet._engine import Route
from mpcore.mxnet._generic import Item
from mpcore.mxnet._inner import InnerOptimizer
from mpcore.mxnet._modules import is_buffer
from mpcore.mxnet._tensors import classic
from mpcore.mxnet._true_scale import TrueScale
from mpcore.mxnet._watched import WatchedGradient
from mpcore.mxnet._weight import Weight

SCALED_TWICE = (
    "This trainer is under `amp.init_trainer`, whose loss scale would come on top of mpcore's. Keep `amp.init()`, "
    "drop `amp.init_trainer`, and use `trainer.scale(loss)` in the place of `amp.scale_loss`."
)

_NOT_CARRIED = ("_true_scale", "_accumulators", "_statistics", "_check_and_rescale_grad")


class _Stale(ConfigError, UserWarning):
    """Gluon raises a UserWarning here, and users catch that."""


class MixedTrainer(Trainer):  # type: ignore[misc]
    """Scales, checks, clips and steps with the optimizer of the trainer that it wraps.

    `step`, `allreduce_grads` and `update` are Gluon's own, and end in the methods below.
    """

    def __init__(self, net: Block, trainer: Trainer, inner: InnerOptimizer, route: Route) -> None:
        if earlier := vars(trainer).get("_true_scale"):
            earlier.release()
        self.__dict__ = {key: value for key, value in vars(trainer).items() if key not in _NOT_CARRIED}
        self._contexts: list[mx.Context] = trainer._contexts
        self._net, self._part, self._route = net, inner, route
        inner.is_wrapped = True
        self._updaters = inner.updaters
        self._kvstore_params = trainer._kvstore_params | {"update_on_kvstore": False}
        self._reset_kvstore()
        self._reduced = False  # Since the latest backward pass.
        for parameter in inner.parameters:
            parameter._set_trainer(self)
        self._true_scale.collect()  # Both start to watch here. In an unpickled trainer they do when first needed.
        _statistics.mend(self._statistics)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a net takes its trainer along, which then watches the copy's arrays."""
        return {key: value for key, value in vars(self).items() if key not in _NOT_CARRIED}

    def scale(self, loss: Any) -> Any:
        """`loss` in fp32, times the loss scale. Call it under `autograd.record`. Containers of losses work too."""
        scale = self._progress.scaler.scale
        self._true_scale.begin(scale)
        scaled = self._scaled(loss)
        copies = slice(0 if self._kvstore.rank else 1, None) if self._reduced and self._kvstore else None
        self._reduced = False
        with mx.autograd.pause():
            for accumulator in self._accumulators:
                accumulator.before_backward(self._true_scale.shown_scale(scale), copies)
        return scaled

    @property
    def stats(self) -> Stats:
        """The scale, the counts, the last gradient norm and the path."""
        return self._progress.stats(self._route.path(self._contexts))

    def masters(self) -> Mapping[str, NDArray]:
        """The fp32 weights by name. Each is copied as it is read."""
        weights = zip(self._part.names, self._part.weights, strict=True)
        return LazyMapping({name: weight for name, weight in weights if not is_buffer(weight.parameter)}, Weight.value)

    def gradients(self) -> Mapping[str, NDArray]:
        """The unscaled fp32 gradients by name, summed over the contexts, but not yet clipped or divided by the batch
        size. Edits to them count in the next step."""
        buffers = self._checked_buffers()
        if not self._reduced and any(buffer.is_fresh for buffer in buffers):
            self.allreduce_grads()
        with mx.autograd.pause():
            for buffer in buffers:
                buffer.look()
                buffer.spoil(buffer.array)
            scale = self._true_scale.common_scale(buffers, self._progress.scaler.scale)
            named = zip(self._part.names, self._accumulators, strict=True)
            return _Exposed({name: accumulator for name, accumulator in named if accumulator.parameter._grad}, scale)

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Reduce the gradients, and update the weights or skip if any is not finite; then adjust the scale."""
        super().step(_checked_batch(batch_size), ignore_stale_grad)

    def update(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """As `step`, after `allreduce_grads`."""
        super().update(_checked_batch(batch_size), ignore_stale_grad)

    def save_states(self, fname: PathLike) -> None:
        """Save the masters, slots, counts, hyperparameters and scaler by name, as `mpcore.mxnet.save` does."""
        _save.write(fname, self._net, self, None, whole=False)

    def load_states(self, fname: PathLike) -> None:
        """Load what `save_states` wrote, or MXNet's own, before or after the net's parameters. No code in it runs."""
        _load.load_states(fname, self._part, self._net, self._contexts)

    @property
    def _amp_loss_scaler(self) -> None:
        return None

    @_amp_loss_scaler.setter
    def _amp_loss_scaler(self, _: object) -> None:
        raise ConfigError(SCALED_TWICE)

    @property
    def _progress(self) -> Progress:
        assert self._part.progress
        return self._part.progress

    @cached_property
    def _true_scale(self) -> TrueScale:
        return TrueScale(self._net, self._params, self._progress.policy)

    @cached_property
    def _accumulators(self) -> list[Accumulator]:
        return list(map(Accumulator, self._params))

    @cached_property
    def _statistics(self) -> list[_statistics.Statistic]:
        return _statistics.watch(self._net)

    def _checked_buffers(self) -> list[WatchedGradient]:
        """The gradients of all parameters and contexts. Refuses those of a loss that this trainer did not scale."""
        self._true_scale.collect()
        named = zip(self._part.names, self._params, strict=True)
        return [self._true_scale.checked(name, buffer) for name, p in named for buffer in self._true_scale.gradients(p)]

    def _scaled(self, loss: Any) -> Any:
        if type(loss) in (list, tuple):
            return type(loss)(map(self._scaled, loss))
        if isinstance(loss, dict):
            return {key: self._scaled(value) for key, value in loss.items()}
        if not isinstance(loss, NDArray):
            raise ConfigError(f"scale: expected an NDArray, found {show(type(loss))}.")
        return self._true_scale.scaled(loss, self._progress.scaler.scale)

    def _allreduce_grads(self) -> None:
        if self._reduced and any(accumulator.exposed is not None for accumulator in self._accumulators):
            return
        self._follow_contexts()
        # Others reduce the parameters' own arrays, so each context's sum is rounded, once.
        if self._kvstore or super()._allreduce_grads.__func__ is not Trainer._allreduce_grads:
            buffers = self._checked_buffers()
            with mx.autograd.pause():
                for buffer in buffers:
                    buffer.look(check=False)
                    buffer.spoil(buffer.array)
                for accumulator in self._accumulators:
                    accumulator.forget()
                    if self._kvstore:
                        accumulator.drop_stale()
                super()._allreduce_grads()
            for buffer in buffers:
                buffer.divisor = 1.0  # Another context's overflow has come, so the next look must check.
        self._reduced = True

    def _update(self, ignore_stale_grad: bool = False) -> None:
        self._follow_contexts()
        buffers, progress = self._checked_buffers(), self._progress
        with mx.autograd.pause():
            scale = self._true_scale.common_scale(
                [b for b in buffers if b.is_fresh or self._kvstore], progress.scaler.scale
            )
            replicas = self._items(ignore_stale_grad, scale)
            self._part.progress = self._route.step(progress, self._contexts, replicas, scale, bool(self._kvstore))
            _statistics.mend(self._statistics)
        for buffer in buffers:
            buffer.clear()
        for accumulator in self._accumulators:
            accumulator.forget()
        self._true_scale.end()
        self._reduced = False
        self._progress.raise_if_stalled()

    def _items(self, ignore_stale: bool, scale: float) -> list[list[Item]]:
        replicas: list[list[Item]] = [[] for _ in self._contexts]
        for place, (weight, accumulator) in enumerate(zip(self._part.weights, self._accumulators, strict=True)):
            if weight.parameter.grad_req == "null" or (ignore_stale and weight.parameter._deferred_init):
                continue
            weight.match_parameter()
            buffers, values = self._true_scale.gradients(weight.parameter), accumulator.values(scale)
            for replica, (items, buffer, value) in enumerate(zip(replicas, buffers, values, strict=True)):
                array = weight.parameter._data[replica]
                if buffer.is_fresh or (ignore_stale and self._kvstore and any(each.is_fresh for each in buffers)):
                    buffer.spoil(value)
                    master = weight.masters[replica] if weight.masters else None
                    items.append(Item(place, classic(array), master, value, master is None and weight.dithers))
                elif not ignore_stale:
                    raise _Stale(
                        f"The gradient of {show(self._part.names[place])} on {array.context} has not been updated by "
                        "backward since the last step. If the net uses only some of its parameters, pass "
                        "ignore_stale_grad=True."
                    )
        return replicas

    def _follow_contexts(self) -> None:
        """Catch up with `reset_ctx`."""
        if self._params[0].list_ctx() == self._contexts:
            return
        self._contexts, states = self._check_contexts(), self._updaters[0].states
        self._updaters[:] = [mx.optimizer.get_updater(self._optimizer) for _ in self._contexts]
        for updater in self._updaters:
            updater.states = dict(states)
        self._part.unsync()
        self._reset_kvstore()
        self._init_kvstore()
        self._init_params()


class _Exposed(dict[str, NDArray]):
    """Assigning an entry edits it in place, which is what counts. Only that takes the place of an overflow."""

    def __init__(self, gradients: Mapping[str, Accumulator], scale: float) -> None:
        super().__init__({name: accumulator.expose(scale) for name, accumulator in gradients.items()})
        self._accumulators = gradients

    def __setitem__(self, name: str, value: Any) -> None:
        if value is not self[name]:
            self[name][:] = value
            for buffer in WatchedGradient.of(self._accumulators[name].parameter):
                buffer.forget_overflow()


def _checked_batch(batch_size: Any) -> float:
    size = batch_size.asscalar() if isinstance(batch_size, NDArray) else batch_size
    return _checks.real("batch_size", size, "a positive number", lambda x: x > 0)
