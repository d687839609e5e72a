"""O1: autocast left on outside any model, and the functions that users give a precision of their own."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn import functional

from mpcore._errors import show
from mpcore.torch._base import internals
from mpcore.torch._base.tensors import PRECISIONS, map_tensors
from mpcore.torch.apex._errors import AmpError

Function = Callable[..., Any]

# Operations that apex casts. Each gets a kernel of ours on the devices whose autocast leaves it alone.
_OPERATIONS = {
    "float": (
        "acos", "asin", "cosh", "cosine_similarity", "cumprod", "cumsum", "dist", "erfinv", "exp", "expm1", "gelu",
        "group_norm", "layer_norm", "linalg_vector_norm", "log", "log10", "log1p", "log2", "log_softmax.int",
        "logsumexp", "pow.Scalar", "pow.Tensor_Scalar", "pow.Tensor_Tensor", "reciprocal", "renorm", "rsqrt", "sinh",
        "softmax.int", "softplus", "std.correction", "sum", "sum.dim_IntList", "tan", "upsample_bicubic2d",
        "upsample_bilinear2d", "upsample_linear1d", "upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d",
        "upsample_trilinear3d", "var.correction",
    ),
    "half": ("addmv", "addr", "mv"),
    "promote": ("bilinear", "cross", "dot"),
}  # fmt: skip
_FLOAT_ON_CPU = ("lstm.data", "lstm.input")  # Most CPUs have no fp16 kernel for them.


class Casts:
    def __init__(self) -> None:
        self._devices: tuple[str, ...] = ()
        self._undo = ExitStack()
        self._around_backward: list[str] = []  # The devices with casts on where the running backward pass began.
        self._registered: list[tuple[Any, str, str]] = [(Tensor, "cpu", "float")]

    def is_active(self) -> bool:
        return any(map(torch.is_autocast_enabled, self._devices))

    def activate(self, devices: Iterable[str]) -> None:
        self._deactivate()
        self._devices = tuple(filter(torch.amp.is_autocast_available, devices))
        for device in self._devices:
            _turn_on(device, self._undo)
        library = torch.library.Library("aten", "IMPL")
        self._undo.callback(internals.destroy, library)
        for device in {"cpu", "cuda", "mps", "xpu"}.intersection(self._devices):
            _fill_gaps(library, device)
        if {"cuda", "xpu"}.intersection(self._devices):  # Their autocast refuses this one, even in fp32.
            self._patch(functional, "binary_cross_entropy", partial(self.decorated, kind="float"))
        for owner, name, kind in self._registered:
            self._patch(owner, name, partial(self.decorated, kind=kind))
        # apex cast what Python called: a custom function's `backward`, but not PyTorch's own derivatives.
        self._patch(torch.autograd, internals.RUN_BACKWARD, self._backward_pass())
        self._patch(BackwardCFunction, "apply", self._custom_backward())

    def _deactivate(self) -> None:
        self._undo.close()
        self._devices = ()

    @contextmanager
    def _disable_casts(self) -> Iterator[None]:
        enabled = list(filter(torch.is_autocast_enabled, self._devices))
        for device in enabled:
            torch.set_autocast_enabled(device, False)
        try:
            yield
        finally:
            for device in enabled:
                torch.set_autocast_enabled(device, device in self._devices)

    def register(self, owner: Any, name: str, kind: str) -> None:
        if not callable(getattr(owner, name, None)):
            raise AmpError(f"Expected {show(owner)} to have a function {show(name)}, found none.")
        self._registered.append((owner, name, kind))
        if self._devices:
            self._patch(owner, name, partial(self.decorated, kind=kind))

    def decorated(self, function: Function, kind: str) -> Function:
        """`function` with its floating arguments in "half", in "float", or in the widest of them: "promote"."""

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not self.is_active():
                return function(*args, **kwargs)
            args, kwargs = _cast((args, kwargs), kind)
            with self._disable_casts() if kind == "float" else nullcontext():
                return function(*args, **kwargs)

        return call

    @contextmanager
    def _backward_pass(self) -> Iterator[None]:
        outer, self._around_backward = self._around_backward, list(filter(torch.is_autocast_enabled, self._devices))
        try:
            with self._disable_casts():
                yield
        finally:
            self._around_backward = outer

    @contextmanager
    def _custom_backward(self) -> Iterator[None]:
        with ExitStack() as undo:
            for device in self._around_backward:
                _turn_on(device, undo)
            yield

    def _patch(self, owner: Any, name: str, decorator: Callable[[Function], Function]) -> None:
        own, patched = getattr(owner, "__dict__", {}).get(name), decorator(getattr(owner, name))
        self._undo.callback(setattr, owner, name, own) if own else self._undo.callback(delattr, owner, name)
        setattr(owner, name, staticmethod(patched) if isinstance(own, staticmethod | classmethod) else patched)


def _turn_on(device: str, undo: ExitStack) -> None:
    undo.callback(_set_mode, device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
    undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
    _set_mode(device, True, torch.float16)
    torch.set_autocast_cache_enabled(False)  # Or 16-bit copies of the weights would outlive a step or a load.


def _set_mode(device: str, enabled: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled(device, enabled)
    torch.set_autocast_dtype(device, dtype)


def _fill_gaps(library: torch.library.Library, device: str) -> None:
    key = f"Autocast{device.upper()}"
    kinds = {name: kind for kind, names in _OPERATIONS.items() for name in names}
    for name, kind in (kinds | dict.fromkeys(_FLOAT_ON_CPU if device == "cpu" else (), "float")).items():
        if not internals.has_kernel(f"aten::{name}", key):
            packet, _, overload = name.partition(".")
            operation = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(name, partial(_kernel, operation, kind, key), key)


def _kernel(operation: Function, kind: str, key: str, /, *args: Any, **kwargs: Any) -> Any:
    with internals.without_dispatch_key(key):
        return operation(*_cast(args, kind), **kwargs)


def _cast(value: Any, kind: str) -> Any:
    dtype = {"half": torch.float16, "float": torch.float32}.get(kind) or _widest(value)
    return map_tensors(lambda x: x.to(dtype) if x.dtype in PRECISIONS else x, value)


def _widest(value: Any) -> torch.dtype:
    tensors: list[Tensor] = []
    map_tensors(lambda x: tensors.append(x) or x, value)  # type: ignore[func-returns-value]
    dtypes = {x.dtype for x in tensors if x.dtype in PRECISIONS}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32
