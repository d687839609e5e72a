"""Giving work and small tables to a GPU without waiting for it, in ways that a CUDA graph can capture."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpcore._dtypes import Array
from mpcore._errors import ConfigError
from mpcore.kernels.threads import Threads
from mpcore.kernels.triton_writer import NVIDIA_OPTIONS, OPTIONS
from mpcore.torch._base import internals

THREADS = Threads(torch.get_num_threads, internals.LIBRARY)  # For the CPU's kernels.


def runs_triton(device: torch.device) -> bool:
    """CUDA devices, and the CPU under Triton's interpreter."""
    return device.type == "cuda" or (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1")


def is_nvidia(device: torch.device) -> bool:
    """PyTorch calls AMD's GPUs "cuda" too."""
    return device.type == "cuda" and not torch.version.hip


@cache
def widest_float(device: torch.device) -> torch.dtype:
    """Apple's GPUs have no float64, nor have some of Intel's. An unknown accelerator is not counted on to."""
    if device.type == "xpu":
        return torch.float64 if torch.xpu.get_device_properties(device).has_fp64 else torch.float32
    return torch.float64 if device.type in ("cpu", "cuda", "meta") else torch.float32


def accelerators() -> set[str]:
    """The device types, beside the CPU, that this PyTorch was built for. Asking starts no driver."""
    kind = torch.accelerator.current_accelerator()
    return {kind.type} if kind else set()


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def not_ready_for_capture() -> ConfigError:
    return ConfigError(
        "A CUDA graph cannot capture a step that has tables to build. Run one ordinary step first, with gradients "
        "for the same parameters, and after any load."
    )


def upload(array: Array, device: torch.device) -> Tensor:
    """A copy on `device`. From pageable memory the copy would wait for all queued work."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device, copy=True)


class Table:
    """An array of one shape that the host keeps up to date on a device, always at the same address."""

    def __init__(self, device: torch.device) -> None:
        self.tensor: Tensor
        self._device = device
        self._sent: bytes | None = None
        self._captured: list[Tensor] = []  # A graph copies from these again at each replay.

    def holding(self, array: Array) -> Tensor:
        content, capturing = array.tobytes(), is_capturing()
        if self._sent is None:
            self.tensor = upload(array, self._device)
        elif content != self._sent or capturing or self._captured:
            staged = torch.from_numpy(array).pin_memory() if self.tensor.is_cuda else torch.from_numpy(array)
            self.tensor.copy_(staged, non_blocking=True)
            if capturing:
                self._captured.append(staged)
        self._sent = content
        return self.tensor


class Launch:
    """A Triton kernel on a fixed grid. Its arguments keep their device, dtypes and alignment from call to call."""

    def __init__(self, kernel: Any, programs: int, rows: int = 1) -> None:
        self._kernel, self._grid = kernel, (programs, rows, 1)
        self._compiled: Callable[..., None] | None = None  # Calling it skips Triton's search for a specialisation.

    def __call__(self, *arguments: Tensor) -> None:
        device = arguments[0].get_device()
        if device < 0:
            with np.errstate(all="ignore"):  # The interpreter would warn of the very overflows that kernels look for.
                self._kernel[self._grid](*arguments, **OPTIONS)
        elif device != torch.cuda.current_device():
            with torch.cuda.device(device):
                self(*arguments)
        elif self._compiled:
            self._compiled(*arguments)
        else:
            options = NVIDIA_OPTIONS if is_nvidia(arguments[0].device) else OPTIONS
            self._compiled = self._kernel[self._grid](*arguments, **options)[self._grid]
