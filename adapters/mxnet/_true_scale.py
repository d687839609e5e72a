"""A trainer's backward passes: which of them went through its loss scale, and the refusal of those that did not."""

import ctypes
import gc
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial, partialmethod
from types import SimpleNamespace
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter, Trainer
from mxnet.ndarray import NDArray

from mpcore._errors import ConfigError, show
from mpcore._policy import Policy, scale_settings
from mpcore.mxnet._modules import is_lent, parameter_names, walk
from mpcore.mxnet._subclass import HANDLE, watcher
from mpcore.mxnet._tensors import classic, is_half
from mpcore.mxnet._watched import WatchedGradient, refuse_clipping

_LOCK = threading.RLock()  # Each context's passes may run in a thread of their own.
_OUTPUT_LAYER = re.compile(r'"op": "(SoftmaxOutput|SVMOutput|\w+RegressionOutput|MakeLoss|make_loss)"')
_OPERATORS = ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "neg", "getitem")
_LOSS_METHODS = (*(f"__{name}__" for name in _OPERATORS), "mean", "sum", "reshape", "astype", "as_in_context")
_ONE_TRAINER = "Put all the parameters that one loss trains into one wrapped trainer, with their rates in `lr_mult`."


class TrueScale:
    """A probe is added to each scaled loss: a zero with a gradient. A backward pass flags it and the weights alike, so
    the weights that are flagged together with a probe have scaled gradients. Reading flags does not wait for MXNet.

    Flags do not count passes, so they are collected before and after each pass from a scaled loss.
    """

    def __init__(self, net: Block, held: Sequence[Parameter], policy: Policy) -> None:
        self._net, self._held, self._policy = net, set(held), policy
        self._parameters = dict.fromkeys([*held, *parameter_names(net)])  # And any others that a loss has reached.
        self._variables: set[str] = set()  # Their names in a recorded graph.
        self._input_counts = {0}  # How many other variables, such as inputs, the losses so far had.
        self.scales = not scale_settings(policy).min_scale == scale_settings(policy).max_scale == 1
        self._probes: dict[tuple[Any, ...], tuple[NDArray, float]] = {}
        self._gradients: dict[Parameter, tuple[Any, list[WatchedGradient]]] = {}
        self.shows_true_scale = self._can_unscale()
        self._awaits_pass = False  # `scale` was called, and no pass has come through it since.
        self._stepped = self._graph_is_checked = False
        self._watch = watcher(self._lend, _LOSS_METHODS, backward=partialmethod(_backward, self), _is_scaled=True)
        for parameter in self._parameters:
            vars(parameter)["_init_grad"] = partial(_init_grad, parameter)
            self.prepare(parameter)

    def prepare(self, parameter: Parameter) -> None:
        """Watch the parameter's gradients before the user can take views of them."""
        with mx.autograd.pause():
            for gradient in self.gradients(parameter):
                if self.shows_true_scale and self.scales and not is_half(parameter):
                    gradient.keep_apart()

    def gradients(self, parameter: Parameter) -> list[WatchedGradient]:
        """One for each context. Gluon replaces the arrays whenever it casts, moves or freezes the parameter."""
        arrays, gradients = self._gradients.get(parameter, (None, []))
        if arrays is not parameter._grad and not is_lent(parameter):
            gradients = WatchedGradient.of(parameter)
            self._gradients[parameter] = parameter._grad, gradients
            self._variables |= _variables(parameter._data or ())
            for gradient in gradients:
                gradient.sources.insert(0 if parameter in self._held else len(gradient.sources), self)
        return gradients

    def release(self) -> None:
        """Leave the gradients to the next `wrap`."""
        for gradient in self._all():
            gradient.look()
            gradient.sources.remove(self)

    def begin(self, scale: float) -> None:
        """Get ready for passes at this `scale`."""
        with _LOCK, mx.autograd.pause():
            self.collect()
            if self._stepped:
                self._probes = {}
            self.shows_true_scale, self._stepped, self._awaits_pass = self._can_unscale(), False, True
            for gradient in () if self.shows_true_scale else self._all():
                gradient.seen = None
            adding = [p for p in self._parameters if p.grad_req == "add" and self.shows_true_scale and self.scales]
            for gradient in (gradient for parameter in adding for gradient in self.gradients(parameter)):
                gradient.keep_apart()
                if gradient.is_apart and gradient.divisor not in (None, scale):
                    gradient.look()
        for trainer in {parameter._trainer for parameter in self._parameters} if self.scales else ():
            if trainer is not None and not hasattr(trainer, "mpcore_engine"):  # `step` and `update` both call this.
                vars(trainer)["_check_and_rescale_grad"] = partial(_check_plain, trainer)

    def scaled(self, loss: Any, scale: float) -> Any:
        if type(loss) in (list, tuple):
            return type(loss)(self.scaled(each, scale) for each in loss)
        if isinstance(loss, dict):
            return {key: self.scaled(value, scale) for key, value in loss.items()}
        if not isinstance(loss, NDArray):
            raise ConfigError(f"scale: expected an NDArray, found {show(type(loss))}.")
        if hasattr(loss, "_is_scaled"):
            raise ConfigError(f"scale: this loss is scaled already. {_ONE_TRAINER}")
        plain = classic(loss)
        result = (mx.nd.cast(plain, np.float32) if loss.dtype == np.float16 else plain) * scale
        if mx.autograd.is_recording() and (self.scales or self._policy.dtype == "fp16"):
            if self.scales and not self._graph_is_checked:
                self._check_graph(result)
            if self.scales and self._find_parameters(result):
                self.begin(scale)
            result = mx.nd.add_n(self._probe(result, scale), result)  # First, so that a pass flags it first.
        result = result if plain is loss else result.as_np_ndarray()
        return self._watch(result) if self.scales else result

    def collect(self) -> None:
        with _LOCK:
            passed = [probe for probe, _ in self._probes.values() if probe._fresh_grad]
            for gradient in self._all():
                gradient.note()
            for probe in passed:
                probe._fresh_grad = self._awaits_pass = False

    def divisor(self) -> float | None:
        return next((divisor for probe, divisor in self._probes.values() if probe._fresh_grad), None)

    def checked(self, named: Iterable[tuple[str, Parameter]]) -> list[WatchedGradient]:
        """The gradients of these parameters on all contexts. Refuses any that does not have this trainer's scale."""
        self.collect()
        gradients = [self._checked(name, each) for name, parameter in named for each in self.gradients(parameter)]
        refuse_clipping(gradients)
        return gradients

    def _checked(self, name: str, gradient: WatchedGradient) -> WatchedGradient:
        others = gradient.origins - {self}
        if others and any(origin and origin.scales for origin in others):
            raise ConfigError(f"The gradient of {show(name)} is of a loss that another trainer scaled. {_ONE_TRAINER}")
        if others and self.scales:
            raise ConfigError(
                f"The gradient of {show(name)} is of a loss that this trainer did not scale, so no step was taken. "
                f"Call `backward` on what `trainer.scale(loss)` returns under `autograd.record`. {_ONE_TRAINER}"
            )
        return gradient

    def shown_scale(self, scale: float) -> float:
        """The scale of a gradient after a look."""
        return 1.0 if self.shows_true_scale else scale

    def common_scale(self, gradients: Sequence[WatchedGradient], scale: float) -> float:
        """Bring `gradients` to one scale, and return it. If none had a look they stay scaled, which saves a pass."""
        unseen = scale if self.shows_true_scale else 1.0
        if all(gradient.divisor == unseen and not gradient.is_apart for gradient in gradients):
            return scale
        for gradient in gradients:
            gradient.look(check=False)
        by_hand = self._awaits_pass and not any(gradient.origins for gradient in gradients)  # As from `autograd.grad`.
        return scale if by_hand else self.shown_scale(scale)

    def end(self) -> None:
        """After a step."""
        self._stepped, self._awaits_pass = True, False

    def _all(self) -> Iterable[WatchedGradient]:
        return (gradient for parameter in self._parameters for gradient in self.gradients(parameter))

    def _lend(self, handle: Any) -> Any:
        """A scaled loss's handle. `autograd.backward` asks for it before its pass, and lets go of it after."""
        self.collect()
        (memory := _Lent(handle)).on_return = lambda: self.collect() if self.divisor() else None
        return ctypes.c_void_p.from_buffer(memory)

    def _find_parameters(self, loss: NDArray) -> bool:
        """Take in the parameters outside the net that `loss` reaches, and return whether there are any.

        A graph only names its variables, so they are sought among all objects. Inputs, which are new at each step,
        cost one search.
        """
        unknown = _variables([loss]) - self._variables
        if len(unknown) in self._input_counts:
            return False
        every = (x for x in gc.get_objects() if issubclass(type(x), Parameter) and vars(x).get("_grad"))
        found = [parameter for parameter in every if not unknown.isdisjoint(_variables(parameter._data))]
        with _LOCK:
            self._parameters = self._parameters | dict.fromkeys(found)
            self.collect()
            self._input_counts.add(len(unknown - self._variables))
        return bool(found)

    def _can_unscale(self) -> bool:
        """Not beside fp16 gradients, whose small values would vanish."""
        return self._policy.master == "param" and not any(is_half(p) for p in self._held if p._grad)

    def _probe(self, like: NDArray, scale: float) -> NDArray:
        key = like.context, like.shape, like.dtype, scale
        with _LOCK, mx.autograd.pause():
            if key not in self._probes:
                (probe := mx.nd.zeros_like(like)).attach_grad()
                self._probes[key] = probe, scale if self.shows_true_scale else 1.0
            return self._probes[key][0]

    def _check_graph(self, loss: NDArray) -> None:
        """The output layers of MXNet's older API make up their own gradient."""
        graphs = [block._cached_graph[1] for _, block in walk(self._net) if getattr(block, "_cached_graph", None)]
        with suppress(mx.MXNetError):  # A loss without a graph.
            graphs.append(mx.autograd.get_symbol(loss))
        for graph in graphs:
            if found := _OUTPUT_LAYER.search(graph.tojson()):
                raise ConfigError(
                    f"{found[1]} ignores the gradient that it is given, and so the loss scale. "
                    "Use a loss of gluon.loss in its place, or pass Policy('fp16', loss_scale=None)."
                )
        self._graph_is_checked = True


