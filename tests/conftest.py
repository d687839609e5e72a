"""Chooses the back ends of a run. One that is declared must work: it fails, and is never skipped."""

import os
import sys
from pathlib import Path

import pytest

from tests import backends

if "PYTEST_XDIST_WORKER" in os.environ:  # Or each worker's idle threads spin on the others' cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the GPU paths on a real GPU, not in an interpreter")
    parser.addoption("--mxnet", action="store_true", help="run MXNet's tests and back ends, in the others' place")


def pytest_ignore_collect(collection_path, config):
    """MXNet needs an old NumPy, and so has an environment and a run of its own."""
    wanted = config.getoption("mxnet")
    if collection_path.name.startswith("on_") and (collection_path.name == "on_mxnet") != wanted:
        return True
    return None


def pytest_configure(config):
    os.environ.setdefault("JAX_PLATFORMS", "cuda,cpu" if config.getoption("gpu") else "cpu")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
    config.addinivalue_line("markers", "long: takes too many steps for an interpreted back end")
    if not config.getoption("gpu") and not config.getoption("mxnet") and sys.platform == "linux":
        # Triton's own functions are made interpretable, or not, when it is imported.
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            import triton.language  # noqa: F401


def pytest_generate_tests(metafunc):
    """`backend` runs a test on every back end. In a folder on_<framework>, on those of that framework."""
    if "backend" in metafunc.fixturenames:
        folder = Path(metafunc.definition.path).parent.name
        names = backends.declared(gpu=metafunc.config.getoption("gpu"), mxnet=metafunc.config.getoption("mxnet"))
        if folder.startswith("on_"):
            names = [name for name in names if name.startswith(folder.removeprefix("on_"))]
        if "master" in metafunc.fixturenames:  # Which then chooses.
            names = [name for name in names if not name.endswith("-copy")]
        if metafunc.definition.get_closest_marker("long"):
            names = [name for name in names if not name.endswith(("interpreted", "on-host"))]
        metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture
def backend(request):
    with backends.activate(request.param) as driver:
        yield driver


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"
