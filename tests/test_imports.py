"""Imports run one way, the core imports no framework, and no module uses what another keeps private."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FRAMEWORKS = {"torch": {"torch"}, "jax": {"jax", "optax", "flax"}, "mxnet": {"mxnet"}}

# What each part may import, beside itself. "values" are the modules at the top of the package.
_CORE = {"values", "rules", "dialects", "kernels", "checkpoint"}
ALLOWED = {
    "values": set(),
    "rules": {"values"},
    "dialects": {"values", "rules"},
    "config": {"values", "checkpoint"},  # For writing a file atomically.
    "kernels": {"values", "rules"},
    "checkpoint": {"values", "rules", "dialects"},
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


LAYERS = ["_base", "_weights", "_model", "_step", "_state", "top", "integrations"]
TOP = {"_optimizer", "_wrap", "_save", "_load"}
# Names with an underscore that are others' interface: Python's, apex's for scripts, and the trainers' for subclasses.
NOT_PRIVATE = {"_replace", "_asdict", "_fields", "_make", "_getframe"}
FOREIGN = {
    "apex": {"_amp_stash", "_amp_state", "_overflow_buf", "_loss_scale", "_disable_casts", "_deactivate"},
    "accelerate.py": {"_models", "_optimizers", "_is_overflow"},
    "transformers.py": {"_wrap_model", "_load_from_checkpoint"},
}


def layer_of(name):
    return LAYERS.index(name if name in LAYERS else "top" if name in TOP else "integrations")


def in_torch(file):
    return file.relative_to(ROOT / "adapters/torch").parts[0]


def test_the_layers_of_the_pytorch_adapter_import_only_downwards():
    upwards = {
        (file.name, module)
        for file in files_of("torch")
        for module in imports(file)
        if module.startswith("mpcore.torch.")
        and layer_of(module.split(".")[2]) > layer_of(in_torch(file).removesuffix(".py"))
    }
    assert upwards == {("_optimizer.py", "mpcore.torch._audit.diagnose.diagnose")}  # It needs only an engine.


@pytest.mark.parametrize("part", ["torch", "jax", "mxnet"])
def test_no_modules_of_an_adapter_import_each_other(part):
    names = {".".join(("mpcore", *x.relative_to(ROOT / "adapters").with_suffix("").parts)): x for x in files_of(part)}
    needs = {
        name: {module if module in names else module.rpartition(".")[0] for module in imports(file)} & names.keys()
        for name, file in names.items()
    }
    assert len(list(TopologicalSorter(needs).static_order())) == len(names)


def private_names(file):
    """Those that the file takes from elsewhere."""
    nodes = list(ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
    is_self = lambda node: isinstance(node, ast.Name) and node.id in ("self", "cls")  # noqa: E731
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if is_self(node.value) and isinstance(node.ctx, ast.Store)}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    used = {node.attr for node in attributes if not is_self(node.value)} - own
    for module in imports(file):
        *path, name = module.split(".")
        is_our_file = module.startswith("mpcore.") and any(ROOT.glob(f"[am]*/**/{name}.py"))
        used |= set() if is_our_file else {name} if module.startswith("mpcore.") else {*path, name}
    return {name for name in used if name.startswith("_") and not name.startswith("__")} - NOT_PRIVATE


def test_the_pytorch_adapter_uses_private_names_in_one_file():
    found = {file: private_names(file) - FOREIGN.get(in_torch(file), set()) for file in files_of("torch")}
    assert found.pop(ROOT / "adapters/torch/_base/internals.py")
    assert not sorted(f"{file.name}: {name}" for file, names in found.items() for name in names)
