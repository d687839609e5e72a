"""A rule as it runs on MXNet's own state: with its clipping by value, and its sign of the momentum."""

from functools import cache
from typing import Any

from mpcore import rules
from mpcore.dialects.mxnet_optimizers import Attributes, Dialect
from mpcore.rules._rule import Definition, Rule
from mpcore.rules._symbols import Symbol, clip

CLIPS = ("clip_gradient", "clip_weights")
_CLIP_AFTER_DECAY = (rules.adam, rules.rmsprop, rules.adamax, rules.nadam)  # MXNet's others clip the bare gradient.


def native_rule(dialect: Dialect, attributes: Attributes, lr: Any, wd: Any) -> Rule:
    rule = dialect.rule(attributes, lr, wd)
    clips = {key: attributes.get(key) for key in CLIPS if key not in rule.options}
    if not dialect.negated and all(value is None for value in clips.values()):
        return rule
    return Rule(_native(rule.definition, dialect.negated), {**rule.options, **clips})


class _Native(Definition):
    def __init__(self, inner: Definition, negated: tuple[str, ...]) -> None:
        super().__init__(inner.function, inner.slots, inner.carried)
        self._part, self._negated = inner, negated
        self._added = [key for key in CLIPS if key not in inner.defaults]
        self.function, self.defaults = self._apply, inner.defaults | dict.fromkeys(self._added)

    def static(self, key: str, value: Any) -> Any:
        return super().static(key, value) if key in self._added else self._part.static(key, value)

    def _apply(self, w: Symbol, g: Symbol, *slots: Symbol, **options: Any) -> list[Symbol]:
        clips = {key: options.pop(key) for key in self._added}
        if (bound := clips.get("clip_gradient")) is not None:
            if self._part in _CLIP_AFTER_DECAY and not options.get("decoupled_decay"):
                decay = options["weight_decay"] * w
                g = g - decay if options["maximize"] else g + decay
                options["weight_decay"] *= 0  # Not a bare 0, whose product with the weight would rule out small slots.
            g = clip(g, -bound, bound)
        flips = [name in self._negated for name in self.slots]
        given = [-slot if flip else slot for slot, flip in zip(slots, flips, strict=True)]
        made, carried = self._part.function(w, g, *given, **options), ()
        if self.carried:
            made, carried = made[: 1 + len(slots)], made[1 + len(slots) :]
        w, *results = self._outputs(made)
        if (bound := clips.get("clip_weights")) is not None:
            w = clip(w, -bound, bound)
        steps = zip(slots, given, results, flips, strict=True)
        return [w, *(old if new is seen else -new if flip else new for old, seen, new, flip in steps), *carried]


_native = cache(_Native)
