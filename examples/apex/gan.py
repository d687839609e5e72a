"""A GAN with two models, two optimizers and three losses, which learns a point cloud's centre. Written for apex:

python -m mpcore.torch.apex examples/apex/gan.py --opt-level O1
"""

import argparse

import torch
from apex import amp
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--opt-level", default="O1")
parser.add_argument("--steps", type=int, default=300)
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"

torch.manual_seed(0)
netG = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2)).to(device)
netD = nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1)).to(device)
optimizerD = torch.optim.Adam(netD.parameters(), lr=1e-2, betas=(0.5, 0.999))
optimizerG = torch.optim.Adam(netG.parameters(), lr=2e-3, betas=(0.5, 0.999))
[netD, netG], [optimizerD, optimizerG] = amp.initialize(
    [netD, netG], [optimizerD, optimizerG], opt_level=args.opt_level, num_losses=3
)

criterion, centre = nn.BCEWithLogitsLoss(), torch.tensor([1.0, -1.0], device=device)
ones, zeros = torch.ones(64, 1, device=device), torch.zeros(64, 1, device=device)
for _ in range(args.steps):
    real, fake = centre + torch.randn(64, 2, device=device) / 2, netG(torch.randn(64, 4, device=device))
    netD.zero_grad()
    with amp.scale_loss(criterion(netD(real), ones), optimizerD, loss_id=0) as scaled_loss:
        scaled_loss.backward()
    with amp.scale_loss(criterion(netD(fake.detach()), zeros), optimizerD, loss_id=1) as scaled_loss:
        scaled_loss.backward()
    optimizerD.step()

    netG.zero_grad()
    with amp.scale_loss(criterion(netD(fake), ones), optimizerG, loss_id=2) as scaled_loss:
        scaled_loss.backward()
    optimizerG.step()

print("scales", *(scaler["loss_scale"] for scaler in amp.state_dict().values()))
print(f"distance {(netG(torch.randn(1024, 4, device=device)).mean(0) - centre).norm():.3f}")
