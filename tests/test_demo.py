"""`dev.py`: what each of its commands installs and runs."""

import sys

import pytest

import dev


@pytest.mark.parametrize(("supported", "installs"), [(True, True), (True, False), (False, False)])
def test_the_demo_goes_on_without_mxnet_and_says_so(supported, installs, monkeypatch, capsys):
    commands = []
    monkeypatch.setattr(dev, "HAS_MXNET", supported)
    monkeypatch.setattr(dev, "run", lambda *command: commands.append(command))
    monkeypatch.setattr(
        dev, "environment", lambda name, extras, *_: name if installs or "mxnet" not in extras else sys.exit(1)
    )
    dev.demo(["--steps", "5", "--out", "here"])
    python = "demo" if installs else "current"
    assert commands == [
        (python, "examples/resume_digits.py", "--steps", "5", "--out", "here"),
        (python, "examples/relay.py", "--out", "here"),
    ]
    assert ("MXNet cannot be installed" in capsys.readouterr().out) != installs


@pytest.fixture
def commands(monkeypatch, tmp_path):
    """What is run in a checkout whose package admits torch 2.3."""
    (tmp_path / "pyproject.toml").write_text('project.optional-dependencies.torch = ["numba>=1", "torch>=2.3"]')
    (tmp_path / "constraints.txt").touch()
    monkeypatch.setattr(dev, "ROOT", tmp_path)
    monkeypatch.setattr(dev, "HAS_OLDEST_TORCH", True)
    monkeypatch.setattr(dev, "install_cuda_compiler", lambda python: None)
    monkeypatch.setattr(dev.venv, "create", lambda folder, **_: folder.mkdir(parents=True, exist_ok=True))
    found = []
    monkeypatch.setattr(dev, "run", lambda *command: found.append(command))
    return found


@pytest.mark.parametrize("has_mxnet", [True, False])
def test_the_contract_runs_on_the_oldest_torch_which_the_demo_does_not_install(commands, has_mxnet, monkeypatch):
    monkeypatch.setattr(dev, "HAS_MXNET", has_mxnet)
    dev.test([])
    install, pytest_run = commands[-2:]
    assert ("torch==2.3" in install, "constraints.txt" in install, dev.MXNET in install) == (True, False, has_mxnet)
    assert (pytest_run[0], "tests/contract" in pytest_run, "--mxnet" in pytest_run) == (install[0], True, has_mxnet)
    dev.demo([])
    assert [command for command in commands if "torch==2.3" in command] == [install]
    assert commands[-1][0] != install[0]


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
