"""A Gluon run in a `.params` file and a `.states` file, which knows each parameter only by its place in the trainer."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpcore._dtypes import Array
from mpcore._errors import CheckpointError, listing, show, warn
from mpcore.checkpoint import packed, schema
from mpcore.checkpoint.foreign import evidence, gluon_names, model, scalers
from mpcore.checkpoint.foreign.detection import PARAMS, Parsed
from mpcore.checkpoint.foreign.model import Model
from mpcore.checkpoint.foreign.naming import OWN_ORDER, UNNAMED, Naming, Order, Place
from mpcore.checkpoint.foreign.request import Live, Request
from mpcore.checkpoint.foreign.torch_optimizers import UNKNOWN
from mpcore.checkpoint.moving import names
from mpcore.checkpoint.parsers.inert_pickle import Inert
from mpcore.checkpoint.parsers.mxnet_files import Pickled, States
from mpcore.checkpoint.tensor import Stored
from mpcore.checkpoint.values import resolve
from mpcore.dialects.mxnet_optimizers import DIALECTS, Dialect

FRAMEWORK = "mxnet"
_MAX_PARAMETERS, _MAX_EMBEDDINGS = 1_000_000, 8
SCHEDULERS = ("FactorScheduler", "MultiFactorScheduler", "PolyScheduler", "CosineScheduler")


def read(files: Sequence[Parsed], request: Request) -> tuple[schema.Contents, str | None]:
    params, states = ([file.tree for file in files if (file.format == PARAMS) == wanted] for wanted in (True, False))
    if len(params) > 1 or len(states) > 1 or not (params or request.tolerant):
        raise CheckpointError(
            f"expected one .params file and at most one .states file, found {len(params)} and {len(states)}. "
            "Pass the two together; a .states file alone goes to the wrapped trainer's `load_states`."
        )
    saved: dict[str, Stored] = params[0] if params else {}
    bare = {name: re.sub(r"^(arg|aux):", "", name) for name in saved}
    live = request.live_in(FRAMEWORK)
    now = gluon_names.structural(list(bare.values()), live) if live else {}
    now = {name: now.get(short, short) for name, short in bare.items()}
    tensors = Model.of(FRAMEWORK, {now[name]: x for name, x in saved.items()}, request, trained=bool(states))
    tensors.buffers |= set() if live else {now[name] for name in saved if name.startswith("aux:")}
    rounded = [name for name, entry in tensors.entries.items() if entry.tensor.dtype == "F16"]
    optimizers = []
    if states and request.wants_state:
        trainer = _Trainer(states[0], tensors, request)
        found = trainer.names({bare[name]: now[name] for name in saved})
        precision = evidence.precision_of(x for x in tensors.weights.values() if x.dtype == "F16")
        tensors.take_masters(trainer.masters(found), request)
        tensors.note_lost_masters(trainer.maybe_trained, request)
        under_amp = states[0].optimizer and "old_update_multi_precision" in states[0].optimizer.attributes
        optimizers.append(trainer.optimizer(found, "fp16" if under_amp else precision))
    elif states:
        pairs = (state for state in states[0].states.values() if isinstance(state, tuple) and len(state) == 2)
        tensors.take_loose_masters([x for pair in pairs for x in pair], rounded, request)
    return schema.Contents(FRAMEWORK, *tensors.split(), optimizers, None, {"rounded": rounded}), None


class Nesting(NamedTuple):
    """What a live optimizer shows of its states, which tells a master from a slot even where no values do."""

    arrays: int  # In the state of an fp32 parameter.
    master_position: int  # In the pair that it keeps for an fp16 one.


def read_alone(
    saved: States, live: Live, values: Mapping[str, Stored | None], nesting: Nesting
) -> tuple[schema.Optimizer, dict[str, Stored], dict[str, Stored]]:
    """A `.states` file for a live trainer, whose `values` take the place of the `.params` file, as far as it has any.

    Returns the optimizer, the weights, which are good for their shapes alone, and the masters.
    """
    held, request = live.optimizers[0][0].names, Request(live)
    if (size := max(saved.states, default=-1) + 1) > len(held):
        raise CheckpointError(
            f"expected states for at most {len(held)} parameters, found one for number {show(size)}. "
            "Build the net and the trainer as they were saved."
        )
    entries = {
        name: schema.Entry(values.get(name) or _deferred(live.shapes[name], _shape(saved.states.get(index))))
        for index, name in enumerate(held)
    }
    trainer = _Trainer(saved, tensors := Model(FRAMEWORK, entries, set(live.buffers)), request, nesting)
    optimizer = trainer.optimizer(found := trainer.names({}), None)
    if doubts := [note.text for note in request.notes if note.kind != "exact"]:
        warn(" ".join(doubts))
    return optimizer, tensors.weights, trainer.masters(found)


def _deferred(known: tuple[int, ...], found: tuple[int, ...] | None) -> Stored:
    """A weight without values, whose open sizes are those `found` in its state. No master rounds to its dtype."""
    found = found if found and len(known) in (0, len(found)) else (1,) * (len(known) or 1)
    shape = tuple(n or m for n, m in zip(known or found, found, strict=True))
    return Stored("U8", shape, lambda: np.zeros(shape, np.uint8))


class _Trainer:
    def __init__(self, saved: States, tensors: Model, request: Request, nesting: Nesting | None = None) -> None:
        self._saved, self._model, self._request, self._nesting = saved, tensors, request, nesting
        self._live = request.live_in(FRAMEWORK)
        self._pickled = saved.optimizer or self._stand_in()
        is_users_class = self._live and not self._live.optimizers[0][0].rule  # It may have the name of one of MXNet's.
        self._dialect = None if is_users_class else DIALECTS.get(self._pickled.name)
        self._rounding = evidence.Weights(tensors.weights)
        self._split = {index: self._split_master(state) for index, state in saved.states.items()}
        self.maybe_trained: set[str] = set()

    def _stand_in(self) -> Pickled:
        request = self._request
        request.note(
            "lost", "The .states file holds no optimizer: no hyperparameters, and the step counts start from 0."
        )
        hinted = next((name for name in DIALECTS if name.lower() == request.hints.rule), None)
        name = self._live.optimizers[0][0].optimizer if self._live else hinted
        if name is None and not request.tolerant:
            raise CheckpointError(
                "the .states file does not say which optimizer wrote it. Convert it with `mpcore convert`, and pass "
                f"--optimizer with one of {listing(DIALECTS, 10)}."
            )
        return Pickled(name or UNKNOWN, {"options": {}} if name == "RuleOptimizer" else {})

    def names(self, spelled: Mapping[str, str]) -> dict[int, str]:
        """The weight that each state belongs to. `spelled` has the model's name for each one in the `.params` file."""
        tensors, request, split = self._model, self._request, self._split
        orders = list(self._orders(spelled))
        if (size := max(split, default=-1) + 1) > _MAX_PARAMETERS:
            raise ValueError(f"expected at most {_MAX_PARAMETERS:,} parameters")
        # Running statistics have a place in the trainer, but no state, so only the places with state need names.
        # A live optimizer of the user's own may keep arrays of any shape, so there only masters show one.
        telling = self._dialect or not self._nesting
        places = [Place(0, _shape((x, rest if telling else None)), x, rest is not None) for x, rest in split.values()]
        if 0 < len(given := request.hints.order) < size:
            raise CheckpointError(
                f"--order: expected at least {size} names, with the running statistics, found {len(given)}."
            )
        given = tuple(given[index] for index in split) if given else ()
        orders = [x._replace(names=[x.names[k] for k in split]) for x in orders if len(x.names) >= size]
        naming = Naming(places, tensors.weights, request)
        advice = f"--usual-order if the net is flat and its trainer was made from collect_params(), or {OWN_ORDER}"
        found = dict(zip(split, naming.solve(orders, given, follows_model=False, advice=advice), strict=True))
        for name, others in naming.ties.items():
            tensors.tie(name, others)
        self.maybe_trained = naming.maybe_trained
        return found

    def masters(self, found: Mapping[int, str]) -> dict[str, Stored]:
        return {found[index]: master for index, (master, _) in self._split.items() if master}

    def optimizer(self, found: Mapping[int, str], precision: str | None) -> schema.Optimizer:
        saved, weights, states = self._saved, self._model.weights, {}
        for index, (master, state) in self._split.items():
            shape = weights[found[index]].shape if found[index] in weights else _shape((master, state))
            self._check(state, shape)
            states[found[index]] = state_of(state, saved.counts.get(index), self._dialect, shape)
        progress = scalers.absent(precision, self._request)
        last_lr = self._last_lr()
        native: dict[str, Any] = {
            "optimizer": _plain(self._pickled),
            "scheduler": _plain(saved.scheduler),
            "last_lr": last_lr,
        }
        native["places"] = {name: index for index, name in found.items()}
        steps = max(saved.counts.values(), default=0)
        return schema.Optimizer(scalers.after(progress, steps), [self._group(states, last_lr)], states, native)

    def _orders(self, spelled: Mapping[str, str]) -> Iterator[Order]:
        first = {alias: name for name, x in self._model.entries.items() for alias in (name, *x.aliases)}
        known = {name: first[now] for name, now in spelled.items()}
        if (numbered := self._pickled.attributes.get("idx2name")) and len(numbered) < _MAX_PARAMETERS:
            listed, now = [str(numbered.get(k)) for k in range(len(numbered))], known
            if self._live and not known.keys() >= set(listed):
                now = first | {
                    old: first[x] for old, x in gluon_names.structural(listed, self._live).items() if x in first
                }
            if all(listed[k] in now for k in self._split if k < len(listed)):
                yield Order([now.get(name) for name in listed], "the names in the file")
        if gluon_names.is_prefixed(list(spelled)) and (not self._live or gluon_names.is_sorted(self._live)):
            order = [known[name] for name in sorted(spelled)]
            # Otherwise the trainer may have held only some of the net.
            if self._model.buffers.issuperset(order[max(self._saved.states, default=-1) + 1 :]):
                yield Order(order, "the sorted names, as Gluon orders them")
        if self._live:
            yield from self._by_position(self._live)
        if self._request.hints.usual_order:
            shapes = {name: entry.tensor.shape for name, entry in self._model.entries.items()}
            lone = names.unbiased(shapes)
            # Such a weight may be an embedding, which sorts elsewhere. Those come early in a net.
            for count in sorted({*range(min(len(lone), _MAX_EMBEDDINGS) + 1), len(lone)}):
                yield Order(gluon_names.usual_order(shapes, lone[:count]), "Gluon's usual order", is_likely=True)

    def _by_position(self, live: Live) -> Iterator[Order]:
        """The live trainer's order, as it is, and then but for what the masters prove."""
        held, saved, weights = (
            live.optimizers[0][0].names,
            model.saved_names(live, self._model.entries),
            self._model.weights,
        )
        rounded = {k: self._rounding.rounded_from(master) for k, (master, _) in self._split.items() if master}
        proven = {k: each[0] for k, each in rounded.items() if len(each) == 1}
        settled = set(proven.values())
        shapes = {
            name: weights[saved[name]].shape
            for k, name in enumerate(held)
            if saved.get(name) in weights and arrays_in(self._saved.states.get(k)) and saved[name] not in settled
        }
        doubt = ""
        if alike := gluon_names.interchangeable(shapes, live):
            doubt = (
                f"The .states file has no names, and nothing tells apart the states of {listing(alike, 12)}. They go "
                "by position, as in Gluon. If the run's trainer had another order, as when `dense10` sorted before "
                "`dense9`, pass gluon.Trainer a list in that order."
            )
        order = [saved.get(name) for name in held]
        yield Order(order, "the live trainer", doubt=doubt)
        yield Order(
            [proven.get(k, name) for k, name in enumerate(order)], "its masters and the live trainer", doubt=doubt
        )

    def _split_master(self, state: Any) -> tuple[Stored | None, Any]:
        """The master, if there is one, and the rest. For a user's class, its nesting or else the values tell."""
        if objects := [leaf for leaf in _leaves(state) if isinstance(leaf, Inert)]:
            raise CheckpointError(
                f"expected arrays and plain values as the states, found {listing(objects)}, which only running the "
                "pickle could rebuild. If you trust the file, load it into the plain trainer, and then wrap that."
            )
        if not isinstance(state, tuple) or len(state) != 2:
            return None, state
        if self._nesting and not self._dialect:
            master, rest = state[self._nesting.master_position], state[1 - self._nesting.master_position]
            has_master = isinstance(master, Stored) and len(arrays_in(state)) > self._nesting.arrays
            return (master, rest) if has_master else (None, state)
        dialect, may_have = self._dialect, self._pickled.attributes.get("multi_precision", True)
        for position in (int(dialect.master_last),) if dialect else (0, 1) if may_have else ():
            master, rest = state[position], state[1 - position]
            if not isinstance(master, Stored):
                continue
            if dialect and (dialect.bare or isinstance(rest, tuple)):
                return master, rest
            rounded = [] if dialect else [self._model.entries[x].tensor for x in self._rounding.rounded_from(master)]
            if not dialect and not isinstance(rest, Stored) and position == 0:
                return master, rest
            if any(tensor.dtype == "F16" for tensor in rounded) and (position == 0 or evidence.head(master).any()):
                return master, rest
        return None, state

    def _check(self, state: Any, shape: tuple[int, ...] | None) -> None:
        slots = state if isinstance(state, tuple) else (state,)
        fit = (x is None or (isinstance(x, Stored) and x.shape == shape and x.dtype in evidence.FLOATS) for x in slots)
        if self._dialect and (len(slots) > len(self._dialect.slots) or not all(fit)):
            raise ValueError(f"expected the state of {self._pickled.name}, for a parameter of shape {shape}")

    def _last_lr(self) -> float | None:
        """MXNet's own schedulers keep the rate that they last gave as `base_lr`, once their warm-up is over."""
        attributes, scheduler = self._pickled.attributes, self._saved.scheduler
        if scheduler is None:
            return None if attributes.get("lr") is None else float(attributes["lr"])
        if scheduler.name not in SCHEDULERS:
            return None
        values, done = scheduler.attributes, attributes["num_update"]
        if done >= values.get("warmup_steps", 0):
            return float(values["base_lr"])
        share = done / values["warmup_steps"] if values["warmup_mode"] == "linear" else 0
        return float(values["warmup_begin_lr"] + share * (values["warmup_final_lr"] - values["warmup_begin_lr"]))

    def _group(self, states: Mapping[str, schema.State], last_lr: float | None) -> schema.Group:
        attributes = self._pickled.attributes
        members = [] if any(name.startswith(UNNAMED) for name in states) else list(self._model.weights)
        if self._live:
            saved = model.saved_names(self._live, self._model.entries)
            held = {saved.get(name) for name in self._live.optimizers[0][0].names}
            members = [name for name in members if name in held]
        else:
            self._request.note("lost", "MXNet does not save `lr_mult` and `wd_mult`, so they are taken to be 1.")
        rule, options = self._dialect.definition.name if self._dialect else None, {}
        if self._dialect and self._saved.optimizer:
            options = dict(self._dialect.rule(attributes, last_lr or 0.0, attributes["wd"]).options)
            self._dialect.definition(**options)  # The rule knows the range of its options.
            if last_lr is None and self._dialect.has_rate:
                del options["lr"]
        elif isinstance(definition := attributes.get("definition"), Inert):
            rule = definition.name.rpartition(".")[2]
        native = {"lr_mult": 1.0, "wd_mult": 1.0}
        return schema.Group(
            tuple(dict.fromkeys([*members, *states])), self._pickled.name, rule, options, last_lr, native
        )


