"""The values of a `torch.distributed.checkpoint` folder, laid out as `torch.save` would have had them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mpcore._errors import CheckpointError, listing, show
from mpcore.checkpoint import container
from mpcore.checkpoint.foreign.request import Request
from mpcore.checkpoint.parsers import dcp_folders
from mpcore.checkpoint.parsers.binary import Tree
from mpcore.checkpoint.tensor import Stored


def read(folder: Path, request: Request) -> Tree:
    saved = dcp_folders.read(folder)
    with container.malformed("folder"):
        _check_steps(saved, request)
        top = _with_optimizers(saved.tree)
    # Some trainers put the model's tensors at the top, beside the optimizer.
    weights = {key: value for key, value in top.items() if isinstance(value, Stored)}
    if len(weights) < len(top) and "model" not in top and any("." in key for key in weights):
        top = {"model": weights} | {key: value for key, value in top.items() if key not in weights}
    return Tree(top, saved.checks)


def _check_steps(saved: dcp_folders.Saved, request: Request) -> None:
    """Nothing marks a file as one save's, but the ranks share out the writing of the parameters' step counts."""
    optimizers: dict[Any, dict[str, list[float]]] = {}
    for file, scalars in saved.scalars.items():
        for path, value in scalars:
            name = ".".join(map(str, ("", *path)))
            if name.endswith(".step") and ".state." in name and isinstance(value, Stored | int):
                count = value.numpy().item() if isinstance(value, Stored) else value
                optimizers.setdefault(name.partition(".state.")[0], {}).setdefault(file, []).append(count)
    for counts in optimizers.values():
        files = {each[0]: file for file, each in sorted(counts.items(), reverse=True)}
        if len(files) > 1 and all(len(set(each)) == 1 for each in counts.values()):
            found = " and ".join(f"{show(file)} is at step {step:.0f}" for step, file in sorted(files.items())[:3])
            if any(each[1:] for each in counts.values()):
                raise CheckpointError(
                    f"its shards are from different steps: {found}. Copy all the files of one save. If each rank's "
                    f"parameters really took another number of steps: {dcp_folders.BY_TORCH}"
                )
            request.note("approximate", f"Its shards may be from different steps: {found}.")


def _with_optimizers(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_optimizers, value))
    if not isinstance(value, dict):
        return value
    if isinstance(value.get("param_groups"), list):
        return {"state": {}} | value  # An empty mapping is not saved.
    if any(str(key).startswith("param_groups.") for key in value):
        return _unflattened(value)
    return {key: _with_optimizers(child) for key, child in value.items()}


def _unflattened(flat: Mapping[str, Any]) -> dict[str, Any]:
    """`flatten_optimizer_state_dict` gives each parameter its own group, under `param_groups.NAME.KEY`."""
    names = {key.removeprefix("param_groups.").removesuffix(".lr") for key in flat if key.endswith(".lr")}
    parts: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for key, value in flat.items():
        kind, _, rest = key.partition(".")
        name, _, leaf = rest.rpartition(".")
        if kind not in parts or name not in names:
            raise CheckpointError(
                f"expected a flattened optimizer's state of {listing(sorted(names), 3)}, found {show(key)}. "
                "Save it without `flatten_optimizer_state_dict`."
            )
        parts[kind].setdefault(name, {})[leaf] = value
    groups: dict[str, dict[str, Any]] = {}
    for name, options in parts["param_groups"].items():
        options.pop("param_names", None)
        alike = repr({key: x.numpy().tolist() if isinstance(x, Stored) else x for key, x in options.items()})
        groups.setdefault(alike, options | {"params": []})["params"].append(name)
    return {"state": parts["state"], "param_groups": list(groups.values())}
