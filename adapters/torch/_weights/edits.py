"""Tells the user once of small updates that rounding drops: of 16-bit weights by hand, and of a copy that follows them.

Both are looked for only after 1, 2, 4, 8... steps. Nothing waits for a device unless a weight was edited or copied.
"""

import copy
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mpcore._access import Access
from mpcore._errors import warn
from mpcore.torch._base import internals
from mpcore.torch._base.device import is_capturing
from mpcore.torch._base.tensors import HALF, is_plain, map_tensors
from mpcore.torch._weights.weight import Weight, weight_of

_ARITHMETIC = re.compile(r"(_foreach_|__i?)?(mul|add|sub|div|truediv|lerp|addcmul|addcdiv)_*")
_TENSORS, _ELEMENTS = 16, 1024  # The size of a copy's sample.

_copies: weakref.WeakKeyDictionary[Access, list["_Copy"]] = weakref.WeakKeyDictionary()  # By the engine they came from.
_spies: weakref.WeakValueDictionary[int, "Edits"] = weakref.WeakValueDictionary()  # By the id of a parameter.


class Edits:
    """Those between the steps of one engine."""

    def __init__(self) -> None:
        self._steps = 0
        self._access: Access | None = None
        self._versions: list[tuple[Tensor, int]] = []
        self._edited: list[Tensor] = []  # Before this step.
        self._spied: list[Tensor] = []
        self._is_habit = False  # Whether those were edited before the last step too.
        self._has_told = self._has_told_of_copy = False

    def before_step(self) -> None:
        for parameter in self._spied:
            _release(parameter)
        if self._versions:
            self._edited = [
                parameter for parameter, version in self._versions if internals.version(parameter) != version
            ]
        self._spied, self._versions = [], []
        copies = _copies.get(self._access) if self._access else None
        if copies and not is_capturing():
            copies[:] = [each for each in copies if each.is_alive() and not self._has_told_of_copy]
            if any(each.is_stuck() for each in copies):
                self._has_told_of_copy = True
                warn(
                    "A copy of the model has 16-bit weights too, and rounding drops most of the small updates that it "
                    "gets, so an EMA or a target network stands still. Use wrap(..., average=decay), or make and "
                    "update the copy inside `with opt.as_fp32():`, or train with master='param'."
                )

    def after_step(self, halves: Sequence[Sequence[Weight]]) -> None:
        """A version tells of an edit, but not whether it was a clamp that had nothing to do. So the next is watched."""
        self._steps += 1
        self._access = next((weights[0].access for weights in halves if weights), None)
        edited, self._edited = self._edited, []
        if self._has_told or not self._access:
            return
        if edited and self._is_habit:
            self._spied = [each for each in edited if type(each) is nn.Parameter]
            for parameter in self._spied:
                _spies[id(parameter)], parameter.__class__ = self, _Spied
        elif edited or self._steps.bit_count() == 1:
            self._is_habit = bool(edited)
            parameters = edited or [weight.parameter for weights in halves for weight in weights]
            self._versions = list(zip(parameters, map(internals.version, parameters), strict=True))

    def judge(self, before: Tensor, exact: Tensor) -> None:
        moved = exact != before
        if not self._has_told and 2 * (moved & (exact.to(before.dtype) == before)).sum() > moved.sum():
            self._has_told = True
            warn(
                "This edit is too small for a 16-bit weight, and rounding drops most of it. Use the optimizer's "
                "weight_decay, or edit the masters inside `with opt.as_fp32():`, or train with master='param'."
            )


