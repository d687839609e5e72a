"""What generated Numba kernels call: raw memory, and the 16-bit floats that Numba lacks."""

import platform
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from mpcore._rounding import FP16_TINY, MIXERS, SPARE_BITS

f32, f64, u16, u32 = np.float32, np.float64, np.uint16, np.uint32
sqrt = np.sqrt

Emit = Callable[..., Any]
Jit = Callable[[Callable[..., Any]], Any]

_inline: Jit = numba.njit(error_model="numpy", forceinline=True)


def kernel(function: Callable[[int], None]) -> Any:
    """`function` as a C function, from the disk cache if it is there."""

    def compiled(*, cache: bool) -> Any:
        return numba.cfunc("void(int64)", cache=cache, error_model="numpy")(function)

    try:
        return compiled(cache=True)
    except Exception:  # Numba does not survive a cache that is damaged, full or read-only.
        try:
            FunctionCache(function).flush()
            return compiled(cache=True)
        except (OSError, RuntimeError):
            return compiled(cache=False)


def _instruction(signature: Any, emit: Emit) -> Any:
    """A function for compiled code, which `emit(builder, *arguments)` writes in LLVM's own terms."""
    typed = signature, lambda context, builder, _, arguments: emit(builder, *arguments)
    by_arity = [lambda _, a: typed, lambda _, a, b: typed, lambda _, a, b, c: typed]
    return intrinsic(by_arity[len(signature.args) - 1])


def _pointer(builder: Any, address: Any, index: Any, kind: Any) -> Any:
    return builder.gep(builder.inttoptr(address, kind.as_pointer()), [index], inbounds=True)


def _loader(value: Any, kind: Any) -> Any:
    return _instruction(value(types.int64, types.int64), lambda b, at, i: b.load(_pointer(b, at, i, kind)))


def _storer(value: Any, kind: Any) -> Any:
    def emit(builder: Any, address: Any, index: Any, x: Any) -> Any:
        builder.store(x, _pointer(builder, address, index, kind))
        return x

    return _instruction(value(types.int64, types.int64, value), emit)


_I16, _I32, _I64, _HALF, _FLOAT = (
    ir.IntType(16),
    ir.IntType(32),
    ir.IntType(64),
    ir.HalfType(),
    ir.FloatType(),
)

load_fp32, store_fp32 = _loader(types.float32, _FLOAT), _storer(types.float32, _FLOAT)
load_int, store_fp64 = _loader(types.int64, _I64), _storer(types.float64, ir.DoubleType())
_load_bits, _store_bits = _loader(types.uint16, _I16), _storer(types.uint16, _I16)
_bits = _instruction(types.uint32(types.float32), lambda b, x: b.bitcast(x, _I32))
_float = _instruction(types.float32(types.uint32), lambda b, x: b.bitcast(x, _FLOAT))

# The next share of chunks that no thread has taken yet.
claim = _instruction(
    types.int64(types.int64),
    lambda b, at: b.atomic_rmw("add", b.inttoptr(at, _I64.as_pointer()), _I64(1), "monotonic"),
)
# Only sums may be reordered, so that they vectorise while the rule's arithmetic stays exact.
accumulate = _instruction(types.float64(types.float64, types.float64), lambda b, x, y: b.fadd(x, y, flags=["reassoc"]))

_widen_bf16 = _instruction(
    types.float32(types.uint16), lambda b, x: b.bitcast(b.shl(b.zext(x, _I32), _I32(16)), _FLOAT)
)


def _emit_narrow_bf16(b: Any, x: Any) -> Any:
    # In LLVM's terms because Numba would widen the integers to 64 bits, and halve the vectors.
    bits = b.bitcast(x, _I32)
    rounded = b.lshr(b.add(b.add(bits, _I32(0x7FFF)), b.and_(b.lshr(bits, _I32(16)), _I32(1))), _I32(16))
    return b.trunc(b.select(b.fcmp_ordered("==", x, x), rounded, _I32(0x7FC0)), _I16)


_narrow_bf16 = _instruction(types.uint16(types.float32), _emit_narrow_bf16)


def _has_fp16_instructions() -> bool:
    features = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
    return "+f16c" in features or platform.machine().lower() in ("arm64", "aarch64")


if _has_fp16_instructions():
    _widen_fp16 = _instruction(types.float32(types.uint16), lambda b, x: b.fpext(b.bitcast(x, _HALF), _FLOAT))
    _narrow_fp16 = _instruction(types.uint16(types.float32), lambda b, x: b.bitcast(b.fptrunc(x, _HALF), _I16))
