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


def test_the_gpu_command_reports_every_part_when_one_fails_or_hangs(monkeypatch, capsys):
    programs = {"fails": "raise SystemExit(3)", "hangs": "import time; time.sleep(60)", "works": "pass"}
    parts = {name: ("json", 1, "-c", code) for name, code in programs.items()} | {"lacks": ("no_such_package", 1)}
    for name, value in {"GPU_TESTS": {}, "GPU_BENCHMARKS": parts, "GPU_SECONDS": 4}.items():
        monkeypatch.setattr(dev, name, value)
    monkeypatch.setenv("PYTHONPATH", "")
    with pytest.raises(SystemExit, match="1"):
        dev.gpu([])
    outcomes = [line.split()[1] for line in capsys.readouterr().out.splitlines()[-4:]]
    assert outcomes == ["failed", "stopped", "passed", "not"]
