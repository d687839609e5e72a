"""The part of a load that is the same in every framework: matching, checking and converting. It changes nothing."""

from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np

from mpcore._errors import CheckpointError, beyond_fp16, listing, show, warn
from mpcore.checkpoint import container
from mpcore.checkpoint.moving import conventions
from mpcore.checkpoint.moving.differences import warn_of_left_out
from mpcore.checkpoint.moving.fitting import Fit
from mpcore.checkpoint.moving.matching import Guide, LiveTensor
from mpcore.checkpoint.moving.names import is_outside
from mpcore.checkpoint.schema import Contents, Entry, Optimizer
from mpcore.checkpoint.tensor import Stored

_ROUNDS_TO_INFINITY = np.float32(65520)  # In fp16.


@dataclass(frozen=True)
class Plan:
    """A checkpoint under a live run's names. Its tensors are read when they are fetched."""

    contents: Contents
    guide: Guide
    framework: str  # The one that loads.
    fit: Fit
    optimizers: Sequence[Optimizer]  # As many as the run has.

    @property
    def is_native(self) -> bool:
        return self.contents.framework == self.framework

    @property
    def tensors(self) -> dict[str, Stored]:
        return self.fit.tensors

    def optimizer_of(self, names: Set[str], position: int = 0) -> Optimizer:
        """The saved optimizer whose parameters are most like `names`. Only among equals does `position` count."""
        distances = [(len(names ^ _names(each)), index != position) for index, each in enumerate(self.optimizers)]
        saved = self.optimizers[distances.index(min(distances))]
        if self.is_native:
            missing, unused = sorted(names - _names(saved)), sorted(_names(saved) - names)
            conventions.check_parameters(missing, unused, strict=self.guide.strict)
        return saved

    def converted(self, saved: Optimizer, live: Mapping[str, conventions.Target], frozen: Collection[str]) -> Optimizer:
        """Another framework's state, as the `live` optimizer would have kept it. `frozen` parameters need none."""
        frameworks = self.contents.framework, self.framework
        converted = conventions.convert(saved, frameworks, live, frozen=frozen, strict=self.guide.strict)
        if self.framework == "jax":
            conventions.warn_of_lookalikes(converted, live)
        return converted


def plan_load(
    contents: Contents,
    live: Sequence[LiveTensor],
    guide: Guide,
    framework: str,
    *,
    optimizers: int,
    entries: Mapping[str, Entry] | None = None,
    spare: Collection[str] = (),
) -> Plan:
    """Fit the weights and buffers, or only `entries`, to a run with so many `optimizers`. It may lack `spare` ones."""
    if entries is None:  # Parameters outside the model come and go with their optimizer.
        saved = contents.weights | contents.buffers
        entries = {name: entry for name, entry in saved.items() if optimizers or not is_outside(name)}
    fit = Fit(entries, live, guide, (contents.framework, framework), spare)
    found = [(x, fit.tensors[x.names[0]]) for x in live if x.names[0] in fit.tensors]
    for tensor, stored in found:
        check_kind(tensor.names[0], stored, tensor.dtype)
    if overflowing := [x.names[0] for x, stored in found if x.dtype == "float16" and exceeds_fp16(stored)]:
        raise beyond_fp16(overflowing, CheckpointError)
    if optimizers and len(contents.optimizers) != optimizers:
        raise CheckpointError(
            f"expected the state of {optimizers} optimizer(s), found that of {len(contents.optimizers)}. "
            "Pass what was passed to `save`, or only the model to load the weights alone."
        )
    warn_of_left_out("tensors", fit.missing, fit.unused)
    with container.malformed("manifest"):
        return Plan(
            contents, guide, framework, fit, list(map(fit.optimizer, contents.optimizers if optimizers else ()))
        )


def check_kind(name: str, stored: Stored, dtype: str) -> None:
    """Refuse values that a tensor of `dtype`, which is named as in NumPy, would cut short."""
    needs = ("complex",) if stored.dtype == "C64" else ("float", "complex") if "F" in stored.dtype else ("",)
    if not any(kind in dtype for kind in needs):
        raise CheckpointError(f"{show(name)}: expected {dtype}, as in the model, found {stored.dtype}.")


def warn_of_new_averages(names: Iterable[str]) -> None:
    """For a run that keeps averages, of those parameters that it loads without one."""
    if missing := list(names):
        warn(f"The saved run has no averages of {listing(missing, 3)}, so they start from the masters.")


def exceeds_fp16(stored: Stored) -> bool:
    if stored.dtype not in ("BF16", "F32", "F64"):
        return False
    values = stored.numpy().reshape(-1)
    sizes = (np.abs(values[start : start + 2**20]) for start in range(0, values.size, 2**20))
    return any(((block >= _ROUNDS_TO_INFINITY) & (block < np.inf)).any() for block in sizes)


def _names(saved: Optimizer) -> set[str]:
    return {name for group in saved.groups for name in group.names}
