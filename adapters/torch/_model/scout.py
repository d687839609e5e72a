"""Tells the user where a model's own code counts on fp32 weights."""

import re
import traceback
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mpcore._errors import show, warn
from mpcore.torch._base import internals
from mpcore.torch._base.device import is_capturing
from mpcore.torch._base.tensors import HALF, PRECISIONS, is_plain
from mpcore.torch._weights.repeats import Repeats

_CASTS = ("to", "type", "type_as", "tensor", "as_tensor", "arange")
_LOOKS = 16  # So many calls at most, of a module that casts whole numbers which have so far been small enough.
_ABOUT_DTYPES = re.compile(r"\bHalf|BFloat16|float16|(same|mixed) dtype")


class Scout:
    """All the modules of a model with 16-bit weights share one. It follows only the first outermost call of each."""

    def __init__(self) -> None:
        self.repeats = Repeats()
        self._calls: dict[int, int] = {}  # By the id of a module.
        self._has_told = False

    @internals.never_compile_within
    def following(self, module: nn.Module) -> AbstractContextManager[Any]:
        if self._has_told or self._calls.get(id(module), 0) >= _LOOKS or is_capturing() or internals.is_tracing():
            return nullcontext()
        calls, self._calls[id(module)] = self._calls.get(id(module), 0), _LOOKS
        if any(map(_would_run_otherwise, module.modules())):
            return nullcontext()
        return _Casts(self, id(module), calls + 1)

    def notice(self, numbers: Tensor, dtype: torch.dtype, module: int, calls: int) -> None:
        """`numbers` were cast to `dtype`. A mask's are 0 and 1, or negative, or huge."""
        numbers = numbers.float()
        if self._has_told or not (1 < numbers.max() < 2**24 and torch.equal(numbers, numbers.round())):
            return
        self._calls[module] = calls
        if len(lost := numbers[(numbers.to(dtype) != numbers) & (numbers > 0)]):
            self._has_told = True
            warn(
                f"The model rounds whole numbers to {PRECISIONS[dtype]}: {lost[0]:.0f} became {lost[0].to(dtype):.0f}. "
                "If they take the dtype of a weight, as in `steps.to(weight.dtype)`, mpcore made that 16 bits wide. "
                "Cast them with .float(), name that layer in Policy(keep_fp32=...), or train with master='param'."
            )


class _Casts(TorchFunctionMode):
    def __init__(self, scout: Scout, module: int, calls: int) -> None:
        super().__init__()
        self._scout, self._module, self._calls = scout, module, calls

    @internals.never_compile_within
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if torch.compiler.is_compiling() or getattr(function, "__name__", None) not in _CASTS or not args:
            return result
        if type(result) is Tensor and result.dtype in HALF and result.numel() and not result.requires_grad:
            source = args[0]
            if function is torch.arange or not isinstance(source, Tensor):
                source = function(*args, **{**(kwargs or {}), "dtype": torch.float32})
            if source.dtype not in HALF and is_plain(source) and not internals.is_transformed():
                self._scout.notice(source, result.dtype, self._module, self._calls)
        return result


def _would_run_otherwise(module: nn.Module) -> bool:
    """Under a function mode, compiled code is compiled again, and attention leaves its fast path for inference."""
    if isinstance(module, nn.MultiheadAttention):
        return not module.training
    return internals.is_compiled(module)


@internals.never_compile_within
def explain(error: Exception, model: nn.Module, dtype: torch.dtype) -> None:
    """Add the cause and the way out to an error of PyTorch's about dtypes."""
    if _ABOUT_DTYPES.search(str(error)):
        paths = {id(module): path for path, module in model.named_modules()}
        callers = [paths.get(id(frame.f_locals.get("self"))) for frame, _ in traceback.walk_tb(error.__traceback__)]
        where = next((f" in {show(path)}" for path in reversed(callers) if path), "")
        error.add_note(
            f"mpcore has rounded this model's weights to {PRECISIONS[dtype]}, and the code{where} may count on fp32 "
            "ones. Name the layer that holds the weight in Policy(keep_fp32=...), or train with master='param'."
        )
