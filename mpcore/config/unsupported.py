"""Configs that are not read, since their command line may override any key, but whose scaler we can spell out."""

import math

from mpcore._errors import ConfigError
from mpcore.config.section import Section, as_number

_FAIRSEQ_KEYS = ("fp16_init_scale", "fp16_scale_window", "fp16_scale_tolerance", "threshold_loss_scale")
_MEGATRON_OPTIONS = {
    "init_scale": "initial_loss_scale",
    "growth_interval": "loss_scale_window",
    "hysteresis": "hysteresis",
    "min_scale": "min_loss_scale",
}


def refuse_fairseq_and_megatron(document: dict[str, object]) -> None:
    root = Section(document)
    common = _section(root, "common")
    if common.has_any("fp16", "bf16", "memory_efficient_fp16", *_FAIRSEQ_KEYS) or (
        "common" in root and root.has_any("task", "criterion", "distributed_training")
    ):
        raise _signpost("fairseq", _fairseq(root, common), " fairseq's fp16_scale_tolerance has no counterpart.")
    for flags in (document, *document.values()):
        if isinstance(flags, dict) and {"--fp16", "--bf16", "--num-layers"} & {key.lower() for key in flags}:
            section = Section(flags)
            options = {option: as_number(section.word(key)) for option, key in _MEGATRON_OPTIONS.items()}
            raise _signpost("Megatron", options, " With --loss-scale, pass that number instead.")


def _fairseq(root: Section, common: Section) -> dict[str, float]:
    workers = as_number(_section(root, "distributed_training").word("distributed_world_size"))
    frequency = as_number(_section(root, "optimization").word("update_freq", "1").strip("[']"))
    derived = 2**14 // (workers * frequency) if workers * frequency >= 1 else math.nan
    return {
        "init_scale": as_number(common.word("fp16_init_scale", "128")),
        "growth_interval": as_number(common.word("fp16_scale_window", str(derived))),
        "min_scale": as_number(common.word("threshold_loss_scale", common.word("min_loss_scale", "1e-4"))),
    }


def _section(root: Section, key: str) -> Section:
    return root.section(key) if isinstance(root.raw(key), dict) else Section({})


def _signpost(tool: str, options: dict[str, float], remark: str) -> ConfigError:
    changes = "".join(f", {key}={value:.15g}" for key, value in options.items() if math.isfinite(value))
    return ConfigError(
        f"it is a {tool} config, which mpcore does not read. For its fp16 scaler, pass "
        f"loss_scale=LossScale.like({tool.lower()!r}{changes}) to Policy.{remark}"
    )
