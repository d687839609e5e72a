"""Compiles the Triton kernels for a GPU that need not be there, and prints what the assembler made of them.

It is a program of its own because the tests' process has Triton set to interpret.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from mpcore import LossScale, rules
from mpcore._scaler import Clip
from mpcore.kernels import cache, control, triton_support, triton_writer
from mpcore.kernels.plan import Variant
from tests.kernel_checks import Changed

INTEGERS, SINGLES = ("chunks", "addresses", "groups", "first", "places"), ("scalars", "counts")
VARIANTS = {
    "adamw": (rules.adamw(), "fp16"),
    "amsgrad": (rules.adam(amsgrad=True), "bf16"),
    "sgd": (rules.sgd(momentum=0.9), "fp32"),
    "lamb": (rules.lamb(), "bf16"),
    "lars": (rules.lars(), "fp16"),
    "lion": (rules.lion(), "fp16"),
    "rmsprop": (rules.rmsprop(centered=True, momentum=0.9), "fp16"),
    "adagrad": (rules.adagrad(), "bf16"),
    "split": (rules.adamw(), "bf16", "split"),
    "stochastic": (Changed(rules.adamw(), "bf16", average=True), "fp16", "stochastic"),
    "8bit": (Changed(rules.adamw(), "8bit"), "bf16", "stochastic"),
}


def inspect(kernel, capability, types=None, constants=None):
    """`capability` is a number for NVIDIA, and a name such as "gfx942" for AMD."""
    signature = {
        name: "*i64" if name in INTEGERS else "*fp32" if name in SINGLES else "*fp64" for name in kernel.arg_names
    }
    signature |= (types or {}) | dict.fromkeys(constants or (), "constexpr")
    source = ASTSource(kernel, signature, constants)
    if isinstance(capability, str):
        target = GPUTarget("hip", capability, 64)
        known = vars(make_backend(target).parse_options({}))  # A launch refuses any other option.
        assert triton_writer.OPTIONS.keys() <= known.keys()
        return {"bytes": len(triton.compile(source, target=target, options=triton_writer.OPTIONS).asm["hsaco"])}
    target = GPUTarget("cuda", capability, 32)
    ptx = triton.compile(source, target=target, options=triton_writer.NVIDIA_OPTIONS).asm["ptx"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.ptx").write_text(ptx)
        tools = triton.knobs.nvidia  # Later releases have a second assembler, for the newer GPUs.
        ptxas = getattr(tools, "ptxas_blackwell", tools.ptxas) if capability >= 90 else tools.ptxas
        command = [ptxas.path, "-v", "-arch", re.search(r"\.target (\w+)", ptx)[1], "k.ptx"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return {
        "registers": int(re.search(r"Used (\d+) registers", log)[1]),
        "spilled": sum(map(int, re.findall(r"(\d+) bytes spill", log))),
        "loads128": len(re.findall(r"ld\.global\S*\.(?:v4\.[bf]32|v2\.b64)", ptx)),
        "stores128": len(re.findall(r"st\.global\S*\.(?:v4\.[bf]32|v2\.b64)", ptx)),
        "inexact": sorted(set(re.findall(r"\b(?:fma\.rn|div\.full|\w+\.approx\S*|\S+\.ftz)\.f32", ptx))),
    }


def main(capability, names):
    decision = triton_writer.decision_source(control.decision(LossScale(), Clip(1.0, 1e-6)))
    kernels = {"decide": cache.load(decision, triton_support).decide, "add_partials": triton_support.add_partials}
    for name in names or VARIANTS:
        rule, dtype, *master = VARIANTS[name]
        module = cache.load(triton_writer.source(Variant(rule.trace(), dtype, dtype, *master)), triton_support)
        kernels |= {
            f"{name}.{key}": x for key, x in vars(module).items() if key.startswith(("measure", "prelude", "sweep"))
        }
    found = {name: inspect(kernel, capability) for name, kernel in kernels.items()}
    for half, kept in (("*fp16", "*fp32"), ("*i16", "*fp32"), ("*i16", "*i16")):
        types = {"grad": half, "incoming": half, "kept": kept, "size": "i32"}
        constants = {"is_fp16": half == "*fp16", "compact": kept == "*i16", "block": 1024}
        found[f"accumulate{half}{kept}"] = inspect(triton_support.accumulate, capability, types, constants)
    print(json.dumps(found))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1].isdigit() else sys.argv[1], sys.argv[2:])
