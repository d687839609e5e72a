"""The search for a short `keep_fp32` list that mends a model."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

TRIALS = 200  # Past these, the search settles for the best list that it has run.


def search(
    parts: Callable[[str], Mapping[str, int]],
    faults: Mapping[str, float],
    mends: Callable[[list[str]], bool],
    *,
    start: Sequence[str] = ("",),
    limit: int = TRIALS,
) -> list[str]:
    """Paths for which `mends` has held, or none. Trials allowing, none can be dropped or give way to its parts.

    It narrows a list down. Adding the worst layers one by one would not always do: where one overflows, those that
    read its output may need fp32 too, though they show no fault of their own.

    Args:
        parts: The paths just below a path, in order and with their sizes. The model's own path is "".
        faults: How much to suspect some paths.
        start: Paths that are known to mend it. By default everything is in fp32.
    """
    blame: dict[str, float] = {}
    for name, fault in faults.items():
        for path in accumulate(name.split("."), "{}.{}".format):
            blame[path] = max(blame.get(path, 0.0), fault)
    places: dict[str, tuple[int, ...]] = {path: (place,) for place, path in enumerate(start)}
    kept, trials = list(start), 0

    def attempt(remove: list[str], add: list[str]) -> bool:
        nonlocal kept, trials
        candidate = [path for path in kept if path not in remove] + add
        trials += bool(candidate)  # With nothing in fp32 it is known to fail.
        if works := bool(candidate) and trials <= limit and mends(sorted(candidate, key=places.__getitem__)):
            kept = candidate
        return works

    def drop(paths: list[str]) -> None:
        if paths and not attempt(paths, []) and len(paths) > 1:
            drop(paths[: len(paths) // 2])
            drop(paths[len(paths) // 2 :])

    drop(list(start))
    queue = list(kept)
    for path in queue:
        sizes = parts(path)
        places |= {part: (*places[path], place) for place, part in enumerate(sizes)}
        if sizes and attempt([path], list(sizes)):
            # Of two that would each do, the one with more blame stays, or else the smaller.
            drop(sorted(sizes, key=lambda part: (blame.get(part, 0.0), -sizes[part])))
            queue += [part for part in sizes if part in kept]
    return sorted(filter(None, kept), key=places.__getitem__)
