"""Imports MXNet, which asks for the `np.bool` that NumPy 1.23 warns of and 1.24 removed."""

import importlib.util
import warnings

import numpy as np

if not importlib.util.find_spec("mxnet"):
    raise ModuleNotFoundError(
        "mpcore.mxnet needs MXNet 1.9, which no extra installs, since that could overwrite a CUDA build. Run "
        "`pip install mxnet==1.9.1`, or for a GPU install a build such as mxnet-cu117. See docs/install.md.",
        name="mxnet",
    )

_lent = "bool" not in vars(np)
vars(np).setdefault("bool", bool)
try:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # MXNet is archived: nobody can act on these.
        importlib.import_module("mxnet")
finally:
    if _lent:
        del vars(np)["bool"]
