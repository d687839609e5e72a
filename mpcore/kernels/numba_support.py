"""What generated Numba kernels call: raw memory, and the loop over one chunk."""

import hashlib
import platform
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from mpcore._encodings import BLOCK
from mpcore.kernels.lanes import DOUBLE, FLOAT, I32, I64, Lanes

WIDTH = 16  # Elements at a time. It is the same on every processor, and so is the order of the sums.


def kernel(function: Callable[[int], None]) -> Any:
    """`function` as a C function, from the disk cache if it is there."""

    def compiled(*, cache: bool) -> Any:
        return numba.cfunc("void(int64)", cache=cache, error_model="numpy")(function)

    # Numba runs whatever is in its cache, and damage there can end the process. So we keep a checksum beside it.
    try:
        folder, stem = Path(FunctionCache(function).cache_path), f"{function.__module__}.{function.__name__}"
        seal, pattern = folder / f"{stem}.sha256", f"{stem}-*.nb[ic]"
        sealed = seal.read_bytes() if seal.exists() else None
        for file in folder.glob(pattern) if sealed != _digest(folder, pattern) else ():
            file.unlink(missing_ok=True)
        result = compiled(cache=True)
        if sealed != (digest := _digest(folder, pattern)):
            seal.write_bytes(digest)
    except (OSError, RuntimeError):  # The cache is full or read-only.
        return compiled(cache=False)
    return result


def _digest(folder: Path, pattern: str) -> bytes:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(folder.glob(pattern)))).digest()


def _loader(value: Any, kind: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, index = arguments
        return builder.load(builder.gep(builder.inttoptr(address, kind.as_pointer()), [index], inbounds=True))

    return intrinsic(lambda _, address, index: (value(types.int64, types.int64), emit))


load_fp32, load_int = _loader(types.float32, FLOAT), _loader(types.int64, I64)


def _emit_claim(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.atomic_rmw("add", builder.inttoptr(arguments[0], I64.as_pointer()), I64(1), "monotonic")


# The next share of chunks that no thread has taken yet.
claim = intrinsic(lambda _, cursor: (types.int64(types.int64), _emit_claim))


def _has_fp16_instructions() -> bool:
    features = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
    return "+f16c" in features or platform.machine().lower() in ("arm64", "aarch64")


def loop(body: Callable[..., list[Any]]) -> Any:
    """Make `function(length, integers, scalars, sums)` of `body(lanes, *integers, *scalars, *totals)`.

    The body returns the totals anew. In the end they go to the addresses in `sums`.
    """

    def emit(builder: Any, length: Any, integers: Any, scalars: Any, sums: Any) -> None:
        whole = builder.and_(length, I64(-WIDTH))
        parts: list[list[Any]] = [[] for _ in sums]
        for width, start, stop in ((WIDTH, I64(0), whole), (1, whole, length)):
            zeros = ir.Constant(ir.VectorType(DOUBLE, width), None)
            totals = [cgutils.alloca_once_value(builder, zeros) for _ in sums]
            with cgutils.for_range_slice(builder, start, stop, I64(width)) as (index, _):
                lanes = Lanes(builder, width, index, has_fp16=_has_fp16_instructions())
                new = body(lanes, *integers, *map(lanes.spread, scalars), *map(builder.load, totals))
                for value, total in zip(new, totals, strict=True):
                    builder.store(value, total)
            for part, total in zip(parts, totals, strict=True):
                part += [builder.extract_element(builder.load(total), I32(lane)) for lane in range(width)]
        for part, address in zip(parts, sums, strict=True):
            builder.store(reduce(builder.fadd, part), builder.inttoptr(address, DOUBLE.as_pointer()))

    return _function(emit)


def loop_by_blocks(body: Callable[..., list[Any]]) -> Any:
    """The same for a body that encodes 8-bit slots, and so needs a whole block at a time. It has no sums."""

    def emit(builder: Any, length: Any, integers: Any, scalars: Any, sums: Any) -> None:
        whole = builder.and_(length, I64(-BLOCK))
        for start, stop, count in ((I64(0), whole, None), (whole, length, builder.sub(length, whole))):
            with cgutils.for_range_slice(builder, start, stop, I64(BLOCK)) as (index, _):
                lanes = Lanes(builder, BLOCK, index, has_fp16=_has_fp16_instructions(), count=count)
                body(lanes, *integers, *map(lanes.spread, scalars))

    return _function(emit)


def _function(emit: Callable[..., None]) -> Any:
    def unpacked(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        length, *tuples = arguments
        pairs = zip(tuples, signature.args[1:], strict=True)
        emit(builder, length, *(cgutils.unpack_tuple(builder, values, len(kind)) for values, kind in pairs))

    return intrinsic(lambda _, length, integers, scalars, sums: (types.none(length, integers, scalars, sums), unpacked))
