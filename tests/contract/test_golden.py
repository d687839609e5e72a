"""What each adapter saved under format version 1 goes on. Never write these files again."""

from pathlib import Path

import pytest

from tests.contract import fixed

DATA = Path(__file__).parents[1] / "data"


def test_a_run_of_version_1_goes_on(backend, request):
    framework = request.node.callspec.params["backend"].partition("-")[0]
    run = backend.start({"w": [0, 0]}, "adam", precision=fixed(1024), lr=0.125)
    assert run.load(DATA / f"golden-v1-{framework}.safetensors") == {"epoch": 3}
    # It began at (1.0001, 2), skipped a step, and took one on gradients of 1. Fresh moments would undo that step.
    run.step({"w": [-1, -1]})
    assert (run.stats.scale, run.stats.steps, run.stats.skips) == (512, 2, 1)
    assert run.masters()["w"] == pytest.approx([0.8751 + 0.125 / 19, 1.875 + 0.125 / 19], abs=1e-5)
