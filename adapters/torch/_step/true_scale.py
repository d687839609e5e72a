"""Keeps an fp32 `.grad` at true scale whenever `backward` returns, with no hook on any parameter.

During a backward pass all gradients are scaled, so that autograd, DDP and FSDP2 add like to like: its start multiplies
the sums so far, and its end checks and divides them. A power of two loses no bit. A 16-bit `.grad` stays scaled, since
small gradients would vanish in it.
"""

import math
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from mpcore._errors import ConfigError
from mpcore._signals import signals_held
from mpcore.torch._base import internals
from mpcore.torch._base.device import is_capturing
from mpcore.torch._base.ranks import has_group
from mpcore.torch._base.shards import local
from mpcore.torch._base.tensors import HALF, beside
from mpcore.torch._step.guard import PlainSteps
from mpcore.torch._step.rescaling import Scale, divide, multiply
from mpcore.torch._step.seal import Seal
from mpcore.torch._weights.repeats import Repeats

# A backward pass may reach any optimizer's parameters, so it must find them all.
_live: weakref.WeakValueDictionary[int, "TrueScale"] = weakref.WeakValueDictionary()
_keys = count()


class _Since(Enum):
    """What has happened since the last step, and so what `.grad` is.

    An ordinary step goes from NOTHING through SCALE and BACKWARD to NOTHING. `autograd.grad` leads to GRAD in the place
    of BACKWARD, and `zero_grad` from BACKWARD to CLEARED. A pass from an unscaled loss leads back to NOTHING, or if it
    adds to gradients that were there, marks them as mixed. A step refuses those, and any new gradient under NOTHING.
    """

    NOTHING = auto()  # No loss was scaled.
    SCALE = auto()  # One was, with no backward pass. Gradients that were assigned are scaled.
    GRAD = auto()  # `autograd.grad` has handed scaled gradients out. Those that were assigned since are scaled.
    BACKWARD = auto()  # They are true.
    CLEARED = auto()  # True ones were handed out, and `.grad` is empty. Those that are assigned are true.


_EMPTY = (_Since.SCALE, _Since.CLEARED)  # Until a pass from another loss reaches `.grad`.


