"""What becomes of a trainer that went into `wrap`."""

from typing import Any

from mxnet.gluon import Trainer


class Replaced(Trainer):  # type: ignore[misc]
    """Another name for the trainer that took its place. On its own it would step unchecked, and save a stale state."""

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("__") else getattr(current(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(current(self), name, value)


def replace(trainer: Trainer, successor: Trainer) -> None:
    trainer._updaters[0].mpcore_successor = successor
    # It must not keep the old slots alive beside the new ones.
    vars(trainer).pop("mpcore_engine", None)
    for updater in filter(None, [*trainer._updaters, getattr(trainer._kvstore, "_updater", None)]):
        updater.states = {}
    trainer.__class__ = Replaced


def current(trainer: Any) -> Any:
    while type(trainer) is Replaced:
        trainer = vars(trainer)["_updaters"][0].mpcore_successor
    return trainer
