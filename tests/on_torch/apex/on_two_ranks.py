"""One of two ranks, for the options of `apex.parallel`. A rank's gradient is its number plus one."""

import copy
import math
import os
import sys

import torch
from torch import distributed, nn, optim
from torch.utils.checkpoint import checkpoint

from mpcore.torch.apex import amp, parallel
from tests.on_torch.apex.common import backward, scale


def start(level):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return amp.initialize(model, optim.SGD(model.parameters(), lr=1), opt_level=level, max_loss_scale=8, verbosity=0)


class Branches(nn.ModuleDict):
    def __init__(self):
        super().__init__({name: nn.Linear(1, 1, bias=False) for name in "ab"})
        for layer in self.values():
            nn.init.zeros_(layer.weight)

    def forward(self, x, names, recompute=False):
        layers = (self[name] for name in names)
        return sum(checkpoint(f, x, use_reentrant=True) if recompute else f(x) for f in layers).sum()


def reduces_whatever_has_a_gradient(rank, x):
    x = x.clone().requires_grad_()
    for passes, frozen, expected, overlaps in [
        ([("ab",)] * 3, "", [-4.5, -4.5], True),
        ([("a",)] * 3, "", [-4.5, 0], False),
        ([("ab"[rank],)] * 2, "", [-1, -2], False),
        ([("ab", True)] * 2, "", [-3, -3], False),
        ([("ab",)] * 4, "b", [-6, -3], True),  # It thaws after two steps.
    ]:
        model = Branches()
        _, optimizer = amp.initialize(model, optim.SGD(model.parameters(), lr=1), opt_level="O2", loss_scale=8)
        model.b.requires_grad_(not frozen)
        wrapped = parallel.DistributedDataParallel(model)
        for step, arguments in enumerate(passes):
            model.b.requires_grad_(not frozen or step > 1)
            backward(wrapped(x, *arguments), optimizer)
            optimizer.step()
            optimizer.zero_grad()
        assert ([p.item() for p in model.parameters()], wrapped._overlaps) == (expected, overlaps)


def clips_between_unsynced_micro_batches(rank, x):
    for level in ("O1", "O2"):
        for wrap in (parallel.DistributedDataParallel, nn.parallel.DistributedDataParallel):
            model, optimizer = start(level)
            wrapped = wrap(model)
            for factor in (1, math.inf if rank else 1, 1):
                with wrapped.no_sync():
                    backward(wrapped(x * factor).sum(), optimizer)
                nn.utils.clip_grad_norm_(amp.master_params(optimizer), 100)
                backward(wrapped(x).sum(), optimizer)
                optimizer.step()
                model.zero_grad()
            assert (model.weight.item(), scale()) == (-6, 4)


def batch_norm_sees_both_ranks(rank):
    torch.manual_seed(0)
    whole, x, weights = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3)), torch.randn(5, 2, 4), torch.randn(5, 3, 4)
    wrapped = parallel.DistributedDataParallel(parallel.convert_syncbn_model(copy.deepcopy(whole)))
    own = slice(2, None) if rank else slice(2)
    expected, found = whole(x), wrapped(x[own])
    (expected * weights / 2).sum().backward()
    (found * weights[own]).sum().backward()
    torch.testing.assert_close(found, expected[own])
    torch.testing.assert_close(wrapped.module.state_dict(), whole.state_dict())
    torch.testing.assert_close([p.grad for p in wrapped.parameters()], [p.grad for p in whole.parameters()])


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
    reduces_whatever_has_a_gradient(rank, x)
    clips_between_unsynced_micro_batches(rank, x)
    batch_norm_sees_both_ranks(rank)


if __name__ == "__main__":
    main(int(os.environ["RANK"]))
    distributed.destroy_process_group()  # After the models are gone: freeing the group through one can deadlock.
