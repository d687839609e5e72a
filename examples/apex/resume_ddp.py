"""Save and resume under DistributedDataParallel, with a scheduler, as apex's README says. Written for apex:

torchrun --standalone --nproc-per-node 2 -m mpcore.torch.apex examples/apex/resume_ddp.py run.pt --steps 10

Run it again with more steps, and it ends on the same bits as a run that never stopped.
"""

import argparse
import contextlib
import hashlib
import os

import torch
from apex import amp
from apex.parallel import DistributedDataParallel
from torch import distributed, nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint")
parser.add_argument("--opt-level", default="O2")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--init-method", default="env://")
args = parser.parse_args()
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = f"cuda:{rank}" if torch.cuda.device_count() >= ranks else "cpu"
distributed.init_process_group("gloo" if device == "cpu" else "nccl", args.init_method, rank=rank, world_size=ranks)

torch.manual_seed(rank)
model = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.Tanh(), nn.Linear(32, 1)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=4, gamma=0.7)
model, optimizer = amp.initialize(model, optimizer, opt_level=args.opt_level)
parallel = DistributedDataParallel(model)

parts, first = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "amp": amp}, 0
if os.path.exists(args.checkpoint):
    checkpoint = torch.load(args.checkpoint, map_location="cpu")
    for name, part in parts.items():
        part.load_state_dict(checkpoint[name])
    first = checkpoint["step"]

for step in range(first, args.steps):
    data = torch.randn(2, 16, 8, generator=torch.Generator().manual_seed(step * ranks + rank)).to(device)
    optimizer.zero_grad()
    for index, x in enumerate(data):
        with parallel.no_sync() if index == 0 else contextlib.nullcontext():
            loss = (parallel(x) - x.mean(1, keepdim=True)).square().mean()
            with amp.scale_loss(loss, optimizer) as scaled_loss:
                scaled_loss.backward()
    optimizer.step()
    scheduler.step()

distributed.barrier()
if rank == 0:
    torch.save({name: part.state_dict() for name, part in parts.items()} | {"step": args.steps}, args.checkpoint)
masters = torch.cat([master.detach().flatten() for master in amp.master_params(optimizer)]).cpu()
print(f"rank {rank}: from step {first}, masters {hashlib.sha256(masters.numpy().tobytes()).hexdigest()[:16]}")
distributed.destroy_process_group()
