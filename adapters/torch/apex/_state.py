"""The global state that apex's functions share."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import distributed

from mpcore._errors import listing, show
from mpcore.torch._base.ranks import has_group
from mpcore.torch._base.tensors import HALF, PRECISIONS
from mpcore.torch.apex._casts import Casts
from mpcore.torch.apex._errors import AmpError
from mpcore.torch.apex._scaler import LossScaler


@dataclass
class Properties:
    """An opt level, with the user's overrides."""

    opt_level: str
    cast_model_type: torch.dtype | None
    patch_torch_functions: bool
    keep_batchnorm_fp32: bool | None
    master_weights: bool | None
    loss_scale: float | str
    enabled: bool = True


_LEVELS = {
    "O0": Properties("O0", torch.float32, False, None, False, 1.0),
    "O1": Properties("O1", None, True, None, None, "dynamic"),
    "O2": Properties("O2", torch.float16, False, True, True, "dynamic"),
    "O3": Properties("O3", torch.float16, False, False, False, 1.0),
}


def properties_of(opt_level: Any, **overrides: Any) -> Properties:
    if not isinstance(opt_level, str) or opt_level not in _LEVELS:
        raise AmpError(f"opt_level: expected one of {listing(_LEVELS)} (the letter O), found {show(opt_level)}.")
    given = {key: _parsed(key, value) for key, value in overrides.items() if value is not None}
    if opt_level == "O1":
        unfit = sorted(given.keys() & {"keep_batchnorm_fp32", "master_weights"})
        for key in unfit + ["cast_model_type"] * (given.get("cast_model_type") in HALF):
            raise AmpError(f"{key} does not go with O1, which leaves the weights in fp32. Leave it out, or use O2.")
    elif given.get("patch_torch_functions"):
        raise AmpError(f"patch_torch_functions=True does not go with {opt_level}. Leave it out, or use O1.")
    return Properties(**vars(_LEVELS[opt_level]) | given)


def _parsed(key: str, value: Any) -> Any:
    """An override, which may have come from a command line as a string."""
    if key == "loss_scale":
        try:
            return value if value == "dynamic" else float(value)
        except (TypeError, ValueError):
            raise AmpError(f"loss_scale: expected 'dynamic' or a number, found {show(value)}.") from None
    if key == "cast_model_type":
        if value is not False and not (isinstance(value, torch.dtype) and value in PRECISIONS):
            raise AmpError(f"{key}: expected torch.float16, torch.bfloat16 or torch.float32, found {show(value)}.")
        return value or None
    if value not in (True, False, "True", "False"):
        raise AmpError(f"{key}: expected True or False, found {show(value)}.")
    return value in (True, "True")


@dataclass
class AmpState:
    opt_properties: Properties = field(init=False, repr=False)  # Scripts take its absence for "not initialized".
    loss_scalers: list[LossScaler] = field(default_factory=list)
    handle: Casts = field(default_factory=Casts)
    loaded: list[dict[str, Any]] = field(default_factory=list)  # Scalers' states that no backward pass has used yet.
    verbosity: int = 1
    allow_incoming_model_not_fp32: bool = False


_amp_state = AmpState()


def maybe_print(message: str) -> None:
    """On the first rank, unless `verbosity` is 0."""
    if _amp_state.verbosity > 0 and not (has_group() and distributed.get_rank()):
        print(message)
