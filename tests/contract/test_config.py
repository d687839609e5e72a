"""One config file gives one sequence of scales, whatever the back end."""

import warnings

import pytest

import mpcore
from tests.contract import INF

# By hand: the second overflow is the first to back off, 4 is the floor, and growth restores the hysteresis.
OVERFLOW = [0, 0, 1, 1, 1, 1, 0, 0, 1, 0, 1]
SCALES = [8, 16, 16, 8, 4, 4, 4, 8, 8, 8, 4]
FILES = {
    "policy.toml": 'dtype = "fp16"\n[loss_scale]\ninit_scale = 8\ngrowth_interval = 2\nhysteresis = 2\nmin_scale = 4\n',
    "ds.json": '{"fp16": {"enabled": true, "initial_scale_power": 3, "loss_scale_window": 2, "min_loss_scale": 4}}',
}


@pytest.mark.parametrize("name", FILES)
def test_one_file_gives_the_same_scales_on_every_back_end(backend, name, tmp_path):
    (tmp_path / name).write_text(FILES[name])
    with warnings.catch_warnings(action="ignore"):
        policy = mpcore.Policy.load(tmp_path / name)
    run, scales = backend.start({"w": [1]}, precision=policy), []
    for overflow in OVERFLOW:
        run.step({"w": [INF if overflow else 0]})
        scales.append(run.stats.scale)
    assert scales == SCALES
