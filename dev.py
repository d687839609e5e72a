"""Sets up this checkout's environments as they are needed, and runs things in them. Standard library only."""

import argparse
import contextlib
import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent

# Each environment with its extras. They live in .venvs/.
ENVIRONMENTS = {"current": ("torch", "jax", "examples", "dev"), "mxnet": ("torch", "jax", "mxnet", "demo", "dev-mxnet")}
DEMO_EXTRAS = ("torch", "jax", "demo")
GPU_TESTS = (
    "--ignore=tests/contract/test_config.py",  # Its parsers may not be installed.
    "tests/contract",
    "tests/core/test_cuda_c.py",
    "tests/on_torch/test_triton.py",
    *(f"tests/on_torch/test_sharded.py::test_on_one_gpu_{name}" for name in ("with_nccl", "that_two_ranks_share")),
    *(f"tests/on_jax/test_{name}.py" for name in ("cast", "from_rule", "wrap")),
)
MXNET_NEEDS = "Linux on x86-64, and Python 3.11 or 3.12"
HAS_MXNET = (sys.platform, platform.machine()) == ("linux", "x86_64") and sys.version_info < (3, 13)


def run(*command: str | Path) -> None:
    print("+", *command, flush=True)
    if code := subprocess.run(command, cwd=ROOT, check=False).returncode:
        sys.exit(code)


def environment(name: str, extras: tuple[str, ...]) -> Path:
    """The Python of an environment that has `extras`. It is installed again when the requirements change."""
    folder = ROOT / ".venvs" / name
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    requirements = b"".join((ROOT / file).read_bytes() for file in ("pyproject.toml", "constraints.txt"))
    digest = hashlib.sha256(requirements + os.fsencode(ROOT)).hexdigest()
    stamps = [folder / f"{extra}.installed" for extra in extras]
    if not all(stamp.exists() and stamp.read_text() == digest for stamp in stamps):
        print(f"Setting up {folder}. This takes a few minutes, once.", flush=True)
        venv.create(folder, with_pip=True, symlinks=os.name != "nt")
        run(python, "-m", "pip", "install", "-q", "-c", "constraints.txt", "-e", f".[{','.join(extras)}]")
        for stamp in stamps:
            stamp.write_text(digest)
    return python


def install_cuda_compiler(python: Path) -> None:
    """XLA's compiler for NVIDIA GPUs, for one test. It stays off the import path, so JAX sees no broken GPU."""
    folder = python.parents[1] / "cuda-plugin"
    code = "import importlib.metadata as m; print(m.version('jaxlib'))"
    version = subprocess.check_output([python, "-c", code], text=True).strip()
    if not (folder / f"{version}.installed").exists():
        shutil.rmtree(folder, ignore_errors=True)
        plugin = [f"jax-cuda13-{part}=={version}" for part in ("pjrt", "plugin")]
        tools = ["nvidia-cuda-nvcc==13.0.*", "nvidia-nvvm==13.0.*"]
        run(python, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, *plugin, *tools)
        (folder / f"{version}.installed").touch()


def demo_environment() -> Path:
    """One with all three frameworks, or else one without MXNet."""
    if HAS_MXNET:
        with contextlib.suppress(SystemExit):  # pip has said why.
            return environment("mxnet", (*DEMO_EXTRAS, "mxnet"))
    print(f"MXNet cannot be installed here, so the demo runs without it. It needs {MXNET_NEEDS}.", flush=True)
    return environment("current", DEMO_EXTRAS)


def demo(arguments: list[str]) -> None:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--out", default="out")
    python = demo_environment()
    run(python, "examples/resume_digits.py", *arguments)
    run(python, "examples/relay.py", "--out", shared.parse_known_args(arguments)[0].out)


def test(arguments: list[str]) -> None:
    python = environment("current", ENVIRONMENTS["current"])
    if sys.platform == "linux":
        install_cuda_compiler(python)
    run(python, "-m", "ruff", "check", ".")
    run(python, "-m", "ruff", "format", "--check", ".")
    run(python, "-m", "mypy")
    pytest = ("-m", "pytest", "-q", "-n", str(min(os.cpu_count() or 1, 4)))
    run(python, *pytest, *arguments)
    if not HAS_MXNET:
        print(f"MXNet's tests did not run: they need {MXNET_NEEDS}.")
    elif not arguments:
        python = environment("mxnet", ENVIRONMENTS["mxnet"])
        run(python, *pytest, "--mxnet", "tests/core", "tests/contract", "tests/on_mxnet")


def gpu(arguments: list[str]) -> None:
    """In this very Python, whose builds of torch and JAX fit its GPU."""
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    workers = ["-n", str(min(os.cpu_count() or 1, 12))] if importlib.util.find_spec("xdist") else []
    pytest = (sys.executable, "-m", "pytest", "-q", "--gpu", *arguments)
    run(*pytest, *workers, *GPU_TESTS)
    run(*pytest, "tests/on_torch/test_audit_gpu.py")  # It profiles, so it has the GPU to itself.
    run(sys.executable, "benchmarks/torch_step.py", "--device", "cuda", "--seconds", "1")
    run(sys.executable, "benchmarks/jax_step.py", "--seconds", "2")


def main() -> None:
    commands = {"demo": demo, "test": test, "gpu": gpu}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "command",
        choices=commands,
        help="demo: an exact resume, and a relay of frameworks. test: ruff, mypy, pytest. "
        "gpu: check and time the GPU paths, with the torch, Triton, JAX, Optax and pytest of this Python.",
    )
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the demo, or to pytest")
    args = parser.parse_args()
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"mpcore needs Python 3.11 or later; this is {sys.version.split()[0]}.")
    commands[args.command](args.arguments)


if __name__ == "__main__":
    main()
