"""A PyTorch run from its parts: the model, and each optimizer with its names, masters and scaler."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any

from mpcore._errors import CheckpointError, listing, show
from mpcore._stats import Progress
from mpcore.checkpoint import container, schema
from mpcore.checkpoint.foreign import evidence, model, scalers, zero_runs
from mpcore.checkpoint.foreign.detection import SAFETENSORS, Parsed
from mpcore.checkpoint.foreign.model import Model
from mpcore.checkpoint.foreign.naming import OWN_ORDER, Naming, Order
from mpcore.checkpoint.foreign.request import LiveGroup, Request
from mpcore.checkpoint.foreign.torch_optimizers import Saved
from mpcore.checkpoint.foreign.torch_parts import EXTRA_STATE, Parts, merged, unwrapped
from mpcore.checkpoint.moving.names import is_bookkeeping
from mpcore.checkpoint.parsers import zero_folders
from mpcore.checkpoint.parsers.inert_pickle import Inert
from mpcore.checkpoint.tensor import Stored

FRAMEWORK = "torch"
_USUAL = ("model", "state_dict", "model_state_dict", "model_state", "model_dict", "net", "network", "module", "weights")
_USUAL_ORDER = f"--usual-order if the optimizer was built from model.parameters(), whole or in groups, or {OWN_ORDER}"
_MODEL_ORDER = '--order FILE with the output of print(*dict(model.named_parameters()), sep="\\n")'


def read(files: Sequence[Parsed], request: Request) -> tuple[schema.Contents, str | None]:
    """The run, and the tool that saved it."""
    files = [x._replace(tree=zero_runs.alone(x.tree, request)) if zero_folders.is_part(x.tree) else x for x in files]
    top = files[0].tree if len(files) == 1 else merged(files)
    parts = Parts(top)
    chosen = model.choose(parts.models, _USUAL, request)
    if not chosen and not request.tolerant:
        found = "only an optimizer's state" if parts.optimizers else "none"
        raise CheckpointError(f"expected a model's weights, found {found}. Pass the file that has them as well.")
    if others := [model.dotted(path) for path in parts.models if path not in chosen]:
        request.note("exact", f"The model is {listing(map(model.dotted, chosen))}; `extra` has {listing(others)}.")
    values = unwrapped(model.joined(parts.models, chosen), request)
    if objects := [name for name, x in values.items() if isinstance(x, Inert) and not name.endswith(EXTRA_STATE)]:
        raise CheckpointError(
            f"{show(objects[0])}: expected a dense tensor, found {show(values[objects[0]])}, which only running the "
            "pickle could rebuild. If you trust the file, load it with torch, and save dense tensors."
        )
    dropped: list[str] = []
    modules = {name: model.plain(values.pop(name), dropped) for name in list(values) if name.endswith(EXTRA_STATE)}
    tensors = Model.of(FRAMEWORK, values, request, trained=bool(parts.optimizers))
    if not request.live_in(FRAMEWORK):
        tensors.buffers |= tensors.entries.keys() & unwrapped(dict.fromkeys(files[0].buffers), request)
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


class _Run:
    def __init__(
        self, parts: Parts, tensors: Model, request: Request, files: Sequence[Parsed], dropped: list[str]
    ) -> None:
        self._parts, self._model, self._request = parts, tensors, request
        self._saved: list[Saved] = []
        with nullcontext() if request.wants_state else suppress(CheckpointError), container.malformed("optimizer"):
            found = parts.optimizers.items()
            self._saved = [Saved.of(model.plain(x, dropped if request.wants_state else [], path)) for path, x in found]
        self._live = request.live_in(FRAMEWORK)
        self._saved_names = model.saved_names(self._live, tensors.entries) if self._live else {}
        self._follows_model = request.hints.usual_order or _is_trainer(files)
        self._is_sorted = any(file.format == SAFETENSORS for file in files)
        if not self._live and any(any(x.averages) or any(place.master for place in x.places) for x in self._saved):
            tensors.tie_copies([name for each in self._saved for name in self._keys(each)])
        self._precision = evidence.precision_of(tensors.weights.values()) if self._saved else None

    def optimizers(self) -> list[schema.Optimizer]:
        saved = self._own_optimizers()
        self._place_masters(saved)
        lives = self._live.optimizers if self._live else ()
        free, made, given = self._weights(), [], () if self._lists_model else self._request.hints.order
        for index, each in enumerate(saved):
            own, given = (given, ()) if each is saved[-1] else (given[: len(each.places)], given[len(each.places) :])
            naming = Naming(each.places, free, self._request)
            if each.is_keyed and self._keys(each):
                own = ()
            names = naming.solve(
                list(self._orders(each, lives[index:] + lives[:index])),
                own,
                follows_model=self._has_order and self._follows_model and not each.is_keyed,
                advice=OWN_ORDER if each.is_keyed else self._advice,
            )
            self._model.buffers -= set(names)
            for name, others in naming.ties.items():
                self._model.tie(name, others)
            self._take_masters(each, names)
            self._model.note_lost_masters(naming.maybe_trained, self._request)
            made.append(self._optimizer(each, names, index))
            taken = set() if lives else set(names)
            free = {name: x for name, x in free.items() if name in self._model.entries and name not in taken}
        return made

    @property
    def _lists_model(self) -> bool:
        """Where the groups follow the model, --order may give the model's order, and not the optimizer's."""
        return self._follows_model and bool(self._request.hints.order)

    @property
    def _has_order(self) -> bool:
        """Whether the model's order is known. A safetensors file sorts its names."""
        return bool(self._live) or self._lists_model or not self._is_sorted

    @property
    def _advice(self) -> str:
        if self._follows_model:
            return OWN_ORDER if self._has_order else _MODEL_ORDER
        return _USUAL_ORDER if self._has_order else f"--usual-order and {_MODEL_ORDER}, or only {OWN_ORDER}"

    def _weights(self) -> dict[str, Stored]:
        """Those that may have state, in the model's order as far as that is known."""
        weights = self._model.weights
        if any(len(each.places) > len(weights) for each in self._saved):  # Integers may be frozen parameters.
            tensors = {name: entry.tensor for name, entry in self._model.entries.items() if not is_bookkeeping(name)}
            weights = {name: x for name, x in tensors.items() if name in weights or x.dtype[0] in "IU"}
        if not self._lists_model:
            first = self._saved_names.values() if self._is_sorted else ()
            return {name: weights[name] for name in (*first, *weights) if name in weights}
        if not (listed := [name for name in self._known(self._request.hints.order) if name in weights]):
            raise CheckpointError(f"--order: expected names such as {listing(weights, 3)}, found none of the file's.")
        return {name: weights[name] for name in listed}

    def _known(self, names: Iterable[str]) -> list[str]:
        """Parameters' names as the file's weights have them: without wrappers, and the first where they are tied."""
        first = {alias: name for name, x in self._model.entries.items() for alias in (name, *x.aliases)}
        return [first.get(name, name) for name in unwrapped(dict.fromkeys(names), self._request)]

    def _keys(self, saved: Saved) -> list[str]:
        """The weights that the file names for an optimizer, which may know them from within one part of the model."""
        if not saved.names or None in saved.names:
            return []
        first = {alias: name for name, x in self._model.entries.items() for alias in (name, *x.aliases)}
        names = list(unwrapped(dict.fromkeys(map(str, saved.names)), self._request))
        prefixes = [alias.removesuffix(names[0]) for alias in first if f".{alias}".endswith(f".{names[0]}")]
        fitting = [prefix for prefix in prefixes if all(prefix + name in first for name in names)]
        fitting = [""] if "" in fitting else fitting
        return [first[fitting[0] + name] for name in names] if len(fitting) == 1 else []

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
        """For a load without the optimizer: by name where the file has names, and otherwise by value."""
        for each in self._saved:
            if len(names := self._keys(each)) == len(each.places):
                self._take_masters(each, names)
        lists = [*self._parts.masters.values(), *(group for each in self._saved for group in each.fp32_groups)]
        masters = [x for each in lists for x in each] + [place.master for each in self._saved for place in each.places]
        self._model.take_loose_masters(masters, self._model.weights, self._request)

    def _orders(self, saved: Saved, lives: Sequence[Sequence[LiveGroup]]) -> Iterator[Order]:
        if saved.names and None not in saved.names:
            yield Order(self._keys(saved) or self._known(map(str, saved.names)), "the names in the file")
        if saved.is_keyed:
            return
        if self._lists_model and not self._request.hints.usual_order:
            yield Order(self._known(self._request.hints.order), "--order")
        sizes = [len(group["params"]) for group in saved.groups]
        for groups in (groups for groups in lives if [len(group.names) for group in groups] == sizes):
            names = [self._saved_names.get(name) for group in groups for name in group.names]
            yield Order(names, "the live optimizer", is_likely=True)

    def _take_masters(self, saved: Saved, names: Sequence[str]) -> None:
        weights = self._model.weights
        masters = {name: place.master for name, place in zip(names, saved.places, strict=True) if place.master}
        for position, group in enumerate(saved.fp32_groups):
            members = [name for name, place in zip(names, saved.places, strict=True) if place.group == position]
            halves = [name for name in members if name in weights and weights[name].dtype in evidence.HALF]
            masters |= dict(zip(halves, group, strict=True)) if len(halves) == len(group) else {}
        self._model.take_masters(masters, self._request)

    def _optimizer(self, saved: Saved, names: Sequence[str], index: int) -> schema.Optimizer:
        weights, request = self._model.weights, self._request
        lives = [group for groups in self._live.optimizers for group in groups] if self._live else []
        live = {self._saved_names[name]: group for group in lives for name in group.names if name in self._saved_names}
        groups, states = saved.described(names, {name: x.shape for name, x in weights.items()}, live, request)
        steps = max((state.step or 0 for state in states.values()), default=0)
        averages = {name: x for name, x in zip(names, saved.averages, strict=True) if x and name in weights}
        progress = scalers.after(self._progress(saved, index), steps)
        return schema.Optimizer(progress, groups, states, [saved.rest], averages)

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


def _is_trainer(files: Sequence[Parsed]) -> bool:
    return any(file.key == "trainer_state" for file in files)


def _tool(top: Any, parts: Parts, files: Sequence[Parsed]) -> str | None:
    if _is_trainer(files):
        return "Hugging Face Trainer"
    if isinstance(top, dict) and "pytorch-lightning_version" in top:
        return "Lightning"
    if any("param_groups" not in value for value in parts.optimizers.values()):
        return "FP16_Optimizer"
    return "apex" if parts.masters or any("scale" not in value for value in parts.scalers.values()) else None
