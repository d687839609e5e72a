"""The optimizer that `wrap` returns: PyTorch's interface, over an engine."""

import functools
import inspect
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mpcore import _checks
from mpcore._diagnosis import Diagnosis
from mpcore._errors import ConfigError, show
from mpcore._policy import Policy
from mpcore._stats import Stats
from mpcore.torch._audit.diagnose import diagnose
from mpcore.torch._base import internals
from mpcore.torch._base.modules import checked_model
from mpcore.torch._model.casting import Casting
from mpcore.torch._state import dcp
from mpcore.torch._state.pending_load import PendingLoad
from mpcore.torch._state.state_dict import pack, unpack
from mpcore.torch._step.as_fp32 import as_fp32
from mpcore.torch._step.averages import Averages
from mpcore.torch._step.engine import Engine
from mpcore.torch._step.guard import guard_of
from mpcore.torch._step.inner import InnerOptimizer
from mpcore.torch._weights.weight import weight_of


class MixedOptimizer(Optimizer):
    """Scales, checks, clips and steps for the optimizers that it wraps. Its groups and state are theirs."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._is_primed = engine, False
        self._uncompiled_step = torch.compiler.disable(MixedOptimizer._step)  # Not at import, which it would slow.
        super().__setstate__({})  # The hook tables, without the groups and state that `__init__` would make.
        dcp.keep_room(engine)

    def scale(self, loss: Any) -> Any:
        """`loss` in fp32, times the loss scale. Call `backward` on the result. Containers of losses work too."""
        if not isinstance(loss, (Tensor, list, tuple, dict)):  # Dynamo 2.8 cannot trace a union.
            raise ConfigError(f"scale: expected a tensor, found {show(type(loss))}.")
        return self._engine.scale(loss)

    @property
    def stats(self) -> Stats:
        """The scale, the counts, the last gradient norm and the path. On a GPU this waits for the device."""
        return self._engine.stats()

    def masters(self) -> Mapping[str, Tensor]:
        """The fp32 weights by name. Each is copied as it is read."""
        return self._engine.masters()

    def averages(self) -> Mapping[str, Tensor]:
        """The averages that `wrap(average=...)` keeps, by name. Each is copied as it is read."""
        return self._engine.averages()

    def as_fp32(self, *, average: bool = False) -> AbstractContextManager[None]:
        """Inside this block the model is a plain fp32 one, whose parameters are the masters.

        With `average` they are the averages. Edits of them count. The block has gradients of its own, and those from
        before it come back at its end.
        """
        return as_fp32(self._engine, average=_checks.flag("average", average))

    def diagnose(self, closure: Callable[[], Tensor]) -> Diagnosis:
        """Find which layer, if any, needs fp32. This changes nothing.

        `closure` returns the unscaled loss of one batch. It runs several times, in 16 bits and in fp32.
        """
        return diagnose(self._engine, closure)

    def gradients(self) -> MutableMapping[str, Tensor]:
        """The unscaled fp32 gradients by name, before clipping. Edits to them count in the next step."""
        return self._engine.gradients()

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        """Update the weights, or skip if any gradient is not finite; then adjust the scale.

        Args:
            closure: Runs the model, calls `scale(loss).backward()` and returns the loss.
            options: Passed on to the `step` of the optimizer that was wrapped.
        """
        return self._uncompiled_step(self, closure, options)

    def _step(self, closure: Callable[[], Any] | None, options: Mapping[str, Any]) -> Any:
        if any(inner.optimizer.state for inner in self._engine.inners) or not dcp.is_priming():
            return self._engine.step(closure, options)
        self._is_primed = True
        return dcp.prime(self._engine)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients, or without `set_to_none` fill them with zeros."""
        with self._engine.access.lock:
            for inner in self._engine.inners:  # Older optimizers take no argument.
                inner.optimizer.zero_grad() if set_to_none else inner.optimizer.zero_grad(set_to_none=False)
            self._engine.forget_gradients()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add `param_group`, to the last optimizer if there are several. Its parameters follow the policy."""
        optimizer = self._engine.inners[-1].optimizer
        with self._engine.access.held():
            optimizer.add_param_group(param_group)
            try:
                self._engine.sync()
            except ConfigError:
                optimizer.param_groups.pop()
                raise
            dcp.keep_room(self._engine)

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's own state dict, with the masters, the names and the scaler added."""
        for hook in internals.optimizer_hooks(self, "state_dict_pre"):
            hook(self)
        with self._engine.access.reading():
            state_dict = pack(self._engine.current_inners(), self._engine.progress, is_primed=self._is_primed)
        for hook in internals.optimizer_hooks(self, "state_dict_post"):
            state_dict = hook(self, state_dict) or state_dict
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a `state_dict` of this or a plain optimizer, by name where there are names, and rounding nothing."""
        for hook in internals.optimizer_hooks(self, "load_state_dict_pre"):
            state_dict = hook(self, dict(state_dict)) or state_dict
        with self._engine.access.held():
            self._engine.sync()
            PendingLoad({self._engine: unpack(state_dict, self._engine.inners)}).commit()
        for hook in internals.optimizer_hooks(self, "load_state_dict_post"):
            hook(self)

    # Properties, because an optimizer's `load_state_dict` replaces the objects behind these.
    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The groups of the optimizers that were wrapped."""
        groups = [inner.optimizer.param_groups for inner in self._engine.inners]
        return CombinedGroups(chain.from_iterable(groups)) if groups[1:] else groups[0]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        *others, last = (inner.optimizer for inner in self._engine.inners)
        for optimizer in others:
            count = len(optimizer.param_groups)
            optimizer.param_groups, groups = groups[:count], groups[count:]
        last.param_groups = groups

    @property
    def state(self) -> Any:
        """Their state, by parameter."""
        return (
            self._engine.inners[0].optimizer.state
            if len(self._engine.inners) == 1
            else CombinedState(self._engine.inners)
        )

    @state.setter
    def state(self, state: Any) -> None:
        if len(self._engine.inners) == 1:
            self._engine.inners[0].optimizer.state = state
        else:
            joined, items = self.state, list(state.items())
            joined.clear()
            joined.update(items)

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """For several optimizers, the first one's values of the keys that all have."""
        first, *others = (getattr(inner.optimizer, "defaults", {}) for inner in self._engine.inners)
        return {key: first[key] for key in first if all(key in other for other in others)} if others else first

    def __getattr__(self, name: str) -> Any:
        """A lone optimizer's own attributes. Its methods, such as a schedule-free `eval`, run on the masters."""
        if name.startswith("_") or not hasattr(lone := self._lone(), name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        value = getattr(lone, name)
        return functools.partial(self._engine.call, value) if inspect.ismethod(value) else value

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and (lone := self._lone()) and name in vars(lone) and not hasattr(type(self), name):
            setattr(lone, name, value)
        else:
            super().__setattr__(name, value)

    def _lone(self) -> Optimizer | None:
        first, *others = self._engine.inners
        return None if others else first.optimizer

    def __getstate__(self) -> dict[str, Any]:
        # The optimizers pickle their own state. The state dict shares those tensors, and adds ours.
        engine = self._engine
        engine.access.refuse_lent("A copy or a pickle of the optimizer")
        optimizers = [inner.optimizer for inner in engine.inners]
        made_of = engine.model, engine.policy, optimizers, engine.clip_norm, engine.fused
        return {"made_of": made_of, "decay": engine.decay, "saved": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "made_of" not in state:
            self.state, self.param_groups = state["state"], state["param_groups"]
            return
        model, policy, optimizers, clip_norm, fused = state["made_of"]
        engine = Engine(casting := Casting(model, policy), list(map(InnerOptimizer, optimizers)), clip_norm, fused)
        for inner in engine.inners:
            inner.averages = Averages(state.get("decay"))
        engine.take_over(casting)
        MixedOptimizer.__init__(self, engine)
        self.load_state_dict(state["saved"])

    def __repr__(self) -> str:
        optimizers = ", ".join(repr(inner.optimizer) for inner in self._engine.inners)
        return f"{type(self).__name__}({self._engine.policy}, {optimizers})"


class CombinedGroups(list[dict[str, Any]]):
    """The groups of several optimizers. Each group may be edited, but an edit of this list would be lost."""

    def _refuse(self, *_: Any) -> Any:
        raise ConfigError("Use add_param_group, or edit the `param_groups` of one of the optimizers that were wrapped.")

    append = extend = insert = remove = pop = clear = __setitem__ = __delitem__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class CombinedState(ChainMap[Any, Any]):
    """The state of several optimizers as one mapping. A parameter's entry goes to its own optimizer."""

    def __init__(self, inners: Sequence[InnerOptimizer]) -> None:
        super().__init__(*(inner.optimizer.state for inner in inners))
        self._inners = inners

    def _owner(self, key: Any) -> Any:
        holders = (state for state in self.maps if key in state)
        owners = (inner.optimizer.state for inner in self._inners if any(p is key for p in inner.listed()))
        return next(holders, None) or next(owners, self.maps[0])

    def __getitem__(self, key: Any) -> Any:
        return self._owner(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._owner(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._owner(key)[key]

    def pop(self, key: Any, *default: Any) -> Any:
        return self._owner(key).pop(key, *default)

    def clear(self) -> None:
        for state in self.maps:
            state.clear()


def engine_of(optimizer: MixedOptimizer) -> Engine:
    return optimizer._engine


def as_optimizers(argument: str, value: object) -> list[Optimizer]:
    optimizers: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise ConfigError(f"{argument}: expected a torch optimizer or a list of them, found {show(value)}.")
    if any("_amp_stash" in vars(each) for each in optimizers):
        raise ConfigError(
            f"{argument}: this optimizer went through amp.initialize. Use its state_dict and load_state_dict, "
            "or use mpcore.torch.wrap in place of amp.initialize."
        )
    return optimizers


def engines_of(model: nn.Module, opt: object) -> list[Engine]:
    """Those of the `opt` of a save or a load. A plain optimizer gets one for the occasion, which takes nothing over."""

    def engine(optimizer: Optimizer) -> Engine:
        if isinstance(optimizer, MixedOptimizer):
            return engine_of(optimizer)
        inner = InnerOptimizer(optimizer)
        if guard_of(optimizer) or any(map(weight_of, inner.listed())):
            raise ConfigError(
                "opt: expected the optimizer that `wrap` returned, which has the loss scale, the counts and any "
                f"masters, found a plain {inner.name}."
            )
        return Engine(Casting(model, Policy("fp32")), [inner])

    checked_model(model)
    return [] if opt is None else list(map(engine, as_optimizers("opt", opt)))
