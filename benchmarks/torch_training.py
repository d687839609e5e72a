"""Whole training steps beside `torch.autocast`, `clip_grad_norm_` and fused AdamW, on the device at hand.

python benchmarks/torch_training.py [--rows python experts ...] [--masters param copy] [--peaks]
python benchmarks/torch_training.py --rows distilgpt2 --peaks --masters split+bf16 stochastic+8bit

The limit is a plain bf16 model with the same clipping and optimizer, which keeps no fp32 value at all. The models have
random weights, so nothing is downloaded. It needs transformers.
"""

import argparse
import random
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from measure import SHAPES, StartedAt, interleaved, processor
from torch import Tensor, nn
from torch_step import Step, parameters, with_peak
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import mpcore
import mpcore.torch as mp

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GPT2, SMALL = SHAPES.values()
# Gradients that serve every step would be divided down to subnormals by a real scale. This one costs the same.
UNIT_SCALE: dict[str, Any] = {"init_scale": 1.0, "growth_interval": 2**30}


class Contender(NamedTuple):
    autocast: Callable[[], Any]
    scale: Callable[[Tensor], Tensor]
    step: Step
    zero_grad: Step


def contender(name: str, model: nn.Module, precision: str) -> Contender:
    """`name` is "autocast", "limit", or one of mpcore's masters with any slots, as in "split+8bit"."""
    is_scaled = precision == "fp16" and name != "limit"
    autocast = partial(torch.autocast, DEVICE, torch.float16 if is_scaled else torch.bfloat16)
    if name not in ("autocast", "limit"):
        (master, _, slots), scale = name.partition("+"), mpcore.LossScale(**UNIT_SCALE) if is_scaled else None
        policy = mpcore.Policy(precision, master=master, loss_scale=scale, slots=slots or "fp32")
        opt = mp.wrap(model, torch.optim.AdamW(model.parameters(), 1e-5), precision=policy, clip_norm=1.0, fused=True)
        return Contender(nullcontext, opt.scale, opt.step, opt.zero_grad)
    trained = list((model.bfloat16() if name == "limit" else model).parameters())
    optimizer, scaler = (
        torch.optim.AdamW(trained, 1e-5, fused=True),
        torch.amp.GradScaler(DEVICE, enabled=is_scaled, **UNIT_SCALE),
    )

    def step() -> None:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(trained, 1.0)
        scaler.step(optimizer)
        scaler.update()

    return Contender(nullcontext if name == "limit" else autocast, scaler.scale, step, optimizer.zero_grad)


