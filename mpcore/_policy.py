"""Which values are 16 bits wide, and where their fp32 masters live."""

import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import accumulate
from typing import Any

from mpcore import _checks
from mpcore._dtypes import precision_name
from mpcore._encodings import SLOTS
from mpcore._errors import ConfigError, listing, show, warn
from mpcore._loss_scale import LossScale, checked_scale, static

# Each master policy, with the precisions that it can serve.
_MASTERS = {
    "param": ("fp16", "bf16", "fp32"),
    "copy": ("fp16", "bf16", "fp32"),
    "split": ("bf16",),
    "stochastic": ("fp16", "bf16"),
}


@dataclass(frozen=True, init=False)
class Policy:
    """A precision, and how to train in it.

    Attributes:
        dtype: "fp16", "bf16" or "fp32". Usual spellings and the frameworks' dtypes are accepted.
        master: "param" for fp32 weights and 16-bit products; "copy" for 16-bit weights with fp32 copies;
            "split" for bf16 weights with 16 remainder bits; "stochastic" for 16-bit weights that round at random.
        keep_fp32: Globs over the paths of modules and parameters that stay in fp32.
        loss_scale: A `LossScale`, a number for a static scale, None, or "auto": dynamic for fp16 alone.
        clip_norm: The limit that `wrap` uses when it is given none.
        slots: How the optimizer's moments are stored: "fp32", "bf16" or "8bit". Arithmetic stays in fp32.
    """

    dtype: str
    master: str
    keep_fp32: tuple[str, ...]
    loss_scale: LossScale | float | str | None
    clip_norm: float | None = None  # Older pickles lack these two.
    slots: str = "fp32"

    def __init__(
        self,
        dtype: object,
        *,
        master: str = "param",
        keep_fp32: Iterable[str] = (),
        loss_scale: LossScale | float | str | None = "auto",
        clip_norm: float | None = None,
        slots: str = "fp32",
    ) -> None:
        if not isinstance(slots, str) or slots not in SLOTS:
            raise ConfigError(f"slots: expected one of {listing(SLOTS)}, found {show(slots)}.")
        if not isinstance(master, str) or master not in _MASTERS:
            raise ConfigError(f"master: expected one of {listing(_MASTERS)}, found {show(master)}.")
        object.__setattr__(self, "dtype", precision_name(dtype))
        if self.dtype not in _MASTERS[master]:
            raise ConfigError(
                f"master={show(master)} needs {' or '.join(_MASTERS[master])}, found {self.dtype}. "
                "Change the precision, or use master='copy'."
            )
        object.__setattr__(self, "master", master)
        object.__setattr__(self, "keep_fp32", _globs(keep_fp32))
        object.__setattr__(self, "loss_scale", _loss_scale(loss_scale))
        object.__setattr__(self, "clip_norm", _checks.clip_norm(clip_norm))
        object.__setattr__(self, "slots", slots)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, precision: object = None) -> "Policy":
        """Read the TOML, JSON or YAML file at `path`: one that `save` wrote, or a DeepSpeed or accelerate config.

        `precision` settles what the file leaves open, such as "auto". One warning lists what is ignored or differs.
        """
        from mpcore.config import files  # Its parsers are slow to import.

        return files.load(path, precision)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy to `path`, atomically, in the syntax that its suffix names: .toml, .json, .yaml or .yml."""
        from mpcore.config import files

        files.save(path, self)


def as_policy(precision: object) -> Policy:
    """The policy that an adapter's `precision` argument stands for."""
    return precision if isinstance(precision, Policy) else Policy(precision)


def clip_norm_for(given: object, policy: Policy, earlier: float | None = None) -> float | None:
    """The limit of a `wrap`: its own argument, or else the policy's, or else that of an `earlier` wrap."""
    return _checks.clip_norm(given) if given is not None else policy.clip_norm or earlier


def to_plain(policy: Policy) -> dict[str, Any]:
    """The policy as a saved run records it. Clipping is the live run's choice, and no part of its state."""
    plain = {key: value for key, value in asdict(policy).items() if key != "clip_norm"}
    return {key: value for key, value in plain.items() if (key, value) != ("slots", "fp32")}  # As version 1 has it.


def from_plain(plain: dict[str, Any]) -> Policy:
    scale = plain["loss_scale"]
    return Policy(**{**plain, "loss_scale": LossScale(**scale) if isinstance(scale, dict) else scale})


def master_for(master: str, dtype: str) -> str:
    """The master that a policy's `master` gives a weight of a 16-bit `dtype`, which need not be the policy's."""
    return master if master != "param" and dtype in _MASTERS[master] else "copy"


@lru_cache  # Each step asks, and making a LossScale checks all its options.
def scale_settings(policy: Policy) -> LossScale:
    """The policy's loss scale in one form. No scaling is a static scale of 1."""
    scale = policy.loss_scale
    if isinstance(scale, LossScale):
        return scale
    if isinstance(scale, float):
        return static(scale)
    return LossScale() if scale == "auto" and policy.dtype == "fp16" else static(1.0)


def policy_scales(policy: Policy) -> bool:
    """Whether the loss scale is ever anything but 1."""
    settings = scale_settings(policy)
    return (settings.min_scale, settings.max_scale) != (1, 1)


def kept_paths(policy: Policy, paths: Iterable[str]) -> set[str]:
    """Those of a model's dotted `paths` that `keep_fp32` names, or that lie under one it names."""
    kept, used = set(), set()
    for path in paths if policy.keep_fp32 else ():
        for prefix in accumulate(path.split("."), "{}.{}".format):
            if globs := {glob for glob in policy.keep_fp32 if prefix == glob or fnmatchcase(prefix, glob)}:
                kept.add(path)
                used |= globs
    if unused := [glob for glob in policy.keep_fp32 if glob not in used]:
        warn(f"keep_fp32: nothing in the model matches {listing(unused)}. Globs match whole dotted paths.")
    return kept


def _globs(value: object) -> tuple[str, ...]:
    globs = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(glob, str) for glob in globs):
        raise ConfigError(f"keep_fp32: expected globs such as ['head', '*.bias'], found {show(value)}.")
    return tuple(map(str, globs))


def _loss_scale(value: object) -> LossScale | float | str | None:
    if value is None or isinstance(value, LossScale):
        return value
    if not isinstance(value, str):
        return checked_scale("loss_scale", value)
    if value != "auto":
        raise ConfigError(f"loss_scale: expected a LossScale, a number, None or 'auto', found {show(value)}.")
    return value
