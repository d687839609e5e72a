"""Two frameworks' checkpoints made comparable: the same names and layouts, and nothing that only one of them has."""

import warnings
from dataclasses import replace

from mpcore._errors import CheckpointError
from mpcore.checkpoint.export import renaming
from mpcore.checkpoint.moving import conventions, names
from mpcore.checkpoint.moving.fitting import Fit
from mpcore.checkpoint.moving.matching import Guide, LiveTensor
from mpcore.checkpoint.schema import Contents, Entry, Optimizer, State


def aligned(a: Contents, b: Contents, guide: Guide) -> tuple[Contents, Contents, list[str]]:
    """`a` as `load` would fit it to the model of `b`, then `b`, and notes on what was done."""
    renaming.check_rename(a.weights | a.buffers, guide)
    guide.check_layout(alias for name, x in (b.weights | b.buffers).items() for alias in (name, *x.aliases))
    is_guided = bool(guide.rename or guide.layout)
    if a.framework == b.framework:
        return _fitted(a, b, guide) if is_guided else a, b, []
    notes = [f"a is from {a.framework} and b from {b.framework}, so what only one framework records is left out."]
    has_rules = all(group.rule for side in (a, b) for each in side.optimizers for group in each.groups)
    if any("velocity" in state.slots for each in a.optimizers for state in each.state.values()):
        notes.append("A momentum that holds the learning rate is divided by it, where the file has that rate.")
    a, b = _portable(a, has_rules), _portable(b, has_rules)
    with warnings.catch_warnings(record=True, action="always") as doubts:
        try:
            a = _fitted(a, b, guide)
            notes.append("Tensors have the names and layouts of b.")
        except CheckpointError:
            if is_guided:
                raise
            notes.append("The names or layouts do not match by themselves, so they are compared as they are.")
    return replace(a, framework=b.framework), b, notes + [str(doubt.message) for doubt in doubts or ()]


def _portable(contents: Contents, has_rules: bool) -> Contents:
    def portable(saved: Optimizer) -> Optimizer:
        done, states = conventions.steps(saved), conventions.without_rate(saved, contents.framework).state
        return Optimizer(
            saved.progress._replace(scaler=saved.progress.scaler._replace(steps=done)),
            [replace(group, optimizer="", native={}) for group in saved.groups if has_rules],
            {name: State(done if x.step is None else x.step, x.slots) for name, x in states.items()},
            averages=saved.averages,
        )

    optimizers = list(map(portable, contents.optimizers))
    buffers = {name: entry for name, entry in contents.buffers.items() if not names.is_bookkeeping(name)}
    return replace(contents, buffers=buffers, optimizers=optimizers, native={})


def _fitted(a: Contents, b: Contents, guide: Guide) -> Contents:
    live = [LiveTensor((name, *x.aliases), x.tensor.shape, x.axes) for name, x in (b.weights | b.buffers).items()]
    fit = Fit(a.weights | a.buffers, live, guide, (a.framework, b.framework), only_compares=True)
    used = {source for sources in fit.sources.values() for source in sources}

    def entries(before: dict[str, Entry], model: dict[str, Entry]) -> dict[str, Entry]:
        unmatched = {name: entry for name, entry in before.items() if name not in used}
        return {name: Entry(tensor) for name, tensor in fit.tensors.items() if name in model} | unmatched

    return replace(
        a,
        weights=entries(a.weights, b.weights),
        buffers=entries(a.buffers, b.buffers),
        optimizers=list(map(fit.optimizer, a.optimizers)),
    )
