"""Reading a neutral checkpoint into a PyTorch run. Everything is checked before anything changes."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import distributed, nn
from torch.optim import Optimizer

from mpcore import _checks
from mpcore._access import Access
from mpcore._collector import young_collections_only
from mpcore._errors import CheckpointError
from mpcore.checkpoint import schema, series, sources
from mpcore.checkpoint.folder import Folder
from mpcore.checkpoint.moving.matching import Guide, Layout, Rename
from mpcore.checkpoint.moving.report import Match, dry_run
from mpcore.checkpoint.values import resolve, untagged
from mpcore.torch._base.ranks import Ranks
from mpcore.torch._base.shards import ranks_of
from mpcore.torch._base.tensors import revive
from mpcore.torch._model.fsdp import expose_parameters, together
from mpcore.torch._optimizer import engines_of
from mpcore.torch._state import roll_call
from mpcore.torch._state.board import Board, has_peers
from mpcore.torch._state.from_file import pending_load
from mpcore.torch._state.pending_load import announce_new_averages
from mpcore.torch._state.rank_writers import among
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

    If the model is sharded, all its ranks must make this call. So must DDP's, to load a `Folder` with an optimizer.

    Args:
        path: The file, from any adapter or of an older tool, or several that make one run. Of a `Folder`, the newest
            whole checkpoint is taken.
        model: Its weights, masters and buffers are set, by name.
        opt: The optimizer or list, as for `save`. Its state is set, and from PyTorch its hyperparameters.
        strict: Whether names that only one side has are an error.
        rename: From saved names, or their dotted prefixes, to live ones. `{i}` stands for a number.
        layout: From live names to functions that make that tensor, and its slots, of the saved NumPy arrays.
        rng: Whether loading an optimizer also restores torch's random generators.
    """
    with _loading_together(path, model, opt) as ranks, sources.about(path, "load"), young_collections_only():
        guide, rng = Guide.of(strict, rename, layout), _checks.flag("rng", rng)
        engines = engines_of(model, opt)
        for engine in engines:
            engine.sync()
        training = Training(model, engines)
        exchange = among(ranks) if ranks else series.alone
        if not ranks and engines and isinstance(path, Folder) and has_peers():
            exchange = Board(path).like_the_first
        with _opened(path, training, guide, exchange) as contents:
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
    """What `load` would do with these arguments, as a report to print. Nothing changes.

    The report has `pairs`, `missing`, `unused`, `notes` and `exact`.

    Args:
        path: The file, several that make one run, or a `Folder`.
        model: Its weights and buffers are matched by name. If it is sharded, all its ranks must make this call.
        opt: The optimizer or list, whose state is then matched too.
        strict: Whether `load` would refuse names that only one side has.
        rename: From saved names, or their dotted prefixes, to live ones. `{i}` stands for a number.
        layout: From live names to functions that make that tensor, and its slots, of the saved NumPy arrays.
        rng: Whether torch's random generators would be restored, and are therefore checked.
    """

    def check(guide: Guide) -> None:
        training = Training(model, engines := engines_of(model, opt))
        exchange = among(ranks) if ranks else series.alone
        with _opened(path, training, guide, exchange) as contents, entering(Access.held, model, engines):
            pending = pending_load(contents, training, guide, with_rng=rng)
            for engine, loaded in pending.optimizers.items():
                announce_new_averages(training.inners[engine], loaded.averages)

    with together(model, CheckpointError) as ranks, sources.about(path, "match"):
        rng = _checks.flag("rng", rng)
        return dry_run(Guide.of(strict, rename, layout), check)


@contextmanager
def _loading_together(path: sources.Source, model: nn.Module, opt: object) -> Iterator[Ranks | None]:
    """The ranks of a sharded model, or those of DDP if they have a `Folder`'s file to choose."""
    ranks = None
    if isinstance(model, nn.Module):  # `load` refuses anything else.
        expose_parameters(model)
        ranks = ranks_of([*model.parameters(), *model.buffers()])
        ddp = next((each for each in model.modules() if isinstance(each, nn.parallel.DistributedDataParallel)), None)
        if ddp and not ranks and opt is not None and isinstance(path, Folder):
            ranks = Ranks([ddp.process_group], next(ddp.parameters()).device)
    if ranks and isinstance(path, Folder) and ranks.size == distributed.get_world_size():
        with sources.about(path, "load"):
            roll_call.expect_all()
    with ranks.together(CheckpointError) if ranks else nullcontext():
        yield ranks


def _opened(
    path: sources.Source, training: Training, guide: Guide, exchange: series.Exchange
) -> AbstractContextManager[schema.Contents]:
    guide.check_layout(name for names in (training.names | training.buffers).values() for name in names)
    return sources.loading(path, training.describe(guide.plain_rename), exchange)