class TrueScale:
    """The gradients of one wrapped optimizer."""

    def __init__(self, *, scales: bool, rounded: bool) -> None:
        """`rounded` if the user has asked for 16-bit weights."""
        self.parameters: Sequence[Tensor] = ()
        self.bystanders: Sequence[Tensor] = ()  # The model's others. `clip_grad_norm_` may be given those too.
        self._guarded: Sequence[Tensor] = ()
        self.scales, self._repeats = scales, Repeats() if rounded else None
        self._key, self._walked = next(_keys), set[int]()
        self._thread: int | None = None  # The one that trains. Another thread's backward passes are not ours.
        self._since = _Since.NOTHING
        self._scale: Scale = 1.0  # Of the latest loss.
        self._pass: _Pass | None = None  # One that is under way, or that an exception has ended.
        self._true = _Marks(())  # After `autograd.grad`, the gradients that were there already,
        self._are_sums = False  # and whether a backward pass of this step had made them.
        self._halves, self._stepped_on = Seal(()), _Marks(())
        self._checks_values = True  # Of 16-bit gradients: until a step on finite ones, and after any edit.
        self._has_seen_edits = False
        self._mixed = _Marks(())  # Gradients that a pass of unknown scale has added to.
        self._plain_steps = PlainSteps()
        self._losses = 0  # How many have been scaled.
        self._overflowed: dict[torch.device, Tensor] = {}  # Kept, since a clamp would hide an infinity from the step.
        self._is_captured = False  # A CUDA graph replays a backward pass without a word to us.
        _live[self._key] = self

    def hold(self, parameters: Sequence[Tensor], others: Iterable[Tensor] = ()) -> None:
        """Look after the optimizer's present `parameters`, beside `others` and all that it has known."""
        seen: set[int] = set()
        if not self.parameters:  # Gradients from before `wrap` count as an earlier step's.
            self._stepped_on = _first_gradient(parameters)
        known = (*self.parameters, *self.bystanders, *others)
        self.parameters, self.bystanders = _unseen(parameters, seen), _unseen(known, seen)
        self._guarded = [parameter for parameter in parameters if parameter.dtype in HALF]

    def scaled(self, loss: Tensor, scale: Scale) -> Tensor:
        wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
        if not torch.compiler.is_compiling():
            self._thread = threading.get_ident()
            if self._repeats:  # The loss may use weights outside any call of the model.
                self._repeats.watch(loss)
        if not self.scales:
            return wide * scale
        factor = beside(loss, scale)
        if torch.compiler.is_compiling():
            apply: Callable[..., Tensor] = _Compiled.apply
            return apply(wide, torch.as_tensor(factor, dtype=wide.real.dtype, device=loss.device), self._key)
        source: Any = loss.grad_fn
        if source and "mpcore_scaled" in source.metadata:
            raise ConfigError("scale: this loss is scaled already. Scale it once, with one optimizer.")
        if self._since in (_Since.NOTHING, _Since.SCALE, _Since.CLEARED):
            self._since, self._scale = _Since.SCALE, scale
        self._losses += 1
        # The walk takes too long for every loss. An optimizer that has yet to step is found in no other way.
        if self._losses.bit_count() == 1 or self._walked != set(_live):
            self._walked = set(_live)
            self.hold(self.parameters, _parameters_behind(source))
        scaled = wide * factor
        node: Any = scaled.grad_fn
        if node:
            node.metadata["mpcore_scaled"] = True
            node.register_prehook(partial(_begin, self._key, scale))
        if source:
            source.register_prehook(partial(_notice_bare_pass, self._key))
        return scaled

    def share(self) -> None:
        """Another, whose scale is the same, has scaled a loss for this optimizer too."""
        self._since, self._thread = _Since.BACKWARD, threading.get_ident()

    def notice_pass(self) -> None:
        """A backward pass has come to an output of the model. It may not have started from a scaled loss."""
        if not self._pass and self._since is not _Since.NOTHING and internals.is_plain_backward():
            internals.at_end_of_backward(partial(self._after_bare_pass, _Marks(self.parameters)))

    def _after_bare_pass(self, before: "_Marks") -> None:
        reached = [p for p in self.parameters if p.grad is not None and not before.holds(p)]
        if reached and self._since in (_Since.BACKWARD, _Since.GRAD):
            self._mixed = _Marks(reached)
        elif reached:
            self._since = _Since.NOTHING

    def make_true(self) -> None:
        """Make every fp32 gradient true, or refuse. For the step, and whoever else reads them."""
        if self._pass:
            self._pass.end()
        if self._mixed.are_nonzero():
            raise ConfigError(
                "After a scaled backward pass, another went through the model from a loss that was not scaled, so the "
                "scale of `.grad` is unknown. Call opt.scale(loss).backward() for every loss. To go on from the scaled "
                "gradient g of a tensor h, call opt.scale((h * g).sum() / opt.stats.scale).backward()."
            )
        if self._since is _Since.NOTHING and self.scales and not self._is_captured:
            self._refuse_unscaled()
        elif self._since in (_Since.SCALE, _Since.GRAD):
            self._unscale_assigned()
            self._since = _Since.BACKWARD
        if self._halves.is_broken() or (self._halves.was_edited and not self._repeats):
            raise ConfigError(
                "A 16-bit parameter's `.grad` is scaled, and was edited as if it were not. Clip with clip_norm, edit "
                "opt.gradients(), or keep that parameter in fp32."
            )

    def assume_scaled(self, scale: Scale) -> None:
        """Beside 16-bit gradients that were assigned by hand, which are scaled, so are the others."""
        if self._since is _Since.NOTHING and self.scales and not self.is_stale():
            self._since, self._scale = _Since.SCALE, scale

    def is_stale(self) -> bool:
        """Whether the gradients are still those of the last step."""
        return self._stepped_on.stand()

    def check(self) -> None:
        """Before the true gradients are handed out to be edited or assigned. An edit could hide an overflow."""
        if self._since is _Since.NOTHING:
            self._since = _Since.CLEARED
        self._unscale(self.parameters, 1.0)

    def show_overflow(self, sums: Tensor) -> None:
        """Make the `sums` of the gradients' squares infinite, if an edit has hidden an overflow from them."""
        for flag in self._overflowed.values():
            sums.masked_fill_(flag.to(sums.device).bool() & sums.sum().isfinite(), math.inf)

    def stepped(self) -> None:
        self._since, self._thread = _Since.NOTHING, threading.get_ident()
        self._stepped_on = _first_gradient(self.parameters)
        self._has_seen_edits |= self._halves.was_edited
        self._checks_values = self._has_seen_edits or (self._checks_values and not self._halves.has_seen_values())
        self.cleared()

    def cleared(self) -> None:
        """The gradients so far are gone. Any that `autograd.grad` has handed out may be assigned yet."""
        if self._since is _Since.BACKWARD:
            self._since = _Since.CLEARED
        self._are_sums, self._halves, self._mixed = False, Seal(()), _Marks(())
        self._forget_overflow()

    def _forget_overflow(self) -> None:
        for flag in self._overflowed.values():
            flag.zero_()

    def _refuse_unscaled(self) -> None:
        gradients = (local(parameter.grad) for parameter in self.parameters if parameter.grad is not None)
        if not self.is_stale() and any(map(_is_nonzero, gradients)):
            raise ConfigError(
                "These gradients do not come from a loss that this optimizer scaled, so small ones have vanished or "
                "an overflow could not lower the scale. Call opt.scale(loss).backward(), and drop any GradScaler. For "
                "one loss and several optimizers, wrap them together: wrap(model, [first, second], ...). Assign true "
                "gradients from elsewhere through opt.gradients()."
            )

    def _unscale_assigned(self) -> None:
        true = self._true if self._since is _Since.GRAD else _Marks(())
        if self._since is _Since.GRAD and self._are_sums and true.changed():
            raise ConfigError(
                "`.grad` was true after backward, and has changed since autograd.grad gave scaled gradients, so its "
                "scale is unknown. Call autograd.grad before backward, or add to `.grad` with backward(inputs=...)."
            )
        self._unscale([parameter for parameter in self.parameters if not true.holds(parameter)], self._scale)

    def _unscale(self, parameters: Sequence[Tensor], scale: Scale) -> None:
        divide(parameters, scale, self._overflowed)

    @signals_held()
    def _begin(self, scale: Scale) -> None:
        if internals.is_backward_compiled():
            raise ConfigError(
                "Compiled autograd does not say when a backward pass ends, so `.grad` would stay scaled. Use bf16, "
                "which needs no scale, or call backward outside the compiled function."
            )
        if self._pass and self._pass.task == internals.backward_task():
            self._pass.join(self, scale)
            return
        others = (each for each in list(_live.values()) if each is not self and self._shares_passes_with(each))
        members = [self, *others]
        for each in members:
            if each._pass:
                each._pass.end()
            if each._since is _Since.GRAD:
                each._unscale_assigned()
        if not self._mixed.are_nonzero():
            self._mixed = _Marks(())
        if self._since is _Since.GRAD:
            self._since = _Since.BACKWARD if self._are_sums else _Since.NOTHING
        _Pass(members, scale)

    def _shares_passes_with(self, other: "TrueScale") -> bool:
        """A loss that was scaled in compiled code has had no walk, so it may have reached any."""
        return other._thread == self._thread or not self._losses

    def _ended(self, scale: Scale, *, accumulated: bool) -> None:
        """After a pass from a loss of its own."""
        self._scale, self._is_captured = scale, self._is_captured or is_capturing()
        if accumulated:
            self._since = _Since.BACKWARD
            self._halves = Seal(self._guarded, with_values=self._checks_values and not self._is_captured)
        else:
            self._are_sums, self._since = self._since is _Since.BACKWARD, _Since.GRAD
            self._true = _Marks(self.parameters)


