"""What DDP does not know of: its ranks must share one policy, and start from the same masters.

`wrap` cannot see to that, since it does not know which ranks, if any, will train together. DDP's constructor does.
Where we miss that, the first step makes up for it.
"""

import sys
import weakref
import zlib
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from mpcore._errors import ConfigError
from mpcore._policy import Policy
from mpcore.torch._base.modules import walk
from mpcore.torch._base.ranks import Ranks, first_difference
from mpcore.torch._base.tensors import map_tensors
from mpcore.torch._weights.weight import Weight, weights_of

_IGNORED, _SEEN = "_ddp_params_and_buffers_to_ignore", "_mpcore_seen"
TERMS = "their policy or clip_norm"


def terms(policy: Policy, clip_norm: float | None) -> str:
    """What all the ranks of a run must have in common."""
    return f"{replace(policy, keep_fp32=tuple(sorted(policy.keep_fp32)))}, clip_norm={clip_norm}"


class RankSync:
    """The ranks of one DDP, over those of its parameters that are wrapped."""

    def __init__(self, ddp: Any, module: nn.Module, ignored: Iterable[str]) -> None:
        known, self._group, ignored = weights_of(module), ddp.process_group, set(ignored)
        self._weights = {n: known[p] for n, p in module.named_parameters() if p in known and n not in ignored}
        self._device = next(module.parameters(), torch.empty(0)).device
        self._terms = sorted({weight.terms for weight in self._weights.values()})
        self._key: str | None = None
        vars(ddp)[_SEEN] = bool(self._weights)
        if self._weights:
            vars(ddp)["_sync_final_model"] = _AfterJoin(ddp)
        for weight in self._weights.values():
            weight.replicated, weight.meeting = True, None

    def postpone(self, *, with_masters: bool) -> None:
        """Until the next step. With no masters to send, it then waits for nobody: others may not have wrapped."""
        if not self._weights:
            return
        if not with_masters or all(weight.master is None for weight in self._weights.values()):
            self._key = f"terms/{zlib.crc32(repr(list(self._weights)).encode())}"
            store_of(self._group).set(f"{self._key}/{self._group.rank()}", "; ".join(self._terms))
        for weight in self._weights.values():
            weight.meeting = self.hold
            weight.raise_flags()

    def hold(self) -> None:
        if self._key and distributed.is_initialized():
            store, keys = store_of(self._group), [f"{self._key}/{rank}" for rank in range(self._group.size())]
            _check({rank: store.get(key).decode() for rank, key in enumerate(keys) if store.check([key])})
        elif distributed.is_initialized():
            ranks = Ranks([self._group], self._device)
            with ranks.together(ConfigError):
                heard = ranks.exchange(("; ".join(self._terms), list(self._weights)))
                _check({rank: text for rank, (text, _) in heard.items() if text})
                if all(names == list(self._weights) for _, names in heard.values()):  # Or one dropped its optimizer.
                    _share_masters(ranks, list(self._weights.values()))
        for weight in self._weights.values():
            weight.meeting = None


def _check(by_rank: dict[int, str]) -> None:
    if by_rank and (difference := first_difference(TERMS, by_rank)):
        raise ConfigError(difference)


def _share_masters(ranks: Ranks, weights: list[Weight]) -> None:
    """Loads that are not yet settled go along as they are, so that the order of loading still cannot matter."""
    own = [weight.candidates() for weight in weights]
    plan = [([None if x is None else x.dtype for x in tensors], dtype) for tensors, dtype in own]
    for weight, (tensors, _), (dtypes, dtype) in zip(weights, own, ranks.hear(plan), strict=True):
        shape = weight.parameter.shape
        received = [None if each is None else torch.empty(shape, dtype=each, device=ranks.device) for each in dtypes]
        for tensor, buffer in zip(tensors, received, strict=True):
            if buffer is not None and buffer.numel():
                ranks.broadcast(buffer.copy_(tensor) if ranks.leads and tensor is not None else buffer)
        if not ranks.leads:
            weight.adopt(received, dtype)


