"""Imports MXNet, which asks for the `np.bool` that NumPy 1.23 warns of and 1.24 removed."""

import importlib

import numpy as np

_lent = "bool" not in vars(np)
vars(np).setdefault("bool", bool)
try:
    importlib.import_module("mxnet")
finally:
    if _lent:
        del vars(np)["bool"]
