"""Imports run one way, and the core imports no framework."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FRAMEWORKS = {"torch": {"torch"}, "jax": {"jax", "optax", "flax"}, "mxnet": {"mxnet"}}

# What each part may import, beside itself. "values" are the modules at the top of the package.
_CORE = {"values", "rules", "kernels", "checkpoint"}
ALLOWED = {
    "values": set(),
    "rules": {"values"},
    "config": {"values", "checkpoint"},  # For writing a file atomically.
    "kernels": {"values", "rules"},
    "checkpoint": {"values", "rules"},
    **dict.fromkeys(FRAMEWORKS, _CORE),
    "cli": _CORE | {"config"},
}
EXCEPTIONS = {
    ("mpcore/__init__.py", "checkpoint"),  # It only re-exports.
    ("mpcore/__init__.py", "rules"),
    ("mpcore/__main__.py", "cli"),
    ("mpcore/_policy.py", "config"),  # Inside `Policy.load` and `save`.
}


def part_of(module):
    names = module.split(".")
    return names[1] if names[1:] and names[1] in ALLOWED else "values"


def imports(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file}: write the import in full"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def files_of(part):
    if part == "values":
        return list((ROOT / "mpcore").glob("*.py"))
    return list((ROOT / ("adapters" if part in FRAMEWORKS else "mpcore") / part).rglob("*.py"))


@pytest.mark.parametrize("part", ALLOWED)
def test_a_part_imports_only_those_below_it_and_only_its_own_framework(part):
    foreign = set().union(*(names for adapter, names in FRAMEWORKS.items() if adapter != part))
    found = {(file.relative_to(ROOT).as_posix(), module) for file in files_of(part) for module in imports(file)}
    assert found
    assert not {(file, module) for file, module in found if module.partition(".")[0] in foreign}
    ours = {(file, part_of(module)) for file, module in found if module.partition(".")[0] == "mpcore"}
    assert not {(file, other) for file, other in ours if other not in {part, *ALLOWED[part]}} - EXCEPTIONS


def test_every_package_has_its_place():
    assert {file.parent.name for file in ROOT.glob("mpcore/*/__init__.py")} | {"values"} == ALLOWED.keys()
