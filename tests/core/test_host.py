"""The Numba kernels against the NumPy reference, and their cache and threads."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mpcore import rules
from mpcore.kernels import reference
from mpcore.kernels.host import CHUNK, HostBatch
from mpcore.kernels.plan import Variant, cut
from mpcore.kernels.threads import Threads
from tests.kernel_checks import (
    KEY,
    ROUNDINGS,
    RULES,
    SMALLER,
    STEPS,
    assert_equal_rows,
    assert_guards_stand,
    conversion_rows,
    encoding_case,
    guarded,
    keep,
    rounding_case,
)


def update(variant, rule, rows, threads=1):
    batch = HostBatch(variant, [len(row[0]) for row in rows])
    batch.addresses[:] = np.array([[array.ctypes.data for array in row] for row in rows]).T
    batch.keys[:] = batch.phases[:] = KEY
    sums = batch.measure(Threads(lambda: threads))
    batch.update(np.array([3.0, *variant.trace.numbers(rule.options)]), 0.25, Threads(lambda: threads), STEPS)
    return sums


@pytest.mark.parametrize(
    ("rule", "dtype", "master"), [(*x, "copy") for x in RULES] + SMALLER, ids=lambda x: getattr(x, "name", x)
)
def test_kernels_equal_the_reference_and_stay_inside_their_tensors(rule, dtype, master):
    variant = Variant(rule.trace(), dtype, dtype, master)
    before = reference.sample(variant, [CHUNK + 19, 0, 1, 7, 1024])
    rows = [list(map(guarded, row)) for row in before]
    sums = update(variant, rule, rows)
    np.testing.assert_allclose(sums, [reference.measure(variant, row) for row in before], rtol=1e-12)
    assert_equal_rows(variant, rule, before, rows)
    assert_guards_stand(array.base for row in rows for array in row)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_every_16_bit_value_and_every_tie_converts_exactly(dtype):
    variant = Variant(keep().trace(), dtype, dtype)
    before = conversion_rows(dtype)
    update(variant, keep(), rows := [[array.copy() for array in row] for row in before])
    assert_equal_rows(variant, keep(), before, rows)


@pytest.mark.parametrize(("dtype", "master"), ROUNDINGS)
def test_the_smaller_masters_round_every_value_as_the_reference_does(dtype, master):
    variant, before = rounding_case(dtype, master)
    update(variant, keep(), rows := [[array.copy() for array in row] for row in before])
    assert_equal_rows(variant, keep(), before, rows)


@pytest.mark.parametrize("slots", ["bf16", "8bit"])
def test_small_slots_encode_every_kind_of_value_as_the_reference_does(slots):
    rule, variant, before = encoding_case(slots)
    update(variant, rule, rows := [[array.copy() for array in row] for row in before])
    assert_equal_rows(variant, rule, before, rows)


def python(code, **environment):
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=root,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_fp16_converts_exactly_on_a_cpu_without_f16c(tmp_path):
    code = """
from mpcore.kernels import numba_support
from tests.core import test_host
print(numba_support._has_fp16_instructions())
test_host.test_every_16_bit_value_and_every_tie_converts_exactly("fp16")
"""
    found = python(code, NUMBA_CPU_NAME="generic", MPCORE_CACHE_DIR=str(tmp_path))
    assert found == f"{os.uname().machine != 'x86_64'}\n"


STEP = """
from mpcore import rules
from mpcore.kernels import plan, reference
from tests.core.test_host import update
variant = plan.Variant(rules.lion().trace(), "fp16", "fp16")
update(variant, rules.lion(), reference.sample(variant, [5]))
"""


def test_a_second_process_compiles_nothing_and_a_spoiled_cache_heals(tmp_path):
    def compiles():
        code = f"from numba.core import event\nwith event.install_recorder('numba:run_pass') as seen: exec({STEP!r})\n"
        return int(python(code + "print(len(seen.buffer))", MPCORE_CACHE_DIR=str(tmp_path)))

    assert compiles() > 0
    assert compiles() == 0
    for file in tmp_path.rglob("*.nbc"):  # It still unpickles, and its machine code is damaged.
        file.write_bytes((data := file.read_bytes())[:512] + bytes(512) + data[1024:])
    assert compiles() > 0
    assert compiles() == 0


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path):
    (tmp_path / "file").touch()
    assert python(STEP + "print('stepped')", MPCORE_CACHE_DIR=str(tmp_path / "file" / "cache")) == "stepped\n"


def test_the_result_does_not_depend_on_the_number_of_threads():
    rule = rules.lamb(weight_decay=0.1)
    variant = Variant(rule.trace(), "fp16", "fp16")
    results = []
    for threads in (1, 3):
        rows = reference.sample(variant, [3 << 19, 11])
        results.append((update(variant, rule, rows, threads).tobytes(), [x.tobytes() for row in rows for x in row]))
    assert results[0] == results[1]


def test_sizes_beyond_32_bits_are_cut_exactly():
    chunks = cut([5, 2**31 + 1, 0], CHUNK)
    assert chunks.length.sum() == 2**31 + 6
    assert (chunks.owner[-2], chunks.start[-2], chunks.length[-2]) == (1, 2**31, 1)
    assert (chunks.start[-2] + chunks.length[-2]) * 2 == 2**32 + 2
