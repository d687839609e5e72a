"""What needs a process of its own: several devices or processes, the compiler for a GPU, and the example."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import mpcore
import mpcore.jax as mp
from tests.on_jax import products
from tests.on_jax.compile_for_gpu import MANY, SHAPES

ROOT = Path(__file__).parents[2]
PLUGIN = Path(sys.prefix, "cuda-plugin")  # Off the import path, where it cannot disturb any other use of JAX.
# Compiling is most of a short run.
QUICK = (
    "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
)
SIZE = sum(rows * columns for rows, columns in SHAPES.values())


def python(*arguments, path=(), **variables):
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, *path]))}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_on_four_devices():
    variables = {"JAX_NUM_CPU_DEVICES": "4", "XLA_FLAGS": QUICK, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    python("-m", "pytest", "-q", "--noconftest", "tests/on_jax/on_four_devices.py", **variables)


@pytest.mark.skipif(sys.platform != "linux", reason="JAX has gloo there")
def test_a_run_saved_by_two_processes_resumes_on_one_and_on_three(tmp_path):
    python("-m", "tests.on_jax.on_several_processes", tmp_path, XLA_FLAGS=QUICK)
    unbroken = mpcore.Checkpoint.read(tmp_path / "unbroken")
    for count in (1, 3):
        assert (tmp_path / f"again on {count}").read_bytes() == (tmp_path / "begun").read_bytes()
        ended = mpcore.Checkpoint.read(tmp_path / f"ended on {count}")
        assert (ended.scaler["steps"], ended.scaler["skips"]) == (4, 1)
        for name, master in unbroken.weights.items():
            np.testing.assert_allclose(ended.weights[name], master, rtol=1e-5, atol=1e-6)


def test_the_example_reaches_fp32s_accuracy_and_resumes_in_a_new_process(tmp_path):
    output = python("examples/jax_digits.py", "--steps", "120", "--out", tmp_path, XLA_FLAGS=QUICK)
    full, half, _ = map(float, re.findall(r"accuracy ([\d.]+)%", output))
    assert half >= full - 0.6 > 95
    assert (tmp_path / "fp16-resumed.safetensors").read_bytes() == (tmp_path / "fp16-end.safetensors").read_bytes()


def test_the_examples_products_are_16_bit():
    example = runpy.run_path(str(ROOT / "examples/jax_digits.py"))
    batch, tx = example["digits"]()[1], mp.wrap(optax.adamw(1e-3), precision="fp16")
    variables = jax.eval_shape(lambda: example["Net"]().init(jax.random.key(0), batch[0], train=False))
    params, buffers = variables["params"], variables["batch_stats"]
    found = products(example["make_step"](tx), params, buffers, jax.eval_shape(tx.init, params), batch)
    assert found == ["float16"] * 8  # Three forward, and all but the images' backward.


@pytest.fixture(scope="module")
def programs():
    if sys.platform != "linux" or jax.__version_info__ < (0, 10):
        pytest.skip("the compiler is installed for the newest JAX, on Linux")
    assert PLUGIN.exists(), "`python dev.py test` installs XLA's compiler for CUDA."
    flags = f"--xla_gpu_autotune_level=0 --xla_gpu_cuda_data_dir='{PLUGIN / 'nvidia/cu13'}'"
    return json.loads(python("-m", "tests.on_jax.compile_for_gpu", path=[PLUGIN], JAX_PLATFORMS="cpu", XLA_FLAGS=flags))


def fusions(text, shape):
    """The result's type and the body of each kernel that writes an array of `shape`."""
    entry = text[text.index("\nENTRY") :]
    for result, operation, rest in re.findall(r"= (\(.*?\)|\S+) ([a-z-]+)\((.*)", entry):
        if "[{},{}]".format(*shape) in result and operation not in (
            "parameter",
            "get-tuple-element",
            "tuple",
            "bitcast",
        ):
            assert operation == "fusion"
            yield result, body(text, re.search(r"calls=(%[\w.]+)", rest)[1])


def body(text, name):
    return re.search(rf"^{re.escape(name)} .*?^}}", text, re.M | re.S)[0]


@pytest.mark.parametrize(
    ("name", "outputs"),
    [("rule", 3), ("fp16", 4), ("bf16", 4), ("split", 4), ("stochastic", 3), ("average", 5), ("bf16 slots", 4)],
)
def test_on_an_h100_each_leaf_is_updated_by_one_fusion_in_place(programs, name, outputs):
    program = programs[name]
    for shape in SHAPES.values():
        # Another may round the gradient, in the stead of a backward pass.
        (update,) = [result for result, code in fusions(program["text"], shape) if " sqrt(" in code]
        assert update.count("[") == outputs  # The weight, both moments and any master.
        assert len(list(fusions(program["text"], shape))) == 1 + (name != "rule")
    assert program["not_in_place"] <= 0
    assert program["temporary"] < 2**16 + (0 if name == "rule" else 2 * SIZE)
    assert not re.search(r" (conditional|while|custom-call|outfeed|send)\(", program["text"])


def test_on_an_h100_8_bit_slots_are_encoded_one_weight_at_a_time(programs):
    program, sizes = programs["8-bit slots"], [rows * columns for rows, columns in MANY.values()]
    assert program["not_in_place"] <= 0
    assert program["temporary"] < 2 * sum(sizes) + 5 * max(sizes)  # The first are the rounded gradients.


@pytest.mark.parametrize(("name", "half"), [("fp16", "f16"), ("bf16", "bf16")])
def test_on_an_h100_the_skip_and_the_masters_keep_their_roundings(programs, name, half):
    assert "f16" not in programs["round trip"]["text"]  # XLA does delete a bare one.
    text = programs[name]["text"]
    for rows, columns in SHAPES.values():
        narrow = rf"= {half}\[{rows},{columns}\]\S* convert\("
        (code,) = [code for _, code in fusions(text, (rows, columns)) if " sqrt(" in code]
        # The old master is rounded to be compared with the weight, the new one for the update, and then their sum.
        assert len(re.findall(narrow, code)) == 3
    measures = [code for code in re.findall(r"^%fused.*?^}", text, re.M | re.S) if " reduce(" in code]
    assert sum(bool(re.search(rf"= {half}\[\S+ select\(", code)) for code in measures) == len(SHAPES)
