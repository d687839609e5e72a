"""A `.params` file for `load_parameters`, and a `.states` file for `Trainer.load_states`."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from mpcore._errors import CheckpointError, listing, show
from mpcore.checkpoint.export import optimizer_state
from mpcore.checkpoint.export.output import Output, Part, Raw, named, pickled
from mpcore.checkpoint.foreign import fill_gaps, gluon_names, mxnet_runs
from mpcore.checkpoint.foreign.request import Request
from mpcore.checkpoint.moving import conventions, names
from mpcore.checkpoint.moving.conventions import Target
from mpcore.checkpoint.parsers import mxnet_files
from mpcore.checkpoint.parsers.inert_pickle import Inert
from mpcore.checkpoint.schema import Contents, Group, Optimizer, State
from mpcore.checkpoint.tensor import Stored, zeros
from mpcore.dialects.mxnet_optimizers import DIALECTS, SHARED_PRODUCT, shared_product_after

FRAMEWORK = "mxnet"
SUFFIXES = (".params", ".states")
_CLASSES = {name.lower(): name for name in DIALECTS if name != "NAG"} | {"adamw": "Adam"}  # By rule.
# A pickle sets attributes and calls no constructor, so it must have all that MXNet 1.9 would have set.
_COMMON: dict[str, Any] = {
    "rescale_grad": 1.0, "lr_mult": {}, "wd_mult": {}, "begin_num_update": 0, "clip_gradient": None,
    "multi_precision": False, "sym_info": (), "allow_np_array": False,
    "lazy_update": True, "clip_weights": None,
}  # fmt: skip
_MOMENTS = {"beta1": "beta1", "beta2": "beta2", "epsilon": "eps"}
_OPTIONS = {  # The option that each attribute stands for.
    "SGD": {"momentum": "momentum"},
    "NAG": {"momentum": "momentum"},
    "Adam": _MOMENTS,
    "LAMB": _MOMENTS | {"lower_bound": "min_norm", "upper_bound": "max_norm", "bias_correction": "bias_correction"},
    "RMSProp": {"gamma1": "beta2", "gamma2": "momentum", "centered": "centered", "epsilon": "eps"},
    "AdaGrad": {"float_stable_eps": "eps"},
    "Adamax": {"beta1": "beta1", "beta2": "beta2"},
    "AdaDelta": {"rho": "beta2", "epsilon": "eps"},
    "Nadam": _MOMENTS | {"schedule_decay": "momentum_decay"},
}
_KEPT = ("lr", "wd", "clip_gradient", "clip_weights", SHARED_PRODUCT)  # Of a run that was MXNet's.
_AGGREGATED = {"SGD": 4, "LAMB": 45}  # They update so many tensors at once, and fail on fewer than one.
_DEVICES = 16  # MXNet counts updates under the number of each device.


def outputs(contents: Contents, request: Request) -> list[Output]:
    entries = contents.weights | contents.buffers
    keeps_order = contents.framework == "torch" or (
        contents.framework != "jax" and fill_gaps.IMPORTED in contents.native
    )
    shapes = {
        name: entries[name].tensor.shape for name in (entries if keeps_order else sorted(entries, key=names.natural))
    }
    embeddings = [name for name, entry in entries.items() if entry.axes and "index" in entry.axes]
    usual = gluon_names.usual_order(shapes, embeddings)
    known = _trainer_order(contents, usual)
    order = optimizer_state.in_order(known or usual, request)
    arrays = {name: entries[name].tensor for name in order}
    params = _params(arrays | {alias: entry.tensor for entry in entries.values() for alias in entry.aliases})
    if contents.extra is not None:
        request.note("approximate", "MXNet's files have no place for `extra`, which is left out.")
    if not contents.optimizers:
        return [params]
    if known or request.hints.order:
        request.note("exact", f"Gluon matches state by position. It is in the trainer's order: {listing(order)}.")
    else:
        lone = names.unbiased(shapes) if fill_gaps.IMPORTED in contents.native and contents.framework != "jax" else []
        request.note(
            "approximate",
            f"Gluon matches state by position. It is in the order of the .params file: {listing(order)}. That is the "
            "order of collect_params() for a flat net of standard layers"
            f"{f', if it takes {listing(lone)} for dense layers and not embeddings' * bool(lone)}. For another net, "
            "pass the trainer's order as --order FILE, or give gluon.Trainer a list in this one.",
        )
    (saved,) = contents.optimizers
    return [params, Output(pickled(_states(saved, contents, order, request), 4, _ndarray))]


def _trainer_order(contents: Contents, usual: Sequence[str]) -> list[str] | None:
    """That of the `.states` file that the run was read from. What has no state fills the gaps."""
    saved = contents.optimizers[0].native if contents.framework == FRAMEWORK and contents.optimizers else {}
    places = saved.get("places")
    if not places or not places.keys() <= {*usual} or not {*places.values()} <= {*range(len(usual))}:
        return None
    named, rest = {place: name for name, place in places.items()}, [x for x in reversed(usual) if x not in places]
    return [named[place] if place in named else rest.pop() for place in range(len(usual))]


def _array(tensor: Stored) -> list[Part]:
    return [mxnet_files.array_header(tensor.dtype, tensor.shape or (1,)), tensor]


def _params(arrays: Mapping[str, Stored]) -> Output:
    parts: list[Part] = [mxnet_files.LIST, struct.pack("<QQ", 0, len(arrays))]
    parts += [part for tensor in arrays.values() for part in _array(tensor)]
    spelled = [name.encode(errors="backslashreplace") for name in arrays]
    return Output([*parts, struct.pack("<Q", len(arrays)), *(struct.pack("<Q", len(x)) + x for x in spelled)])


def _ndarray(tensor: Stored) -> Inert:
    header, _ = parts = _array(tensor)
    assert isinstance(header, bytes)
    blob = Raw([b"\x8e" + struct.pack("<Q", len(header) + tensor.nbytes), *parts])
    return Inert("mxnet.ndarray.ndarray.NDArray", (None,), {"handle": Inert("builtins.bytearray", (blob,))})


def _instance(name: str, attributes: Mapping[str, Any]) -> Inert:
    return Inert("copyreg.__newobj__", (Raw([named(name)]),), dict(attributes))


def _states(saved: Optimizer, contents: Contents, order: Sequence[str], request: Request) -> Any:
    places = {name: place for place, name in enumerate(order)}
    if any("layout" in state.native for state in saved.state.values()) and contents.framework == FRAMEWORK:
        request.note(
            "approximate",
            f"{show(saved.groups[0].optimizer)} was saved as no known rule, so the .states file has its state alone. "
            f"Give it its hyperparameters, and begin_num_update={conventions.steps(saved)}.",
        )
        return {places[name]: _nested(state) for name, state in saved.state.items()}
    saved = replace(
        saved, groups=[optimizer_state.with_rule(group, contents.framework, request) for group in saved.groups]
    )
    (name, first), *others = described = [_optimizer(group, request) for group in saved.groups]
    scaled = ("lr", "wd")
    if any(x != name or any(first[key] != other[key] for key in other if key not in scaled) for x, other in others):
        raise CheckpointError(
            f"a trainer has one optimizer, but the groups differ in more than lr and wd. {optimizer_state.ALONE}"
        )
    own = saved.native if contents.framework == FRAMEWORK else {"optimizer": {"attributes": {}}, "scheduler": None}
    attributes = _COMMON | first | {key: max(each[key] for _, each in described) for key in scaled}
    attributes |= {key: x for key, x in own["optimizer"]["attributes"].items() if key in _KEPT and x is not None}
    scheduler = _scheduler(own["scheduler"], request)
    for group, (_, each) in zip(saved.groups, described, strict=True):
        factors = {f"{key}_mult": each[key] / attributes[key] for key in scaled if attributes[key]}
        factors = group.native if contents.framework == FRAMEWORK else factors
        if changed := [f"{key}={factor:g}" for key, factor in factors.items() if factor != 1]:
            request.note(
                "approximate", f"Gluon's files have no multipliers: set {' '.join(changed)} on {listing(group.names)}."
            )

    def target(group: Group) -> Target:
        values = _optimizer(group, request)[1]
        return Target.of(name, DIALECTS[name].rule(values, values["lr"], values["wd"]))

    saved = optimizer_state.converted(saved, (contents.framework, FRAMEWORK), target, request)
    counts = {places[each]: int(state.step or 0) for each, state in saved.state.items()}
    attributes |= {"lr_scheduler": scheduler, "num_update": conventions.steps(saved), "_index_update_count": counts}
    attributes |= {"aggregate_num": _AGGREGATED.get(name, 0), "idx2name": dict(enumerate(order))}
    attributes["_all_index_update_counts"] = dict.fromkeys(range(_DEVICES), counts)
    if name == "Nadam":
        attributes.setdefault(SHARED_PRODUCT, shared_product_after(attributes, counts.values()))
    states = {places[each]: _state(name, state) for each, state in saved.state.items()}
    return states, _instance(f"mxnet.optimizer.optimizer.{name}", attributes)


def _optimizer(group: Group, request: Request) -> tuple[str, dict[str, Any]]:
    options = group.options
    if group.rule not in _CLASSES:
        raise CheckpointError(f"MXNet has no optimizer for the rule {show(group.rule)}. {optimizer_state.ALONE}")
    if group.rule == "adamw" and options["weight_decay"] and request.hints.rule != "adam":
        raise CheckpointError(
            "MXNet has no AdamW. Pass --optimizer adam to go on with Adam, whose weight decay differs. "
            f"mpcore.mxnet.load with from_rule(rules.adamw(...)) is exact. {optimizer_state.ALONE}"
        )
    if options.get("momentum_decay", 0) is None:
        raise CheckpointError(f"MXNet's Nadam has no constant momentum, as this run has. {optimizer_state.ALONE}")
    name = "NAG" if options.get("nesterov") else _CLASSES[group.rule]
    values = {key: options[option] for key, option in _OPTIONS[name].items()}
    return name, values | {"lr": options["lr"], "wd": options["weight_decay"]}


def _scheduler(saved: Mapping[str, Any] | None, request: Request) -> Inert | None:
    if saved and saved["name"] in mxnet_runs.SCHEDULERS:
        return _instance(f"mxnet.lr_scheduler.{saved['name']}", saved["attributes"])
    request.note("exact", "`load_states` replaces the trainer's optimizer, so set any `lr_scheduler` after it.")
    return None


def _state(name: str, state: State) -> Any:
    dialect = DIALECTS[name]
    slots = mxnet_runs.signed(state.slots, dialect)
    if name == "RMSProp" and "m" in slots:  # Centered, it has a momentum even where that is 0.
        slots.setdefault("velocity", zeros(slots["m"].shape))
    return slots.get(dialect.slots[0]) if dialect.bare else tuple(slots[x] for x in dialect.slots if x in slots)


def _nested(state: State) -> Any:
    numbers = count()

    def filled(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: filled(child) for key, child in node.items()}
        if isinstance(node, list | tuple):
            return type(node)(map(filled, node))
        return state.slots.get(f"state{next(numbers)}", node)

    return filled(state.native["layout"])
