"""What an old file leaves open stays open when it is converted. The live run settles it, at each load."""

from dataclasses import replace

from mpcore.checkpoint.foreign import model
from mpcore.checkpoint.foreign.request import Live, LiveGroup, Request
from mpcore.checkpoint.foreign.torch_optimizers import EITHER_ADAM, FUSED_ADAM, UNKNOWN
from mpcore.checkpoint.schema import Contents, Group
from mpcore.checkpoint.torch_dialects import DIALECTS

IMPORTED = "imported"  # The key of `Contents.native` that has the format which a checkpoint was read from.


def is_undecided(group: Group) -> bool:
    """Whether the weight decay of this Adam may have been decoupled or not."""
    return group.optimizer in (EITHER_ADAM, FUSED_ADAM) and bool(group.options)


def settled(contents: Contents, live: Live, request: Request) -> Contents:
    groups = [group for each in live.optimizers for group in each]
    trained = {name for saved in contents.optimizers for name in saved.state}
    weights, buffers = (model.tied_as(live, entries, trained) for entries in (contents.weights, contents.buffers))
    names = model.saved_names(live, weights)
    owners = {names[name]: group for group in groups for name in group.names if name in names}

    def group(saved: Group) -> Group:
        owner = next((owners[name] for name in saved.names if name in owners), next(iter(groups), None))
        saved = replace(saved, names=tuple(name for name in saved.names if name in weights))
        return _settled(saved, owner, request, contents.framework == live.framework) if owner else saved

    optimizers = [replace(saved, groups=list(map(group, saved.groups))) for saved in contents.optimizers]
    return replace(contents, weights=weights, buffers=buffers, optimizers=optimizers)


def _settled(saved: Group, live: LiveGroup, request: Request, same_framework: bool) -> Group:
    if is_undecided(saved):
        rule = live.rule if live.rule in ("adam", "adamw") else saved.rule or "adamw"
        if saved.rule is None:
            request.note(
                "approximate",
                f"The file does not say whether Adam's weight decay was decoupled. It is taken to be that of {rule!r}.",
            )
        return replace(saved, rule=rule)
    if saved.optimizer == UNKNOWN and same_framework and live.optimizer not in DIALECTS:
        return replace(saved, optimizer=live.optimizer)
    return saved
