"""What generated Triton kernels call, and the kernels that are the same for every rule.

A `mask` of None means a whole, aligned block, which is what lets Triton use 128-bit accesses.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from mpcore import _encodings, _rounding

jit: Callable[[Callable[..., Any]], Any] = triton.jit

_STRIDE, _FP16_TINY = tl.constexpr(_rounding.STRIDE), tl.constexpr(_rounding.FP16_TINY)
_TIE = tl.constexpr(_rounding.TIE)
_FIRST_MIXER, _SECOND_MIXER = map(tl.constexpr, _rounding.MIXERS)
_BLOCK, _KEPT, _SPARE = map(tl.constexpr, (_encodings.BLOCK, _encodings.KEPT, _encodings.SPARE))
_PER_STEP, _PER_ELEMENT = tl.constexpr(_encodings.PER_STEP), tl.constexpr(_encodings.PER_ELEMENT)
_TINY, _INFINITY, _NAN = map(tl.constexpr, (_encodings.TINY, _encodings.INFINITY, _encodings.NAN))


@jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if mask is None:  # noqa: SIM108
        values = tl.load(pointers)
    else:
        values = tl.load(pointers, mask=mask, other=0)
    return values


@jit
def widen_fp32(x: tl.tensor) -> tl.tensor:
    return x


@jit
def narrow_fp32(x: tl.tensor) -> tl.tensor:
    return x


@jit
def widen_fp16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32)


@jit
def narrow_fp16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float16)


# bf16 is converted with integers: Triton's interpreter truncates where a GPU rounds.
@jit
def widen_bf16(bits: tl.tensor) -> tl.tensor:
    return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@jit
def narrow_bf16(x: tl.tensor) -> tl.tensor:
    bits = x.to(tl.uint32, bitcast=True)
    return tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0).to(tl.uint16)


@jit
def reconcile(master: tl.tensor, rounded: tl.tensor, weight: tl.tensor) -> tl.tensor:
    return tl.where(rounded.to(tl.uint32, bitcast=True) == weight.to(tl.uint32, bitcast=True), master, weight)


@jit
def join(remainder: tl.tensor, weight: tl.tensor) -> tl.tensor:
    bits = weight.to(tl.int32) << 16
    joined = (bits + remainder.to(tl.int32)).to(tl.float32, bitcast=True)
    return tl.where((bits << 1 != 0) & (joined == joined), joined, bits.to(tl.float32, bitcast=True))


@jit
def split(remainders: tl.tensor, weights: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    bits = x.to(tl.uint32, bitcast=True)
    tl.store(weights, tl.where(x == x, (bits + 0x8000) >> 16, 0x7FC0).to(tl.uint16), mask=mask)
    tl.store(remainders, bits.to(tl.int16), mask=mask)


@jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _FIRST_MIXER
    x = (x ^ (x >> 15)) * _SECOND_MIXER
    return x ^ (x >> 15)


@jit
def step_key(key: tl.tensor, steps: tl.tensor) -> tl.tensor:
    return _mix((key + steps.to(tl.int64) * _STRIDE).to(tl.uint32))


@jit
def dither_bf16(x: tl.tensor, counters: tl.tensor) -> tl.tensor:
    bits = x.to(tl.uint32, bitcast=True) + (_mix(counters) & 0xFFFF)
    return tl.where(x == x, (bits >> 16 << 16).to(tl.float32, bitcast=True), x)


@jit
def dither_fp16(x: tl.tensor, counters: tl.tensor) -> tl.tensor:
    lift = tl.where(tl.abs(x) < _FP16_TINY, _FP16_TINY, 0.0).to(tl.float32)
    bits = (tl.abs(x) + lift).to(tl.uint32, bitcast=True) + (_mix(counters) & 0x1FFF)
    size = (bits >> 13 << 13).to(tl.float32, bitcast=True) - lift
    sign = x.to(tl.uint32, bitcast=True) >> 31 << 31
    return tl.where(x == x, (size.to(tl.uint32, bitcast=True) | sign).to(tl.float32, bitcast=True), x)


@jit
def phases(first: tl.tensor, step: tl.tensor, elements: tl.tensor) -> tl.tensor:
    return first.to(tl.uint32) + step.to(tl.uint32) * _PER_STEP + elements.to(tl.uint32) * _PER_ELEMENT


@jit
def to_bf16(x: tl.tensor, phase: tl.tensor) -> tl.tensor:
    return tl.where(x == x, (x.to(tl.uint32, bitcast=True) + (phase >> 16)) >> 16, 0x7FC0).to(tl.uint16)


@jit
def encode(
    codes: tl.tensor, tops: tl.tensor, x: tl.tensor, phase: tl.tensor, mask: tl.tensor,
    places: tl.constexpr, width: tl.constexpr,
) -> None:  # fmt: skip
    bits = x.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    is_nan, is_alive, is_first = size > _INFINITY, size >= _TINY, tl.arange(0, width) % _BLOCK == 0
    if places == 256:
        is_nan = is_nan | (bits < 0)
    if mask is not None:
        is_alive, is_first = is_alive & mask, is_first & mask
    level = tl.where(is_alive, (tl.where(is_nan, _NAN, size) + (phase >> (32 - _SPARE)).to(tl.int32)) >> _SPARE, 0)
    top = tl.max(tl.reshape(level, [width // _BLOCK, _BLOCK]), 1, keep_dims=True) >> _KEPT
    top = tl.reshape(tl.broadcast_to(top, [width // _BLOCK, _BLOCK]), [width])
    place = level - ((top + 1) << _KEPT) + places
    if places == 128:  # noqa: SIM108
        code = tl.where(place > 0, place | ((bits >> 24) & 0x80), 0)
    else:
        code = tl.maximum(place, 1)
    tl.store(codes, tl.where(is_alive, code, 0).to(tl.uint8), mask=mask)
    tl.store(tops, top.to(tl.uint8), mask=is_first)


@jit
def decode(codes: tl.tensor, tops: tl.tensor, places: tl.constexpr) -> tl.tensor:
    code = codes.to(tl.int32)
    place = code & (places - 1)
    bits = ((place + ((tops.to(tl.int32) + 1) << _KEPT) - places) << _SPARE) | ((code ^ place) << 24)
    return tl.where(place > 0, bits, 0).to(tl.float32, bitcast=True)


@jit
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """x ** y in float64. Triton has no power of its own that its interpreter can run."""
    x, y = x.to(tl.float64), y.to(tl.float64)
    whole, odd = tl.floor(y) == y, tl.floor(y * 0.5) * 2 != y
    result = tl.exp(y * tl.log(tl.where(whole, tl.abs(x), x)))
    return tl.where(y == 0, 1, tl.where((x < 0) & odd, -result, result))


@jit
def add_partials(partials: tl.tensor, first: tl.tensor, places: tl.tensor, totals: tl.tensor) -> None:
    """Sum one tensor's chunks, for one reduction. The order is fixed, which atomics would not give."""
    tensor, row = tl.program_id(0), tl.program_id(1)
    partials += row * tl.load(first + tl.num_programs(0))
    done, end = tl.load(first + tensor), tl.load(first + tensor + 1)
    lanes = tl.arange(0, 2048)
    total = tl.zeros([2048], tl.float64)
    while done < end:
        total += tl.load(partials + done + lanes, mask=done + lanes < end, other=0)
        done += 2048
    tl.store(totals + row * tl.num_programs(0) + tl.load(places + tensor), tl.sum(total))


