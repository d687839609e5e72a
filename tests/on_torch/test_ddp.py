"""DistributedDataParallel, on two ranks."""

import contextlib
import copy
import os
import pickle
import signal
import time
from unittest import mock

import pytest
import torch
from torch import distributed, nn, optim
from torch.nn.parallel import DistributedDataParallel as DDP

import mpcore
import mpcore.torch as mp
from mpcore import Policy
from mpcore.torch._model import ddp as _ddp
from tests.contract import INF, fixed
from tests.on_torch.ranks import Net, adamw, assert_equal, batch, everything, launch, masters, train

POLICIES = [fixed(8), *(Policy("bf16", master=kind) for kind in ("copy", "param", "split", "stochastic"))]


class Branches(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.net, self.sometimes, self.never = Net(seed), nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, x, both=False):
        return self.net(x) + (self.sometimes(x) if both else 0)


def accumulate():
    rank, results = distributed.get_rank(), []
    for index, precision in enumerate(POLICIES):
        for fused, views, lazily in [(True, index % 2 == 0, index < 2), (False, index % 2 == 1, index > 2)]:
            model = Branches(seed=rank)
            opt = adamw(model, precision, clip_norm=1, fused=fused)
            parallel = DDP(model, gradient_as_bucket_view=views, find_unused_parameters=True)
            for step in range(4):
                for micro in range(3):
                    with parallel.no_sync() if lazily and micro < 2 else contextlib.nullcontext():
                        loss = parallel(batch(3 * step + micro, rank, 2), both=rank == 1).square().mean()
                        opt.scale(loss * (INF if (step, micro, rank) == (1, 0, 1) else 1)).backward()
                opt.step()
                opt.zero_grad()
            assert (opt.stats.scale, opt.stats.steps) == (4 if precision is POLICIES[0] else 1, 3)
            results.append(everything(opt))
    return results


def test_ranks_from_different_seeds_stay_identical_and_skip_together():
    assert_equal(*launch(2, accumulate))


def start():
    rank = distributed.get_rank()
    for precision in POLICIES[:4]:
        expected = dict(Net(0).state_dict())
        opt = adamw(model := Net(rank), precision)
        DDP(model)
        assert_equal(masters(opt), expected)

        opt = adamw(model := Net(5), precision)
        if rank == 0:  # The usual way to spare the others the read.
            model.load_state_dict(expected)
        DDP(model)
        assert_equal(masters(opt), expected)

        train(DDP(model), opt, range(2))  # DDP between the two halves of a load settles nothing.
        fresh = adamw(other := Net(rank), precision)
        fresh.load_state_dict(opt.state_dict())
        DDP(other).module.load_state_dict(model.state_dict())
        assert_equal(masters(fresh), masters(opt))

    reference = adamw(model := Net(0), POLICIES[1])
    train(DDP(model), reference, range(2))
    for around in (nn.Sequential, lambda model: torch.compile(model, backend="eager")):
        opt = adamw(model := Net(rank), POLICIES[1])
        train(DDP(around(model)), opt, range(2))
        assert_equal(masters(opt), masters(reference))

    opt = adamw(model := Net(rank), POLICIES[1])
    with mock.patch.object(_ddp, "_being_built", return_value={}):  # As if PyTorch's constructor had changed.
        parallel = DDP(model)
    train(parallel, opt, range(2))
    assert_equal(masters(opt), masters(reference))

    opt = adamw(model := Net(rank))
    DDP.__dict__["_set_params_and_buffers_to_ignore_for_model"](model, ["0.weight"])
    train(DDP(model), opt, range(1), factor=0)
    assert torch.allclose(masters(opt)["0.weight"], Net(rank)[0].weight, rtol=2e-4, atol=0)
    assert torch.allclose(masters(opt)["3.weight"], Net(0)[3].weight, rtol=2e-4, atol=0)

    opt = mp.wrap(model := Net(), optim.SGD(model[5].parameters()), precision=POLICIES[1])
    parallel = DDP(model)
    opt.add_param_group({"params": model[0].parameters()})
    train(parallel, opt, range(2))
    return masters(opt)


def test_all_start_from_the_masters_of_rank_0():
    assert_equal(*launch(2, start))


def disagree():
    rank = distributed.get_rank()
    for pair in [("fp16", "bf16"), ("fp32", "bf16"), (fixed(4), fixed(8)), POLICIES[1:3]]:
        opt = adamw(model := Net(), pair[rank])
        with pytest.raises(mpcore.ConfigError, match="ranks differ in their policy"):
            DDP(model)
    for wrapped_first in (True, False):  # Inside a larger module, and after DDP: the first step finds out.
        model = Net() if wrapped_first else DDP(Net())
        opt = adamw(model, "bf16" if wrapped_first else "fp32", clip_norm=1 + rank)
        with pytest.raises(mpcore.ConfigError, match=r"clip_norm=1.*clip_norm=2"):
            train(DDP(nn.Sequential(model)) if wrapped_first else model, opt, range(1))
    with pytest.raises(mpcore.ConfigError, match="Wrap the model first"):
        adamw(DDP(Net()), POLICIES[1])


def test_ranks_with_different_policies_get_an_error():
    launch(2, disagree)


def wrapped_by_one():
    model = Net()
    opt = adamw(model, "fp32") if distributed.get_rank() == 0 else None
    with pytest.raises(mpcore.ConfigError if opt else RuntimeError, match=r"did not make this call|same model"):
        DDP(model)


