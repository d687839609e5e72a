import pytest


@pytest.fixture
def none_is_small(monkeypatch):
    """Tiny parameters stand for large ones, and are rounded."""
    monkeypatch.setattr("mpcore.torch._base.modules._SMALL", -1)


@pytest.fixture(params=["param", "copy"])
def master(request, monkeypatch, none_is_small):
    """Runs a test under the default, and again as if the default were 16-bit weights with copies."""
    import mpcore.torch as mp  # Not before the suite has imported Triton.
    from tests.on_torch.driver import under

    wrap = mp.wrap

    def with_master(*args, precision, **options):
        return wrap(*args, precision=under(request.param, precision), **options)

    monkeypatch.setattr(mp, "wrap", with_master)
    return request.param
