"""Fine-tune a language model on a text file in bf16. Kill it at any time; the same command goes on exactly.

python examples/finetune_gpt2.py book.txt
python examples/finetune_gpt2.py book.txt --precision fp32 --checkpoint out/fp32.safetensors
"""

import argparse
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mpcore
import mpcore.torch as mp


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--precision", default="bf16", choices=["bf16", "fp16", "fp32"])
    parser.add_argument("--checkpoint", type=Path, default=Path("out/gpt2.safetensors"))
    parser.add_argument("--steps", type=positive, default=20)
    parser.add_argument("--save-every", type=positive, default=5)
    parser.add_argument("--batch", type=positive, default=1)
    parser.add_argument("--length", type=positive, default=32, help="tokens in a sample")
    return parser.parse_args()


def main() -> None:
    args = arguments()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {args.text} as UTF-8 text: {error}")
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"])
    if not 2 <= args.length <= len(tokens):
        sys.exit(f"--length must be from 2 to {len(tokens)}, the number of tokens in {args.text}.")
    samples = tokens.unfold(0, args.length, 1)

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device).train()
    opt = mp.wrap(model, torch.optim.AdamW(model.parameters(), lr=1e-4), precision=args.precision, clip_norm=1.0)
    scheduler = torch.optim.lr_scheduler.LinearLR(opt, start_factor=0.1, total_iters=10)

    done = 0
    args.checkpoint.parent.mkdir(parents=True, exist_ok=True)
    if args.checkpoint.exists():
        extra = mp.load(args.checkpoint, model, opt)  # Also restores the generator that dropout draws from.
        scheduler.load_state_dict(extra["scheduler"])
        done = extra["step"]
        print(f"Resuming from step {done}.")
    print(f"{args.precision} on {device}; the update runs on: {opt.stats.path}")

    for step in range(done + 1, args.steps + 1):
        # The step alone decides the batch, so the order of the data needs no saving.
        picks = torch.randint(len(samples), (args.batch,), generator=torch.Generator().manual_seed(step))
        batch = samples[picks].to(device)
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        opt.scale(loss).backward()
        opt.step()
        opt.zero_grad()
        if not opt.stats.skipped:
            scheduler.step()
        print(f"step {step} loss {loss.item():.9g}", flush=True)
        if step % args.save_every == 0 or step == args.steps:
            mp.save(args.checkpoint, model, opt, extra={"step": step, "scheduler": scheduler.state_dict()})


if __name__ == "__main__":
    try:
        main()
    except mpcore.Error as error:
        sys.exit(str(error))
