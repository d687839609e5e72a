"""MXNet's CUDA C on a real GPU. CuPy launches it, since MXNet's own GPU builds end at CUDA 11."""

import numpy as np
import pytest

from mpcore.kernels import cuda_writer, reference
from mpcore.kernels.batch import Batch
from mpcore.kernels.cuda_writer import CHUNK, OPTIONS, THREADS
from mpcore.kernels.plan import Variant
from tests.kernel_checks import KEY, RULES, STEPS, assert_equal_rows, conversion_rows, keep, rounding_case


@pytest.fixture
def cupy(request):
    if not request.config.getoption("gpu"):
        pytest.skip("needs --gpu")
    return pytest.importorskip("cupy")


def check(cupy, variant, rule, before):
    module = cupy.RawModule(code=cuda_writer.source(variant), options=OPTIONS)
    kernels = {sweep: module.get_function(name) for name, sweep in cuda_writer.kernels(variant).items()}

    class OnGpu(Batch):
        def _run(self, sweep, scalars, unscale, threads):
            count = self._chunks.shape[1]
            partials = cupy.zeros((len(sweep.sums) + 1, count, THREADS), np.float64)
            tables = map(cupy.asarray, (self._chunks, self._columns, np.append(scalars, np.float32(0))))
            kernels[sweep]((count,), (THREADS,), (*tables, np.float32(unscale), np.int64(len(before)), partials))
            return np.add.reduceat(partials.get().sum(axis=2), self._first, axis=1)[:-1]

    rows = [list(map(cupy.asarray, row)) for row in before]
    batch = OnGpu(variant, [len(row[0]) for row in rows], CHUNK)
    batch.addresses[:] = np.array([[array.data.ptr for array in row] for row in rows]).T
    batch.keys[:] = batch.phases[:] = KEY
    sums = batch.measure(None)
    batch.update(np.array([3.0, *variant.trace.numbers(rule.options)]), 0.25, None, STEPS)
    assert_equal_rows(variant, rule, before, [[array.get() for array in row] for row in rows])
    return sums


@pytest.mark.parametrize("rule", [rule for rule, dtype in RULES if dtype == "fp16"], ids=lambda rule: rule.name)
def test_kernels_equal_the_reference(cupy, rule):
    variant = Variant(rule.trace(), "fp16", "fp16")
    before = reference.sample(variant, [CHUNK + THREADS + 19, 1, 1030])
    expected = [reference.measure(variant, row) for row in before]
    np.testing.assert_allclose(check(cupy, variant, rule, before), expected, rtol=1e-12)


def test_every_value_rounds_as_in_the_reference(cupy):
    check(cupy, Variant(keep().trace(), "fp16", "fp16"), keep(), conversion_rows("fp16"))
    variant, rows = rounding_case("fp16", "stochastic")
    check(cupy, variant, keep(), rows)
