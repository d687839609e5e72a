"""Writing a PyTorch run as a neutral checkpoint."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from mpcore._access import Access
from mpcore._collector import young_collections_only
from mpcore._errors import CheckpointError
from mpcore.checkpoint import container
from mpcore.torch._model.fsdp import together
from mpcore.torch._optimizer import engines_of
from mpcore.torch._state.snapshot import Snapshot
from mpcore.torch._state.training import Training, entering


def save(
    path: container.PathLike,
    model: nn.Module,
    opt: Optimizer | Sequence[Optimizer] | None = None,
    *,
    extra: Any = None,
) -> None:
    """Write the run to one safetensors file, which is replaced whole or not at all.

    If the model is sharded, all its ranks must make this call. Under DDP any may.

    Args:
        path: The file, or a `Folder`, which gets a new file and by default writes it in the background.
        model: Its masters, other weights and buffers are saved.
        opt: An optimizer, wrapped or plain, or a list. With it go the scaler and torch's random generators.
        extra: Numbers, strings, tensors and containers of those, which `load` returns.
    """
    with together(model, CheckpointError) as ranks, container.about(path, "save"), young_collections_only():
        engines = engines_of(model, opt)
        with entering(Access.reading, model, engines):
            snapshot = Snapshot(Training(model, engines), extra, ranks)
            snapshot.write(path)
    snapshot.warn_of_spoiled_buffers()
