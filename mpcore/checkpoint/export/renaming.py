"""A checkpoint under another framework's names and layouts, where there is no live model to ask."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from mpcore._errors import CheckpointError, ConfigError, listing, show
from mpcore.checkpoint.foreign.request import Request
from mpcore.checkpoint.moving import layouts, matching, names
from mpcore.checkpoint.moving.fitting import Fit, counterparts, regrouped_counterparts
from mpcore.checkpoint.moving.matching import Guide
from mpcore.checkpoint.schema import Contents, Entry

_COLLECTION = re.compile(r"^(params|batch_stats)\.")
_CONVOLUTION = re.compile(r"(?<!de)(?<!up)(?<!up_)conv(?!_?t)[^.]*\.kernel$")


def renamed(contents: Contents, target: str | None, guide: Guide, request: Request) -> Contents:
    """`contents` as the `guide` has it, with the names and the layouts of the standard layers of any `target`."""
    saved, frameworks = contents.weights | contents.buffers, (contents.framework, target or contents.framework)
    check_rename(saved, guide)
    now = {name: matching.renamed(name, guide.rename) for name in saved}
    if target == "jax" != contents.framework:
        saved = _with_axes(saved, now, request)
    modules = _modules(contents, target)
    taken, live = regrouped_counterparts(saved, guide, frameworks, modules)
    aliases = {name: tuple(matching.renamed(alias, guide.rename) for alias in x.aliases) for name, x in saved.items()}
    single = {name: replace(x, aliases=aliases[name]) for name, x in saved.items() if name not in taken}
    found = counterparts({now[name]: x for name, x in single.items()}, frameworks)
    for name in (name for name in single if now[name] in found):
        tensor, module = found[now[name]]._replace(shape=None), names.split(name)[0]
        if names.split(now[name])[0] == module != modules[module]:  # What the user has renamed stays so.
            tensor = tensor._replace(names=[names.join(modules[module], names.split(tensor.names[0])[1])])
        live.append(tensor)
    guide.check_layout(name for tensor in live for name in tensor.names)
    fit = Fit(saved, live, guide, frameworks)
    if contents.framework == "jax" != frameworks[1]:
        kernels = [x.names[0] for x in live if len(x.axes or ()) > 2 and not guide.rearrangement(x)]
        _note_kernels([fit.sources[name][0] for name in kernels], request)
    trained = {name for each in contents.optimizers for name in each.state}
    statistics = {name for name in saved.keys() - trained if target and name.startswith("batch_stats.")}
    weights, buffers = dict[str, Entry](), dict[str, Entry]()
    places = {name: place for place, name in enumerate(saved)}
    for tensor in sorted(live, key=lambda tensor: places[fit.sources[tensor.names[0]][0]]):
        name, *others = tensor.names
        keeps_axes = not guide.rearrangement(tensor) and len(tensor.axes or ()) == len(fit.tensors[name].shape)
        entry = Entry(fit.tensors[name], tensor.axes if keeps_axes else None, tuple(others), heads=tensor.heads)
        source = fit.sources[name][0]
        (buffers if source in contents.buffers or source in statistics else weights)[name] = entry
    return replace(contents, weights=weights, buffers=buffers, optimizers=list(map(fit.optimizer, contents.optimizers)))


def _modules(contents: Contents, target: str | None) -> dict[str, str]:
    """The path of each module in `target`. Linen has `blocks_0` in a list, and `layers_0` in a Sequential."""
    paths: dict[str, str] = {}
    for entries in (contents.weights, contents.buffers):
        in_collections = target and contents.framework == "jax" and all(map(_COLLECTION.match, entries))
        paths |= {names.split(x)[0]: names.split(_COLLECTION.sub("", x) if in_collections else x)[0] for x in entries}
    if target == "jax" != contents.framework:
        listed = {key: re.sub(r"^(?=[0-9]+(\.|$))", "layers.", path) for key, path in paths.items()}
        return {key: re.sub(r"\.([0-9]+)(?=\.|$)", r"_\1", path) for key, path in listed.items()}
    is_sequential = all(re.match(r"layers_[0-9]+(\.|$)", path) for path in paths.values())
    if contents.framework == "jax" and target not in (None, "jax") and is_sequential:
        return {key: path.removeprefix("layers_") for key, path in paths.items()}
    return paths


def check_rename(saved: Mapping[str, Entry], guide: Guide) -> None:
    """There is no model to miss a name, so a slip would go unseen."""
    every = [f"{alias}." for name, entry in saved.items() for alias in (name, *entry.aliases)]
    for key in guide.rename:
        pattern = re.compile("[0-9]+".join(map(re.escape, re.split(r"\{\w+\}", f"{key.removesuffix('.')}."))))
        if key and not any(map(pattern.match, every)):
            raise ConfigError(f"--rename: expected a name or a prefix of {listing(saved, 3)}, found {show(key)}.")


def _note_kernels(convolutions: Sequence[str], request: Request) -> None:
    """Only its layer's name tells Flax's convolution from its transposed one."""
    if doubtful := [name for name in convolutions if not _CONVOLUTION.search(name.lower())]:
        request.note(
            "approximate",
            f"{listing(doubtful, 3)} are laid out as convolutions. For a transposed convolution, pass --layout.",
        )


def _with_axes(saved: Mapping[str, Entry], now: Mapping[str, str], request: Request) -> dict[str, Entry]:
    """An old file does not say which layer a `weight` belongs to. Renaming it to a leaf of Flax's does."""
    conv1d = layouts.conv1d_weights(saved)
    unknown = {name: x for name, x in saved.items() if x.axes is None and names.split(name)[1] == "weight"}
    unknown = {name: x for name, x in unknown.items() if 2 <= len(x.tensor.shape) <= 5 and name not in conv1d}
    leaves = {name: names.split(now[name])[1] for name in unknown}
    untold = [name for name, leaf in leaves.items() if leaf == "weight"]
    lone = [name for name in names.unbiased({name: x.tensor.shape for name, x in saved.items()}) if name in unknown]
    if lone and len(untold) == len(unknown):
        module = names.split(lone[0])[0]
        raise CheckpointError(
            f"the file does not say whether {listing(lone)} are embeddings or dense layers, which Flax lays out "
            f"differently. Pass --rename {show(f'{lone[0]}={module}.embedding')} for each embedding, or if there is "
            f"none, --rename {show(f'{lone[0]}={module}.kernel')}. The others then are dense."
        )
    if untold:
        request.note(
            "approximate",
            f"The file has no axes for {listing(untold, 3)}, which are written as those of dense layers and "
            "convolutions. For another layer, such as a transposed convolution, pass --layout.",
        )
    usual = {name: layouts.usual_axes("torch", len(entry.tensor.shape)) for name, entry in unknown.items()}
    axes = usual | {name: ("index", "feature") for name, leaf in leaves.items() if leaf == "embedding"}
    axes |= dict.fromkeys(conv1d, ("in", "out"))
    return {name: replace(entry, axes=axes.get(name, entry.axes)) for name, entry in saved.items()}
