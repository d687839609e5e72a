"""A diagnosis: which passes to run, what they show, and what to do about it. An adapter runs the passes."""

import math
import random
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np

from mpcore import _scaler
from mpcore._errors import ConfigError, show
from mpcore._gradient_errors import JITTER, Comparison, Gradients, Reference
from mpcore._loss_scale import LossScale
from mpcore._mending import search
from mpcore._policy import Policy, scale_settings

_SHOWN = 5  # Rows.
_LOSS_SWAY = 0.25  # Where rounding moves the loss itself by more than this share, it is no excuse.


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """One batch in 16 bits beside itself in fp32. It prints as a short table that ends with what to do.

    Attributes:
        safe: Whether nothing is non-finite, and the gradients agree with fp32's as well as rounding allows.
        origin: The first module whose output, or else gradient, is not finite. The model itself is "".
        errors: By parameter, the norm of the gradient's error over its norm in fp32.
        underflow: By parameter, the share of the gradient's elements that became zero.
        share: The share of the products' arithmetic that ran in 16 bits.
        keep_fp32: Globs that were tried and mend the run, the policy's own first. Empty if it is safe or none help.
    """

    safe: bool
    origin: str | None
    errors: dict[str, float] = field(repr=False)
    underflow: dict[str, float] = field(repr=False)
    share: float
    keep_fp32: list[str]
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text


class Fault(NamedTuple):
    """Where values first stopped being finite."""

    module: str
    in_output: bool  # Or else in the gradient.
    in_fp32: bool  # Whether fp32 fails there too.
    from_loss: bool = False  # Whether the gradient was not finite before it came to any module.


class Pass(NamedTuple):
    """One forward and backward pass."""

    loss: float
    gradients: Gradients
    share: float
    fault: Fault | None = None
    error: str | None = None  # What it raised.

    @property
    def forward_is_finite(self) -> bool:
        return math.isfinite(self.loss) and not (self.fault and self.fault.in_output)

    @property
    def is_finite(self) -> bool:
        return self.forward_is_finite and all(np.isfinite(gradient).all() for gradient in self.gradients.values())


class Passes(Protocol):
    """One batch of a run. Every pass sees the same random numbers, and changes nothing."""

    def in_fp32(self, jitter: float = 0.0) -> Pass:
        """On the masters, with each element of a matrix moved at random by up to `jitter` times itself."""

    def mixed(self, policy: Policy, scale: float) -> Pass:
        """Under the run's policy, or one that keeps more in fp32."""

    def parts(self, path: str) -> Mapping[str, int]:
        """The paths just below one that are worth keeping in fp32 apart, with their sizes."""


class _Outcome(NamedTuple):
    policy: Policy
    scale: float
    found: Pass
    fault: Fault | None
    comparison: Comparison
    safe: bool


