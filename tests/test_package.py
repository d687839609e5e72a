"""The promises that concern the package as a whole: its public surface, its imports and its wheel."""

import importlib
import inspect
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

import mpcore

ROOT = Path(__file__).parents[1]
APEX = ("amp", "fp16_utils", "multi_tensor_apply", "normalization", "optimizers", "parallel")
TORCH_MODULES = [
    f"mpcore.torch.{name}" for name in ("accelerate", "lightning", "transformers", "apex", *(f"apex.{x}" for x in APEX))
]


def signature(value):
    """Names, kinds and defaults, without annotations."""
    found = inspect.signature(value)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def members(cls):
    for name, value in vars(cls).items():
        if not name.startswith("_") and (callable(value) or isinstance(value, property | classmethod)):
            yield f"{cls.__name__}.{name}{'' if isinstance(value, property) else signature(getattr(cls, name))}"


def surface(module):
    for name in module.__all__:
        value = getattr(module, name)
        if not callable(value) or not hasattr(value, "__name__"):
            yield name
        elif isinstance(value, type) and issubclass(value, Exception):
            yield f"{name}({', '.join(base.__name__ for base in value.__bases__)})"
        else:
            yield name if value is mpcore.Checkpoint else name + signature(value)
            yield from members(value) if isinstance(value, type) else ()


def assert_pinned(module_name, more=()):
    """A line may be added to tests/data/api, or gain an option. None may go, or change its meaning."""
    found = [*surface(importlib.import_module(module_name)), *more]
    assert found == (ROOT / "tests" / "data" / "api" / f"{module_name}.txt").read_text().splitlines()


@pytest.mark.parametrize("module", ["mpcore", "mpcore.rules", "mpcore.jax", *TORCH_MODULES])
def test_the_public_surface_is_pinned(module):
    assert_pinned(module, [f"Stats{signature(mpcore._stats.Stats)}"] if module == "mpcore" else [])


def test_the_torch_surface_is_pinned():
    from mpcore.torch._optimizer import MixedOptimizer

    assert_pinned("mpcore.torch", members(MixedOptimizer))


def test_the_core_imports_no_framework_and_no_compiler():
    code = "import sys, mpcore; print({'torch', 'jax', 'mxnet', 'numba', 'triton', 'rich', 'yaml'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


def test_the_torch_adapter_imports_and_runs_without_dynamos_private_names():
    code = """
import torch
del torch._C._dynamo.eval_frame._FrameAction, torch._C._dynamo.eval_frame.get_eval_frame_callback
import mpcore.torch as mp
print(mp.cast(torch.nn.Embedding(2, 2), "bf16")(torch.tensor(0)).dtype)
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "torch.float32\n"


def test_no_extra_can_overwrite_a_cuda_build_of_mxnet_and_its_absence_is_explained():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = [
        each for group in (project["dependencies"], *project["optional-dependencies"].values()) for each in group
    ]
    assert not [each for each in required if each.lower().startswith("mxnet")]
    code = "import sys; sys.modules['mxnet'] = None; import mpcore.mxnet"
    assert b"pip install mxnet==" in subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True).stderr


def test_a_wheel_built_from_the_sdist_holds_every_module(tmp_path):
    source = tmp_path / "source"
    for folder in ("mpcore", "adapters"):
        shutil.copytree(ROOT / folder, source / folder, symlinks=True)
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info" not in name}
    modules = {
        f"mpcore/{path.relative_to(ROOT / top)}"
        for top in ("mpcore", "adapters")
        for path in (ROOT / top).rglob("*.py")
    }
    assert packed == modules | {"mpcore/py.typed"}
