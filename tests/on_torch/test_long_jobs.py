"""A `Folder` under DDP and FSDP2, and on a GPU. The ranks have no file locks."""

import contextlib
import gc
import mmap
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel as DDP

import mpcore
import mpcore.torch as mp
from mpcore.checkpoint import series
from mpcore.torch._state import board, staging
from tests.folders import disk_is_full, writes_held
from tests.on_torch.ranks import Net, adamw, assert_equal, everything, in_turn, launch, train
from tests.on_torch.test_sharded import shard


def new(kind, seed=0):
    model = shard(Net(seed, 0.5)) if kind == "sharded" else Net(seed, 0.5)
    opt = adamw(model)
    return (DDP(model) if kind == "ddp" else model), opt


def on_rank(rank, context):
    return context if distributed.get_rank() == rank else contextlib.nullcontext()


def blind_to(path):
    names = series.names
    return mock.patch.object(series, "names", lambda folder: [x for x in names(folder) if x != path.name])


def resume(place):
    for kind in ("ddp", "sharded"):
        folder, run = mpcore.Folder(place / kind, keep=2), new(kind)
        torch.manual_seed(rank := distributed.get_rank())
        for step in range(4):
            mp.save(place / "plain", *run, extra=(step, rank))
            time.sleep(0.05 * (rank == step % 2))
            with writes_held(then=0.05 * (step > 1)):
                mp.save(folder, *run, extra=(step, rank))
                train(*run, [step])
        assert folder.latest.name.startswith("mpcore-000004")
        folder.wait()
        distributed.barrier()
        assert folder.latest.read_bytes() == (place / "plain").read_bytes()
        assert len(list(Path(folder).iterdir())) == 2
        other = new(kind, 1)
        assert mp.load(folder, *other) == (3, 0)
        train(*other, [3])
        assert_equal(everything(other[1]), everything(run[1]))

        with on_rank(1, blind_to(folder.latest)), on_rank(0, pytest.warns(UserWarning, match="on another rank")):
            assert mp.load(folder, *run) == (2, 0)
        nothing = mock.patch.object(series, "names", return_value=[])
        with on_rank(1, nothing), pytest.raises(mpcore.CheckpointError, match="has no checkpoint"):
            mp.load(folder, *run)


def load_before_ddp(place):
    folder, run = mpcore.Folder(place / "ddp"), new("alone")
    assert mp.load(folder, *run) == (3, 0)
    if distributed.get_rank() == 0:
        mp.load(folder, *run)
    distributed.barrier()
    if distributed.get_rank() == 1:
        with blind_to(folder.latest), pytest.raises(mpcore.CheckpointError, match="another took"):
            mp.load(folder, *run)


def one_saves_for_all(place):
    folder, run = mpcore.Folder(place / "one"), new("ddp")
    with writes_held(then=0.1):
        if distributed.get_rank() == 0:
            mp.save(folder, *run, extra="rank 0's")
        distributed.barrier()
    assert folder.latest
    assert mp.load(folder, *run) == "rank 0's"


def failures(place):
    folder, run = mpcore.Folder(place / "full"), new("sharded")
    for call in (folder.wait, lambda: mp.save(folder, *run)):
        with disk_is_full(), pytest.raises(mpcore.CheckpointError, match=r"background write of .* failed"):  # noqa: PT012
            mp.save(folder, *run)
            call()
        distributed.barrier()
    assert folder.latest is None


def turns(place):
    """Rank 1 is on another machine, where it is first slow, and then silent."""
    notes, rank = board.Board(place), distributed.get_rank()
    with (
        mock.patch.object(board, "LEASE", 0.5),
        on_rank(1, mock.patch.object(board.partials, "_machine", return_value="b")),
    ):
        with on_rank(1, notes.turn("file")) as beat:
            distributed.barrier()
            for _ in range(80 * rank):
                time.sleep(0.01)
                beat()
            if rank == 1:
                notes.write("done", True)
        with on_rank(0, notes.turn("file")):
            assert notes.read("done")
        distributed.barrier()
        with on_rank(1, notes.turn("file")):
            distributed.barrier()
            with on_rank(0, notes.turn("file")):
                distributed.barrier()


def after_rank_0_and_its_store_are_gone(place):
    folder, run = mpcore.Folder(place / "gone"), new("ddp")
    torch.manual_seed(rank := distributed.get_rank())
    mp.save(place / "plain", *run, extra=rank)
    dead = mock.Mock(**{f"{name}.side_effect": RuntimeError for name in ("set", "check", "compare_set")})
    for saver in range(2):
        with on_rank(1, mock.patch.object(board, "store_of", return_value=dead)):
            mp.save(folder, *run, extra=rank) if rank == saver else None
            folder.wait()
        distributed.barrier()
    assert folder.latest.read_bytes() == (place / "plain").read_bytes()


def without_locks(place):
    gather = distributed.all_gather_object

    def checked(*args):
        assert threading.current_thread() is threading.main_thread()
        gather(*args)

    checks = [resume, load_before_ddp, one_saves_for_all, failures, turns, after_rank_0_and_its_store_are_gone]
    with mock.patch("fcntl.flock"), mock.patch.object(distributed, "all_gather_object", checked):
        in_turn(checks, place)


def test_on_two_ranks(tmp_path):
    launch(2, without_locks, tmp_path)


@pytest.mark.parametrize(("master", "slots"), [("param", "8bit"), ("split", "bf16"), ("copy", "fp32")])
def test_the_copy_is_right_for_any_layout_and_format(master, slots, path, tmp_path, none_is_small, request):
    model = torch.nn.Sequential(torch.nn.Conv2d(32, 16, 3), torch.nn.BatchNorm2d(16))
    model.to(device := "cuda" if request.config.getoption("gpu") else "cpu", memory_format=torch.channels_last)
    model.others = torch.nn.ParameterList([torch.tensor(2.0), torch.ones(0, 2), torch.tensor([1j]).conj()]).to(device)
    model.others.requires_grad_(False)
    opt = mp.wrap(
        model, torch.optim.AdamW(model[:2].parameters()), precision=mpcore.Policy("bf16", master=master, slots=slots)
    )
    model[0](torch.ones(2, 32, 3, 3, device=device)).sum().backward()
    opt.step()
    for target in (path, folder := mpcore.Folder(tmp_path / "job")):
        mp.save(target, model, opt, extra=model[0].weight)
    assert folder.latest.read_bytes() == path.read_bytes()
    assert mp.match(folder, model, opt).exact


def test_a_gpus_copy_is_pinned_whole_pages_and_is_unpinned_when_it_goes():
    runtime = mock.Mock(**{"cudaHostRegister.return_value": 0})
    with mock.patch("torch.cuda.cudart", return_value=runtime):
        view = staging.allocator([mock.Mock(is_cuda=True)])(5000)[:9]
        runtime.cudaHostRegister.assert_called_once_with(address := view.ctypes.data, 5000, 1)
        gc.collect(0)
        assert address % mmap.PAGESIZE == runtime.cudaHostUnregister.call_count == 0
        del view
        runtime.cudaHostUnregister.assert_called_once_with(address)
