"""One of two ranks, for the options of `apex.parallel`. A rank's gradient is its number plus one."""

import math
import os
import sys

import torch
from torch import distributed, nn, optim

from mpcore.torch.apex import amp, parallel
from tests.on_torch.apex.common import backward, scale


def start(level):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return amp.initialize(model, optim.SGD(model.parameters(), lr=1), opt_level=level, max_loss_scale=8, verbosity=0)


def main(rank):
    distributed.init_process_group("gloo", sys.argv[-1], rank=rank, world_size=2)
    x = torch.tensor([rank + 1.0])
    for level in ("O1", "O2"):
        for wrap, options, expected in [
            (parallel.DistributedDataParallel, {"allreduce_always_fp32": True, "delay_allreduce": True}, -3),
            (parallel.DistributedDataParallel, {"gradient_average": False}, -6),
            (nn.parallel.DistributedDataParallel, {"gradient_as_bucket_view": True}, -3),
        ]:
            model, optimizer = start(level)
            wrapped = wrap(model, **options)
            for factor in (math.inf if rank else 1, 1):
                for each in (factor, 1):
                    backward(wrapped(x * each).sum(), optimizer)
                optimizer.step()
                model.zero_grad()
            assert (model.weight.item(), scale()) == (expected, 4)

    model, optimizer = start("O2")
    reducer = parallel.Reducer(model)
    with amp.scale_loss(model(x).sum(), optimizer) as scaled:
        scaled.backward()
        reducer.reduce()
    optimizer.step()
    assert model.weight.item() == -1.5
    assert distributed.get_world_size(parallel.create_syncbn_process_group(1)) == 1
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(os.environ["RANK"]))