class _Pass:
    """One backward pass, from a loss of the first of `members`."""

    def __init__(self, members: Sequence[TrueScale], scale: Scale) -> None:
        self.task = internals.backward_task()
        self._owners, self._scale = {members[0]: scale}, scale
        self._held = {each: each.parameters for each in members}
        self._others = members[0].bystanders
        if members[1:]:  # They may share parameters.
            seen: set[int] = set()
            self._held = {each: _unseen(each.parameters, seen) for each in members}
            self._others = _unseen([p for each in members for p in each.bystanders], seen)
        has_sums = [multiply(parameters, scale) for parameters in (*self._held.values(), self._others)]
        if not has_sums[0] or has_group():  # Ranks must go by the pass that DDP reduced, and not by their own.
            members[0]._forget_overflow()
        # `autograd.grad` and backward(inputs=...) look alike, but for what they do to `.grad`.
        is_plain = internals.is_plain_backward()
        unsure = [each for each in members if not is_plain or (each._since in _EMPTY and each is not members[0])]
        self._before = {each: _Marks(each.parameters) for each in unsure}
        for each in members:
            each._pass = self
        queue = internals.at_end_of_backward
        queue(callback := partial(queue, self.end))  # Twice, to come after the callbacks in which DDP and FSDP2 finish.
        weakref.finalize(callback, self.end)  # Autograd only drops it after an exception.

    def join(self, owner: TrueScale, scale: Scale) -> None:
        """The pass has come to a second scaled loss, which may be another optimizer's."""
        if owner not in self._owners:
            self._owners[owner] = scale
            multiply(self._held[owner], scale / self._scale)

    @signals_held()
    @torch.no_grad()
    def end(self) -> None:
        held, others, self._held, self._others = self._held, self._others, {}, ()
        for each, parameters in held.items():
            each._pass, before = None, self._before.get(each)
            reached = before is None or not all(p.grad is None or before.holds(p) for p in each.parameters)
            if each in self._owners:
                each._unscale(parameters, self._owners[each])
                each._ended(self._owners[each], accumulated=reached)
            else:
                divide(parameters, self._scale, {})
                if reached and each._since in _EMPTY:
                    each._since = _Since.NOTHING
                elif each._since is _Since.GRAD:
                    each._true = _Marks(each.parameters)
        flags: dict[torch.device, Tensor] = {}
        divide(others, self._scale, flags)
        for owner in self._owners if others else ():
            owner._plain_steps.guard(others, flags.values())
        self._owners, self._before = {}, {}


