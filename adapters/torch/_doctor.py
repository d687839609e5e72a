"""PyTorch's part of `mpcore doctor`."""

import torch
from torch import nn

from mpcore._dtypes import Array
from mpcore._stats import Stats
from mpcore.torch._wrap import wrap


def build() -> str:
    kits = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    built = "".join(f", built for {kit} {version}" for kit, version in kits.items() if version)
    return f"{torch.__version__}{built}{', but it sees no GPU' * bool(built and not torch.cuda.is_available())}"


def devices() -> dict[str, str]:
    found = {"cpu": f"{torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        found[f"cuda:{index}"] = f"{gpu.name}, capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    found |= {f"xpu:{index}": torch.xpu.get_device_name(index) for index in range(torch.xpu.device_count())}
    return found | ({"mps": "Apple GPU"} if torch.backends.mps.is_available() else {})


def train(device: str, start: Array, gradients: Array, rate: float) -> tuple[Stats, Array]:
    """Adam under an fp16 policy, a step for each gradient."""
    model = nn.ParameterList([torch.tensor(start, device=device)])
    opt = wrap(model, torch.optim.Adam(model.parameters(), rate), precision="fp16")
    for gradient in gradients:
        opt.scale((model[0] * torch.tensor(gradient, device=device)).sum()).backward()
        opt.step()
        opt.zero_grad()
    return opt.stats, model[0].detach().cpu().numpy()
