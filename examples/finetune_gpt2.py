"""Fine-tune a language model on a text file in bf16. Kill it at any time; the same command goes on exactly.

python examples/finetune_gpt2.py book.txt --export out/model
python examples/finetune_gpt2.py book.txt --precision fp32 --checkpoint out/fp32
python examples/finetune_gpt2.py book.txt --master stochastic --slots 8bit    # Adam in six bytes a parameter
torchrun --nproc-per-node 2 examples/finetune_gpt2.py book.txt

On SIGTERM, which job schedulers send before they kill, it ends its step, saves and stops.
Under torchrun the model is sharded with FSDP2, and the ranks share each batch. Any number of them can go on with it.
"""

import argparse
import os
import signal
import sys
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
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
    parser.add_argument("--master", default="param", choices=["param", "copy", "split", "stochastic"])
    parser.add_argument("--slots", default="fp32", choices=["fp32", "bf16", "8bit"])
    parser.add_argument(
        "--checkpoint", type=Path, default=Path("out/gpt2"), help="a folder, which keeps the last three"
    )
    parser.add_argument("--export", type=Path, help="a folder for the trained model, which loads without mpcore")
    parser.add_argument("--steps", type=positive, default=20)
    parser.add_argument("--save-every", type=positive, default=5)
    parser.add_argument("--batch", type=positive, default=1, help="samples in a step, over all ranks")
    parser.add_argument("--length", type=positive, default=32, help="tokens in a sample")
    return parser.parse_args()


def join_ranks(device: str) -> tuple[int, int]:
    """This process's rank, and how many there are."""
    if not distributed.is_torchelastic_launched():
        return 0, 1
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    return distributed.get_rank(), distributed.get_world_size()


def shard(model: torch.nn.Module, device: str, size: int) -> None:
    mesh = init_device_mesh(device, (size,))
    for module in model.modules():
        if type(module).__name__ in (getattr(model, "_no_split_modules", None) or ()):  # Its blocks.
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)


def main() -> int:
    args = arguments()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rank, size = join_ranks(device)

    def say(text: str) -> None:
        if rank == 0:
            print(text, flush=True)

    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {args.text} as UTF-8 text: {error}")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if not 2 <= args.length <= len(tokens):
        sys.exit(f"--length must be from 2 to {len(tokens)}, the number of tokens in {args.text}.")
    samples = tokens.unfold(0, args.length, 1)

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device).train()
    if size > 1:
        shard(model, device, size)
    policy = mpcore.Policy(args.precision, master=args.master, slots=args.slots)
    opt = mp.wrap(model, torch.optim.AdamW(model.parameters(), lr=1e-4), precision=policy, clip_norm=1.0)
    scheduler = torch.optim.lr_scheduler.LinearLR(opt, start_factor=0.1, total_iters=10)

    done, folder = 0, mpcore.Folder(args.checkpoint)
    if folder.latest:
        extra = mp.load(folder, model, opt)
        scheduler.load_state_dict(extra["scheduler"])
        done = extra["step"]
        say(f"Resuming from step {done}.")
    say(f"{args.precision} on {device}; the update runs on: {opt.stats.path}")

    # The handler only takes note. A save in the middle of the loop would not match `step` and the scheduler.
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))

    for step in range(done + 1, args.steps + 1):
        # A sample's number alone decides its text and its dropout, so it does not matter which rank takes it.
        total = torch.zeros((), device=device)
        for first in range(0, args.batch, size):
            torch.manual_seed((step - 1) * args.batch + first + rank)
            sample = samples[torch.randint(len(samples), (1,))].to(device)
            # A rank with no sample left must still take part.
            share = 1 / args.batch if first + rank < args.batch else 0
            loss = share * model(input_ids=sample, labels=sample, use_cache=False).loss
            opt.scale(loss * size).backward()  # FSDP2 averages the ranks' gradients.
            total += loss.detach()
        opt.step()
        opt.zero_grad()
        if not opt.stats.skipped:
            scheduler.step()
        sums = torch.stack([total, total.new_tensor(len(signals))])
        if size > 1:
            distributed.all_reduce(sums)  # So that all ranks stop after the same step.
        mean_loss, must_stop = sums.tolist()
        say(f"step {step} loss {mean_loss:.9g}")
        if must_stop or step % args.save_every == 0 or step == args.steps:
            mp.save(folder, model, opt, extra={"step": step, "scheduler": scheduler.state_dict()})
        if must_stop and step < args.steps:
            folder.wait()
            say(f"Stopped after step {step}.")
            return 128 + signal.SIGTERM
    folder.wait()

    if args.export:
        weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)) if size > 1 else None
        with opt.as_fp32():
            if rank == 0:
                model.save_pretrained(args.export, state_dict=weights)
                tokenizer.save_pretrained(args.export)
        say(f"Exported to {args.export}.")
    return 0


if __name__ == "__main__":
    try:
        status = main()
    except mpcore.Error as error:
        sys.exit(str(error))
    if distributed.is_initialized():
        distributed.destroy_process_group()
    sys.exit(status)
