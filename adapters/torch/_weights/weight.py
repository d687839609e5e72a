"""A parameter in training: its master, and any loaded values that wait for the next step.

A model and its optimizer load their state dicts one after the other, in either order, before `wrap` or after it. So a
load only leaves its fp32 values here. They count wherever the parameter turns out to be their rounding.
"""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mpcore._access import Access
from mpcore.torch._base import internals
from mpcore.torch._base.shards import is_sharded, local
from mpcore.torch._base.tensors import HALF, blocks, fill, laid_out_as, rounds_to
from mpcore.torch._weights import masters
from mpcore.torch._weights.accumulator import Accumulator
from mpcore.torch._weights.masters import OWN

ROUNDED_BY_LOAD = "_mpcore_rounded_by_load"  # An attribute of a parameter: its version when that happened.

# By the id of the parameter, which so carries nothing of ours. An entry lasts as long as an optimizer holds it.
_tracked: weakref.WeakValueDictionary[int, "Weight"] = weakref.WeakValueDictionary()
waiting: weakref.WeakSet["Weight"] = weakref.WeakSet()  # Those with loaded values, so that a step need not ask each.


class Weight:
    """All the optimizers that hold the parameter share this one object."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter, self.came_as = parameter, parameter.dtype
        self.master = OWN
        self.accumulator = Accumulator(parameter)
        self.access: Access | None = None  # That of the engine which trains it.
        self.saved_master: tuple[Tensor, torch.dtype] | None = None  # With the dtype that its run rounded it to.
        self._loaded_fp32: Tensor | None = None  # What the model's own state dict held.
        self._wanted = "copy"  # The policy's kind of master.
        self._rounded_to = parameter.dtype  # The dtype that `master` is for. The user may have cast it since.
        self._hidden: Tensor | None = None  # The parameter's own contents, while it shows another tensor,
        self._shows_master = False  # and whether that is the master.

    @property
    def has_master(self) -> bool:
        return self.master is not OWN

    @property
    def is_hidden(self) -> bool:
        return self._hidden is not None

    @property
    def own(self) -> Tensor:
        """The parameter as training has it, whatever it shows."""
        return self.parameter if self._hidden is None else self._hidden

    def show(self, stand_in: Tensor, *, is_master: bool) -> None:
        """Until `hide`, the parameter is the same object with the contents of `stand_in`, a leaf that has its own."""
        _exchange(self.parameter, stand_in)
        self._hidden, self._shows_master = stand_in, is_master

    def hide(self) -> Tensor:
        """Returns the stand-in, with any edits. The caller decides whether those count."""
        stand_in = self.own
        _exchange(self.parameter, stand_in)
        self._hidden, self._shows_master = None, False
        return stand_in

    def value(self, out: Tensor | None = None) -> Tensor:
        """The value that the next step would start from, in `out` or in a new tensor. This changes nothing else."""
        weight, master, saved, loaded = self.own.detach(), self.master, self.saved_master, self._loaded_fp32
        if out is None:
            dtype = torch.float32 if weight.dtype in HALF else weight.dtype
            out = torch.empty_like(weight, dtype=dtype, memory_format=torch.contiguous_format)
        if self._shows_master:
            return fill(out, self.parameter.detach())
        if self._was_resized():
            master, saved, loaded = OWN, None, None
        elif self.has_master and weight.dtype is not self._rounded_to:
            master, saved, loaded = OWN, self._before_cast(), None
        known = [weight if x is None else x for x in (master.stored, saved and saved[0], loaded)]
        for result, now, *others in blocks(*map(local, (out, weight, *known))):
            stored, of_optimizer, of_model = (x.to(now.device) for x in others)
            best = master.value(now, stored)
            if saved:
                best = torch.where(masters.became(of_optimizer, saved[1], now), of_optimizer, best)
            if loaded is not None:  # A value that is only a rounded master, widened again, adds nothing.
                adds = rounds_to(of_model, now) & (of_model != now)
                adds &= ~masters.became(of_optimizer, saved[1], of_model) if saved else True
                best = torch.where(adds, of_model, best)
            result.copy_(best)
        return out

    def wide(self) -> Tensor:
        """`value`, in the parameter's layout: in the memory of the master if that is fp32, and else in a new tensor."""
        own = self.master.stored if self.has_master else self.parameter.data
        if own is not None and own.is_floating_point():
            return self.value(own) if self.has_master or self in waiting else own
        return self.value(torch.empty_like(self.parameter, dtype=torch.float32))

    def reconcile(self) -> None:
        """Take the loaded values, and any edits of the parameter, into the master for good."""
        value = self.wide()
        if self.has_master:
            self.master.assign(self.parameter.data, value)  # Unseen by a backward pass that is yet to come.
        self._wait_for(None, None)

    def assign(self, value: Tensor) -> None:
        """Set both the parameter and its master."""
        fill(self.parameter.detach(), value)
        if self.is_hidden:
            return
        self.match_parameter()
        self._wait_for(None, None)
        if self.has_master:
            self.master.assign(self.parameter.detach(), value)

    def match_parameter(self, *, trained: bool = False) -> None:
        """Catch up with a parameter that was moved, cast, resized or thawed, or that a saved run had `trained`."""
        if self.is_hidden:
            return
        parameter = self.parameter
        self.accumulator.watch(compact=self._wanted in ("split", "stochastic"))
        if not self.has_master:
            trains = trained or parameter.requires_grad or parameter.grad is not None
            if parameter.dtype in HALF and trains and not is_sharded(parameter):  # A step refuses a 16-bit shard.
                self._start_from(parameter.detach().float())
        elif self._was_resized() or parameter.dtype is not self._rounded_to:
            saved = None if self._was_resized() else self._before_cast()
            self._start_from(parameter.detach().float() if parameter.dtype in HALF else parameter.data)
            self._wait_for(saved, None)
        elif (stored := self.master.stored) is not None:
            self.master.stored = laid_out_as(parameter, stored, stored.dtype)

    def convert(self, dtype: torch.dtype, master: str | None = None) -> None:
        """Change the parameter's dtype or its kind of `master` in place, losing no bit of its fp32 value."""
        parameter, master = self.parameter, master or self._wanted
        if parameter.dtype is not dtype or (self.has_master and masters.kind_for(master, dtype) != self.master.kind):
            self.match_parameter()
            value, grad, parameter.grad, self._wanted = self.wide(), parameter.grad, None, master
            parameter.data = torch.empty_like(parameter, dtype=dtype)
            self._start_from(value)
            parameter.grad = None if grad is None else grad.to(dtype)
        self._wanted = master

    def restore(self, master: Tensor, dtype: torch.dtype, *, was_split: bool, keep_own: bool = False) -> None:
        """Take a saved master, whose run had `dtype` weights. With `keep_own`, the present one counts as loaded."""
        parameter = self.parameter.detach()
        loaded = self.value().cpu() if keep_own and self.master.stored is not None else self._loaded_fp32
        if self.master.take(master) and dtype is parameter.dtype and not was_split:
            return self._wait_for(None, loaded)
        if is_sharded(parameter):
            master = laid_out_as(parameter, master, torch.float32)
        self._wait_for(
            (master.to(master.device if is_sharded(master) else "cpu", torch.float32, copy=True), dtype), loaded
        )

    def before_load(self, value: Tensor | None) -> None:
        """The model is about to load the parameter: from `value`, if that is wider."""
        if self.master.stored is not None and not self.is_hidden:
            saved = self.saved_master
            if not saved and not self.master.stored.is_floating_point():  # The host has room for the whole master.
                saved = (
                    self.value(torch.empty(self.parameter.shape, dtype=torch.float32, device="cpu")),
                    self._rounded_to,
                )
            self.master.take(None)
            self._wait_for(saved, None if value is None else value.detach().to("cpu", torch.float32, copy=True))

    def for_replicas(self) -> tuple[list[Tensor | None], torch.dtype | None]:
        """All that `value` weighs against the parameter, for a replica to `adopt`."""
        self.match_parameter()
        saved, dtype = self.saved_master or (None, None)
        return [self.master.stored, saved, self._loaded_fp32], dtype

    def adopt(self, tensors: Sequence[Tensor | None], dtype: torch.dtype | None) -> None:
        stored, saved, loaded = tensors
        if stored is not None and self.master.stored is not None:
            self.master.stored.copy_(stored)
        self._wait_for(None if saved is None or dtype is None else (saved, dtype), loaded)

    def _wait_for(self, saved: tuple[Tensor, torch.dtype] | None, loaded: Tensor | None) -> None:
        self.saved_master, self._loaded_fp32 = saved, loaded
        waiting.add(self) if saved or loaded is not None else waiting.discard(self)

    def _start_from(self, value: Tensor) -> None:
        self._rounded_to = self.parameter.dtype
        self.master = masters.make(masters.kind_for(self._wanted, self._rounded_to), self.parameter.data, value)
        self._wait_for(None, None)

    def _was_resized(self) -> bool:
        others = (self.master.stored, self.saved_master and self.saved_master[0], self._loaded_fp32)
        return any(x is not None and x.shape != self.own.shape for x in others)

    def _before_cast(self) -> tuple[Tensor, torch.dtype]:
        """The master, as a saved one: a cast such as `model.float()` may yet be undone."""
        weight, stored = self.own.detach().to(self._rounded_to), self.master.stored
        if stored is not None and stored.is_floating_point():
            return stored, self._rounded_to
        return self.master.value(
            weight, weight if stored is None else stored.to(weight.device)
        ).float(), self._rounded_to


def _exchange(parameter: Tensor, other: Tensor) -> None:
    if not is_sharded(parameter):
        return internals.swap_contents(parameter, other.requires_grad_(parameter.requires_grad))
    for a, b in blocks(local(parameter).detach(), local(other).detach()):  # FSDP2 gathers from the shard's address.
        before = a.clone()
        a.copy_(b)
        b.copy_(before)


def weight_of(parameter: Tensor) -> Weight | None:
    return _tracked.get(id(parameter))


def weights_of(model: nn.Module) -> dict[Tensor, Weight]:
    """The model's parameters that some live wrapped optimizer holds."""
    return {parameter: weight for parameter in model.parameters() if (weight := weight_of(parameter))}


def tracked(parameter: Tensor) -> Weight:
    """The parameter's weight, made if it has none."""
    return weight_of(parameter) or _tracked.setdefault(id(parameter), Weight(parameter))
