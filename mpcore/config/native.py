"""mpcore's own config: the arguments of `Policy` and `LossScale`, under their own names."""

import dataclasses
import math
import re
from typing import Any

from mpcore._errors import ConfigError, listing, show
from mpcore._loss_scale import LossScale
from mpcore._policy import Policy, to_plain
from mpcore.config.reading import PASS_PRECISION, agree
from mpcore.config.section import Section, suggestion

_KEYS = [field.name for field in dataclasses.fields(Policy)]
_SCALE_DEFAULTS = dataclasses.asdict(LossScale())


def recognises(root: Section) -> bool:
    return root.has_any("precision", *_KEYS)


def to_document(policy: Policy) -> dict[str, Any]:
    clipping = {"clip_norm": policy.clip_norm} if policy.clip_norm else {}
    return to_plain(policy) | {"keep_fp32": list(policy.keep_fp32)} | clipping


def read(root: Section, asked: str | None) -> Policy:
    key = "precision" if "precision" in root and "dtype" not in root else "dtype"
    is_open = root.word(key, "auto") == "auto"
    options: dict[str, Any] = {
        "master": root.word("master", Policy("fp32").master),
        "keep_fp32": _globs(root),
        "loss_scale": _loss_scale(root),
        "clip_norm": _clip_norm(root),
        "slots": _slots(root),
    }
    _refuse_unknown(root, _KEYS)
    if is_open and asked is None:
        raise ConfigError(
            f"{key} is {'auto' if key in root else 'missing'}, so the precision is open. {PASS_PRECISION}"
        )
    return Policy(asked if is_open else agree(key, root.precision(key), asked), **options)


def _globs(root: Section) -> list[str]:
    value = root.raw("keep_fp32")
    globs = value if isinstance(value, list) else [] if value in (None, "") else [value]
    if not all(isinstance(glob, str) or (type(glob) is int and abs(glob) < 2**63) for glob in globs):
        raise root.wrong("keep_fp32", "globs such as ['head', '*.bias']")
    if any("\ufffd" in str(glob) for glob in globs):
        raise ConfigError(f"keep_fp32: {show(globs)} has characters in an unknown encoding. Save the file as UTF-8.")
    return list(map(str, globs))


def _slots(root: Section) -> str:
    word = re.sub(r"[-_ ]", "", str(root.word("slots", "fp32")))
    return {"8": "8bit", "8bits": "8bit", "bfloat16": "bf16", "float32": "fp32", "32": "fp32"}.get(word, word)


def _clip_norm(root: Section) -> float | None:
    if "clip_norm" not in root or root.is_off("clip_norm"):
        return None
    return root.number("clip_norm", 1, "a positive number, or 'none'", lambda x: x > 0)


def _loss_scale(root: Section) -> LossScale | float | str | None:
    if isinstance(root.raw("loss_scale"), dict):
        return _dynamic(root.section("loss_scale"))
    if root.is_off("loss_scale"):
        return None
    if (word := root.word("loss_scale", "auto")) in ("auto", "dynamic"):
        return word if word == "auto" else LossScale()
    return root.scale("loss_scale", 1, "'auto', 'dynamic', 'none', a number from 2**-126 to 2**127, or a section")


def _dynamic(section: Section) -> LossScale:
    changes: dict[str, Any] = {
        key: section.flag(key) if isinstance(default, bool) else section.number(key, 0, "a number", math.isfinite)
        for key, default in _SCALE_DEFAULTS.items()
        if key in section
    }
    peer = section.word("like")
    _refuse_unknown(section, [*_SCALE_DEFAULTS, "like"])
    return LossScale.like(peer, **changes) if "like" in section else LossScale(**changes)


def _refuse_unknown(section: Section, known: list[str]) -> None:
    """A misspelled key would otherwise leave its default in force, unnoticed."""
    if unknown := section.unread():
        raise ConfigError(
            f"expected the keys {listing(known, 20)}, found {listing(unknown)}.{suggestion(unknown[0], known)}"
        )