class _Trials:
    """Passes under any policy and scale, each held against the one in fp32."""

    def __init__(self, passes: Passes, precision: str) -> None:
        self._passes, self.fp32 = passes, passes.in_fp32()
        jittered = passes.in_fp32(JITTER["fp32"]) if self.fp32.is_finite else self.fp32
        if self.fp32.is_finite and self._differs(jittered, 1e-4) and self._differs(passes.in_fp32(), 1e-4):
            raise ConfigError(
                "diagnose computes the loss several times, and found that it changes in fp32 too. Fetch the batch "
                "before the call, and draw random numbers from the framework's generators."
            )
        self._reference = Reference(self.fp32.gradients, jittered.gradients)
        self._jitters = [JITTER[precision], -JITTER[precision]]  # A unit near a kink crosses it in one of the two.

    def run(self, policy: Policy, scale: float, settings: LossScale) -> _Outcome:
        """At the scale where a scaler with these `settings` would stop backing off, or else at `scale` itself."""
        found = self._passes.mixed(policy, scale)
        start, fault = scale, found.fault  # The fault is that of the lowest scale which fails.
        if not found.is_finite and found.forward_is_finite and settings.backoff_factor < 1:
            fails, stride = 0, 1
            works = math.ceil(math.log(settings.min_scale / scale, settings.backoff_factor) - 1e-6) + 1
            while fails + 1 < works:  # These count backoffs. Few are the rule, so the strides start short.
                count = min(fails + stride, (fails + works) // 2)
                lower = max(start * settings.backoff_factor**count, settings.min_scale)
                if (tried := self._passes.mixed(policy, lower)).is_finite:
                    works, scale, found = count, lower, tried
                else:
                    fails, stride, fault = count, 2 * stride, tried.fault
        comparison = self._compare(found)
        # A layer is to blame for an overflow if the scale that it forces starves the other gradients.
        starves = scale < start and (self._is_abandoned(scale, settings) or (scale < 1 and comparison.faulty))
        broken = not found.is_finite or bool(starves)
        return _Outcome(policy, scale, found, fault if broken else None, comparison, not (broken or comparison.faulty))

    def _is_abandoned(self, scale: float, settings: LossScale) -> bool:
        """Whether the scaler would take so low a scale for the work of bad batches, and go back up."""
        state, norm = _scaler.start(settings)._replace(scale=scale), self._reference.norm
        after, _ = _scaler.record(settings, state, norm, _scaler.Verdict(True, 1.0, norm))
        return bool(after.credit > settings.hysteresis)

    def _compare(self, found: Pass) -> Comparison:
        if not found.gradients and not found.forward_is_finite:
            return Comparison({}, {}, [])
        comparison = self._reference.compare(found.gradients)
        if not (comparison.faulty and self._jitters and found.is_finite and self.fp32.is_finite):
            return comparison
        jittered = self._passes.in_fp32(self._jitters.pop())
        if jittered.is_finite and not self._differs(jittered, _LOSS_SWAY):
            self._reference.allow(jittered.gradients)
        return self._compare(found)

    def _differs(self, other: Pass, tolerance: float) -> bool:
        return not math.isclose(other.loss, self.fp32.loss, rel_tol=tolerance)


def diagnose(passes: Passes, policy: Policy, scale: float) -> Diagnosis:
    trials, settings = _Trials(passes, policy.dtype), scale_settings(policy)
    live = trials.run(policy, scale, settings)
    mended = rescaled = None
    if not live.safe and trials.fp32.is_finite:
        mended = _mended(passes, trials, live)
        if policy.dtype == "fp16" and live.found.forward_is_finite:
            rescaled = trials.run(policy, LossScale.max_scale, LossScale())
    paragraphs = (
        [f"Diagnosis of {policy.dtype} against fp32: {'safe' if live.safe else 'not safe'}."],
        _sentences(*_findings(live, trials.fp32, scale)),
        _table(live.comparison),
        ["What to do:", *_sentences(*_advice(live, trials.fp32, mended, rescaled))],
    )
    return Diagnosis(
        safe=live.safe,
        origin=live.fault.module if live.fault else None,
        errors=live.comparison.errors,
        underflow=live.comparison.underflow,
        share=live.found.share,
        keep_fp32=list(mended.policy.keep_fp32) if mended else [],
        _text="\n\n".join(filter(None, map("\n".join, paragraphs))),
    )


def _mended(passes: Passes, trials: _Trials, live: _Outcome) -> _Outcome | None:
    best, latest, policy = live, live, live.policy

    def mends(paths: list[str]) -> bool:
        """Each trial goes on from the scale that last worked, which spares it the backoffs."""
        nonlocal best, latest
        latest = trials.run(replace(policy, keep_fp32=(*policy.keep_fp32, *paths)), best.scale, scale_settings(policy))
        best = latest if latest.safe else best
        return latest.safe

    # Following the overflows from one to the next takes far fewer passes than starting from the whole model.
    suspects: list[str] = []
    while (fault := latest.fault) and fault.module and not any(_is_in(fault.module, x) for x in suspects):
        suspects = [*(path for path in suspects if not _is_in(path, fault.module)), fault.module]
        mends(suspects)
    faults = dict.fromkeys(suspects, math.inf) or live.comparison.errors
    return best if search(passes.parts, faults, mends, start=suspects if best.safe else [""]) else None


def _is_in(path: str, module: str) -> bool:
    return f"{path}.".startswith(f"{module}.")


def _findings(live: _Outcome, fp32: Pass, scale: float) -> Iterator[str]:
    found, faulty = live.found, live.comparison.faulty
    if fault := live.fault:
        module = show(fault.module) if fault.module else "the model itself"
        too = "fp32 fails there too." if fault.in_fp32 else "In fp32 it is finite."
        if found.error:
            yield f"The pass fails in {module}, though not in fp32."
        elif fault.from_loss:
            yield f"The gradient that comes from the loss to {module} is not finite. {too}"
        else:
            what = "output" if fault.in_output else "gradient"
            yield f"The first value that is not finite is the {what} of {module}. {too}"
    elif not found.is_finite:
        what = "Gradients are" if found.forward_is_finite else "The loss is"
        yield f"{what} not finite, {'but fp32 is fine' if fp32.is_finite else 'and fp32 fails too'}."
    if found.error:
        yield found.error
        return
    if found.is_finite and faulty:
        yield f"{len(faulty)} of {len(live.comparison.errors)} gradients differ by more than rounding explains."
    yield f"The loss is {found.loss:.5g}, and {fp32.loss:.5g} in fp32. {_share(found)}"
    if live.scale != scale and not live.safe:
        yield f"The loss scale must fall from {scale:g} to {live.scale:g}, at which the gradients were compared."
    elif live.scale != scale:
        yield f"The loss scale of {scale:g} overflows. The scaler will lower it to {live.scale:g}, which was used here."
    elif scale != 1:
        yield f"The loss scale is {scale:g}."
    if fp32.share:
        yield f"The code itself asks for 16 bits, so {fp32.share:.0%} of the fp32 pass's products ran in them too."


def _table(comparison: Comparison) -> list[str]:
    errors, underflow, faulty = comparison.errors, comparison.underflow, set(comparison.faulty)
    worst = sorted(errors, key=lambda name: (name not in faulty, -errors[name]))
    rows = [(plain(name), f"{errors[name]:.2g}", f"{underflow[name]:.1%}") for name in worst[:_SHOWN]]
    more = [f"  ... and {len(worst) - _SHOWN} more"] if worst[_SHOWN:] else []
    return table(("Gradient", "Error", "Underflow"), rows) + more


def _advice(live: _Outcome, fp32: Pass, mended: _Outcome | None, rescaled: _Outcome | None) -> Iterator[str]:
    if live.safe:
        yield "Nothing: no layer needs fp32 on this batch."
    elif not fp32.is_finite:
        yield "fp32 fails too, so no keep_fp32 helps. " + (
            "Look for an infinite derivative, such as that of sqrt at 0."
            if fp32.forward_is_finite
            else "Check the data, the weights and the learning rate."
        )
    elif mended:
        worst = max(mended.comparison.errors.values(), default=0.0)
        yield f"Give the policy this list, with which the largest error was {worst:.2g}. {_share(mended.found)}"
        yield f"keep_fp32={list(mended.policy.keep_fp32)!r}"
    else:
        ways = "Try bf16" if live.policy.dtype == "fp16" else "Try fp16 or fp32"
        yield f"No keep_fp32 list mends it. {ways}, or look at the arithmetic outside the model's layers."
    if rescaled and rescaled.safe:
        scale = f"{rescaled.scale:.9g}"
        yield f"A loss scale of {scale} mends it with no more in fp32: loss_scale=LossScale(init_scale={scale})"


def _share(found: Pass) -> str:
    return f"{math.floor(100 * found.share)}% of the products ran in 16 bits."


def _sentences(*sentences: str) -> list[str]:
    wrapper = textwrap.TextWrapper(110, "  ", "    ", break_long_words=False, break_on_hyphens=False)
    return list(map(wrapper.fill, sentences))


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows) if rows]


def plain(name: str) -> str:
    return name if name.isprintable() else show(name)


def host_generators() -> Callable[[], None]:
    """A function that puts Python's and NumPy's global generators back to where they are now."""
    python, numpy = random.getstate(), np.random.get_state()

    def rewind() -> None:
        random.setstate(python)
        np.random.set_state(numpy)

    return rewind
