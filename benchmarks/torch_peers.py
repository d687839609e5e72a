"""What mpcore's step is compared with: PyTorch's own sequence for each rule, and streaming the same bytes."""

import importlib.util
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, optim

from mpcore.kernels.plan import BYTES, MEASURE, Variant, columns, passes
from mpcore.rules._rule import GRADIENT

Build = Callable[[list[Tensor]], optim.Optimizer]


class Foreach(optim.Optimizer):
    """A rule that PyTorch lacks, written with its operations over lists of tensors."""

    def __init__(self, update: Callable[..., None], slots: int, parameters: list[Tensor]) -> None:
        super().__init__(parameters, {})
        self.update, self.slots = update, [[torch.zeros_like(p) for p in parameters] for _ in range(slots)]

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        weights = self.param_groups[0]["params"]
        self.update(weights, [weight.grad for weight in weights], *self.slots)


def trust(weights: list[Tensor], directions: Sequence[Tensor], rate: float) -> Sequence[Tensor]:
    size, length = torch.stack(torch._foreach_norm(weights)), torch.stack(torch._foreach_norm(list(directions)))
    return (rate * torch.where((size > 0) & (length > 0), size / length, 1)).unbind()


def lamb(w: list[Tensor], g: list[Tensor], m: list[Tensor], v: list[Tensor]) -> None:
    torch._foreach_lerp_(m, g, 0.1)
    torch._foreach_mul_(v, 0.999)
    torch._foreach_addcmul_(v, g, g, 0.001)
    roots = torch._foreach_sqrt(v)
    torch._foreach_add_(roots, 1e-6)
    directions = torch._foreach_div(m, roots)
    torch._foreach_addcmul_(w, directions, list(trust(w, directions, -1e-3)))


def lars(w: list[Tensor], g: list[Tensor], velocity: list[Tensor]) -> None:
    torch._foreach_mul_(velocity, 0.9)
    torch._foreach_addcmul_(velocity, g, list(trust(w, g, 1e-6)))
    torch._foreach_sub_(w, velocity)


def lion(w: list[Tensor], g: list[Tensor], m: list[Tensor]) -> None:
    directions = torch._foreach_lerp(m, g, 0.1)
    torch._foreach_sign_(directions)
    torch._foreach_add_(w, directions, alpha=-1e-4)
    torch._foreach_lerp_(m, g, 0.01)


def optimizers(rule: str, device: str) -> dict[str, Build]:
    """The fastest forms of a rule that PyTorch has on `device`."""
    if rule in ("lamb", "lars", "lion"):
        updates: dict[str, Callable[..., None]] = {"lamb": lamb, "lars": lars, "lion": lion}
        return {"foreach": partial(Foreach, updates[rule], 2 if rule == "lamb" else 1)}
    classes = {"adam": optim.Adam, "adamw": optim.AdamW, "rmsprop": optim.RMSprop, "adagrad": optim.Adagrad}
    build: Any = partial(optim.SGD, momentum=0.9) if rule == "sgd" else classes[rule]
    if rule == "rmsprop" or (rule == "adagrad" and device != "cpu"):
        return {"foreach": partial(build, foreach=True)} | ({"loop": build} if device == "cpu" else {})
    found: dict[str, Build] = {"fused": partial(build, fused=True)}
    if rule == "adamw" and device == "cpu" and importlib.util.find_spec("deepspeed"):
        found["DeepSpeedCPUAdam"] = importlib.import_module("deepspeed.ops.adam").DeepSpeedCPUAdam
    return found


def in_8_bits() -> dict[str, Build]:
    """Other libraries' AdamW with 8-bit moments, where they are installed."""
    names = [name for name in ("bitsandbytes", "torchao") if importlib.util.find_spec(name)]
    return {name: importlib.import_module(f"{name}.optim").AdamW8bit for name in names}


def sequence(parameters: list[Tensor], build: Build, precision: str) -> Callable[[], object]:
    """Unscale, clip and step, on fp32 weights as under autocast. bf16 needs no scaler, which saves a pass."""
    optimizer, device = build(parameters), parameters[0].device
    # The same gradients serve every step. A real scale would divide them down to subnormals, which are slow.
    scaler = torch.amp.GradScaler(device.type, init_scale=1.0, growth_interval=2**30, enabled=precision == "fp16")
    scaler.scale(torch.ones((), device=device))

    def step() -> None:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(parameters, 1.0)
        scaler.step(optimizer)
        scaler.update()

    return step


def traffic(variant: Variant) -> list[tuple[list[int], list[int]]]:
    """For each pass, the columns that it only reads, and those that it rewrites."""
    touched = [(list(columns(sweep, variant)), sweep.stores) for sweep in (MEASURE, *passes(variant.trace.graph))]
    touched = [([c for c in used if c not in variant.tops.values()], stores) for used, stores in touched]
    return [([GRADIENT], [c for c in used if c != GRADIENT]) if stores else (used, []) for used, stores in touched]


def width(variant: Variant, column: int) -> int:
    return BYTES[variant.dtypes[column]]


def bytes_moved(variant: Variant) -> int:
    return sum(width(variant, column) for read, rewritten in traffic(variant) for column in read + 2 * rewritten)


def streaming(variant: Variant, size: int, device: str) -> Callable[[], object]:
    """The same bytes with next to no arithmetic. On a GPU that is a copy; on a CPU, the same passes."""
    if device != "cpu":
        source = torch.randint(256, (size * bytes_moved(variant) // 2,), dtype=torch.uint8, device=device)
        target = torch.empty_like(source)
        return lambda: target.copy_(source)

    arrays = [np.ones(size, f"i{width(variant, column)}") for column in range(len(variant.dtypes))]
    threads = torch.get_num_threads()
    shares, pool = [np.array_split(array, threads) for array in arrays], ThreadPoolExecutor(threads)
    loops = [host_loop(len(arrays), *columns) for columns in traffic(variant)]
    return lambda: [list(pool.map(loop, *shares)) for loop in loops]


def host_loop(count: int, read: list[int], rewritten: list[int]) -> Any:
    import numba

    lines = [f"def loop({', '.join(f'a{column}' for column in range(count))}):", "  seen = np.int32(0)"]
    lines += ["  for i in range(len(a0)):", *(f"    seen = np.int32(seen | a{column}[i])" for column in read)]
    lines += [*(f"    a{column}[i] += 1" for column in rewritten), "  return seen"]
    exec("\n".join(lines), scope := {"np": np})
    return numba.njit(nogil=True)(scope["loop"])
