"""A checkpoint under another framework's names, layouts and conventions, where there is no live model to ask."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mpcore._errors import CheckpointError, ConfigError, listing, show
from mpcore.checkpoint.foreign import settling
from mpcore.checkpoint.foreign.request import Request
from mpcore.checkpoint.moving import conventions, layouts, matching, names
from mpcore.checkpoint.moving.conventions import Target, builtin
from mpcore.checkpoint.moving.fitting import Fit, counterparts
from mpcore.checkpoint.moving.matching import Guide
from mpcore.checkpoint.schema import Contents, Entry, Group, Optimizer

ALONE = "Pass --weights-only to write the weights alone."
_CONVOLUTION = re.compile(r"(?<!de)(?<!up)(?<!up_)conv(?!_?t)[^.]*\.kernel$")


def renamed(contents: Contents, framework: str, guide: Guide, request: Request) -> Contents:
    """`contents` with the names and the layouts of the standard layers of `framework`."""
    saved, frameworks = contents.weights | contents.buffers, (contents.framework, framework)
    now = {name: matching.renamed(name, guide.rename) for name in saved}
    _check_rename(saved, guide)
    if "jax" in frameworks and frameworks[0] != "jax":
        saved = _with_axes(saved, now, request)
    aliases = {name: tuple(matching.renamed(alias, guide.rename) for alias in x.aliases) for name, x in saved.items()}
    found = counterparts({now[name]: replace(x, aliases=aliases[name]) for name, x in saved.items()}, frameworks)
    live = []
    for name in (name for name in saved if now[name] in found):
        tensor = found[now[name]]._replace(shape=None)
        is_linen = framework == "jax" != contents.framework and names.split(now[name])[0] == names.split(name)[0]
        live.append(tensor._replace(names=[_as_linen(tensor.names[0])]) if is_linen else tensor)
    guide.check_layout(name for tensor in live for name in tensor.names)
    fit = Fit(saved, live, guide, frameworks)
    if frameworks[0] == "jax" != frameworks[1]:
        _note_kernels(
            [fit.sources[x.names[0]][0] for x in live if len(x.axes or ()) > 2 and not guide.rearrangement(x)], request
        )
    weights, buffers = dict[str, Entry](), dict[str, Entry]()
    for tensor in live:
        name, *others = tensor.names
        entry = Entry(fit.tensors[name], None if guide.rearrangement(tensor) else tensor.axes, tuple(others))
        (buffers if fit.sources[name][0] in contents.buffers else weights)[name] = entry
    return replace(contents, weights=weights, buffers=buffers, optimizers=list(map(fit.optimizer, contents.optimizers)))


def _check_rename(saved: Mapping[str, Entry], guide: Guide) -> None:
    """There is no model to miss a name, so a slip would go unseen."""
    every = [f"{alias}." for name, entry in saved.items() for alias in (name, *entry.aliases)]
    for key in guide.rename:
        if key and not any(name.startswith(f"{key.removesuffix('.')}.") for name in every):
            raise ConfigError(f"--rename: expected a name or a prefix of {listing(saved, 3)}, found {show(key)}.")


def _note_kernels(convolutions: Sequence[str], request: Request) -> None:
    """Only its layer's name tells Flax's convolution from its transposed one."""
    if doubtful := [name for name in convolutions if not _CONVOLUTION.search(name.lower())]:
        request.note(
            "approximate",
            f"{listing(doubtful, 3)} are laid out as convolutions. For a transposed convolution, pass --layout.",
        )


def _as_linen(name: str) -> str:
    """Linen calls the members of a list `blocks_0`, and those of a Sequential `layers_0`."""
    return re.sub(r"\.([0-9]+)(?=\.)", r"_\1", re.sub(r"^(?=[0-9]+\.)", "layers.", name))


def _with_axes(saved: Mapping[str, Entry], now: Mapping[str, str], request: Request) -> dict[str, Entry]:
    """An old file does not say which layer a `weight` belongs to. Renaming it to a leaf of Flax's does."""
    unknown = {name: x for name, x in saved.items() if x.axes is None and names.split(name)[1] == "weight"}
    unknown = {name: entry for name, entry in unknown.items() if 2 <= len(entry.tensor.shape) <= 5}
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
    return {name: replace(entry, axes=axes.get(name, entry.axes)) for name, entry in saved.items()}


def with_rule(group: Group, framework: str, request: Request) -> Group:
    """`group` with a built-in rule and all its options. What the file lacks of them, `--optimizer` gives."""
    hints = request.hints
    if group.rule is None and settling.is_undecided(group) and hints.rule not in ("adam", "adamw"):
        raise CheckpointError("the file does not say which Adam it was. Pass --optimizer adam or --optimizer adamw.")
    if not group.rule and framework != "jax" and not group.options:
        raise CheckpointError(
            f"the optimizer {show(group.optimizer)} is no known rule, so its state cannot move. {ALONE}"
        )
    known = builtin(group.rule or hints.rule)
    if group.rule and known is None:
        raise CheckpointError(f"no plain framework has the rule {show(group.rule)}. {ALONE}")
    given = _options(hints.optimizer or "")
    if known is None or "lr" not in group.options | given:
        raise CheckpointError(
            "the file has the optimizer's state, but not its hyperparameters. Pass them, as in --optimizer "
            f"'{group.rule or 'adamw'}(lr=1e-3, weight_decay=0.01)'. {ALONE}"
        )
    options = dict(group.options)
    if framework == "jax" and not group.rule:
        options = conventions.known_options(group, framework, known.name)
    options = dict(known(**options | given).options)
    if not group.options:
        request.note("approximate", f"The file has no hyperparameters. They are taken to be {show(options, 400)}.")
    return replace(group, rule=known.name, options=options)


def _options(typed: str) -> dict[str, Any]:
    """Those of `adamw(lr=1e-3, amsgrad=true)`."""
    options: dict[str, Any] = {}
    for item in filter(None, "".join(typed.lower().split()).partition("(")[2].removesuffix(")").split(",")):
        key, _, text = item.partition("=")
        try:
            options[key] = text == "true" if text in ("true", "false") else float(text)
        except ValueError:
            raise ConfigError(f"--optimizer: expected OPTION=NUMBER, true or false, found {show(item)}.") from None
    return options


def converted(
    saved: Optimizer, frameworks: tuple[str, str], target: Callable[[Group], Target], request: Request
) -> Optimizer:
    """`saved`, whose groups have their rules, with the state of the optimizer that `target` gives for each."""
    targets = {name: found for group in saved.groups for found in [target(group)] for name in group.names}
    result = conventions.convert(saved, frameworks, targets, strict=False)
    if frameworks[0] == "mxnet" != frameworks[1] and (
        clip := saved.native["optimizer"]["attributes"].get("clip_gradient")
    ):
        request.note("approximate", f"MXNet clipped each gradient's elements to {show(clip)}. Do so before each step.")
    if saved.progress.policy.dtype == "fp16" and frameworks[1] != "torch":
        request.note("exact", "The files are fp32, so the loss scale is left out.")
    return result


def in_order(default: Sequence[str], request: Request) -> list[str]:
    """The names in the order of `--order`, or as they are."""
    if not (given := request.hints.order):
        return list(default)
    if sorted(given) != sorted(default):
        raise CheckpointError(
            f"--order: expected each of the output's {len(default)} parameters once. Missing: "
            f"{listing(sorted({*default} - {*given}))}. Unknown: {listing(sorted({*given} - {*default}))}."
        )
    return list(given)
