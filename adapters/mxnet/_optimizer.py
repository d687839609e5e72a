"""The trainer that `wrap` returns: Gluon's interface over an engine."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import mxnet as mx
from mxnet.gluon import Trainer
from mxnet.ndarray import NDArray

from mpcore import _checks
from mpcore._errors import ConfigError
from mpcore._stats import Stats
from mpcore.checkpoint.container import PathLike
from mpcore.mxnet import _load, _old_pickles, _save
from mpcore.mxnet._as_fp32 import as_fp32
from mpcore.mxnet._engine import Engine

SCALED_TWICE = (
    "This trainer is under `amp.init_trainer`, whose loss scale would come on top of mpcore's. Keep `amp.init()`, "
    "drop `amp.init_trainer`, and use `trainer.scale(loss)` in the place of `amp.scale_loss`."
)


class MixedTrainer(Trainer):  # type: ignore[misc]
    """Scales, checks, clips and steps with the optimizer of the trainer that it wraps.

    `step`, `allreduce_grads` and `update` are Gluon's own, and end in `_allreduce_grads` and `_update`.
    """

    def __init__(self, trainer: Trainer, engine: Engine) -> None:
        # A plain trainer may have a stand-in for that method, which refuses scaled gradients.
        self.__dict__ = {key: value for key, value in vars(trainer).items() if key != "_check_and_rescale_grad"}
        self._contexts: list[mx.Context] = trainer._contexts
        self.mpcore_engine, self._updaters = engine, engine.inner.updaters
        self._kvstore_params = trainer._kvstore_params | {"update_on_kvstore": False}
        self._reset_kvstore()
        for parameter in self._params:
            parameter._set_trainer(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(_old_pickles.trainer_state(state))

    def scale(self, loss: Any) -> Any:
        """`loss` in fp32, times the loss scale. Call it under `autograd.record`. Containers of losses work too."""
        return self.mpcore_engine.scale(loss, self._kvstore)

    @property
    def stats(self) -> Stats:
        """The scale, the counts, the last gradient norm and the path."""
        with (engine := self.mpcore_engine).access.lock:
            return engine.progress.stats(engine.path(self._contexts))

    def masters(self) -> Mapping[str, NDArray]:
        """The fp32 weights by name. Each is copied as it is read."""
        return self.mpcore_engine.masters()

    def averages(self) -> Mapping[str, NDArray]:
        """The averages that `wrap(average=...)` keeps, by name. Each is copied as it is read."""
        return self.mpcore_engine.averages()

    def as_fp32(self, *, average: bool = False) -> AbstractContextManager[None]:
        """Inside this block the net is a plain fp32 one, whose parameters are the masters.

        With `average` they are the averages. Edits of them count. The block has gradients of its own, and those from
        before it come back at its end.
        """
        return as_fp32(self.mpcore_engine, average=_checks.flag("average", average))

    def gradients(self) -> Mapping[str, NDArray]:
        """The unscaled fp32 gradients by name, summed over the contexts, but not yet clipped or divided by the batch
        size. Edits to them count in the next step."""
        with self.mpcore_engine.access.held():
            return self.mpcore_engine.gradients(self.allreduce_grads)

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Reduce the gradients, and update the weights or skip if any is not finite; then adjust the scale.

        `batch_size` divides the gradients. With `ignore_stale_grad`, a parameter that got no gradient is no error.
        """
        with self.mpcore_engine.access.changing():
            super().step(_checked_batch(batch_size), ignore_stale_grad)

    def update(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """As `step`, with its `batch_size` and `ignore_stale_grad`, after `allreduce_grads`."""
        with self.mpcore_engine.access.changing():
            super().update(_checked_batch(batch_size), ignore_stale_grad)

    def save_states(self, fname: PathLike) -> None:
        """Save the masters, slots, counts, hyperparameters and scaler by name, to the file `fname`."""
        _save.write(fname, self.mpcore_engine.net, self, None, whole=False)

    def load_states(self, fname: PathLike) -> None:
        """Load `fname`, from `save_states` or MXNet's own, before or after the net's parameters. None of it is run."""
        _load.load_states(fname, self.mpcore_engine.net, self)

    @property
    def _amp_loss_scaler(self) -> None:
        return None

    @_amp_loss_scaler.setter
    def _amp_loss_scaler(self, _: object) -> None:
        raise ConfigError(SCALED_TWICE)

    def _init_params(self) -> None:
        self.mpcore_engine.access.refuse_lent("allreduce_grads")  # The kvstore would keep what the net shows.
        super()._init_params()

    def _allreduce_grads(self) -> None:
        self.mpcore_engine.access.refuse_lent("allreduce_grads")
        allreduce = super()._allreduce_grads
        with self.mpcore_engine.access.held():
            self._match_contexts()
            does_anything = self._kvstore or allreduce.__func__ is not Trainer._allreduce_grads
            self.mpcore_engine.reduce(allreduce if does_anything else None, self._kvstore)

    def _update(self, ignore_stale_grad: bool = False) -> None:
        self._match_contexts()
        self.mpcore_engine.step(self._contexts, ignore_stale=ignore_stale_grad, shared=bool(self._kvstore))

    def _match_contexts(self) -> None:
        """Catch up with `reset_ctx`."""
        if self._params[0].list_ctx() != self._contexts:
            self._contexts = self._check_contexts()
            self.mpcore_engine.inner.set_states(self._updaters[0].states, len(self._contexts))
            self._reset_kvstore()
            self._init_kvstore()
            self._init_params()


def _checked_batch(batch_size: Any) -> float:
    size = batch_size.asscalar() if isinstance(batch_size, NDArray) else batch_size
    return _checks.real("batch_size", size, "a positive number", lambda x: x > 0)
