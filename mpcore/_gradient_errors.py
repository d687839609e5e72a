"""How far gradients are from fp32's, and whether rounding alone explains that."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mpcore._dtypes import Array

Gradients = Mapping[str, Array]  # Flat and unscaled. One that is missing is zero.

# How far weights are moved, as a share of themselves, to see what a pass's roundings may do to the gradients.
JITTER = {"fp32": 2.0**-22, "fp16": 2.0**-10, "bf16": 2.0**-7}

# One unit on the other side of a ReLU's kink costs a small model this error. A deep one amplifies any rounding, and
# so may add a multiple of what jitter does to it.
_ALLOWED, _TIMES_JITTER = 0.25, 2.0
# Terms that cancel, as a key bias's do, leave a gradient that is tiny beside the whole, and that fp32's jitter moves.
# From the first share on, 16 bits drown it in noise. From the second on, it is noise in fp32 too.
_TINY, _DROWNED, _NOISE = 1e-2, 1e-5, 3e-3
# A few numbers may all be near zero by chance. Their error counts from this share of the whole gradient.
_FEW, _NEGLIGIBLE = 32, 0.02
_ZERO = np.zeros(1, np.float32)


class Comparison(NamedTuple):
    errors: dict[str, float]
    underflow: dict[str, float]
    faulty: list[str]  # The parameters whose error rounding does not explain.


class Reference:
    """The gradients in fp32, by which others are judged."""

    def __init__(self, gradients: Gradients, jittered: Gradients) -> None:
        """`jittered` are those of weights with fp32's `JITTER`."""
        self._gradients = gradients
        self._norms = {name: _norm(gradient) for name, gradient in gradients.items()}
        self.norm = math.hypot(*filter(math.isfinite, self._norms.values()))
        self._noise, self._sway = self._distances(jittered), dict[str, float]()

    def allow(self, jittered: Gradients) -> None:
        """Put errors of this size down to rounding. The weights had the `JITTER` of the run's precision."""
        for name, distance in self._distances(jittered).items():
            self._sway[name] = max(distance, self._sway.get(name, 0.0))

    def compare(self, found: Gradients) -> Comparison:
        result = Comparison({}, {}, [])
        for name, distance in self._distances(found).items():
            expected, gradient = self._gradients.get(name, _ZERO), found.get(name, _ZERO)
            if self._cancels(name, gradient):
                size, lost = self.norm or 1.0, 0.0
            else:
                size, lost = self._norms[name], float(np.mean((gradient == 0) & (expected != 0)))
            result.errors[name], result.underflow[name] = distance / size if distance < math.inf else math.inf, lost
            allowed = _ALLOWED * size + _TIMES_JITTER * self._sway.get(name, 0.0)
            if expected.size < _FEW:
                allowed = max(allowed, _NEGLIGIBLE * self.norm)
            if distance == math.inf or distance > (_ALLOWED * size if lost > 0.5 else allowed):
                result.faulty.append(name)
        return result

    def _cancels(self, name: str, found: Array) -> bool:
        """Noise adds to a gradient, and underflow takes from it."""
        norm, noise = self._norms.get(name, 0.0), self._noise.get(name, 0.0)
        if norm > _TINY * self.norm or noise < _DROWNED * norm:
            return False
        return noise >= _NOISE * norm or _norm(found) > 0.8 * norm

    def _distances(self, found: Gradients) -> dict[str, float]:
        with np.errstate(all="ignore"):
            names = {**self._gradients, **found}
            return {name: _norm(self._gradients.get(name, _ZERO) - found.get(name, _ZERO)) for name in names}


def _norm(values: Array) -> float:
    """Infinite for a NaN too. The squares are summed in float64, where none overflows or vanishes."""
    total = float(np.einsum("i,i", values, values, dtype=np.float64))
    return math.sqrt(total) if math.isfinite(total) else math.inf
