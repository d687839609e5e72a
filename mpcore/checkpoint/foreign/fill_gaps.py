"""What an old file leaves open stays open when it is converted. The live run fills those gaps, at each load."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mpcore.checkpoint.foreign import gluon_names, model
from mpcore.checkpoint.foreign.request import Live, LiveGroup, Request
from mpcore.checkpoint.foreign.torch_optimizers import EITHER_ADAM, FUSED_ADAM, RECOGNISED, UNKNOWN
from mpcore.checkpoint.schema import Contents, Group

IMPORTED = "imported"  # The key of `Contents.native` that has the format which a checkpoint was read from.
_APEX = {(FUSED_ADAM, FUSED_ADAM), ("FusedLAMB", "FusedLAMB"), ("SGD", "FusedSGD")}  # They have rules of their own.


def is_undecided(group: Group) -> bool:
    """Whether the weight decay of this Adam may have been decoupled or not."""
    return group.optimizer in (EITHER_ADAM, FUSED_ADAM) and bool(group.options)


def filled(contents: Contents, live: Live, request: Request) -> Contents:
    if contents.framework == live.framework and live.prefixed and not live.rename:
        contents = _renamed(contents, gluon_names.structural([*contents.weights, *contents.buffers], live))
    groups = [group for each in live.optimizers for group in each]
    trained = {name for saved in contents.optimizers for name in saved.state}
    weights, buffers = (model.tied_as(live, entries, trained) for entries in (contents.weights, contents.buffers))
    names = model.saved_names(live, weights)
    # A Gluon constant is a weight to a reader that has no net.
    constant = {names[name] for name in live.buffers if name in names} - trained
    owners = {names[name]: group for group in groups for name in group.names if name in names}

    def group(saved: Group) -> Group:
        owner = next((owners[name] for name in saved.names if name in owners), next(iter(groups), None))
        saved = replace(saved, names=tuple(x for x in saved.names if x in weights and x not in constant))
        return _filled(saved, owner, request, contents.framework == live.framework) if owner else saved

    optimizers = [replace(saved, groups=list(map(group, saved.groups))) for saved in contents.optimizers]
    return replace(contents, weights=weights, buffers=buffers, optimizers=optimizers)


def _renamed(contents: Contents, now: Mapping[str, str]) -> Contents:
    def keyed(named: Mapping[str, Any]) -> dict[str, Any]:
        return {now.get(name, name): value for name, value in named.items()}

    optimizers = [
        replace(
            saved,
            groups=[replace(group, names=tuple(now.get(x, x) for x in group.names)) for group in saved.groups],
            state=keyed(saved.state),
            averages=keyed(saved.averages),
        )
        for saved in contents.optimizers
    ]
    return replace(contents, weights=keyed(contents.weights), buffers=keyed(contents.buffers), optimizers=optimizers)


def _filled(saved: Group, live: LiveGroup, request: Request, same_framework: bool) -> Group:
    if (saved.optimizer, live.optimizer) in _APEX and live.rule:
        return replace(saved, optimizer=live.optimizer, rule=live.rule)
    if is_undecided(saved):
        rule = live.rule if live.rule in ("adam", "adamw") else saved.rule or "adamw"
        if saved.rule is None:
            request.note(
                "approximate",
                f"The file does not say whether Adam's weight decay was decoupled. It is taken to be that of {rule!r}.",
            )
        return replace(saved, rule=rule)
    if saved.optimizer == UNKNOWN and same_framework and live.optimizer not in RECOGNISED:
        return replace(saved, optimizer=live.optimizer)
    return saved
