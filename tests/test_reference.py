"""Each public name has a docstring that covers its arguments, and docs/api.md has its true signature."""

import importlib
import inspect
import re

import pytest

from tests.test_package import ROOT, TORCH_MODULES, signature

TRAINERS = [name for name in TORCH_MODULES if "apex" not in name]


def named(owner, names):
    return {name: getattr(owner, name) for name in names if not name.startswith("_")}


def public(module, *classes):
    """By name, with the members of its classes as `Class.member`."""
    found = named(module := importlib.import_module(module), module.__all__)
    for cls in (*classes, *(x for x in found.values() if isinstance(x, type))):
        found |= {f"{cls.__name__}.{name}": x for name, x in named(cls, vars(cls)).items()}
    return {name: x for name, x in found.items() if callable(x) or isinstance(x, property)}


def arguments(value):
    is_made_for_you = isinstance(value, type) and (issubclass(value, Exception) or value.__name__ == "Checkpoint")
    return [] if is_made_for_you or not callable(value) else [*inspect.signature(value).parameters.keys() - {"self"}]


def assert_documented(found):
    texts = {name: value.__doc__ or "" for name, value in found.items()}
    assert [name for name, text in texts.items() if not text] == []
    pairs = [(name, argument) for name, value in found.items() for argument in arguments(value)]
    assert [(name, x) for name, x in pairs if not re.search(rf"`{x}`|^ +\**{x}: ", texts[name], re.MULTILINE)] == []


def assert_in_reference(module, found):
    sections = (ROOT / "docs" / "api.md").read_text(encoding="utf-8").split("\n## ")
    (section,) = (text for text in sections if f"`{module}`" in text.partition("\n")[0])
    cells = " ".join(re.findall(r"^\| (.*?) \|", section, re.MULTILINE)).replace('"', "'")
    listed = dict(re.findall(r"`([\w.]+)(\([^`]*\))?`", cells))
    assert {name for name in found if "." not in name} <= listed.keys()
    for name, written in listed.items():
        (value,) = [found[name]] if name in found else [x for key, x in found.items() if key.endswith(f".{name}")]
        true = re.sub(r"^\(self(, )?", "(", signature(value)) if written else ""
        assert written in (true, re.sub(r"=[^,)]+", "", true)), name  # A long list may leave the defaults out.


def surface_of(module):
    from mpcore.torch._optimizer import MixedOptimizer

    return public(module, *([MixedOptimizer] if module == "mpcore.torch" else []))


@pytest.mark.parametrize("module", ["mpcore", "mpcore.rules", "mpcore.torch", "mpcore.jax", *TRAINERS])
class TestOurOwnNames:
    def test_a_docstring_covers_each_argument(self, module):
        assert_documented(surface_of(module))

    def test_the_reference_has_each_with_its_signature(self, module):
        assert_in_reference(module, surface_of(module))


@pytest.mark.parametrize("module", sorted({*TORCH_MODULES} - {*TRAINERS}))
def test_each_of_apexs_names_has_a_docstring(module):
    assert [name for name, value in public(module).items() if "." not in name and not value.__doc__] == []
