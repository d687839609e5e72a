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
from mpcore.checkpoint import container, series
from mpcore.checkpoint.background import Writer
from mpcore.torch._state import board, roll_call, staging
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
    dead = mock.Mock(**{f"{name}.side_effect": RuntimeError for name in ("set", "add", "check", "compare_set")})
    for saver in range(2):
        with on_rank(1, mock.patch.object(board, "store_of", return_value=dead)):
            mp.save(folder, *run, extra=rank) if rank == saver else None
            folder.wait()
        distributed.barrier()
    assert folder.latest.read_bytes() == (place / "plain").read_bytes()


def all_generators_are_in_the_first_file(place):
    """Or a kill after it would leave a checkpoint that resumes with other dropout. Here rank 1's copy takes long."""
    folder, run, rank, copied = mpcore.Folder(place / "first"), new("ddp"), distributed.get_rank(), Writer.copied

    def slowly(*args):
        distributed.barrier()
        if rank == 1:
            distributed.barrier()
        return copied(*args)

    with (
        mock.patch.object(Writer, "copied", slowly),
        mock.patch.object(board.partials, "STALLED_AFTER", 0),  # Or rank 0 would wait for that copy.
        mock.patch.object(container, "write", wraps=container.write) as write,
    ):
        mp.save(folder, *run)
        folder.wait()
        if rank == 0:
            distributed.barrier()
    assert write.call_count == 1 - rank


def twice_with_one_state(place):
    """As after the last step and again after the loop. One rank has done both before the other begins."""
    run, rank = new("ddp"), distributed.get_rank()
    torch.manual_seed(rank)
    mp.save(place / "once", *run, extra=(1, rank))
    for order in ("01", "10"):
        folder = mpcore.Folder(place / order)
        for saver in map(int, order):
            for count in range(2 * (rank == saver)):
                mp.save(folder, *run, extra=(count, rank))
            folder.wait()
            distributed.barrier()
        assert folder.latest.read_bytes() == (place / "once").read_bytes()


def without_locks(place):
    gather = distributed.all_gather_object

    def checked(*args):
        assert threading.current_thread() is threading.main_thread()
        gather(*args)

    checks = [resume, load_before_ddp, one_saves_for_all, failures, turns, after_rank_0_and_its_store_are_gone]
    checks += [all_generators_are_in_the_first_file, twice_with_one_state]
    with mock.patch("fcntl.flock"), mock.patch.object(distributed, "all_gather_object", checked):
        in_turn(checks, place)


def test_on_two_ranks(tmp_path):
    launch(2, without_locks, tmp_path)


def on_local_disks(place):
    """Only rank 0's folder has the checkpoint."""
    rank = distributed.get_rank()
    folder = mpcore.Folder(place / str(rank))

    def resumed(*run):
        if folder.latest:
            mp.load(folder, *run)
        return run

    for kind in ("ddp", "sharded"):
        run = new(kind)
        with mock.patch.object(roll_call, "GRACE", 0.1):
            found = folder.latest
            distributed.barrier()
            if found:
                with pytest.raises(mpcore.CheckpointError, match="rank 1 has found its folder empty"):
                    mp.load(folder, *run)

    def first_step(model, opt):
        """Rank 1 comes second."""
        opt.scale(model(torch.ones(2, 4)).sum()).backward()
        for turn in range(2):
            try:
                opt.step() if turn == rank else None
            finally:
                distributed.barrier()

    def is_refused():
        return on_rank(1, pytest.raises(mpcore.ConfigError, match=r"rank 0 has taken 2 steps.*rank 1 has 0"))

    model, opt = resumed(*new("alone"))
    with is_refused():
        first_step(DDP(model), opt)
    opt = adamw(model := DDP(Net(0, 0.5)))
    resumed(model.module, opt)
    with is_refused():
        first_step(model, opt)

    for way in ("file", "state_dict", "state"):  # Each mends it after DDP is built.
        model, opt = resumed(*new("alone"))
        model = DDP(model)
        distributed.broadcast_object_list(sent := [opt.state_dict()])
        if way == "file":
            mp.load(place / "0", model, opt)
        elif way == "state_dict":
            opt.load_state_dict(sent[0])
        else:
            opt.state.update({p: sent[0]["state"][k] for k, p in enumerate(model.parameters())})
        train(model, opt, [2])
        distributed.all_gather_object(states := [None, None], everything(opt)[:2])
        assert_equal(*states)

    model, opt = new("ddp")
    with model.join():
        train(model, opt, range(2 * rank))
    train(model, opt, [2])


def test_a_rank_that_sees_an_empty_folder_does_not_train_on_unnoticed(tmp_path):
    train(*(run := new("alone")), range(2))
    mp.save(mpcore.Folder(tmp_path / "0", background=False), *run)
    launch(2, on_local_disks, tmp_path)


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
