"""A torch optimizer's state dict, in a checkpoint's terms. It names neither its class nor, mostly, its parameters."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mpcore import rules
from mpcore._errors import CheckpointError, listing, show
from mpcore._stats import Progress
from mpcore.checkpoint.foreign import evidence
from mpcore.checkpoint.foreign.naming import Place
from mpcore.checkpoint.foreign.request import LiveGroup, Request
from mpcore.checkpoint.parsers.torch_files import PARAMETERS
from mpcore.checkpoint.schema import Group, State
from mpcore.checkpoint.tensor import Stored
from mpcore.dialects.torch_optimizers import DECOUPLED, DIALECTS, Dialect

UNKNOWN, EITHER_ADAM, FUSED_ADAM = "unknown", "Adam or AdamW", "FusedAdam"
RECORD, _MASTER = "mpcore", "mpcore_master"  # What a wrapped optimizer adds to its state dict.
_INNER = ("optimizer_state_dict", "optimizer")  # Where FP16_Optimizer and its copies keep the real one.
_FP32 = ("fp32_from_fp16", "fp32_from_fp16_params", "fp32_groups")

# The keys that a class's groups have had in every release, the more telling ones first.
_SIGNATURES = {
    "FusedLAMB": "betas eps bias_correction grad_averaging max_grad_norm",
    "FusedNovoGrad": "betas eps bias_correction grad_averaging norm_type",
    FUSED_ADAM: "betas eps bias_correction weight_decay",
    "transformers.AdamW": "betas eps correct_bias",
    "NAdam": "betas eps momentum_decay",
    EITHER_ADAM: "betas eps weight_decay amsgrad",
    "RAdam": f"betas eps weight_decay {DECOUPLED}",
    "RMSprop": "alpha eps momentum centered",
    "Adagrad": "lr_decay weight_decay",
    "SGD": "momentum dampening nesterov",
    "Adadelta": "rho eps",
    "Adafactor": "beta2_decay d",
    "ASGD": "lambd t0",
    "LBFGS": "max_iter history_size",
    "Muon": "ns_steps ns_coefficients",
    "Rprop": "etas step_sizes",
}
_MOMENTS = {"m": "exp_avg", "v": "exp_avg_sq"}
_FUSED = Dialect(rules.adam, ("lr", "eps", "weight_decay"), slots=_MOMENTS, adam=True)
_DIALECTS = DIALECTS | {
    EITHER_ADAM: DIALECTS["Adam"],
    FUSED_ADAM: _FUSED,
    "transformers.AdamW": Dialect(rules.adamw, _FUSED.same, slots=_MOMENTS, adam=True),
    "FusedLAMB": Dialect(rules.lamb, (*_FUSED.same, "bias_correction"), slots=_MOMENTS, adam=True),
}
_DIFFERENCES = {
    "FusedLAMB": "FusedLAMB clips the global gradient norm, and has no trust ratio where the weight decay is 0 unless "
    "`use_nvlamb` was set, which the file does not say. The rule `lamb` does neither: pass clip_norm= to `wrap`.",
    "transformers.AdamW": "The AdamW of transformers adds epsilon before the bias correction, and torch's after it. "
    "For the former, use from_rule(rules.adamw(eps_before_correction=True)).",
}
RECOGNISED = {*DIALECTS, *_SIGNATURES}
_STANDARD = {*RECOGNISED, "SparseAdam", "RuleOptimizer"}


def is_state_dict(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    wraps = any(key in value for key in _FP32) and any(key in value for key in _INNER)
    return wraps or {"state", "param_groups"} <= value.keys()


@dataclass
class Saved:
    """Each list has an item for every parameter, group after group."""

    outer: dict[str, Any]  # The dict as it was found.
    rest: dict[str, Any]  # What the class keeps beside its groups and its parameters' state.
    groups: list[dict[str, Any]]
    entries: list[Any]
    places: list[Place]
    names: list[str | None]
    averages: list[Stored | None]
    is_keyed: bool = False  # Whether names key the state, so that its order means nothing.

    @classmethod
    def of(cls, outer: dict[str, Any]) -> "Saved":
        inner = outer if "param_groups" in outer else next(outer[key] for key in _INNER if key in outer)
        groups = list(map(dict, inner["param_groups"]))
        top = {key: value for key, value in inner.items() if key not in ("state", "param_groups", PARAMETERS, *_FP32)}
        saved = cls(outer, {"top": top} if top else {}, groups, [], [], [], [])
        state = dict(inner["state"])
        for position, group in enumerate(groups):
            record, keys = group.get(RECORD, {}), list.copy(group["params"])
            if record and record["version"] != 1:
                raise CheckpointError(f"expected a state dict of version 1, found {show(record['version'])}.")
            saved.is_keyed |= (is_keyed := any(isinstance(key, str) for key in keys))
            labels = record.get("names") or group.get("param_names") or [None] * len(keys)
            for key, label in zip(keys, labels, strict=True):  # Old releases have the parameters' ids as keys.
                # A distributed checkpoint makes a string of every key.
                entry, master = state.pop(key if key in state else str(key), {}), None
                if isinstance(entry, dict):
                    entry = entry | record.get("spare", {}).get(label, {})
                    master = entry.pop(_MASTER, None)
                saved.entries.append(entry)
                saved.places.append(Place(position, _shape(entry), has_state=bool(entry)))
                saved.names.append(None if (name := key if is_keyed else label) is None else str.__str__(name))
                saved.averages.append(record.get("averages", {}).get(label))
                if master is not None:
                    saved.add_master(len(saved.places) - 1, master)
        if stray := [key for key, entry in state.items() if _shape(entry)]:
            raise CheckpointError(
                f"the optimizer has state under {listing(stray)}, which none of its groups lists. Pass --weights-only "
                "to `mpcore convert`."
            )
        for index, parameter in enumerate(inner.get(PARAMETERS, ())):
            saved.add_master(index, parameter)
        for position, masters in enumerate(saved.fp32_groups):
            saved._place_masters(position, masters)
        return saved

    @property
    def fp32_groups(self) -> list[list[Stored]]:
        """FP16_Optimizer's masters: in each group, only those of the fp16 parameters."""
        return next((self.outer[key] for key in _FP32 if key in self.outer), [])

    @property
    def progress(self) -> Progress | None:
        records = [group[RECORD] for group in self.groups if "progress" in group.get(RECORD, ())]
        return Progress.from_plain(records[0]["progress"]) if records else None

    def add_master(self, index: int, master: Any) -> None:
        if not isinstance(master, Stored) or self.places[index].shape not in (None, master.shape):
            raise CheckpointError(
                f"expected master {index} to be a tensor of the shape of its state, {self.places[index].shape}. "
                "Flattened masters, and those of another optimizer, cannot be read: pass --weights-only."
            )
        self.places[index] = self.places[index]._replace(shape=master.shape, master=master)

    def _place_masters(self, position: int, masters: Sequence[Stored]) -> None:
        members = [k for k, place in enumerate(self.places) if place.group == position]
        if len(members) == len(masters):
            for index, master in zip(members, masters, strict=True):
                self.add_master(index, master)
            return
        # The masters are a subsequence of the group. Where it fits alike from both ends, it fits in no other way.
        ends = []
        for step in (1, -1):
            left = iter(members[::step])
            fitting = (
                next((k for k in left if self.places[k].shape in (None, x.shape)), None) for x in masters[::step]
            )
            ends.append(list(fitting)[::step])
        for first, last, master in zip(*ends, masters, strict=True):
            if first is not None and first == last:
                self.add_master(first, master)

    def described(
        self,
        names: Sequence[str],
        shapes: Mapping[str, tuple[int, ...]],
        live: Mapping[str, LiveGroup],
        request: Request,
    ) -> tuple[list[Group], dict[str, State]]:
        """`live` has the live group of each saved name, in a torch run."""
        groups, states = [], {}
        members: list[dict[str, Any]] = [{} for _ in self.groups]
        for name, place, entry in zip(names, self.places, self.entries, strict=True):
            members[place.group][name] = entry
        decays = any(number(group.get("weight_decay", 0)) for group in self.groups)
        for group, entries in zip(self.groups, members, strict=True):
            native = {key: value for key, value in group.items() if key not in ("params", RECORD)}
            optimizer, dialect = _identified(native, entries, request.hints.rule)
            own = next((live[name] for name in entries if name in live), None)
            if own and not own.rule and (own.optimizer == optimizer or own.optimizer not in _STANDARD):
                optimizer, dialect = own.optimizer, None  # A class of the user's takes the state as it is.
            if dialect and optimizer in _DIFFERENCES and not (own and own.optimizer == optimizer):
                request.note("approximate", _DIFFERENCES[optimizer])
            rule, options = _rule(dialect, native) if dialect else (None, {})
            if optimizer in (EITHER_ADAM, FUSED_ADAM) and dialect:
                hinted = request.hints.rule
                rule = hinted if hinted in ("adam", "adamw") else None if decays else rule
                optimizer = {"adam": "Adam", "adamw": "AdamW"}.get(hinted, optimizer)
            last_lr = group.get(RECORD, {}).get("last_lr")
            groups.append(Group(tuple(entries), optimizer, rule, options, last_lr and float(last_lr), native))
            for name, entry in entries.items():
                if entry:
                    states[name] = _state(entry, shapes.get(name) or _shape(entry) or (), dialect, group.get("step"))
        return groups, states