class _Lent(bytearray):
    on_return: Callable[[], object]

    def __del__(self) -> None:
        self.on_return()


def _backward(loss: NDArray, true_scale: TrueScale, *args: Any, **options: Any) -> None:
    """A scaled loss's own `backward`. It lends no handle, since Python drops a Ctrl-C that comes in `__del__`."""
    true_scale.collect()
    NDArray.backward(SimpleNamespace(handle=HANDLE.__get__(loss)), *args, **options)
    true_scale.collect()


def _variables(arrays: Iterable[NDArray]) -> set[str]:
    """MXNet's names for the arrays with a gradient that these were recorded from, themselves included."""
    names: set[str] = set()
    for array in arrays:
        with suppress(mx.MXNetError):  # It is in no graph.
            names.update(name for name in mx.autograd.get_symbol(array).list_arguments() if name.startswith("var"))
    return names


def _init_grad(parameter: Parameter) -> None:
    """Gluon makes new gradients when a shape becomes known, and when `grad_req` or the contexts change."""
    type(parameter)._init_grad(parameter)
    if engine := getattr(parameter._trainer, "mpcore_engine", None):
        engine.true_scale.prepare(parameter)


def _check_plain(trainer: Trainer, rescale: float) -> None:
    """A trainer that is not wrapped cannot skip a step, so it gets no gradient that a scale may have made infinite."""
    for parameter in trainer._params:
        for gradient in WatchedGradient.of(parameter):
            gradient.look(check=False)
            if any(origin and origin.scales for origin in gradient.origins):
                raise ConfigError(
                    f"The gradient of {show(parameter.name)} is of a scaled loss, and this trainer is not wrapped. "
                    f"{_ONE_TRAINER}"
                )
    type(trainer)._check_and_rescale_grad(trainer, rescale)
