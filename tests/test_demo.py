"""`dev.py demo` runs both examples, with MXNet where it can be installed."""

import sys

import pytest

import dev


@pytest.mark.parametrize(("supported", "installs"), [(True, True), (True, False), (False, False)])
def test_the_demo_goes_on_without_mxnet_and_says_so(supported, installs, monkeypatch, capsys):
    commands = []
    monkeypatch.setattr(dev, "HAS_MXNET", supported)
    monkeypatch.setattr(dev, "run", lambda *command: commands.append(command))
    monkeypatch.setattr(
        dev, "environment", lambda name, extras: name if installs or "mxnet" not in extras else sys.exit(1)
    )
    dev.demo(["--steps", "5", "--out", "here"])
    python = "mxnet" if installs else "current"
    assert commands == [
        (python, "examples/resume_digits.py", "--steps", "5", "--out", "here"),
        (python, "examples/relay.py", "--out", "here"),
    ]
    assert ("MXNet cannot be installed" in capsys.readouterr().out) != installs
