"""LAMB with an fp16 all-reduce made by hand, once a step, through apex's private names. Written for apex:

torchrun --standalone --nproc-per-node 2 -m mpcore.torch.apex examples/apex/all_reduce.py
"""

import argparse
import hashlib
import os

import amp_C
import apex_C
import torch
from apex import amp
from apex.amp import _amp_state
from apex.optimizers import FusedLAMB
from apex.parallel.distributed import flat_dist_call
from torch import distributed, nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--init-method", default="env://")
args = parser.parse_args()
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = f"cuda:{rank}" if torch.cuda.device_count() >= ranks else "cpu"
distributed.init_process_group("gloo" if device == "cpu" else "nccl", args.init_method, rank=rank, world_size=ranks)

torch.manual_seed(rank)  # The ranks start apart, and the broadcast brings them together.
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
optimizer = FusedLAMB(model.parameters(), lr=0.05)
model, optimizer = amp.initialize(model, optimizer, opt_level="O2", cast_model_outputs=torch.float16)
flat_dist_call([parameter.data for parameter in model.parameters()], distributed.broadcast, (0,))
scaler, overflow_buf = _amp_state.loss_scalers[0], torch.zeros(1, dtype=torch.int32, device=device)
scaler._loss_scale, skipped = 2**20, 0

for _ in range(args.steps):
    for x in torch.randn(2, 32, 8, device=device):
        loss = (model(x).float() - x.mean(1, keepdim=True) * 3).square().mean()
        with amp.scale_loss(loss, optimizer, delay_overflow_check=True) as scaled_loss:
            scaled_loss.backward()

    gradients = [master.grad for master in amp.master_params(optimizer)]
    flat = torch.empty(sum(gradient.numel() for gradient in gradients), dtype=torch.float16, device=device)
    views = apex_C.unflatten(flat, gradients)
    amp_C.multi_tensor_scale(65536, overflow_buf, [gradients, views], scaler.loss_scale() / (2 * ranks))
    distributed.all_reduce(flat)
    amp_C.multi_tensor_scale(65536, overflow_buf.zero_(), [views, gradients], 1 / scaler.loss_scale())

    own_buf, scaler._overflow_buf = scaler._overflow_buf, overflow_buf
    overflowed, scaler._overflow_buf = scaler.update_scale(), own_buf
    if overflowed:
        skipped += 1
        for master in optimizer._amp_stash.all_fp32_from_fp16_params:
            master.grad = None
    else:
        optimizer.step()
    model.zero_grad()

digest = hashlib.sha256(apex_C.flatten(list(amp.master_params(optimizer))).detach().cpu().numpy()).hexdigest()
print(f"rank {rank}: loss {loss:.4f} skipped {skipped} scale {scaler.loss_scale()} masters {digest[:16]}")
distributed.destroy_process_group()
