"""The loss scalers that old files hold, as the progress of a run."""

import re
from collections.abc import Mapping
from typing import Any

from mpcore._loss_scale import SMALLEST, LossScale
from mpcore._policy import Policy
from mpcore._stats import Progress
from mpcore.checkpoint.foreign.request import Request


def is_scaler(value: Any) -> bool:
    """Whether this is the state dict of a GradScaler or of apex's amp."""
    if not isinstance(value, dict) or not value:
        return False
    is_amp = all(re.fullmatch(r"loss_scaler[0-9]+", str(key)) for key in value)
    return is_amp or {"scale", "_growth_tracker"} <= value.keys()


def read(saved: Mapping[str, Any], precision: str | None, request: Request) -> Progress:
    """`saved` passes `is_scaler`, or has the attributes of FP16_Optimizer's scaler or of DeepSpeed's."""
    master, state = "copy" if precision else "param", {}
    if "cur_scale" in saved:
        scale = saved["cur_scale"]
        if "scale_window" not in saved:
            return Progress.start(Policy("fp16", master=master, loss_scale=scale))
        factor, window = saved["scale_factor"], saved["scale_window"]
        changes = {"growth_factor": factor, "backoff_factor": 1 / factor, "growth_interval": window}
        if "delayed_shift" in saved:  # DeepSpeed's.
            changes |= {"hysteresis": saved["delayed_shift"], "min_scale": max(saved["min_scale"], SMALLEST)}
            changes |= {"consecutive": bool(saved.get("consecutive_hysteresis"))}
            state["credit"] = saved["cur_hysteresis"]
        settings = LossScale.like("deepspeed" if state else "apex.fp16_utils", **changes)
        clean = (saved["cur_iter"] - saved["last_overflow_iter"] - 1) % window
    elif "scale" in saved:
        changes = {key: saved[key] for key in ("growth_factor", "backoff_factor", "growth_interval")}
        settings, scale, clean = LossScale.like("torch", **changes), saved["scale"], saved["_growth_tracker"]
    else:
        first, *others = saved.values()
        settings, scale, clean = LossScale.like("apex"), first["loss_scale"], first["unskipped"]
        if others:
            request.note("approximate", f"apex had a scaler for each of {len(saved)} losses, and the first is taken.")
        if scale == 1 and not precision:  # O0
            return Progress.start(Policy("fp32"))
    return at(Policy("fp16", master=master, loss_scale=settings), scale=scale, clean=clean, **state)


def at(policy: Policy, **state: Any) -> Progress:
    """The start of a run, but for `state`, which is checked."""
    plain = Progress.start(policy).to_plain()
    return Progress.from_plain(plain | {"scaler": plain["scaler"] | state})


def absent(precision: str | None, request: Request) -> Progress:
    if precision == "fp16":
        request.note("lost", "The file has no loss scale, so the scaler starts afresh, and may skip a few steps.")
    return Progress.start(Policy(precision, master="copy") if precision else Policy("fp32"))


def after(progress: Progress, steps: int) -> Progress:
    """No old scaler counts the steps, but the optimizer does."""
    return progress._replace(scaler=progress.scaler._replace(steps=max(steps, progress.scaler.steps)))