@jit
def accumulate(
    grad: tl.tensor, incoming: tl.tensor, kept: tl.tensor, size: tl.tensor,
    is_fp16: tl.constexpr, compact: tl.constexpr, block: tl.constexpr,
) -> None:  # fmt: skip
    """As `Lanes.accumulate`. bf16 comes as int16."""
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    inside = at < size
    old, new, rest = tl.load(grad + at, inside), tl.load(incoming + at, inside), tl.load(kept + at, inside)
    if is_fp16:
        total = reconcile(rest, widen_fp16(narrow_fp16(rest)), widen_fp16(old)) + widen_fp16(new)
        tl.store(grad + at, narrow_fp16(total), inside)
    else:
        if compact:
            total = join(rest.to(tl.int32) + (rest == _TIE).to(tl.int32), old)
        else:
            total = reconcile(rest, widen_bf16(narrow_bf16(rest)), widen_bf16(old))
        total += widen_bf16(new)
        tl.store(grad + at, narrow_bf16(total).to(tl.int16), inside)
    if compact:
        remainder = total.to(tl.int32, bitcast=True) - (narrow_bf16(total).to(tl.int32) << 16)
        tl.store(kept + at, tl.minimum(remainder, _TIE).to(tl.int16), inside)
    else:
        tl.store(kept + at, total, inside)


@jit
def take_total(sums: tl.tensor, last_skip: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The total of `sums`, which are cleared for the next step. If it is not finite, `last_skip` keeps them."""
    lanes, count = tl.arange(0, 1024), count.to(tl.int32)
    partial, done = tl.zeros([1024], tl.float64), count * 0
    while done < count:
        partial += tl.load(sums + done + lanes, mask=done + lanes < count, other=0)
        done += 1024
    total = tl.sum(partial)
    while done > 0:
        done -= 1024
        inside = done + lanes < count
        if total - total != 0:
            tl.store(last_skip + done + lanes, tl.load(sums + done + lanes, mask=inside, other=0), mask=inside)
        tl.debug_barrier()
        tl.store(sums + done + lanes, 0.0, mask=inside)
    return total
