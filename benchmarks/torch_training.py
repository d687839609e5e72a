"""A whole training step of distilgpt2, beside `torch.autocast` with GradScaler, clipping and fused AdamW.

python benchmarks/torch_training.py [--precision bf16] [--batch 8] [--length 512]

The model has distilgpt2's architecture and random weights, so nothing is downloaded. It needs transformers.
"""

import argparse
from functools import partial

import torch
from measure import interleaved, processor
from torch import Tensor, nn
from torch_step import Step, with_peak
from transformers import GPT2Config, GPT2LMHeadModel

import mpcore
import mpcore.torch as mp


def distilgpt2(tokens: Tensor) -> nn.Module:
    model: nn.Module = GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False))
    return model.to(tokens.device)


def ours(tokens: Tensor, precision: str, master: str) -> Step:
    model = distilgpt2(tokens)
    policy = mpcore.Policy(precision, master=master, loss_scale=1024 if precision == "fp16" else None)
    opt = mp.wrap(model, torch.optim.AdamW(model.parameters(), 1e-5), precision=policy, clip_norm=1.0, fused=True)

    def step() -> None:
        opt.scale(model(tokens, labels=tokens).loss).backward()
        opt.step()
        opt.zero_grad()

    return step


def autocast(tokens: Tensor, precision: str) -> Step:
    model, device = distilgpt2(tokens), tokens.device.type
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    scaler = torch.amp.GradScaler(device, init_scale=1024, enabled=precision == "fp16")

    def step() -> None:
        with torch.autocast(device, torch.float16 if precision == "fp16" else torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="bf16", choices=["fp16", "bf16"])
    parser.add_argument("--batch", type=int, default=8 if on_gpu else 1)
    parser.add_argument("--length", type=int, default=512 if on_gpu else 16)
    args = parser.parse_args()
    device = "cuda" if on_gpu else "cpu"
    tokens = torch.randint(50257, (args.batch, args.length), device=device)
    masters = ("copy", "split", "stochastic") if args.precision == "bf16" else ("copy",)
    makers = {"autocast": partial(autocast, tokens, args.precision)}
    makers |= {f"mpcore, {master}": partial(ours, tokens, args.precision, master) for master in masters}
    makers["mpcore, copy"]()()  # Libraries' workspaces and the compiler's memory are no contender's.
    made = {name: with_peak(make, device) for name, make in makers.items()}
    steps = {name: step for name, (step, _) in made.items()}
    times = (
        interleaved(steps, seconds=3, wait=torch.cuda.synchronize, calls=5) if on_gpu else interleaved(steps, seconds=3)
    )
    hardware = torch.cuda.get_device_name() if on_gpu else processor()
    print(f"{hardware}; torch {torch.__version__}; {args.precision}; {args.batch} x {args.length} tokens")
    for name, (_, peak) in made.items():
        ratio = times["autocast"] / times[name]
        print(f"{name}: {1e3 * times[name]:.1f} ms, {ratio:.2f}x as fast as autocast; peak {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
