"""What a run reports about its steps."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from mpcore import _checks, _policy
from mpcore._errors import StalledError, listing
from mpcore._loss_scale import checked_scale
from mpcore._policy import Policy, scale_settings
from mpcore._scaler import ScalerState, Verdict, record, resume, start


@dataclass(frozen=True)
class Stats:
    """A snapshot of a wrapped optimizer.

    Attributes:
        scale: The loss scale of the next step; 1.0 without scaling.
        steps: Steps applied.
        skips: Steps skipped, in all.
        skipped: Whether the last step was skipped.
        stalled: Whether the last `max_skips` steps all were.
        grad_norm: The norm of the last step's gradients, unscaled and before clipping. Infinite after a skip.
        overflowed: The parameters whose gradients were not finite in the last skipped step.
        path: What runs the update: "numba", "triton", "cuda", "xla" or "generic: <why>".
    """

    scale: float
    steps: int
    skips: int
    skipped: bool
    stalled: bool
    grad_norm: float
    overflowed: tuple[str, ...]
    path: str


class Progress(NamedTuple):
    """All that a wrapper knows of a run besides its tensors, on the host and ready to be saved."""

    policy: Policy
    scaler: ScalerState
    grad_norm: float = 0.0  # Of the last applied step.
    overflowed: tuple[str, ...] = ()

    @classmethod
    def start(cls, policy: Policy) -> "Progress":
        return cls(policy, start(scale_settings(policy)))

    @property
    def stalled(self) -> bool:
        return bool(self.scaler.streak >= scale_settings(self.policy).max_skips)

    def stats(self, path: str) -> Stats:
        state = self.scaler
        norm = math.inf if state.streak else self.grad_norm
        return Stats(state.scale, state.steps, state.skips, state.streak > 0, self.stalled, norm, self.overflowed, path)

    def after(self, verdict: Verdict, sums: Iterable[float], names: Iterable[str]) -> "Progress":
        """With one more step, which was decided from the `sums` of squares of the gradients of `names`."""
        state, norm = record(scale_settings(self.policy), self.scaler, self.grad_norm, verdict)
        overflowed = self.overflowed if verdict.finite else not_finite(sums, names)
        return Progress(self.policy, state, norm, overflowed)

    def raise_if_stalled(self) -> None:
        if self.scaler.streak and self.stalled:
            raise StalledError(
                f"{self.scaler.streak} steps in a row were skipped because the gradients of "
                f"{listing(self.overflowed)} were not finite, with the loss scale now at "
                f"{self.scaler.scale:g}. No such step changed the weights. If the loss itself is not finite, check the "
                "data and the learning rate. If it is finite, look for an infinite derivative, such as that of sqrt "
                "at 0, or lower min_scale. To find the layers that need Policy(keep_fp32=...), print "
                "opt.diagnose(closure) in PyTorch, or diagnose(loss_fn, params, state) in JAX."
            )

    def under(self, policy: Policy) -> "Progress":
        """This progress, carried over to a run under `policy`."""
        return self._replace(policy=policy, scaler=resume(self.scaler, self.policy, policy))

    def to_plain(self) -> dict[str, Any]:
        """Plain values, which any safe loader accepts."""
        return {
            "policy": _policy.to_plain(self.policy),
            "scaler": self.scaler._asdict(),
            "grad_norm": self.grad_norm,
            "overflowed": self.overflowed,
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Progress":
        """The inverse of `to_plain`. Raises KeyError, TypeError or ValueError for anything else."""
        policy, saved = _policy.from_plain(plain["policy"]), ScalerState(**plain["scaler"])
        counts = (
            int(_checks.real(name, getattr(saved, name), "a count", lambda x: x >= 0 and x % 1 == 0))
            for name in saved._fields[1:]
        )
        scaler = ScalerState(checked_scale("scale", saved.scale), *counts)
        return cls(policy, scaler, float(plain["grad_norm"]), tuple(map(str, plain["overflowed"])))


def not_finite(sums: Iterable[float], names: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name, total in zip(names, sums, strict=True) if not math.isfinite(total))