else:  # LLVM would call run-time functions that Numba does not link.

    @_inline
    def _widen_fp16(bits: Any) -> Any:
        magnitude = bits & 0x7FFF
        if magnitude < 0x0400:
            value = f32(magnitude) * f32(2.0**-24)
        else:
            value = _float(u32((magnitude << 13) + ((224 if magnitude >= 0x7C00 else 112) << 23)))
        return -value if bits & 0x8000 else value

    @_inline
    def _narrow_fp16(x: Any) -> Any:
        sign, magnitude = (_bits(x) >> 16) & 0x8000, _bits(x) & 0x7FFFFFFF
        if magnitude >= 0x47800000:
            return u16(sign | (0x7E00 if magnitude > 0x7F800000 else 0x7C00))
        if magnitude < 0x38800000:  # Adding 0.5 leaves the rounded subnormal in the lowest bits.
            return u16(sign | (_bits(abs(x) + f32(0.5)) - 0x3F000000))
        return u16(sign | ((magnitude - (112 << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13))


def _accessors(widen: Any, narrow: Any) -> tuple[Any, Any, Any]:
    def load(address: int, index: int) -> Any:
        return widen(_load_bits(address, index))

    def store(address: int, index: int, x: Any) -> None:
        _store_bits(address, index, narrow(x))

    def settle(master: Any, address: int, index: int) -> Any:
        weight = widen(_load_bits(address, index))
        return master if _bits(widen(narrow(master))) == _bits(weight) else weight

    return _inline(load), _inline(store), _inline(settle)


load_fp16, store_fp16, settle_fp16 = _accessors(_widen_fp16, _narrow_fp16)
load_bf16, store_bf16, settle_bf16 = _accessors(_widen_bf16, _narrow_bf16)


def _emit_join(b: Any, weight: Any, remainder: Any) -> Any:
    bits = b.shl(b.zext(weight, _I32), _I32(16))
    zero = b.icmp_unsigned("==", b.shl(bits, _I32(1)), _I32(0))
    return b.bitcast(b.select(zero, bits, b.add(bits, b.sext(remainder, _I32))), _FLOAT)


def _emit_split_weight(b: Any, x: Any) -> Any:
    rounded = b.lshr(b.add(b.bitcast(x, _I32), _I32(0x8000)), _I32(16))
    return b.trunc(b.select(b.fcmp_ordered("==", x, x), rounded, _I32(0x7FC0)), _I16)


_join = _instruction(types.float32(types.uint16, types.uint16), _emit_join)
_split_weight = _instruction(types.uint16(types.float32), _emit_split_weight)
_split_remainder = _instruction(types.uint16(types.float32), lambda b, x: b.trunc(b.bitcast(x, _I32), _I16))


@_inline
def join(remainders: int, weights: int, index: int) -> Any:
    return _join(_load_bits(weights, index), _load_bits(remainders, index))


@_inline
def split(remainders: int, weights: int, index: int, x: Any) -> None:
    _store_bits(weights, index, _split_weight(x))
    _store_bits(remainders, index, _split_remainder(x))


def _truncator(dtype: str) -> Any:
    """Adds the noise of a counter to the bits that `dtype` lacks, and then clears them."""
    spare = (1 << SPARE_BITS[dtype]) - 1

    def emit(b: Any, x: Any, counter: Any) -> Any:
        noise = b.trunc(counter, _I32)
        for shift, mixer in zip((16, 15, 15), (*MIXERS, 1), strict=True):
            noise = b.mul(b.xor(noise, b.lshr(noise, _I32(shift))), _I32(mixer))
        bits = b.and_(b.add(b.bitcast(x, _I32), b.and_(noise, _I32(spare))), _I32(~spare))
        return b.select(b.fcmp_ordered("==", x, x), b.bitcast(bits, _FLOAT), x)

    return _instruction(types.float32(types.float32, types.int64), emit)


dither_bf16, _truncate_fp16 = _truncator("bf16"), _truncator("fp16")


@_inline
def dither_fp16(x: Any, counter: int) -> Any:
    lift = f32(FP16_TINY) if abs(x) < f32(FP16_TINY) else f32(0)
    return np.copysign(_truncate_fp16(abs(x) + lift, counter) - lift, x)
