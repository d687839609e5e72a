"""The bits of 16-bit and 8-bit optimizer slots, which every path must reproduce.

An 8-bit value has 3 mantissa bits. Its block of 32 neighbours shares one byte, the top: their largest exponent. Its
code is its place in the window below that top, which spans 16 octaves for a signed slot and 32 for an unsigned one.

Rounding to the nearest value would undo the small decay of each step, so values are dithered. The dither is a phase
that turns by the golden ratio each step, and so covers its range more evenly than random numbers would.

The functions take fp32 and int32 arrays of `xp`: NumPy or `jax.numpy`. All that they do is exact on any device.
"""

from typing import Any

SLOTS = ("fp32", "bf16", "8bit")  # A policy's choices. A slot's encoding is one of the first two, or of these:
WINDOWS = {"signed": 128, "unsigned": 256}  # Each with its number of places.
LARGEST_FP32 = 4096  # Tensors of up to so many elements hold few bytes, and keep fp32 slots.

BLOCK, KEPT = 32, 3
SPARE = 23 - KEPT
# Fractions of 2**32, from the golden ratio, the root of 2 and the root of 5.
PER_STEP, PER_ELEMENT, PER_SLOT = 0x61C88647, 0x6A09E667, 0x3C6EF372
HALF_TURN = -(2**31)  # The phase that rounds to the nearest value, for state that is loaded.
TINY, INFINITY, NAN = 0x00800000, 0x7F800000, 0x7FC00000


def wrapped(number: int) -> int:
    """As an int32."""
    return (number + 2**31) % 2**32 - 2**31


def first_phase(key: int, offset: int = 0) -> int:
    """From a parameter's `name_key`, and for a shard the place of its first element in the whole."""
    return wrapped(key + offset * PER_ELEMENT)


def slot_phase(slot: int) -> int:
    """What the slot at that position in its trace adds."""
    return wrapped(slot * PER_SLOT)


def phases(first: int, slot: int, step: Any, elements: Any) -> Any:
    """`step` is the parameter's own count, this step included, and `elements` has each one's position."""
    return elements * PER_ELEMENT + step * PER_STEP + wrapped(first + slot_phase(slot))


def to_bf16(x: Any, phase: Any, xp: Any) -> Any:
    """fp32 values that bf16 holds exactly."""
    bits = x.view(xp.int32)  # If `x` itself met the phase, XLA would store it.
    return xp.where(x == x, (bits + ((phase >> 16) & 0xFFFF)) & -0x10000, bits).view(xp.float32)


def encode(blocks: Any, phase: Any, window: str, xp: Any) -> tuple[Any, Any]:
    """The uint8 codes and tops of values whose last axis is a block. Pad a short block with zeros."""
    return in_window(levels(blocks, phase, window, xp), window, xp)


def levels(x: Any, phase: Any, window: str, xp: Any) -> Any:
    """The first half of `encode`: each value's rounded exponent and mantissa, and then its sign, as a uint16."""
    bits = x.view(xp.int32)
    size = bits & 0x7FFFFFFF
    is_nan = (size > INFINITY) | ((bits < 0) & (window == "unsigned"))  # A slot of the wrong kind fails loudly.
    noise = (phase >> (32 - SPARE)) & ((1 << SPARE) - 1)
    level = (xp.where(is_nan, NAN, size) + noise) >> SPARE << 1 | (bits >> 31) & 1
    return xp.where(size >= TINY, level, 0).astype(xp.uint16)  # Some devices flush subnormal numbers, so all must.


def in_window(blocks: Any, window: str, xp: Any) -> tuple[Any, Any]:
    """The second half: the codes and tops of `levels` whose last axis is a block."""
    blocks = blocks.astype(xp.int32)
    tops = blocks.max(-1) >> (KEPT + 1)
    # XLA may work a value out twice, for the top and for its code, with other last bits. That code must not overflow.
    place = xp.minimum((blocks >> 1) - _floor(tops, window), WINDOWS[window] - 1)
    # Below the window a numerator becomes zero, and a denominator its lowest place. Neither makes a step larger.
    codes = xp.where(place > 0, place | (blocks & 1) << 7, 0) if window == "signed" else xp.maximum(place, 1)
    return xp.where(blocks > 0, codes, 0).astype(xp.uint8), tops.astype(xp.uint8)


def decode(codes: Any, tops: Any, window: str, xp: Any) -> Any:
    """fp32 values that bf16 holds exactly. Encoding them in the same blocks gives the same bytes, at any phase."""
    codes = codes.astype(xp.int32)
    place, sign = (codes & 0x7F, codes >> 7 << 31) if window == "signed" else (codes, 0)
    bits = (place + _floor(tops.astype(xp.int32), window)) << SPARE | sign
    return xp.where(place > 0, bits, 0).astype(xp.int32).view(xp.float32)


def _floor(tops: Any, window: str) -> Any:
    """The level of place 0, such that the last place ends the top's octave."""
    return ((tops[..., None] + 1) << KEPT) - WINDOWS[window]
