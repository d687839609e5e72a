"""One of two ranks on this machine. It prints its masters, which must be those of the other."""

import contextlib
import os
import sys

import pytest
import torch
from torch import distributed, nn, optim

import mpcore
import mpcore.torch as mp
from tests.contract import INF, fixed


def main(rendezvous, rank):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    distributed.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    results = []
    for fused in (True, False):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 1))
        opt = mp.wrap(model, optim.Adam(model.parameters()), precision=fixed(8), clip_norm=1, fused=fused)
        parallel = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=fused)
        torch.manual_seed(rank)
        for step in range(4):
            for micro_batch in range(3):
                with parallel.no_sync() if micro_batch == 0 else contextlib.nullcontext():
                    loss = parallel(torch.randn(5, 4)).square().mean()
                    opt.scale(loss * (INF if (step, micro_batch, rank) == (1, 0, 1) else 1)).backward()
            opt.step()
            opt.zero_grad()
        assert (opt.stats.scale, opt.stats.steps) == (4, 3)
        results.append([master.tolist() for master in opt.masters().values()])

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    opt = mp.wrap(model, optim.SGD(model[1].parameters()), precision="bf16")
    parallel = nn.parallel.DistributedDataParallel(model)
    opt.add_param_group({"params": model[0].parameters()})
    torch.manual_seed(rank)
    for _ in range(2):
        parallel(torch.randn(5, 4)).sum().backward()
        opt.step()
    results.append(model[0].weight.tolist())

    late = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    with pytest.raises(mpcore.ConfigError, match="Wrap the model first"):
        mp.wrap(late, optim.Adam(late.parameters()), precision="fp16")
    distributed.destroy_process_group()
    print(results)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
