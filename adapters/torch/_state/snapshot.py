"""A run as a checkpoint's contents. Taking one changes nothing, and its tensors are read as it is written."""

import numbers
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from mpcore._errors import CheckpointError, show
from mpcore.checkpoint import container, packed, schema
from mpcore.checkpoint.folder import Folder, destination
from mpcore.checkpoint.tensor import Stored
from mpcore.torch._base.ranks import Ranks
from mpcore.torch._base.shards import is_sharded, local
from mpcore.torch._base.tensors import HALF, blocks, describe, is_plain, map_tensors, store
from mpcore.torch._state import native, rng
from mpcore.torch._state.board import has_peers
from mpcore.torch._state.rank_writers import Gathering, Replica, fingerprint
from mpcore.torch._state.staging import allocator, direct
from mpcore.torch._state.training import FRAMEWORK, Training
from mpcore.torch._step import small_slots
from mpcore.torch._step.engine import Engine
from mpcore.torch._step.inner import InnerOptimizer
from mpcore.torch._weights.weight import waiting


class Snapshot:
    def __init__(self, training: Training, extra: Any, ranks: Ranks | None) -> None:
        """`ranks` are those of a sharded model."""
        self._training, self._gathering, self._axes = training, Gathering(ranks) if ranks else None, training.axes()
        own = {"modules": {name: value for name, (value, _) in training.irregular_state().items()}}
        if training.engines:
            own["rng"] = rng.present() if ranks or training.is_replicated else rng.of_this_rank()
        optimizers = list(map(self._optimizer, training.engines))
        weights, buffers = self._entries(training.names), self._entries(training.buffers)
        self._contents = schema.Contents(FRAMEWORK, weights, buffers, optimizers, extra, own)

    def write(self, path: container.PathLike) -> None:
        contents, parameters = self._contents, self._training.names
        if self._gathering:
            return self._gathering.write(path, contents, allocator(parameters))
        write = tag = None
        if self._training.is_replicated or (isinstance(path, Folder) and has_peers()):  # DDP may be built later.
            tag = fingerprint(contents, parameters)
            write = Replica(path, tag, rng.present() if self._training.engines else None).write
        with destination(path, write, tag=tag, allocate=allocator(parameters)) as put:
            put(*schema.flatten(contents, describe))

    def warn_of_spoiled_buffers(self) -> None:
        schema.warn_of_spoiled([names[0] for x, names in self._training.buffers.items() if not _is_finite(x)])

    def _entries(self, named: dict[Tensor, list[str]]) -> dict[str, schema.Entry]:
        heads = self._training.heads()
        return {
            name: schema.Entry(self._stored(name, tensor), self._axes.get(tensor), tuple(aliases), heads.get(tensor))
            for tensor, (name, *aliases) in named.items()
        }

    def _stored(self, name: str, tensor: Tensor) -> Stored:
        weight = self._training.weights.get(tensor)
        if not weight or (weight.is_hidden and not self._training.engines):  # A model alone is saved as it shows.
            return self._stored_as(name, tensor, None)
        differs = weight.has_master or weight.is_hidden or weight in waiting
        return self._stored_as(name, weight.own, weight.value if differs else None)

    def _stored_as(self, name: str, tensor: Tensor, value: Callable[[], Tensor] | None) -> Stored:
        """`tensor`, or the fp32 `value` that it stands for."""
        try:
            if self._gathering and is_sharded(tensor):
                return self._gathering.store(tensor, value)
            stored = store(tensor)
        except CheckpointError as error:
            raise CheckpointError(f"{show(name)}: {error}.") from None
        assert stored
        if value:
            return direct("F32" if tensor.dtype in HALF else stored.dtype, stored.shape, value)
        if tensor in self._training.buffers:  # Another thread's forward pass may change it after its checksum.
            return Stored(stored.dtype, stored.shape, lambda: stored.fetch().copy())
        return direct(stored.dtype, stored.shape, lambda: tensor)

    def _optimizer(self, engine: Engine) -> schema.Optimizer:
        groups: list[schema.Group] = []
        states, rests, averages = {}, [], {}
        for inner in self._training.inners[engine]:
            state, rest = native.split(own := native.export(inner))
            groups += self._groups(inner, native.hyperparameters(inner, own))
            for place, parameter in enumerate(inner.parameters):
                if place in state and (not isinstance(state[place], dict) or state[place]):
                    name = self._training.names[parameter][0]
                    if is_sharded(parameter):
                        map_tensors(partial(_refuse_local, name), state[place], partial(_is_tops, inner))
                    states[name] = self._state(inner, parameter, state[place])
            for weight in filter(inner.averages.kept_for, inner.weights):
                name = self._training.names[weight.parameter][0]
                averages[name] = self._stored_as(name, weight.own, partial(inner.averages.peek, weight))
            rests.append(rest)
        return schema.Optimizer(engine.progress, groups, states, rests, averages)

    def _groups(self, inner: InnerOptimizer, hyperparameters: Sequence[dict[str, Any]]) -> Iterator[schema.Group]:
        for position, ((group, places), own) in enumerate(zip(inner.groups(), hyperparameters, strict=True)):
            rule = inner.rule(group)
            yield schema.Group(
                names=self._training.group_names(inner, places),
                optimizer=inner.name,
                rule=rule.name if rule else None,
                options={k: float(x) if isinstance(x, Tensor) else x for k, x in rule.options.items()} if rule else {},
                last_lr=inner.last_lr(position),
                native=own,
            )

    def _state(self, inner: InnerOptimizer, parameter: Tensor, entry: Any) -> schema.State:
        if not isinstance(entry, dict):
            return schema.State(None, {}, {None: entry})
        own = {key: value for key, value in entry.items() if key != native.MASTER}
        step = own.get("step")
        countable = isinstance(step, numbers.Real) or (isinstance(step, Tensor) and step.numel() == 1)
        if inner.dialect:
            own.pop("step", None)
            keys = dict(inner.dialect.slots)
        else:
            keys = {key: key for key in own if isinstance(key, str) and key.isidentifier() and key != "step"}
        slots = {}
        for slot, key in keys.items():
            value = own.get(key)
            if inner.dialect and (window := small_slots.window_of(own, key)):
                slots[slot] = self._packed({x: own.pop(x) for x in small_slots.keys(key, window)}, key, window)
            elif isinstance(value, Tensor) and value.shape == parameter.shape and is_plain(local(value)):
                slots[slot] = self._stored_as(key, value, None)
                del own[key]
        return schema.State(max(int(step), 0) if countable else None, slots, own)  # type: ignore[arg-type]

    def _packed(self, parts: dict[str, Tensor], key: str, window: str) -> Stored:
        """Shards whose blocks are not the whole tensor's are stored as their values, so that no bit changes."""
        codes, tops = parts.values()
        if not self._gathering or not is_sharded(codes):
            return small_slots.stored(codes, tops, window)
        values = self._gathering.store(codes, partial(small_slots.values, parts, key), "BF16")
        return packed.from_values(values, window) if small_slots.has_whole_blocks(codes) else values


def _is_finite(buffer: Tensor) -> bool:
    floating = buffer.is_floating_point() and buffer.element_size() > 1
    return not floating or all(block.isfinite().all() for (block,) in blocks(local(buffer)))


def _is_tops(inner: InnerOptimizer, key: object) -> bool:
    return inner.slots == "8bit" and str(key).endswith(small_slots.TOPS)


def _refuse_local(name: str, state: Tensor) -> Tensor:
    if not is_sharded(state) and state.numel() > 1:
        raise CheckpointError(
            f"the optimizer's state of the sharded {show(name)}: expected DTensors, found a plain tensor, which may "
            "differ from rank to rank. Save each rank's opt.state_dict() to a file of its own."
        )
    return state
