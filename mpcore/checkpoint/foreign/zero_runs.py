"""The flat pieces of ZeRO's ranks, joined into what `torch.save` would have had of the same run in fp32."""

import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpcore._dtypes import Array
from mpcore._errors import CheckpointError, listing, show
from mpcore._policy import Policy
from mpcore._stats import Progress
from mpcore.checkpoint import container
from mpcore.checkpoint.foreign import evidence, scalers
from mpcore.checkpoint.foreign.request import Request
from mpcore.checkpoint.foreign.torch_optimizers import RECORD, number
from mpcore.checkpoint.parsers import zero_folders
from mpcore.checkpoint.parsers.binary import HEAD, InFile, Located, Tree, allocate, checked_shape
from mpcore.checkpoint.parsers.zero_folders import BY_DEEPSPEED, Ranks
from mpcore.checkpoint.tensor import Stored
from mpcore.dialects.torch_optimizers import DECOUPLED

# What the model's file says of DeepSpeed's own layout. The rest is the user's, or counts that they may need.
_LAYOUT = (
    *("module", "optimizer", "buffer_names", "param_shapes", "shared_params", "frozen_param_shapes"),
    *("frozen_param_fragments", "sparse_tensor_module_names", "csr_tensor_module_names", "dp_world_size"),
    *("mp_world_size", "checkpoint_parallel_dimensions", "universal_checkpoint_info", "ds_config", "ds_version"),
)
_ONE_SAVE = "Copy all the files of one save."


class _Cut(NamedTuple):
    """Where a parameter lies in the ranks' flat tensors."""

    shape: tuple[int, ...]
    ranges: list[tuple[int, int, int]]  # In its order: a rank, a first element there, and a count.

    def of(self, flats: Sequence[InFile]) -> Located:
        dtype, size = flats[0].dtype, math.prod(self.shape)

        def fetch() -> Array:
            whole, done = allocate(dtype, (size,)), 0
            for rank, start, count in self.ranges:
                flats[rank].slice(start, count).copy_to(whole[done : (done := done + count)])
            return whole.reshape(self.shape)

        def head() -> Array:
            first = allocate(dtype, (0,))
            for rank, start, count in self.ranges:
                if len(first) < HEAD:
                    first = np.concatenate([first, flats[rank].slice(start, count).head()])
            return first[:HEAD]

        return Located(dtype, self.shape, fetch, head, object())


def read(folder: Path, request: Request) -> Tree:
    with container.malformed("ZeRO folder"):
        ranks = zero_folders.read(folder)
        first = next(iter(ranks.models.values()))
        buffers = frozenset(first.get("buffer_names", ()))
        return Tree(_Run(ranks, request).top() if ranks.stage else first, ranks.checks, buffers)


def alone(tree: Any, request: Request) -> Any:
    """What a single file of ZeRO's gives: at best the rounded weights."""
    module, groups = tree.get("module", {}), tree.get("param_shapes", ())
    shapes = [(module.get(name), shape) for group in _listed(groups) for name, shape in group.items()]
    if not shapes or any(tensor is not None and tensor.shape != tuple(shape) for tensor, shape in shapes):
        raise CheckpointError(
            "it is one rank's part of a DeepSpeed ZeRO checkpoint, and holds no whole weights. Name its folder."
        )
    request.note(
        "approximate",
        "This is only the model's file of a DeepSpeed ZeRO checkpoint. The fp32 masters and the optimizer's state "
        "are in the optim_states files: name their folder to get those.",
    )
    return {"module": module} | _extra(tree)


def _listed(groups: Any) -> list[dict[str, Any]]:
    return [groups] if isinstance(groups, dict) else list(groups)


def _extra(model: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in model.items() if key not in _LAYOUT and value is not None}


