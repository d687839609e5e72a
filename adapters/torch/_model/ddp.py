"""What DDP does not know of: its ranks must share one policy, and start from the same masters and the same step.

`wrap` cannot see to that, since it does not know which ranks, if any, will train together. DDP's constructor does.
Where we miss that, the first step makes up for it.
"""

import json
import secrets
import weakref
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from mpcore._errors import ConfigError
from mpcore._policy import Policy
from mpcore.torch._base import internals
from mpcore.torch._base.modules import walk
from mpcore.torch._base.ranks import Ranks, first_difference
from mpcore.torch._base.tensors import map_tensors
from mpcore.torch._weights.weight import Weight, weights_of

_SEEN = "_mpcore_seen"
TERMS = "their policy or clip_norm"

_replicas: weakref.WeakValueDictionary[int, "Replica"] = weakref.WeakValueDictionary()  # By the id of a parameter.


def terms(policy: Policy, clip_norm: float | None) -> str:
    """What all the ranks of a run must have in common."""
    return f"{replace(policy, keep_fp32=tuple(sorted(policy.keep_fp32)))}, clip_norm={clip_norm}"


class Replica:
    """One wrapped optimizer, as DDP's ranks see it."""

    def __init__(self, terms: str, after_join: Callable[["Leaders", Container[Tensor]], None]) -> None:
        self.terms, self.after_join = terms, weakref.WeakMethod(after_join)
        self.is_replicated = False  # Whether DDP is known to train its parameters.
        self.pending: RankSync | None = None  # Runs before the next step.
        self.start: Start | None = None  # Is compared before the next step.

    def hold(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters  # So their ids stay theirs.
        self.is_replicated |= is_replicated(parameters)
        _replicas.update(dict.fromkeys(map(id, parameters), self))

    def sync_ranks(self, engine: Any) -> None:
        if self.pending:
            self.pending.run()
        if self.start and distributed.is_initialized():
            self.start.compare(engine)
        self.start = None


class Start(NamedTuple):
    """Where the ranks note how far an optimizer has come, in their first step. Until then they may load or broadcast.

    Nobody waits, since a rank may never step. The first to come leaves a note, and the others compare.
    """

    group: Any
    key: str

    def compare(self, engine: Any) -> None:
        policy, scaler = engine.policy, engine.progress.scaler
        entries = (entry for inner in engine.inners for entry in inner.optimizer.state.values())
        counts = sorted({str(map_tensors(Tensor.tolist, x.get("step"))) for x in entries if isinstance(x, dict) and x})
        first = own = [distributed.get_rank(), scaler.steps, scaler.scale, counts]
        with suppress(RuntimeError):  # The rank that serves the store may have ended.
            first = json.loads(store_of(self.group).compare_set(self.key, "", json.dumps(own)))
        rank, steps, scale, their_counts = first
        # A program may broadcast the optimizer's own state alone. Our count matters then only to random rounding.
        was_sent = counts and counts == their_counts and policy.master != "stochastic" and policy.slots == "fp32"
        if scale != scaler.scale or (steps != scaler.steps and not was_sent):
            raise ConfigError(
                f"DDP's ranks start from different states: rank {rank} has taken {steps} steps and has the loss scale "
                f"{scale:g}, and rank {own[0]} has {scaler.steps} and {scaler.scale:g}. Load the same checkpoint on "
                "all ranks, from a folder that all can see, or send them rank 0's opt.state_dict()."
            )


def _replicas_of(parameters: Iterable[Tensor]) -> list[Replica]:
    return list(dict.fromkeys(filter(None, map(_replicas.get, map(id, parameters)))))


def is_replicated(parameters: Iterable[Tensor]) -> bool:
    return any(replica.is_replicated for replica in _replicas_of(parameters))


class RankSync:
    """Checks the policies of one DDP's ranks, and copies rank 0's masters."""

    def __init__(self, ddp: Any, module: nn.Module, ignored: Iterable[str]) -> None:
        known, self._group, ignored = weights_of(module), ddp.process_group, set(ignored)
        self._weights = {n: known[p] for n, p in module.named_parameters() if p in known and n not in ignored}
        self._device = next(module.parameters(), torch.empty(0)).device
        self._terms = "; ".join(sorted({replica.terms for replica in self._replicas()}))
        self._key: str | None = None
        vars(ddp)[_SEEN] = bool(self._weights)
        for replica in self._replicas():
            replica.is_replicated, replica.pending = True, None
            vars(ddp)[internals.DDP_AFTER_JOIN] = _AfterJoin(ddp)

    def postpone(self, *, with_masters: bool) -> None:
        """Until the next step. With no masters to send, it then waits for nobody: others may not have wrapped."""
        if self._weights and not (with_masters and any(weight.has_master for weight in self._weights.values())):
            self._key = f"terms/{zlib.crc32(repr(list(self._weights)).encode())}"
            store_of(self._group).set(own := f"{self._key}/{self._group.rank()}", self._terms)
            self._expect_start(str(store_of(self._group).add(f"{own}/count", 1)))
        for replica in self._replicas():
            replica.pending = self

    def run(self) -> None:
        if self._key and distributed.is_initialized():
            store, keys = store_of(self._group), [f"{self._key}/{rank}" for rank in range(self._group.size())]
            _check({rank: store.get(key).decode() for rank, key in enumerate(keys) if store.check([key])})
        elif distributed.is_initialized():
            ranks = Ranks([self._group], self._device)
            with ranks.together(ConfigError):
                heard = ranks.exchange((self._terms, list(self._weights), secrets.token_hex(8)))
                _check({rank: text for rank, (text, _, _) in heard.items() if text})
                if all(names == list(self._weights) for _, names, _ in heard.values()):  # Or one dropped its optimizer.
                    _share_masters(ranks, list(self._weights.values()))
            self._expect_start(min(token for _, _, token in heard.values()))
        for replica in self._replicas():
            replica.pending = None

    def _expect_start(self, occasion: str) -> None:
        """An optimizer is known to the other ranks by the names of its parameters."""
        for replica in self._replicas():
            names = [name for name, weight in self._weights.items() if _replicas.get(id(weight.parameter)) is replica]
            replica.start = Start(self._group, f"start/{occasion}/{zlib.crc32(repr(names).encode())}")

    def _replicas(self) -> list[Replica]:
        return _replicas_of(weight.parameter for weight in self._weights.values())


def _check(by_rank: dict[int, str]) -> None:
    if by_rank and (difference := first_difference(TERMS, by_rank)):
        raise ConfigError(difference)


def _share_masters(ranks: Ranks, weights: list[Weight]) -> None:
    """Loaded values that wait for a step go along as they are, so that the order of loading still cannot matter."""
    own = [weight.for_replicas() for weight in weights]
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
        getattr(type(ddp), internals.DDP_AFTER_JOIN)(ddp, is_last_joiner)
        replicated, device = set(ddp.module.parameters()), next(ddp.module.parameters()).device
        replicas, ranks = _replicas_of(ddp.module.parameters()), Ranks([ddp.process_group], device)
        with ranks.together(ConfigError):
            ranks.agree("their wrapped optimizers", len(replicas))
            for catch_up in filter(None, (replica.after_join() for replica in replicas)):
                catch_up(Leaders(ranks, ddp.process_group.rank() == internals.last_joiner(ddp)), replicated)
        for replica in replicas:  # A rank that had no batch is no longer where the others began.
            replica.start = None


class Leaders(NamedTuple):
    """Hands out the values of the rank that trained longest."""

    ranks: Ranks
    is_own: bool

    def agree_on(self, value: object) -> bool:
        return len(set(self.ranks.exchange(value).values())) == 1

    def value(self, own: Any) -> Any:
        heard = self.ranks.exchange([map_tensors(Tensor.cpu, own)] if self.is_own else None)
        return own if self.is_own else next(filter(None, heard.values()))[0]


class _DdpInitProbe(list[str]):
    """The names that DDP is to ignore. Reading them is all that its constructor asks of a module before it
    broadcasts, which would abort the process if the ranks' dtypes differed."""

    def __iter__(self) -> Iterator[str]:
        if given := _being_built():
            RankSync(given["self"], given["module"], self[:]).run()
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)  # A copy of the model has no masters.


