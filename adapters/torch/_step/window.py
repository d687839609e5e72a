"""An engine's gradients, from `scale` to the step: an fp32 `.grad` is at true scale, and a 16-bit one is scaled."""

from collections.abc import Iterable, Sequence
from operator import attrgetter

from torch import Tensor

from mpcore._policy import Policy, policy_scales
from mpcore.torch._base.tensors import HALF, beside
from mpcore.torch._step.inner import InnerOptimizer
from mpcore.torch._step.rescaling import Scale
from mpcore.torch._step.true_scale import TrueScale
from mpcore.torch._step.updater import Gradients
from mpcore.torch._weights.edits import Edits
from mpcore.torch._weights.unscaled import GradientsByName, UnscaledGradient
from mpcore.torch._weights.weight import Weight

_unscaled, _is_fresh = attrgetter("accumulator.unscaled"), attrgetter("accumulator.fresh")


class Window:
    """The micro-batches of one step."""

    def __init__(self, inners: Sequence[InnerOptimizer], policy: Policy) -> None:
        self._inners = inners
        self.true_scale = TrueScale(scales=policy_scales(policy), rounded=policy.master != "param")
        self._edits = Edits()
        self._shown = GradientsByName({})  # What `by_name` last handed out.

    def list_parameters(self, others: Iterable[Tensor] = ()) -> None:
        """Look after the parameters that the optimizers hold now, and after `others` of the model."""
        self.true_scale.hold([parameter for inner in self._inners for parameter in inner.listed()], others)

    def collect(self, scale: Scale) -> tuple[Sequence[Gradients], bool]:
        """Each optimizer's gradients, and whether they are scaled: beside 16-bit ones, the others are too."""
        self._shown.check()
        self._edits.before_step()
        lists, is_scaled = self._true_gradients(scale)
        for inner, gradients in zip(self._inners, lists, strict=True):
            for place, grad in enumerate(gradients) if is_scaled else ():
                if grad is not None and grad.dtype not in HALF:
                    gradients[place] = grad * beside(grad, scale)
            if self._shown.parameters or any(map(_unscaled, inner.halves)):
                for place, weight in enumerate(inner.weights):
                    gradients[place] = weight.accumulator.scaled() if _unscaled(weight) else gradients[place]
        return lists, is_scaled

    def by_name(self, scale: Scale) -> GradientsByName:
        """The same mapping for as long as its gradients stand, so that all edits add up."""
        self._true_gradients(scale)
        self.true_scale.check()
        weights = {name: w for inner in self._inners for name, w in zip(inner.names, inner.weights, strict=True)}
        halves = {name: weight.accumulator for name, weight in weights.items() if weight.parameter.dtype in HALF}
        standing = {name: x for name, each in halves.items() if (x := each.unscaled) and x.stands()}
        elsewhere = any(x.mapping is not self._shown.data for x in standing.values())
        if len(standing) < len(halves) or elsewhere or not self._shown.stands():
            self._let_go()
        shown = self._shown
        shown.parameters = {name: weight.parameter for name, weight in weights.items()}
        for name, weight in weights.items():
            if name in standing:
                standing[name].renew(shown.data)
            elif name in halves:
                halves[name].unscaled = UnscaledGradient(weight.parameter, shown.data, name, scale)
            else:
                shown.show(name)
        return shown

    def end(self, *, stepped: bool) -> None:
        """After a step, or after `zero_grad`."""
        self.true_scale.stepped() if stepped else self.true_scale.cleared()
        if stepped:
            self._edits.after_step([inner.halves for inner in self._inners])
        for inner in self._inners:
            for weight in inner.weights if self._shown.parameters else inner.halves:
                if weight.accumulator.fresh or self._shown.parameters:
                    weight.accumulator.reset()
        self._let_go()

    def _true_gradients(self, scale: Scale) -> tuple[list[list[Tensor | None]], bool]:
        """Make the fp32 gradients true, or refuse a loss that was not scaled. Also returns whether any are scaled."""
        halves = [weight for inner in self._inners for weight in inner.halves] if self.true_scale.scales else ()
        if not any(map(_is_fresh, halves)) and any(map(_trains, halves)):
            self.true_scale.assume_scaled(scale)
        self.true_scale.make_true()
        lists = [inner.gradients() for inner in self._inners]
        dtypes = (grad.dtype for gradients in lists for grad in gradients if grad is not None)
        return lists, self.true_scale.scales and (any(map(_trains, halves)) or any(map(HALF.__contains__, dtypes)))

    def _let_go(self) -> None:
        if self._shown.parameters:  # That mapping is now the user's to keep.
            self._shown.parameters, self._shown = {}, GradientsByName({})


def _trains(weight: Weight) -> bool:
    parameter = weight.parameter
    return parameter.dtype in HALF and (parameter.requires_grad or parameter.grad is not None)
