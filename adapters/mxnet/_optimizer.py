"""The trainer that `wrap` returns."""

from collections.abc import Mapping
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Trainer
from mxnet.ndarray import NDArray

from mpcore import _checks
from mpcore._errors import ConfigError, show, warn
from mpcore._lazy import LazyMapping
from mpcore._policy import scale_settings
from mpcore._stats import Progress, Stats
from mpcore.checkpoint.container import PathLike
from mpcore.mxnet import _load, _save
from mpcore.mxnet._generic import Item
from mpcore.mxnet._gradient import Gradient
from mpcore.mxnet._modules import is_buffer
from mpcore.mxnet._part import Part
from mpcore.mxnet._step import Route
from mpcore.mxnet._tensors import classic
from mpcore.mxnet._weight import Weight

SCALED_TWICE = (
    "This trainer is under `amp.init_trainer`, whose loss scale would come on top of mpcore's. Keep `amp.init()`, "
    "drop `amp.init_trainer`, and use `trainer.scale(loss)` in the place of `amp.scale_loss`."
)


class _Stale(ConfigError, UserWarning):
    """Gluon raises a UserWarning here, and users catch that."""


class MixedTrainer(Trainer):  # type: ignore[misc]
    """Scales, checks, clips and steps with the optimizer of the trainer that it wraps.

    `step`, `allreduce_grads` and `update` are Gluon's own, and end in the methods below.
    """

    def __init__(self, net: Block, trainer: Trainer, part: Part, route: Route) -> None:
        self.__dict__ = dict(vars(trainer))
        self._contexts: list[mx.Context] = trainer._contexts
        self._net, self._part, self._route = net, part, route
        part.is_wrapped = True
        self._plain = getattr(trainer, "_plain", trainer)
        self._updaters, self._gradients = part.updaters, list(map(Gradient, part.parameters))
        self._kvstore_params = trainer._kvstore_params | {"update_on_kvstore": False}
        self._reset_kvstore()
        self._reduced = False  # Since the latest backward pass.
        self._scale_is_known = scale_settings(self._progress.policy).max_scale == 1
        for parameter in part.parameters:
            parameter._set_trainer(self)

    def scale(self, loss: Any) -> Any:
        """`loss` in fp32, times the loss scale. Call it under `autograd.record`. Containers of losses work too."""
        scaled = self._scaled(loss)
        copies = slice(0 if self._kvstore.rank else 1, None) if self._reduced and self._kvstore else None
        self._scale_is_known, self._reduced = True, False
        with mx.autograd.pause():
            for gradient in self._gradients:
                gradient.before_backward(self._progress.scaler.scale, copies)
        return scaled

    @property
    def stats(self) -> Stats:
        """The scale, the counts, the last gradient norm and the path."""
        self._scale_is_known = True
        return self._progress.stats(self._route.path(self._contexts))

    def masters(self) -> Mapping[str, NDArray]:
        """The fp32 weights by name. Each is copied as it is read."""
        weights = zip(self._part.names, self._part.weights, strict=True)
        return LazyMapping({name: weight for name, weight in weights if not is_buffer(weight.parameter)}, Weight.value)

    def gradients(self) -> Mapping[str, NDArray]:
        """The unscaled fp32 gradients by name, summed over the contexts, but not yet clipped or divided by the batch
        size. Edits to them count in the next step."""
        if not self._reduced and any(array._fresh_grad for p in self._params for array in p._data or ()):
            self.allreduce_grads()
        with mx.autograd.pause():
            named = zip(self._part.names, self._gradients, strict=True)
            return _Exposed({n: g.expose(self._progress.scaler.scale) for n, g in named if g.parameter._grad})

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

    def _scaled(self, loss: Any) -> Any:
        if type(loss) in (list, tuple):
            return type(loss)(map(self._scaled, loss))
        if isinstance(loss, dict):
            return {key: self._scaled(value) for key, value in loss.items()}
        if not isinstance(loss, NDArray):
            raise ConfigError(f"scale: expected an NDArray, found {show(type(loss))}.")
        plain = classic(loss)
        scaled = (mx.nd.cast(plain, np.float32) if loss.dtype == np.float16 else plain) * self._progress.scaler.scale
        return scaled if plain is loss else scaled.as_np_ndarray()

    def _allreduce_grads(self) -> None:
        if self._reduced and any(gradient.exposed is not None for gradient in self._gradients):
            return
        self._follow_contexts()
        with mx.autograd.pause():
            # Others reduce the parameters' own arrays, so each context's sum is rounded, once.
            shared = self._kvstore or super()._allreduce_grads.__func__ is not Trainer._allreduce_grads
            for gradient in self._gradients if shared else ():
                gradient.show()
                gradient.forget()
                if self._kvstore:
                    gradient.drop_stale()
            super()._allreduce_grads()
        self._reduced = True

    def _update(self, ignore_stale_grad: bool = False) -> None:
        if getattr(self._plain, "_amp_loss_scaler", None):
            raise ConfigError(SCALED_TWICE)
        self._follow_contexts()
        with mx.autograd.pause():
            replicas = self._items(ignore_stale_grad)
            self._part.progress = self._route.step(self._progress, self._contexts, replicas, bool(self._kvstore))
        for replica, items in enumerate(replicas):
            for item in items:
                self._params[item.place]._data[replica]._fresh_grad = False
        for gradient in self._gradients:
            gradient.forget()
        self._reduced = False
        if not self._scale_is_known:
            self._scale_is_known = True
            warn("The loss was not scaled, so its gradients came out far too small. Use trainer.scale(loss).")
        self._progress.raise_if_stalled()

    def _items(self, ignore_stale: bool) -> list[list[Item]]:
        replicas: list[list[Item]] = [[] for _ in self._contexts]
        for place, (weight, gradient) in enumerate(zip(self._part.weights, self._gradients, strict=True)):
            if weight.parameter.grad_req == "null" or (ignore_stale and weight.parameter._deferred_init):
                continue
            weight.follow()
            arrays, values = weight.parameter._data, gradient.values(self._progress.scaler.scale)
            for replica, (items, array, value) in enumerate(zip(replicas, arrays, values, strict=True)):
                if array._fresh_grad or (ignore_stale and self._kvstore and any(a._fresh_grad for a in arrays)):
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
    """Assigning an entry edits it in place, which is what counts."""

    def __setitem__(self, name: str, value: Any) -> None:
        if value is not self[name]:
            self[name][:] = value


def _checked_batch(batch_size: Any) -> float:
    size = batch_size.asscalar() if isinstance(batch_size, NDArray) else batch_size
    return _checks.real("batch_size", size, "a positive number", lambda x: x > 0)