def llama(width: int, layers: int, vocabulary: int = 256, **options: int) -> nn.Module:
    sizes = {"intermediate_size": 4 * width, "num_attention_heads": max(width // 64, 2), **options}
    config = LlamaConfig(hidden_size=width, num_hidden_layers=layers, vocab_size=vocabulary, use_cache=False, **sizes)
    model: nn.Module = LlamaForCausalLM(config)
    return model


def whole(
    make: Callable[[], nn.Module], shape: tuple[int, int], name: str, *, batches: int = 1, compiled: bool = False
) -> Step:
    """The forward and backward passes of so many micro-`batches`, and the step, in bf16."""
    with torch.device(DEVICE):
        model, tokens = make(), torch.randint(256, shape)
    run = contender(name, model, "bf16")
    forward = torch.compile(model) if compiled else model

    def step() -> None:
        for _ in range(batches):
            with run.autocast():
                loss = forward(tokens, labels=tokens).loss
            run.scale(loss).backward()
        run.step()
        run.zero_grad()

    return step


def alone(shapes: list[tuple[int, ...]], precision: str, name: str, *, share: float = 1) -> Step:
    """From the end of a backward pass, which has reached a random `share` of the tensors, to the end of the step."""
    run, choice = contender(name, model := parameters(shapes, DEVICE), precision), random.Random(0)
    pairs, seed = [(p, torch.randn_like(p)) for p in model], torch.ones((), device=DEVICE, requires_grad=True)
    starts: list[float] = []

    def give(_: Tensor) -> None:
        for parameter, gradient in choice.sample(pairs, round(share * len(pairs))):
            parameter.grad = gradient
        starts.append(time.perf_counter())

    def step() -> StartedAt:
        run.zero_grad()
        run.scale(seed + 0).backward()
        run.step()
        return StartedAt(starts.pop())

    seed.register_hook(give)
    return step


NARROW, WIDE = partial(llama, 32, 32), partial(llama, 512, 8)
ROWS: dict[str, tuple[str, Callable[[str], Step]]] = {
    "python": ("Bound by Python: a Llama of width 32, 32 layers, 16 tokens", partial(whole, NARROW, (1, 16))),
    "python-4": ("The same, four micro-batches", partial(whole, NARROW, (1, 16), batches=4)),
    "wide-4": ("Width 512, 8 layers, 128 tokens, four micro-batches", partial(whole, WIDE, (1, 128), batches=4)),
    "experts": ("The step alone, on a random half of 512 tensors", partial(alone, [(64, 64)] * 512, "bf16", share=0.5)),
    "small": ("The step with its unscaling, fp16, 1,000 tensors of 1,024", partial(alone, SMALL, "fp16")),
    "large": ("The step with its unscaling, fp16, GPT-2", partial(alone, GPT2, "fp16")),
    "distilgpt2": ("distilgpt2, 16 tokens", partial(whole, lambda: GPT2LMHeadModel(GPT2Config(n_layer=6)), (1, 16))),
}
ON_A_GPU: dict[str, tuple[str, Callable[[], nn.Module], tuple[int, int]]] = {
    "gpt2": ("GPT-2, 8 x 1,024 tokens", lambda: GPT2LMHeadModel(GPT2Config(use_cache=False)), (8, 1024)),
    "llama": ("A 1B Llama, 2 x 1,024 tokens", partial(llama, 2048, 16, 32000, num_key_value_heads=8), (2, 1024)),
}
for _key, (_label, _make, _shape) in ON_A_GPU.items() if DEVICE == "cuda" else ():
    ROWS[_key] = _label, partial(whole, _make, _shape)
    ROWS[f"{_key}-compiled"] = "The same, compiled", partial(whole, _make, _shape, compiled=True)


def row(key: str, masters: list[str], seconds: float, peaks: bool) -> list[str]:
    label, make = ROWS[key]
    names = ["autocast", *(x for x in masters if x in ("param", "copy") or "fp16" not in label), "limit"]
    made = {name: with_peak(partial(make, name), DEVICE) if peaks else (make(name), 0) for name in names}
    wait = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    times = interleaved({name: step for name, (step, _) in made.items()}, seconds=seconds, wait=wait)

    def cell(name: str) -> str:
        speed = f"{1e3 * times[name]:.1f} ms" if name == "autocast" else f"{times['autocast'] / times[name]:.2f}"
        return speed + (f", {made[name][1] / 1e6:.0f} MB" if peaks else "")

    return [label, *(cell(name) if name in times else "" for name in ("autocast", *masters, "limit"))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=ROWS)
    parser.add_argument("--masters", nargs="+", default=["param", "copy", "split"])
    parser.add_argument("--seconds", type=float, default=15, help="for each row")
    parser.add_argument("--peaks", action="store_true", help="add each one's peak memory")
    args = parser.parse_args()
    hardware = torch.cuda.get_device_name() if DEVICE == "cuda" else f"{processor()}, {torch.get_num_threads()} threads"
    print(f"{hardware}; torch {torch.__version__}. So many times as fast as autocast:\n")
    heads = ["Work", "autocast", *("The default" if x == "param" else f'`"{x}"`' for x in args.masters), "Plain bf16"]
    print("| " + " | ".join(heads) + " |\n" + "|---" * len(heads) + "|")
    for key in args.rows:
        print("| " + " | ".join(row(key, args.masters, args.seconds, args.peaks)) + " |", flush=True)


if __name__ == "__main__":
    main()
