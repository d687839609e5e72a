"""Reading a neutral checkpoint into a PyTorch run. Everything is checked before anything changes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mpcore import _checks
from mpcore._errors import CheckpointError, listing, show
from mpcore.checkpoint import container, schema, sources
from mpcore.checkpoint.moving import matching
from mpcore.checkpoint.moving.fitting import Fit
from mpcore.checkpoint.moving.matching import Guide, Layout, Rename
from mpcore.checkpoint.moving.names import is_outside
from mpcore.checkpoint.values import resolve, untagged
from mpcore.torch._base.ranks import Ranks
from mpcore.torch._base.shards import is_sharded
from mpcore.torch._base.tensors import HALF, blocks, exceeds_fp16, fetch, fill, revive, rounds_to
from mpcore.torch._model.casting import beyond_fp16
from mpcore.torch._model.fsdp import together
from mpcore.torch._state import rng as _generators
from mpcore.torch._state.pending_load import Plan, converted, restore_optimizers
from mpcore.torch._state.state_dict import MASTER
from mpcore.torch._state.training import FRAMEWORK, Training
from mpcore.torch._weights.weight import ROUNDED_BY_LOAD


def load(
    path: sources.Source,
    model: nn.Module,
    opt: Optimizer | Sequence[Optimizer] | None = None,
    *,
    strict: bool = True,
    rename: Rename | None = None,
    layout: Layout | None = None,
    rng: bool = True,
) -> Any:
    """Load what `save` wrote, in the model's present precision, and return its `extra`.

    If the model is sharded, all its ranks must make this call.

    Args:
        path: The file, from any adapter or of an older tool, or several that make one run.
        model: Its weights, masters and buffers are set, by name.
        opt: The optimizer or list, as for `save`. Its state is set, and from PyTorch its hyperparameters.
        strict: Whether names that only one side has are an error.
        rename: From saved names, or their dotted prefixes, to live ones. A list of those splits a tensor.
        layout: From live names to functions that make that tensor, and its slots, of the saved NumPy arrays.
        rng: Whether loading an optimizer also restores torch's random generators.
    """
    with together(model, CheckpointError) as ranks, sources.about(path, "load"):
        guide, rng = Guide.of(strict, rename, layout), _checks.flag("rng", rng)
        run = Training(model, opt)
        guide.check_layout(name for names in (run.names | run.buffers).values() for name in names)
        with sources.loading(path, run.describe(guide.plain_rename)) as contents:
            return _load(run, contents, guide, rng, ranks)


def _load(run: Training, contents: schema.Contents, guide: Guide, rng: bool, ranks: Ranks | None) -> Any:
    is_native = contents.framework == FRAMEWORK
    saved = contents.weights | contents.buffers
    if not run.trainers:  # Parameters outside the model come and go with their optimizer.
        saved = {name: entry for name, entry in saved.items() if not is_outside(name)}
    live, axes = run.names | run.buffers, run.axes()
    tensors = [matching.Live(names, tuple(x.shape), axes.get(x)) for x, names in live.items()]
    fit = Fit(saved, tensors, guide, (contents.framework, FRAMEWORK))
    values = {tensor: fit.tensors[names[0]] for tensor, names in live.items() if names[0] in fit.tensors}
    for tensor, stored in values.items():
        if stored.dtype[0] in "FBC" and stored.dtype != "BOOL" and not _is_float(tensor):
            raise CheckpointError(
                f"{show(live[tensor][0])}: expected {tensor.dtype}, as in the model, found {stored.dtype}."
            )
    narrow = (x for x, stored in values.items() if x.dtype is torch.float16 and stored.dtype != "F16")
    if overflowing := [live[x][0] for x in narrow if exceeds_fp16(fetch(values[x]))]:
        raise beyond_fp16(overflowing, CheckpointError)
    if run.trainers and len(contents.optimizers) != len(run.trainers):
        raise CheckpointError(
            f"expected the state of {len(run.trainers)} optimizer(s), found that of {len(contents.optimizers)}. "
            "Pass `opt` as it was passed to `save`, or leave it out to load the weights alone."
        )
    with container.malformed("manifest"):
        optimizers = list(map(fit.optimizer, contents.optimizers)) if run.trainers else []
        plans = []
        for index, trainer in enumerate(run.trainers):
            held = {p: run.names[p][0] for part in trainer.parts for p in part.parameters if p in values}
            found = matching.closest(optimizers, set(held.values()), index)
            if is_native:
                exact = all(fit.tensors[name].dtype not in ("F16", "BF16") for name in found.state)
                plans.append(Plan.of(trainer, found, held, strict=guide.strict, exact=exact))
            else:
                found = converted(run, trainer, found, held, contents.framework, guide.strict)
                plans.append(Plan.of(trainer, found, held, is_native=False))
        modules = _module_states(run, contents, guide) if is_native and "modules" in contents.native else []
        has_generators = rng and run.trainers and is_native and "rng" in contents.native
        set_generators = _generators.setter(resolve(contents.native["rng"], revive)) if has_generators else None
    extra = resolve(contents.extra if is_native else untagged(contents.extra), revive)
    if ranks:  # None changes anything unless all can.
        ranks.agree(
            "the step of the checkpoint that they see", [each.progress.scaler.steps for each in contents.optimizers]
        )

    # Users' own loaders may still refuse, so they go first, and are undone if one does.
    _restore_modules(modules, lambda: restore_optimizers(plans))
    for tensor, stored in values.items():
        if weight := run.weights.get(tensor):
            weight.assign(fetch(stored))
        elif fill(tensor.detach(), value := fetch(stored)).dtype in HALF and tensor in run.names:
            _note_rounding(tensor, value, plans)
    for plan in plans:
        plan.leave_for_wrap()
    torch.clear_autocast_cache()
    if set_generators:
        set_generators()
    return extra


def _note_rounding(parameter: Tensor, value: Tensor, plans: Sequence[Plan]) -> None:
    """A 16-bit parameter has no master before `wrap`. Its plain optimizer keeps one, or else `wrap` must refuse."""
    if is_sharded(parameter) or value.dtype is parameter.dtype:
        return
    if plan := next((plan for plan in plans if parameter in plan.spare), None):
        plan.spare[parameter][MASTER] = value.float()
    elif not all(rounds_to(block.to(parameter.dtype), block).all() for (block,) in blocks(value)):
        vars(parameter)[ROUNDED_BY_LOAD] = parameter._version


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _module_states(
    run: Training, contents: schema.Contents, guide: Guide
) -> list[tuple[Callable[[Any], None], Any, Any]]:
    """For each piece of state that is no dense tensor: its setter, its present value and its saved one."""
    live = run.irregular_state()
    saved = {matching.renamed(name, guide.rename): value for name, value in contents.native["modules"].items()}
    if guide.strict and live.keys() != saved.keys():
        raise CheckpointError(
            f"expected extra state for {listing(live)}, found it for {listing(saved)}. Pass strict=False to go on."
        )
    return [(put, now, resolve(saved[name], revive)) for name, (now, put) in live.items() if name in saved]


def _restore_modules(states: Sequence[tuple[Callable[[Any], None], Any, Any]], then: Callable[[], None]) -> None:
    try:
        for put, _, saved in states:
            put(saved)
        then()
    except BaseException:
        for put, before, _ in states:
            put(before)
        raise
