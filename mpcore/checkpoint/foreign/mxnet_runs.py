"""A Gluon run in a `.params` file and a `.states` file, which knows each parameter only by its place in the trainer."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mpcore._errors import CheckpointError, listing
from mpcore.checkpoint import schema
from mpcore.checkpoint.foreign import evidence, gluon_names, model, scalers
from mpcore.checkpoint.foreign.detection import PARAMS, Parsed
from mpcore.checkpoint.foreign.model import Model
from mpcore.checkpoint.foreign.naming import OWN_ORDER, UNNAMED, Naming, Order, Place
from mpcore.checkpoint.foreign.request import Request
from mpcore.checkpoint.foreign.torch_optimizers import UNKNOWN
from mpcore.checkpoint.moving import names
from mpcore.checkpoint.moving.mxnet_dialects import DIALECTS, Dialect
from mpcore.checkpoint.parsers.inert_pickle import Inert
from mpcore.checkpoint.parsers.mxnet_files import Pickled, States
from mpcore.checkpoint.tensor import Stored
from mpcore.checkpoint.values import resolve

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
        optimizers.append(trainer.optimizer({bare[name]: now[name] for name in saved}))
    return schema.Contents(FRAMEWORK, *tensors.split(), optimizers, None, {"rounded": rounded}), None


class _Trainer:
    def __init__(self, saved: States, tensors: Model, request: Request) -> None:
        self._saved, self._model, self._request = saved, tensors, request
        self._live = request.live_in(FRAMEWORK)
        self._pickled = saved.optimizer or self._stand_in()
        self._dialect = DIALECTS.get(self._pickled.name)
        self._rounding = evidence.Weights(tensors.weights)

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

    def optimizer(self, spelled: Mapping[str, str]) -> schema.Optimizer:
        """`spelled` has the model's name for each name in the `.params` file."""
        saved, tensors, request = self._saved, self._model, self._request
        split = {index: self._split(state) for index, state in saved.states.items()}
        orders = list(self._orders(spelled))
        if (size := max(split, default=-1) + 1) > _MAX_PARAMETERS:
            raise ValueError(f"expected at most {_MAX_PARAMETERS:,} parameters")
        # Running statistics have a place in the trainer, but no state, so only the places with state need names.
        places = [Place(0, _shape(master, state), master, state is not None) for master, state in split.values()]
        if 0 < len(given := request.hints.order) < size:
            raise CheckpointError(
                f"--order: expected at least {size} names, with the running statistics, found {len(given)}."
            )
        given = tuple(given[index] for index in split) if given else ()
        orders = [x._replace(names=[x.names[k] for k in split]) for x in orders if len(x.names) >= size]
        naming = Naming(places, tensors.weights, request)
        advice = f"--usual-order if the net is flat and its trainer was made from collect_params(), or {OWN_ORDER}"
        found = dict(zip(split, naming.solve(orders, given, follows_model=False, advice=advice), strict=True))
        self._note_doubt([name for index, name in found.items() if not split[index][0]], spelled)
        for name, others in naming.ties.items():
            tensors.tie(name, others)
        precision = evidence.precision_of(x for x in tensors.weights.values() if x.dtype == "F16")
        tensors.take_masters({found[k]: master for k, (master, _) in split.items() if master}, request)
        tensors.note_lost_masters(naming.maybe_trained, request)
        states = {
            found[k]: self._state(state, saved.counts.get(k), _shape(*split[k])) for k, (_, state) in split.items()
        }
        under_amp = "old_update_multi_precision" in self._pickled.attributes
        progress = scalers.absent("fp16" if under_amp else precision, request)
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
            yield Order([known.get(numbered.get(k)) for k in range(len(numbered))], "the names in the file")
        if gluon_names.is_prefixed(list(spelled)) and (not self._live or gluon_names.is_sorted(self._live)):
            order = [known[name] for name in sorted(spelled)]
            # Otherwise the trainer may have held only some of the net.
            if self._model.buffers.issuperset(order[max(self._saved.states, default=-1) + 1 :]):
                yield Order(order, "the sorted names, as Gluon orders them")
        if self._live:
            saved = model.saved_names(self._live, self._model.entries)
            yield Order([saved.get(name) for name in self._live.optimizers[0][0].names], "the live trainer")
        if self._request.hints.usual_order:
            shapes = {name: entry.tensor.shape for name, entry in self._model.entries.items()}
            lone = names.unbiased(shapes)
            # Such a weight may be an embedding, which sorts elsewhere. Those come early in a net.
            for count in sorted({*range(min(len(lone), _MAX_EMBEDDINGS) + 1), len(lone)}):
                yield Order(gluon_names.usual_order(shapes, lone[:count]), "Gluon's usual order", is_likely=True)

    def _note_doubt(self, unproven: Sequence[str], spelled: Mapping[str, str]) -> None:
        """Gluon's names count all the layers of a process, and `dense10` sorts before `dense9`."""
        prefixed = list(self._live.prefixed) if self._live and not gluon_names.is_prefixed(list(spelled)) else []
        shapes = Counter(tensor.shape for tensor in self._model.weights.values())
        doubtful = [x for x in unproven if x in self._model.entries and shapes[self._model.entries[x].tensor.shape] > 1]
        numbers = {int(digits) for name in prefixed for digits in re.findall(r"(\d+)_[a-z_]+$", name)}
        if doubtful and sorted(prefixed) != sorted(prefixed, key=names.natural) and 0 not in numbers:
            self._request.note(
                "approximate",
                f"The state of {listing(doubtful, 3)} is matched by the trainer's order, which depends on the layers "
                "that this process made before. If the run's order differed, pass gluon.Trainer a list in that order.",
            )

    def _split(self, state: Any) -> tuple[Stored | None, Any]:
        """The master, if there is one, and the rest. For a user's class, only the values tell one from a slot."""
        if objects := [leaf for leaf in _leaves(state) if isinstance(leaf, Inert)]:
            raise CheckpointError(
                f"expected arrays and plain values as the states, found {listing(objects)}, which only running the "
                "pickle could rebuild. If you trust the file, load it into the plain trainer, and then wrap that."
            )
        if not isinstance(state, tuple) or len(state) != 2:
            return None, state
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

    def _state(self, state: Any, step: int | None, shape: tuple[int, ...] | None) -> schema.State:
        if dialect := self._dialect:
            arrays = state if isinstance(state, tuple) else (state,)
            slots = {slot: x for slot, x in zip(dialect.slots, arrays, strict=False) if x is not None}
            if len(arrays) > len(dialect.slots) or any(
                not isinstance(x, Stored) or x.shape != shape or x.dtype not in evidence.FLOATS for x in slots.values()
            ):
                raise ValueError(f"expected the state of {self._pickled.name}, for a parameter of shape {shape}")
            return schema.State(step, signed(slots, dialect))
        slots = {f"state{k}": x for k, x in enumerate(_leaves(state)) if isinstance(x, Stored) and x.shape == shape}
        return schema.State(step, slots, {"layout": resolve(state, lambda x: None if x.shape == shape else x)})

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
            if last_lr is None:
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


def _shape(master: Stored | None, state: Any) -> tuple[int, ...] | None:
    arrays = [leaf for leaf in _leaves((master, state)) if isinstance(leaf, Stored)]
    return max(arrays, key=lambda x: x.nbytes).shape if arrays else None


def _plain(pickled: Pickled | None) -> dict[str, Any] | None:
    return {"name": pickled.name, "attributes": model.plain(pickled.attributes, [])} if pickled else None


def signed(slots: Mapping[str, Stored], dialect: Dialect) -> dict[str, Stored]:
    """From MXNet's signs to the rules', or back."""
    return {slot: model.negated(x) if slot in dialect.negated else x for slot, x in slots.items()}
