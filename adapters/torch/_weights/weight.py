"""One parameter's fp32 master, and the rule that the weight wins over it."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mpcore import _rounding
from mpcore.torch._base.shards import is_sharded, local
from mpcore.torch._base.tensors import HALF, bits, blocks, fill, laid_out_as, rounds_to
from mpcore.torch._weights import masters as _masters
from mpcore.torch._weights.accumulator import Accumulator

# By the id of the parameter, which then carries nothing of ours. An entry lasts as long as an optimizer holds it.
_tracked: weakref.WeakValueDictionary[int, "Weight"] = weakref.WeakValueDictionary()
ROUNDED_BY_LOAD = "_mpcore_rounded_by_load"  # An attribute of a parameter: its version when that happened.


def weight_of(parameter: Tensor) -> "Weight | None":
    return _tracked.get(id(parameter))


def weights_of(model: nn.Module) -> dict[Tensor, "Weight"]:
    """The model's parameters that some live wrapped optimizer holds."""
    return {parameter: weight for parameter in model.parameters() if (weight := weight_of(parameter))}


def tracked(parameter: Tensor) -> "Weight":
    """The parameter's weight, made if it has none."""
    return weight_of(parameter) or _tracked.setdefault(id(parameter), Weight(parameter))


class Flag:
    """Raised for an optimizer when one of its weights needs a look, so that a step need not ask each."""

    raised = True


