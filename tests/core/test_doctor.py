"""`mpcore doctor`, with frameworks that work, are absent and are broken."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from mpcore.cli import doctor, probe
from tests.core.test_cli import run  # noqa: F401


def test_the_real_frameworks_pass(request, capsys):
    """In this process, which spares their imports."""
    for framework in ["mxnet"] if request.config.getoption("mxnet") else ["torch", "jax"]:
        probe.main(framework)
        assert f'{{"path": "{"xla" if framework == "jax" else "numba"}", "error": null}}' in capsys.readouterr().out


def test_absent_and_broken_frameworks_are_reported_within_80_columns(run, tmp_path, monkeypatch):  # noqa: F811
    (tmp_path / "torch.py").write_text(
        "print('noise'); raise OSError('libcudnn.so.9: \\x1b[2J' + 'no such file ' * 20)"
    )
    (tmp_path / "jax.py").write_text("import os; os.write(2, b'last \\xff words'); os.kill(os.getpid(), 9)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(doctor, "FRAMEWORKS", ("torch", "jax", "absent"))
    for name in ("torch", "jax"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    report = (result := run("doctor", "--json")).json
    assert (result.code, report["ok"], report["packages"]["numpy"]) == (1, False, np.__version__)
    torch, jax, absent = report["frameworks"].values()
    assert "libcudnn.so.9" in torch["error"]
    assert "killed by signal 9. last" in jax["error"]
    assert (absent["installed"], absent["ok"]) == (False, True)

    monkeypatch.setattr(doctor, "report", lambda: report)
    lines = run("doctor").out.splitlines()
    assert all(len(line) <= 80 and line.isprintable() for line in lines)
    assert lines[-1] == "Found a problem with torch and jax."


@pytest.mark.parametrize(
    ("path", "message"),
    [("triton", "the weights differ"), ("generic: the kernel for cuda:0 failed: X", "the kernel for cuda:0 failed")],
)
def test_a_wrong_or_broken_kernel_fails_the_check(run, path, message, monkeypatch, capsys):  # noqa: F811
    adapter = SimpleNamespace(build=lambda: "1.0", devices=lambda: {"cuda:0": "A GPU"})
    adapter.train = lambda device, start, *_: (SimpleNamespace(path=path), start)
    monkeypatch.setitem(sys.modules, "mpcore.numpy._doctor", adapter)
    probe.main("numpy")
    output = capsys.readouterr().out
    monkeypatch.setattr(doctor, "FRAMEWORKS", ("numpy",))
    monkeypatch.setattr(doctor, "_probed", lambda _: (output, None))
    result = run("doctor")
    assert result.code == 1
    assert f"Path      {path.partition(':')[0]}: " in result.out
    assert f"Check     FAILED: {message}" in result.out