def test_a_model_that_only_one_rank_wraps_hangs_none():
    launch(2, wrapped_by_one)


def keep_apart(folder):
    rank = distributed.get_rank()
    own = [distributed.new_group([each]) for each in range(2)][rank]
    for parallel in (lambda model: model, lambda model: DDP(model, process_group=own)):
        opt = adamw(model := Net(rank), ["fp16", "bf16"][rank])
        train(parallel(model), opt, range(2 + rank))
        mp.save(folder / f"{rank}", model, opt)
        assert_equal(dict(mpcore.Checkpoint.read(folder / f"{rank}").weights)["0.bias"], masters(opt)["0.bias"].numpy())

    opt = adamw(model := Net())
    train(parallel := DDP(model), opt, range(1))
    if rank == 0:
        mp.save(folder / "alone", parallel, opt)
        mp.load(folder / "alone", parallel, opt)
        opt.load_state_dict(opt.state_dict())
        assert opt.stats.steps == 1
        with torch.no_grad():
            parallel(batch(0))
        adamw(copy.deepcopy(model), "fp16")
    distributed.barrier()

    for saver in range(2):  # In turn, with no optimizer to tell the two states apart.
        train(parallel, opt, range(1))
        if rank == saver:
            mp.save(folder / "weights", parallel)
            mp.load(folder / "weights", plain := Net(3))
            assert_equal(dict(plain.state_dict()), masters(opt))
        distributed.barrier()

    parallel = DDP(Net())
    plain = optim.SGD(parallel.parameters())
    opt = mp.wrap(parallel, plain, precision="fp32") if rank == 0 else plain
    parallel(batch(0)).sum().backward()
    opt.step()


def test_what_one_rank_does_alone_waits_for_no_other(tmp_path):
    launch(2, keep_apart, tmp_path)


def resume(folder):
    rank = distributed.get_rank()

    def new(seed):
        model = Net(seed, dropout=0.5).append(nn.BatchNorm1d(1))
        return model, adamw(model, fixed(8))

    model, opt = new(rank)
    train(parallel := DDP(model), opt, range(2))
    for late in (0, 1, None, None):  # Twice to one path, too.
        time.sleep(0.3 * (rank == late))
        mp.save(folder / f"late-{late}", model, opt, extra={"rank": rank})
        distributed.barrier()
    assert len({path.read_bytes() for path in folder.iterdir()}) == 1
    train(parallel, opt, range(2, 4))

    other, fresh = new(7)
    assert mp.load(folder / "late-1", other, fresh) == {"rank": 0}
    train(DDP(other), fresh, range(2, 4))
    assert_equal(everything(fresh), everything(opt))
    assert_equal(other.state_dict(), model.state_dict())


def test_one_file_has_the_generators_of_all_whoever_comes_first(tmp_path):
    launch(2, resume, tmp_path)
    assert len(list(tmp_path.iterdir())) == 3


def uneven(folder):
    rank, results = distributed.get_rank(), []
    for precision in (fixed(128), fixed(128, master="copy"), POLICIES[3]):
        opt = adamw(model := Net(dropout=0.25), precision)
        parallel = DDP(model)
        with parallel.join():
            for step in range(2 + 3 * rank):
                train(parallel, opt, [step], factor=INF if step == 3 else 1)
        train(parallel, opt, [9])
        assert (opt.stats.steps, opt.stats.skips) == (5, 1)
        results.append(everything(opt))

    torch.manual_seed(rank)
    for saver, saved in enumerate([parallel, Net()]):  # Also where nothing tells that DDP will train it.
        own = opt if saved is parallel else adamw(saved)
        if rank == saver:
            mp.save(folder / "run", saved, own)
        then = torch.get_rng_state()
        torch.rand(1)
        now = torch.get_rng_state()
        distributed.barrier()
        mp.load(folder / "run", saved, own)
        assert torch.equal(torch.get_rng_state(), then if rank == saver else now)
        distributed.barrier()
    return results


def test_ranks_agree_after_a_join_and_one_that_did_not_save_keeps_its_generator(tmp_path):
    assert_equal(*launch(2, uneven, tmp_path))


def killed(path):
    opt = adamw(model := Net())
    mp.save(path, parallel := DDP(model), opt)
    train(parallel, opt, range(1))
    if distributed.get_rank() == 0:
        with mock.patch("os.fsync", side_effect=lambda _: os.kill(os.getpid(), signal.SIGKILL)):
            mp.save(path, parallel, opt)
    with pytest.raises(RuntimeError):  # Once rank 0 is gone.
        distributed.barrier()
    mp.load(path, other := Net(), earlier := adamw(other))
    mp.save(path, parallel, opt)
    return earlier.stats.steps


def test_a_rank_that_is_killed_in_its_turn_spoils_nothing_and_blocks_nobody(path):
    assert launch(2, killed, path, may_die=[0])[1] == 0
    mp.load(path, model := Net(), opt := adamw(model))
    assert (opt.stats.steps, list(path.parent.iterdir())) == (1, [path])


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_copy_of_the_model_holds_nothing_of_ours_for_ddp():
    opt = adamw(model := Net(), "fp32")
    assert b"_DdpInitProbe" not in pickle.dumps(model)
    assert_equal(torch.jit.script(model)(batch(0)), model(batch(0)))
    assert_equal(torch.export.export(model, (batch(0),)).module()(batch(0)), model(batch(0)))
    assert opt.state_dict()["state"] == {}
