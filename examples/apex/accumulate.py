"""Gradient accumulation, with clipping after every micro-batch. Written for apex:

python -m mpcore.torch.apex examples/apex/accumulate.py --opt-level O2
"""

import argparse

import torch
from apex import amp
from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdam
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--opt-level", default="O2")
parser.add_argument("--steps", type=int, default=40)
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"

torch.manual_seed(0)
truth = torch.randn(16, 4, device=device)
model = nn.Sequential(nn.Linear(16, 32), FusedLayerNorm(32), nn.ReLU(), nn.Linear(32, 4)).to(device)
optimizer = FusedAdam(model.parameters(), lr=1e-2, weight_decay=0.01)
model, optimizer = amp.initialize(model, optimizer, opt_level=args.opt_level, max_loss_scale=2.0**14)

for _ in range(args.steps):
    total = 0.0
    for x in torch.randn(4, 16, 16, device=device):
        loss = nn.functional.cross_entropy(model(x), (x @ truth).argmax(1)) / 4
        with amp.scale_loss(loss, optimizer) as scaled_loss:
            scaled_loss.backward()
        nn.utils.clip_grad_norm_(amp.master_params(optimizer), 0.5)
        total += loss.item()
    optimizer.step()
    model.zero_grad()
print(f"loss {total:.4f}")
