"""A checkpoint as NumPy values, for use without any framework."""

from collections.abc import Mapping
from typing import Any

from mpcore._dtypes import Array
from mpcore._errors import warn
from mpcore._lazy import LazyMapping
from mpcore._policy import Policy
from mpcore.checkpoint import container, folder, schema
from mpcore.checkpoint.tensor import Stored
from mpcore.checkpoint.values import Tagged, resolve


class Checkpoint:
    """A saved run. Tensors are read, and their checksums checked, each time that they are looked up.

    Where several wrapped optimizers were saved, `policy`, `scaler` and `rule` are those of the first.
    """

    def __init__(self, contents: schema.Contents, path: container.PathLike) -> None:
        self._contents, self._path = contents, path
        self._first = next(iter(contents.optimizers), None)

    @classmethod
    def read(cls, path: container.PathLike) -> "Checkpoint":
        """Open a file that an adapter's `save` wrote.

        Args:
            path: The file, or a `Folder`, whose newest whole checkpoint is taken.
        """
        with container.about(path, "read"):
            if not folder.holds_checkpoints(path):
                return cls(schema.read(container.Reader(path)), path)
            reader, _, warning = folder.newest_whole(path)
            if warning:
                warn(warning)
            return cls(schema.read(reader), path)

    def write(self, path: container.PathLike) -> None:
        """Write all of it, whole or not at all.

        Args:
            path: The file, or a `Folder`, in which it becomes the newest checkpoint.
        """
        with container.about(path, "write"), folder.destination(path) as put:
            put(*schema.flatten(self._contents))

    @property
    def weights(self) -> Mapping[str, Array]:
        """The parameters by name: their fp32 masters where they have any."""
        return self._entries(self._contents.weights)

    @property
    def buffers(self) -> Mapping[str, Array]:
        """The model's other tensors by name, such as batch statistics."""
        return self._entries(self._contents.buffers)

    @property
    def slots(self) -> Mapping[str, Mapping[str, Array]]:
        """The optimizers' state, as `slots[parameter][slot]`."""
        states = {name: state for saved in self._contents.optimizers[::-1] for name, state in saved.state.items()}
        return {name: LazyMapping(state.slots, self._numpy) for name, state in states.items()}

    @property
    def averages(self) -> Mapping[str, Array]:
        """The averages of the weights by name, if the run kept any."""
        saved = self._contents.optimizers[::-1]
        return LazyMapping({name: x for each in saved for name, x in each.averages.items()}, self._numpy)

    @property
    def policy(self) -> Policy | None:
        """The policy that the run was saved under."""
        return self._first.progress.policy if self._first else None

    @property
    def scaler(self) -> dict[str, Any] | None:
        """The scaler's `scale`, `clean`, `credit`, `steps`, `skips` and `streak`."""
        return self._first.progress.scaler._asdict() if self._first else None

    @property
    def rule(self) -> dict[str, Any] | None:
        """The `name`, `options` and `last_lr` of the first group's rule, if its optimizer equals one."""
        group = next(iter(self._first.groups), None) if self._first else None
        if group is None or group.rule is None:
            return None
        return {"name": group.rule, "options": resolve(group.options, self._numpy), "last_lr": group.last_lr}

    @property
    def extra(self) -> Any:
        """What was passed to `save` as `extra`."""
        return resolve(self._contents.extra, self._numpy)

    def _entries(self, entries: Mapping[str, schema.Entry]) -> Mapping[str, Array]:
        return LazyMapping({name: entry.tensor for name, entry in entries.items()}, self._numpy)

    def _numpy(self, tensor: Stored | Tagged) -> Any:
        if isinstance(tensor, Tagged):
            return tuple(tensor)
        with container.about(self._path, "read"):
            return tensor.numpy()
