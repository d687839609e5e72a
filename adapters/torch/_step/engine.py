"""The one owner of a run's step: its optimizers, its scaler and its gradients.

A step first does all that may refuse or compile, and then takes one norm and one decision for all the optimizers. Only
then does it change anything, with signals and other threads held off.
"""

import copy
import weakref
from collections.abc import Callable, Container, Mapping, MutableMapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpcore._access import Access
from mpcore._dtypes import Array
from mpcore._errors import ConfigError, listing, no_average, show
from mpcore._lazy import LazyMapping
from mpcore._scaler import Clip, Verdict
from mpcore._stats import Progress, Stats
from mpcore.torch._base.device import is_capturing
from mpcore.torch._base.modules import parameter_names
from mpcore.torch._base.ranks import has_group
from mpcore.torch._base.shards import Totals, ranks_of
from mpcore.torch._base.tensors import map_tensors
from mpcore.torch._model import autocast, ddp, fsdp
from mpcore.torch._model.casting import Casting
from mpcore.torch._model.statistics import Statistics
from mpcore.torch._step import clipping, closures, generic
from mpcore.torch._step.fused import FusedUpdater
from mpcore.torch._step.guard import guard
from mpcore.torch._step.inner import InnerOptimizer, check_disjoint, list_parameters
from mpcore.torch._step.route import Route
from mpcore.torch._step.scaler import Scaler
from mpcore.torch._step.updater import Criteria, Decision, Gradients, Updater
from mpcore.torch._step.window import Window
from mpcore.torch._weights.load_hook import after_loads
from mpcore.torch._weights.weight import Weight, tracked

ENGINES: weakref.WeakSet["Engine"] = weakref.WeakSet()  # Several may train one model.