def _leaves(state: Any) -> list[Any]:
    children = state.values() if isinstance(state, dict) else state if isinstance(state, tuple | list) else None
    return [state] if children is None else [leaf for child in children for leaf in _leaves(child)]


def arrays_in(state: Any) -> list[Stored]:
    return [leaf for leaf in _leaves(state) if isinstance(leaf, Stored)]


def _shape(state: Any) -> tuple[int, ...] | None:
    return max(arrays, key=lambda x: x.nbytes).shape if (arrays := arrays_in(state)) else None


def slots_of(dialect: Dialect, state: Any) -> dict[str, Any]:
    arrays = state if isinstance(state, tuple | list) else (state,)
    return {slot: array for slot, array in zip(dialect.slots, arrays, strict=False) if array is not None}


def carried_in(state: Any) -> dict[str, float]:
    """A rule's carried options, which follow its slots in the state."""
    return state[-1] if isinstance(state, tuple) and state and isinstance(state[-1], dict) else {}


def state_of(state: Any, step: int | None, dialect: Dialect | None, shape: tuple[int, ...] | None) -> schema.State:
    """MXNet's nest as a checkpoint holds it. Without a dialect, the slots are numbered and the rest keeps its place."""
    if dialect:
        return schema.State(step, signed(slots_of(dialect, state), dialect), dict(carried_in(state)))
    numbered = {f"state{k}": x for k, x in enumerate(_leaves(state)) if isinstance(x, Stored) and x.shape == shape}
    return schema.State(step, numbered, {"layout": resolve(state, lambda x: None if x.shape == shape else x)})


def _plain(pickled: Pickled | None) -> dict[str, Any] | None:
    return {"name": pickled.name, "attributes": model.plain(pickled.attributes, [])} if pickled else None


def signed(slots: Mapping[str, Stored], dialect: Dialect) -> dict[str, Stored]:
    """From MXNet's signs to the rules', or back."""
    return {slot: _negated(x) if slot in dialect.negated else x for slot, x in slots.items()}


def _negated(slot: Stored) -> Stored:
    """An 8-bit slot stays one."""
    if not isinstance(slot, packed.Packed) or slot.window != "signed":
        return model.negated(slot)

    def parts() -> tuple[Array, Array]:
        codes, tops = slot.parts()
        return np.where(codes, codes ^ np.uint8(0x80), codes), tops  # Zero has one code.

    return packed.from_parts(slot.shape, slot.window, parts, slot.order)
