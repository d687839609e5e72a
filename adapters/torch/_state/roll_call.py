"""A rank that cannot see a folder skips `load`. The others must not wait for it until their group's timeout."""

import time

from torch import distributed

from mpcore._errors import CheckpointError
from mpcore.checkpoint import folder
from mpcore.torch._state.board import Board, has_peers

GRACE = 20.0  # Seconds for a rank that has found a folder empty to come to the load all the same.
_JOB = "/"  # These notes hold for any folder, since the ranks' paths may differ.


def note_empty() -> None:
    if has_peers():
        Board(_JOB).write(f"comes/{distributed.get_rank()}", False)


def note_save() -> None:
    """From now on, a folder that a rank has found empty may no longer be."""
    Board(_JOB).write("has saved", True)


def expect_all() -> None:
    """Before a load's first collective. Each rank looks after the next one, so that many do not flood the store."""
    board, rank = Board(_JOB), distributed.get_rank()
    other, end = (rank + 1) % distributed.get_world_size(), time.monotonic() + GRACE
    tells_nothing = board.read("has saved") or board.read(f"comes/{rank}") is False  # It is empty here too.
    board.write(f"comes/{rank}", True)
    if tells_nothing:
        return
    while not (comes := board.read(f"comes/{other}")) and not board.is_gone and time.monotonic() < end:
        time.sleep(board.pause)
    if comes is False:
        raise CheckpointError(
            f"rank {other} has found its folder empty, and does not load. Put the folder on a file system that all "
            "ranks share."
        )


folder.on_empty.append(note_empty)
