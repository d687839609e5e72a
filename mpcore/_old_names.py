"""Lets pickles of earlier releases find the classes that have moved."""

import sys
from collections.abc import Mapping
from types import ModuleType


def redirect(package: str, moved: Mapping[str, object]) -> None:
    """Make each "module.name" of `package` lead to today's object."""
    for path, value in moved.items():
        module, _, name = f"{package}.{path}".rpartition(".")
        setattr(sys.modules.setdefault(module, ModuleType(module)), name, value)
