"""A PyTorch run among the values of its files. The parts are known by their content, since people's keys vary."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

from mpcore._errors import CheckpointError, listing, show
from mpcore._stats import Progress
from mpcore.checkpoint import container, matching, schema
from mpcore.checkpoint.foreign import evidence, model, scalers
from mpcore.checkpoint.foreign.detection import SAFETENSORS, Parsed
from mpcore.checkpoint.foreign.model import Model, Path
from mpcore.checkpoint.foreign.naming import Naming, Order
from mpcore.checkpoint.foreign.request import LiveGroup, Request
from mpcore.checkpoint.foreign.torch_optimizers import Saved, is_state_dict
from mpcore.checkpoint.inert_pickle import Inert
from mpcore.checkpoint.tensor import Stored

FRAMEWORK = "torch"
_USUAL = ("model", "state_dict", "model_state_dict", "model_state", "model_dict", "net", "network", "module", "weights")
_MASTERS = re.compile(r"(amp[ _])?master[ _](param|weight)s", re.IGNORECASE)
_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")
_EXTRA_STATE = "_extra_state"
_USUAL_ORDER = "--usual-order if each group follows model.parameters(); or "
_MODEL_ORDER = "--usual-order with --order FILE that lists model.named_parameters(); or only "
_DEPTH = 4  # How deep the parts may lie.


def read(files: Sequence[Parsed], request: Request) -> tuple[schema.Contents, str | None]:
    """The run, and the tool that saved it."""
    top = files[0].tree if len(files) == 1 else _merged(files)
    parts = _Parts(top)
    chosen = model.choose(parts.models, _USUAL, request)
    if not chosen and not (request.tolerant and parts.optimizers):
        found = "only an optimizer's state" if parts.optimizers else "none"
        raise CheckpointError(f"expected a model's weights, found {found}. Pass the file that has them as well.")
    if others := [model.dotted(path) for path in parts.models if path not in chosen]:
        request.note("exact", f"The model is {listing(map(model.dotted, chosen))}; `extra` has {listing(others)}.")
    values = _unwrapped(model.joined(parts.models, chosen), request)
    if objects := [name for name, x in values.items() if isinstance(x, Inert) and not name.endswith(_EXTRA_STATE)]:
        raise CheckpointError(
            f"{show(objects[0])}: expected a dense tensor, found {show(values[objects[0]])}, which only running the "
            "pickle could rebuild. If you trust the file, load it with torch, and save dense tensors."
        )
    dropped: list[str] = []
    modules = {name: model.plain(values.pop(name), dropped) for name in list(values) if name.endswith(_EXTRA_STATE)}
    tensors = Model.of(FRAMEWORK, values, request, trained=bool(parts.optimizers))
    run = _Run(parts, tensors, request, files, dropped)
    optimizers = run.optimizers() if request.wants_state else []
    taken = {*chosen, *parts.optimizers}
    if parts.optimizers:
        taken |= {*parts.masters, *parts.scalers}
    if not optimizers:
        run.take_loose_masters()
    extra = model.plain(model.without(top, taken), dropped)
    if dropped:
        request.note("approximate", f"Left out, since only running the pickle could rebuild it: {listing(dropped)}.")
    native = {"modules": modules} | _generators(files)
    return schema.Contents(FRAMEWORK, *tensors.split(), optimizers, extra, native), _tool(top, parts, files)


def _merged(files: Sequence[Parsed]) -> dict[Any, Any]:
    """A file that is one part goes under its own name, and one that has several gives its keys."""
    top: dict[Any, Any] = {}
    for file in files:
        parts = _Parts(file.tree)
        paths = [*parts.models, *parts.optimizers, *parts.scalers]
        is_whole = isinstance(file.tree, dict) and paths and () not in paths and not file.in_folder
        for key, value in file.tree.items() if is_whole else [(file.key, file.tree)]:
            while key in top and top[key] != value:
                key = f"{key}+"
            top[key] = value
    return top


class _Parts:
    def __init__(self, top: Any) -> None:
        self.models: dict[Path, dict[str, Any]] = {}
        self.optimizers: dict[Path, Any] = {}
        self.scalers: dict[Path, Any] = {}
        self.masters: dict[Path, list[Stored]] = {}
        self._search(top, ())
        if len(self.optimizers) + len(self.scalers) + len(self.masters) > 3 * model.MAX_PARTS:
            raise ValueError(f"expected at most {model.MAX_PARTS} optimizers")
        # Metrics are often tensors too.
        self.models = {
            k: x for k, x in self.models.items() if any(getattr(t, "shape", ()) for t in x.values())
        } or self.models

    def _search(self, value: Any, path: Path) -> None:
        if is_state_dict(value):
            self.optimizers[path] = value
        elif scalers.is_scaler(value):
            self.scalers[path] = value
        elif path and _MASTERS.fullmatch(str(path[-1])) and isinstance(value, list | tuple):
            self.masters[path] = list(value)
        elif isinstance(value, dict) and _is_model(value):
            self.models[path] = dict(value)
        elif len(path) < _DEPTH and type(value) in (dict, list, tuple):
            for key, child in value.items() if isinstance(value, dict) else enumerate(value):
                if key not in ("callbacks", "loops", "hyper_parameters"):  # Lightning's, which may hold tensors.
                    self._search(child, (*path, key))


def _is_model(value: Mapping[Any, Any]) -> bool:
    if not all(isinstance(key, str) for key in value):
        return False
    items = [item for key, item in value.items() if not key.endswith(_EXTRA_STATE)]
    odd = [item for item in items if not isinstance(item, Stored)]
    tensors = [item for item in items if isinstance(item, Stored) and item.dtype != "U8"]  # Not a generator's state.
    return bool(tensors) and all(isinstance(item, Inert) and item.name.startswith("torch._") for item in odd)


def _unwrapped(values: Mapping[str, Any], request: Request) -> dict[str, Any]:
    """Without the prefixes of DDP and `torch.compile`, unless the live model has a child called `module` too."""

    def matches(names: Mapping[str, Any]) -> int:
        live = request.live
        return sum(matching.renamed(name, live.rename) in live.shapes for name in names) if live else 0

    bare = {_WRAPPER.sub("", name): value for name, value in values.items()}
    while bare and all(name.startswith("module.") for name in bare):
        shorter = {name.removeprefix("module."): value for name, value in bare.items()}
        if matches(shorter) < matches(bare):
            break
        bare = shorter
    return bare if len(bare) == len(values) else dict(values)


class _Run:
    def __init__(
        self, parts: _Parts, tensors: Model, request: Request, files: Sequence[Parsed], dropped: list[str]
    ) -> None:
        self._parts, self._model, self._request = parts, tensors, request
        self._saved: list[Saved] = []
        with nullcontext() if request.wants_state else suppress(CheckpointError), container.malformed("optimizer"):
            found = parts.optimizers.items()
            self._saved = [Saved.of(model.plain(x, dropped if request.wants_state else [], path)) for path, x in found]
        self._live = request.live_in(FRAMEWORK)
        self._saved_names = model.saved_names(self._live, tensors.entries) if self._live else {}
        self._is_trainer = any(file.key == "trainer_state" for file in files)
        self._is_sorted = any(file.format == SAFETENSORS for file in files)
        self._precision = evidence.precision_of(tensors.weights.values()) if self._saved else None

    def optimizers(self) -> list[schema.Optimizer]:
        saved = self._own_optimizers()
        self._place_masters(saved)
        lives = self._live.optimizers if self._live else ()
        free, made, given = self._weights(), [], () if self._lists_model else self._request.hints.order
        for index, each in enumerate(saved):
            own, given = (given, ()) if each is saved[-1] else (given[: len(each.places)], given[len(each.places) :])
            naming = Naming(each.places, free, self._request)
            names = naming.solve(
                list(self._orders(each, lives[index:] + lives[:index])),
                own,
                follows_model=self._has_order and (self._is_trainer or self._request.hints.usual_order),
                advice=_USUAL_ORDER if self._has_order else _MODEL_ORDER,
            )
            for name, others in naming.ties.items():
                self._model.tie(name, others)
            made.append(self._optimizer(each, names, index))
            taken = set() if lives else set(names)
            free = {name: x for name, x in free.items() if name in self._model.entries and name not in taken}
        return made

    @property
    def _lists_model(self) -> bool:
        """With --usual-order, --order gives the model's order, not the optimizer's."""
        return self._request.hints.usual_order and bool(self._request.hints.order)

    @property
    def _has_order(self) -> bool:
        """Whether the model's order is known. A safetensors file sorts its names."""
        return bool(self._live) or self._lists_model or not self._is_sorted

    def _weights(self) -> dict[str, Stored]:
        weights = self._model.weights
        first = (
            self._request.hints.order if self._lists_model else self._saved_names.values() if self._is_sorted else ()
        )
        return {name: weights[name] for name in (*first, *weights) if name in weights}

    def _own_optimizers(self) -> list[Saved]:
        """Where a file has several models and one is taken, the optimizers of the others stay behind."""
        shapes = {None, *(tensor.shape for tensor in self._model.weights.values())}
        fitting = [each for each in self._saved if all(place.shape in shapes for place in each.places)]
        if len(self._parts.models) > 1 and 0 < len(fitting) < len(self._saved):
            self._request.note("exact", "The optimizers of the other models are left out.")
            return fitting
        return self._saved

    def _place_masters(self, saved: Sequence[Saved]) -> None:
        places = [(each, index) for each in saved for index in range(len(each.places))]
        for path, masters in self._parts.masters.items() if saved else ():
            if len(masters) != len(places):
                raise CheckpointError(
                    f"{show(model.dotted(path))}: expected a master for each of the optimizer's {len(places)} "
                    f"parameters, found {len(masters)}. Pass --weights-only to `mpcore convert`."
                )
            for (each, index), master in zip(places, masters, strict=True):
                each.add_master(index, master)

    def take_loose_masters(self) -> None:
        """Without an optimizer, a master still refines the one weight that it rounds to."""
        lists = [*self._parts.masters.values(), *(group for each in self._saved for group in each.fp32_groups)]
        masters = [x for each in lists for x in each] + [place.master for each in self._saved for place in each.places]
        weights = evidence.Weights(self._model.weights)
        found: dict[str, dict[int, Stored]] = {}
        for master in (master for master in masters if isinstance(master, Stored)):
            for name in weights.rounded_from(master):
                found.setdefault(name, {})[id(master)] = master
        self._model.take_masters({name: x.popitem()[1] for name, x in found.items() if len(x) == 1}, self._request)

    def _orders(self, saved: Saved, lives: Sequence[Sequence[LiveGroup]]) -> Iterator[Order]:
        if saved.names and None not in saved.names:
            known = {alias: name for name, x in self._model.entries.items() for alias in (name, *x.aliases)}
            bare = list(_unwrapped(dict.fromkeys(map(str, saved.names)), self._request))
            yield Order([known.get(name, name) for name in bare], "the names in the file")
        sizes = [len(group["params"]) for group in saved.groups]
        for groups in (groups for groups in lives if [len(group.names) for group in groups] == sizes):
            yield Order([self._saved_names.get(name) for group in groups for name in group.names], "the live optimizer")

    def _optimizer(self, saved: Saved, names: Sequence[str], index: int) -> schema.Optimizer:
        weights, request = self._model.weights, self._request
        masters = {name: place.master for name, place in zip(names, saved.places, strict=True) if place.master}
        for position, group in enumerate(saved.fp32_groups):
            members = [name for name, place in zip(names, saved.places, strict=True) if place.group == position]
            halves = [name for name in members if name in weights and weights[name].dtype in evidence.HALF]
            masters |= dict(zip(halves, group, strict=True)) if len(halves) == len(group) else {}
        self._model.take_masters(masters, request)
        self._model.note_lost_masters(set(names), request)
        lives = [group for groups in self._live.optimizers for group in groups] if self._live else []
        live = {self._saved_names[name]: group for group in lives for name in group.names if name in self._saved_names}
        groups, states = saved.described(names, {name: x.shape for name, x in weights.items()}, live, request)
        steps = max((state.step or 0 for state in states.values()), default=0)
        return schema.Optimizer(scalers.after(self._progress(saved, index), steps), groups, states, [saved.rest])

    def _progress(self, saved: Saved, index: int) -> Progress:
        found = list(self._parts.scalers.values())
        if progress := saved.progress:
            return progress
        if isinstance(own := saved.outer.get("loss_scaler", saved.outer), dict) and "cur_scale" in own:
            return scalers.read(own, self._precision, self._request)
        if not found:
            return scalers.absent(self._precision, self._request)
        return scalers.read(found[index if len(found) == len(self._saved) else 0], self._precision, self._request)


def _generators(files: Sequence[Parsed]) -> dict[str, Any]:
    """The Trainer's, which has one state for a single device and a list for several."""
    for file in files:
        if file.key == "rng_state" and isinstance(file.tree, dict) and isinstance(file.tree.get("cpu"), Stored):
            cuda = file.tree.get("cuda", [])
            return {"rng": {"cpu": file.tree["cpu"], "cuda": [cuda] if isinstance(cuda, Stored) else list(cuda)}}
    return {}


def _tool(top: Any, parts: _Parts, files: Sequence[Parsed]) -> str | None:
    if any(file.key == "trainer_state" for file in files):
        return "Hugging Face Trainer"
    if isinstance(top, dict) and "pytorch-lightning_version" in top:
        return "Lightning"
    if any("param_groups" not in value for value in parts.optimizers.values()):
        return "FP16_Optimizer"
    return "apex" if parts.masters or any("scale" not in value for value in parts.scalers.values()) else None
