"""Reading a neutral checkpoint into a PyTorch run. Everything is checked before anything changes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import nn
from torch.optim import Optimizer

from mpcore import _checks
from mpcore._access import Access
from mpcore._errors import CheckpointError
from mpcore.checkpoint import schema, sources
from mpcore.checkpoint.moving.matching import Guide, Layout, Rename
from mpcore.checkpoint.moving.report import Match, dry_run
from mpcore.checkpoint.values import resolve, untagged
from mpcore.torch._base.tensors import revive
from mpcore.torch._model.fsdp import together
from mpcore.torch._optimizer import engines_of
from mpcore.torch._state.from_file import pending_load
from mpcore.torch._state.pending_load import announce_new_averages
from mpcore.torch._state.training import FRAMEWORK, Training, entering
from mpcore.torch._weights import load_hook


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
        rename: From saved names, or their dotted prefixes, to live ones. `{i}` stands for a number.
        layout: From live names to functions that make that tensor, and its slots, of the saved NumPy arrays.
        rng: Whether loading an optimizer also restores torch's random generators.
    """
    with together(model, CheckpointError) as ranks, sources.about(path, "load"):
        guide, rng = Guide.of(strict, rename, layout), _checks.flag("rng", rng)
        engines = engines_of(model, opt)
        for engine in engines:
            engine.sync()
        training = Training(model, engines)
        with _opened(path, training, guide) as contents:
            extra = resolve(contents.extra if contents.framework == FRAMEWORK else untagged(contents.extra), revive)
            with entering(Access.held, model, engines):
                pending = pending_load(contents, training, guide, with_rng=rng)
                if ranks:  # None changes anything unless all can.
                    steps = [each.progress.scaler.steps for each in contents.optimizers]
                    ranks.agree("the step of the checkpoint that they see", steps)
                pending.commit()
                load_hook.loaded(model)
            return extra


def match(
    path: sources.Source,
    model: nn.Module,
    opt: Optimizer | Sequence[Optimizer] | None = None,
    *,
    strict: bool = True,
    rename: Rename | None = None,
    layout: Layout | None = None,
    rng: bool = True,
) -> Match:
    """What `load` would do with these arguments, as a report to print. Nothing changes."""

    def check(guide: Guide) -> None:
        training = Training(model, engines := engines_of(model, opt))
        with _opened(path, training, guide) as contents, entering(Access.held, model, engines):
            pending = pending_load(contents, training, guide, with_rng=rng)
            for engine, loaded in pending.optimizers.items():
                announce_new_averages(training.inners[engine], loaded.averages)

    with together(model, CheckpointError), sources.about(path, "match"):
        rng = _checks.flag("rng", rng)
        return dry_run(Guide.of(strict, rename, layout), check)


def _opened(path: sources.Source, training: Training, guide: Guide) -> AbstractContextManager[schema.Contents]:
    guide.check_layout(name for names in (training.names | training.buffers).values() for name in names)
    return sources.loading(path, training.describe(guide.plain_rename))
