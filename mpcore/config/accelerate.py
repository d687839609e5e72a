"""The files that `accelerate config` writes. The scaler is that of whichever engine they launch."""

import filecmp
import os
from pathlib import Path

from mpcore._errors import ConfigError, show, show_path
from mpcore._loss_scale import LossScale
from mpcore._policy import Policy
from mpcore.config import deepspeed
from mpcore.config.reading import Notes, agree
from mpcore.config.section import Section
from mpcore.config.syntax import document


def recognises(root: Section) -> bool:
    return root.has_any("mixed_precision", "distributed_type", "compute_environment", "deepspeed_config")


def read(root: Section, asked: str | None, notes: Notes, folder: Path) -> Policy:
    inline, stated = root.section("deepspeed_config"), _stated(root)
    engine = root.word("distributed_type", "deepspeed" if inline.unread() else "no")
    if engine == "deepspeed" and inline.raw("deepspeed_config_file") and not inline.is_off("deepspeed_config_file"):
        policy = _follow(inline, folder, stated, asked, notes)
    else:
        dtype = agree("mixed_precision", stated, asked) if stated else asked or "fp32"
        policy = _with_deepspeed(inline, dtype, notes) if engine == "deepspeed" else _without_deepspeed(engine, dtype)
    if root.word("downcast_bf16") in ("true", "yes"):
        notes.ignored["downcast_bf16"] = "It concerns fp64 tensors on a TPU."
    notes.unrelated += root.unread() + inline.unread()
    return policy


def _stated(root: Section) -> str | None:
    if root.word("mixed_precision") not in ("", "auto") and root.raw("mixed_precision") is not None:
        return "fp32" if root.is_off("mixed_precision") else root.precision("mixed_precision")
    if "fp16" in root:  # The first releases had only this flag.
        return "fp16" if root.flag("fp16") else "fp32"
    return None


def _without_deepspeed(engine: str, dtype: str) -> Policy:
    if dtype == "fp32":
        return Policy(dtype)
    master, peer = ("copy", "megatron") if engine == "megatron_lm" else ("param", "torch")
    return Policy(dtype, master=master, loss_scale=LossScale.like(peer) if dtype == "fp16" else "auto")


def _with_deepspeed(inline: Section, dtype: str, notes: Notes) -> Policy:
    """accelerate makes up a DeepSpeed config that sets none of the scaler's keys."""
    zero = {"stage": inline.word("zero_stage", "2")}
    return deepspeed.read(Section({"zero_optimization": zero}), dtype, notes, inline)


def _follow(inline: Section, folder: Path, stated: str | None, asked: str | None, notes: Notes) -> Policy:
    if not isinstance(name := inline.raw("deepspeed_config_file"), str):
        raise inline.wrong("deepspeed_config_file", "a path")
    if stated not in (None, "fp32"):  # Older files say "no" here, and leave the choice to DeepSpeed's.
        asked = agree("mixed_precision", stated, asked)
    with document.about(_locate(name, folder), "load its DeepSpeed config") as path:
        if not deepspeed.recognises(root := Section(document.read(path))):
            raise ConfigError("expected DeepSpeed's keys, such as fp16 or zero_optimization, found none.")
        return deepspeed.read(root, asked, notes, inline, fallback=stated)


def _locate(name: str, folder: Path) -> Path:
    """accelerate looks from the working folder, but people write the path from the config's own as often."""
    if not name.isprintable():
        raise ConfigError(f"deepspeed_config_file: expected a path, found {show(name)}.")
    relative = Path(os.path.expanduser(name))
    found = [path for path in (folder / relative, relative) if os.path.isfile(path)]
    if not found:
        raise ConfigError(
            f"its precision settings are in the DeepSpeed config {show_path(name)}, which is not found from this "
            "file's folder or from the working one. Correct deepspeed_config_file, or load that config itself."
        )
    if not filecmp.cmp(found[0], found[-1]):
        raise ConfigError(
            f"deepspeed_config_file may mean {show_path(found[0])} or {show_path(found[-1])}, which differ. "
            "Load the right one itself, or make the path absolute."
        )
    return found[0]
