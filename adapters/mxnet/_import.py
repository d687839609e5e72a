"""Imports MXNet, which asks for the `np.bool` that NumPy 1.23 warns of and 1.24 removed."""

import importlib
import warnings

import numpy as np

_lent = "bool" not in vars(np)
vars(np).setdefault("bool", bool)
try:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # MXNet is archived: nobody can act on these.
        importlib.import_module("mxnet")
finally:
    if _lent:
        del vars(np)["bool"]
