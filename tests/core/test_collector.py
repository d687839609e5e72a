import gc

import pytest

from mpcore._collector import young_collections_only


def test_full_collections_wait_for_the_outermost_block_and_come_back_after_an_error():
    def work():
        with young_collections_only():
            with young_collections_only():
                pass
            assert gc.get_threshold()[2] > before[2]
            raise KeyError

    before = gc.get_threshold()
    with pytest.raises(KeyError):
        work()
    assert gc.get_threshold() == before