class _Run:
    def __init__(self, ranks: Ranks, request: Request) -> None:
        self._ranks, self._request, self._is_third = ranks, request, ranks.stage == 3
        self._model, self._first = (next(iter(each.values())) for each in (ranks.models, ranks.optimizers))
        masters, inner = (
            ("fp32_flat_groups", "optimizer_state_dict")
            if self._is_third
            else ("single_partition_of_fp32_groups", "base_optimizer_state")
        )
        self._inners = {name: saved.get(inner) for name, saved in ranks.optimizers.items()}
        self._check_steps()
        # Each flat group's tensors, by rank.
        self._masters = [_flat(x) for x in zip(*(saved[masters] for saved in ranks.optimizers.values()), strict=True)]
        shapes = _listed(self._model["param_shapes"])
        gaps = self._first.get("param_alignment_paddings") or [[0] * len(group) for group in shapes]
        self._cuts = [self._cut(*each) for each in zip(shapes, gaps, self._masters, strict=True)]

    def top(self) -> dict[str, Any]:
        top = {"module": self._module()} | _extra(self._model)
        return top | ({"optimizer": saved} if (saved := self._optimizer()) else {})

    def _cut(self, shapes: Mapping[str, Any], gaps: Sequence[int], flats: Sequence[InFile]) -> dict[str, _Cut]:
        """Stage 3 gives each rank a part of every parameter. The others join a group, and give each a part of that."""
        cuts, at, ranks = {}, 0, len(flats)
        starts = [0, *accumulate(flat.shape[0] for flat in flats)]
        for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
            size = math.prod(shape := checked_shape(shape))
            if self._is_third:
                cuts[name] = _Cut(shape, _shares(size, ranks, at))
                at += -(-size // ranks)
                continue
            holders = range(bisect_right(starts, at) - 1, min(bisect_right(starts, at + size - 1), ranks))
            spans = ((k, max(at, starts[k]), min(at + size, starts[k + 1])) for k in holders)
            cuts[name] = _Cut(shape, [(k, start - starts[k], end - start) for k, start, end in spans if start < end])
            at += size + gap
        fits = all(x.shape == (at,) for x in flats) if self._is_third else starts[-1] - at < 2 * ranks
        if not fits or any(sum(count for *_, count in x.ranges) != math.prod(x.shape) for x in cuts.values()):
            raise CheckpointError(
                f"the ranks' masters do not have the size of {listing(shapes, 3)}, so ZeRO's files are of different "
                f"models, or of an unknown layout. {BY_DEEPSPEED}"
            )
        return cuts

    def _module(self) -> dict[str, Any]:
        saved: dict[str, Any] = self._model["module"]
        whole = self._frozen() if self._is_third else {}
        whole |= {name: cut.of(flats) for name, cut, flats in self._trained()}
        if not self._is_third and (edited := self._edited()):
            whole = {name: master for name, master in whole.items() if name not in edited}
            self._request.note(
                "approximate",
                f"The masters of {listing(edited, 3)} do not round to their weights, so the weights stand.",
            )
        tied = {saved[name].place: x for name, x in whole.items() if not self._is_third and _is_placed(saved.get(name))}
        whole = {name: tied[x.place] for name, x in saved.items() if _is_placed(x) and x.place in tied} | whole
        shared = dict(self._model.get("shared_params") or {})
        whole |= {alias: whole[name] for alias, name in shared.items() if name in whole}
        kept = {*whole, *self._model.get("buffer_names", ())}
        absent = [k for k, x in saved.items() if k not in kept and isinstance(x, Stored) and x.shape in ((0,), (1,))]
        if self._is_third and absent:
            self._request.note("lost", f"ZeRO saved no values of {listing(absent)}, which the optimizer did not hold.")
            saved = {name: value for name, value in saved.items() if name not in absent}
        return saved | whole

    def _trained(self) -> Iterator[tuple[str, _Cut, list[InFile]]]:
        groups = zip(self._cuts, self._masters, strict=True)
        return ((name, cut, flats) for cuts, flats in groups for name, cut in cuts.items())

    def _frozen(self) -> dict[str, Located]:
        whole = {}
        for name, shape in (self._model.get("frozen_param_shapes") or {}).items():
            flats = _flat([model["frozen_param_fragments"][name] for model in self._ranks.models.values()])
            cut = _Cut(shape := checked_shape(shape), _shares(math.prod(shape), len(flats), 0))
            if any(flats[rank].shape[0] < count for rank, _, count in cut.ranges):
                raise ValueError(f"the ranks lack a part of {show(name)}")
            whole[name] = cut.of(flats)
        return whole

    def _edited(self) -> dict[str, None]:
        """The weights that changed after the step. If that is most of a rank's, its file is of another step."""
        edited: dict[str, None] = {}
        balance: Counter[int] = Counter()
        for name, cut, flats in self._trained():
            weight, done = self._model["module"].get(name), 0
            for rank, start, count in cut.ranges if isinstance(weight, InFile) and weight.shape == cut.shape else ():
                agrees = evidence.rounds_to(flats[rank].slice(start, count), weight.slice(done, count))
                balance[rank] += min(count, HEAD) * (1 if agrees else -1)
                edited |= {} if agrees else {name: None}
                done += count
        if others := [name for rank, name in enumerate(self._ranks.optimizers) if balance[rank] < 0]:
            raise CheckpointError(
                f"the masters in {listing(others, 2)} do not round to the weights in {listing(self._ranks.models)}, so "
                f"the files are from different steps. {_ONE_SAVE}"
            )
        return edited

    def _check_steps(self) -> None:
        done = {name: model.get("global_steps") for name, model in self._ranks.models.items()}
        counts = {name: _count(inner) for name, inner in self._inners.items()}
        (model, total), (optimizer, count) = next(iter(done.items())), next(iter(counts.items()))
        release = [*map(int, re.findall(r"[0-9]{1,9}", str(self._model.get("ds_version"))))]
        is_ahead = None not in (total, count) and count > total + (release < [0, 14])  # Those step as they start.
        for each in (done, counts, {model: total, optimizer: count} if is_ahead else {}):
            if len(files := {step: name for name, step in reversed(each.items())}) > 1:
                found = " and ".join(f"{show(name)} is at step {step or 0}" for step, name in list(files.items())[-2:])
                raise CheckpointError(f"ZeRO's files are from different steps: {found}. {_ONE_SAVE}")
        if None not in (total, count) and count < (applied := total - self._model.get("skipped_steps", 0)):
            self._request.note(
                "approximate",
                f"DeepSpeed counted {applied} steps, and its optimizer {count}. Unless that was started afresh "
                "meanwhile, the files are from different steps.",
            )

    def _optimizer(self) -> dict[str, Any] | None:
        inners, request = list(self._inners.values()), self._request
        states = [self._state(inners, k) for k in range(len(self._cuts))] if isinstance(inners[0], dict) else [None]
        if None in states:
            found = "optimizer's state is in ZeRO's elastic form, or is not of its parameters' shapes"
            if request.wants_state and not request.tolerant:
                raise CheckpointError(f"the {found}. Run `mpcore convert` with --weights-only for the masters.")
            if request.wants_state:
                request.note("approximate", f"The {found}, and is left out.")
            return None
        cuts, groups = iter(self._cuts), []
        for group in inners[0]["param_groups"]:
            names = [name for _ in group["params"] for name in next(cuts)]
            own = {key: value for key, value in group.items() if key != "param_names"}
            groups.append(self._decided(own) | {"params": names})
        groups[0][RECORD] = {"version": 1, "progress": self._progress().to_plain()}
        if request.wants_state and (clip := self._model.get("ds_config", {}).get("gradient_clipping")):
            request.note(
                "exact", f"DeepSpeed clipped the gradients' norm. To go on so, wrap with clip_norm={show(clip)}."
            )
        return {"state": {name: x for state in states for name, x in (state or {}).items()}, "param_groups": groups}

    def _state(self, inners: Sequence[Any], index: int) -> dict[str, Any] | None:
        """That of one flat group's parameters, unless it is not element by element."""
        keys = [key for group in inners[0]["param_groups"] for key in group["params"]]
        if len(keys) != len(self._cuts):
            return None
        entries, slots = [inner["state"].get(keys[index], {}) for inner in inners], {}
        for key, value in entries[0].items():
            if isinstance(value, Stored) and value.shape and key != "step":
                each = zip((entry[key] for entry in entries), self._masters[index], strict=True)
                if any(x.dtype not in evidence.FLOATS or x.shape[1:] or x.shape < master.shape for x, master in each):
                    return None
                slots[key] = _flat([entry[key] for entry in entries])
        cuts = self._cuts[index] if entries[0] else {}
        return {name: entries[0] | {key: cut.of(flats) for key, flats in slots.items()} for name, cut in cuts.items()}

    def _decided(self, group: dict[str, Any]) -> dict[str, Any]:
        """The groups of DeepSpeed's own Adams do not say whether the decay is decoupled. Its config does."""
        config = self._model.get("ds_config", {}).get("optimizer") or {}
        kind = str(config.get("type")).lower()
        if kind not in ("adam", "adamw") or DECOUPLED in group or not group.get("bias_correction", True):
            return group
        decoupled = kind == "adamw" or bool(config.get("params", {}).get("adam_w_mode", True))
        own = {key: value for key, value in group.items() if key != "bias_correction"}
        return {"amsgrad": False} | own | {DECOUPLED: decoupled}

    def _progress(self) -> Progress:
        weights = (self._model["module"].get(name) for cuts in self._cuts for name in cuts)
        precision = next((evidence.HALF[x.dtype] for x in weights if x and x.dtype in evidence.HALF), None)
        scaler = self._first.get("loss_scaler")
        if isinstance(scaler, dict) and (precision == "fp16" or scaler.get("cur_scale", 1) != 1):  # Or under autocast.
            progress = scalers.read(scaler, precision, self._request)
        else:
            progress = scalers.absent(precision, self._request) if precision else Progress.start(Policy("fp32"))
        skips = self._model.get("skipped_steps", 0)
        counts = {"steps": max(self._model.get("global_steps", 0) - skips, 0), "skips": skips}
        return progress._replace(scaler=progress.scaler._replace(**counts))


def _shares(size: int, ranks: int, at: int) -> list[tuple[int, int, int]]:
    """Stage 3 gives the ranks equal shares in turn, and pads the last ones."""
    share = -(-size // ranks)
    return [(rank, at, min(share, size - rank * share)) for rank in range(ranks) if rank * share < size]


def _flat(tensors: Sequence[Any]) -> list[InFile]:
    if not all(isinstance(x, InFile) and len(x.shape) == 1 and x.dtype == tensors[0].dtype for x in tensors):
        raise CheckpointError(f"expected a flat tensor from each of ZeRO's ranks, found another layout. {BY_DEEPSPEED}")
    return list(tensors)


def _is_placed(tensor: Any) -> bool:
    return isinstance(tensor, Located) and tensor.nbytes > 0


def _count(inner: Any) -> Any:
    """The updates that one rank's optimizer has made, if it counts them."""
    holders = [*inner["state"].values(), *inner["param_groups"]] if isinstance(inner, dict) else inner or ()
    return max((int(number(holder["step"])) for holder in holders if "step" in holder), default=None)
