"""An optimizer's state under another framework's conventions, where there is no live optimizer to ask."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from mpcore._errors import CheckpointError, ConfigError, listing, show
from mpcore.checkpoint.foreign import fill_gaps
from mpcore.checkpoint.foreign.request import Request
from mpcore.checkpoint.moving import conventions
from mpcore.checkpoint.moving.conventions import Target, builtin
from mpcore.checkpoint.schema import Group, Optimizer

ALONE = "Pass --weights-only to write the weights alone."


def with_rule(group: Group, framework: str, request: Request) -> Group:
    """`group` with a built-in rule and all its options. What the file lacks of them, `--optimizer` gives."""
    hints = request.hints
    if group.rule is None and fill_gaps.is_undecided(group) and hints.rule not in ("adam", "adamw"):
        raise CheckpointError("the file does not say which Adam it was. Pass --optimizer adam or --optimizer adamw.")
    if not group.rule and framework != "jax" and not group.options:
        raise CheckpointError(
            f"the optimizer {show(group.optimizer)} is no known rule. If it equals one, say so, as in --optimizer lamb "
            f"--slots m,v. {ALONE}"
        )
    known = builtin(group.rule or hints.rule)
    if group.rule and known is None:
        raise CheckpointError(f"no plain framework has the rule {show(group.rule)}. {ALONE}")
    given = typed_options(hints.optimizer or "")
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
    elif absent := {key: x for key, x in options.items() if key not in group.options | given}:
        request.note("approximate", f"The file lacks some hyperparameters. They are taken to be {show(absent, 400)}.")
    return replace(group, rule=known.name, options=options)


def typed_options(typed: str) -> dict[str, Any]:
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
