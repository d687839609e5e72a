"""`apex.multi_tensor_apply`."""

from collections.abc import Callable
from typing import Any

from mpcore.torch.apex._errors import absent

__all__ = ["MultiTensorApply", "multi_tensor_applier"]
__getattr__ = absent("apex.multi_tensor_apply")


class MultiTensorApply:
    """Calls one of `amp_C`'s operations with `chunk_size` in front, which they ignore."""

    available = True

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(self, op: Callable[..., Any], noop_flag_buffer: Any, tensor_lists: Any, *args: Any) -> Any:
        return op(self.chunk_size, noop_flag_buffer, tensor_lists, *args)


multi_tensor_applier = MultiTensorApply(65536)
