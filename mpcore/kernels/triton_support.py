"""What generated Triton kernels call, and the one kernel that is the same for every rule.

A `mask` of None means a whole, aligned block, which is what lets Triton use 128-bit accesses.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

jit: Callable[[Callable[..., Any]], Any] = triton.jit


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
def settle(master: tl.tensor, rounded: tl.tensor, weight: tl.tensor) -> tl.tensor:
    return tl.where(rounded.to(tl.uint32, bitcast=True) == weight.to(tl.uint32, bitcast=True), master, weight)


@jit
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """x ** y in float64. Triton has no power of its own that its interpreter can run."""
    x, y = x.to(tl.float64), y.to(tl.float64)
    whole, odd = tl.floor(y) == y, tl.floor(y * 0.5) * 2 != y
    result = tl.exp(y * tl.log(tl.where(whole, tl.abs(x), x)))
    return tl.where(y == 0, 1, tl.where((x < 0) & odd, -result, result))


@jit
def add_partials(partials: tl.tensor, first: tl.tensor, totals: tl.tensor) -> None:
    """Sum one tensor's chunks, for one reduction. The order is fixed, which atomics would not give."""
    tensor, row = tl.program_id(0), tl.program_id(1)
    partials += row * tl.load(first + tl.num_programs(0))
    done, end = tl.load(first + tensor), tl.load(first + tensor + 1)
    lanes = tl.arange(0, 256)
    total = tl.zeros([256], tl.float64)
    while done < end:
        total += tl.load(partials + done + lanes, mask=done + lanes < end, other=0)
        done += 256
    tl.store(totals + row * tl.num_programs(0) + tensor, tl.sum(total))
