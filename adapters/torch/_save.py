"""Writing a PyTorch run as a neutral checkpoint."""

import numbers
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from mpcore._errors import CheckpointError, show
from mpcore._policy import Policy
from mpcore._stats import Progress
from mpcore.checkpoint import container, schema
from mpcore.checkpoint.tensor import Stored
from mpcore.torch._base.shards import is_sharded, local
from mpcore.torch._base.tensors import HALF, blocks, describe, is_plain, map_tensors, store, to_numpy
from mpcore.torch._model.fsdp import together
from mpcore.torch._state import rng as _generators
from mpcore.torch._state import state_dict as _state_dict
from mpcore.torch._state.rank_writers import Gathering, write_replica
from mpcore.torch._state.training import FRAMEWORK, Trainer, Training
from mpcore.torch._step.inner import InnerOptimizer


def save(
    path: container.PathLike,
    model: nn.Module,
    opt: Optimizer | Sequence[Optimizer] | None = None,
    *,
    extra: Any = None,
) -> None:
    """Write the run to one safetensors file, which is replaced whole or not at all.

    If the model is sharded, all its ranks must make this call. Under DDP any may.

    Args:
        path: The file.
        model: Its masters, other weights and buffers are saved.
        opt: An optimizer, wrapped or plain, or a list. With it go the scaler and torch's random generators.
        extra: Numbers, strings, tensors and containers of those, which `load` returns.
    """
    with together(model, CheckpointError) as ranks, container.about(path, "save"):
        run, gathering = Training(model, opt), Gathering(ranks) if ranks else None
        layout = run.axes()

        def entries(named: dict[Tensor, list[str]]) -> dict[str, schema.Entry]:
            return {
                name: schema.Entry(_stored(run, name, tensor, gathering), layout.get(tensor), tuple(aliases))
                for tensor, (name, *aliases) in named.items()
            }

        native = {"modules": {name: value for name, (value, _) in run.irregular_state().items()}}
        if run.trainers:
            native["rng"] = _generators.present() if gathering or run.is_replicated else _generators.of_this_rank()
        optimizers = [_optimizer(run, trainer, gathering) for trainer in run.trainers]
        contents = schema.Contents(FRAMEWORK, entries(run.names), entries(run.buffers), optimizers, extra, native)
        if gathering:
            gathering.write(path, contents)
        elif run.is_replicated:
            write_replica(path, contents, run.names)
        else:
            schema.write(path, contents, describe)
    schema.warn_of_spoiled([names[0] for buffer, names in run.buffers.items() if not _is_finite(buffer)])


def _stored(run: Training, name: str, tensor: Tensor, gathering: Gathering | None) -> Stored:
    weight = run.weights.get(tensor)
    try:
        if gathering and is_sharded(tensor):
            return gathering.store(tensor, weight.value if weight and weight.pending else None)
        stored = store(tensor)
    except CheckpointError as error:
        raise CheckpointError(f"{show(name)}: {error}.") from None
    assert stored
    if weight is None or (weight.master is None and not weight.pending):
        return stored
    return Stored("F32" if tensor.dtype in HALF else stored.dtype, stored.shape, lambda: to_numpy(weight.value()))


def _is_finite(buffer: Tensor) -> bool:
    floating = buffer.is_floating_point() and buffer.element_size() > 1
    return not floating or all(block.isfinite().all() for (block,) in blocks(local(buffer)))


def _optimizer(run: Training, trainer: Trainer, gathering: Gathering | None) -> schema.Optimizer:
    groups: list[schema.Group] = []
    states, rests = {}, []
    for part in trainer.parts:
        native = part.export()
        state, rest = _state_dict.split(native)
        groups += _groups(run, part, _state_dict.hyperparameters(part, native))
        for place, parameter in enumerate(part.parameters):
            if place in state and (not isinstance(state[place], dict) or state[place]):
                if is_sharded(parameter):
                    map_tensors(partial(_refuse_local, run.names[parameter][0]), state[place])
                states[run.names[parameter][0]] = _state(part, parameter, state[place], gathering)
        rests.append(rest)
    progress = trainer.mixed._scaler.read() if trainer.mixed else Progress.start(Policy("fp32"))
    return schema.Optimizer(progress, groups, states, rests)


def _refuse_local(name: str, state: Tensor) -> Tensor:
    if not is_sharded(state) and state.numel() > 1:
        raise CheckpointError(
            f"the optimizer's state of the sharded {show(name)}: expected DTensors, found a plain tensor, which may "
            "differ from rank to rank. Save each rank's opt.state_dict() to a file of its own."
        )
    return state


def _groups(run: Training, part: InnerOptimizer, hyperparameters: Sequence[dict[str, Any]]) -> Iterator[schema.Group]:
    for position, (group, native) in enumerate(zip(part.optimizer.param_groups, hyperparameters, strict=True)):
        rule = part.dialect.rule(group) if part.dialect else None
        yield schema.Group(
            names=tuple(run.names[parameter][0] for parameter in group["params"]),
            optimizer=type(part.optimizer).__name__,
            rule=rule.name if rule else None,
            options={k: float(x) if isinstance(x, Tensor) else x for k, x in rule.options.items()} if rule else {},
            last_lr=part.last_lr(position),
            native=native,
        )


def _state(part: InnerOptimizer, parameter: Tensor, entry: Any, gathering: Gathering | None) -> schema.State:
    if not isinstance(entry, dict):
        return schema.State(None, {}, {None: entry})
    native = {key: value for key, value in entry.items() if key != _state_dict.MASTER}
    step = native.get("step")
    countable = isinstance(step, numbers.Real) or (isinstance(step, Tensor) and step.numel() == 1)
    if part.dialect:
        native.pop("step", None)
        keys = dict(part.dialect.slots)
    else:
        keys = {key: key for key in native if isinstance(key, str) and key.isidentifier() and key != "step"}
    slots = {}
    for slot, key in keys.items():
        value = native.get(key)
        if isinstance(value, Tensor) and value.shape == parameter.shape and is_plain(local(value)):
            stored = gathering.store(value) if gathering and is_sharded(value) else store(value)
            assert stored
            slots[slot] = stored
            del native[key]
    return schema.State(max(int(step), 0) if countable else None, slots, native)  # type: ignore[arg-type]
