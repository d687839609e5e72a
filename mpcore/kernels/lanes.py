"""The operations of a CPU kernel on several elements at once, written as LLVM's vector instructions.

LLVM's own vectoriser takes one register at a time, and half of one beside a float64 sum. A rule is a long chain of
dependent operations, so the core would then wait on that chain, and not on memory.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from mpcore._encodings import BLOCK, INFINITY, KEPT, NAN, PER_ELEMENT, PER_STEP, SPARE, TINY, wrapped
from mpcore._rounding import FP16_TINY, MIXERS, SPARE_BITS, TIE

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
HALF, FLOAT, DOUBLE = ir.HalfType(), ir.FloatType(), ir.DoubleType()
_BYTES = {I8: 1, I16: 2, FLOAT: 4}


class Lanes:
    """The `width` elements from `index` on. Pointers are int64 addresses, and the values fp32 vectors.

    Without `has_fp16`, the processor cannot convert fp16, and LLVM would call functions that Numba does not link.
    With a `count`, only so many of the elements exist.
    """

    def __init__(self, builder: Any, width: int, index: Any, *, has_fp16: bool, count: Any = None) -> None:
        self.b, self._width, self._index, self._has_fp16 = builder, width, index, has_fp16
        self._count = count

    def vector(self, kind: Any) -> Any:
        return ir.VectorType(kind, self._width)

    def constant(self, value: float) -> Any:
        return ir.Constant(self.vector(I32 if isinstance(value, int) else FLOAT), [value] * self._width)

    def spread(self, scalar: Any) -> Any:
        first = self.b.insert_element(ir.Constant(self.vector(scalar.type), ir.Undefined), scalar, I32(0))
        return self.b.shuffle_vector(first, first, self.constant(0))

    def call(self, name: str, *values: Any) -> Any:
        kind = values[0].type
        name = f"llvm.{name}.v{self._width}{kind.element.intrinsic_name}"
        signature = ir.FunctionType(kind, [kind] * len(values))
        return self.b.call(cgutils.get_or_insert_function(self.b.module, signature, name), values)

    def double(self, x: Any) -> Any:
        return self.b.fpext(x, self.vector(DOUBLE))

    def power(self, x: Any, y: Any) -> Any:
        return self.b.fptrunc(self.call("pow", self.double(x), self.double(y)), x.type)

    def test(self, relation: str, x: Any, y: Any) -> Any:
        compare = self.b.fcmp_unordered if relation == "!=" else self.b.fcmp_ordered
        return self.b.select(compare(relation, x, y), self.constant(1.0), self.constant(0.0))

    def where(self, condition: Any, x: Any, y: Any) -> Any:
        return self.b.select(self.b.fcmp_unordered("!=", condition, self.constant(0.0)), x, y)

    def sum_abs(self, total: Any, x: Any) -> Any:
        return self.b.fadd(total, self.double(self.call("fabs", x)))

    def sum_squares(self, total: Any, x: Any) -> Any:
        """The square of an fp32 value is exact in float64, so fusing it with the sum changes nothing."""
        return self.call("fmuladd", self.double(x), self.double(x), total)

    def load(self, pointer: Any, dtype: str) -> Any:
        return self._load(pointer, FLOAT) if dtype == "fp32" else self._widen(self._load(pointer, I16), dtype)

    def store(self, pointer: Any, x: Any, dtype: str) -> None:
        self._store(pointer, x if dtype == "fp32" else self._narrow(x, dtype))

    def reconcile(self, master: Any, pointer: Any, dtype: str) -> Any:
        weight = self.load(pointer, dtype)
        if dtype == "bf16":
            rounded = self._int("and_", self._nearest_bf16(master), -0x10000)
        else:
            rounded = self._bits(self._widen(self._narrow(master, dtype), dtype))
        return self.b.select(self.b.icmp_unsigned("==", rounded, self._bits(weight)), master, weight)

    def join(self, remainders: Any, weights: Any) -> Any:
        return self._joined(self.b.sext(self._load(remainders, I16), self.vector(I32)), weights)

    def accumulate(self, grad: Any, kept: Any, incoming: Any, dtype: str, *, compact: bool) -> None:
        """Add to a sum that is rounded in `grad`. `kept` has all of it, or if it is `compact` its remainder."""
        b, tie = self.b, self.constant(TIE)
        if compact:
            rest = b.sext(self._load(kept, I16), tie.type)
            total = self._joined(b.add(rest, b.zext(b.icmp_signed("==", rest, tie), tie.type)), grad)
        else:
            total = self.reconcile(self.load(kept, "fp32"), grad, dtype)
        total = b.fadd(total, self.load(incoming, dtype))
        self.store(grad, total, dtype)
        if compact:
            rest = b.sub(self._bits(total), self._int("and_", self._nearest_bf16(total), -0x10000))
            total = b.trunc(self._below(rest, TIE, rest, tie), self.vector(I16))
        self._store(kept, total)

    def _joined(self, remainder: Any, weights: Any) -> Any:
        b, bits = self.b, self._bits(self.load(weights, "bf16"))
        weight, joined = self._floats(bits), self._floats(b.add(bits, remainder))
        zero = b.icmp_unsigned("==", self._int("shl", bits, 1), self.constant(0))
        return b.select(b.or_(zero, b.fcmp_unordered("!=", joined, joined)), weight, joined)

    def split(self, remainders: Any, weights: Any, x: Any) -> None:
        self._store(weights, self._top(self._unless_nan(x, self._int("add", self._bits(x), 0x8000))))
        self._store(remainders, self.b.trunc(self._bits(x), self.vector(I16)))

    def dither(self, x: Any, counter: Any, dtype: str) -> Any:
        """`x`, rounded stochastically to a value that `dtype` holds."""
        b, spare = self.b, (1 << SPARE_BITS[dtype]) - 1
        first = self.spread(b.trunc(b.add(counter, self._index), I32))
        noise = b.add(first, ir.Constant(first.type, list(range(self._width))))
        for shift, mixer in zip((16, 15, 15), (*MIXERS, 1), strict=True):
            noise = self._int("mul", b.xor(noise, self._int("lshr", noise, shift)), mixer)
        noise = self._int("and_", noise, spare)
        if dtype == "bf16":
            return self._floats(self._int("and_", self._unless_nan(x, b.add(self._bits(x), noise)), ~spare))
        size, tiny = self.call("fabs", x), self.constant(FP16_TINY)
        lift = b.select(b.fcmp_ordered("<", size, tiny), tiny, self.constant(0.0))
        bits = self._int("and_", self._unless_nan(x, b.add(self._bits(b.fadd(size, lift)), noise)), ~spare)
        return self.call("copysign", b.fsub(self._floats(bits), lift), x)

    def phases(self, first: Any, step: Any, slot: int) -> Any:
        b, lanes = self.b, [wrapped(slot + lane * PER_ELEMENT) for lane in range(self._width)]
        steps = b.mul(b.fptosi(b.extract_element(step, I32(0)), I64), I64(PER_STEP))
        start = b.add(b.add(first, steps), b.mul(self._index, I64(PER_ELEMENT)))
        return b.add(self.spread(b.trunc(start, I32)), ir.Constant(self.vector(I32), lanes))

    def to_bf16(self, pointer: Any, x: Any, phases: Any) -> None:
        self._store(pointer, self._top(self._unless_nan(x, self.b.add(self._bits(x), self._int("lshr", phases, 16)))))

    # A level, an exponent with its kept bits, fits 16 bits. So twice as many fit a register.
    def encode(self, codes: Any, tops: Any, x: Any, phases: Any, places: int) -> None:
        b, bits, short = self.b, self._bits(x), self._short
        size = self._int("and_", bits, 0x7FFFFFFF)
        if places == 128:
            sound = self._below(size, INFINITY + 1, size, self.constant(NAN))
        else:
            sound = b.select(b.icmp_unsigned("<=", bits, self.constant(INFINITY)), bits, self.constant(NAN))
        level = self._int("lshr", b.add(sound, self._int("lshr", phases, 32 - SPARE)), SPARE)
        level = b.trunc(self._below(size, TINY, self.constant(0), level), self.vector(I16))
        if self._count is not None:
            lanes = ir.Constant(level.type, list(range(self._width)))
            level = b.select(b.icmp_signed("<", lanes, self.spread(b.trunc(self._count, I16))), level, short(0))
        largest = f"llvm.vector.reduce.umax.v{self._width}i16"
        largest = cgutils.get_or_insert_function(b.module, ir.FunctionType(I16, [level.type]), largest)
        top = b.lshr(b.call(largest, [level]), I16(KEPT))
        b.store(b.trunc(top, I8), self._top_at(tops))
        place = b.sub(level, self._floor(top, places))
        is_inside = b.icmp_signed(">", place, short(0))
        if places == 128:
            code = b.select(is_inside, b.or_(place, b.and_(b.lshr(self._top(bits), short(8)), short(0x80))), short(0))
        else:
            code = b.select(is_inside, place, short(1))
        self._store(codes, b.trunc(b.select(b.icmp_signed("==", level, short(0)), short(0), code), self.vector(I8)))

    def decode(self, codes: Any, tops: Any, places: int) -> Any:
        b, short = self.b, self._short
        code = b.zext(self._load(codes, I8), self.vector(I16))
        place = b.and_(code, short(places - 1))
        bits = b.shl(b.add(place, self._floor(b.zext(b.load(self._top_at(tops)), I16), places)), short(SPARE - 16))
        bits = b.or_(bits, b.shl(b.xor(code, place), short(8)))
        return self._widen(b.select(b.icmp_signed("==", place, short(0)), short(0), bits), "bf16")

    def _floor(self, top: Any, places: int) -> Any:
        return self.spread(self.b.add(self.b.shl(top, I16(KEPT)), I16((1 << KEPT) - places)))

    def _top_at(self, tops: Any) -> Any:
        return self.b.inttoptr(self.b.add(tops, self.b.udiv(self._index, I64(BLOCK))), I8.as_pointer())

    def _short(self, value: int) -> Any:
        return ir.Constant(self.vector(I16), [value] * self._width)

    def _at(self, pointer: Any, kind: Any) -> Any:
        address = self.b.add(pointer, self.b.mul(self._index, I64(_BYTES[kind])))
        return self.b.inttoptr(address, self.vector(kind).as_pointer())

    def _load(self, pointer: Any, kind: Any) -> Any:
        address = self._at(pointer, kind)
        if self._count is not None:
            address, source = cgutils.alloca_once(self.b, self.vector(kind), zfill=True), address
            cgutils.raw_memcpy(self.b, address, source, self._count, _BYTES[kind])
        return self.b.load(address, align=_BYTES[kind])

    def _store(self, pointer: Any, x: Any) -> None:
        address, size = self._at(pointer, x.type.element), _BYTES[x.type.element]
        if self._count is None:
            self.b.store(x, address, align=size)
        else:
            cgutils.raw_memcpy(self.b, address, cgutils.alloca_once_value(self.b, x), self._count, size)

    def _int(self, operation: str, bits: Any, number: int) -> Any:
        return getattr(self.b, operation)(bits, self.constant(number))

    def _below(self, bits: Any, limit: int, yes: Any, no: Any) -> Any:
        return self.b.select(self.b.icmp_signed("<", bits, self.constant(limit)), yes, no)

    def _bits(self, x: Any) -> Any:
        return self.b.bitcast(x, self.vector(I32))

    def _floats(self, bits: Any) -> Any:
        return self.b.bitcast(bits, self.vector(FLOAT))

    def _top(self, bits: Any) -> Any:
        return self.b.trunc(self._int("lshr", bits, 16), self.vector(I16))

    def _unless_nan(self, x: Any, bits: Any) -> Any:
        """Rounding by addition could carry a NaN's bits over into a number."""
        return self.b.select(self.b.fcmp_ordered("==", x, x), bits, self.constant(0x7FC00000))

    def _nearest_bf16(self, x: Any) -> Any:
        odd = self._int("and_", self._int("lshr", self._bits(x), 16), 1)
        return self._unless_nan(x, self.b.add(self._int("add", self._bits(x), 0x7FFF), odd))

    def _widen(self, short: Any, dtype: str) -> Any:
        b, bits = self.b, self.b.zext(short, self.vector(I32))
        if dtype == "bf16":
            return self._floats(self._int("shl", bits, 16))
        if self._has_fp16:
            return b.fpext(b.bitcast(short, self.vector(HALF)), self.vector(FLOAT))
        size, sign = self._int("and_", bits, 0x7FFF), self._int("shl", self._int("lshr", bits, 15), 31)
        subnormal = b.fmul(b.sitofp(size, self.vector(FLOAT)), self.constant(2.0**-24))
        bias = self._below(size, 0x7C00, self.constant(112 << 23), self.constant(224 << 23))
        wide = self._below(size, 0x0400, self._bits(subnormal), b.add(self._int("shl", size, 13), bias))
        return self._floats(b.or_(wide, sign))

    def _narrow(self, x: Any, dtype: str) -> Any:
        b = self.b
        if dtype == "bf16":
            return self._top(self._nearest_bf16(x))
        if self._has_fp16:
            return b.bitcast(b.fptrunc(x, self.vector(HALF)), self.vector(I16))
        size = self._int("and_", self._bits(x), 0x7FFFFFFF)
        sign = self._int("shl", self._int("lshr", self._bits(x), 31), 15)
        # Adding 0.5 leaves the rounded subnormal in the lowest bits.
        subnormal = self._int("sub", self._bits(b.fadd(self._floats(size), self.constant(0.5))), 0x3F000000)
        odd = self._int("and_", self._int("lshr", size, 13), 1)
        normal = self._int("lshr", b.add(self._int("add", size, 0xFFF - (112 << 23)), odd), 13)
        beyond = self._below(size, 0x7F800001, self.constant(0x7C00), self.constant(0x7E00))
        short = self._below(size, 0x38800000, subnormal, self._below(size, 0x47800000, normal, beyond))
        return b.trunc(b.or_(short, sign), self.vector(I16))
