"""The report of `mpcore doctor`: what is installed, and whether a step works on each device."""

import json
import os
import platform
import shutil
import subprocess
import sys
import textwrap
from collections.abc import Mapping
from importlib import metadata, util

from mpcore.cli import probe, terminal
from mpcore.cli.terminal import Report

FRAMEWORKS = ("torch", "jax", "mxnet")
PATIENCE = 300  # Seconds for one framework.

# With those whose names go on after a hyphen, such as mxnet-cu117 and jax-cuda12-plugin.
_FAMILIES = ("jax", "mxnet", "triton", "pytorch")
_PACKAGES = (
    "numpy",
    "numba",
    "llvmlite",
    "torch",
    "jaxlib",
    "optax",
    "flax",
    "accelerate",
    "lightning",
    "transformers",
)
_VARIABLES = (
    "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "JAX_PLATFORMS", "MPCORE_CACHE_DIR", "NUMBA_DISABLE_JIT",
    "OMP_NUM_THREADS", "TRITON_INTERPRET", "XLA_FLAGS",
)  # fmt: skip
_WHY = {
    "numba": "fused kernels, since this is a CPU and Numba is installed",
    "triton": "fused kernels, since Triton is installed and runs on this device",
    "cuda": "fused kernels, which MXNet compiles for its GPUs",
    "xla": "XLA fuses the step, on every device",
}
# It finds the modules that this process finds, whatever the working directory holds.
_CODE = "import sys; sys.path[:] = sys.argv[2:]; from mpcore.cli import probe; probe.main(sys.argv[1])"
_LABEL = 14


def report() -> Report:
    found = {str(each.name).lower().replace("_", "-"): each for each in reversed(list(metadata.distributions()))}
    wanted = (name for name in sorted(found) if name in _PACKAGES or name.partition("-")[0] in _FAMILIES)
    frameworks = {name: _framework(name) for name in FRAMEWORKS}
    return {
        "ok": all(each["ok"] for each in frameworks.values()),
        "mpcore": found["mpcore"].version if "mpcore" in found else None,
        "python": platform.python_version(),
        "system": platform.platform(),
        "cores": os.cpu_count(),
        "packages": {name: found[name].version for name in wanted},
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "frameworks": frameworks,
    }


def _framework(name: str) -> Report:
    spec = util.find_spec(name)
    made: Report = {"ok": True, "installed": bool(spec and spec.origin), "build": None, "devices": [], "error": None}
    if not made["installed"]:
        return made
    output, made["error"] = _probed(name)
    for line in output.splitlines():
        if line.startswith(probe.MARK):
            fact = json.loads(line.removeprefix(probe.MARK))
            if "device" in fact:
                made["devices"].append(fact["device"] | {"path": None, "why": None, "error": "it did not end"})
            elif "result" in fact:
                path, _, why = (fact["result"]["path"] or "").partition(": ")
                made["devices"][-1] |= fact["result"] | {"path": path or None, "why": why or _WHY.get(path)}
            else:
                made |= fact
    return made | {"ok": not made["error"] and not any(device["error"] for device in made["devices"])}


def _probed(name: str) -> tuple[str, str | None]:
    """What the probe printed, and why it did not end well."""
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # A job may be running on the GPU.
    command = [sys.executable, "-c", _CODE, name, *sys.path]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, timeout=PATIENCE)
    except subprocess.TimeoutExpired as error:
        return (error.stdout or b"").decode(errors="replace"), f"it did not answer within {PATIENCE} seconds"
    how = f"was killed by signal {-done.returncode}" if done.returncode < 0 else f"exited with {done.returncode}"
    last_words = " ".join(done.stderr.decode(errors="replace").split())[-400:]
    return done.stdout.decode(errors="replace"), f"its process {how}. {last_words}".strip() if done.returncode else None


def view(report: Report) -> None:
    _facts(
        {
            "mpcore": report["mpcore"] or "not installed",
            "Python": report["python"],
            "System": f"{report['system']}, {report['cores']} cores",
            "Packages": ", ".join(f"{name}=={version}" for name, version in report["packages"].items()),
            "Environment": ", ".join(f"{name}={value}" for name, value in report["environment"].items()),
        }
    )
    for name, framework in report["frameworks"].items():
        terminal.line("")
        _facts({name: framework["build"] or ("cannot be used" if framework["installed"] else "not installed")})
        for device in framework["devices"]:
            _facts(
                {
                    f"  {device['name']}": device["description"],
                    "    Path": device["path"] and f"{device['path']}: {device['why']}",
                    "    Check": f"FAILED: {device['error']}" if device["error"] else "passed: Adam agrees with NumPy",
                }
            )
        _facts({"  Error": framework["error"]})
    terminal.line("")
    if failed := [name for name, framework in report["frameworks"].items() if not framework["ok"]]:
        terminal.line(f"Found a problem with {' and '.join(failed)}.", "red")
    elif any(framework["installed"] for framework in report["frameworks"].values()):
        terminal.line("No problem found.", "green")
    else:
        terminal.line("No framework is installed. The other commands need none.")


def _facts(pairs: Mapping[str, str | None]) -> None:
    """Wrapped in a pipe too, since this output is meant to be pasted."""
    width = max(min(shutil.get_terminal_size().columns, 80), 2 * _LABEL)
    for label, text in pairs.items():
        rows = textwrap.TextWrapper(width, f"{label} ".ljust(_LABEL), " " * _LABEL, break_on_hyphens=False)
        for row in rows.wrap(terminal.plain(text or "")):
            terminal.line(row)
