"""Sets up this checkout's environments as they are needed, and runs things in them. Standard library only."""

import argparse
import contextlib
import hashlib
import importlib.util
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent

# The extras of the environments in .venvs/: "current" and "oldest" for the tests, and "demo".
CURRENT_EXTRAS = ("torch", "jax", "examples", "dev")
OLDEST_EXTRAS = ("torch", "jax", "demo", "dev-oldest")
DEMO_EXTRAS = ("torch", "jax", "demo")
MXNET = "mxnet==1.9.1"
PYTEST = ("-m", "pytest", "-q", "-n", str(min(os.cpu_count() or 1, 4)))
# The layout, the reference, the manual's links, and the guarantees on PyTorch's generic path.
QUICK_TESTS = (
    *(f"tests/{name}" for name in ("test_imports.py", "test_reference.py", "test_docs.py", "contract")),
    *("-k", "not code_runs and (not contract or torch-generic)"),
)
# What `gpu` runs, one part after the other: the package that it needs, its share of the time, and its arguments.
_TORCH = "tests/on_torch/test_"
GPU_TESTS: dict[str, tuple[Any, ...]] = {
    "the contract": ("jax", 4, "--ignore=tests/contract/test_config.py", "tests/contract"),  # It needs more parsers.
    "PyTorch": ("triton", 3, *(f"{_TORCH}{name}.py" for name in ("triton", "gradients", "true_scale"))),
    "apex": ("triton", 2, "tests/on_torch/apex", "--ignore=tests/on_torch/apex/test_scripts.py"),
    "DDP and FSDP2": ("triton", 3, f"{_TORCH}sharded.py", "-k", "on_one_gpu"),
    "the trainers": ("lightning", 2, f"{_TORCH}trainers.py"),
    "JAX": ("jax", 3, *(f"tests/on_jax/test_{name}.py" for name in ("autocast", "cast", "from_rule", "wrap"))),
    "MXNet's kernels": ("cupy", 1, "tests/core/test_cuda_c.py"),
    "audit": ("torch", 1, f"{_TORCH}audit_gpu.py"),
}
GPU_BENCHMARKS: dict[str, tuple[Any, ...]] = {
    "whole steps": ("transformers", 6, "benchmarks/torch_training.py", "--seconds", "1", "--peaks"),
    "PyTorch's step": ("triton", 1, "benchmarks/torch_step.py", "--seconds", "1", "--only", "masters"),
    "JAX's step": ("jax", 2, "benchmarks/jax_step.py", "--seconds", "1"),
}
GPU_SECONDS = 570
MXNET_NEEDS = "Linux on x86-64, and Python 3.11 or 3.12"
HAS_MXNET = (sys.platform, platform.machine()) == ("linux", "x86_64") and sys.version_info < (3, 13)
HAS_OLDEST_TORCH = sys.version_info < (3, 14)  # It has no wheels for a later Python.


def run(*command: str | Path) -> None:
    print("+", *command, flush=True)
    if code := subprocess.run(command, cwd=ROOT, check=False).returncode:
        sys.exit(code)


def environment(name: str, extras: tuple[str, ...], *packages: str) -> Path:
    """The Python of an environment with `extras` and `packages`. It is installed again when the requirements change."""
    folder = ROOT / ".venvs" / name
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    requirements = b"".join((ROOT / file).read_bytes() for file in ("pyproject.toml", "constraints.txt"))
    digest = hashlib.sha256(requirements + os.fsencode(ROOT) + " ".join(packages).encode()).hexdigest()
    stamps = [folder / f"{extra}.installed" for extra in extras]
    if not all(stamp.exists() and stamp.read_text() == digest for stamp in stamps):
        print(f"Setting up {folder}. This takes a few minutes, once.", flush=True)
        venv.create(folder, with_pip=True, symlinks=os.name != "nt")
        pins = () if oldest_torch() in packages else ("-c", "constraints.txt")
        run(python, "-m", "pip", "install", "-q", *pins, "-e", f".[{','.join(extras)}]", *packages)
        for stamp in stamps:
            stamp.write_text(digest)
    return python


