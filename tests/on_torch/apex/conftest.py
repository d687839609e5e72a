import sys

import pytest


@pytest.fixture(autouse=True)
def _fresh_global_state(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    _reset()
    yield
    _reset()


def _reset():
    from mpcore.torch.apex import amp  # Only now, since torch imports Triton, which must first be set to interpret.

    amp._amp_state.handle._deactivate()
    vars(amp._amp_state).clear()
    amp._amp_state.__init__()
    for name in [name for name in sys.modules if name.partition(".")[0] in ("apex", "amp_C", "apex_C")]:
        del sys.modules[name]


@pytest.fixture
def device(request):
    return "cuda" if request.config.getoption("gpu") else "cpu"
