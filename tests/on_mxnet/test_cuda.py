"""The CUDA C: compiled for GPUs by NVRTC, and run on the host through the adapter's own launch code."""

import ctypes
import re
from functools import partial
from importlib.metadata import files

import mxnet as mx
import numpy as np
import pytest

import mpcore
import mpcore.mxnet as mp
from mpcore import rules
from mpcore.kernels import cuda_writer, reference
from mpcore.kernels.plan import Variant
from mpcore.mxnet import _cuda, _memory
from mpcore.mxnet._tensors import upload
from tests import kernel_checks
from tests.contract import fixed
from tests.contract.test_rules import everything
from tests.on_mxnet import rtc_on_host
from tests.on_mxnet.driver import Driver, Run, Weights, trainer_for

RULES = [(rule, dtype, "copy") for rule, dtype in kernel_checks.RULES if dtype != "bf16"]
RULES += [case for case in kernel_checks.SMALLER if "bf16" not in case]
each_of = partial(pytest.mark.parametrize, ("rule", "dtype", "master"), ids=lambda x: getattr(x, "name", x))


@pytest.fixture(autouse=True)
def _on_host():
    with rtc_on_host.as_gpu():
        yield


def ptx_of(source, architecture):
    library = next(file for file in files("nvidia-cuda-nvrtc-cu12") if file.name == "libnvrtc.so.12")
    nvrtc, program, size = ctypes.CDLL(library.locate()), ctypes.c_void_p(), ctypes.c_size_t()
    options = [option.encode() for option in (*cuda_writer.OPTIONS, f"-arch={architecture}")]
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None) == 0
    failed = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    what = "ProgramLog" if failed else "PTX"
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    getattr(nvrtc, f"nvrtcGet{what}")(program, text := ctypes.create_string_buffer(size.value))
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert not failed, text.value.decode()
    return text.value.decode()


@each_of([*RULES, (everything(), "fp16", "copy")])
def test_nvrtc_compiles_it_with_exact_arithmetic(rule, dtype, master):
    variant = Variant(rule.trace(), dtype, dtype, master)
    ptx = ptx_of(cuda_writer.source(variant), "sm_90" if rule.name == "lamb" else "sm_70")
    assert re.findall(r"\.entry (\w+)", ptx) == list(cuda_writer.kernels(variant))
    assert ("cvt.rn.f16.f32" in ptx) == (dtype == "fp16")
    assert not re.findall(r"\b(?:fma\.rn|div\.full|\w+\.approx\S*|\S+\.ftz)\.f32", ptx)


def launched(variant, rule, rows):
    """The rows after step 3 with gradients times 0.25."""
    guarded = [[kernel_checks.guarded(x).base for x in row] for row in rows]
    arrays = [[upload(x.view(np.float16) if x.itemsize == 2 else x, mx.cpu()) for x in row] for row in guarded]
    batch = _cuda.CudaBatch(variant, [len(row[0]) for row in rows], mx.cpu())
    _memory.quiesce()
    offsets = [kernel_checks.GUARD * x.itemsize for x in rows[0]]
    batch.addresses[:] = (np.array(list(map(_memory.addresses, arrays))) + offsets).T
    batch.keys[:] = batch.phases[:] = kernel_checks.KEY
    sums = batch.measure(None)
    batch.update(list(map(np.float64, [3, *variant.trace.numbers(rule.options)])), 0.25, None, kernel_checks.STEPS)
    after = [[x.asnumpy().view(old.dtype) for x, old in zip(row, rows[0], strict=True)] for row in arrays]
    kernel_checks.assert_guards_stand(x for row in after for x in row)
    return sums, [[x[kernel_checks.GUARD : -kernel_checks.GUARD] for x in row] for row in after]


@each_of(RULES)
def test_it_equals_the_reference_and_stays_in_bounds(rule, dtype, master):
    variant = Variant(rule.trace(), dtype, dtype, master)
    rows = reference.sample(variant, [1, 0, 257, 2 * cuda_writer.CHUNK + 19])
    sums, after = launched(variant, rule, rows)
    np.testing.assert_allclose(sums, [reference.measure(variant, row) for row in rows], rtol=1e-12)
    kernel_checks.assert_equal_rows(variant, rule, rows, after)


@pytest.mark.parametrize("slots", ["bf16", "8bit"])
def test_small_slots_encode_every_kind_of_value_as_the_reference_does(slots):
    rule, variant, rows = kernel_checks.encoding_case(slots)
    kernel_checks.assert_equal_rows(variant, rule, rows, launched(variant, rule, rows)[1])


def test_it_rounds_every_kind_of_value_at_random_as_the_reference_does():
    variant, rows = kernel_checks.rounding_case("fp16", "stochastic")
    rule = kernel_checks.keep()
    with np.errstate(invalid="ignore"):
        kernel_checks.assert_equal_rows(variant, rule, rows, launched(variant, rule, rows)[1])


def test_a_step_is_one_launch_a_pass_for_any_number_of_tensors():
    weights = {f"w{n}": [1] for n in range(20)}
    run = Driver("cuda").start(weights, "lamb", precision=fixed(8))
    run.step(weights)
    rtc_on_host.launches.clear()
    run.step(weights)
    assert rtc_on_host.launches == ["measure", "sweep0", "sweep1"]


@pytest.mark.parametrize("fault", ["wrong", "no compiler"])
def test_a_kernel_that_fails_its_check_is_never_used(fault, monkeypatch):
    def broken(source, options):
        if fault == "no compiler":
            raise mx.MXNetError("Compile with USE_CUDA=1")
        return rtc_on_host.Module(source.replace(" - x", " + x"), options)

    monkeypatch.setattr(mx.rtc, "CudaModule", broken)
    descent = rules.rule()(lambda w, g: w - g)
    insisting = Driver("cuda").start({"w": [1]}, descent(), precision=fixed(8))
    with pytest.raises(mpcore.ConfigError, match="fused=True, but the kernel"):
        insisting.step({"w": [0.25]})
    assert insisting.masters()["w"] == 1

    net = Weights({"w": [1]})
    run = Run(net, mp.wrap(net, trainer_for(net, descent()), precision=fixed(8)))
    with pytest.warns(UserWarning, match="slower generic path"):
        run.step({"w": [0.25]})
    assert (run.masters()["w"], run.stats.path[:19]) == (0.75, "generic: the kernel")
