"""What a step asks of either path: prepare, measure, apply. Only the last changes the run."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from mpcore._dtypes import Array
from mpcore._scaler import Clip

Gradients: TypeAlias = Sequence[Tensor | None]  # One for each parameter of an optimizer.


class Criteria(NamedTuple):
    """How a step's gradients are to be judged."""

    clip: Clip | None
    scaled: bool  # Whether they are multiplied by the loss scale.


class Decision(NamedTuple):
    """A step that is to be applied. Where a device has decided it, only its `row` knows, and may yet say to skip."""

    row: Callable[[torch.device], Tensor]  # The scaler's control row, for a GPU's kernels.
    begin: Callable[[], None]  # To be called before the first change.
    unscale: float = 1.0
    steps: int = 0  # The run's applied steps, this one included.
    options: Mapping[str, Any] = {}  # For the user's own `step`.
    applied: Tensor | None = None  # Where a device has decided: 1, or 0 for a skip.


class Updater(Protocol):
    def prepare(self, gradients: Gradients, criteria: Criteria) -> None:
        """Do all that may refuse or compile."""

    def measure(self) -> Array:
        """The float64 sum of the squares of each gradient, or of this rank's part of it."""

    def announce(self, decision: Decision) -> None:
        """Run the optimizer's own pre-hooks, which may read the run: no updater has changed it yet."""

    def apply(self, decision: Decision) -> None: ...

    def finish(self) -> None:
        """Once the step is whole, or given up: let go of the gradients."""