class Weight:
    """A parameter in training. All the optimizers that hold the parameter share this one object.

    Loads only leave candidates here. They are weighed against the parameter when its value is next needed,
    so the order of wrapping and loading cannot matter.

    A split or stochastic master is packed: `master` then has its shape but no memory. It is unpacked while the
    user's own optimizer works on it, and a split one also from a load until the next step.
    """

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.gradient = Accumulator(parameter)
        self.master: nn.Parameter | None = None  # Only a 16-bit parameter has one.
        self._memory: Tensor  # The master's, which the fused path holds the address of.
        self._wanted = "copy"  # The policy's kind of master.
        self._remainder: Tensor | None = None
        self._packed = False
        self._dtype = parameter.dtype  # What the master was last rounded to.
        self.came_as = parameter.dtype
        self.loaded_fp32: Tensor | None = None  # The fp32 values that the model last loaded.
        self.carried: tuple[Tensor, torch.dtype] | None = None  # A master from a run in another dtype.
        self.flags: set[Flag] = set()  # One for each optimizer.
        self.trainer: Callable[[], Any] = lambda: None  # The wrapped optimizer that took it last.
        self.terms = ""  # What other ranks must have wrapped it with.
        self.replicated = False  # Whether DDP is known to hold it,
        self.meeting: Callable[[], None] | None = None  # and what its ranks then owe each other before a step.

    @property
    def kind(self) -> str:
        """The master policy that holds for this parameter: "copy", "split" or "stochastic"."""
        return "copy" if self.master is None else _masters.kind(self._wanted, self._dtype)

    @property
    def came_half(self) -> bool:
        return self.came_as in HALF

    @property
    def pending(self) -> bool:
        return self.loaded_fp32 is not None or self.carried is not None or (self.kind != "copy" and not self._packed)

    @property
    def wide(self) -> Tensor:
        """The tensor that an optimizer works on."""
        return self.parameter if self.master is None else self.master

    @property
    def stored(self) -> Tensor:
        """The tensor that the kernels work on."""
        return self.wide if self._remainder is None else self._remainder

    def value(self, out: Tensor | None = None) -> Tensor:
        """The value that the next step would start from, in `out` or in a new tensor."""
        weight = self.parameter.detach()
        if out is None:
            dtype = torch.float32 if weight.dtype in HALF else weight.dtype
            out = torch.empty_like(weight, dtype=dtype, memory_format=torch.contiguous_format)
        own, offer, other = self._remainder if self._packed else self.master, self.loaded_fp32, self.carried
        if self.master is not None and weight.dtype is not self._dtype:  # It was cast, and may yet be cast back.
            own, offer, other = None, None, (self._before_cast(self.master), self._dtype)
        candidates = [own, offer, other and other[0]]
        known = [x.detach() if x is not None and x.shape == weight.shape else weight for x in candidates]
        agrees = _masters.rounds_either_way if self.kind == "split" else rounds_to
        for result, now, *others in blocks(*map(local, (out, weight, *known))):
            master, loaded_fp32, carried = (x.to(now.device) for x in others)
            if master.dtype is torch.int16:
                master = _rounding.join(now.float(), master.int(), torch)
            if offer is not None:  # A value that is only the rounded master, upcast, adds nothing.
                informs = rounds_to(loaded_fp32, now) & ~(agrees(master, now) & (loaded_fp32 == now))
                master = torch.where(informs, loaded_fp32, master)
            best = now if own is None else torch.where(agrees(master, now), master, now)
            if other is not None:
                best = torch.where(_masters.became(carried, other[1], now), carried, best)
            result.copy_(best)
        return out

    def settle(self) -> None:
        """Decide the master for good."""
        if self.pending or self.kind == "copy":
            self.unpack()
            self.pack()

    def unpack(self) -> None:
        """Settle the master, in fp32 beside its parameter."""
        if self.kind != "copy":
            self._hold(self.value(torch.empty_like(self.parameter, dtype=torch.float32)))
        elif self.master is not None or self.pending:
            self.value(self.wide.data)
        if self.master is not None and (self.carried is not None or self.kind == "split"):
            _masters.round_into(self.parameter.data, self.master.data, self.kind)  # Unseen by a waiting backward pass.
        self.loaded_fp32 = self.carried = None

    def pack(self) -> None:
        """Free the fp32 form of a smaller master, which must have been rounded into its parameter."""
        if self.master is not None and self.kind != "copy" and not self._packed:
            if self._remainder is not None:
                for remainder, master in blocks(self._remainder, self.master.data):
                    remainder.copy_(_rounding.split_remainder(master, torch))
            self._hold(self.master.data.new_zeros(()).expand(self.master.shape), packed=True)

    def round(self, key: int | None = None, *, if_changed: bool = False) -> None:
        """Give the parameter the master's new value. A stochastic one needs the step's `key`."""
        if self.master is not None:
            parameter = self.parameter.detach()
            target = torch.empty_like(parameter) if if_changed else parameter
            _masters.round_into(target, self.master.detach(), self.kind, key)
            if if_changed and not torch.equal(bits(target), bits(parameter)):
                parameter.copy_(target)

    def reclaim(self) -> None:
        """Bring the master back to its own memory, if an optimizer assigned to its `.data`."""
        if self.master is not None and self.master.data_ptr() != self._memory.data_ptr():
            self.master.data = self._memory.copy_(self.master.data)

    def follow(self, *, trained: bool = False) -> None:
        """Catch up with a parameter that was moved, cast, resized or unfrozen, or that a saved run had `trained`."""
        parameter, master = self.parameter.detach(), self.master
        self.gradient.watch()
        if parameter.dtype not in HALF:
            if master is not None:  # Such as after `model.float()`.
                self.carried = self._before_cast(master), self._dtype
                self.master = self.loaded_fp32 = self._remainder = None
                self._packed = False
                del self._memory
                self.raise_flags()
        elif master is None or master.shape != parameter.shape:
            wanted = trained or master is not None or self.parameter.requires_grad or self.parameter.grad is not None
            if wanted and not is_sharded(parameter):  # A 16-bit shard is refused by the step.
                self._keep(parameter.float())
                self.pack()
        elif parameter.dtype is not self._dtype:
            carried = self._before_cast(master), self._dtype
            self._keep(parameter.float())
            self.pack()
            self.carried = carried
            self.raise_flags()
        elif self.kind == "copy":
            self._hold(laid_out_as(parameter, master.data, torch.float32))
        else:
            if self._remainder is not None:
                self._remainder = laid_out_as(parameter, self._remainder, torch.int16)
            if self._packed and master.device != parameter.device:
                self._hold(parameter.new_zeros((), dtype=torch.float32).expand(master.shape), packed=True)

    def convert(self, dtype: torch.dtype, kind: str | None = None) -> None:
        """Change the parameter's dtype or its `kind` of master in place, losing no bit of its fp32 value."""
        parameter, kind = self.parameter, kind or self._wanted
        if parameter.dtype is not dtype or (self.master is not None and _masters.kind(kind, dtype) != self.kind):
            self.follow()
            self.unpack()
            value, grad, self._wanted, self._packed = self.wide.data, parameter.grad, kind, False
            parameter.grad = self.master = self._remainder = None
            parameter.data = torch.empty_like(parameter, dtype=dtype)
            _masters.round_into(parameter.data, value, _masters.kind(kind, dtype))
            parameter.grad = None if grad is None else grad.to(dtype)
            if dtype in HALF:
                self._keep(value.float())
                self.pack()
        self._wanted = kind

    def restore(self, master: Tensor, dtype: torch.dtype, *, alike: bool, keep_own: bool = False) -> None:
        """Take a saved master, whose run had `dtype` weights, `alike` if rounded as this one's copy would be.

        With `keep_own`, the present master is loaded_fp32.
        """
        if self.master is not None and self.kind != "stochastic":
            self._await_load()
            if keep_own:
                self.loaded_fp32 = self.master.detach().clone()
            self.master.detach().copy_(master)  # In place: the fused path holds its address.
        same = dtype is self.parameter.dtype and (alike or self.kind != "copy")
        place = self.parameter.device if self.kind == "copy" else "cpu"
        if is_sharded(self.parameter):
            master = laid_out_as(self.parameter.detach(), master, torch.float32)
        self.carried = None if same else (master.to(place, torch.float32, copy=True), dtype)
        if (
            self.master is None and self.parameter.dtype not in HALF
        ):  # The model is whole at once, not at its next step.
            self.value(self.parameter.data)
        self.raise_flags()

    def assign(self, value: Tensor) -> None:
        """Set both the parameter and its master."""
        fill(self.parameter.detach(), value)
        self.follow()
        self.loaded_fp32 = self.carried = None
        if self.master is not None:
            if self.kind != "copy":
                self._hold(torch.empty_like(self.parameter, dtype=torch.float32))
            self.master.data.copy_(value)
            self.round()
            self.pack()

    def offer(self, value: Tensor | None) -> None:
        """The model is about to load the parameter: from `value`, if that is wider."""
        if self.kind != "stochastic":
            self._await_load()
            place = self.wide.device
            self.loaded_fp32 = None if value is None else value.detach().to(place, torch.float32, copy=True)
            self.raise_flags()

    def candidates(self) -> tuple[list[Tensor | None], torch.dtype | None]:
        """All that `value` weighs against the parameter, for a replica to `adopt`."""
        self.follow()
        master = self._remainder if self._packed else self.master
        carried, dtype = self.carried or (None, None)
        return [None if master is None else master.detach(), self.loaded_fp32, carried], dtype

    def adopt(self, tensors: Sequence[Tensor | None], dtype: torch.dtype | None) -> None:
        master, self.loaded_fp32, carried = tensors
        self.carried = None if carried is None or dtype is None else (carried, dtype)
        if master is not None and self.master is not None:
            if master.dtype is torch.int16:
                self.pack()
            else:
                self._await_load()
            (self.stored if self._packed else self.master).detach().copy_(master)
        self.raise_flags()

    def _await_load(self) -> None:
        """A remainder is only right for the weight that it came from. The host has room for the whole master."""
        if self._packed:
            carried, self.carried = self.carried, None
            self._hold(self.value(torch.empty_like(self.parameter, dtype=torch.float32, device="cpu")))
            self.carried = carried

    def _before_cast(self, master: Tensor) -> Tensor:
        if not self._packed:
            return master.data
        weight = self.parameter.detach().to(self._dtype).float()
        if self._remainder is None or self._remainder.shape != weight.shape:
            return weight
        joined: Tensor = _rounding.join(weight, self._remainder.to(weight.device, torch.int32), torch)
        return joined

    def raise_flags(self) -> None:
        for flag in self.flags:
            flag.raised = True

    def _keep(self, master: Tensor) -> None:
        self.master, self._memory, self._dtype = nn.Parameter(master), master, self.parameter.dtype
        self.loaded_fp32, self.carried, self._packed = None, None, False
        self._remainder = torch.empty_like(self.parameter, dtype=torch.int16) if self.kind == "split" else None

    def _hold(self, memory: Tensor, *, packed: bool = False) -> None:
        assert self.master is not None
        self.master.data, self._memory, self._packed = memory, memory, packed
