"""Prints passes as CUDA C for NVRTC. A block takes one chunk, so a launch covers all the tensors at once.

The kernels include no header, which NVRTC could not find, and use no barrier or atomic: each thread leaves a sum of
its own. So they give the same result in any order, and a host compiler can run the same text.
"""

from mpcore._encodings import BLOCK, INFINITY, KEPT, NAN, PER_ELEMENT, PER_STEP, SPARE, TINY, WINDOWS
from mpcore._rounding import FP16_TINY, MIXERS, SPARE_BITS
from mpcore.kernels.plan import BYTES, MEASURE, Pass, Variant, columns, indent, passes, sweep_lines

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
    "phases": f"phase + {{1}}u + (unsigned){{0}} * {PER_STEP}u + (unsigned)i * {PER_ELEMENT}u",
    "to_bf16": "store({0} + i, {1}, {2})",
    "encode": "store(held_{0} + j, {2}, {3}, {places})",
    "decode": f"decode({{0}}[i], {{1}}[i / {BLOCK}], {{places}})",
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

# A level is an exponent with its kept bits. A thread holds those of a block, with their signs, until it has them all.
_SLOTS = f"""
struct bf16 {{ unsigned short bits; }};
typedef unsigned char byte;
union Bits {{ unsigned bits; float value; }};
inline __device__ unsigned bits_of(float x) {{ Bits both; both.value = x; return both.bits; }}
inline __device__ float value_of(unsigned bits) {{ Bits both = {{bits}}; return both.value; }}
inline __device__ float widen(bf16 x) {{ return value_of((unsigned)x.bits << 16); }}
inline __device__ void store(bf16 *at, float x, unsigned phase) {{
    at->bits = x == x ? (bits_of(x) + (phase >> 16)) >> 16 : 0x7FC0;
}}
inline __device__ void store(int *held, float x, unsigned phase, int places) {{
    const unsigned bits = bits_of(x), size = bits & 0x7FFFFFFFu;
    const unsigned sound = (places == 256 ? bits : size) > {INFINITY}u ? {NAN}u : size;
    *held = size < {TINY}u ? 0 : (sound + (phase >> {32 - SPARE})) >> {SPARE} << 1 | bits >> 31;
}}
inline __device__ void encode(byte *codes, byte *top, const int *held, int count, int places) {{
    int largest = 0;
    for (int j = 0; j < {BLOCK}; j++) largest = j < count && held[j] > largest ? held[j] : largest;
    *top = largest >> {KEPT + 1};
    for (int j = 0; j < {BLOCK}; j++) if (j < count) {{
        const int place = (held[j] >> 1) - (((largest >> {KEPT + 1}) + 1) << {KEPT}) + places;
        codes[j] = !held[j] ? 0 : place < 1 ? places == 256 : places == 256 ? place : place | (held[j] & 1) << 7;
    }}
}}
inline __device__ float decode(byte code, byte top, int places) {{
    const unsigned place = code & (places - 1);
    return place ? value_of((place + ((top + 1) << {KEPT}) - places) << {SPARE} | (code ^ place) << 24) : 0.0f;
}}
"""

_BY_ELEMENTS = """\
    #pragma unroll 4
    for (int i = threadIdx.x; i < length; i += {threads}) {{
{inside}
    }}"""

_BY_BLOCKS = """\
    for (int first = threadIdx.x * {block}; first < length; first += {threads} * {block}) {{
        int {held};
        #pragma unroll
        for (int j = 0; j < {block}; j++) if (first + j < length) {{
            const int i = first + j;
{inside}
        }}
{encode}
    }}"""

_SWEEP = """
extern "C" __global__ void {name}({signature}) {{
    const i64 chunk = blockIdx.x, count = gridDim.x;
    const i64 tensor = chunks[chunk], start = chunks[count + chunk];
    const int length = (int)chunks[2 * count + chunk];
{before}
{loop}
{after}
}}
"""


def kernels(variant: Variant) -> dict[str, Pass]:
    """The name of each pass's kernel."""
    return {"measure": MEASURE} | {f"sweep{n}": sweep for n, sweep in enumerate(passes(variant.trace.graph))}


def source(variant: Variant) -> str:
    """The kernels of an fp16 or fp32 variant. Each writes `partials[sum][chunk][thread]`."""
    return (
        _HEADER + _DITHER + _SLOTS + "".join(_sweep(name, sweep, variant) for name, sweep in kernels(variant).items())
    )


def _sweep(name: str, sweep: Pass, variant: Variant) -> str:
    before = []
    for column, dtype in columns(sweep, variant).items():
        kind, start = "byte" if BYTES[dtype] == 1 else dtype, f"start / {BLOCK}" if dtype == "tops" else "start"
        before.append(f"{kind} *__restrict__ p{column} = ({kind} *)addresses[{column} * tensors + tensor] + {start};")
    before += [f"const float sx{index} = scalars[{row} * tensors + tensor];" for row, index in enumerate(sweep.scalars)]
    if variant.dithers(sweep):
        before.append(f"const unsigned counter = (unsigned)(addresses[{variant.keys} * tensors + tensor] + start);")
    if variant.encodes(sweep):
        first = f"addresses[{variant.phases} * tensors + tensor]"
        before.append(f"const unsigned phase = (unsigned)({first} + start * {PER_ELEMENT});")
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
        before=indent(before, 1),
        loop=_loop(inside, variant.tops if sweep.stores else {}, variant),
        after=indent(after, 1),
    )


def _loop(inside: list[str], tops: dict[int, int], variant: Variant) -> str:
    """To encode 8-bit slots with no barrier, a thread takes whole blocks."""
    if not tops:
        return _BY_ELEMENTS.format(threads=THREADS, inside=indent(inside, 2))
    held = ", ".join(f"held_p{column}[{BLOCK}]" for column in tops)
    encode = [
        f"encode(p{codes} + first, p{top} + first / {BLOCK}, held_p{codes}, length - first, {places});"
        for codes, top in tops.items()
        for places in [WINDOWS[variant.dtypes[codes]]]
    ]
    return _BY_BLOCKS.format(
        threads=THREADS, block=BLOCK, held=held, inside=indent(inside, 3), encode=indent(encode, 2)
    )
