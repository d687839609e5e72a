"""Writing a Gluon run as a neutral checkpoint."""

from typing import Any

import numpy as np
from mxnet.gluon import Block, Trainer

from mpcore._access import Access
from mpcore.checkpoint import container, folder, schema
from mpcore.mxnet._snapshot import snapshot
from mpcore.mxnet._tensors import store
from mpcore.mxnet._training import Training


def save(path: container.PathLike, net: Block, trainer: Trainer | None = None, *, extra: Any = None) -> None:
    """Write the run to one safetensors file, which is replaced whole or not at all.

    Args:
        path: The file, or a `Folder`, which gets a new file and by default writes it in the background.
        net: Its masters, other weights and buffers are saved, from its first context.
        trainer: A trainer, wrapped or plain. With it go the hyperparameters, the scheduler and the scaler.
        extra: Numbers, strings, arrays and containers of those, which `load` returns.
    """
    write(path, net, trainer, extra, whole=True)


def write(path: container.PathLike, net: Block, trainer: Trainer | None, extra: Any, *, whole: bool) -> None:
    with container.about(path, "save"), (training := Training(net, trainer)).entering(Access.reading):
        contents = snapshot(training, extra, whole)
        with folder.destination(path) as put:
            put(*schema.flatten(contents, store))
    schema.warn_of_spoiled([name for name, x in contents.buffers.items() if not np.isfinite(x.tensor.fetch()).all()])