class _Spied(nn.Parameter):
    """A parameter until its next edit or step, whose arithmetic is tried in fp32 too."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with internals.subclasses_ignored():
            if torch.compiler.is_compiling():
                return function(*args, **(kwargs or {}))
            return _spy_on(function, args, kwargs or {})

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(_release(self), memo)


@internals.never_compile_within
def _spy_on(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    targets = args[0] if args and isinstance(args[0], list | tuple) else args[:1]
    spied = {place: (x, internals.version(x)) for place, x in enumerate(targets) if type(x) is _Spied}
    if not torch.is_grad_enabled() and "out" not in kwargs and _ARITHMETIC.fullmatch(getattr(function, "__name__", "")):
        for place, (parameter, _) in spied.items():
            own = [x[place : place + 1] if isinstance(x, list | tuple) else x for x in args]
            wide, options = map_tensors(lambda x: x.float() if x.dtype in HALF else x, (own, kwargs))
            if parameter.dtype in HALF and (edits := _spies.get(id(parameter))):
                exact = function(*wide, **options)
                edits.judge(parameter.detach(), exact if isinstance(exact, Tensor) else (exact or wide[0])[0])
    result = function(*args, **kwargs)
    for parameter, version in spied.values():
        if internals.version(parameter) != version:
            _release(parameter)
    return result


def _release(parameter: Tensor) -> Tensor:
    parameter.__class__ = nn.Parameter
    return parameter


class Original:
    """Goes into the copy of a module, to learn which parameters a deep copy makes. A pickle has nothing of it."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()

    def __deepcopy__(self, memo: dict[Any, Any]) -> bool:
        for parameter in self._module.parameters(recurse=False):
            if parameter.dtype in HALF and parameter.requires_grad and (w := weight_of(parameter)) and w.access:
                if id(w.access) not in (made := memo.setdefault(id(Original), {})):
                    made[id(w.access)] = _Copy()
                    _copies[w.access] = [*filter(_Copy.is_alive, _copies.get(w.access, ())), made[id(w.access)]]
                made[id(w.access)].pairs.append((weakref.ref(copy.deepcopy(parameter, memo)), weakref.ref(w)))
        return False


class _Copy:
    """A deep copy of 16-bit weights. It is known by its values, since an update through `.data` changes no version."""

    def __init__(self) -> None:
        self.pairs: list[tuple[Callable[[], Tensor | None], Callable[[], Weight | None]]] = []
        self._steps = 0
        self._earlier: tuple[list[int], Tensor, Tensor] | None = None

    def is_alive(self) -> bool:
        return self.pairs[0][0]() is not None

    @torch.no_grad()
    def is_stuck(self) -> bool:
        """For each step: whether it has been updated, and yet stays behind the weights nearly wherever it was."""
        self._steps += 1
        if self._steps == 1 or self._steps.bit_count() > 1:  # Most copies are gone by then.
            return False
        chosen = [(twin(), weight()) for twin, weight in self.pairs[:: -(-len(self.pairs) // _TENSORS)]]
        pairs = [(twin, w.parameter) for twin, w in chosen if twin is not None and w and _may_follow(twin, w.parameter)]
        if not pairs:
            return False
        versions = [internals.version(twin) for twin, _ in pairs]
        ours, theirs = (torch.cat([_sample(x).to(side[0].device) for x in side]) for side in zip(*pairs, strict=True))
        earlier, self._earlier = self._earlier, (versions, ours, theirs := theirs.to(ours.device))
        if not earlier or (earlier[1].shape, earlier[1].device) != (ours.shape, ours.device):
            return False
        still, behind = ours == earlier[1], (earlier[1] != earlier[2]) & (earlier[1] != theirs)
        was_updated = ~still.all() | (versions != earlier[0])
        return bool(was_updated & (behind.sum() >= 8) & (4 * (behind & still).sum() > 3 * behind.sum()))


def _may_follow(twin: Tensor, parameter: Tensor) -> bool:
    return (
        twin.dtype in HALF
        and twin.shape == parameter.shape
        and is_plain(twin)
        and not twin.is_inference()
        and not weight_of(twin)
    )


def _sample(tensor: Tensor) -> Tensor:
    return tensor.flatten()[:: tensor.numel() // _ELEMENTS | 1]
