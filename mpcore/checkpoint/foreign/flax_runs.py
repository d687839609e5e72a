"""A JAX run in the nested dicts that Orbax and Flax's msgpack keep. The types of Optax's states are gone from them."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mpcore import _rounding
from mpcore._encodings import WINDOWS
from mpcore._errors import CheckpointError, listing
from mpcore._loss_scale import LossScale
from mpcore._packing import blocks_in
from mpcore._policy import Policy
from mpcore._stats import Progress
from mpcore.checkpoint import packed, schema
from mpcore.checkpoint.foreign import evidence, model, scalers
from mpcore.checkpoint.foreign.detection import Parsed
from mpcore.checkpoint.foreign.model import Model, Path
from mpcore.checkpoint.foreign.request import Request
from mpcore.checkpoint.moving import names
from mpcore.checkpoint.moving.conventions import HOLDS_RATE, UNKNOWN_FAMILY
from mpcore.checkpoint.tensor import Stored, from_numpy

FRAMEWORK = "jax"
FROM_RULE = "from_rule"  # A key of a group's `native`: it ran a rule, which the file does not name.
_USUAL = ("params", "model", "target", "variables")
_OPTIMIZER = ("opt_state", "optimizer_state", "opt_states")
_WRAPPED = {"inner", "masters", "scaler"}  # Among the fields of a wrapped transformation's state.
# The family of each of Optax's states, by its fields.
_FAMILIES = {
    "count mu nu": "adam", "count mu nu nu_max": "adam", "count mu": "lion", "trace": "sgd",
    "nu": "rmsprop", "count nu": "rmsprop", "mu nu": "rmsprop", "sum_of_squares": "adagrad",
    "e_g e_x": "adadelta", "count count_m2 m1 m2 nu": "ademamix", "count mu ns_coeffs": "muon",
}  # fmt: skip
SLOTS = {"mu": "m", "nu": "v", "nu_max": "v_max", "trace": "velocity", "sum_of_squares": "sum_squares"}
_OWN_SLOTS = {
    "adadelta": {"e_g": "v", "e_x": "v_change"},
    "ademamix": {"m1": "m", "nu": "v", "m2": "m_slow"},
    "muon": {"mu": "momentum_buffer"},
}
_RULES = {
    "m v": "adam", "m v v_max": "adam", "m": "lion", "velocity": "sgd", "sum_squares": "adagrad", "v": "rmsprop",
    "v v_change": "adadelta", "m m_slow v": "ademamix",
}  # fmt: skip
_DEPTH = 4  # How deep the model may lie.


def read(files: Sequence[Parsed], request: Request) -> tuple[schema.Contents, str | None]:
    top = _unboxed(files[0].tree if len(files) == 1 else {file.key: file.tree for file in files})
    slots = _decode_slots(top)
    nodes = dict(_nodes(top, ()))
    root = _optimizer_root(nodes)
    candidates = _models(nodes, root, request)
    chosen = model.choose(candidates, _USUAL, request)
    if not chosen:
        raise CheckpointError("expected a model's weights, found none. Pass the file that has them as well.")
    arrays, taken = model.joined(candidates, chosen), {*chosen, *(() if root is None else (root,))}
    statistics: dict[str, Stored] = {}
    for path in (path for path in chosen if path and (*path[:-1], "batch_stats") in nodes):
        statistics |= _arrays(nodes[beside := (*path[:-1], "batch_stats")])
        taken.add(beside)
    live = request.live_in(FRAMEWORK)
    streams = [name for name in arrays if names.is_bookkeeping(name) and not (live and name in live.shapes)]
    arrays = {name: tensor for name, tensor in arrays.items() if name not in streams}
    tensors = Model.of(FRAMEWORK, arrays | statistics, request, trained=False)
    tensors.buffers |= statistics.keys()
    optimizers = []
    if root is not None and request.wants_state:
        optimizers.append(_Optax(tensors, request).optimizer(nodes[root], nodes[root[:-1]], slots))
    elif root is not None:
        tensors.take_masters(_beside(nodes[root], tensors)[0], request)
    if streams:
        request.note("approximate", f"The random streams {listing(streams, 2)} are left out.")
    native: dict[str, Any] = {"extra_keys": [], "buffer_keys": {}}
    return schema.Contents(FRAMEWORK, *tensors.split(), optimizers, model.without(top, taken), native), None


def _unboxed(tree: Any) -> Any:
    """Flax keeps an array under `value` in nnx's variables, and in those that are partitioned."""
    if not isinstance(tree, dict):
        return tree
    if list(tree) in (["value"], ["raw_value"]) and isinstance(content := next(iter(tree.values())), Stored):
        return content
    return {key: _unboxed(child) for key, child in tree.items()}