def _being_built() -> dict[str, Any]:
    """The variables of DDP's constructor. If a release asks at another point, the ranks meet in the first step."""
    call = next(internals.calls_in(DistributedDataParallel.__module__), None)
    given = call.f_locals if call and call.f_code.co_name == "__init__" else {}
    return given if "module" in given and hasattr(given.get("self"), "process_group") else {}


def expect(model: nn.Module) -> None:
    """Be told of a DDP that is built around `model` or a part of it, and look for those that already are."""
    for _, module in walk(model):
        if not isinstance(module, torch.jit.ScriptModule):
            vars(module)[internals.DDP_IGNORED] = _DdpInitProbe(getattr(module, internals.DDP_IGNORED, ()))
    for ddp in model.modules():
        if isinstance(ddp, DistributedDataParallel) and not vars(ddp).get(_SEEN):
            RankSync(ddp, ddp.module, ddp.parameters_to_ignore).postpone(with_masters=False)


def notice() -> None:
    """In a forward pass: look for a DDP around a larger module, of which the model is a part."""
    ddp = internals.active_ddp()
    if ddp is not None and not vars(ddp).get(_SEEN) and torch.is_grad_enabled():
        RankSync(ddp, ddp.module, ddp.parameters_to_ignore).postpone(with_masters=True)


def store_of(group: Any) -> Any:
    """Our corner of the key-value store through which the group's ranks found each other."""
    return distributed.PrefixStore("mpcore", internals.group_store(group))  # type: ignore[attr-defined]
