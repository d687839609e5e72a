"""The trial of one framework, in a process of its own: a broken one may crash or hang as it is imported."""

import importlib
import json
import traceback
import warnings
from typing import Any

import numpy as np

from mpcore._dtypes import Array
from mpcore._errors import show

MARK = "mpcore doctor: "  # Frameworks print too.
RATE = 0.125


def main(framework: str) -> None:
    """Prints what it learns at once, so that a crash loses only the rest."""
    try:
        adapter = importlib.import_module(f"mpcore.{framework}._doctor")
        _tell(build=adapter.build())
        for device, description in adapter.devices().items():
            _tell(device={"name": device, "description": description})
            _tell(result=_tried(adapter, device))
    except Exception as error:
        _tell(error=f"{show(error, 600)} in {traceback.extract_tb(error.__traceback__)[-1].filename}")


def _tried(adapter: Any, device: str) -> dict[str, Any]:
    random = np.random.default_rng(0)
    start, *gradients = random.uniform(0.01, 0.25, (3, 5000)).astype(np.float32) * random.choice([-1, 1], (3, 5000))
    path = None
    try:
        with warnings.catch_warnings(action="ignore"):  # The path says why a kernel was given up.
            stats, found = adapter.train(device, np.float32(start), np.float32(gradients), RATE)
        path = stats.path
        if path.startswith("generic: the kernel"):
            raise ArithmeticError(path.removeprefix("generic: "))
        if not np.allclose(found, _adam(start, gradients), rtol=0, atol=1e-4):
            raise ArithmeticError("the weights differ from NumPy's")
        if not np.isclose(stats.grad_norm, np.linalg.norm(gradients[-1]), rtol=1e-4):
            raise ArithmeticError("the gradients' norm differs from NumPy's")
    except Exception as error:
        return {"path": path, "error": str(error) if type(error) is ArithmeticError else show(error, 600)}
    return {"path": path, "error": None}


def _adam(weight: Array, gradients: list[Array]) -> Array:
    m = v = np.zeros_like(weight)
    for step, gradient in enumerate(gradients, 1):
        m, v = 0.9 * m + 0.1 * gradient, 0.999 * v + 0.001 * gradient**2
        weight = weight - RATE * m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8)
    return weight


def _tell(**fact: object) -> None:
    print(f"\n{MARK}{json.dumps(fact)}", flush=True)
