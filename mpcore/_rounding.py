"""The bits of the two smaller masters, which every path must reproduce.

The functions take fp32 and int32 arrays of `xp`: NumPy, `jax.numpy` or torch. A weight that they return is an fp32
array whose values the 16-bit dtype holds exactly.
"""

import zlib
from typing import Any

SEED = 0x6D70636F  # Fixed, so that replicas and resumed runs agree without being told.
STRIDE = 0x61C88647  # Odd, so that the counters of 2**32 steps all differ.
MIXERS = (0x21F0AAAD, 0x735A2D97)  # Of Chris Wellons' hash prospector (public domain), with shifts 16, 15 and 15.
SPARE_BITS = {"bf16": 16, "fp16": 13}  # Those of an fp32 significand that the dtype lacks.
FP16_TINY = 2.0**-14
# A sum that is rounded to the nearest even bf16 leaves a remainder from -0x8000 to 0x8000, one more than fit 16 bits.
# Ties are common in sums of bf16 values and the lowest bit is not, so this one stands for 0x8000.
TIE = 0x7FFF


def split_weight(master: Any, xp: Any) -> Any:
    """`master` rounded to bf16, with ties away from zero: then what remains always fits 16 signed bits."""
    return xp.where(master == master, ((master.view(xp.int32) + 0x8000) & -0x10000).view(xp.float32), master)


def split_remainder(master: Any, xp: Any) -> Any:
    """What `split_weight` drops, in units of the master's last bit. It fits an int16."""
    return (master.view(xp.int32) << 16) >> 16


def join(weight: Any, remainder: Any, xp: Any) -> Any:
    """The master again. An old remainder must neither move a weight that was set to zero, nor make an infinity NaN."""
    bits = weight.view(xp.int32)
    joined = bits + remainder
    return xp.where((bits << 1 == 0) | xp.isnan(joined.view(xp.float32)), bits, joined).view(xp.float32)


def name_key(name: str) -> int:
    """A parameter's part of the counter. It is not negative, and fits an int32."""
    return zlib.crc32(name.encode(errors="replace"), SEED) >> 1


def step_key(key: Any, step: Any) -> Any:
    """From a `name_key` and the run's count of applied steps, this one included, as int32 arrays."""
    return _mix(key + step * STRIDE)


def dither(value: Any, key: Any, elements: Any, dtype: str, xp: Any) -> Any:
    """`value` rounded to one of its two neighbours in `dtype`, the nearer one being more likely in proportion.

    `key` is a `step_key`, and `elements` has each element's position in its tensor.
    """
    spare = (1 << SPARE_BITS[dtype]) - 1
    noise = _mix(key + elements) & spare

    def truncated(x: Any) -> Any:
        return ((x.view(xp.int32) + noise) & ~spare).view(xp.float32)

    result = truncated(value)
    if dtype == "fp16":  # Its subnormals are spaced as its lowest normal numbers are, so they are rounded as those.
        size = truncated(abs(value) + FP16_TINY) - FP16_TINY
        result = xp.where(abs(value) < FP16_TINY, xp.copysign(size, value), result)
    return xp.where(value == value, result, value)


def _mix(x: Any) -> Any:
    # The masks make the shifts unsigned, since torch has no arithmetic on uint32.
    x = (x ^ ((x >> 16) & 0xFFFF)) * MIXERS[0]
    x = (x ^ ((x >> 15) & 0x1FFFF)) * MIXERS[1]
    return x ^ ((x >> 15) & 0x1FFFF)