def _nodes(tree: Any, path: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    if isinstance(tree, dict):
        yield path, tree
        for key, child in tree.items():
            yield from _nodes(child, (*path, key))


def _decode_slots(top: Any) -> str:
    """Put tensors in the place of the codes of wrapped transformations, and tell their policy's `slots`."""
    slots = "fp32"
    for wrapped in [node for _, node in _nodes(top, ()) if node.keys() >= _WRAPPED]:
        for _, holder in _nodes(wrapped["inner"], ()):
            for key, node in holder.items():
                for encoding in ("bf16", *WINDOWS) if isinstance(node, dict) else ():
                    if (field := f"{encoding}_codes") in node:
                        holder[key] = _decoded(node[field], node.get("tops"), encoding)
                        slots = "8bit" if encoding in WINDOWS else encoding
    return slots


def _decoded(codes: Any, tops: Any, window: str) -> Any:
    """One slot's tree in fp32, since no value was lost as in other tools' 16-bit slots. Only 8-bit codes have tops."""
    if isinstance(codes, dict):
        return {key: _decoded(x, tops.get(key) if isinstance(tops, dict) else None, window) for key, x in codes.items()}
    if not isinstance(values := codes, Stored):
        return codes
    if codes.dtype == "U8" and window in WINDOWS:
        blocks = blocks_in(math.prod(codes.shape))
        if not isinstance(tops, Stored) or (tops.dtype, math.prod(tops.shape)) != ("U8", blocks):
            raise CheckpointError(f"expected {blocks:,} bytes under 'tops' for an 8-bit slot of shape {codes.shape}.")
        values = packed.from_parts(codes.shape, window, lambda: [x.fetch().reshape(-1) for x in (codes, tops)])
    return Stored("F32", values.shape, values.numpy) if values.dtype == "BF16" else values


def _arrays(tree: Any) -> dict[str, Stored]:
    """By name. The collection that Flax puts around a model is no part of a name."""
    tree = tree["params"] if isinstance(tree, dict) and list(tree) == ["params"] else tree
    return {model.dotted(path) or "params": leaf for path, leaf in model.leaves(tree) if isinstance(leaf, Stored)}


def _beside(state: Mapping[str, Any], tensors: Model) -> tuple[dict[str, Stored], dict[str, Stored]]:
    """The masters and the averages of a wrapped transformation."""
    kept = state["masters"] if state.keys() >= _WRAPPED else {}
    has_averages, weights = isinstance(kept, dict) and kept.keys() == {"masters", "averages"}, tensors.weights
    masters, averages = (_arrays(kept["masters"]), _arrays(kept["averages"])) if has_averages else (_arrays(kept), {})
    return {name: _joined(weights[name], x) for name, x in masters.items() if name in weights}, averages


def _joined(weight: Stored, kept: Stored) -> Stored:
    """A split master is its weight and a remainder."""
    if (weight.dtype, kept.dtype, kept.shape) != ("BF16", "I16", weight.shape):
        return kept
    return Stored("F32", kept.shape, lambda: _rounding.join(weight.numpy(), kept.fetch().astype(np.int32), np))


def _family(node: Mapping[str, Any]) -> str | None:
    return _FAMILIES.get(" ".join(sorted(node)))


def _fields(node: Mapping[str, Any]) -> dict[str, str]:
    """The slot that each field of one of Optax's states is."""
    return {key: slot for key, slot in _OWN_SLOTS.get(_family(node) or "", SLOTS).items() if key in node}


def _optimizer_root(nodes: Mapping[Path, Mapping[str, Any]]) -> Path | None:
    """Under its usual key, or else the outermost chain or wrapper around a known state."""
    roots = [path for path in nodes if path and path[-1] in _OPTIMIZER]
    for path, node in () if roots else nodes.items():
        if path[1:] and path[-1].isdigit() and _family(node) and all(isinstance(node[x], dict) for x in _fields(node)):
            while path[1:] and (path[-1].isdigit() or path[-1].startswith("inner")):
                path = path[:-1]
            roots.append(path)
    found = set(roots)
    outermost = [path for path in found if not any(path[:k] in found for k in range(len(path)))]
    return outermost[0] if len(outermost) == 1 else None


def _models(nodes: Mapping[Path, Any], root: Path | None, request: Request) -> dict[Path, dict[str, Stored]]:
    """The subtrees that may be the model: those that have what the slots have, or else a usual key."""
    inside = [node for path, node in nodes.items() if root is not None and path[: len(root)] == root]
    slots = [node[key] for node in inside if _family(node) for key in _fields(node)]
    trained = {name for slot in slots for name in _arrays(slot)}
    outside = {
        path: arrays
        for path, node in nodes.items()
        if len(path) <= _DEPTH and (root is None or (path[: len(root)] != root and root[: len(path)] != path))
        if (arrays := _arrays(node)) and (list(node) != ["params"] or not isinstance(node["params"], dict))
    }
    if request.hints.model_key is not None:
        return outside
    found = {path: arrays for path, arrays in outside.items() if trained and trained <= arrays.keys()}
    if not found and (live := request.live_in(FRAMEWORK)):
        found = {path: arrays for path, arrays in outside.items() if arrays.keys() >= live.shapes.keys()}
    found = found or {path: arrays for path, arrays in outside.items() if path[-1:] == ("params",)}
    # A whole tree of weights may have a module called `model`, but then no numbers of a run lie beside it.
    is_run = root is not None or any(not isinstance(x, dict) for x in nodes[()].values())
    found = found or {path: x for path, x in outside.items() if is_run and len(path) == 1 and path[0] in _USUAL}
    return found or {path: arrays for path, arrays in outside.items() if len(path) == (root is not None)}


class _Optax:
    """Sorts the leaves of a state as the adapter does: slots, other state of a parameter, and what is shared."""

    def __init__(self, tensors: Model, request: Request) -> None:
        self._model, self._request = tensors, request
        self._shapes = {name: entry.tensor.shape for name, entry in tensors.entries.items()}
        live = request.live_in(FRAMEWORK)
        saved = model.saved_names(live, tensors.entries) if live else {}
        groups = live.optimizers[0] if live else ()
        self._live = {saved[name]: group.optimizer for group in groups for name in group.names if name in saved}
        self._states = {name: schema.State(None, {}, {}) for name in tensors.weights}
        self._counts: dict[str, int] = {}
        self._families: dict[str, str] = {}
        self._holding: set[str] = set()  # The parameters whose momentum holds the learning rate.
        self._ruled: set[str] = set()
        self._shared: dict[str, Stored] = {}

    def optimizer(self, tree: Mapping[str, Any], around: Mapping[str, Any], slots: str) -> schema.Optimizer:
        tensors, request = self._model, self._request
        precision = evidence.precision_of(x for x in tensors.weights.values() if x.dtype in evidence.HALF)
        wrapped = tree if tree.keys() >= _WRAPPED else None
        self._sort(wrapped["inner"] if wrapped else tree, (), ends_chain=False)
        masters, averages = _beside(tree, tensors)
        tensors.take_masters(masters, request)
        if not wrapped:  # Ours has a master for each weight that needs one.
            tensors.note_lost_masters(self._states, request)
        counts = [_count(x) for key, x in self._shared.items() if key.rpartition(".")[2] == "count"]
        progress = self._progress(wrapped, around, precision)
        master = "stochastic" if wrapped and precision and not masters else progress.policy.master
        progress = progress._replace(policy=replace(progress.policy, master=master, slots=slots))
        steps = max(counts, default=progress.scaler.steps or _count(around.get("step", 0)))
        states = {
            name: schema.State(self._counts.get(name, steps), x.slots, x.native) for name, x in self._states.items()
        }
        members: dict[str, list[str]] = {}
        for name in states:
            family = self._families.get(name, UNKNOWN_FAMILY) + HOLDS_RATE * (name in self._holding)
            members.setdefault(family, []).append(name)
        if not request.live:
            request.note("lost", "Optax keeps its hyperparameters in code, so the file has state, but no rule.")
        window = wrapped and wrapped.get("window")
        window = window and {"calls": _count(window["calls"]), "sums": _arrays(window["sums"])}
        optional = [key for key in self._shared if re.search(r"(^|\.)(count|count_m2|options\.[\w-]+)$", key)]
        native = {
            "shared": self._shared,
            "optional": optional,
            "window": window if window and window["calls"] else None,
        }
        groups = [
            schema.Group(tuple(each), family, None, {}, None, {FROM_RULE: True} if self._ruled & {*each} else {})
            for family, each in members.items()
        ]
        return schema.Optimizer(scalers.after(progress, steps), groups, states, native, averages)

    def _progress(
        self, wrapped: Mapping[str, Any] | None, around: Mapping[str, Any], precision: str | None
    ) -> Progress:
        if wrapped:
            state = {key: _item(x) for key, x in wrapped["scaler"].items()}
            dtype = precision or ("fp32" if state["scale"] == 1 else "fp16")
            return scalers.at(Policy(dtype, master="copy" if precision else "param"), **state)
        if isinstance(dynamic := around.get("dynamic_scale"), dict) and {"scale", "fin_steps"} <= dynamic.keys():
            policy = Policy("fp16", master="param", loss_scale=LossScale.like("flax"))
            return scalers.at(policy, scale=_item(dynamic["scale"]), clean=_count(dynamic["fin_steps"]))
        return scalers.absent(precision, self._request)

    def _sort(self, node: Any, path: Path, *, ends_chain: bool) -> None:
        if not isinstance(node, dict):
            if isinstance(node, Stored | int | float):
                self._shared[model.dotted(path)] = node if isinstance(node, Stored) else from_numpy(np.asarray(node))
            return
        is_rule = node.keys() >= {"count", "slots", "options"}
        family, fields = _family(node), _fields(node)
        holder, inner = (node["slots"], (*path, "slots")) if is_rule else (node, path)
        if is_rule:
            family, fields = (
                _RULES.get(" ".join(sorted(holder or ())), UNKNOWN_FAMILY),
                {key: key for key in holder or ()},
            )
        if family and all(self._is_of_parameters(holder[key]) for key in fields):
            for key, slot in fields.items():
                for name, tensor in _arrays(holder[key]).items():
                    self._add(name, slot, tensor, (*inner, key), family, is_rule, ends_chain)
                    if "count" in node:
                        self._counts.setdefault(name, _count(node["count"]))
            node = {key: x for key, x in node.items() if key not in fields and key != "slots"}
        elif _arrays(node) and self._is_of_parameters(node):
            for name, tensor in _arrays(node).items():
                self._state(name).native[model.dotted(path)] = tensor
            return
        keys = sorted(node, key=names.natural)
        for key in keys:
            is_last = len(keys) > 1 and key == str(len(keys) - 1)
            self._sort(node[key], (*path, key), ends_chain=is_last)

    def _is_of_parameters(self, tree: Any) -> bool:
        return all(name in self._shapes for name in _arrays(tree))

    def _state(self, name: str) -> schema.State:
        self._model.buffers.discard(name)
        return self._states.setdefault(name, schema.State(None, {}, {}))

    def _add(self, name: str, slot: str, tensor: Stored, path: Path, family: str, is_rule: bool, last: bool) -> None:
        """A rule's name is not in the file, and other states have Adam's fields, so the live one has a say."""
        state, live = self._state(name), self._live.get(name)
        if slot in state.slots or tensor.shape != self._shapes[name] or (live == UNKNOWN_FAMILY and family == "adam"):
            state.native[model.dotted(path)] = tensor
        else:
            holds = last and family == "sgd" and not is_rule
            state.slots[slot] = model.negated(tensor) if holds else tensor
            self._families.setdefault(name, live if is_rule and live else family)
            self._ruled |= {name} if is_rule else set()
            self._holding |= {name} if holds else set()


def _item(value: Any) -> Any:
    return value.numpy().item() if isinstance(value, Stored) and math.prod(value.shape) == 1 else value


def _count(value: Any) -> int:
    if isinstance(count := _item(value), Stored):
        raise CheckpointError(
            f"expected one count of updates, found an array of shape {count.shape}. The state is replicated, as for "
            "`pmap`: restore it with Flax, and save `flax.jax_utils.unreplicate(state)`."
        )
    if not isinstance(count, int | float) or not 0 <= count < 2**53:
        raise ValueError("expected a count of updates")
    return int(count)
