"""Prints passes as CUDA C for NVRTC. A block takes one chunk, so a launch covers all the tensors at once.

The kernels include no header, which NVRTC could not find, and use no barrier or atomic: each thread leaves a sum of
its own. So they give the same result in any order, and a host compiler can run the same text.
"""

from mpcore._rounding import FP16_TINY, MIXERS, SPARE_BITS
from mpcore.kernels.plan import MEASURE, Pass, Variant, columns, indent, passes, sweep_lines

THREADS = 256
CHUNK = 64 * THREADS
OPTIONS = ("--fmad=false",)  # Contraction would part the kernels from the reference.

# Of every kernel, in the types that `mx.rtc` knows. The tables are row-major.
SIGNATURE = (
    "const int64_t *chunks, const int64_t *addresses, const float *scalars, float unscale, "
    "int64_t tensors, double *partials"
)

_FORMS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "pow": "(float)pow((double){0}, (double){1})",
    "sqrt": "sqrtf({0})",
    "abs": "fabsf({0})",
    "lt": "(float)({0} < {1})",
    "le": "(float)({0} <= {1})",
    "eq": "(float)({0} == {1})",
    "ne": "(float)({0} != {1})",
    "where": "{0} != 0.0f ? {1} : {2}",
    "load": "widen({0}[i])",
    "store": "store({0} + i, {1})",
    "reconcile": "reconcile({0}, {1}[i])",
    "dither": "dither({0}, counter + i)",
}
_TERMS = {"sum_abs": "(double)fabsf({0})", "sum_squares": "(double){0} * (double){0}"}

_HEADER = """\
typedef long long i64;
typedef float fp32;
typedef unsigned short fp16;

#ifdef __CUDACC__
inline __device__ float widen(fp16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
inline __device__ fp16 narrow(float x) { fp16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
#endif
inline __device__ float widen(fp32 x) { return x; }
inline __device__ void store(fp32 *at, float x) { *at = x; }
inline __device__ void store(fp16 *at, float x) { *at = narrow(x); }
inline __device__ float reconcile(float master, fp16 weight) {
  return narrow(master) == weight ? master : widen(weight);
}
"""

_DITHER = f"""
inline __device__ float dither(float x, unsigned noise) {{
    noise = (noise ^ noise >> 16) * {MIXERS[0]}u;
    noise = (noise ^ noise >> 15) * {MIXERS[1]}u;
    const unsigned spare = (1u << {SPARE_BITS["fp16"]}) - 1;
    const float lift = fabsf(x) < {FP16_TINY}f ? {FP16_TINY}f : 0.0f;
    union {{ float value; unsigned bits; }} size = {{fabsf(x) + lift}};
    size.bits = (size.bits + ((noise ^ noise >> 15) & spare)) & ~spare;
    return x == x ? copysignf(size.value - lift, x) : x;
}}
"""

_SWEEP = """
extern "C" __global__ void {name}({signature}) {{
    const i64 chunk = blockIdx.x, count = gridDim.x;
    const i64 tensor = chunks[chunk], start = chunks[count + chunk];
    const int length = (int)chunks[2 * count + chunk];
{before}
    #pragma unroll 4
    for (int i = threadIdx.x; i < length; i += {threads}) {{
{inside}
    }}
{after}
}}
"""


def kernels(variant: Variant) -> dict[str, Pass]:
    """The name of each pass's kernel."""
    return {"measure": MEASURE} | {f"sweep{n}": sweep for n, sweep in enumerate(passes(variant.trace.graph))}


def source(variant: Variant) -> str:
    """The kernels of an fp16 or fp32 variant. Each writes `partials[sum][chunk][thread]`."""
    return _HEADER + _DITHER + "".join(_sweep(name, sweep, variant) for name, sweep in kernels(variant).items())


def _sweep(name: str, sweep: Pass, variant: Variant) -> str:
    before = [
        f"{dtype} *__restrict__ p{column} = ({dtype} *)addresses[{column} * tensors + tensor] + start;"
        for column, dtype in columns(sweep, variant).items()
    ]
    before += [f"const float sx{index} = scalars[{row} * tensors + tensor];" for row, index in enumerate(sweep.scalars)]
    if variant.dithers(sweep):
        before.append(f"const unsigned counter = (unsigned)(addresses[{variant.keys} * tensors + tensor] + start);")
    inside = [
        f"{line};" if line.startswith("store(") else f"const float {line};"
        for line in sweep_lines(sweep, variant, _FORMS)
    ]
    after = []
    for row, index in enumerate(sweep.sums):
        op = sweep.graph.ops[index]
        before.append(f"double total{row} = 0;")
        inside.append(f"total{row} += {_TERMS[op.kind].format(f'x{op.args[0]}')};")
        after.append(f"partials[({row} * count + chunk) * {THREADS} + threadIdx.x] = total{row};")
    return _SWEEP.format(
        name=name,
        signature=SIGNATURE.replace("int64_t", "i64"),
        threads=THREADS,
        before=indent(before, 1),
        inside=indent(inside, 2),
        after=indent(after, 1),
    )