class _AfterJoin:
    """Stands in for the end of `join()`, where DDP gives all ranks the weights of the one that trained longest.

    The others have missed its steps, so they also take its scale, masters and optimizer state.
    """

    def __init__(self, ddp: Any) -> None:
        self._ddp = weakref.ref(ddp)

    def __reduce__(self) -> tuple[Any, ...]:
        return _AfterJoin, (self._ddp(),)

    def __call__(self, is_last_joiner: bool) -> None:
        ddp: Any = self._ddp()
        type(ddp)._sync_final_model(ddp, is_last_joiner)
        known = weights_of(ddp.module)
        trainers = dict.fromkeys(filter(None, (weight.trainer() for weight in known.values())))
        ranks = Ranks([ddp.process_group], next(ddp.module.parameters()).device)
        leads = ddp.process_group.rank() == ddp._authoritative_rank
        with ranks.together(ConfigError):
            ranks.agree("their wrapped optimizers", len(trainers))
            for trainer in trainers:
                if len(set(ranks.exchange(trainer._scaler.read().scaler).values())) > 1:
                    _catch_up(ranks, trainer, known, leads)


def _catch_up(ranks: Ranks, trainer: Any, replicated: Container[Tensor], leads: bool) -> None:
    def leaders(value: Callable[[], Any]) -> Any:
        heard = ranks.exchange([map_tensors(Tensor.cpu, value())] if leads else None)
        return next(filter(None, heard.values()))[0]

    progress = leaders(trainer._scaler.read)
    for part in trainer._parts:
        for weight in (weight for weight in part.weights if weight.parameter in replicated):
            parameter, state = weight.parameter, part.optimizer.state
            master, entry = leaders(lambda: (None if weight.master is None else weight.value(), state.get(parameter)))  # noqa: B023
            if master is not None:
                weight.assign(master.to(parameter.device))
            if entry is not None and not leads:
                state[parameter] = entry
        part.follow()
    trainer._scaler.write(progress)


class _DdpInitProbe(list[str]):
    """The names that DDP is to ignore. Reading them is all that its constructor asks of a module before it
    broadcasts, which would abort the process if the ranks' dtypes differed."""

    def __iter__(self) -> Iterator[str]:
        caller = sys._getframe(1)
        if _is_being_built(caller):
            RankSync(caller.f_locals["self"], caller.f_locals["module"], self[:]).hold()
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)  # A copy of the model has no masters.


def _is_being_built(caller: FrameType) -> bool:
    """Another release of PyTorch may ask at another point. The ranks then meet in the first step."""
    if (caller.f_globals.get("__name__"), caller.f_code.co_name) != (DistributedDataParallel.__module__, "__init__"):
        return False
    return "module" in caller.f_locals and hasattr(caller.f_locals.get("self"), "process_group")


def expect(model: nn.Module) -> None:
    """Be told of a DDP that is built around `model` or a part of it, and look for those that already are."""
    for _, module in walk(model):
        if not isinstance(module, torch.jit.ScriptModule):
            vars(module)[_IGNORED] = _DdpInitProbe(getattr(module, _IGNORED, ()))
    for ddp in model.modules():
        if isinstance(ddp, DistributedDataParallel) and not vars(ddp).get(_SEEN):
            RankSync(ddp, ddp.module, ddp.parameters_to_ignore).postpone(with_masters=False)


def notice() -> None:
    """In a forward pass: look for a DDP around a larger module, of which the model is a part."""
    ddp: Any = DistributedDataParallel._active_ddp_module
    if ddp is not None and not vars(ddp).get(_SEEN) and torch.is_grad_enabled():
        RankSync(ddp, ddp.module, ddp.parameters_to_ignore).postpone(with_masters=True)


def store_of(group: Any) -> Any:
    """Our corner of the key-value store through which the group's ranks found each other."""
    c10d: Any = distributed.distributed_c10d
    return c10d.PrefixStore("mpcore", c10d._get_process_group_store(group))