class Engine:
    def __init__(
        self,
        casting: Casting,
        inners: Sequence[InnerOptimizer],
        clip_norm: float | None = None,
        fused: bool | None = None,
    ) -> None:
        """This changes nothing of the model or the optimizers. `take_over` does."""
        self.model, self.policy, self.clip_norm, self.fused = casting.model, casting.policy, clip_norm, fused
        self.inners, self.access = inners, Access()
        self.weight_for: Callable[[Tensor], Weight] = tracked
        list_parameters(inners, casting.names)
        for inner in inners:
            inner.slots = self.policy.slots
        device = next((parameter.device for parameter in self.parameters), torch.device("cpu"))
        self._scaler, self._window = Scaler(self.policy, device), Window(inners, self.policy)
        self._routes = [Route(inner, self._scaler.settings, fused) for inner in inners]
        self._replica = ddp.Replica(ddp.terms(self.policy, clip_norm), self._catch_up)
        self._totals: Totals | None = None  # For the gradients of a sharded model.
        self._statistics: Statistics | None = None
        self._later_clip: Clip | None = None  # One that `clip_in_step` has left to the coming step.
        self._captured: list[object] = []  # A CUDA graph uses the memory of these for as long as it is replayed.
        self.has_taken_over = self._has_stepped = False

    def check_paths(self) -> None:
        for route in self._routes:
            route.check()

    def take_over(self, casting: Casting) -> None:
        """Give the parameters their dtypes and the model its autocast, and be the only one who steps."""
        self.sync(casting)
        ENGINES.add(self)
        casting.set_modes()
        self._statistics = Statistics(self.model)
        if self._window.true_scale.scales:
            autocast.observe(self.model, "backward", self._window.true_scale.notice_pass)
        for inner in self.inners:
            guard(inner.optimizer, self.clip_norm, inner.averages)

    def sync(self, casting: Casting | None = None) -> None:
        """Take in the parameters that have joined the groups, or with a `casting` all of them."""
        if not casting and all(inner.is_current() for inner in self.inners):
            return
        with self.access.held():
            self.access.refuse_lent("A change of the optimizer's parameters")
            known = set() if casting else set(self.parameters)
            # DDP may by now have built its buckets, out of our sight, and a change of dtype would break them.
            keep_dtypes, casting = not casting and has_group(), casting or Casting(self.model, self.policy)
            listed = [inner.listed() for inner in self.inners]
            dtypes = {p: p.dtype for parameters in listed for p in parameters if p not in known}
            check_disjoint(listed, casting.names)
            for inner in self.inners:
                inner.check_slots(inner.optimizer.param_groups)
            casting.check(dtypes, training=True)
            list_parameters(self.inners, casting.names, self.weight_for)
            casting.for_training(list(map(self.weight_for, dtypes)), keep_dtypes=keep_dtypes)
            ranks = ranks_of([*casting.names, *self.parameters])
            self._totals = Totals(ranks, self.parameters) if ranks else None
            for inner in self.inners:
                inner.ranks = ranks
                inner.widen_state(dtypes)
                inner.conform(inner.optimizer.state, inner.optimizer.param_groups)
                inner.find_halves()
                for weight in inner.weights:
                    weight.access = self.access
            self.forget_tables()
            self._window.list_parameters(casting.names)
            self._replica.hold(self.parameters)
            ddp.expect(self.model)
            self.has_taken_over = True

    # Reading. None of this changes the run.

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for inner in self.inners for parameter in inner.parameters]

    @property
    def names(self) -> list[str]:
        return [name for inner in self.inners for name in inner.names] if self.inners[1:] else self.inners[0].names

    @property
    def progress(self) -> Progress:
        """On a GPU this waits for the device."""
        with self.access.lock:
            return self._scaler.read()

    def paths(self) -> list[str]:
        return [route.path() for route in self._routes]

    def stats(self) -> Stats:
        with self.access.held():
            paths = sorted(dict.fromkeys(self.paths()), key=lambda path: not path.startswith("generic"))
            return self.progress.stats("; ".join(paths))

    def current_inners(self) -> Sequence[InnerOptimizer]:
        """The optimizers, with any parameters that have joined them since the last `sync`."""
        if all(inner.is_current() for inner in self.inners):
            return self.inners
        list_parameters(inners := list(map(copy.copy, self.inners)), parameter_names(self.model))
        return inners

    @property
    def decay(self) -> float | None:
        return self.inners[0].averages.decay

    def masters(self) -> Mapping[str, Tensor]:
        return self._by_name(lambda _, weight: weight.value())

    def averages(self) -> Mapping[str, Tensor]:
        if self.decay is None:
            raise no_average()
        return self._by_name(lambda inner, w: inner.averages.peek(w).clone(memory_format=torch.contiguous_format))

    def _by_name(self, value: Callable[[InnerOptimizer, Weight], Tensor]) -> Mapping[str, Tensor]:
        def read(pair: tuple[InnerOptimizer, Weight]) -> Tensor:
            with self.access.held():
                return value(*pair)

        with self.access.held():
            named = {
                name: (inner, weight)
                for inner in self.current_inners()
                for name, weight in zip(inner.names, inner.weights, strict=True)
                if weight.parameter.is_floating_point() or weight.parameter.is_complex()
            }
        return LazyMapping(named, read)

    # Between two steps.

    def scale(self, loss: Any, *, also_for: Sequence["Engine"] = ()) -> Any:
        """`loss`, or a container of losses, times the scale. It may be `also_for` engines that have the same scale."""
        if self.access.lent:  # The model is an fp32 one.
            return loss
        true_scale = self._window.true_scale
        for engine in () if torch.compiler.is_compiling() else (self, *also_for):
            engine.clip_now()
            if true_scale.scales and not all(inner.is_current() for inner in engine.inners):
                engine._window.list_parameters()  # A `sync` could change dtypes under the graph of this loss.
            if engine is not self:
                engine._window.true_scale.share()
        scale = self._scaler.scale
        return map_tensors(lambda x: true_scale.scaled(x, scale), loss)

    def gradients(self) -> MutableMapping[str, Tensor]:
        with self.access.held():
            self.access.refuse_lent("gradients()")
            self.sync()
            self.clip_now()
            return self._window.by_name(self._scaler.scale)

    def clip_in_step(self, max_norm: float) -> Tensor:
        """Leave a clip to the step, which spares 16-bit gradients an fp32 copy. Returns their norm."""
        with self.access.held():
            self.sync()
            lists, criteria = self._collect(None)
            self._later_clip = Clip(max_norm, clipping.EPS) if max_norm < np.inf else None
        norm = clipping.norm([gradient for gradients in lists for gradient in gradients if gradient is not None])
        return norm / self._scaler.scale if criteria.scaled else norm

    def clip_now(self) -> None:
        """Do that clip after all, because something other than the step comes next."""
        if clip := self._later_clip:
            self._later_clip = None
            clipping.clip(list(self.gradients().values()), clip.max_norm)

    def forget_gradients(self) -> None:
        """After the optimizers' own `zero_grad`."""
        if not self.access.lent:  # That block has gradients of its own.
            self._later_clip = None
            self._window.end(stepped=False)

    def set_scale(self, scale: float) -> None:
        progress = self.progress
        if scale != progress.scaler.scale:
            self.resume(progress._replace(scaler=progress.scaler._replace(scale=scale, clean=0)))

    def resume(self, progress: Progress) -> None:
        with self.access.lock:
            self._scaler.write(progress)

    def show_saved_masters(self) -> None:
        """Give fp32 parameters the bits that a saved run kept apart, now or once the model has loaded its weights."""
        weights = [w for inner in self.inners for w in inner.weights if w.saved_master and not w.has_master]
        for weight in weights:
            weight.wide()
        if weights:
            after_loads(self.model, self.show_saved_masters)

    def forget_tables(self) -> None:
        """Let go of the optimizers' state, which is about to be replaced."""
        for route in self._routes:
            route.fused.forget()

    # The step.

    def step(
        self, closure: Callable[[], Any] | None = None, options: Mapping[str, Any] = {}, *,
        gradients: Sequence[Gradients] | None = None, clip: Clip | None = None, checked: bool = False,
    ) -> Any:  # fmt: skip
        """`options` go to the user's own `step`. Scaled `gradients` for each optimizer may take the place of `.grad`,
        and a `clip` that of `clip_norm`. `checked` gradients are known to be finite, which spares a CPU one pass."""
        self.access.refuse_lent("A step")
        self._refuse_what_cannot_work(options)
        closure, loss, (first, *others) = closure and torch.enable_grad()(closure), None, self._routes
        hands_over = closure and not others and first.always_generic and closures.takes_closure(first.inner.optimizer)
        if closure and not hands_over:
            loss = closure()
        with self.access.changing():
            self.sync()
            self._replica.sync_ranks(self)
            for inner in self.inners:
                inner.averages.start(inner.weights)
            if closure and hands_over:
                earlier = self._judge(clip, stale=self._window.true_scale.is_stale())
                judge = partial(self._judge, clip)
                loss = closures.step(
                    first.inner, self._scaler, self.access, closure, options, judge=judge, earlier=earlier
                )
            else:
                self._update(*self._collect(clip, gradients), options, checked)
            self._after_step()
        self._scaler.raise_if_stalled()
        return loss

    def call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run another of a lone optimizer's methods on the masters, with the unscaled gradients if they are finite."""
        if self.access.lent == "masters":
            return method(*args, **kwargs)
        with self.access.held():
            self.access.refuse_lent(show(method.__name__))
            self.sync()
            gradients, _, verdict = self._judge(None, in_step=False)
            steps = "step" in method.__name__.split("_")[1:] and not method.__name__.startswith(("get", "set"))
            if steps and (self._scaler.is_dynamic or not verdict.finite):
                raise ConfigError(
                    f"{show(method.__name__)} can neither skip gradients that are not finite nor adjust the loss "
                    "scale. Call step(closure) in its place."
                )
            with generic.Session(
                self.inners[0], self.progress.scaler.steps + 1, may_only_look=True
            ).running() as session:
                session.give(gradients if verdict.finite else [None] * len(gradients), verdict.unscale)
                return method(*args, **kwargs)

    def _refuse_what_cannot_work(self, options: Mapping[str, Any]) -> None:
        if options and not all(route.always_generic for route in self._routes):
            raise ConfigError(
                f"step: expected no arguments but a closure for this optimizer, found {listing(options)}."
            )
        for path in self.paths() if is_capturing() else ():
            if path != "triton":
                raise ConfigError(
                    f"A CUDA graph can capture only the fused GPU step, and this one is {show(path, 200)}."
                )
        if not self._has_stepped and not self._totals:
            fsdp.check_not_sharded_since(self.model)
        self._has_stepped = True

    def _collect(
        self, clip: Clip | None, given: Sequence[Gradients] | None = None
    ) -> tuple[Sequence[Gradients], Criteria]:
        own = None if self.clip_norm is None else Clip(self.clip_norm, clipping.EPS)
        gradients, is_scaled = (given, True) if given else self._window.collect(self._scaler.scale)
        return gradients, Criteria(clip or self._later_clip or own, is_scaled)

    def _update(
        self, lists: Sequence[Gradients], criteria: Criteria, options: Mapping[str, Any], checked: bool
    ) -> None:
        updaters: list[Updater] = []
        try:
            for route, gradients in zip(self._routes, lists, strict=True):
                updaters.append(route.prepared(gradients, criteria))
                route.inner.take_loads()
            fused = [each for each in updaters if isinstance(each, FusedUpdater)]
            buckets = [bucket for each in fused for bucket in each.buckets]
            if len(fused) == len(updaters) and buckets and all(bucket.on_device for bucket in buckets):
                self._update_on_device(fused, criteria, buckets[0].device)
            else:
                self._update_on_host(updaters, criteria, options, checked and not criteria.clip)
            self.access.end()
        finally:
            for updater in updaters:
                updater.finish()

    def _update_on_host(
        self, updaters: Sequence[Updater], criteria: Criteria, options: Mapping[str, Any], checked: bool
    ) -> None:
        names = self.names
        sums = np.zeros(len(names)) if checked else np.concatenate([updater.measure() for updater in updaters])
        sums, verdict = self._verdict(sums, criteria)
        after = self._scaler.read().after(verdict, sums, names)
        if verdict.finite:
            row = partial(self._scaler.row, after, verdict)
            decision = Decision(row, self.access.begin, verdict.unscale, after.scaler.steps, options)
            for updater in updaters:
                updater.announce(decision)
            # Users' own optimizers go first, since only they can fail.
            for updater in sorted(updaters, key=lambda each: isinstance(each, FusedUpdater)):
                updater.apply(decision)
        else:
            for inner in self.inners:
                inner.drop_unstepped()
        self._scaler.write(after)

    def _update_on_device(self, updaters: Sequence[FusedUpdater], criteria: Criteria, device: torch.device) -> None:
        """The same, with no wait: the device keeps the scaler, and its kernels do nothing in a skipped step."""
        decider = self._scaler.decider_on(device, self.names)
        for updater, start in zip(updaters, accumulate([len(x.names) for x in self.inners], initial=0), strict=False):
            updater.measure_into(decider.sums[start:] if start else decider.sums)
        self._window.true_scale.show_overflow(decider.sums)
        if self._totals:
            self._totals.in_place(decider.sums)
        self.access.begin()
        decider(criteria)
        for updater in updaters:
            updater.apply(Decision(decider.row.to, self.access.begin, applied=decider.applied))
        if is_capturing():
            self._captured += [decider, self._totals, *(each.in_use() for each in updaters)]

    def _judge(self, clip: Clip | None, *, stale: bool = False, in_step: bool = True) -> closures.Judged:
        """A lone optimizer's gradients as they are. `stale` ones, of the last step, count as none."""
        (gradients,), criteria = self._collect(clip, [[None] * len(self.parameters)] if stale else None)
        is_shared = in_step or any(gradient is not None for gradient in gradients)  # One rank may call `eval` alone.
        return closures.Judged(gradients, *self._verdict(generic.measure(gradients), criteria, is_shared))

    def _verdict(self, sums: Array, criteria: Criteria, is_shared: bool = True) -> tuple[Array, Verdict]:
        self._window.true_scale.show_overflow(torch.from_numpy(sums))
        sums = self._totals.on_host(sums) if self._totals and is_shared else sums
        return sums, self._scaler.judge(sums, criteria)

    def _after_step(self) -> None:
        torch.clear_autocast_cache()  # The user's own autocast block may span the step.
        if self._statistics:
            self._statistics.mend()
        for inner in self.inners:
            inner.note_step()
        self._later_clip = None
        self._window.end(stepped=True)

    def _catch_up(self, leaders: ddp.Leaders, replicated: Container[Tensor]) -> None:
        """After DDP's `join`: take the scale, the masters and the state of the rank that trained longest."""
        with self.access.held():
            if leaders.agree_on(self.progress.scaler):
                return
            for inner in self.inners:
                for weight in (weight for weight in inner.weights if weight.parameter in replicated):
                    state = inner.optimizer.state
                    own = weight.value() if weight.has_master else None, state.get(weight.parameter)
                    master, entry, average = leaders.value((*own, inner.averages.tensors.get(weight.parameter)))
                    inner.averages.replace(weight.parameter, average)
                    if master is not None:
                        weight.assign(master)
                    if entry is not None:
                        state[weight.parameter] = entry
                inner.match_parameters()
            self._scaler.write(leaders.value(self.progress))
