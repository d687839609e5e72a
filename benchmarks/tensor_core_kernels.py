"""Print the kernels that a GPU runs for common layers, and which of them `audit` counts as tensor-core kernels.

python benchmarks/tensor_core_kernels.py

NVIDIA renames its kernels from time to time. A product that runs far above the fp32 rate on a kernel that is
marked "-" shows that the patterns in `adapters/torch/_audit/device.py` need a new name.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from mpcore.torch._audit.device import kernel_seconds, uses_tensor_cores

GPU = torch.device("cuda")


def attention(backend: SDPBackend, x: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(backend):
        return nn.functional.scaled_dot_product_attention(x, x, x)


def cases(dtype: torch.dtype) -> Iterator[tuple[str, Callable[[], Any]]]:
    random = partial(torch.randn, device=GPU, dtype=dtype)
    layers = {
        "linear": (nn.Linear(4096, 4096), (4096, 4096)),
        "linear, odd sizes": (nn.Linear(4095, 4095), (4096, 4095)),
        "linear, one row": (nn.Linear(4096, 4096, bias=False), (1, 4096)),
        "convolution": (nn.Conv2d(128, 128, 3), (32, 128, 56, 56)),
        "depthwise convolution": (nn.Conv2d(128, 128, 3, groups=128), (32, 128, 56, 56)),
        "LSTM": (nn.LSTM(512, 512), (8, 64, 512)),
    }
    for name, (layer, shape) in layers.items():
        yield name, partial(layer.to(GPU, dtype), random(shape))
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        if dtype is not torch.float32 or backend == SDPBackend.EFFICIENT_ATTENTION:
            yield backend.name.lower(), partial(attention, backend, random(8, 16, 1024, 64))


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU.")
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for name, run in cases(dtype):
            print(f"{dtype}, {name}")
            try:
                run()
            except RuntimeError as error:
                print(f"  not on this GPU: {error}")
                continue
            kernels = kernel_seconds(lambda run=run: run, GPU)  # type: ignore[misc]
            for kernel, seconds in sorted(kernels.items(), key=lambda item: -item[1])[:3]:
                print(f"  {'TC' if uses_tensor_cores(kernel) else '- '} {seconds * 1e6:6.0f} us  {kernel[:110]}")


if __name__ == "__main__":
    with torch.no_grad():
        main()
