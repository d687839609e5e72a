"""What the device has, and what it does with its time."""

import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.profiler import DeviceType, ProfilerActivity, profile

from mpcore.torch._audit.subject import Subject
from mpcore.torch._base import internals
from mpcore.torch._base.device import is_nvidia

_CPU_UNITS = {"fp16": ("avx512_fp16", "amx_fp16", "fp16_arith"), "bf16": ("avx512_bf16", "amx_bf16", "bf16")}
_GPU_GENERATION = {"fp16": 7, "bf16": 8}

# NVIDIA documents no kernel names. These are the ones that profiles show.
_TENSOR_CORES = re.compile(
    r"""
      nvjet                                       # cuBLASLt, from Hopper on
    | sm([7-9]\d|1\d\d)_xmma                      # cuBLAS and cuDNN
    | [hsi](884|1688|16816|8816)                  # older ones, named after the shape of their instruction
    | tensorop | [hwg]mma                         # CUTLASS, and instructions by name
    | flash_fwd | flashattn | fmha | _sdpa_       # flash, memory-efficient and cuDNN attention
    """,
    re.VERBOSE | re.IGNORECASE,
)
# Members of those families that use the ordinary cores.
_ORDINARY = re.compile(r"_ffma|_simt_|combine|fmha_cutlassF_(f32\w+_sm[57]|\w+_sm5)\d", re.IGNORECASE)


def uses_tensor_cores(kernel: str) -> bool:
    return bool(_TENSOR_CORES.search(kernel)) and not _ORDINARY.search(kernel)


def tensor_core_share(kernels: dict[str, float]) -> float | None:
    total = sum(kernels.values())
    return sum(spent for name, spent in kernels.items() if uses_tensor_cores(name)) / total if total else None


def kernel_seconds(prepare: Callable[[], Callable[[], Any]], device: torch.device) -> dict[str, float]:
    """The time of each kernel of a pass on an NVIDIA GPU. Elsewhere, and inside another profile, there are none.

    It is the least of a few passes, since a kernel's time includes the turns of other processes on the GPU.
    """
    if not is_nvidia(device) or internals.is_profiling():
        return {}
    profiles = [_profile(prepare(), device) for _ in range(3)]
    return {name: min(each[name] for each in profiles if name in each) for name in set[str]().union(*profiles)}


def _profile(run: Callable[[], Any], device: torch.device) -> dict[str, float]:
    torch.cuda.synchronize(device)
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], acc_events=True) as profiler:
        run()
        torch.cuda.synchronize(device)
    kernels = defaultdict[str, float](float)
    for event in profiler.events():
        if event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            kernels[event.name] += event.time_range.elapsed_us() / 1e6
    return dict(kernels)


class Timing(NamedTuple):
    seconds: float
    python: float  # Until the call returned, by when a GPU has all of its work.


def timings(subject: Subject, models: list[nn.Module]) -> list[Timing]:
    """The median times of each model's pass. They take turns, so that a busy spell slows them alike."""

    def once(model: nn.Module) -> Timing:
        run = subject.prepare(model)
        subject.synchronize()
        start = time.perf_counter()
        run()
        returned = time.perf_counter()
        subject.synchronize()
        return Timing(time.perf_counter() - start, returned - start)

    for model in models:
        once(model)
    rounds: list[list[Timing]] = []
    while len(rounds) < 3 or (len(rounds) < 25 and sum(each.seconds for both in rounds for each in both) < 1):
        rounds.append([once(model) for model in models])
    return [Timing(*map(statistics.median, zip(*each, strict=True))) for each in zip(*rounds, strict=True)]


def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()


def lacks_units(device: torch.device, precision: str) -> bool:
    """Whether the device is known to have no fast arithmetic in this precision."""
    if precision == "fp32":
        return False
    if is_nvidia(device):  # The GTX 16 series is of a generation with tensor cores, and has none.
        return torch.cuda.get_device_capability(device)[0] < _GPU_GENERATION[precision] or "GTX" in name_of(device)
    if device.type != "cpu":
        return False
    if hasattr(torch.cpu, "get_capabilities"):
        return not any(map(torch.cpu.get_capabilities().get, _CPU_UNITS[precision]))
    return not getattr(torch.ops.mkldnn, f"_is_mkldnn_{precision}_supported")()