def _shape(entry: Any) -> tuple[int, ...] | None:
    """The parameter's, where a slot of a known name shows it. Others may be factored, as Adafactor's are."""
    known = ("exp_avg", "momentum_buffer", "square_avg", "sum", "exp_avg_sq", "next_m", "m", "v", "velocity")
    slots = (entry.get(key) for key in known) if isinstance(entry, dict) else ()
    return next((slot.shape for slot in slots if isinstance(slot, Stored)), None)


def _identified(group: Mapping[str, Any], entries: Mapping[str, Any], hint: str | None) -> tuple[str, Dialect | None]:
    name = next((name for name, keys in _SIGNATURES.items() if {*keys.split()} <= group.keys()), UNKNOWN)
    if name == UNKNOWN and hint:
        name = next((known for known in _DIALECTS if known.lower() == hint), hint)
    if name == EITHER_ADAM and DECOUPLED in group:
        name = "AdamW" if group[DECOUPLED] else "Adam"
    keys = {key for entry in entries.values() for key in entry}
    name = "Adamax" if name == UNKNOWN and "exp_inf" in keys and "betas" in group else name
    dialect = _DIALECTS.get(name)
    switches = ("correct_bias", "grad_averaging", *(() if name == "FusedLAMB" else ("bias_correction",)))
    if dialect is None or not all(group.get(key, True) for key in switches):
        return name, None
    # Another class may have the same options, as AdaBelief has Adam's, but then its state differs.
    return (name, dialect) if keys <= {"step", *dialect.slots.values(), *dialect.carried.values()} else (UNKNOWN, None)


