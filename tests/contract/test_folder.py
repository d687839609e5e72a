"""A `Folder` in the place of a path."""

import pytest

import mpcore
from tests.contract import random_arrays, tensors
from tests.contract.test_resume import SHAPES, train
from tests.folders import writes_held


def test_a_background_save_writes_a_plain_ones_bytes_and_the_newest_whole_one_that_fits_is_loaded(
    backend, path, tmp_path
):
    folder, run = mpcore.Folder(tmp_path / "job"), backend.start(random_arrays(SHAPES, 0), "adam")
    train(run, [0])
    run.save(path, extra=1)
    expected = tensors(run, tmp_path)
    with writes_held():
        run.save(folder, extra=1)
        train(run, [1])
    assert folder.latest.read_bytes() == path.read_bytes()
    run.save(folder, extra=2)
    assert run.load(folder) == 2
    folder.latest.write_bytes(path.read_bytes()[:-1])
    with pytest.warns(UserWarning, match="Went back.*cut short"):
        assert run.load(folder) == 1
    assert tensors(run, tmp_path) == expected

    backend.start({"other": [1.0]}, "adam").save(folder)
    with pytest.raises(mpcore.CheckpointError, match="other"):
        run.load(folder)
