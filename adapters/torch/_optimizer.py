"""The optimizer that `wrap` returns."""

import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mpcore._errors import ConfigError, show
from mpcore._lazy import LazyMapping
from mpcore._stats import Stats
from mpcore.torch._base.ranks import has_group
from mpcore.torch._base.shards import Totals, ranks_of
from mpcore.torch._base.tensors import HALF, map_tensors
from mpcore.torch._joined import CombinedGroups, CombinedState
from mpcore.torch._model import autocast as _autocast
from mpcore.torch._model import ddp as _ddp
from mpcore.torch._model import fsdp as _engines
from mpcore.torch._model.casting import Casting
from mpcore.torch._model.statistics import Statistics
from mpcore.torch._state import dcp as _dcp
from mpcore.torch._state import state_dict as _state_dict
from mpcore.torch._step import engine as _step
from mpcore.torch._step import generic as _generic
from mpcore.torch._step.guard import guard
from mpcore.torch._step.inner import InnerOptimizer, check_disjoint, name_parts
from mpcore.torch._step.scaler import Scaler
from mpcore.torch._weights.unscaled import Gradients, UnscaledGradient
from mpcore.torch._weights.weight import Weight


class MixedOptimizer(Optimizer):
    """Scales, checks, clips and steps for the optimizers that it wraps. Its groups and state are theirs."""

    _given: Sequence[Sequence[Tensor | None]] | None = None  # Gradients to step on, in the place of `.grad`.

    def __init__(
        self,
        casting: Casting,
        optimizers: Sequence[Optimizer],
        clip_norm: float | None,
        fused: bool | None,
    ) -> None:
        self._model, self._policy, self._options = casting.model, casting.policy, (clip_norm, fused)
        self._scaler = Scaler(self._policy, clip_norm)
        self._parts = [InnerOptimizer(optimizer) for optimizer in optimizers]
        self._routes = [_step.Route(part, self._scaler, fused) for part in self._parts]
        self._statistics: Statistics | None = None
        self._gradients = Gradients({})  # What `gradients()` last handed out.
        self._has_stepped = self._is_primed = False
        self._postponed: Callable[[], None] | None = None  # A trainer's clip, which is otherwise left to the step.
        super().__setstate__({})  # The hook tables, without the groups and state that `__init__` would make.

    def scale(self, loss: Any) -> Any:
        """`loss` in fp32, times the loss scale. Call `backward` on the result. Containers of losses work too."""
        if not isinstance(loss, Tensor | list | tuple | dict):
            raise ConfigError(f"scale: expected a tensor, found {show(type(loss))}.")
        if not torch.compiler.is_compiling() and self._scaler.true_scale.scales and not self._is_tracked():
            self._scaler.true_scale.hold([parameter for part in self._parts for parameter in part.listed()])
        scale = self._scaler.scale
        return map_tensors(lambda x: self._scaler.true_scale.scaled(x, scale), loss)

    @property
    def stats(self) -> Stats:
        """The scale, the counts, the last gradient norm and the path. On a GPU this waits for the device."""
        self._track()
        paths = dict.fromkeys(route.path() for route in self._routes)
        return self._scaler.read().stats("; ".join(sorted(paths, key=lambda path: not path.startswith("generic"))))

    def masters(self) -> Mapping[str, Tensor]:
        """The fp32 weights by name. Each is copied as it is read."""
        self._track()
        weights = self._named_weights().items()
        trainable = {name: w for name, w in weights if w.parameter.is_floating_point() or w.parameter.is_complex()}
        return LazyMapping(trainable, Weight.value)

    def gradients(self) -> MutableMapping[str, Tensor]:
        """The unscaled fp32 gradients by name, before clipping. Edits to them count in the next step."""
        self._track()
        if self._postponed:
            self._postponed()
        self._scaler.settle(self._parts)
        self._scaler.true_scale.check()
        weights, scale = self._named_weights(), self._scaler.scale
        halves = {name: weight.gradient for name, weight in weights.items() if weight.parameter.dtype in HALF}
        standing = {name: x for name, gradient in halves.items() if (x := gradient.exposure) and x.stands()}
        elsewhere = any(x.mapping is not self._gradients.data for x in standing.values())
        if len(standing) < len(halves) or elsewhere or not self._gradients.stands():
            self._forget_gradients()
        shown = self._gradients
        shown.parameters = {name: weight.parameter for name, weight in weights.items()}
        for name, weight in weights.items():
            if name in standing:
                standing[name].renew(shown.data)
            elif name in halves:
                halves[name].exposure = UnscaledGradient(weight.parameter, shown.data, name, scale)
            else:
                shown.show(name)
        for part in self._parts:
            part.exposed = True
        return shown

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        """Update the weights, or skip if any gradient is not finite; then adjust the scale."""
        self._gradients.check()
        if not self._has_stepped:
            if not self._scaler.totals:
                _engines.check_not_sharded_since(self._model)
            self._has_stepped = True
        if not any(part.optimizer.state for part in self._parts) and _dcp.is_priming():
            return self._prime()
        loss = _step.step(self._routes, self._scaler, closure, self._catch_up, options, self._given)
        torch.clear_autocast_cache()  # The user's own autocast block may span the step.
        self._scaler.true_scale.stepped()
        if self._statistics:
            self._statistics.mend()
        for part in self._parts:
            part.note_step()
        self._end_window()
        self._scaler.raise_if_stalled()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for part in self._parts:  # Older optimizers take no argument.
            part.optimizer.zero_grad() if set_to_none else part.optimizer.zero_grad(set_to_none=False)
        self._scaler.true_scale.cleared()
        self._end_window()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, to the last optimizer if there are several, and round its parameters."""
        optimizer = self._parts[-1].optimizer
        optimizer.add_param_group(param_group)
        try:
            self._track()
        except ConfigError:
            optimizer.param_groups.pop()
            raise

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's own state dict, with the masters, the names and the scaler added."""
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        self._track()
        for group in self.param_groups if self._scaler.totals else ():
            group.setdefault(_state_dict.RECORD, {})  # Or a flattened distributed checkpoint would not load that key.
        state_dict = _state_dict.pack(self._parts, self._scaler.read())
        is_whole = _dcp.make_room(state_dict, self._parts)
        if not is_whole and not self._is_primed and not self._scaler.read().scaler.steps:
            state_dict["param_groups"][0][_state_dict.RECORD][_state_dict.BLANK] = {}
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            state_dict = post_hook(self, state_dict) or state_dict
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what this or a plain optimizer saved, by name where there are names, and rounding nothing."""
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, dict(state_dict)) or state_dict
        self._track()
        self._restore(_state_dict.unpack(state_dict, self._parts))
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    # Properties, because an optimizer's `load_state_dict` replaces the objects behind these.
    @property
    def param_groups(self) -> list[dict[str, Any]]:
        groups = [part.optimizer.param_groups for part in self._parts]
        return CombinedGroups(chain.from_iterable(groups)) if groups[1:] else groups[0]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        *others, last = (part.optimizer for part in self._parts)
        for optimizer in others:
            count = len(optimizer.param_groups)
            optimizer.param_groups, groups = groups[:count], groups[count:]
        last.param_groups = groups

    @property
    def state(self) -> Any:
        return self._parts[0].optimizer.state if len(self._parts) == 1 else CombinedState(self._parts)

    @state.setter
    def state(self, state: Any) -> None:
        if len(self._parts) == 1:
            self._parts[0].optimizer.state = state
        else:
            joined, items = self.state, list(state.items())
            joined.clear()
            joined.update(items)

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """For several optimizers, the first one's values of the keys that all have."""
        first, *others = (getattr(part.optimizer, "defaults", {}) for part in self._parts)
        return {key: first[key] for key in first if all(key in other for other in others)} if others else first

    def __getattr__(self, name: str) -> Any:
        """A lone optimizer's own attributes. Its methods, such as a schedule-free `eval`, run on the masters."""
        if name.startswith("_") or len(self._parts) > 1 or not hasattr(self._parts[0].optimizer, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        value = getattr(self._parts[0].optimizer, name)
        return functools.partial(self._call_on_masters, value) if inspect.ismethod(value) else value

    def __setattr__(self, name: str, value: Any) -> None:
        inner = self._parts[0].optimizer if "_parts" in vars(self) and len(self._parts) == 1 else None
        if inner and name in vars(inner) and not name.startswith("_") and not hasattr(type(self), name):
            setattr(inner, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        # The optimizers pickle their own state. The state dict shares those tensors, and adds ours.
        optimizers = [part.optimizer for part in self._parts]
        return {
            "made_of": (self._model, self._policy, optimizers, *self._options),
            "saved": self.state_dict(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "made_of" not in state:
            self.state, self.param_groups = state["state"], state["param_groups"]
            return
        model, policy, optimizers, clip_norm, fused = state["made_of"]
        MixedOptimizer.__init__(self, casting := Casting(model, policy), optimizers, clip_norm, fused)
        self._start(casting)
        self.load_state_dict(state["saved"])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._policy}, {', '.join(repr(part.optimizer) for part in self._parts)})"

    def _start(self, casting: Casting) -> None:
        """Take the model and the optimizers over."""
        self._track(casting)
        casting.install_hooks()
        self._statistics = Statistics(self._model)
        if self._statistics:
            _autocast.observe(self._model, self._statistics.before_forward)
        for part in self._parts:
            guard(part.optimizer, self._options[0])

    def _is_tracked(self) -> bool:
        return all(
            len(now := part.listed()) == len(part.parameters) and all(map(operator.is_, now, part.parameters))
            for part in self._parts
        )

    def _track(self, casting: Casting | None = None) -> None:
        """Notice parameters that joined or left the groups, however that was done."""
        if not casting and self._is_tracked():
            return
        listed = [part.listed() for part in self._parts]
        # DDP may by now have built its buckets, out of our sight, and a change of dtype would break them.
        keep_dtypes = not casting and bool(self._parts[0].weights) and has_group()
        casting = casting or Casting(self._model, self._policy)
        known = {weight.parameter: weight for part in self._parts for weight in part.weights}
        dtypes = {p: p.dtype for parameters in listed for p in parameters if p not in known}
        check_disjoint(listed, casting.names)
        casting.check(dtypes, shards=True)
        known |= casting.track(dtypes, keep_dtypes=keep_dtypes)
        name_parts(self._parts, casting.names)
        for route in self._routes:
            route.fused.forget()
            route.part.hold([known[parameter] for parameter in route.part.parameters])
            route.part.widen_state(dtypes)
        self._find_ranks(casting)

    def _find_ranks(self, casting: Casting) -> None:
        parameters = [parameter for part in self._parts for parameter in part.parameters]
        self._scaler.true_scale.hold(parameters, casting.names)
        ranks, terms = ranks_of([*casting.names, *parameters]), _ddp.terms(self._policy, self._options[0])
        self._scaler.totals = Totals(ranks, parameters) if ranks else None
        for part in self._parts:
            part.sharded = ranks is not None
            for weight in part.weights:
                weight.terms = terms
                weight.trainer = weakref.ref(self)
        _ddp.expect(self._model)

    def _catch_up(self) -> None:
        self._track()
        for part in self._parts:
            part.meet()

    def _prime(self) -> None:
        """A step that is only to create the optimizers' state is none of the run's."""
        self._track()
        for part in self._parts:
            _dcp.start(part)
        if unknown := [route for route in self._routes if not route.part.dialect]:
            zeros = [route.part.gradients() for route in unknown]
            _step.step(unknown, Scaler(self._policy, None), None, self._track, {}, zeros)
        self._is_primed = True

    def _restore(self, loaded: _state_dict.Loaded) -> None:
        progress = loaded.progress.under(self._policy) if loaded.progress else None
        self._forget_tables()
        _state_dict.restore(self._parts, loaded)
        torch.clear_autocast_cache()
        if progress:
            self._scaler.write(progress)

    def _forget_tables(self) -> None:
        for route in self._routes:
            route.fused.forget()

    def _named_weights(self) -> dict[str, Weight]:
        return {name: weight for part in self._parts for name, weight in zip(part.names, part.weights, strict=True)}

    def _end_window(self) -> None:
        self._forget_gradients()
        for part in self._parts:
            part.end_window()

    def _forget_gradients(self) -> None:
        if self._gradients.parameters:
            self._gradients.parameters, self._gradients = {}, Gradients({})

    def _call_on_masters(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._track()
        return _generic.call(self._parts[0], self._scaler, method, *args, **kwargs)
