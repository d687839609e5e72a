"""The back ends that the contract suite runs on, each named "<framework>-<path>", with "-copy" for 16-bit weights.

An adapter joins the suite with a `tests/on_<framework>/driver.py` whose `activate(path)` is a context manager that
gives a driver. `tests/contract/__init__.py` says what a driver does.
"""

import importlib
import sys

MXNET = ["mxnet-numba", "mxnet-generic", "mxnet-cuda-on-host"]


def declared(*, gpu, mxnet=False):
    if mxnet:  # With the others once each, on the older NumPy and JAX that MXNet brings.
        return [*MXNET, "jax-xla", "torch-numba"]
    if gpu:
        return ["torch-cuda", "torch-cuda-copy", "torch-cuda-generic", "torch-cuda-generic-copy", "jax-cuda"]
    return [
        "jax-xla",
        "torch-numba",
        "torch-numba-copy",
        "torch-generic",
        "torch-generic-copy",
        *(["torch-triton-interpreted"] if sys.platform == "linux" else []),
    ]


def activate(name):
    framework, _, path = name.partition("-")
    return importlib.import_module(f"tests.on_{framework}.driver").activate(path)
