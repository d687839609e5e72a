"""The two ends of a scaled backward pass, for all the optimizers that it serves."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mpcore.torch.apex._scaler import LossScaler

if TYPE_CHECKING:
    from mpcore.torch.apex._stash import Stash


def begin(stashes: Sequence["Stash"], scaler: LossScaler, loss_id: int) -> float:
    """Returns the scale for the loss."""
    scale, taken = float(scaler.loss_scale()), set[int]()
    for stash in stashes:
        stash.open(scale, taken)
        stash.unchecked = scaler, loss_id
        if stash is not stashes[-1]:
            taken.update(map(id, stash.engine.part.parameters))
    return scale


def finish(stashes: Sequence["Stash"], scaler: LossScaler, loss_id: int, *, check: bool = True) -> None:
    """Unscale, adjust the scale, and arm the skip."""
    if not (stashes := [stash for stash in stashes if stash.unchecked]):  # They have stepped inside the block.
        return
    scaler.clear_overflow_state()
    for stash in stashes:
        stash.unchecked, stash.unsynced = None, False
        if not stash.gradients.close(checked=check):
            scaler._overflow_buf.fill_(1)
    if check and scaler.update_scale():
        change = "reducing loss scale to" if scaler.dynamic else "keeping loss scale at"
        for stash in stashes:
            stash.skip = f"Gradient overflow.  Skipping step, loss scaler {loss_id} {change} {scaler.loss_scale()}"
