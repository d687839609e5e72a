"""What is not exact when a run goes on under another framework's optimizer, as warnings."""

from collections.abc import Collection
from dataclasses import dataclass, field

from mpcore._errors import listing, show, warn
from mpcore.checkpoint.schema import Optimizer

_MEANINGS = {
    "eps_before_correction": "epsilon is added before the bias correction",
    "eps_in_sqrt": "epsilon is under the square root",
    "lr_in_momentum": "the momentum holds the learning rate, which differs once that changes",
    "decay_after_step": "the momentum holds the decay of the new weight",
    "decoupled_decay": "the weight decay is decoupled from the gradient",
}


@dataclass
class Differences:
    """Each finding once, however many parameters it is about."""

    arithmetic: dict[str, None] = field(default_factory=dict)
    numbers: dict[str, None] = field(default_factory=dict)
    remarks: dict[str, None] = field(default_factory=dict)
    undecayed: list[str] = field(default_factory=list)  # Parameters that only an Optax rule says are decayed.
    exact: str = ""  # The saved rule, as it is typed.

    def add_option(self, key: str, saved: object, live: object) -> None:
        """One that changes the arithmetic."""
        if key in _MEANINGS:
            phrase = f"in the {'saved' if saved else 'live'} rule alone, {_MEANINGS[key]} ({key})"
        else:
            phrase = f"{key} was {show(saved)} and is now {show(live)}"
        self.arithmetic[phrase] = None

    def add_leftovers(self, saved: Optimizer, framework: str) -> None:
        native = saved.native if isinstance(saved.native, dict) else {}
        if framework == "jax" and (keys := sorted({str(key) for x in saved.state.values() for key in x.native})):
            self.remarks[f"Optax's state {listing(keys)} has no counterpart here, and is left out."] = None
        if native.get("window"):
            self.remarks["The micro-batches that were saved after the last step are dropped."] = None
        attributes = (native.get("optimizer") or {}).get("attributes", {})
        for key in ("clip_gradient", "clip_weights"):
            if attributes.get(key) is not None and not any(key in group.options for group in saved.groups):
                self.remarks[f"MXNet's {key}={show(attributes[key])} is no part of the rule, and is left out."] = None

    def warn(self, framework: str) -> None:
        if self.arithmetic:
            warn(
                f"The live optimizer's rule differs from the one that {show(framework)} ran, so the run goes on "
                f"approximately: {'; '.join(self.arithmetic)}. For the exact rule, use from_rule({self.exact})."
            )
        if self.numbers:
            warn(f"The run was saved with {', '.join(self.numbers)}. It goes on with the live values.")
        if self.undecayed:
            warn(
                f"Outside JAX, {listing(self.undecayed, 3)} have weight_decay=0, while in JAX no mask is known to "
                "leave them out. Their steps differ unless one does."
            )
        for remark in self.remarks:
            warn(remark)


def warn_of_left_out(what: str, missing: Collection[str], unused: Collection[str]) -> None:
    said = [f"the file has none for {listing(missing)}"] if missing else []
    said += [f"the saved {listing(unused)} went nowhere"] if unused else []
    if said:
        warn(f"strict=False leaves out {what}: {', and '.join(said)}.")
