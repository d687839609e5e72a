"""`optimizer._amp_stash`: what takes over an optimizer's methods, since apex changes optimizers in place."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mpcore._errors import show
from mpcore._signals import signals_held
from mpcore.torch._base import internals
from mpcore.torch._base.ranks import has_group
from mpcore.torch._base.tensors import HALF
from mpcore.torch._model.casting import Casting
from mpcore.torch._model.statistics import Statistics
from mpcore.torch._optimizer import MixedOptimizer
from mpcore.torch._step.generic import needs_closure
from mpcore.torch._step.on_masters import copy_with
from mpcore.torch._weights.weight import waiting
from mpcore.torch.apex._errors import AmpError, AmpTypeError
from mpcore.torch.apex._fused import FusedStepper, is_fused
from mpcore.torch.apex._gradients import AmpGradients
from mpcore.torch.apex._masters import Masters, gradients_of
from mpcore.torch.apex._scaler import LossScaler
from mpcore.torch.apex._state import _amp_state, maybe_print
from mpcore.torch.apex._stepper import AmpStepper, overlaid

_METHODS = ("step", "zero_grad", "state_dict", "load_state_dict", "add_param_group")


class Stash:
    lazy_init_called = True  # Nothing is lazy here. Scripts set it all the same.

    def __init__(
        self, optimizer: Optimizer, casting: Casting, *, master_weights: bool, fused: bool | None = None
    ) -> None:
        """Checks, and changes nothing before `start`."""
        if hasattr(optimizer, "_amp_stash"):
            raise AmpError("This optimizer has been through amp.initialize or FP16_Optimizer. Do that only once.")
        self.optimizer, self._casting, self.master_weights = optimizer, casting, master_weights
        self.stepper = (
            FusedStepper(casting, optimizer) if is_fused(optimizer) else AmpStepper(casting, optimizer, fused=fused)
        )
        self._masters, self.gradients = Masters(self.stepper.engine, shown=master_weights), AmpGradients()
        self.access = self.stepper.engine.access
        self._own = {name: vars(optimizer).get(name) for name in _METHODS if name != "state_dict"}
        self._zero_grad = optimizer.zero_grad
        self._inside = self._stepped = False
        self._is_fresh = True  # No step has followed `initialize`, or the latest load.
        self._layout: object = None
        self.skip: str | None = None  # Why the next step is skipped.
        self.unchecked: tuple[LossScaler, int] | None = None  # The scaler and loss of a backward pass, until `finish`.
        self.unsynced = False  # That pass ran under DDP's `no_sync`.
        self.in_block = False  # Of `scale_loss`.

    def start(self) -> None:
        self.stepper.start(self._casting)

    def attach(self) -> None:
        """Once the whole model is cast."""
        optimizer = self.optimizer
        self.refresh()
        self._statistics = Statistics(self._casting.model)
        for name in (*_METHODS, "_lazy_init_maybe_master_weights", "_amp_lazy_init", "_master_params_to_model_params"):
            setattr(optimizer, name, MethodType(_forwarder(name), optimizer))
        optimizer._amp_stash = self  # type: ignore[attr-defined]

    @property
    def all_fp16_params(self) -> list[Tensor]:
        self.refresh()
        return list(self._masters.parameters)

    @property
    def all_fp32_from_fp16_params(self) -> list[Tensor]:
        self.refresh()
        return list(self._masters.masters) if self.master_weights else []

    @property
    def all_fp32_from_fp32_params(self) -> list[Tensor]:
        return [parameter for parameter in self.stepper.inner.parameters if parameter.dtype not in HALF]

    def master_params(self) -> list[Tensor]:
        if self.unsynced:
            self.gradients.close(checked=False, reduced=False)
        if not self.gradients.in_window:
            self.refresh()
        return self._masters.listed

    def refresh(self) -> None:
        """Notice parameters that joined, left or moved, and weights that were loaded."""
        if not self._inside:
            self._follow()
            self._masters.take_loads()

    def open(self, scale: float, taken: set[int]) -> None:
        """Before a backward pass. Weights may be perturbed for its sake, so as a rule the masters wait for the step."""
        if not self._inside:
            self._follow()
            masters, first = self._masters, not self.gradients.in_window and not self.unchecked
            is_loaded = self._is_fresh or (waiting and not waiting.isdisjoint(masters.weights))
            if first and (masters.edited or is_loaded):  # The script may edit them next.
                masters.take_loads(by_value=masters.edited or not (self._stepped or self.stepper.has_loaded_masters))
        self.gradients.open(scale, taken)
        self.unsynced = False

    _lazy_init_maybe_master_weights = _amp_lazy_init = refresh

    def _master_params_to_model_params(self) -> None:
        self.refresh()
        self._masters.reconcile(low_bits=True)
        self._masters.mark()

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        internals.mark_stepped(self.optimizer)
        if closure and needs_closure(self.optimizer):
            return self._search(closure, options)
        with torch.enable_grad():
            loss = closure() if closure else None
        if self.unchecked:
            finish([self], *self.unchecked)
        if not self.gradients.in_window and self._misses_gradients():
            raise AmpError(
                "The masters have no gradients. Call backward inside amp.scale_loss, or FP16_Optimizer.backward."
            )
        with nullcontext() if self.skip else internals.global_step_hooks(self.optimizer), self.access.held():
            if self.skip:
                maybe_print(self.skip)
                self.gradients.drop_overflowed()
            else:
                with self._engine_at_work(), _amp_state.handle._disable_casts():
                    self._reconcile()
                    # Another rank's overflow may have been added to them since they were checked.
                    checked = self.gradients.finite and not has_group()
                    result = self.stepper.run(gradients_of(self._masters.listed), checked, **options)
                    self._masters.mark()
                self._stepped, self._is_fresh, loss = True, False, result if loss is None else loss
            self._statistics.mend()
            self._end_window()
        return loss

    def zero_grad(self, *args: Any, **options: Any) -> None:
        self._zero_grad(*args, **options)
        for parameter in self._masters.parameters if self.master_weights else ():
            parameter.grad = None
        if self.in_block:  # The backward pass is yet to come.
            self.skip = None
            self.gradients.forget()
        else:
            self._end_window()
        self.stepper.engine.forget_gradients()

    def state_dict(self) -> dict[str, Any]:
        """This reads a copy, since another thread may be about to step."""
        with self.access.held():
            if self._inside:  # The optimizer's own code asks.
                return type(self.optimizer).state_dict(self.optimizer)
            if not self._stepped and not self._keeps_low_bits():
                self._reconcile()
                self._masters.mark()
            twin = copy_with(
                self.optimizer, dict(zip(map(id, self._masters.masters), self._masters.parameters, strict=True))
            )
            with overlaid(twin, {"state_dict": None}):
                return self.stepper.state_dict_of(twin)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self._engine_at_work():
            self._masters.take_loads()
            self.stepper.load(state_dict)
            self._is_fresh = True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        with self._engine_at_work():
            MixedOptimizer(self.stepper.engine).add_param_group(param_group)
        self.refresh()

    def _search(self, closure: Callable[[], Any], options: dict[str, Any]) -> Any:
        """The step of L-BFGS and its like. An evaluation that overflows is repeated at the lower scale."""
        if self.all_fp32_from_fp16_params:
            name = type(self.optimizer).__name__
            raise AmpError(f"{name} calls its closure itself, which needs O0 or O1. Or use mpcore.torch.wrap.")
        with internals.global_step_hooks(self.optimizer), self._engine_at_work():
            loss = self.stepper.run(closure=closure, **options)
        self._end_window()
        return loss

    def _follow(self) -> None:
        if not self._masters.stand():
            with self._engine_at_work():  # Entering it is what pairs parameters and masters anew.
                pass

    def _misses_gradients(self) -> bool:
        masters = self._masters
        ran = self.master_weights and any(weight.accumulator.fresh for weight in masters.weights)
        return ran and all(master.grad is None for master in masters.masters)

    def _keeps_low_bits(self) -> bool:
        # Ranks start from one rank's 16-bit weights, while each has the low bits of its own initial ones.
        return self.master_weights and (self._stepped or self.stepper.has_loaded_masters or not has_group())

    def _reconcile(self) -> None:
        self._masters.reconcile(low_bits=self._keeps_low_bits())

    def _end_window(self) -> None:
        self.skip = self.unchecked = self.gradients.scale = None
        self.unsynced = False
        self.gradients.forget()

    @contextmanager
    def _engine_at_work(self) -> Iterator[None]:
        """Inside this block the optimizer is as the user made it."""
        with self.access.held():
            masters, was_inside, self._inside = self._masters, self._inside, True
            try:
                with overlaid(self.optimizer, self._own), masters.hidden():
                    yield
            finally:
                self._inside = was_inside
                if self._layout is not masters.layout:
                    self._layout, shown = masters.layout, self.master_weights
                    plain = self.all_fp32_from_fp32_params if shown else self.stepper.inner.parameters
                    self.gradients.hold(masters.parameters if shown else [], masters.masters if shown else [], plain)


@signals_held()
def begin(stashes: Sequence[Stash], scaler: LossScaler, loss_id: int) -> float:
    """Returns the scale for the loss."""
    scale, taken = float(scaler.loss_scale()), set[int]()
    for stash in stashes:
        stash.open(scale, taken)
        stash.unchecked = scaler, loss_id
        scaler.follow(stash.stepper.inner.parameters)
        if stash is not stashes[-1]:
            taken.update(map(id, stash.stepper.inner.parameters))
    return scale


@signals_held()
def finish(stashes: Sequence[Stash], scaler: LossScaler, loss_id: int, *, check: bool = True) -> None:
    """Unscale, adjust the scale, and arm the skip."""
    if not (stashes := [stash for stash in stashes if stash.unchecked]):  # They have stepped inside the block.
        return
    scaler.clear_overflow_state()
    for stash in stashes:
        stash.unchecked, stash.unsynced = None, False
        if not stash.gradients.close(checked=check):
            scaler._overflow_buf.fill_(1)
    if check and scaler.update_scale():
        change = "reducing loss scale to" if scaler.dynamic else "keeping loss scale at"
        for stash in stashes:
            stash.skip = f"Gradient overflow.  Skipping step, loss scaler {loss_id} {change} {scaler.loss_scale()}"


def _forwarder(name: str) -> Callable[..., Any]:
    def method(optimizer: Any, *args: Any, **options: Any) -> Any:
        return getattr(optimizer._amp_stash, name)(*args, **options)

    # Tells schedulers that `step` reports to them, whether they were made before amp.initialize or after.
    vars(method)[internals.SCHEDULED], method.__name__ = True, name
    return torch.compiler.disable(method)  # type: ignore[no-any-return]


def stash_of(optimizer: Any) -> Stash:
    if isinstance(stash := getattr(optimizer, "_amp_stash", None), Stash):
        return stash
    error = AmpError if isinstance(optimizer, Optimizer) else AmpTypeError
    raise error(f"Expected an optimizer that has been through amp.initialize, found {show(type(optimizer))}.")
