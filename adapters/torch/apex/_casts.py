"""O1: autocast left on outside any model, and the functions that users give a precision of their own."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mpcore._errors import show
from mpcore.torch._autocast import _Mode, _mode, _set_mode
from mpcore.torch._tensors import PRECISIONS, map_tensors
from mpcore.torch.apex._errors import AmpError

Function = Callable[..., Any]

# What apex runs in fp32, and autocast does only on a GPU. And the LSTM, for which most CPUs have no fp16 kernel.
_FP32_ON_CPU = (
    "acos", "asin", "cosh", "cosine_similarity", "cumprod", "cumsum", "dist", "erfinv", "exp", "expm1", "group_norm",
    "layer_norm", "linalg_vector_norm", "log", "log10", "log1p", "log2", "log_softmax.int", "logsumexp",
    "pow.Scalar", "pow.Tensor_Scalar", "pow.Tensor_Tensor", "reciprocal", "renorm", "rsqrt", "sinh", "softmax.int",
    "softplus", "std.correction", "sum", "sum.dim_IntList", "tan", "var.correction", "lstm.data", "lstm.input",
)  # fmt: skip


class Casts:
    def __init__(self) -> None:
        self._devices: tuple[str, ...] = ()
        self._undo = ExitStack()
        # On a GPU autocast refuses this one, even in fp32.
        self._registered: list[tuple[Any, str, str]] = [(functional, "binary_cross_entropy", "float")]

    def is_active(self) -> bool:
        return any(map(torch.is_autocast_enabled, self._devices))

    def activate(self, devices: Iterable[str]) -> None:
        self._deactivate()
        self._devices = tuple(filter(torch.amp.is_autocast_available, devices))
        for device in self._devices:
            self._undo.callback(_set_mode, device, _mode(device))
            # With the cache on, 16-bit copies of the weights would outlive a step or a load.
            _set_mode(device, _Mode(True, torch.float16, False))
        if "cpu" in self._devices:
            library = torch.library.Library("aten", "IMPL")
            self._undo.callback(library._destroy)
            for name in _FP32_ON_CPU:
                library.impl(name, functools.partial(_in_fp32, name), "AutocastCPU")
        for owner, name, kind in self._registered:
            self._patch(owner, name, kind)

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
            self._patch(owner, name, kind)

    def decorated(self, function: Function, kind: str) -> Function:
        """`function` with its floating arguments in "half", in "float", or in the widest of them: "promote"."""

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not self.is_active():
                return function(*args, **kwargs)
            dtype = {"half": torch.float16, "float": torch.float32}.get(kind) or _widest((args, kwargs))
            args, kwargs = _cast((args, kwargs), dtype)
            with self._disable_casts() if kind == "float" else nullcontext():
                return function(*args, **kwargs)

        return call

    def _patch(self, owner: Any, name: str, kind: str) -> None:
        own, patched = getattr(owner, "__dict__", {}).get(name), self.decorated(getattr(owner, name), kind)
        self._undo.callback(setattr, owner, name, own) if own else self._undo.callback(delattr, owner, name)
        setattr(owner, name, staticmethod(patched) if isinstance(own, staticmethod | classmethod) else patched)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return map_tensors(lambda x: x.to(dtype) if x.dtype in PRECISIONS else x, value)


def _widest(value: Any) -> torch.dtype:
    tensors: list[Tensor] = []
    map_tensors(lambda x: tensors.append(x) or x, value)  # type: ignore[func-returns-value]
    dtypes = {x.dtype for x in tensors if x.dtype in PRECISIONS}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def _in_fp32(name: str, *args: Any, **kwargs: Any) -> Any:
    packet, _, overload = name.partition(".")
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)):
        return getattr(getattr(torch.ops.aten, packet), overload or "default")(*_cast(args, torch.float32), **kwargs)