def _rule(dialect: Dialect, group: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Older releases lack some keys, and a learning rate may be a tensor."""
    given = {key: value for key, value in group.items() if key in dialect.keys}
    given = {key: tuple(map(number, x)) if key == "betas" else number(x) for key, x in given.items()}
    rule = dialect.rule(dialect.group(dialect.definition.defaults) | given | {"lr": given["lr"]})
    return rule.name, dict(rule.definition(**rule.options).options)


def number(value: Any) -> Any:
    value = value.numpy().item() if isinstance(value, Stored) and math.prod(value.shape) == 1 else value
    if not isinstance(value, int | float):
        raise TypeError(f"expected a number, found {show(value)}")
    return value


def _state(entry: Any, shape: tuple[int, ...], dialect: Dialect | None, group_step: Any) -> State:
    """apex counts in the group."""
    if not isinstance(entry, dict):
        return State(None, {}, {None: entry})
    native, count = dict(entry), entry.get("step", group_step)
    step = None if count is None else int(number(count))
    if step is not None and not 0 <= step < 2**53:
        raise ValueError(f"expected a count of updates, found {show(step)}")
    keys = dialect.slots if dialect else {key: key for key in native if str(key).isidentifier() and key != "step"}
    fitting = {slot: key for slot, key in keys.items() if getattr(native.get(key), "shape", None) == shape}
    slots = {str(slot): native.pop(key) for slot, key in fitting.items() if isinstance(native[key], Stored)}
    if not dialect:
        return State(step, slots, native)
    carried = {key: native.pop(key) for key in dialect.carried.values() if key in native}
    wrong = [key for key, value in native.items() if key != "step" and value is not None]
    if wrong or any(tensor.dtype not in (*evidence.FLOATS, "C64") for tensor in slots.values()):
        raise ValueError(f"expected floating slots of the shape {shape}")
    if dialect.definition is not rules.sgd and (step is None or (dialect.adam and not slots.keys() >= {"m", "v"})):
        raise ValueError("expected a step count and all the moments in a parameter's state")
    return State(step, slots, carried)