def oldest_torch() -> str:
    """The requirement for the oldest release that the package admits."""
    import tomllib  # Not at the top: `main` has a word for a Python that lacks it.

    extras = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    return next(str(each).replace(">=", "==") for each in extras["torch"] if each.startswith("torch>="))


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
            return environment("demo", (*DEMO_EXTRAS, "mxnet"), MXNET)
    print(f"MXNet cannot be installed here, so the demo runs without it. It needs {MXNET_NEEDS}.", flush=True)
    return environment("current", DEMO_EXTRAS)


def demo(arguments: list[str]) -> None:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--out", default="out")
    python = demo_environment()
    run(python, "examples/resume_digits.py", *arguments)
    run(python, "examples/relay.py", "--out", shared.parse_known_args(arguments)[0].out)


def lint() -> Path:
    python = environment("current", CURRENT_EXTRAS)
    run(python, "-m", "ruff", "check", ".")
    run(python, "-m", "ruff", "format", "--check", ".")
    return python


def check(arguments: list[str]) -> None:
    run(lint(), *PYTEST, *QUICK_TESTS, *arguments)


def test(arguments: list[str]) -> None:
    python = lint()
    if sys.platform == "linux":
        install_cuda_compiler(python)
    run(python, "-m", "mypy")
    run(python, *PYTEST, *arguments)
    if not arguments:
        test_oldest()


def test_oldest() -> None:
    """The contract on the oldest torch. MXNet shares that environment, since it needs an old NumPy."""
    if HAS_MXNET:
        python = environment("oldest", (*OLDEST_EXTRAS, "mxnet"), oldest_torch(), MXNET)
        return run(python, *PYTEST, "--mxnet", "tests/core", "tests/contract", "tests/on_mxnet")
    if HAS_OLDEST_TORCH:
        python = environment("oldest", OLDEST_EXTRAS, oldest_torch())
        run(python, *PYTEST, "tests/contract", "-k", "not interpreted")  # Triton's interpreter is slow.
    else:
        print(f"The contract did not run on {oldest_torch()}, which has no build for this Python.")
    print(f"MXNet's tests did not run: they need {MXNET_NEEDS}.")


def gpu(arguments: list[str]) -> None:
    """In this very Python, whose builds of torch and JAX fit its GPU. No part's failure stops the others."""
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    parts, outcomes, end = GPU_TESTS | GPU_BENCHMARKS, {}, time.monotonic() + GPU_SECONDS
    shares = [part[1] for part in parts.values()]
    for place, (name, (package, share, *command)) in enumerate(parts.items()):
        if name in GPU_TESTS:  # The audit profiles, so it has the GPU to itself.
            shared = name != "audit" and importlib.util.find_spec("xdist")
            workers = ["-n", str(min(os.cpu_count() or 1, 12))] if shared else []
            command = ["-m", "pytest", "-q", "--gpu", *workers, *command, *arguments]
        seconds = (end - time.monotonic()) * share / sum(shares[place:])  # What one part saves goes to the rest.
        is_there = importlib.util.find_spec(package)
        outcomes[name] = attempt([sys.executable, *command], seconds) if is_there else f"not run: it needs {package}"
    print(*(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    sys.exit(int(not all(outcome.startswith(("passed", "not run")) for outcome in outcomes.values())))


def attempt(command: list[str], seconds: float) -> str:
    print("+", *command, flush=True)
    with subprocess.Popen(command, cwd=ROOT) as process:
        try:
            return f"failed with status {code}" if (code := process.wait(seconds)) else "passed"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # pytest then reports what it has, and ends its workers.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            process.kill()
            return f"stopped after {seconds:.0f} s"


def main() -> None:
    commands = {"demo": demo, "check": check, "test": test, "gpu": gpu}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "command",
        choices=commands,
        help="demo: an exact resume, and a relay of frameworks. check: ruff and the quick tests. "
        "test: ruff, mypy and all the tests. "
        "gpu: check and time the GPU paths, with the torch, Triton, JAX, Optax and pytest of this Python.",
    )
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the demo, or to pytest")
    args = parser.parse_args()
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"mpcore needs Python 3.11 or later; this is {sys.version.split()[0]}.")
    commands[args.command](args.arguments)


if __name__ == "__main__":
    main()
