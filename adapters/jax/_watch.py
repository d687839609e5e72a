"""An identity that shows its gradients to a check. It is silent unless something is differentiated through it."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from mpcore.jax._jaxprs import with_options

Check = Callable[[list[Any]], None]


def watched(values: Sequence[Any], check: Check) -> list[Any]:
    """`values`. The hashable `check` gets the gradient of each, or None for one that has none."""
    return list(_WATCH.bind(*values, check=check, places=tuple(range(len(values))), count=len(values)))


def unwatched(equation: JaxprEqn) -> JaxprEqn:
    return with_options(equation, check=None) if equation.primitive is _WATCH else equation


def _jvp(values: Sequence[Any], tangents: Sequence[Any], *, places: Sequence[int], **options: Any) -> tuple[Any, Any]:
    moving = {index: x for index, x in enumerate(tangents) if type(x) is not ad.Zero}
    passed = _WATCH.bind(*moving.values(), places=tuple(places[index] for index in moving), **options)
    return values, list((dict(enumerate(tangents)) | dict(zip(moving, passed, strict=True))).values())


def _transpose(gradients: Sequence[Any], *_: Any, check: Check | None, places: Sequence[int], count: int) -> Any:
    if check:
        found = {place: x for place, x in zip(places, gradients, strict=True) if type(x) is not ad.Zero}
        check([found.get(place) for place in range(count)])
    return gradients


def _same(*values: Any, **_: Any) -> Any:
    return values


_WATCH = Primitive("mpcore_watch")
_WATCH.multiple_results = True
_WATCH.def_impl(_same)
_WATCH.def_abstract_eval(_same)
mlir.register_lowering(_WATCH, lambda _, *values, **__: values)
ad.primitive_jvps[_WATCH] = _jvp
ad.primitive_transposes[_WATCH] = _transpose
batching.primitive_batchers[_WATCH] = lambda values, axes, **options: (_WATCH.bind(*values, **options), axes)