class _Marks:
    """Tells later whether gradients are as they were, without keeping them alive."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._marks = {
            p: (weakref.ref(p.grad), internals.version(local(p.grad))) for p in parameters if p.grad is not None
        }

    def holds(self, parameter: Tensor) -> bool:
        mark, grad = self._marks.get(parameter), parameter.grad
        return mark is not None and grad is not None and mark[0]() is grad and mark[1] == internals.version(local(grad))

    def stand(self) -> bool:
        return bool(self._marks) and all(map(self.holds, self._marks))

    def are_nonzero(self) -> bool:
        """Whether any is still there, edited or not, and has not been cleared."""
        kept = (p.grad for p, (reference, _) in self._marks.items() if p.grad is not None and reference() is p.grad)
        return any(map(_is_nonzero, map(local, kept)))

    def changed(self) -> bool:
        """Whether one was edited or replaced, other than to clear it."""
        return any(p.grad is not None and not self.holds(p) and _is_nonzero(local(p.grad)) for p in self._marks)


def _first_gradient(parameters: Iterable[Tensor]) -> _Marks:
    return _Marks(next(([parameter] for parameter in parameters if parameter.grad is not None), ()))


def _parameters_behind(node: Any) -> list[Tensor]:
    """All that a loss's graph trains, such as class centres that no model lists."""
    seen, waiting = {node, None}, [node] if node else []
    while waiting:
        new = {following for following, _ in waiting.pop().next_functions} - seen
        seen |= new
        waiting += new
    return [leaf for each in seen if isinstance(leaf := getattr(each, "variable", None), torch.nn.Parameter)]


def _begin(key: int, scale: Scale, *_: Any) -> None:
    if owner := _live.get(key):
        owner._begin(scale)


def _notice_bare_pass(key: int, *_: Any) -> None:
    """For `backward` on the loss itself, after what `scale` returned was dropped."""
    if (owner := _live.get(key)) and owner._since is _Since.SCALE and not owner._pass:
        owner._since = _Since.NOTHING


@torch.library.custom_op("mpcore::begin_backward", mutates_args=())
def _begin_compiled(gradient: Tensor, scale: Tensor, key: int) -> Tensor:
    """An operator, since a compiled backward pass runs no hooks."""
    _begin(key, scale.clone())
    return gradient * scale


_begin_compiled.register_fake(lambda gradient, scale, key: torch.empty_like(gradient))


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, scale: Tensor, key: int) -> Tensor:
        ctx.scale, ctx.key = scale, key
        return loss * scale

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _begin_compiled(gradient.detach(), ctx.scale, ctx.key), None, None


def _unseen(parameters: Iterable[Tensor], seen: set[int]) -> list[Tensor]:
    found = {id(parameter): parameter for parameter in parameters if id(parameter) not in seen}
    seen.update(found)
    return list(found.values())


def _is_nonzero(gradient: Tensor) -> bool:
    return bool((internals.sparse_values(gradient) if gradient.is_sparse else gradient).any())
