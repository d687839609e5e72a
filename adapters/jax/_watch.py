"""An identity that shows its gradients to a check. It is silent unless something is differentiated through it."""

import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from mpcore._errors import Error
from mpcore.jax._jaxprs import run, traced_so_far, with_options
from mpcore.jax._trees import is_array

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
    found = {place: x for place, x in zip(places, gradients, strict=True) if type(x) is not ad.Zero}
    if check and any(atom is not None for atom in traced_so_far(list(found.values()))[1]):
        check([found.get(place) for place in range(count)])
    elif check and found:
        _trace_backward_pass()
    return gradients


def _trace_backward_pass() -> None:
    """Outside `jit` a gradient does not show how it was made. So the pass that is under way is traced once more.

    JAX has no public way to its program. It serves only to refuse what is surely wrong, and so may come to nothing.
    """
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    given = next((frame.f_locals for frame in frames if frame.f_code.co_name.startswith("backward_pass")), {})
    if "primals_in" not in given or any(frame.f_code is _trace_backward_pass.__code__ for frame in frames):
        return
    jaxpr, primals = given["jaxpr"], given["primals_in"]
    linear = {k: x.aval for k, x in enumerate(jaxpr.invars) if not is_array(primals[k])}

    def forward(tangents: dict[int, Any]) -> list[Any]:
        return run(ClosedJaxpr(jaxpr, given["consts"]), (dict(enumerate(primals)) | tangents).values())

    try:
        jax.eval_shape(lambda outputs: jax.linear_transpose(forward, linear)(outputs), [x.aval for x in jaxpr.outvars])
    except Error:
        raise
    except Exception:  # The pass itself is none the worse.
        return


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
