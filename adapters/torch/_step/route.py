"""The choice between the fused path and the generic one, which each step makes anew."""

from mpcore._errors import ConfigError
from mpcore._loss_scale import LossScale
from mpcore.kernels.fallback import Broken, Choice, Unfusable
from mpcore.torch._step.dialects import obstacle
from mpcore.torch._step.fused import FusedUpdater
from mpcore.torch._step.generic import GenericUpdater, needs_closure
from mpcore.torch._step.inner import InnerOptimizer
from mpcore.torch._step.updater import Criteria, Gradients, Updater


class Route:
    def __init__(self, inner: InnerOptimizer, settings: LossScale, fused: bool | None) -> None:
        self.inner, self.fused, self._choice = inner, FusedUpdater(inner, settings), Choice(fused, inner.slots)
        self._why_generic = self._choice.never  # In the latest step.

    def path(self) -> str:
        return self._choice.path(self.fused.backend, self._why_generic)

    def check(self) -> None:
        """Refuse what is already known to rule out a fused step, if only that will do."""
        if self._choice.insists and (path := self.path()).startswith("generic: "):
            raise self._choice.refusal(path.removeprefix("generic: "))
        self.inner.check_slots(self.inner.optimizer.param_groups)

    @property
    def always_generic(self) -> bool:
        inner = self.inner
        return not self._choice.insists and bool(self._choice.never or obstacle(inner.optimizer, inner.dialect))

    def prepared(self, gradients: Gradients, criteria: Criteria) -> Updater:
        self._why_generic = self._choice.never
        try:
            if not self._choice.never:
                self.fused.prepare(gradients, criteria)
                return self.fused
        except Unfusable as reason:
            self.fused.forget()
            if isinstance(reason, Broken) and not self._choice.insists and self.inner.ranks and self.fused.norms():
                # The other ranks' kernels may work, and they would wait for this one in other collectives.
                raise ConfigError(f"On this rank {reason}. Pass fused=False on all ranks.") from reason.__cause__
            self._choice.fall_back(reason)
            self._why_generic = str(reason)
        if not self.inner.dialect and needs_closure(self.inner.optimizer):
            raise ConfigError(f"{self.inner.name} needs a closure. Wrap it on its own, and call step(closure).")
        (generic := GenericUpdater(self.inner)).prepare(gradients, criteria)
        return generic
