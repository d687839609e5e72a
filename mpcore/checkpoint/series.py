"""The numbered files of a `Folder`: their order, the newest whole one, and which may go.

A file's number counts the saves. Clocks differ between machines, and a run may go back to an earlier step.
"""

import errno
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, TypeAlias

from mpcore._errors import CheckpointError, show, show_path, warn
from mpcore.checkpoint import container, partials

Exchange: TypeAlias = Callable[[Any], Sequence[Any]]  # Takes this rank's small plain value, and gives every rank's.
Identity: TypeAlias = tuple[int, int, int]

_NAME = re.compile(r"mpcore-([0-9]{6}|[1-9][0-9]{6,17})(?:-([0-9a-f]{12}))?\.safetensors")


def alone(value: Any) -> Sequence[Any]:
    return [value]


def names(folder: container.PathLike) -> list[str]:
    """Of its checkpoints, the newest first."""
    try:
        with os.scandir(folder) as entries:
            return _newest_first(entry.name for entry in entries if entry.is_file(follow_symlinks=False))
    except (FileNotFoundError, NotADirectoryError):
        return []


def next_name(folder: Path, tag: str | None) -> str:
    """Replicas that save one state have one `tag`, by which they come to the same name without a message."""
    taken = os.listdir(folder)
    for partial in partials.in_folder(folder):
        if _NAME.fullmatch(partial.target) and partial.is_abandoned:
            partial.remove()
        else:
            taken.append(partial.target)
    taken = _newest_first([*taken, *os.listdir(folder)])  # Again, since a write may have ended in between.
    if tag and taken and taken[0].endswith(f"-{tag[:12]}.safetensors"):
        return taken[0]
    return f"mpcore-{_number(taken[0]) + 1 if taken else 1:06}{f'-{tag[:12]}' if tag else ''}.safetensors"


def under_way(folder: Path) -> list[partials.Partial]:
    return [partial for partial in partials.in_folder(folder) if _NAME.fullmatch(partial.target)]


def newest_whole(folder: Path, exchange: Exchange = alone) -> tuple[container.Reader, str, list[str]]:
    """The newest file that is whole for all ranks, open and verified; its name; and why newer ones were passed over."""
    exchange(None)  # Each has waited for its own write.
    passed: dict[str, str] = {}
    while True:
        with ExitStack() as unless_chosen:
            reader, name = _first_whole(folder, passed)
            unless_chosen.callback(reader.close)
            if len(set(choices := exchange(name))) == 1:
                unless_chosen.pop_all()
                return reader, name, list(filter(None, passed.values()))
        if name != _newest_first(choices)[-1]:
            passed[name] = f"{show(name)} is damaged or absent on another rank."


def _first_whole(folder: Path, passed: dict[str, str]) -> tuple[container.Reader, str]:
    """Adds the others to `passed`, each with its reason."""
    while name := next((each for each in names(folder) if each not in passed), None):
        try:
            return _verified(folder / name), name
        except container.TooNew as error:
            raise CheckpointError(f"{show(name)}: {error}") from None
        except CheckpointError as error:
            passed[name] = f"{show(name)}: {str(error).removesuffix(container.WAY_OUT).strip()}"
        except FileNotFoundError:  # A running job has put newer ones in its place.
            passed[name] = ""
    if reasons := list(filter(None, passed.values())):
        raise CheckpointError(
            f"it has no whole checkpoint. {' '.join(reasons[:5])} Restore one from a copy, or move them away to start "
            "afresh."
        )
    raise CheckpointError("it has no checkpoint. Load only if `folder.latest` is not None. All ranks must see it.")


def _verified(path: Path) -> container.Reader:
    with ExitStack() as unless_whole:
        try:
            reader = unless_whole.enter_context(closing(container.Reader(path)))
            reader.verify()
        except OSError as error:
            if error.errno != errno.EIO:  # Such as a missing permission, which says nothing about the file.
                raise
            raise CheckpointError(f"the disk cannot read it: {error.strerror}.") from error
        unless_whole.pop_all()
        return reader


def prune(path: Path, keep: int, whole: set[Identity]) -> None:
    """After `path` is written, remove what is older than `keep` whole files. `whole` remembers those between calls."""
    folder = path.parent
    with suppress(FileNotFoundError):  # Another rank has gone on.
        whole.add(identity(path))
    older, kept = [name for name in names(folder) if _key(name) < _key(path.name)], [path.name]
    while len(kept) < keep < len(kept) + len(older):
        if _is_whole(folder / (name := older.pop(0)), whole):
            kept.append(name)
    if len(kept) < keep:
        return
    for name in older:
        try:
            if container.starts_as_ours(folder / name):
                whole.discard(identity(folder / name))
                (folder / name).unlink()
        except FileNotFoundError:
            pass
        except OSError as error:
            warn(f"The old checkpoint {show_path(folder / name)} could not be removed: {error.strerror}.")
    for partial in under_way(folder):  # Of a job that was killed on another machine. Even whole, it would now go.
        if _key(partial.target) < _key(kept[-1]) and not partial.is_growing:
            partial.remove()


def _is_whole(path: Path, whole: set[Identity]) -> bool:
    with suppress(CheckpointError, OSError):
        if (known := identity(path)) not in whole:
            _verified(path).close()
            whole.add(known)
        return True
    return False


def identity(path: container.PathLike) -> Identity:
    """It changes when the file does. Opening a file makes a network file system ask its server."""
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
    return status.st_ino, status.st_mtime_ns, status.st_size


def _newest_first(candidates: Iterable[str]) -> list[str]:
    return sorted(filter(_NAME.fullmatch, candidates), key=_key, reverse=True)


def _key(name: str) -> tuple[int, str]:
    return _number(name), name


def _number(name: str) -> int:
    return int(name.removesuffix(".safetensors").split("-")[1])
